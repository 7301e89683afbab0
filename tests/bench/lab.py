"""Memory and disks, in the lab: what a fork costs, what a snapshot stores, and ublk beside a loop device.

apt-get install fio
AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/lab.py [PART...]
"""

import contextlib
import json
import shlex
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/e2e"), str(ROOT)]

from direct import Direct  # noqa: E402
from harness import PYTHON, Server  # noqa: E402
from lab_server import LabServer  # noqa: E402

from tests.lab import Lab  # noqa: E402

FORKS = 8
# Notes the longest time for which the guest's clock jumped, until it is asked.
WATCHER = """
import os, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
print("watching", flush=True)
longest, last = 0, time.monotonic()
while not os.path.exists("/dev/shm/stop"):
    time.sleep(0.01)
    longest, last = max(longest, time.monotonic() - last), time.monotonic()
os.remove("/dev/shm/stop")
print(longest)
"""
WRITER = "until [ -e /dev/shm/done ]; do dd if=/dev/zero of=/file oflag=direct conv=notrunc bs=1M count=128; done"


def available_mib(server: Server) -> float:
    """Free memory, with nothing cached that is not mapped."""
    drop = "sync; echo 1 >/proc/sys/vm/drop_caches; echo 1 >/proc/sys/vm/stat_refresh"
    pages = "grep -E '^ +(pages free|count:)' /proc/zoneinfo | grep -oE '[0-9]+$'"
    return sum(map(int, server.host(f"{drop}; {pages}").split())) / 256


def private_mib(server: Server, sandbox: str, field: str) -> float:
    processes = f"/sys/fs/cgroup/{server.cgroup}/{sandbox}/cgroup.procs"
    rollups = f"for pid in $(<{processes}); do cat /proc/$pid/smaps_rollup || :; done"
    return sum(int(line.split()[1]) for line in server.host(rollups).splitlines() if line.startswith(field)) / 1024


def microvms(lab: Lab) -> None:
    with contextlib.closing(LabServer(lab, reserve_memory="1MiB")) as server:
        server.start().apply(f'template "app" {{ {PYTHON}; cpus 1; memory "1GiB"; }}')
        api = Direct(server)
        (first,) = api.fork("app")
        api.run(first, ":")
        before = available_mib(server)
        idle = [child for _ in range(FORKS) for child in api.fork("app")]
        each = (before - available_mib(server)) / FORKS
        own = statistics.median(private_mib(server, child, "Anonymous:") for child in idle)
        print(f"an idle fork of 1 GiB: {each:.1f} MiB of the host, of which Firecracker's process holds {own:.1f}")
        print(f"the guests' memory over what the host spends: {1024 / each:.0f}")
        for child in idle:
            api.delete(child)

        def stored_mib() -> float:
            return int(server.host(f"du -skc {server.home}/layers {server.home}/parts | tail -1").split()[0]) / 1024

        api.call("POST", f"/sandboxes/{first}/snapshots")
        before = stored_mib()
        api.run(first, "head -c 16M /dev/urandom >/dev/shm/changes")
        api.call("POST", f"/sandboxes/{first}/snapshots")
        print(f"a snapshot after 16 MiB of changes: {stored_mib() - before:.1f} MiB")

        before = private_mib(server, first, "Anonymous:")
        api.run(first, "head -c 256M /dev/zero >/dev/shm/block")
        full = private_mib(server, first, "Anonymous:")
        api.run(first, "rm /dev/shm/block; sleep 15")
        returned = full - private_mib(server, first, "Anonymous:")
        print(f"of {full - before:.0f} MiB used and freed, {returned:.0f} came back")


