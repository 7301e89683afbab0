"""`docker run --rm IMAGE true` against aenv's front and against Debian's dockerd: one at a time, and many at once.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/docker_run.py

Both get the same command line and image, and their default networks. They take turns, each once aenv has nothing left
to tidy. This dockerd writes no firewall rules, which is in its favour.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

import image_services  # noqa: E402
from docker_support import Engine, front  # noqa: E402
from harness import Server, eventually  # noqa: E402
from image_tools import Layout  # noqa: E402


def run_at_once(engine: Engine, count: int, *arguments: str) -> float:
    """Milliseconds until the last client has ended."""
    began = time.perf_counter()
    clients = [
        subprocess.Popen(["docker", *arguments], env=engine.env, stdout=subprocess.DEVNULL) for _ in range(count)
    ]
    codes = [client.wait() for client in clients]
    elapsed = time.perf_counter() - began
    assert not any(codes), codes
    return elapsed * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="of one at a time; a fifth as many are wide")
    parser.add_argument("--wide", type=int, default=64)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(3)]
        registry = stack.enter_context(image_services.registry(folders[0], folders[0] / "storage"))
        image = Layout(folders[1]).push("busybox", registry)
        server = stack.enter_context(contextlib.closing(Server())).start()
        ours = stack.enter_context(front(server))
        theirs = Engine({"DOCKER_HOST": stack.enter_context(image_services.docker(folders[2]))}, folders[2])
        for engine in (ours, theirs):
            engine("run", "--rm", image, "true")

        def measure(engine: Engine, count: int) -> float:
            eventually(lambda: server.api("GET", "/aenv/v1/sandboxes").json() == [])
            time.sleep(0.2)
            return run_at_once(engine, count, "run", "--rm", image, "true")

        print(f"{'at once':>8} {'aenv ms':>9} {'dockerd ms':>11} {'ratio':>6} {'client alone ms':>16}")
        for count, rounds in [(1, options.rounds), (options.wide, max(1, options.rounds // 5))]:
            samples = [
                (measure(ours, count), measure(theirs, count), run_at_once(ours, count, "--version"))
                for _ in range(rounds)
            ]
            aenv, dockerd, floor = (statistics.median(column) for column in zip(*samples, strict=True))
            print(f"{count:>8} {aenv:>9.0f} {dockerd:>11.0f} {dockerd / aenv:>6.1f} {floor:>16.0f}")


if __name__ == "__main__":
    if not os.environ.get("AENV_TESTS_OFFLINE"):
        sys.exit("run this through tests/offline")
    main()
