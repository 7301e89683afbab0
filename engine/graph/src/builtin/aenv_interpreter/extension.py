"""What runs inside each Python kernel: its formatting, and the calls that the server queues between cells."""

import os
import random
import sys
from typing import Any

from . import formatting

_hidden_by_cell: dict[str, str | None] = {}


def load_ipython_extension(shell: Any) -> None:
    formatting.install(shell)


def set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def set_for_cell(variables: dict[str, str]) -> None:
    _hidden_by_cell.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


def unset_for_cell(names: list[str]) -> None:
    for name in names:
        before = _hidden_by_cell.pop(name, None)
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def reseed(seed: str) -> None:
    """Libraries seed themselves at import, so only those that a parent had imported need it."""
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(random.getrandbits(32))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(random.getrandbits(63))
