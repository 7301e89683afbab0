"""SWE-bench, mini-swe-agent and SWE-ReX, unmodified, on an image that stands in for theirs."""

import json
import shutil
from pathlib import Path

import pytest
from docker_support import front
from harness import CACHE, eventually
from image_services import run
from sdk_support import BUSYBOX, installed

pytestmark = pytest.mark.slow

FRAMEWORKS = CACHE / "frameworks"
FETCH = "tests/setup.d/frameworks.sh --fetch"
PROGRAMS = Path(__file__).parent / "programs"
SOURCE = "def add(a, b):\n    return a - b\n"
TESTS = """from calc import add
def test_sum(): assert add(2, 3) == 5
def test_zero(): assert add(2, 0) == 2
"""
EVALUATION = """#!/bin/bash
set -uxo pipefail
cd /testbed
: '>>>>> Start Test Output'
python3 -m pytest -rA
: '>>>>> End Test Output'
"""


@pytest.fixture(scope="module")
def image(layout, registry):
    """Debian, with a repository that has a bug, and SWE-ReX's server."""
    server = installed(FRAMEWORKS / "swe-rex-server/installed", by=FETCH).parent
    layout.add("scratch", "debian", Path(shutil.copy(installed(FRAMEWORKS / "image.tar", by=FETCH), layout.folder)))
    with layout.edit("debian", "task") as root:
        shutil.copytree(server, root / server.relative_to("/"), symlinks=True)
        (root / "usr/local/bin/swerex-remote").symlink_to(server / "bin/swerex-remote")
        shutil.copy(BUSYBOX, root / "usr/bin/kill")
        (root / "testbed").mkdir()
        (root / "testbed/calc.py").write_text(SOURCE)
        (root / "testbed/test_calc.py").write_text(TESTS)
        commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.test commit -qm first"
        run("sh", "-c", commit, cwd=root / "testbed")
    return layout.push("task", registry)


@pytest.fixture
def engine(server):
    with front(server) as engine:
        yield engine
        eventually(lambda: engine("ps", "-aq") == "" and server.json("ls") == [])


def python(engine, *arguments, **options):
    offline = {"HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return run(installed(FRAMEWORKS / "swe/bin/python", by=FETCH), *arguments, env=engine.env | offline, **options)


def test_swe_bench_tells_a_right_patch_from_a_wrong_one_and_ends_one_that_hangs(engine, image, tmp_path):
    bodies = {"right": "return a + b", "wrong": "return a * b", "hangs": "while True: __import__('time').sleep(1)"}
    patch = "--- a/calc.py\n+++ b/calc.py\n@@ -1,2 +1,2 @@\n def add(a, b):\n-    return a - b\n+    {}\n"
    instance = {"image": image, "repo": "example/calc", "version": "1", "eval_script": EVALUATION}
    instance |= {"FAIL_TO_PASS": ["test_calc.py::test_sum"], "PASS_TO_PASS": ["test_calc.py::test_zero"]}
    instance |= {"log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    (tmp_path / "tasks.json").write_text(json.dumps([instance | {"instance_id": name} for name in bodies]))
    predictions = [
        {"instance_id": name, "model_name_or_path": "scripted", "model_patch": patch.format(body)}
        for name, body in bodies.items()
    ]
    (tmp_path / "patches.json").write_text(json.dumps(predictions))
    flags = ["--dataset_name=tasks.json", "--predictions_path=patches.json", "--run_id=1", "--timeout=20"]
    output = python(engine, "-m", "swebench.harness.run_evaluation", *flags, "--max_workers=3", cwd=tmp_path)
    report = json.loads((tmp_path / "scripted.1.json").read_text())
    verdicts = [report[f"{kind}_ids"] for kind in ("resolved", "unresolved", "error")]
    assert verdicts == [["right"], ["wrong"], ["hangs"]], output
    assert "Timeout error" in (tmp_path / "logs/run_evaluation/1/scripted/hangs/test_output.txt").read_text()


def test_the_pid_of_a_command_is_one_that_its_container_can_kill(engine, image):
    container = engine.py.containers.run(image, "sleep 600", detach=True)
    command = engine.py.api.exec_create(container.id, ["bash", "-c", "echo began; exec sleep 600"])
    output = engine.py.api.exec_start(command, stream=True)
    assert next(output) == b"began\n"
    container.exec_run(f"kill -TERM {engine.py.api.exec_inspect(command)['Pid']}", detach=True)
    assert list(output) == [] and engine.py.api.exec_inspect(command)["ExitCode"] == 143
    container.remove(force=True)


def test_mini_swe_agent_finishes_a_task(engine, image):
    result = json.loads(python(engine, PROGRAMS / "mini_swe_agent.py", image).splitlines()[-1])
    assert result["exit_status"] == "Submitted" and "+    return a + b" in result["submission"]
    assert "1 failed" in result["seen"][1] and "2 passed" in result["seen"][2]


def test_swe_rex_finishes_a_task(engine, image):
    assert "the tests exited with 1 and then 0\n" in python(engine, PROGRAMS / "swe_rex.py", image)
