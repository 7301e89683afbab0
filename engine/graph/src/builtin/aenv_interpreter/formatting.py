"""How a Python kernel shows values. Showing one never fails its cell, and no format holds only a part of it."""

import base64
import datetime
import json
import math
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

TABLE_TYPE = "application/vnd.aenv.table+json"
INDEX_TYPE = "application/vnd.aenv.index+json"
MOST_TABLE_CELLS = 1_000_000
# Parsers of JSON give up on deeper values, and on longer numbers.
MOST_DEPTH = 100
MOST_INTEGER_BITS = 14_000


def install(shell: Any) -> None:
    formatter = shell.display_formatter
    # pandas 3 gives its classes the package as their module.
    for module in ("pandas.core.frame", "pandas"):
        formatter.mimebundle_formatter.for_type_by_name(module, "DataFrame", table)
    for kind in (dict, list):
        formatter.formatters["application/json"].for_type(kind, plain_json)
    formatter.formatters["text/plain"].max_seq_length = 0
    formatter.format = forgiving(shell, formatter.format)
    session = shell.kernel.session
    session.pack = pack_any(session.pack)


def forgiving(shell: Any, format_value: Callable[..., Any]) -> Callable[..., Any]:
    """A format that fails is left out, and its traceback goes to standard error and not to the cell's error."""

    def format_or_report(value: object, *args: Any, **options: Any) -> Any:
        failures = []

        def report(exception: Any = None, *_args: Any, **_options: Any) -> None:
            failures.append(error := (exception or sys.exc_info())[1])
            traceback.print_exception(error)

        show_traceback, shell.showtraceback = shell.showtraceback, report
        try:
            formats, metadata = format_value(value, *args, **options)
        except Exception:
            report()
            formats, metadata = {}, {}
        finally:
            shell.showtraceback = show_traceback
        if any(isinstance(error, KeyboardInterrupt) for error in failures):
            raise KeyboardInterrupt
        if failures:
            formats.setdefault("text/plain", text_of(value, repr))
        return formats, metadata

    return format_or_report


def pack_any(pack: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """Jupyter's own packing fails on half a surrogate pair, and on values that JSON has no form for."""

    def last_resort(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else text_of(value)

    def pack_message(message: Any) -> bytes:
        try:
            return json.dumps(message, allow_nan=False).encode()
        except (TypeError, ValueError):
            pass
        try:
            return pack(message)
        except (TypeError, ValueError):
            return json.dumps(message, default=last_resort).encode()

    return pack_message


def table(frame: Any) -> dict[str, Any] | None:
    if frame.size > MOST_TABLE_CELLS:
        return None
    formats = {TABLE_TYPE: columns(frame.columns, (column for _, column in frame.items()))}
    index = frame.index
    if index.names != [None] or not index.equals(sys.modules["pandas"].RangeIndex(len(index))):
        names = ["index" if name is None else name for name in index.names]
        formats[INDEX_TYPE] = columns(names, map(index.get_level_values, range(index.nlevels)))
    return formats


def columns(names: Iterable[object], contents: Iterable[Any]) -> dict[str, list[Any]]:
    cells = ([cell(value) for value in column.tolist()] for column in contents)
    return dict(zip(distinct(names), cells, strict=True))


def distinct(names: Iterable[object]) -> list[str]:
    """The names as text. A repeated `a` becomes `a.1`, as in `pandas.read_csv`."""
    texts = [text_of(name) for name in names]
    taken = set(texts)
    repeats: dict[str, int] = {}
    chosen = []
    for text in texts:
        name = text
        while text in repeats and name in taken:
            repeats[text] += 1
            name = f"{text}.{repeats[text]}"
        repeats.setdefault(text, 0)
        taken.add(name)
        chosen.append(name)
    return chosen


def cell(value: Any, within: tuple[int, ...] = ()) -> Any:
    """A table's value in JSON, as text where JSON has no exact form for it. `within` has the ids of what holds it."""
    numpy, pandas = sys.modules["numpy"], sys.modules["pandas"]
    if isinstance(value, numpy.datetime64 | numpy.timedelta64):
        return None if numpy.isnat(value) else str(value)
    if isinstance(value, numpy.generic):
        value = value.item()
    if value is None or value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return value if value.bit_length() <= MOST_INTEGER_BITS else hex(value)
    if isinstance(value, float):
        return None if math.isnan(value) else str(value) if math.isinf(value) else value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return repr(value)
    if isinstance(value, datetime.datetime):
        is_finer = value.microsecond % 1000 or getattr(value, "nanosecond", 0)
        return value.isoformat(timespec="auto" if is_finer else "milliseconds")
    if isinstance(value, datetime.date | datetime.time | pandas.Timedelta):
        return value.isoformat()
    if len(within) < MOST_DEPTH and id(value) not in within:
        within = (*within, id(value))
        if isinstance(value, dict):
            return dict(zip(distinct(value), (cell(item, within) for item in value.values()), strict=True))
        if isinstance(value, numpy.ndarray):
            return cell(value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist(), within)
        if isinstance(value, list | tuple | set | frozenset | pandas.Series):
            return [cell(item, within) for item in value]
    return text_of(value)


def text_of(value: object, show: Callable[[object], str] = str) -> str:
    try:
        return show(value)
    except Exception:
        return object.__repr__(value)


def plain_json(value: object) -> Any:
    """None unless JSON holds all of the value."""
    try:
        parsed = json.loads(json.dumps(value, allow_nan=False), object_pairs_hook=without_repeats)
    except (TypeError, ValueError, RecursionError):
        return None
    return parsed if depth(parsed) <= MOST_DEPTH else None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("two keys, such as 1 and '1', are the same in JSON")
    return members


def depth(parsed: Any) -> int:
    level, count = [parsed], 0
    while level := [value for value in level if isinstance(value, dict | list)]:
        level = [item for value in level for item in (value.values() if isinstance(value, dict) else value)]
        count += 1
    return count
