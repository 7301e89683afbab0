#!/bin/sh
# The lab's first process. The root is the host's own tree, under an overlay that takes the writes.
# /config/ holds one value a file, written by machine.py.
set -e
b=/bin/busybox
$b mount -t proc proc /proc
for module in /modules/*; do $b insmod "$module"; done

$b mount -t virtiofs -o ro host /host
$b mount -t devtmpfs dev /dev
$b mount -o noatime,discard /dev/vda /disk
$b mkdir -p /disk/upper /disk/work /disk/scratch
$b mkdir -p -m 1777 /disk/scratch/tmp
$b mount -t overlay -o lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work root /root

read -r kernel </config/kernel
$b mkdir -p /root/scratch /root/usr/lib/modules /dev/pts /dev/shm
$b mount --bind /disk/scratch /root/scratch
$b mount --bind "/host$kernel/lib/modules" /root/usr/lib/modules
$b mount -t devpts -o ptmxmode=666 devpts /dev/pts
$b mount -t tmpfs shm /dev/shm
$b ln -s /proc/self/fd /dev/fd
$b mount --move /dev /root/dev
$b mount -t proc proc /root/proc
$b mount -t sysfs sysfs /root/sys
$b mount -t cgroup2 cgroup2 /root/sys/fs/cgroup
$b mount -t tmpfs run /root/run
for share in /config/share*; do
    [ -f "$share" ] || continue
    read -r folder <"$share"
    $b mount -t virtiofs "${share##*/}" "/root$folder"
done

# shellcheck disable=SC3045
ulimit -H -n 524288
$b hostname lab
$b ip link set lo up
$b ip link set eth0 up
$b ip address add 10.0.2.15/24 dev eth0
$b ip route add default via 10.0.2.2

read -r python </config/python
$b cp $b /agent.py /steady.py /root/run/
if [ -e /config/systemd ]; then
    # Of what the host starts at boot, only the journal is left. These removals reach only the overlay.
    units=/root/usr/lib/systemd/system
    if $b mkdir /disk/home 2>/dev/null; then
        $b rm -rf /root/etc/systemd/system /root/.dockerenv $units/*.wants
        $b mkdir -p /root/etc/systemd/system /root/var/lib/aenv $units/sysinit.target.wants
        $b ln -s ../systemd-journald.service $units/sysinit.target.wants
    fi
    $b mount --bind /disk/home /root/var/lib/aenv
    # shellcheck disable=SC2016
    exec $b switch_root /root /run/busybox sh -c '
        /usr/bin/unshare --net "$0" -I -S /run/steady.py || exit
        "$0" -I -S /run/agent.py /dev/vport*p1 &
        SYSTEMD_GENERATOR_PATH=/none exec /lib/systemd/systemd --unit=multi-user.target' "$python"
fi
# A shell stays as pid 1, to reap orphans.
# shellcheck disable=SC2016
exec $b switch_root /root /run/busybox sh -c '
    /usr/bin/unshare --net "$0" -I -S /run/steady.py && "$0" -I -S /run/agent.py /dev/vport*p1
    exit' "$python"
