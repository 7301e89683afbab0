"""A sandbox sees its own processors and memory."""

import os
import signal

import pytest
from harness import PYTHON, eventually

FILE = f'template "sized" {{ {PYTHON}; cpus 1; memory "256MiB"; }}'
CPUS = """
nproc; getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo; grep -c '^cpu[0-9]' /proc/stat
python3 -ISc 'import os; print(os.cpu_count(), len(os.sched_getaffinity(0)))'
"""
MEMINFO = "grep -E '^Mem(Total|Available)' /proc/meminfo | tr -dc '0-9\\n'"
LIMIT = "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes"
# As `top` and Go's runtime do, it keeps the file open.
READER = """
import os
os.mkfifo("/tmp/ask")
with open("/proc/meminfo", "rb", 0) as meminfo:
    while True:
        with open("/tmp/ask", "wb") as answer:
            answer.write(os.pread(meminfo.fileno(), 4096, 0).split()[1])
        os.rename("/tmp/ask", "/tmp/asked")
"""


def resized(server, source, cpus, memory_mib):
    server.cli("snapshot", source, "--name", "to-resize")
    request = {"templateID": "to-resize", "timeout": 600, "cpuCount": cpus, "memoryMB": memory_mib}
    return server.api("POST", "/sandboxes", json=request).raise_for_status().json()["sandboxID"]


def memory_mib(server, sandbox):
    return [int(kib) // 1024 for kib in server.sh(sandbox, MEMINFO).split()]


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_programs_count_the_sandboxs_processors_and_memory(server):
    server.apply(FILE, "--adopt")
    (sandbox,) = server.fork("sized")
    assert server.sh(sandbox, CPUS).split() == ["1"] * 6
    total, available = memory_mib(server, sandbox)
    assert 200 < total <= 256
    server.sh(sandbox, "head -c 64M /dev/zero >/dev/shm/block")
    assert 56 <= available - memory_mib(server, sandbox)[1] <= 80


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the host has one processor")
def test_a_fork_of_another_size_sees_that_size_even_through_a_file_that_was_open(server):
    server.apply(FILE, "--adopt")
    (parent,) = server.fork("sized")
    begin = 'setsid python3 -ISc "$0" </dev/null >/dev/null 2>&1 & until [ -p /tmp/ask ]; do sleep 0.05; done'
    server.cli("exec", parent, "sh", "-c", begin, READER)
    child = resized(server, parent, 2, 512)
    server.cli("pause", child)
    server.cli("resume", child)
    for sandbox, cpus, mib in [(parent, "1", 256), (child, "2", 512)]:
        assert server.sh(sandbox, CPUS).split() == [cpus] * 6
        assert server.sh(sandbox, LIMIT) == str(mib << 20)
        assert server.sh(sandbox, "cat /tmp/ask") == str(mib << 10)


def test_a_sandbox_can_neither_change_its_limits_nor_see_anothers(server):
    server.apply(FILE, "--adopt")
    sandbox, other = server.fork("sized", 2)
    assert server.sh(sandbox, f"find /sys/fs/cgroup -writable -o -name '*{other}*' 2>/dev/null || :") == ""
    assert {line.split(":")[2] for line in server.sh(sandbox, "cat /proc/self/cgroup").splitlines()} == {"/"}


def test_the_figures_outlive_the_server_and_the_processes_that_serve_them(own_server):
    server = own_server
    server.apply(FILE)
    (sandbox,) = server.fork("sized")
    server.kill()
    server.start()
    assert memory_mib(server, sandbox)[0] == 256
    helpers = server.host(f"pgrep -f 'size[s] {server.cgroup}'").split()
    assert len(helpers) == 2
    for pid in helpers:
        os.kill(int(pid), signal.SIGKILL)
    eventually(lambda: "262144" in server.cli("exec", sandbox, "cat", "/proc/meminfo", check=False).stdout)
    server.sh(sandbox, "setsid sleep inf </dev/null >/dev/null 2>&1 &")
    assert memory_mib(server, server.fork(sandbox)[0])[0] == 256
