#!/bin/sh
# Stands in for apt-get and chroot, by which mmdebstrap runs packages' scripts. Those get no network, and a container's
# capabilities, with which they cannot get into a process that has more.
set -e
PATH=${PATH#*:}
name=${0##*/}
case "$name $*" in
"apt-get "*DPkg::Chroot-Directory=*) apt-get --download-only "$@" ;;
# The cleaning up, by which time the scripts may have changed apt's settings.
"apt-get "*SourceList=/dev/null* | "apt-get"*" clean") ;;
"apt-get "*) exec apt-get "$@" ;;
esac
kept=+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,+setfcap,+net_bind_service,+sys_chroot,+audit_write
exec unshare --net setpriv --bounding-set "-all,$kept" "$name" "$@"
