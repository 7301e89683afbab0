"""Sandboxes that outgrow the memory that there is are paused, and none is killed."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import PYTHON, Server, eventually

UNIFIED = Path("/sys/fs/cgroup/cgroup.controllers").exists()
TOP = Path("/sys/fs/cgroup" if UNIFIED else "/sys/fs/cgroup/memory")
LIMIT_MIB = 900
FILE = f"""
template "app" {{ {PYTHON}; cpus 1; memory "512MiB"; }}
pool "spares" from="app" warm=2
"""
# It grows as fast as it can, says so, and then tells whoever asks whether it still has every byte.
KEEPER = """
import os
heap = [bytes([number]) * (1 << 20) for number in range(200)]
os.mkfifo("/ask")
while True:
    with open("/ask", "w") as answer:
        answer.write(str(all(piece.count(number) == 1 << 20 for number, piece in enumerate(heap))))
    os.unlink("/ask")
    os.mkfifo("/ask")
"""
GROW = """
setsid python3 -ISc "$0" </dev/null >/dev/null 2>&1 &
until [ -e /ask ]; do kill -0 $!; sleep 0.1; done
echo grown
"""


def limit(cgroup, mib):
    (cgroup / ("memory.max" if UNIFIED else "memory.limit_in_bytes")).write_text(str(mib << 20))


def states(server):
    return [row["state"] for row in server.json("ls")]


@pytest.fixture
def confined():
    """A server in a cgroup with a limit. Its guests' cgroup has the same, so that the kernel does kill past it."""
    server, cgroup = Server(), TOP / f"aenv-test-{uuid.uuid4().hex[:8]}"
    wrapper = server.folder / "aenv"
    wrapper.write_text(f'#!/bin/sh\necho $$ >{cgroup}/cgroup.procs\nexec {server.binary} "$@"\n')
    wrapper.chmod(0o755)
    server.binary = wrapper
    cgroup.mkdir()
    try:
        limit(cgroup, LIMIT_MIB)
        with contextlib.closing(server):
            limit(TOP / server.start().cgroup, LIMIT_MIB)
            yield server, cgroup
    finally:
        eventually(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


@pytest.mark.quick
def test_six_sandboxes_that_outgrow_their_cgroup_take_turns_and_none_is_killed(confined):
    server, cgroup = confined
    server.apply(FILE)
    parent, *_ = server.fork("app")
    sandboxes = [parent, *server.fork(parent, 5)]
    eventually(lambda: server.json("status")["pools"][0]["ready"] == 2)

    with ThreadPoolExecutor(len(sandboxes)) as threads:
        grown = threads.map(lambda it: server.cli("exec", it, "sh", "-ec", GROW, KEEPER, check=False), sandboxes)
        assert [(done.stdout, done.stderr) for done in grown] == [("grown\n", "")] * 6
    eventually(lambda: states(server).count("paused") >= 2)
    assert server.json("status")["pools"][0]["ready"] < 2
    assert [server.sh(sandbox, "timeout 60 cat /ask") for sandbox in sandboxes] == ["True"] * 6
    assert [row["limits_hit"] for row in server.json("ls")] == [[]] * 6

    # One that its user pauses stays paused, and the others carry on once there is room.
    kept = next(row["id"] for row in server.json("ls") if row["state"] == "paused")
    server.cli("pause", kept)
    for limited in (cgroup, TOP / server.cgroup):
        limit(limited, 4 * LIMIT_MIB)
    eventually(lambda: states(server).count("running") == 5)
    assert [row["id"] for row in server.json("ls") if row["state"] == "paused"] == [kept]


def test_the_project_that_outgrows_memory_is_the_one_that_gives_way(confined):
    server, _ = confined
    modest, greedy = server.project("modest"), server.project("greedy")
    for project in (modest, greedy):
        project.apply(FILE.replace("warm=2", "warm=0"))
    # It is idle, and the largest of all.
    (bystander,) = modest.fork("app")
    modest.cli("exec", bystander, "sh", "-ec", GROW, KEEPER)
    for sandbox in greedy.fork("app", 5):
        greedy.cli("exec", sandbox, "sh", "-ec", GROW, KEEPER.replace("range(200)", "range(120)"))
    eventually(lambda: "paused" in states(greedy))
    events = modest.api("GET", f"/aenv/v1/sandboxes/{bystander}/events").json()
    assert [event["state"] for event in events] == ["creating", "running"]


def test_a_jobs_children_that_outgrow_memory_only_take_longer(new_server):
    server = new_server()
    server.apply(FILE)
    limit(TOP / server.cgroup, LIMIT_MIB)
    grow = "import time; time.sleep(3); heap = b'x' * (200 << 20); time.sleep(3); print(len(heap) >> 20)"
    job = f'fork "job" from="app" count=5 {{ run #"python3 -ISc "{grow}""#; }}'
    server.apply(FILE + job)
    assert [(it["status"], it["output"].strip()) for it in server.json("results", "job")] == [("ok", "200")] * 5
    assert "a sandbox was paused" in server.log()


def test_admission_knows_the_limit_of_the_servers_own_cgroup(confined):
    server, cgroup = confined
    server.apply(FILE.replace("warm=2", "warm=0"))
    refusal = server.api("POST", "/sandboxes", json={"templateID": "app", "memoryMB": 2048})
    assert refusal.status_code == 400 and f"has {LIMIT_MIB} MiB" in refusal.text
    (sandbox,) = server.fork("app")
    server.sh(sandbox, "head -c 240M /dev/zero >/dev/shm/data")
    limit(cgroup, 560)
    refusal = server.api("POST", "/sandboxes", json={"templateID": "app"})
    assert refusal.status_code == 429 and "MiB of memory are available" in refusal.text
