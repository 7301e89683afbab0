"""Files through the Python SDK."""

import hashlib
import random
import re
from pathlib import Path

import pytest
from e2b import FileNotFoundException, FilesystemEventType, FileType, InvalidArgumentException, Sandbox
from harness import eventually


@pytest.fixture
def sandbox(sdk):
    with Sandbox.create() as sandbox:
        yield sandbox


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_bytes_come_back_as_they_went(sandbox, options):
    data = random.Random(1).randbytes(700_000)
    written = sandbox.files.write("new/folder/data", data, metadata={"origin": "test"}, **options)
    assert written.path == "/home/user/new/folder/data"
    assert sandbox.files.read("~/new/folder/data", format="bytes", gzip="gzip" in options) == data
    info = sandbox.files.get_info(written.path)
    assert (info.size, info.owner, info.mode, info.permissions) == (len(data), "user", 0o644, "-rw-r--r--")
    assert info.metadata == {"origin": "test"}


@pytest.mark.quick
def test_folders_are_made_listed_moved_and_removed(sandbox):
    files = sandbox.files
    assert (files.make_dir("/tmp/a/b"), files.make_dir("/tmp/a/b")) == (True, False)
    files.write("/tmp/a/b/c", "")
    sandbox.commands.run("ln -s b /tmp/a/link")
    assert [entry.path for entry in files.list("/tmp/a", depth=2)] == ["/tmp/a/b", "/tmp/a/b/c", "/tmp/a/link"]
    assert files.get_info("/tmp/a/link").symlink_target == "/tmp/a/b"
    assert files.rename("/tmp/a", "/tmp/x/y").type == FileType.DIR
    assert files.rename("/etc/skel", "/tmp/x/from-the-image").type == FileType.DIR
    assert files.exists("/tmp/x/y/b/c") and files.exists("/tmp/x/from-the-image/.profile")
    files.remove("/tmp/x")
    assert not any(map(files.exists, ["/tmp/x", "/tmp/a", "/etc/skel"]))
    for call in (files.read, files.list, files.get_info):
        with pytest.raises(FileNotFoundException):
            call("/tmp/x")
    with pytest.raises(InvalidArgumentException, match="directory"):
        files.read("/tmp")


@pytest.mark.quick
def test_a_watcher_reports_changes_across_a_pause(sandbox):
    sandbox.files.make_dir("/tmp/watched/inner")
    watcher, events = sandbox.files.watch_dir("/tmp/watched", recursive=True), set()

    def has_seen(name, kind):
        events.update((event.name, event.type) for event in watcher.get_new_events())
        return (name, kind) in events

    sandbox.files.write("/tmp/watched/inner/file", "x")
    eventually(lambda: has_seen("inner/file", FilesystemEventType.WRITE))
    sandbox.pause()
    sandbox.connect()
    sandbox.files.remove("/tmp/watched/inner/file")
    eventually(lambda: has_seen("inner/file", FilesystemEventType.REMOVE))
    watcher.stop()


def kibibytes(status, field):
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1])


def test_a_gibibyte_goes_in_and_out_in_bounded_memory(server, sandbox):
    block, sent, received = random.Random(2).randbytes((1 << 20) - 8), hashlib.sha256(), hashlib.sha256()

    def blocks():
        for number in range(1024):
            sent.update(data := number.to_bytes(8, "big") + block)
            yield data

    def statuses():
        return {
            "server": Path(f"/proc/{server.process.pid}/status").read_text(),
            "envd": sandbox.files.read("/proc/1/status"),
        }

    # Forgets the server's peak so far.
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before = statuses()
    sandbox.files.write("/tmp/big", blocks(), request_timeout=0)
    assert sandbox.files.get_info("/tmp/big").size == 1 << 30
    for chunk in sandbox.files.read("/tmp/big", format="stream", request_timeout=0):
        received.update(chunk)
    growth = {name: kibibytes(after, "VmHWM") - kibibytes(before[name], "VmRSS") for name, after in statuses().items()}
    print(f"peak growth in KiB: {growth}")
    assert received.digest() == sent.digest()
    assert max(growth.values()) < 64 << 10, growth
