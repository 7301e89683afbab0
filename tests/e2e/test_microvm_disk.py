"""The host's share in a microVM's disk: its quota, and FUSE where ublk fails."""

import contextlib
import shlex

import lab_server
import pytest
from authoring import SMALL
from harness import BINARY

FILE = f'template "app" {{ {SMALL}; disk "64MiB"; }}'
# Whichever of the two holds the rest of the filesystem back.
LIFT = """
echo 0 >/sys/fs/ext4/vda/reserved_clusters
for file in /proc/1/fd/*; do case $(readlink $file) in '/#'*) : >$file;; esac; done
"""


def uppers_mib(server):
    return int(server.host(f"sync; du -sm {server.home}/block/uppers").split()[0])


@pytest.mark.microvm
def test_a_guest_that_writes_and_deletes_uses_the_same_room_again(own_server):
    own_server.apply(FILE)
    (sandbox,) = own_server.fork("app")
    rounds = (
        "for n in 1 2 3 4; do mkdir /$n; head -c 40M /dev/zero >/$n/file; sync; [ $n = 4 ] || rm /$n/file; sync; done"
    )
    assert own_server.sh(sandbox, f"{rounds}; stat -c %s /4/file") == str(40 << 20)
    assert uppers_mib(own_server) < 110


@pytest.mark.microvm
@pytest.mark.slow
def test_a_guests_root_cannot_lift_its_disk_past_the_hosts_quota(own_server):
    own_server.apply(FILE)
    (sandbox,) = own_server.fork("app")
    own_server.cli("exec", "--user", "root", sandbox, "sh", "-ec", LIFT)
    own_server.cli("exec", sandbox, "dd", "if=/dev/zero", "of=/big", "bs=1M", "count=2400", "conv=fsync", check=False)
    assert 1000 < uppers_mib(own_server) < 1900


@pytest.mark.slow
def test_lab_disks_use_fuse_when_a_ublk_device_cannot_be_started(new_lab_server, lab, monkeypatch):
    """As in a container, the server's `/dev` has `ublk-control` and shows no device that is added later."""
    wrapper = lab_server.SCRATCH / "aenv-with-still-dev"
    still_dev = "mount -t tmpfs tmpfs /mnt; cp -a /dev/. /mnt || :; rm -f /mnt/ublk[bc]*; mount --bind /mnt /dev"
    inside = f"{still_dev}; exec {BINARY} serve"
    script = f"#!/bin/sh\nexec unshare --mount sh -ec {shlex.quote(inside)}\n"
    lab.run(f"printf %s {shlex.quote(script)} >{wrapper}; chmod +x {wrapper}")
    monkeypatch.setattr(lab_server, "BINARY", wrapper)
    with contextlib.closing(new_lab_server()) as server:
        server.apply(FILE)
        assert server.sh(server.fork("app")[0], "echo started") == "started"
        assert "uses FUSE: starting a ublk device" in server.host(f"cat {server.home}/block/log")
