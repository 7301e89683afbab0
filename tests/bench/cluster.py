"""A create in a cluster of 1,000 nodes and 100,000 sandboxes, beside one in a hundredth of that.

cargo build --release --bin aenv --bin simulated-nodes
AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/cluster.py

The gateways, the scheduler and PostgreSQL are real. So is the nodes' side of the protocol, but guests cost nothing.
One real node builds the template, and then leaves. The same cluster is measured small, and then grown.
"""

import argparse
import contextlib
import http.client
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from cluster_support import Cluster, services  # noqa: E402
from harness import BINARY, eventually  # noqa: E402
from sdk_support import busybox_image  # noqa: E402

SANDBOXES_A_NODE = 100
SAMPLES = 1000
CALLERS = 16
DAY = 24 * 3600


@contextlib.contextmanager
def simulated(cluster: Cluster, first: int, count: int) -> Iterator[int]:
    """Gives their process, once all are ready."""
    gateway = cluster.gateways[1].url.removeprefix("http://")
    command = map(str, [BINARY.with_name("simulated-nodes"), cluster.folder / "nodes", first, count, gateway])
    settings = {"AENV_JOIN_TOKEN": cluster.join_token, "AENV_OBJECT_STORE": cluster.stores["object_store"]}
    with subprocess.Popen(list(command), env=settings) as nodes:
        try:
            eventually(lambda: ready_nodes(cluster) == first + count, 300)
            yield nodes.pid
        finally:
            nodes.kill()


def ready_nodes(cluster: Cluster) -> int:
    return sum(row["state"] == "ready" for row in cluster.rows().values())


def fill(cluster: Cluster, count: int) -> None:
    def fork(_: int) -> None:
        body = {"source": "box", "count": SANDBOXES_A_NODE, "timeout": DAY}
        cluster.api("POST", "/aenv/v1/fork", json=body).raise_for_status()

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(fork, range(count // SANDBOXES_A_NODE)))


def create(cluster: Cluster, count: int) -> list[tuple[float, str]]:
    """The seconds that each took, and its id."""
    headers, made = {"X-API-Key": cluster.key, "Content-Type": "application/json"}, []
    body = json.dumps({"templateID": "box", "timeout": DAY}).encode()
    with contextlib.closing(http.client.HTTPConnection(cluster.url.removeprefix("http://"))) as gateway:
        for _ in range(count):
            began = time.perf_counter()
            gateway.request("POST", "/sandboxes", body, headers)
            answer = gateway.getresponse().read()
            made.append((time.perf_counter() - began, json.loads(answer)["sandboxID"]))
    return made


def delete(cluster: Cluster, made: list[tuple[float, str]]) -> None:
    with httpx.Client(base_url=cluster.url, headers={"X-API-Key": cluster.key}, verify=False) as gateway:
        for _, sandbox in made:
            gateway.delete(f"/sandboxes/{sandbox}").raise_for_status()


def busy_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(cluster: Cluster) -> float:
    """Prints what it finds, and gives the median of a create."""
    rows, process = cluster.rows().values(), cluster.leader().process
    assert process
    sandboxes = sum(len(row["sandboxes"]) for row in rows)
    print(f"{ready_nodes(cluster)} nodes, {sandboxes} sandboxes")
    before = busy_seconds(process.pid)
    time.sleep(10)
    memory = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
    print(f"  the idle scheduler: {(busy_seconds(process.pid) - before) / 10:.1%} of a core, {memory} MiB")

    seconds = []
    for _ in range(10):
        made = create(cluster, SAMPLES // 10)
        seconds += [it for it, _ in made]
        delete(cluster, made)
    median, slow = statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1]
    print(f"  a create: {median * 1000:.2f} ms, and {slow * 1000:.2f} ms at the 99th percentile")

    with ThreadPoolExecutor(CALLERS) as callers:
        began, before = time.perf_counter(), busy_seconds(process.pid)
        batches = list(callers.map(create, [cluster] * CALLERS, [SAMPLES // 8] * CALLERS))
        elapsed, busy = time.perf_counter() - began, busy_seconds(process.pid) - before
    count = sum(map(len, batches))
    print(f"  {CALLERS} callers: {count / elapsed:.0f} a second, {busy / count * 1000:.2f} ms of the scheduler each")
    for made in batches:
        delete(cluster, made)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1000)
    options = parser.parse_args()
    if not os.environ.get("AENV_TESTS_OFFLINE"):
        parser.error("run this through tests/offline")
    with services(), contextlib.closing(Cluster(lease="30s")) as cluster, contextlib.ExitStack() as stack:
        image = busybox_image(cluster.folder / "image")
        cluster.start(nodes="a").apply(f'template "box" {{ from image="oci:{image}"; }}')
        cluster.nodes["a"].stop_for_good()
        # Their sandboxes are not worth deleting one by one.
        for role in [*cluster.gateways, *cluster.schedulers]:
            stack.callback(role.kill)
        medians = []
        for have, want in [(0, 10), (10, options.nodes)]:
            stack.enter_context(simulated(cluster, have, want - have))
            fill(cluster, (want - have) * SANDBOXES_A_NODE)
            medians.append(measure(cluster))
        print(f"a create, large / small: {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
