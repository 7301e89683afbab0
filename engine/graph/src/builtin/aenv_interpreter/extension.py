"""What runs inside each Python kernel: more kinds of result, and the calls that the server queues between cells."""

import json
import os
import random
import sys
from typing import Any

TABLE_TYPE = "application/vnd.aenv.table+json"
MOST_TABLE_CELLS = 1_000_000

_hidden_by_cell: dict[str, str | None] = {}


def load_ipython_extension(shell: Any) -> None:
    formatter = shell.display_formatter
    formatter.mimebundle_formatter.for_type_by_name("pandas.core.frame", "DataFrame", table)
    for kind in (dict, list):
        formatter.formatters["application/json"].for_type(kind, plain_json)


def table(frame: Any) -> dict[str, Any] | None:
    if frame.size > MOST_TABLE_CELLS:
        return None
    options = {"orient": "values", "date_format": "iso", "double_precision": 15, "default_handler": str}
    return {TABLE_TYPE: {str(name): json.loads(column.to_json(**options)) for name, column in frame.items()}}


def plain_json(value: object) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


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
