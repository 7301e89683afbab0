"""Tasks in Harbor's layout that differ, declared by one `each`."""

import shutil

from harness import ROOT

TASKS = ["add-prices", "count-words", "fetch-motto", "sort-names"]
REWARDS = {"oracle": [1], "nop": [0]}


def test_each_kind_of_task_rewards_its_solution_and_not_an_idle_agent(server, busybox, tmp_path):
    example = shutil.copytree(ROOT / "examples/harbor-tasks", tmp_path / "example")
    for path in example.glob("tasks/**/*"):
        if path.is_file():
            path.write_text(path.read_text().replace("busybox:1.37", busybox))
    assert sorted(task.name for task in (example / "tasks").iterdir()) == TASKS
    file = example / "tasks.aenv.kdl"

    def rewards(agent):
        server.cli("apply", file, "--var", f"agent={agent}")
        return {task: [child["score"] for child in server.json("results", f"try-{task}")] for task in TASKS}

    for agent, expected in REWARDS.items():
        assert rewards(agent) == dict.fromkeys(TASKS, expected)
    server.cli("destroy", file)
