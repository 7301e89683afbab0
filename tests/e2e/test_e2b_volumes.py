"""Volumes: their calls, and what deletion, forks, snapshots and two writers do to them."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException, Volume
from e2b.exceptions import VolumeException, VolumePathNotFoundException
from harness import PYTHON
from sdk_support import declare, unique

pytestmark = pytest.mark.usefixtures("sdk", "example")


@pytest.fixture
def volume(sdk):
    volume = Volume.create(unique("volume"))
    yield volume
    assert Volume.destroy(volume.volume_id)


def mounting(volume, template="py"):
    return Sandbox.create(template, volume_mounts={"/data": volume})


def output(sandbox, script):
    return sandbox.commands.run(script).stdout


@pytest.mark.quick
def test_content_calls_need_no_sandbox(server, volume):
    assert volume.name in [listed.name for listed in Volume.list()]
    volume.make_dir("/a/b", force=True)
    assert volume.write_file("/a/b/file", b"\0\xff", mode=0o600, uid=7).size == 2
    assert Volume.connect(volume.volume_id).read_file("/a/b/file", format="bytes") == b"\0\xff"
    assert [entry.path for entry in volume.list("/", depth=3)] == ["/a", "/a/b", "/a/b/file"]
    changed = volume.update_metadata("/a/b/file", gid=8)
    assert (changed.uid, changed.gid, changed.mode) == (7, 8, 0o600)
    volume.remove("/a")
    with pytest.raises(VolumePathNotFoundException):
        volume.read_file("/a/b/file")
    url = f"{server.url}/volumecontent/{volume.volume_id}/dir?path=/"
    assert httpx.get(url, headers={"Authorization": "Bearer wrong"}).status_code == 401
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create("py", volume_mounts={"/data": "no-such-volume"})


@pytest.mark.quick(every_case=True)
@pytest.mark.both
def test_files_outlive_their_sandbox_and_its_pause(volume):
    with mounting(volume) as first:
        first.commands.run("echo first > /data/log")
        first.pause()
        with pytest.raises(VolumeException, match=f"mounted in sandbox {first.sandbox_id}"):
            Volume.destroy(volume.volume_id)
        volume.write_file("/meanwhile", "outside\n")
        first.connect()
        first.commands.run("cat /data/meanwhile >> /data/log")
    assert volume.read_file("/log") == "first\noutside\n"
    with mounting(volume) as second:
        assert second.files.read("/data/log") == "first\noutside\n"


@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_fork_shares_the_volume_and_two_writers_never_claim_the_same_name(volume):
    with mounting(volume) as parent:
        holder = parent.commands.run("exec 3<>/data/open; echo held; read; cat <&3", background=True, stdin=True)
        assert next(iter(holder))[0] == "held\n"
        with parent.fork(timeout=300)[0] as child:
            parent.commands.run("echo written later > /data/open")
            child.commands.send_stdin(holder.pid, "\n")
            assert child.commands.connect(holder.pid).wait().stdout == "written later\n"

            claim = "set -C; for n in {1..100}; do { echo $AENV_SANDBOX_ID >/data/$n; } 2>/dev/null && echo $n; done; :"
            with ThreadPoolExecutor() as both:
                claims = list(both.map(lambda sandbox: output(sandbox, claim).split(), [parent, child]))
            assert sorted(map(int, claims[0] + claims[1])) == list(range(1, 101))
            for sandbox, names in zip([parent, child], claims, strict=True):
                assert all(volume.read_file(f"/{name}") == sandbox.sandbox_id + "\n" for name in names)


@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_snapshot_leaves_the_volume_out_and_a_rollback_leaves_it_alone(server, volume):
    with mounting(volume) as sandbox:
        sandbox.commands.run("echo old | tee /data/file /tmp/file")
        snapshot = sandbox.create_snapshot().snapshot_id
        sandbox.commands.run("echo new | tee /data/file /tmp/file")
        server.cli("rollback", sandbox.sandbox_id, snapshot)
        assert output(sandbox, "cat /data/file /tmp/file") == "new\nold\n"
    with Sandbox.create(snapshot) as without:
        assert output(without, "ls /data; cat /tmp/file") == "old\n"
    with mounting(volume, snapshot) as given:
        assert output(given, "cat /data/file") == "new\n"
    assert Sandbox.delete_snapshot(snapshot)


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_file_declares_a_volume_and_mounts_it(server):
    name = unique("declared")
    declare(server, f'volume "{name}-data"\ntemplate "{name}" {{\n{PYTHON}\nmount "{name}-data" "/srv/data"\n}}')
    with Sandbox.create(name) as sandbox:
        assert sandbox.get_info().volume_mounts == [{"name": f"{name}-data", "path": "/srv/data"}]
        sandbox.files.write("/srv/data/file", "kept")
    assert Volume.connect(f"{name}-data").read_file("/file") == "kept"


@pytest.mark.both
def test_sandboxes_share_locks_and_appends(volume):
    with mounting(volume) as first, mounting(volume) as second:
        holder = first.commands.run("flock /data/lock sh -c 'echo held; sleep 600'", background=True)
        next(iter(holder))
        assert output(second, "flock --nonblock /data/lock echo free || echo taken") == "taken\n"
        with ThreadPoolExecutor() as both:
            list(both.map(output, [first, second], ["for n in {1..500}; do echo line >>/data/log; done"] * 2))
    assert volume.read_file("/log") == "line\n" * 1000
