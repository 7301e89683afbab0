"""mini-swe-agent mends a repository in the image that is given, as a scripted model tells it to."""

import json
import sys

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output

COMMANDS = [
    "python3 -m pytest -q",
    "sed -i 's/a - b/a + b/' calc.py && python3 -m pytest -q",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff",
]

model = DeterministicModel(outputs=[make_output("Next.", [{"command": it}], cost=0.1) for it in COMMANDS])
environment = DockerEnvironment(image=sys.argv[1], cwd="/testbed")
agent = DefaultAgent(model, environment, system_template="Mend it.", instance_template="{{task}}")
result = agent.run("add subtracts")
print(json.dumps({**result, "seen": [message["content"] for message in agent.messages if message["role"] == "user"]}))
