"""The host's end of the serial line to `agent.py`: one JSON object a line, each with its command's id."""

import base64
import contextlib
import itertools
import json
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

OnOutput = Callable[[str, bytes], None]


class LabError(Exception):
    """The lab could not do what was asked."""


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str


class Command:
    """A shell command that was started in the lab."""

    def __init__(self, text: str, send: Callable[[dict[str, object]], None], on_output: OnOutput | None) -> None:
        self._text = text
        self._send = send
        self._on_output = on_output
        self._output = {"stdout": bytearray(), "stderr": bytearray()}
        self._code: int | None = None
        self._ended = threading.Event()

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    def output(self, stream: str) -> str:
        """What it has written so far to "stdout" or "stderr"."""
        return self._output[stream].decode(errors="replace")

    def signal(self, number: int) -> None:
        """Signals the command's process group."""
        self._send({"signal": number})

    def wait(self, timeout: float) -> Result:
        """Waits for the exit code. Past the timeout the command is killed."""
        if not self._ended.wait(timeout):
            self.signal(signal.SIGKILL)
            raise LabError(f"`{self._text}` took over {timeout:g} s:\n{self.output('stdout')}{self.output('stderr')}")
        if self._code is None:
            raise LabError(f"the lab went down during `{self._text}`")
        return Result(self._code, self.output("stdout"), self.output("stderr"))

    def add_output(self, stream: str, data: bytes) -> None:
        self._output[stream] += data
        if self._on_output:
            self._on_output(stream, data)

    def end(self, code: int | None) -> None:
        self._code = code
        self._ended.set()


class Channel:
    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self._ids = itertools.count()
        self._commands: dict[int, Command] = {}
        self._sending = threading.Lock()
        self._greeted_or_closed = threading.Event()
        self._open = False
        threading.Thread(target=self._receive, daemon=True).start()

    def wait_for_agent(self, timeout: float) -> bool:
        return self._greeted_or_closed.wait(timeout) and self._open

    def start(self, text: str, cwd: str, env: Mapping[str, str], on_output: OnOutput | None) -> Command:
        number = next(self._ids)

        def send(message: dict[str, object]) -> None:
            # A closed line is reported by `Command.wait`.
            with self._sending, contextlib.suppress(OSError):
                self._line.sendall(json.dumps({"id": number, **message}).encode() + b"\n")

        command = self._commands[number] = Command(text, send, on_output)
        if self._open:
            send({"command": text, "cwd": cwd, "env": dict(env)})
        else:
            command.end(None)
        return command

    def _receive(self) -> None:
        with contextlib.suppress(OSError, json.JSONDecodeError), self._line, self._line.makefile("rb") as lines:
            for line in lines:
                message = json.loads(line)
                if "ready" in message:
                    # The emulated clock chip counts only whole seconds.
                    self._line.sendall(json.dumps({"clock": time.time()}).encode() + b"\n")
                    self._open = True
                    self._greeted_or_closed.set()
                elif "exit" in message:
                    self._commands.pop(message["id"]).end(message["exit"])
                elif command := self._commands.get(message["id"]):
                    command.add_output(message["stream"], base64.b64decode(message["data"]))
        self._open = False
        self._greeted_or_closed.set()
        for command in list(self._commands.values()):
            command.end(None)
