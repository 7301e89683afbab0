"""The verbs that do from a shell what the SDKs do from a program."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
from datetime import UTC, datetime

import pytest
from e2b import AuthenticationException, Sandbox
from sdk_support import unique


@pytest.fixture
def sandbox(sdk):
    with Sandbox.create() as sandbox:
        yield sandbox


class Terminal:
    """Runs a verb as a person would, on a terminal that controls it."""

    def __init__(self, server, *arguments):
        self.master, self.slave = pty.openpty()
        self.resize(24, 80)
        self.settings = termios.tcgetattr(self.slave)
        self.process = server.popen(
            *arguments,
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys, expect):
        os.write(self.master, keys.encode())
        screen = b""
        while expect.encode() not in screen:
            assert select.select([self.master], [], [], 30)[0], f"{expect!r} is not in {screen!r}"
            screen += os.read(self.master, 4096)


@pytest.mark.quick
def test_connect_is_a_real_terminal_and_wakes_the_sandbox(server, sandbox):
    sandbox.pause()
    with Terminal(server, "connect", sandbox.sandbox_id) as terminal:
        terminal.type("", expect="$ ")
        assert not termios.tcgetattr(terminal.slave)[3] & (termios.ICANON | termios.ECHO | termios.ISIG)
        terminal.type("stty size\n", expect="24 80")
        terminal.resize(50, 132)
        terminal.type("until stty size | grep 132; do sleep 0.05; done\n", expect="50 132")
        terminal.type("sh -c 'echo $((6*7))-running; exec sleep 600'\n", expect="42-running")
        terminal.type("\x03", expect="$ ")
        terminal.type("exit\n", expect="logout")
        assert terminal.process.wait(30) == 130
        assert termios.tcgetattr(terminal.slave) == terminal.settings


def test_start_opens_a_shell(server):
    label = f"run={unique('start')}"
    with Terminal(server, "start", "base", "--rm", "--label", label) as terminal:
        terminal.type("", expect="$ ")
        assert len(server.json("ls", "--label", label)) == 1
        terminal.type("echo $USER-$((6*7)); exit 5\n", expect="user-42")
        assert terminal.process.wait(30) == 5
    assert server.json("ls", "--label", label) == []


@pytest.mark.quick
def test_cp_carries_a_tree_in_and_out(server, sandbox, tmp_path):
    tree, inside = tmp_path / "tree", f"{sandbox.sandbox_id}:"
    (tree / "empty folder").mkdir(parents=True)
    (tree / "tool").write_bytes(bytes(range(256)) * 2000)
    (tree / "tool").chmod(0o750)
    (tree / "link").symlink_to("tool")
    server.cli("cp", tree, inside + "/tmp")
    assert sandbox.commands.run("stat -c '%U %a' /tmp/tree/tool").stdout == "user 750\n"
    server.cli("cp", inside + "/tmp/tree", tmp_path / "back")
    subprocess.run(["diff", "--recursive", "--no-dereference", tree, tmp_path / "back"], check=True)
    assert (tmp_path / "back/tool").stat().st_mode & 0o777 == 0o750

    server.cli("cp", "-", inside + "piped", input="text")
    assert server.cli("cp", inside + "/home/user/piped", "-").stdout == "text"
    missing = server.cli("cp", inside + "/missing", tmp_path, check=False)
    assert (missing.returncode, "/missing" in missing.stderr) == (1, True)


@pytest.mark.quick
def test_timeout_snapshot_and_template_ls(server, sandbox):
    server.cli("timeout", sandbox.sandbox_id, "2h")
    assert 7100 < (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds() <= 7200
    name = unique("listed")
    server.cli("snapshot", sandbox.sandbox_id, "--name", name)
    assert name in server.cli("template", "ls").stdout
    server.cli("template", "rm", name)
    assert name not in server.cli("template", "ls").stdout


@pytest.mark.quick
def test_auth_makes_a_key_for_the_sdk_and_revokes_it(server, sandbox):
    key = server.json("auth", "create", "--project", unique("team"))
    assert Sandbox.list(api_key=key["key"]).next_items() == []
    server.cli("auth", "revoke", key["id"])
    with pytest.raises(AuthenticationException):
        Sandbox.list(api_key=key["key"]).next_items()
