"""What containers' captures share and store, counted in bytes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from direct import Direct
from harness import PYTHON, STOCK_CRIU, eventually

SERVER = """
import os, socketserver, sys, zlib
heap = bytearray(int(sys.argv[1]) << 20)
def rewrite(first_mib, mib):
    for start in range(first_mib << 20, (first_mib + mib) << 20, 1 << 16):
        heap[start : start + (1 << 16)] = os.urandom(1 << 16)
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        if line := self.rfile.readline():
            self.wfile.write(b"%r\\\\n" % (eval(line),))
rewrite(0, int(sys.argv[1]))
socketserver.TCPServer(("127.0.0.1", 8080), Handler).serve_forever()
"""
SUM = "zlib.crc32(heap)"


def template(heap_mib):
    return f'''template "heap" {{
        {PYTHON}; cpus 1; memory "{heap_mib + 512}MiB"
        write "/serve.py" """{SERVER}"""
        start "exec python3 /serve.py {heap_mib}"
        ready port=8080
    }}'''


def ask(api, sandbox, expression):
    return api.run(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/8080; echo '{expression}' >&3; read -r it <&3; echo $it")


def stored_mib(server):
    return int(server.host(f"du -skc {server.home}/layers {server.home}/parts | tail -1").split()[0]) / 1024


def kib(path, *fields):
    return sum(int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(fields))


def own_mib(server, sandbox):
    """The pages that it has written and that nothing else maps, and its page tables."""
    pids = server.host(f"sort -u $(find /sys/fs/cgroup/ -path '*/{server.cgroup}/{sandbox}/cgroup.procs')").split()
    assert len(pids) == 2
    return (
        sum(kib(f"/proc/{it}/smaps_rollup", "Private_Dirty") + kib(f"/proc/{it}/status", "VmPTE") for it in pids) / 1024
    )


def test_a_child_of_a_gib_costs_little_and_so_do_its_snapshot_and_its_own_children(own_server):
    server, api = own_server, Direct(own_server)
    server.apply(template(1024))
    parent, sibling = api.fork("heap", 2)
    original = ask(api, sibling, SUM)
    assert own_mib(server, sibling) <= 6

    api.run(parent, "head -c 1G /dev/urandom >/large")
    server.cli("snapshot", parent, "--name", "first")
    before = stored_mib(server)
    ask(api, parent, "rewrite(100, 16)")
    api.run(parent, "printf x | dd of=/large bs=1 seek=500000000 conv=notrunc status=none")
    server.cli("snapshot", parent, "--name", "second")
    assert 16 <= stored_mib(server) - before <= 24

    changed, file = ask(api, parent, SUM), api.run(parent, "cksum /large")
    assert changed != original == ask(api, sibling, SUM)
    for source in ("second", parent):
        child, _ = api.fork(source, 2)
        assert ask(api, child, SUM) == changed and own_mib(server, child) <= 6
        assert api.run(child, "cksum /large") == file

    before = stored_mib(server)
    server.cli("pause", sibling)
    assert stored_mib(server) - before <= 8
    server.cli("resume", sibling)
    assert ask(api, sibling, SUM) == original and own_mib(server, sibling) <= 6


@pytest.mark.slow
@pytest.mark.alone
def test_a_thousand_children_of_a_gib_answer(own_server):
    server, api = own_server, Direct(own_server)
    server.apply(template(1024))
    (first,) = api.fork("heap")
    expected, before = ask(api, first, "heap[-8:]"), kib("/proc/meminfo", "MemAvailable")
    children = api.fork("heap", 1000)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda child: ask(api, child, "heap[-8:]"), children)) == {expected}
    print(f"{(before - kib('/proc/meminfo', 'MemAvailable')) / 1024 / 1000:.1f} MiB of the host each, all included")
    print(f"{own_mib(server, children[-1]):.1f} MiB of their own")


@pytest.mark.quick
def test_children_keep_their_memory_when_the_holders_are_killed_and_later_ones_share_again(own_server):
    server, api = own_server, Direct(own_server)
    server.apply(template(64))
    (parent,) = api.fork("heap")
    ask(api, parent, "rewrite(3, 1)")
    expected = ask(api, parent, SUM)
    holders = server.holders()
    assert holders
    for pid in holders:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not set(holders) & set(server.holders()))

    before = stored_mib(server)
    child, _ = api.fork(parent, 2)
    assert stored_mib(server) - before <= 8
    assert ask(api, parent, SUM) == ask(api, child, SUM) == expected
    assert own_mib(server, child) <= 6


@pytest.mark.skipif(not STOCK_CRIU.exists(), reason="there is no stock CRIU: run tests/setup")
def test_a_stock_criu_restores_what_ours_stored_and_the_other_way_round(own_server):
    server, api = own_server, Direct(own_server)
    server.apply(template(64))
    (sandbox,) = api.fork("heap")
    ours = server.settings | {}
    for turn, settings in enumerate([ours | {"criu": STOCK_CRIU}, ours]):
        for step in range(3):
            ask(api, sandbox, f"rewrite({10 * turn + step}, 2)")
            server.cli("snapshot", sandbox, "--name", "line")
        expected = ask(api, sandbox, SUM)
        server.shutdown()
        server.settings = settings
        server.start()
        server.cli("resume", sandbox, check=False)
        child, _ = api.fork("line", 2)
        assert ask(api, sandbox, SUM) == ask(api, child, SUM) == expected
        assert (own_mib(server, child) > 64) == ("criu" in settings)


def test_an_idle_sandbox_is_stored_without_its_envd_unless_it_has_something_to_lose(own_server):
    server, api = own_server, Direct(own_server)
    server.apply(f'template "idle" {{ {PYTHON}; }}')

    def dumps():
        return len(server.host(f"find {server.home}/parts -name pstree.img").split())

    (parent,) = api.fork("idle")
    look = "cat /dev/shm/kept /proc/sys/kernel/random/boot_id"
    seen = api.run(parent, f"echo kept >/dev/shm/kept; {look}")
    (child,) = api.fork(parent)
    assert api.run(child, look) == seen and dumps() == 0

    for change, look in [
        ("ipcmk --queue", "wc -l </proc/sysvipc/msg"),
        ("echo nameserver 127.0.0.53 >/etc/resolv.conf", "cat /etc/resolv.conf"),
    ]:
        (parent,) = api.fork("idle")
        api.run(parent, change)
        (child,) = api.fork(parent)
        assert api.run(child, look) == api.run(parent, look) != api.run(api.fork("idle")[0], look)
