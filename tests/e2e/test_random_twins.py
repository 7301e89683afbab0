"""Random work on files, locks and memory, with captures between, must go as it does in a twin that has none."""

import dataclasses
import difflib
import random
from collections.abc import Iterator

import pytest
from guests import PROGRAMS
from harness import PYTHON, Server

TEMPLATE = f"""
template "roomy" {{
    {PYTHON}
    cpus 1
    memory "768MiB"
    disk "64MiB"
}}
"""
STEPS = 50
CAPTURES = ["fork", "fork", "fork", "snapshot", "snapshot", "pause"]


@dataclasses.dataclass
class Worker:
    """A sandbox that runs programs/random_work.py."""

    server: Server
    id: str
    history: list[tuple[str, list[str]]]
    """Each request since the program began, in this sandbox and its ancestors, with the answer."""
    captures: list[str]

    @classmethod
    def start(cls, server: Server) -> "Worker":
        sandbox = server.cli("start", "roomy", "--detach").stdout.strip()
        begin = """python3 -ISc "$0" </dev/null >/tmp/log 2>&1 & until [ -p /tmp/ask ]; do sleep 0.02; done"""
        program = (PROGRAMS / "random_work.py").read_text()
        server.cli("exec", "--timeout", 120, sandbox, "sh", "-c", begin, program)
        return cls(server, sandbox, [], [])

    def ask(self, *requests: str) -> list[list[str]]:
        script = 'for request; do echo "$request" >/tmp/ask; cat /tmp/answer /tmp/log; echo END; done'
        output = self.server.cli("exec", "--timeout", 300, self.id, "sh", "-ec", script, "sh", *requests).stdout
        assert "Traceback" not in output and "has ended" not in output, f"after {self.captures}:\n{output[-3000:]}"
        return [answer.splitlines() for answer in output.split("END\n")[:-1]]

    def record(self, *requests: str) -> None:
        self.history += zip(requests, self.ask(*requests), strict=True)

    def capture(self, how: str) -> "Worker":
        """Gives the sandbox that was restored."""
        (stamps,), sandbox = self.ask("stamps"), self.id
        if how == "fork":
            (sandbox,) = self.server.fork(self.id)
        elif how == "snapshot":
            self.server.cli("snapshot", self.id, "--name", "twin")
            (sandbox,) = self.server.fork("twin")
        else:
            self.server.cli("pause", self.id)
            self.server.cli("resume", self.id)
        self.captures.append(f"{how} before request {len(self.history)}")
        restored = self if how == "pause" else Worker(self.server, sandbox, self.history[:], self.captures[:])
        assert restored.ask("stamps") == [stamps], restored.captures
        return restored

    def end(self) -> None:
        """Compares its whole life with that of an untouched twin."""
        self.record("look all")
        self.server.cli("delete", self.id)
        twin = Worker.start(self.server)
        twin.record(*(request for request, _ in self.history))
        self.server.cli("delete", twin.id)
        for number, ((request, seen), (_, right)) in enumerate(zip(self.history, twin.history, strict=True)):
            if seen != right:
                difference = "\n".join(list(difflib.unified_diff(right, seen, "untouched", "captured", n=1))[:60])
                pytest.fail(f"request {number}, `{request}`, with {self.captures}:\n{difference}")


@pytest.fixture
def project(server: Server) -> Iterator[Server]:
    project = server.project("twins")
    project.apply(TEMPLATE, "--adopt")
    yield project
    server.delete_sandboxes("twins")
    project.cli("template", "rm", "twin", check=False)


def compare_with_twins(server: Server, seed: int, rounds: int) -> None:
    chance = random.Random(seed)
    family = [Worker.start(server)]
    family[0].record(f"work {seed} {4 * STEPS}")
    for _ in range(rounds):
        # Mostly the youngest, for forks of forks. The others have been captured before, and have run on.
        parent = chance.choice([family[-1], *family])
        child = parent.capture(chance.choice(CAPTURES))
        if child is not parent:
            # The parent writes first, so that a page which it still shared would show in the child.
            parent.record(f"work {chance.getrandbits(32)} {STEPS}")
            family.append(child)
        # Reading maps pages, so some sandboxes go on unread.
        child.record(*["look"] * (chance.random() < 0.7), f"work {chance.getrandbits(32)} {chance.choice([3, STEPS])}")
        if len(family) > 3:
            family.pop(chance.randrange(3)).end()
    for worker in family:
        worker.end()


@pytest.mark.both
@pytest.mark.slow_in_lab
@pytest.mark.timeout(3600)  # Nested emulation.
def test_random_work_goes_the_same_with_captures_as_without(project: Server):
    compare_with_twins(project, seed=1, rounds=8)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 12))
def test_more_random_work_goes_the_same_with_captures_as_without(project: Server, seed: int):
    compare_with_twins(project, seed, rounds=16)
