#!/bin/bash
# Prepares the lab, and the kernel that microVMs boot in it. It does not get Firecracker. Run as root.
set -euo pipefail
cd "$(dirname "$0")/../.."

cache=${AENV_CACHE_DIR:-/var/cache/aenv}

if [ "$(uname -m)" != x86_64 ] || ! grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
    echo "The lab's tests will be skipped: it is prepared from the packages of Debian 12 for x86-64." >&2
    exit 0
fi
/usr/bin/python3 -m tests.lab prepare

kernel=$cache/firecracker/kernel/vmlinux
if [ ! -e "$kernel.modules/nesting" ]; then
    # It ends by failing where microVMs cannot run, as is usual outside the lab. Only the kernel is wanted.
    "${AENV_BIN:-target/debug/aenv}" setup --backend firecracker --firecracker /bin/false >/dev/null || test -e "$kernel"
fi
command -v firecracker >/dev/null || echo "The tests of microVMs will be skipped: firecracker is not on PATH." >&2
