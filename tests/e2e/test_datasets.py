"""Datasets: lazy templates, shared steps, warming ahead, and fields that stay text."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from authoring import SMALL, read, stamp, statuses
from harness import ROOT, eventually

TASKS = f"""
each "task" jsonl="tasks.jsonl" {{
    template "task-{{{{task.id}}}}" lazy=#true {{
        {SMALL}
        {stamp("common")}
        env TEXT="{{{{task.text}}}}"
        write "/written" "{{{{task.text}}}}"
        run "printf %s \\"$TEXT\\" >/printed; cat /proc/sys/kernel/random/uuid >/own; [ \\"$TEXT\\" != broken ]"
    }}
}}
"""


def save_tasks(team, texts):
    rows = (json.dumps({"id": number, "text": text}) for number, text in enumerate(texts))
    team.file.with_name("tasks.jsonl").write_text("\n".join(rows))


def test_5000_lazy_templates_build_on_first_use_once_and_share_their_leading_steps(new_server):
    server = new_server()
    save_tasks(server, map(str, range(5000)))
    server.apply(TASKS)
    assert list(statuses(server).values()) == ["lazy"] * 5000
    assert server.stored() == []

    with ThreadPoolExecutor(8) as callers:
        seen = list(callers.map(lambda _: read(server, "task-4321", "/common", "/own"), range(8)))
    assert seen == seen[:1] * 8
    common, own = read(server, "task-7", "/common", "/own")
    assert common == seen[0][0] and own != seen[0][1]
    assert len(server.host(f"grep -lF {common} {server.home}/layers/private-*").split()) == 1
    assert {name for name, status in statuses(server).items() if status != "lazy"} == {"task-7", "task-4321"}

    save_tasks(server, ["0"])
    assert "4999 no longer declared" in server.apply(TASKS).stderr
    assert len(statuses(server)) == 5000


@pytest.mark.quick
def test_a_field_stays_text(team):
    texts = ["\"; touch /ran; '", "$(touch /ran) `touch /ran` $HOME", "two\nlines\n", "../../etc {{task.id}}"]
    save_tasks(team, texts)
    team.apply(TASKS)
    for number, text in enumerate(texts):
        script = 'test ! -e /ran; cat /written /printed; printf %s "$TEXT"'
        (child,) = team.json("fork", f"task-{number}", "--rm", "--", "sh", "-ec", script)
        assert child["stdout"] == text * 3

    escaping = TASKS.replace('write "/written" "{{task.text}}"', 'copy "{{task.text}}" "/in"')
    save_tasks(team, ["../secrets"])
    refusal = team.apply(escaping, check=False)
    assert refusal.returncode == 1 and "tasks.jsonl" in refusal.stderr and ".." in refusal.stderr


@pytest.mark.quick
def test_warm_builds_a_batch_keeps_spares_for_a_while_and_one_failure_stops_no_other(team):
    save_tasks(team, ["fine", "broken", "also fine"])
    team.apply(TASKS)
    warmed = team.cli("warm", "-", "--count", 2, "--json", input="task-0\ntask-1\nnowhere\n", check=False)
    rows = {row["name"]: row for row in json.loads(warmed.stdout)}
    assert warmed.returncode == 1 and (rows["task-0"]["ready"], rows["task-0"]["error"]) == (2, None)
    assert rows["task-1"]["error"] and "does not exist" in rows["nowhere"]["error"]

    def spares():
        return {row["name"]: row["ready"] for row in team.json("status")["spares"]}

    assert team.json("ls") == []
    team.fork("task-0")
    assert spares() == {"task-0": 1}
    answer = team.api("POST", "/aenv/v1/warm", json={"names": ["task-2"], "count": 1, "ttl": 3, "detach": True})
    assert answer.status_code == 202
    eventually(lambda: spares().get("task-2"))
    eventually(lambda: not spares().get("task-2"))


def test_the_dataset_example_fails_each_task_until_it_is_fixed(team):
    example = ROOT / "examples/dataset/tasks.aenv.kdl"
    team.cli("apply", example)
    assert set(statuses(team).values()) == {"ready", "lazy"}
    (sandbox,) = team.fork("fix-median")
    assert team.cli("exec", sandbox, "python3", "check.py", check=False).returncode == 1
    team.sh(sandbox, "echo 'from statistics import median' > solution.py")
    team.cli("exec", sandbox, "python3", "check.py")
    team.cli("destroy", example)


@pytest.mark.quick
def test_graph_draws_every_edge_in_each_format(team):
    example = ROOT / "examples/envs.aenv.kdl"
    assert re.search(r"py.*snap.*rollouts", team.cli("graph", example).stdout, re.DOTALL)
    assert team.cli("graph", example, "--format", "dot").stdout.count("->") == 2
    assert team.cli("graph", example, "--format", "mermaid").stdout.count("-->") == 2
