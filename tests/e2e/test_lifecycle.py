"""Timeouts, the server's own starts and stops, and the verbs that look at the host."""

import json
import os
import signal
import subprocess

import pytest
from harness import BINARY, EXAMPLE, STOCK_CRIU, Server, eventually, variables


def states(server):
    return {row["id"]: row["state"] for row in server.json("ls")}


@pytest.mark.quick
def test_exec_passes_arguments_bytes_and_the_exit_code_through(example):
    (sandbox,) = example.fork("snap")
    awkward = ["$(echo run)", "two words", "'", "", "--json"]
    assert example.cli("exec", sandbox, "printf", "%s\\0", *awkward).stdout.split("\0")[:-1] == awkward
    data = bytes(range(256)) * 1000
    assert example.cli("exec", sandbox, "cat", input=data).stdout == data
    failed = example.cli("exec", sandbox, "sh", "-c", "echo oops >&2; exit 42", check=False)
    assert (failed.returncode, failed.stdout, failed.stderr) == (42, "", "oops\n")


@pytest.mark.quick
def test_a_sandbox_ends_at_its_timeout_unless_that_is_moved(example):
    brief, extended = example.fork("snap", 2, "--timeout", "3")
    example.cli("timeout", extended, "1h")
    eventually(lambda: states(example) == {extended: "running"})
    assert "not found" in example.cli("exec", brief, "true", check=False).stderr


@pytest.mark.quick
@pytest.mark.both
def test_sandboxes_outlive_a_killed_server_and_a_shutdown_pauses_them(own_server):
    server = own_server
    server.cli("apply", EXAMPLE, "--target", "py")
    running, paused = server.fork("py", 2)
    for sandbox in (running, paused):
        server.cli("exec", sandbox, "notes", "add", sandbox)
    server.cli("pause", paused)

    server.kill(signal.SIGKILL)
    server.start()
    assert states(server) == {running: "running", paused: "paused"}
    assert json.loads(server.sh(running, "notes list")) == [running]

    server.shutdown()
    assert server.leftovers() == []
    server.start()
    server.cli("resume", paused)
    for sandbox in (running, paused):
        assert json.loads(server.sh(sandbox, "notes list")) == [sandbox]


@pytest.mark.quick
def test_a_verb_starts_a_server_and_shutdown_leaves_the_host_as_it_was():
    server = Server()
    host = "cat /proc/mounts; ip -br link; nft list ruleset; readlink /proc/[0-9]*/ns/* | sort -u"
    before = set(server.host(host).splitlines())
    local = {"AENV_URL": "", "AENV_API_KEY": ""} | variables(server.settings)
    try:
        server.cli("apply", EXAMPLE, env=local)
        children = server.cli("fork", "snap", "--count", 3, env=local).stdout.split()
        status = json.loads(server.cli("status", "--json", env=local).stdout)
        assert (status["backend"], status["running"]) == ("container", 3)
        assert (server.home / "api-key").stat().st_mode & 0o777 == 0o600
        assert set(server.host(host).splitlines()) - before
        server.cli("delete", *children, env=local)
        server.cli("destroy", EXAMPLE, env=local)
    finally:
        server.cli("shutdown", env=local)
    assert server.leftovers() == []
    assert set(server.host(host).splitlines()) - before == set()
    server.remove_home()
    server.host(f"rm -r {server.folder}")


def test_a_second_server_in_one_home_is_refused(server):
    second = server.cli("serve", env=variables(server.settings | {"listen": "127.0.0.1:0"}), check=False)
    assert second.returncode == 1 and "already runs" in second.stderr
    assert server.json("status")["pid"] == server.process.pid


def doctor(*flags):
    done = subprocess.run([BINARY, "doctor", "--json", *flags], capture_output=True, timeout=120, check=False)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.quick
def test_doctor_says_which_backend_works_and_why():
    code, report = doctor("--firecracker", os.devnull)
    assert (code, report["backend"]) == (0, "container")
    assert "Firecracker cannot be used" in report["reason"]

    code, report = doctor("--firecracker", os.devnull, "--isolation", "vm")
    assert (code, report["backend"]) == (1, None), "it is never downgraded"

    code, report = doctor("--backend", "container", "--criu", "/bin/true")
    assert code == 1 and "is not CRIU" in report["reason"]


def test_doctor_fails_where_all_seems_well_and_a_sandbox_cannot_fork(tmp_path):
    criu = tmp_path / "criu"
    criu.write_text(f'#!/bin/sh\n[ "$1" = swrk ] || exec {STOCK_CRIU} "$@"\n')
    criu.chmod(0o755)
    code, report = doctor("--backend", "container", "--criu", criu, "--home", tmp_path / "home")
    assert [check["name"] for check in report["checks"] if check["required"] and not check["ok"]] == ["trial"]
    assert code == 1 and "CRIU" in report["reason"]
    assert list(tmp_path.iterdir()) == [criu]


@pytest.mark.quick
@pytest.mark.alone
def test_bench_times_each_figure_beside_its_floor_and_leaves_nothing(server, tmp_path):
    settings = variables(server.settings | {"home": tmp_path})
    rows = {
        row["name"]: row
        for row in json.loads(server.cli("bench", "--rounds", 1, "--forks", 8, "--json", env=settings).stdout)
    }
    assert rows.keys() >= {"claim", "claim-8", "start", "start-idle", "fork-8"}
    assert rows["start"]["baseline"] == rows["fork-8"]["baseline"] == "bare CRIU"
    for row in rows.values():
        assert row["ratio"] == pytest.approx(row["median_ms"] / row["baseline_ms"], abs=0.01)
    assert list(tmp_path.iterdir()) == []