def stalls(lab: Lab) -> None:
    with contextlib.closing(LabServer(lab)) as server:
        server.start().apply(f'template "app" {{ {PYTHON}; cpus 1; memory "256MiB"; }}')
        api = Direct(server)
        (sandbox,) = api.fork("app")

        def stall(is_writing: bool) -> float:
            with server.popen("exec", sandbox, "python3", "-ISc", WATCHER) as watcher:
                assert watcher.stdout and watcher.stdout.readline() == "watching\n"
                api.run(sandbox, "head -c 16M /dev/zero >/dev/shm/changes")
                if is_writing:
                    api.run(sandbox, f"rm -f /dev/shm/done; setsid bash -c '{WRITER}' </dev/null >/dev/null 2>&1 &")
                time.sleep(4)
                api.call("POST", f"/sandboxes/{sandbox}/snapshots")
                api.run(sandbox, ": >/dev/shm/done; : >/dev/shm/stop")
                longest = float(watcher.stdout.read()) * 1000
            # The next one starts with nothing written and nothing dirty.
            api.run(sandbox, "while grep -qx dd /proc/[0-9]*/comm; do sleep 1; done")
            api.call("POST", f"/sandboxes/{sandbox}/snapshots")
            return longest

        pairs = [(stall(True), stall(False)) for _ in range(4)][1:]
        busy, idle = map(statistics.median, zip(*pairs, strict=True))
        print(f"a snapshot stops a guest for {busy:.0f} ms under disk writes, {idle:.0f} without: {busy / idle:.2f}")


def merging(lab: Lab) -> None:
    heap = "import os, time; heap = os.urandom(256 << 20); open('/ready', 'w'); time.sleep(1e6)"
    with contextlib.closing(LabServer(lab, backend="container", merge_pages="on")) as server:
        server.start().host("echo 20000 >/sys/kernel/mm/ksm/pages_to_scan")
        server.apply(f'template "app" {{ {PYTHON}; start "python3 -c \\"{heap}\\""; ready run="test -e /ready"; }}')

        def settled_mib() -> float:
            # The kernel passes over a page that did not merge for up to 8 scans, and merges it on the second look.
            scans = "end=$(($(<full_scans) + 20)); until (($(<full_scans) > end)); do sleep 1; done"
            server.host(f"cd /sys/kernel/mm/ksm; {scans}")
            return available_mib(server)

        server.fork("app")
        before = settled_mib()
        server.fork("app", 2)
        print(f"an idle container fork of a 256 MiB heap settles at {(before - settled_mib()) / 2:.1f} MiB")
        server.host("echo 0 >/sys/kernel/mm/ksm/run")


def disks(lab: Lab) -> None:
    with contextlib.closing(LabServer(lab)) as server:
        server.start().apply(f'template "app" {{ {PYTHON}; cpus 1; memory "128MiB"; }}')
        spec = {"name": "fio", "layers": [], "size": 128 << 20, "kind": {"drive": {"quota": None}}}
        ask = "import socket, sys; s = socket.socket(1); s.connect('socket'); s.sendall(input().encode() + b'\\n')"
        ask += "; print(s.makefile().readline())"

        def block_server(request: object) -> str:
            line = shlex.quote(json.dumps({"version": 1, "request": request}))
            return server.host(f"cd {server.home}/block; python3 -ISc {shlex.quote(ask)} <<<{line}")

        ublk = json.loads(block_server({"attach": spec}))["Ok"]["path"]
        loop = server.host("truncate -s 128M $TMPDIR/disk; losetup --find --show $TMPDIR/disk").strip()

        def rate(device: str, pattern: str, size: str) -> float:
            job = f"--rw={pattern} --bs={size} --direct=1 --ioengine=libaio --iodepth=16 --runtime=3 --time_based"
            (result,) = json.loads(server.host(f"fio --name=a --filename={device} {job} --output-format=json"))["jobs"]
            return float(result["read"]["iops"] + result["write"]["iops"])

        for pattern, size in [("write", "1M"), ("write", "4k"), ("randread", "4k")]:
            ratios = [rate(ublk, pattern, size) / rate(loop, pattern, size) for _ in range(3)]
            print(f"{pattern} of {size}, ublk over a loop device: {statistics.median(ratios):.2f}")
        server.host(f"losetup --detach {loop}")
        block_server({"detach": {"name": "fio"}})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (microvms, stalls, merging, disks)}
    with Lab(ports=1) as machine:
        for name in sys.argv[1:] or parts:
            parts[name](machine)
