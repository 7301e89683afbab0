"""SIGKILL for the server and its holders, at random moments under mixed load.

AENV_TEST_KILLS and AENV_TEST_SEED make the run longer or different.
"""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from authoring import SMALL
from direct import Direct
from harness import eventually

KILLS = int(os.environ.get("AENV_TEST_KILLS", "20"))
SEED = int(os.environ.get("AENV_TEST_SEED", "7"))
FILE = f'template "app" {{ {SMALL}; }}\npool "spares" from="app" warm=1\ngroup "pair" compose="compose.yaml"\n'
COMPOSE = """
services:
  main: {image: app, volumes: ["data:/data"]}
  side: {image: app, volumes: ["data:/data"]}
volumes: {data: }
"""
MOST_EACH = 2

# A sandbox's mark is in a file and in a process's memory, and its forks and snapshots inherit both.
MARK = "echo {0} >/mark; MARK={0} setsid sleep infinity </dev/null >/dev/null 2>&1 & echo $! >/pid"
SHOW = """
read -r mark </mark; read -r pid </pid
for _ in {1..100}; do
    mapfile -d '' held </proc/$pid/environ
    [[ ${held[*]} = *MARK=$mark* ]] && echo "$mark" && exit
    sleep 0.05
done
"""
# Only a service that is reached refuses a connection.
SHOW_SHARED = "cat /data/mark; { timeout 60 bash -c ': </dev/tcp/main/1' || :; } 2>&1 | grep -q refused"


def set_mark(api, sandbox, mark):
    api.run(sandbox, MARK.format(mark))
    if is_group(mark):
        api.run(sandbox, f"{MARK.format(mark)}; echo {mark} >/data/mark", "side")


def check_mark(api, sandbox, mark):
    assert api.run(sandbox, SHOW) == mark
    if is_group(mark):
        assert api.run(sandbox, SHOW, "side") == api.run(sandbox, SHOW_SHARED, "side") == mark


def is_group(mark):
    return mark.startswith("pair")


class User:
    """One thread's load, and what the server has acknowledged to it. A thing is forgotten before it is deleted."""

    def __init__(self, server, name):
        self.server, self.name, self.chance = server, name, random.Random(f"{SEED} {name}")
        self.sandboxes, self.snapshots, self.paused, self.done = {}, {}, set(), 0
        self.api = Direct(server)

    def step(self):
        mark = f"{self.name}-{self.chance.getrandbits(48):x}"
        if len(self.sandboxes) > MOST_EACH:
            return self.delete(self.chance.choice(list(self.sandboxes)))
        if len(self.snapshots) > 1:
            oldest = next(iter(self.snapshots))
            del self.snapshots[oldest]
            return self.api.call("DELETE", f"/templates/{oldest}")
        if not self.sandboxes or self.chance.random() < 0.15:
            source = self.chance.choice(["app", "pair"])
            mark = f"{source}-{mark}"
            (new,) = self.api.fork(source)
            set_mark(self.api, new, mark)
            return self.sandboxes.update({new: mark})
        sandbox = self.chance.choice(list(self.sandboxes))
        if sandbox in self.paused:
            self.paused.remove(sandbox)
            return self.api.call("POST", f"/aenv/v1/sandboxes/{sandbox}/connect")
        match self.chance.choice(["fork", "pause", "snapshot", "delete", "gc"]):
            case "fork":
                self.sandboxes |= dict.fromkeys(self.api.fork(sandbox, 2), self.sandboxes[sandbox])
            case "pause":
                self.api.call("POST", f"/sandboxes/{sandbox}/pause")
                self.paused.add(sandbox)
            case "snapshot":
                self.api.call("POST", f"/sandboxes/{sandbox}/snapshots", name=mark)
                self.snapshots[mark] = self.sandboxes[sandbox]
            case "delete":
                self.delete(sandbox)
            case "gc":
                self.api.call("POST", "/aenv/v1/gc")

    def delete(self, sandbox):
        del self.sandboxes[sandbox]
        self.paused.discard(sandbox)
        self.api.delete(sandbox)

    def verify(self, states):
        for sandbox, mark in self.sandboxes.items():
            allowed = ["paused"] if sandbox in self.paused else ["running", "paused"]
            assert states.get(sandbox) in allowed, self.server.cli("logs", sandbox, check=False).stdout
            self.api.call("POST", f"/aenv/v1/sandboxes/{sandbox}/connect")
            check_mark(self.api, sandbox, mark)
        self.paused.clear()
        for snapshot, mark in self.snapshots.items():
            (child,) = self.api.fork(snapshot)
            check_mark(self.api, child, mark)
            self.api.delete(child)


