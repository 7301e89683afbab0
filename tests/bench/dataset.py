"""A dataset's jobs beside the same starts and commands through E2B's SDK, and whether the server stays flat meanwhile.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/dataset.py
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from authoring import SMALL  # noqa: E402
from e2b import Sandbox  # noqa: E402
from harness import Server  # noqa: E402
from soak import footprint  # noqa: E402

CHILDREN = 4
AT_ONCE = 8
TEMPLATE = f'template "{{{{task.id}}}}" lazy=#true {{ {SMALL}; write "/task" "{{{{task.id}}}}"; }}'
JOB = f"""fork "try-{{{{task.id}}}}" from="{{{{task.id}}}}" count={CHILDREN} {{
    run "cp /task /answer"
    score "cmp /task /answer && echo 1"
}}"""


def declare(server: Server, tasks: int, nodes: str) -> None:
    (server.file.parent / "tasks.jsonl").write_text("".join(json.dumps({"id": f"t{it}"}) + "\n" for it in range(tasks)))
    server.file.write_text(f'each "task" jsonl="tasks.jsonl" {{\n{nodes}\n}}')


def through_jobs(server: Server, tasks: int) -> None:
    declare(server, tasks, f"{TEMPLATE}\n{JOB}")
    with server.popen("apply", server.file, "--parallel", AT_ONCE) as client:
        assert client.stderr
        ends = (line for line in client.stderr if " fork created in " in line)
        for done, _ in enumerate(ends, 1):
            if done % max(tasks // 5, 1) == 0:
                print(f"{done:6} tasks  {footprint(server)}", flush=True)
    (summary,) = server.json("results", "try-*", "--summary")
    assert (summary["children"], summary["mean"]["value"]) == (tasks * CHILDREN, 1), summary


def through_the_sdk(server: Server, tasks: int) -> None:
    def rollout(index: int) -> str:
        with Sandbox.create(f"t{index // CHILDREN}") as sandbox:
            sandbox.commands.run("cp /task /answer")
            return str(sandbox.commands.run("cmp /task /answer && echo 1").stdout)

    declare(server, tasks, TEMPLATE)
    server.cli("apply", server.file)
    with mock.patch.dict(os.environ, server.env()), ThreadPoolExecutor(AT_ONCE) as callers:
        assert set(callers.map(rollout, range(tasks * CHILDREN))) == {"1\n"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=1000)
    options = parser.parse_args()
    if not os.environ.get("AENV_TESTS_OFFLINE"):
        parser.error("run this through tests/offline")
    seconds = []
    for way in (through_jobs, through_the_sdk):
        server = Server()
        try:
            server.start().apply(f'template "first" {{ {SMALL}; }}')
            began = time.monotonic()
            way(server, options.tasks)
            seconds.append(time.monotonic() - began)
            print(f"{way.__name__}: {seconds[-1]:.1f} s  {footprint(server)}", flush=True)
        finally:
            server.close()
    print(f"jobs / SDK: {seconds[0] / seconds[1]:.2f}")


if __name__ == "__main__":
    main()
