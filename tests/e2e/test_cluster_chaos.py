"""Roles, the database and the bucket fail at random under load, and nothing that was acknowledged is lost."""

import collections
import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from cluster_support import running_cluster, silent
from harness import eventually
from sdk_support import busybox_image
from test_cluster import FILE

LEASE = 6
WORK = """
    run "echo $AENV_FORK_SEED >>/dev/shm/moves; sleep 1"
    score "echo 1$(md5sum </dev/shm/moves | tee /sum | tr -d a-f | cut -c-6)"
    collect "/sum"
"""
SEARCH = f"""
fork "round-1" from="box" count=3 seed=7 parallel=2 {{ {WORK} }}
fork "round-2" from="round-1" pick="highest" count=3 seed=7 parallel=2 {{ {WORK} }}
"""
READ = "pidof httpd >/dev/null && { cat /dev/shm/words 2>/dev/null || true; }"


class Faults:
    """Each lasts for a `with`."""

    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.struck_until = dict.fromkeys(cluster.nodes, 0.0)

    def next(self):
        cluster, choose = self.cluster, self.chance.choice
        node, scheduler, gateway = choose([*cluster.nodes]), choose(cluster.schedulers), choose(cluster.gateways)
        faults = {
            "node killed": lambda: self.on_node(node, killed(cluster.nodes[node])),
            "node cut off": lambda: self.on_node(node, unplugged(cluster.hosts[node])),
            "scheduler killed": lambda: killed(scheduler),
            "scheduler frozen": lambda: frozen(scheduler),
            "gateway killed": lambda: killed(gateway),
            "gateway cut off": lambda: silent(int(gateway.url.rpartition(":")[2])),
            "database killed": lambda: cluster.postgres.stopped(signal.SIGQUIT),
            "database cut off": cluster.postgres.silent,
            "bucket killed": cluster.store.killed,
            "bucket cut off": lambda: silent(9000),
        }
        name = choose([*faults])
        seconds = 1.5 * LEASE if self.chance.random() < 0.12 else self.chance.uniform(0.1, 1.5)
        return name, faults[name](), seconds

    @contextlib.contextmanager
    def on_node(self, name, fault):
        self.struck_until[name] = float("inf")
        with fault:
            yield
        self.struck_until[name] = time.monotonic()

    def restart_the_replaced(self):
        for scheduler in self.cluster.schedulers:
            if not scheduler.is_running():
                assert "lost its lease" in scheduler.log()[-500:], scheduler.log()[-2000:]
                scheduler.launch()


@contextlib.contextmanager
def killed(role):
    role.kill()
    yield
    role.launch()


@contextlib.contextmanager
def frozen(role):
    role.signal(signal.SIGSTOP)
    yield
    role.signal(signal.SIGCONT)


@contextlib.contextmanager
def unplugged(host):
    host.plug(False)
    yield
    host.plug(True)


@dataclass
class Kept:
    """What a client knows of a sandbox or a snapshot."""

    sent: list[str] = field(default_factory=list)
    acknowledged: set[str] = field(default_factory=set)
    is_safe: bool = False
    """A snapshot, or a sandbox whose pause was acknowledged and that nobody has tried to resume."""
    known_alive_at: float = field(default_factory=time.monotonic)

    def copy(self, is_safe):
        return Kept([*self.sent], {*self.acknowledged}, is_safe)

    def check(self, words):
        assert self.acknowledged <= {*words} <= {*self.sent} and len({*words}) == len(words), (words, self)
        assert [it for it in words if it in self.acknowledged] == [it for it in self.sent if it in self.acknowledged]


class Client:
    """Makes calls at random, none of them twice, and remembers which were acknowledged."""

    def __init__(self, cluster, faults, seed):
        self.cluster, self.faults, self.chance = cluster, faults, random.Random(seed)
        self.sandboxes, self.snapshots, self.deleted = {}, {}, set()
        self.names, self.counts = (f"w{seed}x{number}" for number in itertools.count()), collections.Counter()

    def call(self, verb, *arguments):
        gateway = self.chance.choice(self.cluster.gateways)
        began = time.strftime("%X")
        done = self.cluster.cli(verb, *arguments, check=False, env={"AENV_URL": gateway.url})
        print(f"{began} to {time.strftime('%X')}", verb, *arguments[:1], done.stderr.strip())
        self.counts[verb if done.returncode == 0 else "failed"] += 1
        return done.stdout if done.returncode == 0 else None

    def act(self):
        if len(self.sandboxes) < 3:
            source, kept = self.chance.choice([("box", Kept()), *self.snapshots.items()])
            kept = kept.copy(is_safe=False)
            if made := self.call("fork", source, "--timeout", "1d"):
                self.sandboxes[made.strip()] = kept
            return
        sandbox, kept = self.chance.choice([*self.sandboxes.items()])
        action = self.chance.choices(["write", "pause", "resume", "snapshot", "rm", "gc"], [8, 3, 3, 1, 1, 1])[0]
        if action == "write" and not kept.is_safe:
            word, asked_at = next(self.names), time.monotonic()
            kept.sent.append(word)
            if words := self.call("exec", sandbox, "sh", "-c", f"echo {word} >>/dev/shm/words; {READ}"):
                kept.acknowledged.add(word)
                kept.known_alive_at = asked_at
                kept.check(words.split())
        elif action == "pause" and not kept.is_safe:
            # One that is paused already is not asked to be again, so this answer is about a pause of its own.
            was_running = self.call("exec", sandbox, "true") is not None
            kept.is_safe = was_running and self.call("pause", sandbox) is not None
        elif action in ("resume", "write"):
            if kept.is_safe:
                kept.is_safe, kept.known_alive_at = False, time.monotonic()
            self.call("resume", sandbox)
        elif action == "snapshot" and len(self.snapshots) < 4:
            name = next(self.names)
            if self.call("snapshot", sandbox, "--name", name) is not None:
                self.snapshots[name] = kept.copy(is_safe=True)
        elif action == "rm":
            del self.sandboxes[sandbox]
            if self.call("rm", sandbox) is not None:
                self.deleted.add(sandbox)
        elif action == "gc":
            self.call("gc")

    def audit(self, rows):
        """With the cluster whole."""
        assert not self.deleted & rows.keys()
        for sandbox, kept in [*self.sandboxes.items()]:
            row = rows[sandbox]
            if row["state"] == "stopped":
                struck = [
                    name for name, until in self.faults.struck_until.items() if until > kept.known_alive_at - LEASE
                ]
                node = row["cause"].removeprefix("it was lost with its node").removeprefix(", ")
                assert not kept.is_safe and (node in struck or not node and struck), (row, kept, struck)
                self.counts["lost with a node"] += 1
                del self.sandboxes[sandbox]
                continue
            self.cluster.cli("resume", sandbox)
            kept.is_safe, kept.known_alive_at = False, time.monotonic()
            kept.check(self.cluster.sh(sandbox, READ).split())
        for name, kept in self.snapshots.items():
            kept.check(self.cluster.json("fork", name, "--rm", "--", "sh", "-c", READ)[0]["stdout"].split())
        for name in [*self.snapshots][:-2]:
            self.cluster.cli("template", "rm", name)
            del self.snapshots[name]


