"""When a command ends, and what is left of it then."""

import pytest
from e2b import PtySize, Sandbox, TimeoutException
from harness import eventually

# Each leaves a `sleep 999` that has escaped its command in another way.
ESCAPES = [
    "sleep 999 &",
    "setsid sleep 999 &",
    "(setsid env -i sleep 999 >/dev/null 2>&1 </dev/null &);",
    "sudo setsid --fork sleep 999 >/dev/null 2>&1;",
    "sudo su user -c 'setsid --fork sleep 999' >/dev/null 2>&1;",
]
SCATTER = f"set -m; {' '.join(ESCAPES)} wait"


@pytest.fixture
def sandbox(sdk):
    with Sandbox.create() as sandbox:
        yield sandbox


def sleepers(sandbox, seconds=999):
    return int(sandbox.commands.run(f"pgrep --count --full --exact 'sleep {seconds}' || true").stdout)


def scatter(sandbox):
    command = sandbox.commands.run(SCATTER, background=True, timeout=0)
    eventually(lambda: sleepers(sandbox) == len(ESCAPES))
    command.disconnect()
    return command.pid


def test_a_server_left_in_the_background_holds_up_nothing_and_lives_on(server, sandbox):
    assert sandbox.commands.run("python3 -m http.server 8011 >&2 & sleep 1; echo up", timeout=20).stdout == "up\n"
    # The server writes a line for each request, to the pipe that its command had.
    fetch = "curl --silent --retry 30 --retry-connrefused --retry-delay 1 -o /dev/null -w '%{http_code}' localhost:8011"
    [child] = sandbox.fork()
    for one in (sandbox, child):
        assert [one.commands.run(f"{fetch}/?{number}").stdout for number in range(2)] == ["200", "200"]
    assert any('"GET /?1 ' in log["output"] for log in server.json("logs", sandbox.sandbox_id)["commands"])


def test_a_timeout_does_not_reach_what_an_ended_command_left(sandbox):
    assert sandbox.commands.run("sleep 999 & echo up; yes >&2 &", timeout=5).stdout == "up\n"
    sandbox.commands.run("pkill --exact yes; sleep 5")
    assert sleepers(sandbox) == 1


@pytest.mark.quick
@pytest.mark.both
def test_a_kill_ends_all_that_a_command_started_and_nothing_else_even_in_a_fork(sandbox):
    sandbox.commands.run("setsid --fork sleep 888 >/dev/null 2>&1")
    pid = scatter(sandbox)
    sandbox.commands.run("sudo setsid --fork sleep 888 >/dev/null 2>&1")
    [child] = sandbox.fork(timeout=300)
    for one in (child, sandbox):
        assert sleepers(one) == len(ESCAPES)
        assert one.commands.kill(pid)
        assert (sleepers(one), sleepers(one, 888)) == (0, 2)


@pytest.mark.quick
def test_a_timeout_ends_all_that_a_command_started(sandbox):
    script = SCATTER.replace(" wait", " pgrep -fx 'sleep 999' >/tmp/started; wait")
    with pytest.raises(TimeoutException):
        sandbox.commands.run(script, timeout=5)
    assert sandbox.files.read("/tmp/started")
    eventually(lambda: not sandbox.commands.list(), 20)
    assert sleepers(sandbox) == 0


def test_a_kill_catches_processes_that_keep_forking(sandbox):
    script = "hop() { echo >>/tmp/hops; sleep 0.01; setsid bash -c hop & }; export -f hop; hop; hop; hop; sleep 999"
    command = sandbox.commands.run(script, background=True)
    eventually(lambda: sandbox.files.exists("/tmp/hops") and len(sandbox.files.read("/tmp/hops")) > 20)
    assert command.kill()
    assert sandbox.commands.run("rm /tmp/hops; sleep 1; ls /tmp").stdout == ""


def test_killing_a_terminal_ends_its_jobs(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, b"nohup sleep 999 & disown\n")
    eventually(lambda: sleepers(sandbox) == 1)
    assert sandbox.pty.kill(terminal.pid)
    assert sleepers(sandbox) == 0


def test_terminating_exec_reaches_all_that_its_command_started(server, sandbox):
    with server.popen("exec", sandbox.sandbox_id, "bash", "-c", SCATTER) as client:
        eventually(lambda: sleepers(sandbox) == len(ESCAPES))
        client.terminate()
        assert client.wait(60) == 143
    eventually(lambda: sleepers(sandbox) == 0, 20)
