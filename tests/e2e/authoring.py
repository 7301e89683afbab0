"""What the tests of files share: a project for each, and steps that show whether they ran again."""

import uuid
from collections.abc import Iterator

import pytest
from harness import PYTHON, Server

SMALL = f'{PYTHON}; cpus 1; memory "128MiB"'


def stamp(name: str) -> str:
    """A step that leaves another value in `/name` each time that it runs."""
    return f'run "cat /proc/sys/kernel/random/uuid > /{name}"'


def read(server: Server, source: str, *paths: str) -> list[str]:
    """The lines of files in a fresh sandbox."""
    (child,) = server.json("fork", source, "--rm", "--", "cat", *paths)
    return str(child["stdout"]).splitlines()


def plan(server: Server, text: str, *flags: str) -> dict[str, tuple[str, str]]:
    """Each name's action and reason."""
    server.file.write_text(text)
    return {row["name"]: (row["action"], row["reason"]) for row in server.json("plan", server.file, *flags)}


def statuses(server: Server) -> dict[str, str]:
    return {row["name"]: row["status"] for row in server.json("template", "ls")}


@pytest.fixture
def team(shared_server: Server) -> Iterator[Server]:
    """The shared server as an empty project sees it."""
    name = f"team-{uuid.uuid4().hex[:8]}"
    view = shared_server.project(name)
    view.file.touch()
    yield view
    view.delete_sandboxes(name)
    view.cli("destroy", view.file, "--delete-volumes")
