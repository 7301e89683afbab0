"""Homes that releases wrote must open whole. AENV_TEST_SAVE_HOME names a file in which to keep this build's."""

import os
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from e2b import Sandbox, Volume
from harness import variables
from sdk_support import image_of

HOMES = sorted((Path(__file__).parent / "homes").glob("*.tar.xz"))
TAR = ["tar", "--xattrs", "--xattrs-include=*", "--numeric-owner"]
FILE = """
volume "data"
template "kept" lazy=#true { from image="oci:image"; write "/step" "of a lazy template"; }
"""


def connect(server, monkeypatch):
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)


def write_home(server, archive):
    """Memory is left out, since it can be restored only on a machine like the one that captured it."""
    greeting = tarfile.TarInfo("greeting")
    image_of(server.folder / "image", [(greeting, b"of an image")])
    server.apply(FILE + 'template "brief" { from image="oci:image"; }')
    sandbox = Sandbox.create("brief", metadata={"kept": "yes"}, envs={"KEPT": "yes"}, volume_mounts={"/data": "data"})
    sandbox.files.write_files([{"path": path, "data": f"of {path}"} for path in ("/early", "/gone", "/data/file")])
    snapshot = server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"name": "snap", "memory": False})
    snapshot.raise_for_status()
    sandbox.files.remove("/gone")
    sandbox.files.write("/late", "of /late")
    server.cli("pause", "--no-memory", sandbox.sandbox_id)
    server.apply(FILE, "--prune")
    (server.home / "team-key").write_text(server.project("team").key)
    server.shutdown()
    # envd is built again with the program.
    left_out = ["--exclude=./container", "--exclude=./block", "--exclude=./network"]
    subprocess.run([*TAR, *left_out, "--sparse", "-cJf", archive, "-C", server.home, "."], check=True)


@pytest.mark.quick(every_case=True)
@pytest.mark.parametrize("archive", [*HOMES, None], ids=lambda archive: archive.name if archive else "this-build")
def test_a_stored_home_opens_whole(archive, new_server, monkeypatch, tmp_path):
    if archive is None:
        archive, writer = Path(os.environ.get("AENV_TEST_SAVE_HOME") or tmp_path / "home.tar.xz"), new_server()
        connect(writer, monkeypatch)
        write_home(writer, archive)
    (tmp_path / "home").mkdir()
    subprocess.run([*TAR, "-xf", archive, "-C", tmp_path / "home"], check=True)
    server = new_server(home=tmp_path / "home")
    connect(server, monkeypatch)

    (row,) = server.json("ls")
    assert (row["state"], row["labels"]) == ("paused", {"kept": "yes"})
    paused, restored, lazy = Sandbox.connect(row["id"]), Sandbox.create("snap"), Sandbox.create("kept")
    for sandbox, paths in [(paused, ["/early", "/late", "/data/file"]), (restored, ["/early", "/gone"])]:
        assert [sandbox.files.read(path) for path in paths] == [f"of {path}" for path in paths]
    assert not paused.files.exists("/gone") and not restored.files.exists("/late")
    assert server.api("GET", "/envs", headers={"E2b-Sandbox-Id": row["id"]}).json()["KEPT"] == "yes"
    assert (lazy.files.read("/greeting"), lazy.files.read("/step")) == ("of an image", "of a lazy template")
    assert Volume.connect("data").read_file("/file") == "of /data/file"
    team = {"X-API-Key": (server.home / "team-key").read_text()}
    assert server.api("GET", "/aenv/v1/status", headers=team).json()["project"] == "team"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("database", "component"), [("journal.db", "journal"), ("catalog.db", "control"), ("catalog.db", "graph")]
)
def test_a_home_from_a_newer_release_is_refused(database, component, new_server):
    server = new_server()
    server.shutdown()
    with closing(sqlite3.connect(server.home / database)) as connection, connection:
        newer = "(version, description, success, checksum, execution_time) VALUES (999, '', 1, x'', 0)"
        connection.execute(f"INSERT INTO {component}_migrations {newer}")
    refusal = server.cli("serve", env=variables(server.settings), check=False)
    assert refusal.returncode == 1 and "written by a newer aenv" in refusal.stderr
    # A verb that starts the server would take this for success, and never show the refusal.
    assert "listening" not in refusal.stderr
