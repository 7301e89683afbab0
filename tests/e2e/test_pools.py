"""Warm pools, as the unmodified E2B SDK meets them."""

import subprocess
import sys
import threading
import time

import pytest
from harness import BINARY, PYTHON, eventually

pytestmark = pytest.mark.both

CLAIM = """
from e2b import Sandbox

sandbox = Sandbox.create("snap")
sandbox.files.write("/work/hello", "written")
print(sandbox.sandbox_id, sandbox.files.read("/work/hello"), sandbox.commands.run("notes list").stdout, end="")
"""


def pool(server, name):
    return next(pool for pool in server.json("status")["pools"] if pool["name"] == name)


def guests(server):
    """The ids of the sandboxes that run, spares included."""
    paths = server.host(f"find /sys/fs/cgroup/ -maxdepth 3 -type d -path '*/{server.cgroup}/*'")
    return {path.rpartition("/")[2] for path in paths.split()}


@pytest.mark.quick(every_case=True)
def test_the_sdk_is_served_from_the_pool_which_refills(example):
    eventually(lambda: pool(example, "rollouts")["ready"] == 4, 300)
    spares = guests(example)
    own = {name: value for name, value in example.env().items() if name.startswith("AENV_")}
    shell = ["/bin/sh", "-ec", 'variables=$("$0" env); eval "$variables"; "$1" -c "$2"', BINARY, sys.executable, CLAIM]
    done = subprocess.run(shell, env=own, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    sandbox, rest = done.stdout.split(" ", 1)
    assert rest == 'written ["written before the snapshot"]\n'
    assert sandbox in spares, "it was running before it was asked for"
    eventually(lambda: pool(example, "rollouts")["ready"] == 4, 300)
    assert pool(example, "rollouts")["claimed"] == 1
    assert [row["id"] for row in example.json("ls")] == [sandbox]


@pytest.mark.slow_in_lab
def test_a_used_sandbox_never_goes_back(example):
    # One more than the pool holds, so that a recycled one would come round.
    seen = set()
    for _ in range(5):
        (child,) = example.json(
            "fork", "rollouts", "--rm", "--", "sh", "-c", "test ! -e /work/used && echo >/work/used"
        )
        seen.add(child["id"])
    assert len(seen) == 5


@pytest.mark.quick
@pytest.mark.slow_in_lab
def test_once_apply_returns_no_claim_gets_the_old_version(server):
    text = """
        template "versioned" {{ {source}; memory "128MiB"; env VERSION="{version}"; }}
        pool "versions" from="versioned" warm=2
    """
    server.apply(text.format(source=PYTHON, version="old"))
    claims, is_done = [], threading.Event()

    def claim():
        asked = time.monotonic()
        (child,) = server.json("fork", "versions", "--rm", "--", "printenv", "VERSION")
        return asked, child["stdout"].strip()

    def keep_claiming():
        while not is_done.is_set():
            claims.append(claim())

    caller = threading.Thread(target=keep_claiming)
    caller.start()
    try:
        eventually(lambda: claims, 300)
        server.apply(text.format(source=PYTHON, version="new"))
        applied = time.monotonic()
        eventually(lambda: sum(asked > applied for asked, _ in claims) >= 3 or not caller.is_alive(), 300)
        assert caller.is_alive(), "a claim failed"
    finally:
        is_done.set()
        caller.join()
    assert claims[0][1] == "old"
    assert {version for asked, version in claims if asked > applied} == {"new"}
    server.cli("destroy", server.file)


@pytest.mark.slow_in_lab
def test_refills_that_fail_back_off_and_status_says_why(own_server):
    server = own_server
    server.apply(f"""
        template "doomed" {{ {PYTHON}; memory "128MiB"; start "exec sleep infinity"; }}
        pool "empty" from="doomed" warm=1
    """)
    eventually(lambda: pool(server, "empty")["ready"] == 1, 300)
    # Without the saved state of its processes or devices, no restore can work.
    server.host(f"find {server.home}/parts -maxdepth 2 -type f -delete")
    log_before = len(server.log().splitlines())
    server.fork("empty")
    cause = eventually(lambda: pool(server, "empty")["error"], 300)
    assert cause[:40] in server.cli("status").stdout
    time.sleep(6)
    assert pool(server, "empty")["ready"] == 0
    assert 1 <= len(server.log().splitlines()) - log_before <= 8, server.log()
