"""aenv installed outside the checkout."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, ROOT, Server, variables


@pytest.fixture
def shell():
    """Runs a script whose `aenv` starts a server in a new home, which must leave nothing."""
    server = Server()

    def run(script, cwd, *folders, **more):
        path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
        env = {"PATH": path, "HOME": str(server.folder), **variables(server.settings), **more}
        options = {"cwd": cwd, "env": env, "capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], timeout=550, check=False, **options)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    yield run
    run("[ ! -e $AENV_HOME/server.json ] || { aenv rm --all; aenv shutdown; }", server.folder, BINARY.parent)
    server.close()


def assert_applies_and_forks(shell, prefix, example):
    script = f"aenv apply '{example}'; aenv fork snap --count 4 -- notes list"
    assert shell(script, "/", prefix / "bin").count("written before the snapshot") == 4
    program = shell("readlink /proc/$(aenv status --json | grep -oP '\"pid\": \\K\\d+')/exe", "/", prefix / "bin")
    assert Path(program.strip()) == prefix / "bin/aenv"


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["tarball", "deb"])
def test_a_package_installs_a_program_that_applies_and_forks(kind, packages, shell, tmp_path):
    prefix = tmp_path / "a root/usr"
    if kind == "tarball":
        shell(f"tar xf {packages}/*-linux.tar.gz; aenv-*/install '{prefix}'; rm -r aenv-*", tmp_path)
    else:
        # dpkg checks the dependencies against a copy of the host's records.
        shell("mkdir -p 'a root' db/{info,updates}; cp /var/lib/dpkg/status db; echo 1 >db/info/format", tmp_path)
        shell(f'dpkg --admindir db --instdir "$PWD/a root" --log /dev/null --install {packages}/*.deb', tmp_path)
    assert_applies_and_forks(shell, prefix, prefix / "share/doc/aenv/examples/envs.aenv.kdl")
    assert f"at {prefix}/libexec/aenv/criu, with aenv's changes" in shell("aenv doctor", "/", prefix / "bin")
    assert "count" in shell("zcat share/man/man1/aenv-fork.1.gz", prefix)
    complete = ". share/bash-completion/completions/aenv; COMP_WORDS=(aenv fo) COMP_CWORD=1; _aenv aenv fo aenv"
    assert shell(f"{complete}; echo $COMPREPLY", prefix) == "fork\n"
    unit = (prefix / "lib/systemd/system/aenv.service").read_text()
    assert (f'ExecStart="{prefix}/bin/aenv" serve' if kind == "tarball" else "ExecStart=/usr/bin/aenv serve") in unit


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_cargo_installs_it_from_a_git_url(shell, tmp_path):
    if not shutil.which("cargo"):
        pytest.skip("cargo is not on PATH")
    clone, prefix = tmp_path / "clone", tmp_path / "cargo"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    install = ["cargo", "install", "--debug", "--locked", "--git", f"file://{clone}", "--root", prefix]
    # Offline, cargo fetches not even from a file. Asked for no real package, it fetches and ends short of the registry.
    fetch = subprocess.run([*install, "no-such-package"], capture_output=True, text=True, check=False)
    assert "could not find `no-such-package`" in fetch.stderr
    subprocess.run([*install, "--offline", "--target-dir", tmp_path / "target", "aenv"], check=True, timeout=1500)
    assert_applies_and_forks(shell, prefix, clone / "examples/envs.aenv.kdl")
