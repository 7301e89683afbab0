"""Collection, asked for or not, and long chains of snapshots."""

import random
import re
import signal
import time

import pytest
from harness import eventually
from image_services import object_store
from image_tools import disk_usage, member, pull_and_start, start, tar

MIB = 1 << 20


def stored(server):
    """Every file and folder that holds an image or a snapshot, with a file's size."""
    folders = "$(ls -d layers parts graph/blobs/* block/uppers container/images 2>/dev/null)"
    script = f"cd {server.home}; find {folders} -mindepth 1 -type f -printf '%p %s\\n' -o -print"
    return sorted(server.host(script).splitlines())


def remove_everything(server):
    server.cli("rm", "--all")
    if server.file.exists():
        server.cli("destroy", server.file)
    if names := [row["name"] for row in server.json("template", "ls")]:
        server.cli("template", "rm", *names)
    assert server.json("gc")["snapshots_kept"] == 0


@pytest.mark.quick
@pytest.mark.parametrize("remote", [False, True])
def test_gc_keeps_what_is_reachable_and_then_returns_the_store_to_its_first_size(
    image_server, layout, registry, busybox, s3, prefix, remote
):
    server = image_server(spare_disks=0, **(object_store(s3, prefix) if remote else {}))
    first = stored(server)
    layout.add("busybox", "collected", tar([member("data", random.Random(1).randbytes(4 * MIB))]))
    server.apply(f'template "stepped" {{ from image="{layout.push("collected", registry)}"; run "cp /data /copy"; }}')
    parent, running, paused = start(server, "stepped"), start(server, "stepped"), pull_and_start(server, busybox)
    for sandbox in (parent, running, paused):
        server.sh(sandbox, f"echo {sandbox} > /mine")
    server.cli("snapshot", parent, "--name", "orphan")
    server.cli("pause", paused)
    server.cli("rm", parent)
    server.cli("destroy", server.file)
    server.cli("template", "rm", "pulled")
    assert server.json("gc")["snapshots_kept"] == 1

    server.cli("resume", paused)
    child = start(server, "orphan")
    assert [server.sh(sandbox, "cat /mine") for sandbox in (child, running, paused)] == [parent, running, paused]
    server.sh(child, "cmp /data /copy")
    assert stored(server) != first
    remove_everything(server)
    assert stored(server) == first


def test_a_short_disk_is_relieved_of_only_what_nothing_uses(image_server, layout, registry, busybox, s3, prefix):
    layout.add("busybox", "pressed", tar([member("data", random.Random(1).randbytes(24 * MIB))]))
    server = image_server(**object_store(s3, prefix), min_free_disk="1MiB")
    for step in ("head -c 9000000 /dev/urandom > /outdated", "true"):
        server.apply(f'template "edited" {{ from image="{busybox}"; run "{step}"; }}')
    sandbox = pull_and_start(server, layout.push("pressed", registry))
    checksum = server.sh(sandbox, "md5sum /data")
    server.cli("snapshot", sandbox, "--name", "retagged")
    older = server.api("GET", "/templates/retagged/tags").json()[0]["buildID"]
    server.cli("snapshot", sandbox, "--name", "retagged")
    server.kill(signal.SIGTERM)

    def state():
        has_outdated = any(layer.stat().st_size > 9000000 for layer in (server.home / "layers").glob("private-*"))
        return has_outdated, disk_usage(server.home / "layers/cache") > 9 * MIB

    server.start()
    time.sleep(2.5)
    assert state() == (True, True)
    server.kill(signal.SIGTERM)
    server.settings["min_free_disk"] = "64TiB"
    server.start()
    eventually(lambda: state() == (False, False))
    assert server.log().count("min-free-disk") == 1
    assert server.sh(sandbox, "dd if=/data iflag=direct bs=64k status=none | md5sum")[:32] == checksum[:32]
    for name in ("edited", "retagged", f"retagged:{older}"):
        server.sh(start(server, name), "true")


@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_long_chain_keeps_every_change_in_few_layers(own_server, layout):
    server, length = own_server, 80 if own_server.backend == "container" else 40
    # Disks that are made ahead of time outlast a collection.
    server.shutdown()
    server.settings["spare_disks"] = 0
    server.start()
    first = stored(server)
    layout.copy("busybox", f"oci:{server.folder}/image")
    sandbox = pull_and_start(server, f"oci:{server.folder}/image")
    server.sh(sandbox, "mkdir /chain")
    for number in range(length):
        server.sh(sandbox, f"cd /chain; echo {number} > {number}; echo {number} >> log; rm -f -- {number - 2}")
        server.cli("snapshot", sandbox, "--name", "link")
        server.cli("rm", sandbox)
        sandbox = start(server, "link")
    assert server.sh(sandbox, "cat /chain/log").split() == [str(number) for number in range(length)]
    assert set(server.sh(sandbox, "ls /chain").split()) == {str(length - 2), str(length - 1), "log"}
    server.cli("gc")
    pieces = [line for line in stored(server) if re.match(r"(layers/private-|parts/)[^/]*$", line)]
    assert len(pieces) < (60 if server.backend == "container" else 2 * length - 10), pieces
    remove_everything(server)
    assert stored(server) == first
