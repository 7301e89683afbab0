"""The time and memory of `aenv plan` on a dataset of 5,000 rows and one of 50,000.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/plan.py
"""

import json
import os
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


if __name__ == "__main__":
    small, large = measure(5_000), measure(50_000)
    print(f"{'':22}{'5,000':>8}{'50,000':>8}{'ratio':>8}")
    for name in small:
        print(f"{name:22}{small[name]:8.2f}{large[name]:8.2f}{large[name] / small[name]:8.1f}")
