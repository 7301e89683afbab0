"""The time and memory of `aenv plan`: on 5,000 rows and 50,000, and on Parquet and JSON Lines with large unused text.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/plan.py
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from harness import Server  # noqa: E402

ROUNDS = 5
FILE = """
each "task" jsonl="tasks.jsonl" {
    template "swe-{{task.id}}" lazy=#true {
        from image="{{task.image}}"
        env COMMIT="{{task.commit}}"
        run "git -C /testbed checkout \\"$COMMIT\\""
    }
}
"""


def time_plan(server: Server) -> tuple[float, float]:
    """Seconds, and the most memory that the command held, in MiB."""
    started = time.monotonic()
    plan = server.popen("plan", server.file, stdout=subprocess.DEVNULL, stderr=None)
    _, status, usage = os.wait4(plan.pid, 0)
    plan.returncode = os.waitstatus_to_exitcode(status)
    assert plan.returncode == 0
    return time.monotonic() - started, usage.ru_maxrss / 1024


def measure(rows: int) -> dict[str, float]:
    server = Server()
    try:
        with open(server.folder / "tasks.jsonl", "w") as tasks:
            for row in range(rows):
                print(json.dumps({"id": row, "image": f"localhost:1/swe/{row}", "commit": f"{row:040x}"}), file=tasks)
        server.file.write_text(FILE)
        server.start()
        new = [time_plan(server) for _ in range(ROUNDS)]
        assert server.process
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        server.cli("apply", server.file)
        applied = [time_plan(server) for _ in range(ROUNDS)]
        return {
            "seconds, all new": statistics.median(seconds for seconds, _ in new),
            "seconds, all applied": statistics.median(seconds for seconds, _ in applied),
            "MiB, the command": max(memory for _, memory in new),
            "MiB, the server": int(status.partition("VmHWM:")[2].split()[0]) / 1024,
        }
    finally:
        server.close()


def write_formats(folder: Path, rows: int) -> None:
    """Each row has 12 kB of text that the file does not use."""
    import pyarrow
    import pyarrow.parquet

    chance = random.Random(1)
    lines = [f"+    {chance.randbytes(16).hex()} = compute(item, {number})\n" for number in range(5000)]
    tasks = [
        {"id": row, "image": f"localhost:1/swe/{row}", "commit": f"{row:040x}"}
        | {column: "".join(chance.choices(lines, k=66)) for column in ("problem", "patch", "test_patch")}
        for row in range(rows)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(tasks), folder / "tasks.parquet")
    with open(folder / "tasks.jsonl", "w") as file:
        file.writelines(json.dumps(task) + "\n" for task in tasks)


def measure_formats(rows: int) -> list[dict[str, float]]:
    server = Server()
    try:
        # In a process of its own, as a command's peak memory starts at that of the process that runs it.
        writer = multiprocessing.Process(target=write_formats, args=(server.folder, rows))
        writer.start()
        writer.join()
        assert writer.exitcode == 0
        server.start()
        runs: dict[str, list[tuple[float, float]]] = {"jsonl": [], "parquet": []}
        for _ in range(ROUNDS):
            for kind, times in runs.items():
                server.file.write_text(FILE.replace("jsonl", kind))
                times.append(time_plan(server))
        return [
            {
                "seconds": statistics.median(seconds for seconds, _ in times),
                "MiB, the command": max(memory for _, memory in times),
                "MiB, the file": (server.folder / f"tasks.{kind}").stat().st_size / 2**20,
            }
            for kind, times in runs.items()
        ]
    finally:
        server.close()


def show(titles: list[str], first: dict[str, float], second: dict[str, float]) -> None:
    print(f"{'':22}{titles[0]:>12}{titles[1]:>12}{'ratio':>8}")
    for name in first:
        print(f"{name:22}{first[name]:12.2f}{second[name]:12.2f}{second[name] / first[name]:8.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["sizes", "formats"])
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    if options.only != "formats":
        show([f"{options.rows // 10:,}", f"{options.rows:,}"], measure(options.rows // 10), measure(options.rows))
    if options.only != "sizes":
        show(["JSON Lines", "Parquet"], *measure_formats(options.rows))
