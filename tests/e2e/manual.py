"""Follows a page of the manual as a reader would. CONTRIBUTING.md says what each kind of block means."""

import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harness import BINARY, ROOT

PATH = os.pathsep.join([str(BINARY.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
"""It has `aenv`, and a Python with the SDKs."""
FENCE = re.compile(r"^```(\w*) ?([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
END = "-- the end of a block --"


class Block(NamedTuple):
    language: str
    name: str
    text: str


def blocks(page: str) -> list[Block]:
    return [Block(*found) for found in FENCE.findall((ROOT / page).read_text())]


def matches(shown: str, printed: str) -> bool:
    """`…` stands for any part of a line, and alone on a line for any lines. Columns may have any width."""

    def lines(text: str) -> list[str]:
        return [" ".join(line.split()) + "\n" for line in text.strip().splitlines()]

    patterns = ["(.*\n)*" if line == "…\n" else re.escape(line).replace("…", ".*") for line in lines(shown)]
    return re.fullmatch("".join(patterns), "".join(lines(printed))) is not None


def save(block: Block, folder: Path) -> None:
    """A file that is already there is one that the block quotes from."""
    file = folder / block.name
    if file.exists():
        quoted = "".join(rf" *{re.escape(line)}\n" for line in textwrap.dedent(block.text).splitlines())
        assert re.search(quoted, file.read_text()), f"{block.name} does not have:\n{block.text}"
    else:
        file.write_text(block.text)


def follow(page: str, folder: Path, variables: Mapping[str, str]) -> None:
    """Saves the page's files, runs its commands in one shell, and checks the output that it shows."""
    commands: list[str] = []
    shown: dict[int, str] = {}
    for block in blocks(page):
        if block.language == "text":
            shown[len(commands) - 1] = block.text
        elif block.language == "sh" and not block.name:
            commands.append(block.text)
        elif block.language != "sh" and block.name:
            save(block, folder)
    assert shown, f"{page} shows no output"

    script = "".join(f"{command}echo '{END}'\n" for command in commands)
    environment = {"PATH": PATH, "HOME": str(folder), "PIP_NO_INDEX": "1", **variables}
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=550,
        check=False,
    )
    printed = done.stdout.split(f"{END}\n")
    print(*(f"{command}{output}" for command, output in zip(commands, printed, strict=False)), sep="\n")
    assert done.returncode == 0, f"this failed:\n{commands[len(printed) - 1]}{done.stderr[-3000:]}"
    for index, text in shown.items():
        assert matches(text, printed[index]), f"{commands[index]}printed:\n{printed[index]}and not:\n{text}"
