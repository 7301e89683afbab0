"""Showing a value in `code-interpreter-v1` never fails a cell, and never drops a part of the value."""

import pytest
from e2b_code_interpreter import Sandbox

INDEX = "application/vnd.aenv.index+json"


@pytest.fixture
def show(server, sdk):
    server.cli("warm", "code-interpreter-v1", "--count", "0")
    with Sandbox.create() as sandbox:

        def show(code):
            execution = sandbox.run_code(code, timeout=120)
            assert execution.error is None, f"{code}\n{execution.error.traceback}"
            return execution

        show("import decimal, numpy; from pandas import *")
        yield show


def test_a_table_keeps_every_column_and_value(show):
    tables = {
        "DataFrame({'b': [bytes([255]), b'text']})": {"b": ["b'\\xff'", "text"]},
        "DataFrame([[1, 2, 3, 4, 5]], columns=['a', 'a', 'a.1', 1, '1'])": {
            "a": [1],
            "a.2": [2],
            "a.1": [3],
            "1": [4],
            "1.1": [5],
        },
        "DataFrame({'f': [0.1 + 0.2, 1e-300, float('inf'), None]})": {"f": [0.1 + 0.2, 1e-300, "inf", None]},
        "DataFrame({'n': [2**70, decimal.Decimal('1.000000000000000000001'), 1j, NA]})": {
            "n": [2**70, "1.000000000000000000001", "1j", None]
        },
        "DataFrame({'t': to_datetime(['2020-01-02', '2020-01-02 00:00:00.000000001', None])})": {
            "t": ["2020-01-02T00:00:00.000", "2020-01-02T00:00:00.000000001", None]
        },
        "DataFrame({'o': [{1: 'a', '1': 'b'}, numpy.arange(2), '\\ud800']})": {
            "o": [{"1": "a", "1.1": "b"}, [0, 1], "\ud800"]
        },
    }
    assert {code: show(code).results[0].data for code in tables} == tables
    [grouped] = show("DataFrame({'k': ['x', 'y', 'x'], 'v': [1, 2, 3]}).groupby('k').sum()").results
    assert (grouped.data, grouped.extra) == ({"v": [4, 2]}, {INDEX: {"k": ["x", "y"]}})


def test_other_values_are_shown_whole_and_a_broken_format_fails_no_cell(show):
    assert show("list(range(2000))").text.count(",") == 1999
    assert show("list(range(2000))").text.endswith("1999]")
    [clashing] = show("{1: 'a', '1': 'b'}").results
    assert (clashing.json, clashing.text) == (None, "{1: 'a', '1': 'b'}")
    assert "".join(show("print('a\\ud800b')").logs.stdout) == "a\ud800b\n"
    assert show("class Sum:\n def __repr__(self): return \"'a' + 'b'\"\nSum()").text == "'a' + 'b'"

    half = show("class Half:\n def __repr__(self): return 'half'\n def _repr_html_(self): 1 / 0\nHalf()")
    assert (half.text, "ZeroDivisionError" in "".join(half.logs.stderr)) == ("half", True)
    assert show("class Broken:\n def __repr__(self): 1 / 0\nBroken()").text.startswith("<__main__.Broken object")
    assert show("display({'image/png': 7, 'text/x-odd': object()}, raw=True); 'went on'").text == "went on"
