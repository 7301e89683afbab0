"""Runs inside the lab: starts the commands that `channel.py` sends and reports their output and exit codes."""

import binascii
import json
import os
import select
import signal
import sys
import threading
import time

_line = os.open(sys.argv[1], os.O_RDWR)
_sending = threading.Lock()
_groups: dict[int, int] = {}


def send(message: dict[str, object]) -> None:
    data = json.dumps(message).encode() + b"\n"
    with _sending:
        while data:
            data = data[os.write(_line, data) :]


def start(number: int, command: str, cwd: str, env: dict[str, str]) -> None:
    (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
    _groups[number] = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", f'cd "$1" || exit; shift; {command}', "sh", cwd],
        env,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, stdout_end, 1),
            (os.POSIX_SPAWN_DUP2, stderr_end, 2),
        ],
        setsid=True,
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT],
    )
    os.close(stdout_end)
    os.close(stderr_end)
    threading.Thread(target=follow, args=(number, {stdout: "stdout", stderr: "stderr"}), daemon=True).start()


def follow(number: int, streams: dict[int, str]) -> None:
    """Reports the exit once the shell has ended and its pipes are empty, though a daemon may still hold them."""
    ended: int | None = os.pidfd_open(_groups[number])
    while streams or ended is not None:
        ready = select.select([*streams] if ended is None else [*streams, ended], [], [])[0]
        if ended is not None and ready == [ended]:
            code = os.waitstatus_to_exitcode(os.waitpid(_groups.pop(number), 0)[1])
            send({"id": number, "exit": code if code >= 0 else 128 - code})
            os.close(ended)
            ended = None
        for pipe in streams.keys() & ready:
            if data := os.read(pipe, 1 << 16):
                send({"id": number, "stream": streams[pipe], "data": binascii.b2a_base64(data).decode()})
            else:
                os.close(pipe)
                del streams[pipe]


def main() -> None:
    send({"ready": True})
    with open(_line, "rb", closefd=False) as lines:
        for line in lines:
            message = json.loads(line)
            if "command" in message:
                start(message["id"], message["command"], message["cwd"], message["env"])
            elif "clock" in message:
                time.clock_settime(time.CLOCK_REALTIME, message["clock"])
            elif group := _groups.get(message["id"]):
                try:
                    os.killpg(group, message["signal"])
                except ProcessLookupError:
                    continue


main()
