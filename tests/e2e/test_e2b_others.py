"""E2B's own command line and verifiers, unmodified."""

import json
import os
from pathlib import Path

import pytest
from authoring import SMALL
from harness import CACHE
from image_services import run
from sdk_support import installed, run_against
from stand_ins import stand_in

FETCH = "tests/setup.d/frameworks.sh --fetch"


@pytest.mark.quick
def test_the_routes_of_the_command_line(team):
    team.apply(f'template "listed" {{ {SMALL}; }}')
    (listed,) = team.api("GET", "/templates").json()
    assert (listed["aliases"], listed["memoryMB"], listed["buildStatus"]) == (["listed"], 128, "ready")
    assert team.api("GET", "/templates", params={"teamID": "another"}).status_code == 403
    assert [(it["teamID"], it["apiKey"]) for it in team.api("GET", "/teams").json()] == [(team.project_name, team.key)]
    route = f"/v2/templates/{listed['templateID']}"
    assert team.api("PATCH", route, json={"public": False}).json() == {"names": ["listed"]}
    assert "public templates" in team.api("PATCH", route, json={"public": True}).json()["message"]


@pytest.mark.slow
def test_the_command_line(team, tmp_path):
    program = [CACHE / "sdk-js/node", installed(CACHE / "frameworks/e2b-cli/node_modules/.bin/e2b", by=FETCH)]
    variables = {"HOME": str(tmp_path), "NO_UPDATE_NOTIFIER": "1"}

    def e2b(*arguments):
        return run_against(team, *program, *arguments, **variables)

    team.apply(f'template "listed" {{ {SMALL}; }}')
    assert "listed" in e2b("template", "list")
    e2b("template", "unpublish", "listed", "--yes")
    with pytest.raises(AssertionError, match="public templates"):
        e2b("template", "publish", "listed", "--yes")
    e2b("sandbox", "create", "listed", "--detach")
    (sandbox,) = json.loads(e2b("sandbox", "list", "--format=json"))
    assert e2b("sandbox", "exec", sandbox["sandboxId"], "echo", "hello") == "hello\n"
    e2b("sandbox", "kill", sandbox["sandboxId"])
    assert team.json("ls") == []


@pytest.mark.slow
def test_verifiers_runs_a_rollout_that_uses_an_exposed_port(server, layout, registry, tmp_path):
    python = installed(CACHE / "frameworks/verifiers/bin/python", by=FETCH)
    with layout.edit("busybox", "with-nohup") as root:
        (root / "bin/nohup").write_text('#!/bin/sh\ntrap "" HUP\nexec "$@"\n')
        (root / "bin/nohup").chmod(0o755)
    image = layout.push("with-nohup", registry)

    def model(request):
        message = {"role": "assistant", "content": f"I read: {json.loads(request.body)['messages'][-1]['content']}"}
        answer = {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted"}
        answer["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
        return 200, {"Content-Type": "application/json"}, json.dumps(answer).encode()

    env = server.json("env", "--https") | {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "MODEL_KEY": "none"}
    with stand_in(model) as scripted:
        program = Path(__file__).parent / "programs/verifiers_rollout.py"
        output = run(python, program, image, f"http://{scripted.address}/v1", env=env, cwd=tmp_path)
    result = json.loads(output.splitlines()[-1])
    assert (result["errors"], result["reward"]) == ([], 1) and result["url"].startswith("https://8000-")
    assert server.json("ls") == []
