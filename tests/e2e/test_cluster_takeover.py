"""Applies and builds that their scheduler leaves half done."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Template
from harness import eventually
from test_cluster import cluster, declare, shared  # noqa: F401
from test_disturbed_search import release, waiting

# ruff: noqa: F811

JOBS = """
fork "first" from="box" count=1 { run "true"; score "echo $RANDOM$RANDOM"; }
fork "second" from="first" pick="highest" count=3 parallel=1 {
    run "sleep 9000.1$AENV_FORK_INDEX || true"
    score "echo $AENV_FORK_INDEX"
}
"""


def gate_of(index):
    return eventually(lambda: next((pid for pid, place in waiting() if place == ("1", index)), None))


def replace_scheduler(cluster, how):
    old = cluster.leader()
    cluster.add_scheduler()
    old.signal(how)
    eventually(lambda: "serving at" in cluster.schedulers[-1].log())
    cluster.schedulers.remove(old)
    old.close()


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_an_apply_carries_on_and_redoes_only_the_child_that_was_at_work(cluster, how):
    file = declare(cluster, JOBS.replace("sleep 9000.1", "echo "))
    file.write_text(JOBS)
    with ThreadPoolExecutor() as callers:
        applying = callers.submit(cluster.cli, "apply", file, "--rerun", "first")
        release(gate_of(0))
        gate_of(1)
        (first,) = cluster.json("results", "first")
        replace_scheduler(cluster, how)
        for index in (1, 2):
            release(gate_of(index))
    assert "Carrying on" in applying.result().stderr
    assert cluster.json("results", "first") == [first]
    assert [child["score"] for child in cluster.json("results", "second")] == [0, 1, 2]
    cluster.cli("destroy", file)


@pytest.mark.parametrize("how", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_an_sdks_build_carries_on(cluster, monkeypatch, how):
    for name, value in cluster.env().items():
        monkeypatch.setenv(name, value)
    # Each case has a step of its own, which no cache has.
    step = f"sleep 9000.10 || true; echo built >/built # {how.name}"
    steps = Template().from_template("box").set_user("root").run_cmd(step)
    with ThreadPoolExecutor() as callers:
        building = callers.submit(Template.build, steps, "built", memory_mb=128)
        gate_of(0)
        replace_scheduler(cluster, how)
        release(gate_of(0))
    building.result()
    assert cluster.json("fork", "built", "--rm", "--", "cat", "/built")[0]["stdout"] == "built\n"
    cluster.cli("template", "rm", "built")


def test_a_standby_has_the_results_ready_and_an_earlier_leader_serves_none_that_were_replaced(cluster, tmp_path):
    file = declare(cluster, 'fork "dice" from="box" count=1 { run "head -c 99 /dev/urandom >/out"; collect "/out"; }')

    def collected(folder):
        cluster.cli("results", "dice", "--out", tmp_path / folder)
        return next((tmp_path / folder).rglob("out")).read_bytes()

    first, old = cluster.leader(), collected("old")
    second = cluster.add_scheduler()
    stored = int(cluster.sql("SELECT count(*) FROM cluster_files"))
    eventually(lambda: len([*second.home.glob("copies/[!.]*")]) == stored)
    with cluster.store.killed():
        first.kill(signal.SIGTERM)
        eventually(lambda: "serving at" in second.log())
        assert collected("kept") == old

    cluster.cli("apply", file, "--rerun", "dice")
    new = collected("new")
    cluster.schedulers.remove(second)
    second.close()
    first.start()
    assert collected("back") == new != old
    cluster.cli("destroy", file)
