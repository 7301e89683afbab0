"""A command's output and exit status wait for a reader that went away."""

import base64
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import CommandExitException, Sandbox, TimeoutException
from harness import eventually
from sdk_support import Link, frame, frames

pytestmark = pytest.mark.usefixtures("sdk", "example")

LINES = [str(number) for number in range(1, 10_001)]
GATE = "gate() { until [ -e /tmp/$1 ]; do sleep 0.05; done; }; "


def wait_for_end(sandbox, command):
    eventually(lambda: command.pid not in [process.pid for process in sandbox.commands.list()])


@pytest.mark.quick
@pytest.mark.both
def test_ten_thousand_lines_cross_a_pause_a_resume_and_a_dropped_connection(server):
    # The pause comes while lines flow. The link drops between two lines, and the rest is written to nobody.
    script = GATE + (
        "seq 2000; n=2000; until [ -e /tmp/resumed ] || [ $n = 5000 ]; do echo $((++n)); sleep 0.01; done; "
        "gate resumed; seq $((n + 1)) 6000; gate dropped; seq 6001 10000; exit 17"
    )
    received = []
    with Sandbox.create("py") as sandbox, Link(server.url) as link:
        command = sandbox.commands.run(script, background=True, timeout=0)
        with ThreadPoolExecutor() as reader:
            reading = reader.submit(command.wait, on_stdout=received.append)
            eventually(lambda: "\n2005\n" in "".join(received))
            sandbox.pause()
            with pytest.raises(TimeoutException, match="paused"):
                reading.result()

            linked = Sandbox.connect(sandbox.sandbox_id, sandbox_url=link.url)
            sandbox.files.write("/tmp/resumed", "")
            reading = reader.submit(linked.commands.connect(command.pid, timeout=0).wait, on_stdout=received.append)
            eventually(lambda: "".join(received).endswith("\n6000\n"))
            link.cut()
            assert not isinstance(reading.exception(), CommandExitException | None)

        sandbox.files.write("/tmp/dropped", "")
        wait_for_end(sandbox, command)
        with pytest.raises(CommandExitException) as end:
            sandbox.commands.connect(command.pid).wait(on_stdout=received.append)
    assert "".join(received).splitlines() == LINES
    assert end.value.exit_code == 17


def test_a_client_that_gives_its_offset_loses_nothing_that_was_in_flight(server):
    received, exit_code = b"", None
    with Sandbox.create("py") as sandbox, Link(server.url, cut_every=9000) as link:
        script = "for n in $(seq 0 99); do seq $((n * 100 + 1)) $((n * 100 + 100)); sleep 0.01; done; exit 17"
        command = sandbox.commands.run(script, background=True)
        while exit_code is None:
            headers = {"X-API-KEY": server.key, "E2b-Sandbox-Id": sandbox.sandbox_id, "Aenv-Offset": str(len(received))}
            request = frame({"process": {"pid": command.pid}})
            url = f"{link.url}/process.Process/Connect"
            with (
                contextlib.suppress(httpx.TransportError),
                httpx.stream("POST", url, headers=headers, content=request) as response,
            ):
                for event in (message.get("event", {}) for message in frames(response.iter_bytes())):
                    received += base64.b64decode(event.get("data", {}).get("stdout", ""))
                    exit_code = event.get("end", {}).get("exitCode", exit_code)
            # A backlog comes in larger messages, which must fit through.
            link.cut_every += 9000
    assert link.cuts > 0
    assert (received.decode().splitlines(), exit_code) == (LINES, 17)


def test_an_ended_command_keeps_its_pid_across_a_pause():
    with Sandbox.create("py") as sandbox:
        early = sandbox.commands.run(GATE + "gate left; echo early", background=True)
        early.disconnect()
        sandbox.commands.run("touch /tmp/left")
        wait_for_end(sandbox, early)
        sandbox.pause()
        sandbox.connect()
        assert early.pid not in [sandbox.commands.run("echo later", background=True).pid for _ in range(early.pid)]
        assert sandbox.commands.connect(early.pid).wait().stdout == "early\n"


@pytest.mark.quick
def test_exec_reconnects_by_itself(server):
    with Sandbox.create("py") as sandbox, Link(server.url, cut_every=200_000) as link:
        arguments = ["exec", sandbox.sandbox_id, "sh", "-c", "seq 200000; exit 17"]
        done = server.cli(*arguments, check=False, env={"AENV_URL": link.url})
    assert link.cuts >= 5
    assert (done.stdout.split(), done.returncode) == ([str(number) for number in range(1, 200_001)], 17)


def test_output_that_nobody_read_is_bounded_and_says_what_was_cut():
    with Sandbox.create("py") as sandbox:
        script = GATE + "gate go; head -c 6000000 /dev/zero | tr '\\0' x; echo end"
        command = sandbox.commands.run(script, background=True, timeout=0)
        command.disconnect()
        sandbox.files.write("/tmp/go", "")
        wait_for_end(sandbox, command)
        result = sandbox.commands.connect(command.pid).wait()
    [dropped] = re.fullmatch(
        r"\[aenv: (\d+) bytes of output were dropped before they were read\]\n", result.stderr
    ).groups()
    assert (len(result.stdout), int(dropped) + len(result.stdout)) == (4 << 20, 6_000_004)
    assert result.stdout.endswith("xend\n")


def test_a_slow_reader_holds_up_only_its_own_command():
    total = 40 << 20
    writer = f"""python3 -c '
import sys
for written in range(0, {total}, 65536):
    sys.stdout.write("x" * 65536)
    open("/tmp/progress", "a").write(".")
'"""
    with Sandbox.create("py") as sandbox, Sandbox.create("py") as neighbour:
        sandbox.files.write("/tmp/progress", "")
        unread = sandbox.commands.run(writer, background=True, timeout=0, retain_output=False)

        def progress():
            return len(sandbox.files.read("/tmp/progress")) * 65536

        def is_stuck():
            before = progress()
            sandbox.commands.run("sleep 0.5")
            return 0 < before == progress()

        eventually(is_stuck)
        held_at = progress()
        for other in (sandbox, neighbour):
            assert len(other.commands.run("head -c 3000000 /dev/zero").stdout) == 3_000_000
        assert progress() == held_at < total // 2
        assert sum(len(stdout) for stdout, _, _ in unread) == total