def search(cluster, file):
    """Runs the job from nothing. As a user would, it repeats a command that has failed."""

    def insist(*arguments):
        deadline = time.monotonic() + 400
        while (done := cluster.cli(*arguments, check=False)).returncode != 0:
            print(time.strftime("%X"), arguments[0], done.stderr[-600:])
            assert time.monotonic() < deadline
            time.sleep(0.5)
        return done.stdout

    insist("destroy", file)
    insist("apply", file)
    rows = [line.split(",") for line in insist("results", "round-*", "--csv").splitlines()]
    columns = [rows[0].index(name) for name in ("job", "index", "parent", "seed", "status", "score")]
    return [[row[column] for column in columns] for row in rows]


def twice_running(cluster):
    """From one look at every process, so that a sandbox which moves is not seen on both nodes."""
    nodes, homes = {node.cgroup for node in cluster.nodes.values()}, collections.defaultdict(set)
    for file in Path("/proc").glob("[0-9]*/cgroup"):
        with contextlib.suppress(OSError):
            for *_, parent, name in (f"/{line}".split("/") for line in file.read_text().split()):
                if parent in nodes and len(name) == 20:
                    homes[name].add(parent)
    return {sandbox for sandbox, parents in homes.items() if len(parents) > 1}


@pytest.mark.parametrize("rounds", [10, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(3000)])])
def test_nothing_acknowledged_is_lost_nothing_runs_twice_and_a_job_scores_the_same(tmp_path, rounds):
    with running_cluster(lease=f"{LEASE}s") as cluster, ThreadPoolExecutor() as threads:
        cluster.add_scheduler()
        cluster.apply(FILE.format(image=busybox_image(tmp_path / "image")))
        file = tmp_path / "search.aenv.kdl"
        file.write_text(SEARCH)
        cluster.cli("apply", file)
        calm, faults, tally = search(cluster, file), Faults(cluster, random.Random(1)), collections.Counter()
        assert [row[4] for row in calm[1:]] == ["ok"] * 6
        clients, resting = [Client(cluster, faults, seed) for seed in range(2)], threading.Event()

        def repeat(work, pause):
            while not resting.wait(pause):
                work()

        def search_again():
            assert search(cluster, file) == calm
            tally["searches"] += 1

        def watch():
            assert not (twice := twice_running(cluster)) or not twice & twice_running(cluster)

        for batch in range(0, rounds, 25):
            resting.clear()
            works = [(search_again, 2), (watch, 0.2), *((client.act, 0.2) for client in clients)]
            load = [threads.submit(repeat, *work) for work in works]
            try:
                for number in range(batch, min(batch + 25, rounds)):
                    name, fault, seconds = faults.next()
                    print(f"{time.strftime('%X')} round {number}: {name} for {seconds:.1f} s")
                    with fault:
                        time.sleep(seconds)
                    time.sleep(1)
                    faults.restart_the_replaced()
                    tally[name] += 1
            finally:
                resting.set()
                eventually(lambda load=load: faults.restart_the_replaced() or all(it.done() for it in load), 500)
            for work in load:
                work.result()
            cluster.wait_for_roles()
            time.sleep(3)
            rows = {row["id"]: row for row in cluster.json("ls")}
            for client in clients:
                client.audit(rows)
            # Those whose start nobody heard of, and those that were lost.
            if strays := rows.keys() - {sandbox for client in clients for sandbox in client.sandboxes}:
                cluster.cli("rm", *strays)
        calls = sum((client.counts for client in clients), collections.Counter())
        print(dict(tally), dict(calls))
        assert tally["searches"] and calls["exec"] and calls["fork"]
