"""The fork contract, on both backends."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PYTHON, eventually

pytestmark = pytest.mark.both

FIRST_NOTE = "written before the snapshot"

# One command for each child, since starting one is the costly part in the lab.
REPORT = """
notes list
notes add "child $AENV_FORK_INDEX" >/dev/null
echo "child $AENV_FORK_INDEX" >> /work/file
notes draw
echo $AENV_SANDBOX_ID $AENV_FORK_INDEX $AENV_FORK_COUNT $AENV_FORK_SEED
read -r host </proc/sys/kernel/hostname; read -r machine </etc/machine-id; echo $host $machine
od -An -N16 -tx8 /dev/urandom
"""


def notes(server, sandbox):
    return json.loads(server.cli("exec", sandbox, "notes", "list").stdout)


def state(server, sandbox):
    """What its process remembers, and the lines of its file."""
    remembered, *lines = server.sh(sandbox, "notes list; cat /work/file 2>/dev/null || true").splitlines()
    return json.loads(remembered), lines


@pytest.mark.quick(every_case=True)
def test_a_wide_fork_keeps_the_contract(example):
    count = example.wide
    children = example.json("fork", "snap", "--count", count, "--", "sh", "-ec", REPORT)
    assert [child["index"] for child in children] == list(range(count))
    remembered, draws, variables, names, entropy = zip(*(it["stdout"].splitlines() for it in children), strict=True)

    assert {tuple(json.loads(line)) for line in remembered} == {(FIRST_NOTE,)}
    assert len(set(draws)) == count, "on-fork has reseeded the running process"
    assert len(set(entropy)) == count
    for child, line, name in zip(children, variables, names, strict=True):
        assert line.split()[:3] == [child["id"], str(child["index"]), str(count)]
        assert name.split()[0] == child["id"]
    assert len({line.split()[3] for line in variables}) == count, "seeds"
    assert len({name.split()[1] for name in names}) == count, "machine ids"
    assert len({child["id"] for child in children}) == count

    with ThreadPoolExecutor(4) as pool:
        states = list(pool.map(lambda child: state(example, child["id"]), children))
    assert states == [([FIRST_NOTE, f"child {index}"], [f"child {index}"]) for index in range(count)]
    (later,) = example.fork("snap")
    assert state(example, later) == ([FIRST_NOTE], []), "nothing reached the snapshot"


@pytest.mark.slow_in_lab
def test_a_childs_token_opens_only_that_child(example):
    first, second = example.api("POST", "/aenv/v1/fork", json={"source": "snap", "count": 2}).json()

    def read(child, token):
        headers = {"X-API-Key": "", "E2b-Sandbox-Id": child["id"], "E2b-Sandbox-Port": "49983", "X-Access-Token": token}
        return example.api("GET", "/files?path=/etc/hostname", headers=headers)

    assert read(first, first["access_token"]).text.strip() == first["id"]
    assert read(second, first["access_token"]).status_code == 401


@pytest.mark.quick
def test_a_running_sandbox_forks_without_cutting_its_command_and_so_does_a_fork(example):
    (parent,) = example.fork("snap")
    script = "notes add parent >/dev/null; echo parent >/work/file; echo before; read -r line; echo $line; exit 7"
    with example.popen("exec", parent, "sh", "-c", script, stdin=-1) as command:
        assert command.stdout.readline() == "before\n"
        child, sibling = example.fork(parent, 2)
        assert command.communicate("after\n", timeout=120)[0] == "after\n"
    assert command.returncode == 7

    example.sh(child, "notes add child; echo child >>/work/file")
    (grandchild,) = example.fork(child)
    example.sh(grandchild, "notes add grandchild; echo grandchild >>/work/file")
    example.sh(parent, "notes add later; echo later >>/work/file")
    for sandbox, lines in [
        (parent, ["parent", "later"]),
        (sibling, ["parent"]),
        (child, ["parent", "child"]),
        (grandchild, ["parent", "child", "grandchild"]),
    ]:
        assert state(example, sandbox) == ([FIRST_NOTE, *lines], lines)


def test_the_clock_is_right_however_old_the_snapshot(example):
    (parent,) = example.fork("snap")
    example.cli("snapshot", parent, "--name", "aged")
    time.sleep(3)
    (child,) = example.fork("aged")
    # A stale clock is behind, and the time that a command takes to start can only hide that. So it is started first.
    with example.popen("exec", child, "bash", "-c", "echo; read -r; echo $EPOCHREALTIME", stdin=-1) as command:
        command.stdout.readline()
        before = time.time()
        inside = float(command.communicate("\n", timeout=120)[0])
    assert before - 1 < inside < time.time() + 1


@pytest.mark.quick
def test_five_pauses_keep_every_file_the_memory_and_the_identity(example):
    (sandbox,) = example.fork("snap")
    identity = "cat /proc/sys/kernel/hostname /etc/machine-id; echo $AENV_SANDBOX_ID $AENV_FORK_SEED"
    token = example.api("POST", f"/aenv/v1/sandboxes/{sandbox}/connect").json()["access_token"]
    before = example.sh(sandbox, identity)
    for turn in range(5):
        assert example.sh(sandbox, f"notes add {turn} >/dev/null; echo {turn} >/work/{turn}; cat /work/*").split() == [
            str(earlier) for earlier in range(turn + 1)
        ]
        example.cli("pause", sandbox)
        assert [(row["id"], row["state"]) for row in example.json("ls")] == [(sandbox, "paused")]
        example.cli("resume", sandbox)
    assert example.sh(sandbox, "cat /work/*").split() == list("01234")
    assert notes(example, sandbox) == [FIRST_NOTE, *"01234"]
    assert example.sh(sandbox, identity) == before
    assert example.api("POST", f"/aenv/v1/sandboxes/{sandbox}/connect").json()["access_token"] == token


@pytest.mark.quick
@pytest.mark.slow_in_lab
def test_a_snapshot_outlives_its_sandbox_and_template_and_then_nothing_is_left(own_server):
    server = own_server
    server.apply(f"""
        template "brief" {{ {PYTHON}; memory "256MiB"; start "exec sleep infinity"; }}
        pool "spares" from="brief" warm=1
        fork "pair" from="brief" count=1
    """)
    (sandbox,) = server.fork("brief")
    server.sh(sandbox, "echo kept >/file")
    server.cli("snapshot", sandbox, "--name", "orphan")
    server.cli("rm", sandbox)
    server.cli("destroy", server.file)
    server.cli("gc")
    assert server.json("ls") == []
    eventually(lambda: not [line for line in server.leftovers() if line.startswith("guest")])

    (child,) = server.fork("orphan")
    assert server.sh(child, "cat /file; grep -lx sleep /proc/[0-9]*/comm | wc -l") == "kept\n1"
    assert {"process", "guest", "mount", "cgroup"} <= {line.split()[0] for line in server.leftovers()}

    server.cli("rm", child)
    server.cli("template", "rm", "orphan")
    server.cli("gc")
    eventually(lambda: not server.stored())
    server.cli("shutdown")
    server.wait()
    assert server.leftovers() == []


@pytest.mark.quick
@pytest.mark.slow_in_lab
def test_a_failing_on_fork_command_hands_nothing_out(example):
    example.apply('snapshot "unlucky" from="snap" { on-fork "echo no luck >&2; exit 3"; }')
    refused = example.cli("fork", "unlucky", check=False)
    assert refused.returncode == 1 and "no luck" in refused.stderr
    assert example.json("ls") == []
    example.cli("destroy", example.file)
