"""Whether a server's costs grow with what is idle. Each ratio should be at most 1.2.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/idle.py

Two servers run side by side, one with 1,000 paused sandboxes and one with 10,000, and take turns to answer a claim from
a warm pool and a page of E2B's list. Then both are left alone, for their idle CPU. Last, a file of 200 pools and one
of 2,000 are applied to projects that are at their limit, so that no pool can fill, for the server's CPU for each pool.

The sandboxes are real containers, paused without their memory. Making and deleting them takes most of the time.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from authoring import SMALL  # noqa: E402
from direct import Direct  # noqa: E402
from harness import Server, eventually  # noqa: E402

APP = f'template "app" {{ {SMALL}; }}\n'
CALLERS = 6
WARM = 2
PAGE = 100
APPLIES = 3


@contextlib.contextmanager
def serving(text: str) -> Iterator[Server]:
    with contextlib.closing(Server()) as server:
        server.start().apply(text)
        yield server


def cpu_ms(server: Server) -> float:
    """From the process's CPU clock, as clock_getcpuclockid(3) names it. /proc counts only in steps of 10 ms."""
    assert server.process
    return time.clock_gettime(~server.process.pid << 3 | 2) * 1000


def add_paused(server: Server, count: int) -> None:
    api = Direct(server)

    def add(_: int) -> None:
        (child,) = api.call("POST", "/aenv/v1/fork", source="app", count=1, timeout=86400, memory=False)
        assert child["id"], child["error"]
        api.call("POST", f"/sandboxes/{child['id']}/pause", memory=False)

    started = time.monotonic()
    with ThreadPoolExecutor(CALLERS) as callers:
        for done, _ in enumerate(callers.map(add, range(count)), 1):
            if done % 1000 == 0 or done == count:
                print(f"{done:,} of {count:,} paused in {time.monotonic() - started:.1f} s", flush=True)
    assert server.json("status")["paused"] == count


def wait_for_pool(api: Direct) -> None:
    eventually(lambda: api.call("GET", "/aenv/v1/status")["pools"][0]["ready"] == WARM)


def claim_ms(api: Direct) -> float:
    started = time.monotonic()
    sandbox = api.call("POST", "/sandboxes", templateID="spares")
    elapsed = time.monotonic() - started
    api.delete(sandbox["sandboxID"])
    # The refill must not run beside the other server's claim.
    wait_for_pool(api)
    return elapsed * 1000


def page_ms(api: Direct) -> float:
    started = time.monotonic()
    answer = api.client.get("/v2/sandboxes", params={"limit": PAGE})
    elapsed = time.monotonic() - started
    assert answer.raise_for_status().json()
    return elapsed * 1000


def medians(measures: list[Callable[[], float]], rounds: int) -> list[float]:
    """They take turns, so that whatever disturbs the host disturbs each."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def idle_ms_a_second(servers: list[Server], seconds: float) -> list[float]:
    before = [cpu_ms(server) for server in servers]
    time.sleep(seconds)
    return [(cpu_ms(server) - start) / seconds for server, start in zip(servers, before, strict=True)]


def apply_ms_a_pool(pools: int) -> float:
    limited = 'project "default" { limit sandboxes=1; }\n' + APP
    with serving(limited) as server:
        server.fork("app")
        text = limited + "".join(f'pool "pool-{number}" from="app" warm=1\n' for number in range(pools))
        before = cpu_ms(server)
        server.apply(text)
        spent = cpu_ms(server) - before
        assert [pool["ready"] for pool in server.json("status")["pools"]] == [0] * pools
        return spent / pools


def print_heading(name: str, sizes: list[int]) -> None:
    print(f"\n{name:32}{sizes[0]:10,}{sizes[1]:10,}{'ratio':>8}")


def print_row(name: str, figures: list[float]) -> None:
    small, large = figures
    print(f"{name:32}{small:10.3f}{large:10.3f}{large / small if small else float('nan'):8.2f}", flush=True)


def compare_paused(sizes: list[int], rounds: int, seconds: float) -> None:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(APP)) for _ in sizes]
        for server, size in zip(servers, sizes, strict=True):
            add_paused(server, size)
            server.apply(APP + f'pool "spares" from="app" warm={WARM}')
        apis = [Direct(server) for server in servers]
        for api in apis:
            wait_for_pool(api)
        print_heading("paused sandboxes", sizes)
        print_row("a claim, ms", medians([partial(claim_ms, api) for api in apis], rounds))
        print_row("a page of the list, ms", medians([partial(page_ms, api) for api in apis], rounds))
        print_row("idle CPU, ms a second", idle_ms_a_second(servers, seconds))


def compare_pools(sizes: list[int]) -> None:
    print_heading("pools that cannot fill", sizes)
    print_row("an apply's CPU, ms a pool", medians([partial(apply_ms_a_pool, size) for size in sizes], APPLIES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    pair = ("FEW", "MANY")
    parser.add_argument("--paused", type=int, nargs=2, metavar=pair, default=[1_000, 10_000], help="0 0 for none")
    parser.add_argument("--pools", type=int, nargs=2, metavar=pair, default=[200, 2_000], help="0 0 for none")
    parser.add_argument("--rounds", type=int, default=100, help="how many claims and pages each server answers")
    parser.add_argument("--idle", type=float, default=20, help="how many seconds the servers are left alone")
    options = parser.parse_args()
    if not os.environ.get("AENV_TESTS_OFFLINE"):
        parser.error("run this through tests/offline")
    if all(options.paused):
        compare_paused(options.paused, options.rounds, options.idle)
    if all(options.pools):
        compare_pools(options.pools)


if __name__ == "__main__":
    main()
