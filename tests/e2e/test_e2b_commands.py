"""Commands and terminals through the Python SDK."""

import hashlib
import random

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
)
from sdk_support import busybox_image, declare, unique


@pytest.fixture
def sandbox(sdk):
    with Sandbox.create() as sandbox:
        yield sandbox


def read_until(terminal, text):
    seen = b""
    for _, _, output in terminal:
        seen += output
        if text in seen:
            return
    raise AssertionError(f"{text} is not in {seen}")


@pytest.mark.quick
def test_a_command_has_its_streams_exit_code_folder_and_variables(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run('echo "$A" $PWD; echo é >/dev/stderr; exit 7', envs={"A": "$(id) 'x'"}, cwd="/tmp")
    assert (failure.value.stdout, failure.value.stderr, failure.value.exit_code) == ("$(id) 'x' /tmp\n", "é\n", 7)
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")


@pytest.mark.quick
def test_users_are_names_or_numbers_and_have_their_groups(sandbox):
    sandbox.commands.run("useradd -m -G sudo,adm ann", user="root")
    assert sandbox.commands.run("echo $HOME $(id -Gn)", user="ann").stdout == "/home/ann ann adm sudo\n"
    assert sandbox.commands.run("id -u", user="4321").stdout == "4321\n"
    with pytest.raises(AuthenticationException, match="nobody-at-all"):
        sandbox.commands.run("true", user="nobody-at-all")


@pytest.mark.quick
def test_input_arrives_whole_and_can_be_closed(sandbox):
    chunks = [random.Random(seed).randbytes(300_000) for seed in range(4)]
    command = sandbox.commands.run("sleep 0.5; sha256sum", background=True, stdin=True)
    command.send_stdin(chunks[0])
    sandbox.commands.stream_input(command.pid, chunks[1:])
    command.close_stdin()
    assert command.wait().stdout.split()[0] == hashlib.sha256(b"".join(chunks)).hexdigest()
    assert sandbox.commands.run("cat").stdout == ""


def test_kill_ends_a_command_with_its_children(sandbox):
    command = sandbox.commands.run("sleep 600 & echo started; wait", background=True)
    next(output := iter(command))
    assert [process.args[-1] for process in sandbox.commands.list()] == ["sleep 600 & echo started; wait"]
    assert command.kill()
    list(output)
    with pytest.raises(CommandExitException) as failure:
        command.wait()
    assert failure.value.exit_code == -1
    assert (command.kill(), sandbox.commands.run("pgrep -c sleep || true").stdout) == (False, "0\n")
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


@pytest.mark.quick
def test_a_terminal_resizes_takes_ctrl_c_and_survives_a_pause(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"MARK": "kept"})
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; sh -c 'echo $((6*7))-running; exec sleep 600'\n")
    read_until(terminal, b"30 100\r\n42-running")
    sandbox.pause()
    sandbox.connect()
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    read_until(again, b"$ ")
    sandbox.pty.send_stdin(terminal.pid, b"echo $?-$MARK\n")
    read_until(again, b"130-kept")
    assert sandbox.pty.kill(terminal.pid)


def test_an_image_needs_no_bash_no_libc_and_no_passwd(server, sdk, tmp_path):
    name = unique("bare")
    declare(server, f'template "{name}" {{ from image="oci:{busybox_image(tmp_path / "image")}"; }}')
    with Sandbox.create(name) as sandbox:
        assert not any(map(sandbox.files.exists, ["/bin/bash", "/lib", "/lib64", "/etc/passwd"]))
        assert sandbox.commands.run("id -u; echo $HOME").stdout == "0\n/root\n"
        assert sandbox.commands.run("id -u", user="7").stdout == "7\n"
        sandbox.files.write("/data/file", "text", user="7")
        assert [(entry.name, entry.owner) for entry in sandbox.files.list("/data")] == [("file", "7")]
        terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
        sandbox.pty.send_stdin(terminal.pid, b"echo $((6*7))-ash\n")
        read_until(terminal, b"42-ash")


def test_an_image_with_no_shell_runs_programs_and_says_why_not_scripts(server, sdk, tmp_path):
    name = unique("shell-less")
    declare(server, f'template "{name}" {{ from image="oci:{busybox_image(tmp_path / "image", ["echo"])}"; }}')
    with Sandbox.create(name) as sandbox:
        assert sandbox.commands.run("hello", shell=["/bin/echo"]).stdout == "hello\n"
        with pytest.raises(InvalidArgumentException, match="neither bash nor sh"):
            sandbox.commands.run("true")
