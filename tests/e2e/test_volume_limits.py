"""The host holds each volume to its size."""

import contextlib
import os

import pytest
from authoring import SMALL
from e2b import Volume
from harness import Server, eventually
from test_operations import small_disk  # noqa: F401

FILE = f"""
volume "data"
volume "other"
template "app" {{ {SMALL}; mount "data" "/data"; mount "other" "/other"; }}
"""
FILL = "LC_ALL=C dd if=/dev/zero of=/data/{name} bs=1M count=100 conv=fsync 2>&1 || true"


def used_mib(server):
    return int(server.host(f"du -smx {server.home}/volumes").split()[0])


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_volume_holds_no_more_than_its_size_and_grows_with_the_setting(backend, request, monkeypatch):
    size = {"volume_size": "32MiB"}
    server = Server(**size).start() if backend == "container" else request.getfixturevalue("new_lab_server")(**size)
    with contextlib.closing(server):
        for name, value in server.env().items():
            if name.startswith("E2B_"):
                monkeypatch.setenv(name, value)
        server.apply(FILE)
        (sandbox,) = server.fork("app")
        assert server.sh(sandbox, "ls -A /data; echo kept >/data/early; sync /data/early") == ""
        assert "No space left on device" in server.sh(sandbox, FILL.format(name="big"))
        assert 20 < used_mib(server) <= 36
        assert server.sh(sandbox, "echo fine >/other/file; cat /other/file") == "fine"
        with pytest.raises(Exception, match="No space left"):
            Volume.connect("data").write_file("/more", bytes(4 << 20))

        server.kill()
        server.start()
        assert server.sh(sandbox, "cat /data/early") == Volume.connect("data").read_file("/early").strip() == "kept"
        server.shutdown()
        assert not server.leftovers()
        server.settings["volume_size"] = "256MiB"
        server.start()
        assert "100+0 records out" in server.sh(sandbox, FILL.format(name="second"))
        assert server.sh(sandbox, "cat /data/early") == "kept"

        server.delete_sandboxes()
        server.cli("destroy", server.file, "--delete-volumes")
        assert used_mib(server) <= 1


def test_by_default_a_volume_cannot_fill_the_homes_disk_and_its_files_are_where_they_were(team):
    team.apply(FILE)
    (sandbox,) = team.fork("app")
    blocks, block_size = map(int, team.sh(sandbox, "echo $0 >/data/where; stat -fc '%b %S' /data").split())
    disk = os.statvfs(team.home)
    assert blocks * block_size <= disk.f_blocks * disk.f_frsize / 4
    assert len(list(team.home.glob("volumes/*/where"))) == 1


def test_a_full_home_refuses_a_volumes_writes_and_loses_none_that_it_accepted(small_disk, new_server):  # noqa: F811
    server = new_server(home=small_disk / "home", volume_size="4GiB")
    server.apply(FILE)
    (sandbox,) = server.fork("app")
    digest = server.sh(sandbox, "head -c 8M /dev/urandom | tee /data/early | sha256sum")
    server.host(f"fallocate -l $(($(df --output=avail -BM {small_disk} | tr -dc 0-9) - 100))M {small_disk}/filler")
    write = "LC_ALL=C head -c 4k /dev/zero 2>&1 >>/data/more || true"
    eventually(lambda: "No space left on device" in server.sh(sandbox, write))
    server.host(f"rm {small_disk}/filler")
    eventually(lambda: not server.sh(sandbox, write))
    server.shutdown()
    assert server.start().sh(sandbox, "sha256sum </data/early") == digest


def test_a_volume_with_no_record_is_swept_only_if_it_is_empty(new_server):
    server = new_server()
    recorded = server.api("POST", "/volumes", json={"name": "kept"}).json()["volumeID"]
    server.kill()
    empty, used = (server.home / "volumes" / (letter * len(recorded)) for letter in "ab")
    server.host(f"mkdir {empty} {used}; touch {used}/file")
    server.start()
    assert [path.exists() for path in (empty, used, empty.with_name(recorded))] == [False, True, True]