class Builder:
    """Changes a template over and over. It must be the last version acknowledged, or a later one that was tried."""

    sandboxes, snapshots = {}, {}

    def __init__(self, server):
        self.server, self.versions, self.done = server, [0], 0
        self.file, self.api = server.folder / "built.aenv.kdl", Direct(server)
        self.step()

    def step(self):
        self.versions.append(self.versions[-1] + 1)
        self.file.write_text(f'template "built" {{ {SMALL}; run "echo {self.versions[-1]} >/version"; }}')
        self.server.cli("apply", self.file)
        del self.versions[:-1]

    def verify(self, _):
        (child,) = self.api.fork("built")
        assert int(self.api.run(child, "read -r version </version; echo $version")) in self.versions
        self.api.delete(child)


def work(user, killed):
    try:
        while not killed.is_set():
            user.step()
            user.done += 1
    except (httpx.TransportError, AssertionError):
        if not killed.is_set():
            raise


def assert_nothing_leaked(server, marks):
    count = f"""
        find /sys/fs/cgroup/ -maxdepth 3 -type d -path '*/{server.cgroup}/*' -printf '%f\\n' | sort -u | wc -l
        nsenter --net={server.home}/network/router ip -brief link | grep -c ^sb || true
        ls {server.home}/block/uppers | cut -d. -f1 | sort -u | wc -l
        ls {server.home}/shares/mounts | wc -l
    """
    eventually(lambda: server.json("status")["pools"][0]["ready"] == 1, 300)
    groups = sum(map(is_group, marks))
    guests = len(marks) + groups + 1
    expected = [str(number) for number in (guests, guests, guests + groups, groups)]
    eventually(
        lambda: (found := server.host(count).split()) == expected or print("guests, links, disks, shares:", found)
    )


@pytest.mark.both
@pytest.mark.slow_in_lab
@pytest.mark.timeout(600 + 100 * KILLS)
def test_whatever_was_acknowledged_survives_and_nothing_leaks(own_server):
    server, chance = own_server, random.Random(SEED)
    # From the first restart on, so that every disk must be a sandbox's. The first server's spares must die with it.
    server.settings["spare_disks"] = 0
    (server.file.parent / "compose.yaml").write_text(COMPOSE)
    server.apply(FILE)
    users, api = [User(server, "a"), User(server, "b"), Builder(server)], Direct(server)
    longest_load = 0.5 if server.backend == "container" else 12
    with ThreadPoolExecutor(len(users)) as threads:
        for kill in range(KILLS):
            print(f"kill {kill}")
            killed = threading.Event()
            loads = [threads.submit(work, user, killed) for user in users]
            time.sleep(chance.uniform(0, longest_load))
            if server.backend == "container":
                # The load must not notice this.
                for holder in server.holders():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(holder, signal.SIGKILL)
                time.sleep(chance.uniform(0, longest_load))
            killed.set()
            server.kill()
            for load in loads:
                load.result()
            server.start()

            states = api.states()
            for check in [threads.submit(user.verify, states) for user in users]:
                check.result()
            known = {sandbox: mark for user in users for sandbox, mark in user.sandboxes.items()}
            for sandbox in states.keys() - known.keys():
                api.delete(sandbox)
            names = {"app", "pair", "spares", "built", *(name for user in users for name in user.snapshots)}
            for name in {row["name"] for row in api.call("GET", "/aenv/v1/names")} - names:
                api.call("DELETE", f"/templates/{name}")
            assert_nothing_leaked(server, known.values())
    assert sum(user.done for user in users) > KILLS, "the load hardly ran"

    server.delete_sandboxes()
    for name in (name for user in users for name in user.snapshots):
        api.call("DELETE", f"/templates/{name}")
    for file in (server.file, users[-1].file):
        server.cli("destroy", file)
    server.cli("gc")
    eventually(lambda: not server.stored())
