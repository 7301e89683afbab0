"""What starts and reads cost along a chain of snapshots, beside what they cost after the first.

    AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/chain.py

Each link starts from the last, writes a file and is captured. A read is of every file under /usr/lib/python3*, in a
sandbox that has just started. The links are measured in turns at the end, so that the host's noise falls on all alike.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from harness import PYTHON, Server  # noqa: E402

TARGET = 1.5
READ = """
import glob, os, time
began = time.perf_counter()
for top in glob.glob("/usr/lib/python3*"):
    for folder, _, names in os.walk(top):
        for name in names:
            if not os.path.islink(path := f"{folder}/{name}"):
                open(path, "rb").read()
print(time.perf_counter() - began)
"""


def start(server: Server, name: str) -> tuple[str, float]:
    began = time.perf_counter()
    answer = server.api("POST", "/sandboxes", json={"templateID": name, "timeout": 600}).raise_for_status()
    return answer.json()["sandboxID"], time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="container")
    parser.add_argument("--links", type=int, nargs="+", default=[25, 47, 100, 200], help="those to measure")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    links = sorted({1, *options.links})
    server = Server(backend=options.backend).start()
    try:
        server.apply(f'template "link-0" {{ {PYTHON}; }}')
        captures = []
        for link in range(1, links[-1] + 1):
            sandbox, _ = start(server, f"link-{link - 1}")
            server.sh(sandbox, f"head -c 65536 /dev/urandom > /usr/lib/link-{link}")
            began = time.perf_counter()
            server.api("POST", f"/sandboxes/{sandbox}/snapshots", json={"name": f"link-{link}"}).raise_for_status()
            captures.append(time.perf_counter() - began)
            server.delete_sandboxes()
        samples: dict[int, list[tuple[float, float]]] = {link: [] for link in links}
        for _ in range(options.rounds):
            for link in links:
                sandbox, started = start(server, f"link-{link}")
                samples[link].append((started, float(server.cli("exec", sandbox, "python3", "-ISc", READ).stdout)))
                server.delete_sandboxes()
    finally:
        server.close()

    medians = {link: [statistics.median(column) for column in zip(*samples[link], strict=True)] for link in links}
    worst = 0.0
    print("link  start ms  ratio  read ms  ratio")
    for link, (started, read) in medians.items():
        ratios = started / medians[1][0], read / medians[1][1]
        worst = max(worst, *ratios)
        print(f"{link:4}  {started * 1e3:8.1f}  {ratios[0]:5.2f}  {read * 1e3:7.1f}  {ratios[1]:5.2f}")
    print(f"A capture took {statistics.median(captures) * 1e3:.0f} ms, and at most {max(captures) * 1e3:.0f} ms.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
