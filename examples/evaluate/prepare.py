"""Makes a dataset of three tasks: real projects from PyPI, each with a bug put in and its tests taken out."""

import difflib
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Task(NamedTuple):
    name: str
    version: str
    source: str
    tests: str
    right: str
    wrong: str
    problem: str


TASKS = [
    Task(
        *("inflection", "0.5.1", "inflection/__init__.py", "test_inflection.py"),
        right="number % 100 in (11, 12, 13)",
        wrong="number % 100 in (11, 13)",
        problem="ordinalize(12) gives '12nd'.",
    ),
    Task(
        *("cachetools", "5.3.3", "src/cachetools/__init__.py", "tests"),
        right="self.__counter[key] -= 1",
        wrong="self.__counter[key] += 1",
        problem="LFUCache throws out the item that is used most.",
    ),
    Task(
        *("six", "1.16.0", "six.py", "test_six.py"),
        right="byte2int = operator.itemgetter(0)",
        wrong="byte2int = operator.itemgetter(-1)",
        problem="byte2int(b'ab') gives 98.",
    ),
]


def download(task: Task) -> Path:
    archive = HERE / "archives" / f"{task.name}-{task.version}.tar.gz"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", task.name]
        subprocess.run([*pip, "--dest", str(archive.parent), f"{task.name}=={task.version}"], check=True)
    return archive


def prepare(task: Task) -> dict[str, str]:
    folder = HERE / "tasks" / task.name
    with tarfile.open(download(task)) as archive:
        archive.extractall(folder, [it for it in archive if it.isfile() and ".." not in it.name and it.name[0] != "/"])
    repo = (folder / f"{task.name}-{task.version}").rename(folder / "repo")
    if (repo / task.tests).is_file():
        (folder / "tests").mkdir()
    shutil.move(repo / task.tests, folder / "tests")

    right = (repo / task.source).read_text()
    wrong = right.replace(task.right, task.wrong)
    (repo / task.source).write_text(wrong)
    names = (f"a/{task.source}", f"b/{task.source}")
    patch = "".join(difflib.unified_diff(wrong.splitlines(keepends=True), right.splitlines(keepends=True), *names))
    return {"id": task.name, "source": task.source, "problem": task.problem, "patch": patch}


if __name__ == "__main__":
    shutil.rmtree(HERE / "tasks", ignore_errors=True)
    rows = [json.dumps(prepare(task)) + "\n" for task in TASKS]
    (HERE / "tasks/tasks.jsonl").write_text("".join(rows))
