"""Snapshots that one server publishes and another starts."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import image_lab as in_lab
import pytest
from harness import PYTHON
from image_services import object_store, s3_call
from image_tools import disk_usage, pull_and_start, start

KEEPER = """
import hashlib, os, socket
secret = os.urandom(8 << 20)
with socket.socket(socket.AF_UNIX) as listener:
    listener.bind("/work/keeper")
    listener.listen()
    for asked in range(1, 99):
        with listener.accept()[0] as caller:
            caller.sendall(f"{os.getpid()} {hashlib.sha256(secret).hexdigest()} {asked}".encode())
"""
ASK = """
python3 -ISc 'import _socket as s; c = s.socket(s.AF_UNIX); c.connect("/work/keeper"); print(c.recv(99).decode())'
"""
CHANGES = """
cd /work; echo text > file; ln file link; ln -s file symbolic; mkfifo pipe; truncate -s 1G sparse; echo end >> sparse
chown 1234:1235 file; chmod 4750 file; touch -d '2001-02-03 04:05:06.789' file
python3 -ISc 'import os; os.setxattr("file", "user.note", b"kept")'
rm /etc/debian_version; rm -r /etc/apt; mkdir /etc/apt
"""
LISTING = """
cd /work; stat -c '%N %F %a %u %g %h %s %y' file link symbolic pipe sparse; tail -c 4 sparse
ls -A /etc /etc/apt; echo $COLOUR
python3 -ISc 'import os; print(os.getxattr("file", "user.note"))'
"""


def check_another_server_starts_it(start_server):
    first = start_server()
    first.apply(f'template "py" {{ {PYTHON}; cpus 1; memory "256MiB"; env COLOUR="green"; workdir "/work"; }}')
    sandbox = start(first, "py")
    first.cli("exec", sandbox, "sh", "-c", 'setsid python3 -ISc "$0" </dev/null >/dev/null 2>&1 &', KEEPER)
    first.sh(sandbox, f"until [ -e /work/keeper ]; do sleep 0.1; done; {CHANGES}")
    pid, digest, asked = first.sh(sandbox, ASK).split()
    listing = first.sh(sandbox, LISTING)
    first.cli("snapshot", sandbox, "--name", "kept")
    uploaded = first.json("publish", "kept")["uploaded_bytes"]
    assert first.json("publish", "kept")["uploaded_bytes"] == 0 < 8 << 20 < uploaded
    first.delete_all_sandboxes()
    first.shutdown()
    first.remove_home()

    second = start_server()
    assert second.json("template", "ls") == []
    with ThreadPoolExecutor() as pool:
        children = list(pool.map(start, [second] * 2, ["kept"] * 2))
    for child in children:
        assert second.sh(child, ASK).split() == [pid, digest, str(int(asked) + 1)]
        assert second.sh(child, LISTING) == listing
    held = int(second.host(f"du -sB1 -c {second.home}/layers {second.home}/parts | tail -1").split()[0])
    print(f"{uploaded} bytes were uploaded, and the second home holds {held}")
    assert held < uploaded


@pytest.mark.quick
def test_a_server_with_an_empty_home_starts_a_published_snapshot_with_its_memory(image_server, s3, prefix):
    check_another_server_starts_it(lambda: image_server(**object_store(s3, prefix)))


@pytest.mark.microvm
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_so_does_a_server_of_microvms(backend, lab, new_lab_server):
    with contextlib.ExitStack() as stack:
        settings = object_store(stack.enter_context(in_lab.s3(lab)), "published")
        check_another_server_starts_it(lambda: stack.enter_context(contextlib.closing(new_lab_server(**settings))))


def test_a_published_name_belongs_to_its_project_and_is_replaced_and_withdrawn(image_server, busybox, s3, prefix):
    first, second = (image_server(**object_store(s3, prefix)) for _ in range(2))
    sandbox = pull_and_start(first, busybox)

    def publish(version):
        first.sh(sandbox, f"echo {version} > /version")
        first.cli("snapshot", sandbox, "--name", "shared")
        first.cli("publish", "shared")

    def refusal(server, *command):
        refused = server.cli(*command, check=False)
        assert refused.returncode == 1
        return " ".join(refused.stderr.split())

    publish(1)
    assert "does not exist" in refusal(second.project("other"), "start", "shared", "-d")
    assert second.sh(start(second, "shared"), "cat /version") == "1"
    publish(2)
    second.shutdown()
    assert second.sh(start(second.start(), "shared"), "cat /version") == "1"
    second.cli("template", "rm", "shared")
    assert second.sh(start(second, "shared"), "cat /version") == "2"

    first.cli("unpublish", "shared")
    assert "is not published" in refusal(first, "unpublish", "shared")
    assert second.sh(start(second, "shared"), "cat /version") == "2"
    second.cli("template", "rm", "shared")
    for name in ("shared", "..", "x" * 300, "a/b"):
        assert second.api("POST", "/sandboxes", json={"templateID": name}).status_code == 404
    assert "does not exist" in refusal(first, "publish", "absent")


@pytest.mark.parametrize(
    ("damage", "cause"), [("wrong-bytes", "did not match their digest"), ("version", "upgrade aenv")]
)
def test_a_snapshot_that_cannot_be_fetched_leaves_nothing(
    image_server, busybox, s3, s3_proxy, prefix, tmp_path, damage, cause
):
    first, second = image_server(**object_store(s3, prefix)), image_server(**object_store(s3_proxy.address, prefix))
    first.cli("pull", busybox)
    first.cli("publish", "busybox")
    if damage == "version":
        (tmp_path / "record").write_text(json.dumps({"version": 99}))
        s3_call(s3, f"{prefix}/snapshots/default/busybox", "--upload-file", tmp_path / "record")
    else:
        s3_proxy.misbehave(damage)
    before = disk_usage(second.home / "layers", second.home / "parts")
    assert cause in second.api("POST", "/sandboxes", json={"templateID": "busybox"}).json()["message"]
    assert disk_usage(second.home / "layers", second.home / "parts") == before
    assert second.json("template", "ls") == []


def test_publishing_needs_an_object_store(server, busybox):
    server.cli("pull", busybox)
    assert "object-store" in server.api("POST", "/aenv/v1/published/busybox").json()["message"]
