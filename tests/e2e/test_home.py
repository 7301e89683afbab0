"""A server deletes what its records do not name, so it refuses a home that is not as it was left."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest
from authoring import SMALL
from harness import BINARY, Server, eventually, variables
from lab_server import LabServer

APP = f'template "app" {{ {SMALL}; }}\n'
DATABASES = ["catalog.db", "journal.db"]


def refusal(server, **settings):
    """What a server says as it declines to start."""
    (server.home / "server.json").unlink(missing_ok=True)
    with server.popen("serve", env=variables(server.settings | settings)) as process:
        try:
            eventually(lambda: process.poll() is not None or (server.home / "server.json").exists())
            assert process.poll() == 1, "it started"
            return process.stderr.read()
        finally:
            process.terminate()


def back_up(database, copy):
    with contextlib.closing(sqlite3.connect(database)) as source, contextlib.closing(sqlite3.connect(copy)) as target:
        source.backup(target)


@pytest.mark.quick
def test_a_database_that_is_missing_empty_cut_older_or_another_homes_is_refused(new_server, tmp_path):
    server, stranger = new_server(), new_server()
    stranger.shutdown()
    server.apply(APP)
    (sandbox,) = server.fork("app")
    for name in DATABASES:
        back_up(server.home / name, tmp_path / name)
    server.sh(sandbox, "echo kept >/file")
    server.cli("snapshot", sandbox, "--name", "kept")
    server.shutdown()
    stored = sorted(server.stored())

    for name in DATABASES:
        database = server.home / name
        server.host(f"mkdir {tmp_path}/whole; mv {database}* {tmp_path}/whole")
        whole = (tmp_path / "whole" / name).read_bytes()
        replacements = [
            ("is missing", None),
            ("is empty", b""),
            ("cannot be read", whole[:5000]),
            ("is an older copy", (tmp_path / name).read_bytes()),
            ("is another home's", (stranger.home / name).read_bytes()),
        ]
        for words, replacement in replacements:
            if replacement is not None:
                database.write_bytes(replacement)
            assert f"{database} {words}" in refusal(server)
            assert sorted(server.stored()) == stored and database.exists() == (replacement is not None)
            server.host(f"rm -f {database}*")
        # As aenv 0.1.0 left a home.
        database.with_suffix(".generation").unlink()
        assert f"{database} is missing" in refusal(server)
        server.host(f"mv {tmp_path}/whole/* {server.home}; rmdir {tmp_path}/whole")

    server.start()
    assert server.sh(sandbox, "cat /file") == server.sh(server.fork("kept")[0], "cat /file") == "kept"

    # The way out that the refusal names.
    server.delete_sandboxes()
    server.shutdown()
    server.host(f"rm -f {server.home}/catalog.db*; cp {tmp_path}/catalog.db {server.home}")
    assert f"remove {server.home}/catalog.generation" in refusal(server)
    (server.home / "catalog.generation").unlink()
    assert [row["name"] for row in server.start().json("template", "ls")] == ["app"]


def test_a_home_of_microvms_does_not_fall_back_to_containers(new_server):
    server = new_server()
    server.apply(APP)
    (sandbox,) = server.fork("app")
    server.kill()
    # This stands in for a home whose guests are microVMs. A Firecracker that is not there cannot be used on any host.
    (server.home / "backend").write_text("firecracker\n")
    assert "this home has run on microVMs" in refusal(server, backend="auto", firecracker="/nonexistent")
    assert "still run on the firecracker backend" in refusal(server, backend="container")

    def relabel(old, new):
        with contextlib.closing(sqlite3.connect(server.home / "journal.db")) as journal, journal:
            labels = [f'"backend":"{name}"' for name in (old, new)]
            journal.execute("UPDATE sandboxes SET record = replace(record, ?, ?)", labels)

    # aenv 0.1.0 kept no note.
    (server.home / "backend").unlink()
    relabel("container", "firecracker")
    try:
        assert "this home has run on microVMs" in refusal(server, backend="auto", firecracker="/nonexistent")
    finally:
        relabel("firecracker", "container")
    assert server.start().sh(sandbox, "echo alive") == "alive"


@pytest.mark.slow
@pytest.mark.parametrize("has_note", [True, False])
def test_lab_a_home_of_containers_keeps_them_once_firecracker_works(lab, has_note):
    if not shutil.which("firecracker"):
        pytest.skip("`firecracker` is not on PATH")
    with contextlib.closing(LabServer(lab, backend="container")) as server:
        server.start().apply(APP)
        (sandbox,) = server.fork("app")
        server.kill(signal.SIGTERM)
        if not has_note:
            server.host(f"rm {server.home}/backend")
        server.settings["backend"] = "auto"
        status = server.start().json("status")
        assert status["backend"] == "container" and "--backend firecracker" in status["backend_reason"]
        assert server.sh(sandbox, "echo alive") == "alive"


@pytest.mark.slow
def test_a_pause_that_fails_after_it_is_recorded_leaves_the_sandbox_paused(new_server):
    server = new_server()
    server.apply(APP)
    (sandbox,) = server.fork("app")
    server.sh(sandbox, "echo kept >/file")
    # The guest's cgroup cannot be removed while it has one of its own.
    (procs, *_) = server.host(f"find /sys/fs/cgroup/ -path '*/{server.cgroup}/{sandbox}/cgroup.procs'").split()
    obstacle = Path(procs).with_name("obstacle")
    obstacle.mkdir()
    try:
        paused = server.cli("pause", sandbox, check=False)
    finally:
        obstacle.rmdir()
    assert (paused.returncode, [row["state"] for row in server.json("ls")]) == (0, ["paused"])
    assert "cannot clear away" in server.log()
    server.cli("resume", sandbox)
    assert server.sh(sandbox, "cat /file") == "kept"


def test_udev_is_told_to_leave_guests_disks_alone(tmp_path):
    """The server gets a `/run/udev` of its own, and udev's own program then judges its devices, if it is installed."""
    wrapper = tmp_path / "aenv"
    inside = f"mount -t tmpfs tmpfs /run; mkdir /run/udev; exec {BINARY} serve"
    wrapper.write_text(f"#!/bin/sh\nexec unshare --mount sh -ec '{inside}'\n")
    wrapper.chmod(0o755)
    with contextlib.closing(Server()) as server:
        server.binary = wrapper
        server.start().binary = BINARY
        server.apply(APP + 'volume "data"')
        server.fork("app")
        enter = ["nsenter", "--mount", "--target", str(server.process.pid)]
        rules = Path(f"/proc/{server.process.pid}/root/run/udev/rules.d/10-aenv.rules").read_text()
        assert 'KERNEL=="ublkb*", GOTO="aenv_disk"' in rules
        udevadm = os.environ.get("AENV_TEST_UDEVADM") or shutil.which("udevadm")
        if not udevadm:
            pytest.skip("the rule is in place, and `udevadm` is not installed to try it")

        def is_left_alone(device):
            # It makes links in /dev even when it only tests.
            test = f"mount -t tmpfs tmpfs /dev; exec {udevadm} test {device}"
            command = [*enter, "unshare", "--mount", "sh", "-ec", test]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            return "UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG=1" in done.stdout

        backing = server.host(f"grep -sF {server.home}/ /sys/block/loop*/loop/backing_file || :").splitlines()
        ours = [line.partition("/loop/")[0] for line in backing if "/volumes/" in line or "/container-" in line]
        assert ours and all(map(is_left_alone, ours))
        other = server.host(f"truncate -s 1M {tmp_path}/other; losetup --find --show {tmp_path}/other").strip()
        try:
            assert not is_left_alone(other.replace("/dev", "/sys/block"))
        finally:
            server.host(f"losetup --detach {other}")
