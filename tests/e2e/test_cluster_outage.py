"""PostgreSQL goes away. Sandboxes and their commands run on, only new work waits, and nothing runs twice."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from cluster_support import LEASE_SECONDS
from harness import eventually
from test_cluster import blocked, cluster, declare, read_through, remembering, row, shared, tell  # noqa: F401

# ruff: noqa: F811

COUNT = "i=0; until [ -e /stop ]; do echo $i; i=$((i+1)); sleep 0.1; done; echo printed $i"
JOB = """
fork "job" from="box" count=2 {
    run "touch /waiting; sleep 8; echo child $AENV_FORK_INDEX >/result"
    collect "/result"
}
"""


def on_every_node(cluster):
    """Sandboxes that remember the word `kept`, and the node of each."""
    children = set(cluster.fork(remembering(cluster, "kept"), 40))
    guests = {name: sorted(node.guests() & children)[:4] for name, node in cluster.nodes.items()}
    assert all(guests.values()), guests
    homes = {sandbox: name for name, sandboxes in guests.items() for sandbox in sandboxes}
    cluster.cli("rm", *children - homes.keys())
    return homes


def one_on_each(homes):
    return {name: sandbox for sandbox, name in homes.items()}


def epochs(cluster):
    return cluster.sql("SELECT epoch FROM cluster_scheduler UNION ALL SELECT epoch FROM cluster_nodes ORDER BY 1")


def where_all(cluster, sandboxes):
    guests = {name: node.guests() for name, node in cluster.nodes.items()}
    return {sandbox: "+".join(name for name in guests if sandbox in guests[name]) for sandbox in sandboxes}


class Load:
    """In each sandbox, a command that prints without end, and one short command after another."""

    def __init__(self, cluster, sandboxes, stack):
        self.cluster, self.stopping, self.streams = cluster, threading.Event(), {}
        self.finished = dict.fromkeys(sandboxes, 0)
        threads = stack.enter_context(ThreadPoolExecutor(len(sandboxes)))
        stack.callback(self.stopping.set)
        for sandbox in sandboxes:
            with open(cluster.folder / sandbox, "w") as output:
                self.streams[sandbox] = stack.enter_context(
                    cluster.popen("exec", sandbox, "sh", "-c", COUNT, stdout=output)
                )
            stack.callback(self.streams[sandbox].kill)
        self.loops = [threads.submit(self.loop, sandbox) for sandbox in sandboxes]

    def loop(self, sandbox):
        while not self.stopping.wait(0.3):
            gateway = self.cluster.gateways[self.finished[sandbox] % 2]
            said = self.cluster.cli("exec", sandbox, "sh", "/tell", "x", env={"AENV_URL": gateway.url}).stdout
            self.finished[sandbox] += 1
            assert said == "kept" + "x" * self.finished[sandbox] + "\n"

    def progress(self):
        for loop in self.loops:
            assert not loop.done(), loop.exception()
        return [*self.finished.values(), *((self.cluster.folder / it).stat().st_size for it in self.streams)]

    def wait_for_progress(self):
        before = self.progress()
        eventually(lambda: all(now > then + 1 for now, then in zip(self.progress(), before, strict=True)))

    def finish(self):
        self.stopping.set()
        for loop in self.loops:
            loop.result()
        for sandbox, stream in self.streams.items():
            self.cluster.sh(sandbox, "touch /stop")
            assert (stream.communicate(timeout=60)[1], stream.returncode) == ("", 0)
            *numbers, last = (self.cluster.folder / sandbox).read_text().splitlines()
            assert numbers == [str(number) for number in range(int(last.removeprefix("printed ")))]


@pytest.mark.parametrize("seconds", [20, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
def test_a_cluster_under_load_loses_nothing_while_postgres_is_stopped(cluster, tmp_path, seconds):
    homes, paused, standby = on_every_node(cluster), remembering(cluster, "paused"), cluster.add_scheduler()
    cluster.cli("pause", paused)
    pool = declare(cluster, 'pool "spares" from="box" warm=1')
    before, job = epochs(cluster), tmp_path / "job.aenv.kdl"
    job.write_text(JOB)

    with contextlib.ExitStack() as stack:
        load = Load(cluster, list(one_on_each(homes).values()), stack)
        callers = stack.enter_context(ThreadPoolExecutor())
        eventually(lambda: cluster.json("status")["pools"][0]["ready"] == 1)
        known = {sandbox for node in cluster.nodes.values() for sandbox in node.guests()}
        working = callers.submit(cluster.cli, "apply", job)
        eventually(lambda: sum(len(node.guests() - known) for node in cluster.nodes.values()) == 2)

        renewed = min(homes.keys() - load.streams.keys())

        with cluster.postgres.stopped():
            ends = time.monotonic() + seconds
            # These timeouts are shorter than the outage, and must not run while their callers wait.
            route = f"/sandboxes/{renewed}/timeout"
            renewing = callers.submit(cluster.api, "POST", route, json={"timeout": 18}, timeout=seconds + 200)
            body = {"templateID": "spares", "timeout": 18}
            creating = callers.submit(cluster.api, "POST", "/sandboxes", json=body, timeout=seconds + 200)
            resuming = callers.submit(cluster.cli, "resume", paused)
            while time.monotonic() < ends:
                time.sleep(min(10, max(0, ends - time.monotonic())))
                load.wait_for_progress()
            assert [waiting.done() for waiting in (working, creating, resuming)] == [False] * 3
            assert homes.keys() <= {it["id"] for it in cluster.json("ls") if it["state"] == "running"}
            assert all(httpx.get(f"{role.url}/health", verify=False).is_success for role in cluster.roles())

        created = creating.result().raise_for_status().json()["sandboxID"]
        renewing.result().raise_for_status()
        time.sleep(1)
        cluster.api("POST", route, json={"timeout": 3600}).raise_for_status()
        assert tell(cluster, created, "new") == "new"
        resuming.result(), working.result()
        # By now a node or a leader that was to be given up has been.
        time.sleep(max(0, ends + LEASE_SECONDS + 3 - time.monotonic()))
        load.finish()

    assert where_all(cluster, homes) == homes and epochs(cluster) == before
    assert (tell(cluster, paused), len(cluster.where(paused))) == ("paused", 1)
    cluster.cli("results", "job", "--out", tmp_path)
    assert [(tmp_path / f"{index}/result").read_text() for index in range(2)] == ["child 0\n", "child 1\n"]
    for file in (job, pool):
        cluster.cli("destroy", file)
    cluster.schedulers.remove(standby)
    standby.close()


@pytest.mark.slow
def test_sandboxes_outlast_a_silent_database_with_no_scheduler_and_a_node_that_restarts(cluster):
    homes = on_every_node(cluster)
    leader = cluster.leader()
    with cluster.postgres.silent():
        time.sleep(LEASE_SECONDS)
        leader.kill()
        cluster.nodes["a"].kill()
        cluster.nodes["a"].launch()
        time.sleep(2 * LEASE_SECONDS)
        assert where_all(cluster, homes) == homes
        leader.launch()
    cluster.wait_for_roles()
    time.sleep(LEASE_SECONDS + 2)
    assert where_all(cluster, homes) == homes
    assert [tell(cluster, sandbox) for sandbox in one_on_each(homes).values()] == ["kept"] * 3


@pytest.mark.slow
def test_a_node_that_is_cut_off_during_an_outage_stops_alone(cluster):
    homes = on_every_node(cluster)
    with cluster.postgres.stopped():
        cluster.hosts["c"].plug(False)
        eventually(lambda: not cluster.nodes["c"].guests())
        time.sleep(LEASE_SECONDS)
    cluster.wait_for(a="ready", b="ready", c="lost")
    cluster.hosts["c"].plug(True)
    cluster.wait_for(c="ready")
    assert where_all(cluster, homes) == {sandbox: name.replace("c", "") for sandbox, name in homes.items()}
    assert row(cluster, one_on_each(homes)["c"])["state"] == "stopped"


@pytest.mark.slow
def test_a_node_that_only_the_scheduler_hears_keeps_its_sandboxes(cluster):
    name, before = "a", epochs(cluster)
    with cluster.only_on(name):
        sandbox = remembering(cluster, "kept")
    with blocked(cluster.hosts[name], "dport", 5432):
        time.sleep(2 * LEASE_SECONDS)
        assert (tell(cluster, sandbox), cluster.rows()[name]["state"]) == ("kept", "ready")
    assert epochs(cluster) == before


def test_a_gateway_that_cannot_read_the_keys_refuses_no_good_one(cluster):
    sandbox = remembering(cluster, "kept")
    assert read_through(cluster.gateways[1], sandbox).status_code == 401
    cluster.sql("ALTER TABLE api_keys RENAME TO unreadable")
    try:
        time.sleep(1)
        assert read_through(cluster.gateways[1], sandbox, X_API_Key=cluster.key).status_code == 200
        assert read_through(cluster.gateways[1], sandbox, X_API_Key="e2b_wrong").status_code == 401
    finally:
        cluster.sql("ALTER TABLE unreadable RENAME TO api_keys")
