"""The packages that users get, and the proof that is asked of each way to run them."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, ROOT, Server

FILE = """template "keeper" {
    from image="%s"
    cpus 1
    memory "128MiB"
    disk "64MiB"
    start "echo $$ >/pid; SECRET=$(cat /proc/sys/kernel/random/uuid) exec /bin/sleep 1000000"
    ready run="grep -q SECRET= /proc/$(cat /pid)/environ"
}
"""
SECRET = "grep -ao 'SECRET=[0-9a-f-]*' /proc/$(cat /pid)/environ"
"""Prints what is only in the memory of a process. A sandbox that booted again would have another."""


def make_packages(folder: Path) -> Path:
    """`AENV_TEST_PACKAGES` names a folder of ready ones, such as a release's."""
    if ready := os.environ.get("AENV_TEST_PACKAGES"):
        folder = Path(ready).absolute()
    else:
        subprocess.run([ROOT / "deploy/package", folder], env=os.environ | {"AENV_BIN": str(BINARY)}, check=True)
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="session")
def packages(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_packages(tmp_path_factory.mktemp("packages"))


def tarball(packages: Path) -> Path:
    (found,) = packages.glob("*-linux.tar.gz")
    return found


def apply_and_fork(server: Server, image: str, count: int = 2) -> tuple[list[str], str]:
    """Forks a running sandbox. Gives it and then its children, and the secret that all have in memory."""
    server.apply(FILE % image)
    (parent,) = server.fork("keeper")
    secret = server.sh(parent, f"echo {parent} >/parent; {SECRET}")
    assert len(secret) == len("SECRET=") + 36
    children = server.fork(parent, count)
    for child in children:
        assert server.sh(child, f"cat /parent; hostname; {SECRET}").split() == [parent, child, secret]
    return [parent, *children], secret
