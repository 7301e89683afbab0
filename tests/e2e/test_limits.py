"""A sandbox that runs out of something gets the error itself, and nobody else notices."""

import subprocess
from collections.abc import Iterator

import pytest
from guests import PATIENCE, SMALL_DISK_MIB, Guest, Guests, small_guests
from harness import Server

# It is bounded, so that a limit that does not hold fails the test and nothing else.
START_THREADS = """
import _thread, os, sys
held = _thread.allocate_lock()
held.acquire()
_thread.stack_size(32768)
try:
    for started in range(2000):
        _thread.start_new_thread(held.acquire, ())
    print("no limit", flush=True)
except RuntimeError as error:
    print(error, flush=True)
sys.stdin.read()
os._exit(0)
"""
FILL_DISK = f"LC_ALL=C dd if=/dev/zero of=/big bs=1M count={4 * SMALL_DISK_MIB} 2>&1 || true"


@pytest.fixture
def guests(server: Server) -> Iterator[Guests]:
    with small_guests(server) as guests:
        yield guests


def mib_in(guest: Guest, path: str) -> float:
    return int(guest.sh(f"stat -c %s {path}")) / (1 << 20)


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_sandbox_that_exhausts_its_disk_memory_and_processes_hurts_only_itself(guests: Guests):
    guest, sibling, server = guests.create(), guests.create(), guests.server

    def assert_hit(*limits: str) -> None:
        status = guest.status()
        assert (status["state"], status["limits_hit"]) == ("running", list(limits))
        assert sibling.sh("echo well > /health && cat /health") == "well"

    assert_hit()
    assert "No space left on device" in guest.sh(FILL_DISK)
    assert 0.85 * SMALL_DISK_MIB < mib_in(guest, "/big") <= SMALL_DISK_MIB
    assert_hit("disk")
    guest.sh("rm /big && sync && head -c 8M /dev/zero > /room-again")

    hog = server.cli(
        "exec", guest.id, "dd", "if=/dev/zero", "of=/dev/null", "bs=120M", "count=1", "conv=swab", check=False
    )
    assert hog.returncode == 137 or "memory exhausted" in hog.stderr, hog
    assert_hit("memory", "disk")

    with server.popen("exec", guest.id, "python3", "-ISc", START_THREADS, stdin=subprocess.PIPE) as forker:
        assert forker.stdout.readline() == "can't start new thread\n"
        assert_hit("memory", "processes", "disk")
        forker.communicate(timeout=PATIENCE)

    assert guest.sh("echo recovered") == "recovered"
    assert sibling.status()["limits_hit"] == []
    (row,) = (line for line in server.cli("ls").stdout.splitlines() if guest.id in line)
    assert "ran out of memory, processes, disk" in row


def test_the_disk_limit_holds_in_a_fork_after_a_pause_and_against_many_files(guests: Guests):
    parent = guests.create()
    parent.sh(FILL_DISK)
    digest = parent.sh("sha256sum /big")
    (child,) = guests.fork(parent)
    parent.pause()
    parent.resume()
    for guest in (parent, child):
        assert guest.status()["limits_hit"] == ["disk"]
        assert guest.sh("sha256sum /big") == digest
        assert "No space left on device" in guest.sh(f"rm /big; {FILL_DISK.replace('/big', '/second')}")
        assert SMALL_DISK_MIB * 0.8 <= mib_in(guest, "/second") <= SMALL_DISK_MIB

    guest = guests.create()
    assert "No space left on device" in guest.sh("cd /tmp; seq 20000 | LC_ALL=C xargs touch 2>&1 | tail -1")
    assert guest.status()["limits_hit"] == ["disk"]


def test_shared_memory_fills_up_before_the_sandbox_dies(guests: Guests):
    guest = guests.create()
    assert "No space left on device" in guest.sh(FILL_DISK.replace("/big", "/dev/shm/big"))
    assert guest.sh("rm /dev/shm/big; echo alive") == "alive"


def test_a_sandbox_gets_no_more_processor_time_than_its_cpus(guests: Guests):
    cgroup = guests.server.host(f"find /sys/fs/cgroup/ -type d -name {guests.create().id}").split()
    files = " ".join(f"{folder}/cpu.max {folder}/cpu.cfs_quota_us {folder}/cpu.cfs_period_us" for folder in cgroup)
    quota, period = guests.server.host(f"cat {files} 2>/dev/null || true").split()[:2]
    assert quota == period, "the template has one processor"
