"""Harbor, unmodified, runs tasks through the provider in deploy/python."""

import json

import pytest
from harness import BINARY, CACHE, ROOT
from sdk_support import installed, run_against
from test_harbor_example import REWARDS, TASKS

pytestmark = pytest.mark.slow

TEST = "#!/bin/sh\n{} && reward=1 || reward=0\necho $reward >/logs/verifier/reward.txt\n"
STAGES = {
    "task.toml": 'schema_version = "1.4"\n[environment]\ncpus = 1\nmemory_mb = 200\nnetwork_mode = "no-network"\n',
    "environment/numbers.txt": "20\n22\n",
    "environment/Dockerfile": """FROM IMAGE AS maker
COPY numbers.txt /
RUN cat /proc/sys/kernel/random/uuid >/build-id
FROM IMAGE
WORKDIR /app
COPY --from=maker /numbers.txt /build-id ./
""",
    "solution/solve.sh": "#!/bin/sh\ncat build-id\nawk '{ sum += $1 } END { print sum }' numbers.txt >sum.txt\n",
    "tests/test.sh": TEST.format('[ "$(cat /app/sum.txt)" = 42 ]'),
}
COMPOSE = {
    "task.toml": """schema_version = "1.4"
artifacts = [{ source = "/www", service = "shop" }, { source = "/www/price", service = "shop", destination = "one" }]
[environment]
env = { PRICE = "4 {{coins}}" }
""",
    "environment/Dockerfile": "FROM IMAGE\nWORKDIR /app\n",
    "environment/shop/serve.sh": 'mkdir /www && echo "$PRICE" >/www/price && exec httpd -f -h /www\n',
    "environment/docker-compose.yaml": """x-once: &once
  restart: no
services:
  main:
    <<: *once
    depends_on:
      shop: {condition: service_healthy}
  shop:
    <<: *once
    image: IMAGE
    command: sh /shop/serve.sh
    environment: ["PRICE=${PRICE}"]
    volumes: ["./shop:/shop:ro"]
    healthcheck: {test: test -e /www/price, interval: 100ms, retries: 100}
""",
    "solution/solve.sh": "#!/bin/sh\nprintf 'GET /price HTTP/1.0\\r\\n\\r\\n' | nc shop 80 | tail -n 1 >answer\n",
    "tests/test.sh": TEST.format('[ "$(cat /app/answer)" = "4 {{coins}}" ]'),
}


@pytest.fixture
def harbor(own_server, busybox, tmp_path):
    """Runs a task, and gives its trials' folders and rewards."""
    program = installed(CACHE / "harbor/bin/harbor", by="tests/setup.d/sdks.sh --harbor")
    variables = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    variables |= {"PYTHONPATH": str(ROOT / "deploy/python"), "AENV_BIN": str(BINARY)}

    def run(task, agent, *flags):
        for name, text in {"instruction.md": "Do it.\n", **task}.items():
            (tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "task" / name).write_text(text.replace("IMAGE", busybox))
        flags = ("--env", "aenv.harbor:AenvEnvironment", "--agent", agent, "--jobs-dir", agent, *flags)
        run_against(own_server, program, "run", "--path", "task", *flags, cwd=tmp_path, **variables)
        trials = {file.parent: json.loads(file.read_text()) for file in tmp_path.glob(f"{agent}/*/*/result.json")}
        for trial in trials.values():
            assert trial["exception_info"] is None, trial["exception_info"]["exception_traceback"]
        return {folder: trial["verifier_result"]["rewards"]["reward"] for folder, trial in trials.items()}

    return run


def test_a_task_of_several_stages_is_built_once_for_all_its_trials(harbor, own_server):
    trials = harbor(STAGES, "oracle", "--n-attempts=3", "--force-build")
    assert list(trials.values()) == [1, 1, 1]
    (build_id,) = {(folder / "agent/oracle.txt").read_text().strip() for folder in trials}
    assert len(build_id) == 36 and own_server.json("ls") == []

    assert list(harbor(STAGES, "nop", "--no-delete").values()) == [0]
    (kept,) = own_server.json("ls")
    assert (kept["state"], kept["cpus"], kept["memory_mib"]) == ("paused", 1, 200)
    assert own_server.api("GET", f"/sandboxes/{kept['id']}").json()["network"]["denyOut"] == ["0.0.0.0/0"]
    own_server.cli("resume", kept["id"])
    assert own_server.sh(kept["id"], "cat /app/build-id") == build_id


def test_a_compose_task(harbor, own_server):
    ((folder, reward),) = harbor(COMPOSE, "oracle").items()
    assert reward == 1
    collected = [file.read_text() for name in ("price", "one") for file in (folder / "artifacts").rglob(name)]
    assert collected == ["4 {{coins}}\n"] * 2
    assert list(harbor(COMPOSE, "nop").values()) == [0]
    assert own_server.json("ls") == []


@pytest.mark.parametrize("name", TASKS)
def test_harbor_gives_the_rewards_of_the_example_that_declares_its_tasks_in_one_file(harbor, name):
    folder = ROOT / "examples/harbor-tasks/tasks" / name
    files = [path for path in folder.rglob("*") if path.is_file()]
    task = {str(path.relative_to(folder)): path.read_text().replace("busybox:1.37", "IMAGE") for path in files}
    assert {agent: list(harbor(task, agent).values()) for agent in REWARDS} == REWARDS
