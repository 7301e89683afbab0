#!/bin/bash
# The first process of a PrivateHost, in its new namespaces: `private_host.sh FOLDER CGROUPS CACHE`.
# Each line of CGROUPS is a hierarchy's mount point, and the host's cgroup in it.
set -euo pipefail
folder=$1 cgroups=$2 cache=$3

# The machine's files show through an overlay, which keeps every write.
mount -t tmpfs tmpfs "$folder/overlay"
cd "$folder/overlay"
mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
cd root
mount --bind "$folder/var" var
mkdir -p var/{lib,log,tmp} ".$folder" ".$cache"
ln -s /run var/run
mount --bind "$folder" ".$folder"
mount --bind -o ro "$cache" ".$cache"
mount -t tmpfs tmpfs run

# Only the sysctls of its own network can be written. Those that a kubelet insists on are plain files.
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "proc/sys/${setting%=*}"
done

# Its own cgroup is the top of each hierarchy.
mount -t sysfs -o ro sysfs sys
mount -t tmpfs tmpfs sys/fs/cgroup
while read -r hierarchy own; do
    mkdir -p ".$hierarchy"
    mount --bind "$own" ".$hierarchy"
    echo $$ >".$hierarchy/init/cgroup.procs"
done <<<"$cgroups"
if [ -e sys/fs/cgroup/cgroup.controllers ]; then
    sed 's/\</+/g' sys/fs/cgroup/cgroup.controllers >sys/fs/cgroup/cgroup.subtree_control
fi

# Of the machine's devices it has those that containers need. Loop devices would appear only in the real /dev.
mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/{null,zero,full,random,urandom,tty,fuse,loop-control} dev
cp -a /dev/null dev/kmsg
mkdir dev/{net,pts,shm,mqueue}
cp -a /dev/net/tun dev/net
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
minors=$(($(cat /sys/module/loop/parameters/max_part) + 1))
for ((number = 0; number < 512; number++)); do mknod "dev/loop$number" b 7 $((number * minors)); done

echo "nameserver 127.0.0.1" >run/resolv.conf
mount --bind run/resolv.conf etc/resolv.conf
hostname private
pivot_root . mnt
cd /
umount --lazy /mnt
mount --make-rshared /
echo ready
# A shell reaps orphans.
while sleep 1000000; do :; done
