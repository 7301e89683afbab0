"""Forks and snapshots of paused sandboxes, and `--no-memory` as the way out when processes cannot be kept."""

import pytest
from authoring import SMALL

# `sh /tell WORD` answers with every word so far, which only a process's memory holds. The `on-fork` needs that process.
FILE = f"""
template "keeper" {{
    {SMALL}
    write "/keeper" "echo $$ >/pid; while read -r word </ask; do kept=$kept$word; echo $kept >/answer; done"
    write "/tell" "echo $1 >/ask; cat /answer"
    write "/is-kept" "grep -qs keepe[r] /proc/$(cat /pid)/cmdline"
    run "mkfifo /ask /answer"
    start "exec sh /keeper"
    ready run="sh /is-kept"
    on-fork "sh /is-kept"
    on-fork "echo $AENV_SANDBOX_ID >/forked"
}}
"""


def state(server, sandbox):
    """What its file holds, and what its process remembers, if it has one."""
    return server.sh(sandbox, "cat /file; if sh /is-kept; then sh /tell; fi").split()


def states(server):
    return {row["id"]: row["state"] for row in server.json("ls")}


def keeper(server):
    server.apply(FILE)
    (sandbox,) = server.fork("keeper")
    server.sh(sandbox, "echo written >/file; sh /tell remembered")
    return sandbox


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_paused_sandbox_is_forked_and_snapshotted_without_waking(team):
    parent = keeper(team)
    team.cli("pause", parent)
    events = team.api("GET", f"/aenv/v1/sandboxes/{parent}/events").json()

    child, sibling = team.fork(parent, 2)
    (booted,) = team.fork(parent, 1, "--no-memory")
    team.cli("snapshot", parent, "--name", "whole")
    team.cli("snapshot", parent, "--name", "files", "--no-memory")
    assert team.api("GET", f"/aenv/v1/sandboxes/{parent}/events").json() == events

    team.sh(child, "echo changed >/file; sh /tell more")
    assert state(team, child) == ["changed", "rememberedmore"]
    assert state(team, booted) == ["written"]
    assert team.sh(sibling, "cat /forked /etc/hostname").split() == [sibling, sibling]
    team.cli("resume", parent)
    assert state(team, parent) == state(team, sibling) == ["written", "remembered"]

    team.cli("rm", "--all")
    assert state(team, *team.fork("whole")) == ["written", "remembered"]
    assert state(team, *team.fork("files")) == ["written"]
    team.cli("template", "rm", "whole", "files")


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_without_memory_the_files_are_kept_and_a_failing_on_fork_stops_nothing(team):
    parent = keeper(team)
    team.cli("snapshot", parent, "--name", "whole")
    team.cli("snapshot", parent, "--name", "files", "--no-memory")
    children = [*team.fork(parent, 1, "--no-memory"), *team.fork("whole", 1, "--no-memory"), *team.fork("files")]
    for child in [*children, *team.fork(children[0])]:
        assert state(team, child) == ["written"] and team.sh(child, "cat /forked") == child

    team.cli("resume", parent, "--no-memory")
    assert state(team, parent) == ["written", "remembered"], "it was running"
    team.cli("pause", parent)
    team.cli("resume", parent, "--no-memory")
    assert state(team, parent) == state(team, *team.fork(parent)) == ["written"]

    team.cli("rollback", children[0], "files")
    assert team.sh(children[0], "cat /forked") == children[0]
    team.cli("rollback", parent, "whole")
    team.sh(parent, "kill $(cat /pid); while sh /is-kept; do sleep 0.05; done")
    assert "is-kept" in team.cli("fork", parent, check=False).stderr, "with memory, `on-fork` must succeed"
    team.cli("template", "rm", "whole", "files")


def test_a_pause_that_cannot_be_restored_names_the_way_out_which_works(new_server):
    server = new_server()
    sandbox = keeper(server)
    images = f"find {server.home}/parts -name inventory.img"
    before = set(server.host(images).split())
    server.cli("pause", sandbox)
    (image,) = set(server.host(images).split()) - before
    server.host(f"echo damaged >{image}")

    for verb in ("fork", "resume"):
        assert f"`aenv {verb} --no-memory`" in server.cli(verb, sandbox, check=False).stderr
        assert states(server)[sandbox] == "paused"
        assert state(server, server.cli(verb, sandbox, "--no-memory").stdout.strip()) == ["written"]


def test_a_capture_that_fails_names_the_way_out_which_works(team):
    sandbox = keeper(team)
    # CRIU cannot save a process that another traces.
    traced = "import ctypes, time; ctypes.CDLL(None).ptrace(0, 0, 0, 0); open('/traced', 'w'); time.sleep(600)"
    team.sh(sandbox, f'(python3 -c "{traced}"; true) >/dev/null 2>&1 & until [ -e /traced ]; do sleep 0.05; done')

    for verb, *flags in (["fork"], ["snapshot", "--name", "files"], ["pause"]):
        assert f"`aenv {verb} --no-memory`" in team.cli(verb, sandbox, *flags, check=False).stderr
        assert state(team, sandbox) == ["written", "remembered"]
        team.cli(verb, sandbox, *flags, "--no-memory")
    assert state(team, *team.fork(sandbox)) == ["written"]
    team.cli("template", "rm", "files")
