"""A search whose host fails under it must score and pick as if nothing had happened."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest
from authoring import SMALL, read
from cluster_support import running_cluster
from test_container import UNDUMPABLE
from test_operations import small_disk  # noqa: F401

APP = f'template "app" {{ {SMALL}; }}\n'
ROUNDS = ["round-1", "round-2", "round-3"]
BEFORE_WRITE, BEFORE_CAPTURE, BEFORE_SCORE = "123"


def gate(stage):
    """A child waits here until the test ends this process."""
    return f"sleep 9000.{stage}$AENV_FORK_SEED || true"


# As an agent would, a child carries on after a write that fails.
WORK = f"""
    run "{gate(BEFORE_WRITE)}; echo $AENV_FORK_SEED >/move-$AENV_FORK_SEED; sync; {gate(BEFORE_CAPTURE)}"
    score "{gate(BEFORE_SCORE)}; cat /move-* | tee /moves | cksum | cut -d' ' -f1"
    collect "/moves"
"""
SEARCH = f"""{APP}
fork "round-1" from="app" count=3 seed=7 parallel=2 {{ {WORK} }}
fork "round-2" from="round-1" pick="highest" keep=2 count=2 seed=7 parallel=2 {{ {WORK} }}
fork "round-3" from="round-2" pick="lowest" keep=2 count=2 seed=7 parallel=2 {{ {WORK} }}
snapshot "best" from="round-3" pick="highest"
"""


def waiting():
    """The process of each gate, with its stage and its child's seed. Tests see only their own processes."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_text(errors="replace").split("\0")
            if words[0] == "sleep" and words[1].startswith("9000."):
                yield int(process.name), (words[1][5], int(words[1][6:]))


def release(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)


def full_disk(server, pid):
    filler = server.home.parent / "filler"
    server.host(f"for size in 256M 8M 256K 4K; do while fallocate -l $size {filler}-$((++n)); do :; done; done")
    try:
        time.sleep(1.5)
        release(pid)
        time.sleep(3)
    finally:
        server.host(f"rm {filler}-*")


def failed_capture(server, pid):
    server.host(f"chattr +i {server.home}/parts")
    try:
        release(pid)
        time.sleep(4)
    finally:
        server.host(f"chattr -i {server.home}/parts")


def killed_sandbox(_, pid):
    while not (status := Path(f"/proc/{pid}/status").read_text()).split("NSpid:")[1].split("\n")[0].endswith("\t1"):
        pid = int(status.split("PPid:")[1].split()[0])
    assert pid != 1
    os.kill(pid, signal.SIGKILL)


def killed_server(server, _):
    server.kill()
    server.start()


def killed_node(cluster, pid):
    sandboxes = {line.rpartition("/")[2] for line in Path(f"/proc/{pid}/cgroup").read_text().split()}
    ((name, node),) = [(name, node) for name, node in cluster.nodes.items() if sandboxes & node.guests()]
    node.kill()
    node.start()
    cluster.wait_for(**{name: "ready"})


def search(server, faults):
    """Runs the search from nothing, with each fault at its gate. Only a killed server calls for a second apply."""
    server.file.write_text(SEARCH)
    server.cli("destroy", server.file)
    log, deadline = server.folder / "apply.log", time.monotonic() + 450
    while True:
        was_killed = False
        with open(log, "a") as output, server.popen("apply", server.file, stdout=output, stderr=output) as apply:
            try:
                while apply.poll() is None:
                    assert time.monotonic() < deadline, log.read_text()
                    pid, place = next(waiting(), (None, None))
                    if fault := faults.pop(place, None):
                        was_killed |= fault is killed_server
                        fault(server, pid)
                    elif pid:
                        release(pid)
                    time.sleep(0.02)
            finally:
                apply.kill()
        if not was_killed:
            break
    print(log.read_text())
    assert apply.returncode == 0 and not faults
    fields = ["index", "parent", "seed", "status", "score", "attempts", "error", "files"]
    rounds = [[{field: row[field] for field in fields} for row in server.json("results", name)] for name in ROUNDS]
    return rounds, server.json("fork", "best", "--rm", "--", "sh", "-c", "cat /move-*")[0]["stdout"]


def check(server, seed, faults):
    """The faults strike the children that are picked, and the best of the last round."""
    calm = rounds, _ = search(server, {})
    assert {row["status"] for rows in rounds for row in rows} == {"ok"}
    picked = [rounds[number][row["parent"]] for number in (0, 1) for row in rounds[number + 1]]
    seeds = sorted({row["seed"] for row in [*picked, max(rounds[2], key=lambda row: row["score"])]})
    chance = random.Random(seed)
    victims = chance.sample(seeds, len(faults))
    plan = {(chance.choice(stages), victim): fault for (fault, stages), victim in zip(faults, victims, strict=True)}
    assert search(server, plan) == calm


ANYWHERE = [BEFORE_WRITE, BEFORE_CAPTURE, BEFORE_SCORE]
FAULTS = [
    (full_disk, [BEFORE_CAPTURE]),
    (full_disk, [BEFORE_WRITE, BEFORE_SCORE]),
    (failed_capture, [BEFORE_CAPTURE]),
    (killed_sandbox, ANYWHERE),
    (killed_server, ANYWHERE),
]


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3))])
def test_a_search_on_a_failing_host_scores_and_picks_the_same(small_disk, new_server, seed):  # noqa: F811
    check(new_server(home=small_disk / "home"), seed, FAULTS)


@pytest.mark.slow
def test_a_search_that_loses_nodes_scores_and_picks_the_same():
    with running_cluster() as cluster:
        check(cluster, 1, [(killed_node, [stage]) for stage in ANYWHERE])


def test_a_child_that_cannot_be_captured_fails_alone(team):
    team.file.with_name("undumpable.py").write_text(UNDUMPABLE)
    wreck = "python3 /undumpable.py >/dev/null 2>&1 & until [ -e /tmp/ready ]; do sleep 0.1; done"
    team.apply(f"""{APP}
        fork "job" from="app" count=2 {{
            copy "undumpable.py" "/undumpable.py"
            run "[ $AENV_FORK_INDEX = 0 ] || {{ {wreck}; }}"
            score "echo $AENV_FORK_INDEX"
        }}
    """)
    fine, wrecker = team.json("results", "job")
    assert (fine["score"], wrecker["status"], wrecker["attempts"]) == (0, "failed", 1)
    assert "capturing" in wrecker["error"]


def test_a_failing_on_fork_command_is_the_childs_own_and_a_missing_volume_is_not(team):
    job = 'fork "job" from="{}" count=2 {{ run "true"; on-fork "exit $AENV_FORK_INDEX"; }}'
    team.apply(APP + job.format("app"))
    assert [row["status"] for row in team.json("results", "job")] == ["ok", "failed"]

    team.api("POST", "/volumes", json={"name": "gone"}).raise_for_status()
    mounted = APP + 'snapshot "mounted" from="app" { mount "gone" "/data"; }\n'
    team.apply(mounted)
    assert read(team, "mounted", "/dev/null") == []
    other = team.file.with_name("other.aenv.kdl")
    other.write_text(job.format("mounted").replace('"job"', '"later"'))
    team.api("DELETE", "/volumes/gone").raise_for_status()
    failed = team.cli("apply", other, check=False)
    assert failed.returncode == 1 and team.json("results", "later") == []
    team.cli("destroy", other)
