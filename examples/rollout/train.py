"""A reinforcement learning loop: sample patches, try each in a sandbox of its own, and move towards the better ones.

aenv apply examples/rollout/envs.aenv.kdl
eval "$(aenv env)"
pip install e2b
python examples/rollout/train.py

The policy is a table of weights, so that this runs in seconds. A language model would take its place.
"""

import asyncio
import math
import random
import statistics

from e2b import AsyncSandbox, CommandExitException, TimeoutException

STEPS, GROUP, LEARNING_RATE = 5, 8, 4.0

# For each wrong expression, what the policy may put in its place.
EDITS = {
    "sum(values)": ["sum(values) / 2", "sum(values) / len(values)", "values[-1]"],
    "values[0]": ["values[len(values) // 2]", "min(values)", "sorted(values)[len(values) // 2]"],
    "max(values)": ["len(values)", "max(values) - min(values)", "max(values) - values[0]"],
}

Patch = dict[str, str]


class Policy:
    def __init__(self) -> None:
        self.logits = {wrong: dict.fromkeys(edits, 0.0) for wrong, edits in EDITS.items()}
        self.random = random.Random(0)

    def sample(self) -> Patch:
        return {
            wrong: self.random.choices(list(logits), [math.exp(logit) for logit in logits.values()])[0]
            for wrong, logits in self.logits.items()
        }

    def best(self) -> Patch:
        return {wrong: max(logits, key=logits.__getitem__) for wrong, logits in self.logits.items()}

    def learn(self, patches: list[Patch], rewards: list[float]) -> None:
        """The policy gradient, with each reward taken relative to its group."""
        mean, deviation = statistics.mean(rewards), statistics.pstdev(rewards) or 1.0
        for patch, reward in zip(patches, rewards, strict=True):
            for wrong, edit in patch.items():
                self.logits[wrong][edit] += LEARNING_RATE * (reward - mean) / deviation / len(patches)


async def rollout(patch: Patch) -> float:
    async with await AsyncSandbox.create("episodes", metadata={"run": "rollout-example"}) as sandbox:
        source = await sandbox.files.read("/task/stats.py")
        for wrong, edit in patch.items():
            source = source.replace(f"return {wrong}\n", f"return {edit}\n")
        await sandbox.files.write("/task/stats.py", source)
        try:
            return float((await sandbox.commands.run("python3 grade.py", timeout=30)).stdout)
        except (CommandExitException, TimeoutException):
            return 0.0


async def train() -> None:
    policy = Policy()
    for step in range(1, STEPS + 1):
        patches = [policy.sample() for _ in range(GROUP)]
        rewards = await asyncio.gather(*map(rollout, patches))
        policy.learn(patches, rewards)
        print(f"step {step}: mean reward {statistics.mean(rewards):.2f}")
    print(f"the best patch scores {await rollout(policy.best()):.2f}")


asyncio.run(train())
