"""Finds what a home holds on its host, without asking the server."""

import shlex
from pathlib import Path

_SCRIPT = """
home={home} group={group}
# The brackets keep each pattern from finding this script.
grep -lsaE "AENV_HOM[E]=$home(\\\\b|$)" /proc/[0-9]*/environ | grep -v "^/proc/$$/" | sed 's/^/process /'
grep -ls "/$group" /proc/[0-9]*/cgroup | sed 's/^/guest /'
grep -sF " $home/" /proc/mounts | sed 's/^/mount /'
grep -sF "$home/" /sys/block/loop*/loop/backing_file | sed 's/^/device /'
ls -d /sys/fs/cgroup/$group /sys/fs/cgroup/*/$group 2>/dev/null | sed 's/^/cgroup /'
"""


def cgroup_name(home: Path) -> str:
    digest = 0xCBF29CE484222325
    for byte in bytes(home):
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"aenv-{digest:016x}"


def script(home: Path) -> str:
    """A shell script that prints a line for each process, guest's process, mount, device and cgroup."""
    return _SCRIPT.format(home=shlex.quote(str(home)), group=cgroup_name(home))
