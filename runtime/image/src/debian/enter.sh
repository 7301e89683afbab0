# Runs "$@" as root of the user namespace that is standard input, with nothing of the host but its programs and settings.
# This itself is the host's root, in mount and pid namespaces of its own. It starts in the folder that jail.rs laid out.
set -e
exec 3<&0 </dev/null

mount -t tmpfs -o mode=755 jail root
for folder in bin etc lib lib32 lib64 libx32 sbin usr; do
    if [ -L "/$folder" ]; then
        cp -P "/$folder" root/
    elif [ -d "/$folder" ]; then
        mkdir "root/$folder"
        mount --rbind "/$folder" "root/$folder"
    fi
done
mkdir root/dev root/dev/pts root/dev/shm root/proc root/sys root/tmp root/work root/old
chmod 1777 root/dev/shm root/tmp
for device in full null random tty urandom zero; do
    touch "root/dev/$device"
    mount --bind "/dev/$device" "root/dev/$device"
done
touch root/dev/console
mount --bind /dev/null root/dev/console
ln -s /proc/self/fd root/dev/fd
mount -t proc proc root/proc
cp -r given root/given
# It is often a link into /run.
resolvers=$(readlink -f /etc/resolv.conf) || :
if [ -f "$resolvers" ] && [ ! -e "root$resolvers" ]; then
    install -D -m 644 "$resolvers" "root$resolvers"
fi
mount --bind work root/work
mount -o remount,bind,exec,suid,nodev root/work

cd root
pivot_root . old
umount --lazy /old
cd /work
# Not by exec: a change of user would undo the signal that ends all this with the server.
nsenter --user=/proc/self/fd/3 unshare --mount --pid --uts --ipc --fork --mount-proc "$@"
exit
