"""The guide to evaluating a dataset, and its example."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import manual
import pyarrow.parquet
import pytest
from harness import ROOT

ARCHIVES = Path(os.environ.get("AENV_CACHE_DIR", "/var/cache/aenv"), "evaluate/archives")
AGENTS = ["conftest", "linger", "oracle", "print", "search", "wrong"]


@pytest.fixture
def example(tmp_path):
    if not ARCHIVES.exists():
        pytest.skip("run tests/setup.d/evaluate.sh")
    folder = shutil.copytree(ROOT / "examples/evaluate", tmp_path / "evaluate")
    shutil.copytree(ARCHIVES, folder / "archives", dirs_exist_ok=True)
    subprocess.run(["python3", folder / "prepare.py"], check=True)
    return folder


def means(server):
    return {row["group"]: row["mean"]["value"] for row in server.json("results", "try-*", "--summary", "--by", "agent")}


@pytest.mark.quick
def test_the_guide_runs_and_only_the_right_agent_scores(team, example):
    manual.follow("docs/evaluate.md", example, team.env())
    assert means(team) == {agent: float(agent == "oracle") for agent in AGENTS}

    rows = pyarrow.parquet.read_table(example / "results.parquet").to_pylist()
    assert len(rows) == 36 and all(row["status"] == "ok" for row in rows)
    assert {row["label_agent"] for row in rows if row["score"]} == {"oracle"}
    assert all(row["score_failed"] for row in rows if row["label_agent"] == "wrong")
    assert "conftest.py" in (example / "patches/try-six-conftest/1/patch").read_text()
    (shown,) = (block.text for block in manual.blocks("docs/evaluate.md") if block.language == "kdl")
    (example / "shown.aenv.kdl").write_text(shown)
    team.cli("check", example / "shown.aenv.kdl")
    team.cli("destroy", example / "evaluate.aenv.kdl")


def test_the_cheats_do_work_on_a_careless_grader(team, example):
    file = example / "evaluate.aenv.kdl"
    careless = """score "PYTHONPATH=src python3 -m pytest -q hidden_tests >&2 && echo 1 || echo 0" {
        copy "tasks/{{task.id}}/tests" "/testbed/hidden_tests"
    }"""
    text = re.sub(r'grade from=.*?score "python3 /grade.py"\s*}', careless, file.read_text(), flags=re.DOTALL)
    file.write_text(text.replace("env SOURCE=", 'env ANSWER="{{task.patch}}" SOURCE='))
    team.cli("apply", file, "--target", "try-inflection-*")
    assert means(team) == {agent: float(agent != "wrong") for agent in AGENTS}
    team.cli("destroy", file)


@pytest.mark.microvm
@pytest.mark.slow
@pytest.mark.timeout(7200)  # Nested emulation.
def test_only_the_right_agent_scores_on_microvms(server, example):
    file = example / "evaluate.aenv.kdl"
    file.write_text(file.read_text().replace("count=2", "count=1"))
    for agent in AGENTS:
        server.cli("apply", file, "--target", f"try-six-{agent}")
    assert means(server) == {agent: float(agent == "oracle") for agent in AGENTS}
    assert {row["status"] for row in server.json("results", "try-*")} == {"ok"}
    server.cli("destroy", file)
