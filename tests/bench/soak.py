"""Whether a server stays flat over many create, run and kill cycles, and how many live sandboxes the host holds.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/soak.py
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from authoring import SMALL  # noqa: E402
from direct import Direct  # noqa: E402
from harness import Server  # noqa: E402

BATCHES = 10
CALLERS = 3


def footprint(server: Server) -> str:
    assert server.process
    process = Path(f"/proc/{server.process.pid}")
    memory = next(line for line in (process / "status").read_text().splitlines() if line.startswith("RssAnon"))
    disk = int(server.host(f"du -sxk {server.home} 2>/dev/null || true").split()[0])
    descriptors = len(os.listdir(process / "fd"))
    return (
        f"{int(memory.split()[1]) / 1024:6.1f} MiB of heap  {descriptors:5} descriptors  {disk / 1024:6.1f} MiB of disk"
    )


def soak(server: Server, api: Direct, cycles: int) -> None:
    def cycle(_: int) -> float:
        started = time.monotonic()
        (sandbox,) = api.fork("app")
        assert api.run(sandbox, "echo $AENV_SANDBOX_ID") == sandbox
        api.delete(sandbox)
        return time.monotonic() - started

    medians = []
    with ThreadPoolExecutor(CALLERS) as callers:
        for batch in range(1, BATCHES + 1):
            medians.append(statistics.median(callers.map(cycle, range(cycles // BATCHES))) * 1000)
            print(f"{batch * cycles // BATCHES:6} cycles  {medians[-1]:6.1f} ms  {footprint(server)}", flush=True)
    print(f"last batch / first batch: {medians[-1] / medians[0]:.2f}")


def fill(server: Server, api: Direct, count: int) -> None:
    alive: list[str] = []
    for step in range(1, 6):
        alive += api.fork("app", step * count // 5 - len(alive))
        assert [api.run(sandbox, "echo $AENV_SANDBOX_ID") for sandbox in alive] == alive
        print(f"{len(alive):6} alive and answering  {footprint(server)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cycles", type=int, default=10_000)
    parser.add_argument("--alive", type=int, default=500)
    options = parser.parse_args()
    if not os.environ.get("AENV_TESTS_OFFLINE"):
        parser.error("run this through tests/offline")
    server = Server()
    try:
        server.start().apply(f'template "app" {{ {SMALL}; }}')
        if options.cycles:
            soak(server, Direct(server), options.cycles)
        if options.alive:
            fill(server, Direct(server), options.alive)
    finally:
        server.close()


if __name__ == "__main__":
    main()
