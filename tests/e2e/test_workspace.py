"""The example of a workspace in mid-task, on each backend and on each of the lab's kernels."""

import contextlib
import json
import random
import shutil
import zlib

import pytest
from harness import ROOT
from lab_server import MOST_SERVERS, LabServer

from tests.lab import Lab, missing

FILE = ROOT / "examples/workspace/workspace.aenv.kdl"
PROJECT = ("--project", "workspace")
FIRST = "before the snapshot"


def checksum(mib):
    generator, crc = random.Random(0), 0
    for _ in range(mib):
        crc = zlib.crc32(generator.randbytes(1 << 20), crc)
    return crc


def assert_children_work_apart(server, count, data_mib, *variables):
    server.cli("apply", FILE, *variables)
    try:
        children = server.json("fork", "snap", *PROJECT, "--count", count, "--", "attempt")
        assert len(children) == count
        right = str(checksum(data_mib))
        for index, child in enumerate(children):
            assert child["stdout"].splitlines() == [right, json.dumps([FIRST, f"child {index}"]), " M settings.py"]

        look = ("sh", "-ec", "ask findings; cat settings.py")
        for index, child in enumerate(children):
            seen = server.cli("exec", *PROJECT, child["id"], *look).stdout.splitlines()
            assert seen == [json.dumps([FIRST, f"child {index}"]), f"WINDOW = {index + 1}"]
        (later,) = server.json("fork", "snap", *PROJECT, "--", *look)
        assert later["stdout"].splitlines() == [json.dumps([FIRST]), "WINDOW = 0"]
    finally:
        server.delete_sandboxes("workspace")


def test_64_children_of_a_gib_each_read_it_commit_a_row_and_apply_a_patch(own_server):
    assert_children_work_apart(own_server, 64, 1024)


@pytest.fixture(scope="module")
def stock_lab():
    if reason := missing():
        pytest.skip(reason)
    with Lab(kernel="stock", ports=MOST_SERVERS) as lab:
        assert lab.run("uname -r").stdout.startswith("6.1.")
        yield lab


def assert_works_in(lab, backend):
    if backend == "firecracker" and not shutil.which("firecracker"):
        pytest.skip("`firecracker` is not on PATH")
    with contextlib.closing(LabServer(lab, backend=backend)) as server:
        assert_children_work_apart(server.start(), 4, 16, "--var", "data_mib=16", "--var", "memory=256MiB")


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", ["container", "firecracker"])
def test_it_works_on_debians_own_kernel(stock_lab, kind):
    assert_works_in(stock_lab, kind)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", ["container", "firecracker"])
def test_it_works_on_the_backported_kernel(lab, kind):
    assert_works_in(lab, kind)
