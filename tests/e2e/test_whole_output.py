"""A client gets all of a command's output, or a failure."""

import hashlib
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from authoring import SMALL
from e2b import CommandExitException, Sandbox
from harness import eventually
from sdk_support import Link

COUNT = 8_000_000
GRACE = 10
"""How long a command waits for a reader that does not reconnect by itself."""


def digest(data):
    return len(data), hashlib.sha256(data).hexdigest()


def numbers():
    return subprocess.check_output(["seq", str(COUNT)])


@pytest.mark.parametrize(
    ("how", "away"),
    [
        pytest.param(signal.SIGKILL, 0, id="killed"),
        pytest.param(signal.SIGKILL, GRACE + 4, id="killed-for-long", marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, GRACE + 4, id="stopped-for-long", marks=pytest.mark.slow),
    ],
)
def test_slow_readers_across_a_restart_of_the_server_get_everything_or_a_failure(new_server, monkeypatch, how, away):
    server = new_server()
    server.apply(f'template "small" {{ {SMALL}; }}')
    [sandbox] = server.fork("small")
    server.sh(sandbox, f"seq {COUNT} >/tmp/numbers")
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)
    gated = f"seq 1000; touch /tmp/waits; until [ -e /tmp/go ]; do sleep 0.1; done; seq 1001 {COUNT}"

    with (
        server.popen("exec", sandbox, "seq", COUNT, text=False) as run,
        server.popen("cp", f"{sandbox}:/tmp/numbers", "-", text=False) as copy,
        server.popen("fork", "small", "--", "sh", "-c", gated, text=False) as fork,
        ThreadPoolExecutor() as readers,
    ):
        stream = Sandbox.connect(sandbox).commands.run(f"seq {COUNT}", background=True, timeout=0)
        starts = {client: client.stdout.read(10 << 20) for client in (run, copy)}
        [child] = eventually(lambda: {row["id"] for row in server.json("ls")} - {sandbox})
        server.sh(child, "until [ -e /tmp/waits ]; do sleep 0.1; done; (sleep 3; touch /tmp/go) >/dev/null 2>&1 &")
        server.kill(how)
        time.sleep(away)
        server.start()
        rests = {client: readers.submit(client.stdout.read) for client in (run, copy, fork)}

        assert (digest(starts[run] + rests[run].result()), run.wait()) == (digest(numbers()), 0)
        assert copy.wait() != 0 or digest(starts[copy] + rests[copy].result()) == digest(numbers())
        expected = b"[0] " + numbers().replace(b"\n", b"\n[0] ").removesuffix(b"[0] ") + f"{child} exit 0\n".encode()
        assert (digest(rests[fork].result()), fork.wait()) == (digest(expected), 0)
        with pytest.raises(Exception) as broken:
            stream.wait()
        assert not isinstance(broken.value, CommandExitException)


def test_exec_fails_if_output_was_lost_all_the_same(server, sdk, example):
    with Sandbox.create("py") as sandbox, Link(server.url) as link:
        arguments = ["exec", sandbox.sandbox_id, "head", "-c", 48 << 20, "/dev/zero"]
        with server.popen(*arguments, env={"AENV_URL": link.url}, text=False) as client:
            client.stdout.read(1)
            [command] = [process for process in sandbox.commands.list() if process.cmd == "head"]
            link.cut()
            time.sleep(1)
            # Another reader takes over, and the command runs to its end.
            sandbox.commands.connect(command.pid, timeout=0).wait()
            _, complaint = client.communicate()
    assert (client.returncode, b"bytes of the command's output were lost" in complaint) == (125, True)


@pytest.mark.quick
def test_fork_gives_long_and_binary_output_whole(example):
    script = r"printf 'first\377\r\n'; head -c 17000000 /dev/zero | tr '\0' x"
    done = example.cli("fork", "py", "--rm", "--", "sh", "-c", script, text=False)
    assert digest(done.stdout.rsplit(b"\n", 2)[0]) == digest(b"[0] first\xff\r\n[0] " + b"x" * 17_000_000)


def test_exec_fails_if_its_input_cannot_be_read(example):
    [sandbox] = example.fork("py")
    folder = os.open("/", os.O_RDONLY)
    try:
        done = example.cli("exec", sandbox, "wc", "-c", stdin=folder, check=False)
    finally:
        os.close(folder)
    assert (done.returncode, done.stdout, "cannot read the input" in done.stderr) == (125, "", True)


def test_cp_copies_files_that_misstate_their_size(example, tmp_path):
    [sandbox] = example.fork("py")
    for path, content in {"/proc/sys/kernel/ostype": b"Linux\n", "/sys/class/net/lo/ifindex": b"1\n"}.items():
        example.cli("cp", f"{sandbox}:{path}", tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == content
