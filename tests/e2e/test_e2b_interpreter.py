"""The built-in `code-interpreter-v1`, through `e2b-code-interpreter`."""

import asyncio
import base64

import httpx
import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox


@pytest.fixture
def sandbox(server, sdk):
    server.cli("warm", "code-interpreter-v1", "--count", "0")
    with Sandbox.create(envs={"GIVEN": "at create"}) as sandbox:
        yield sandbox


def value(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error.traceback
    return execution.text


@pytest.mark.quick
def test_cells_share_state_and_report_output_and_errors(sandbox):
    first = sandbox.run_code("import sys; x = 41; print('out\\n'); print('err', file=sys.stderr)")
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr), first.results) == ("out\n\n", "err\n", [])
    failed = sandbox.run_code("x += 1; 1 / 0")
    assert (failed.error.name, failed.error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in failed.error.traceback
    assert (first.execution_count, failed.execution_count, value(sandbox, "x")) == (1, 2, "42")
    assert value(sandbox, "type(get_ipython().kernel).__module__") == "ipykernel.ipkernel"


@pytest.mark.quick
def test_plots_tables_and_json_are_rich_results(sandbox):
    [plot] = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()").results
    assert base64.b64decode(plot.png, validate=True).startswith(b"\x89PNG\r\n\x1a\n")
    [table] = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1.5, None], 'b': ['x', 'y']})").results
    assert (table.data, "<table" in table.html) == ({"a": [1.5, None], "b": ["x", "y"]}, True)
    assert [sandbox.run_code(code).results[0].json for code in ["{'a': [1]}", "[object]"]] == [{"a": [1]}, None]


def test_variables_come_from_the_sandbox_and_from_one_cell(sandbox):
    code = "import os; os.environ['GIVEN']"
    assert [value(sandbox, code, envs=envs) for envs in [{"GIVEN": "for a cell"}, None]] == ["for a cell", "at create"]
    assert value(sandbox, "os.environ['E2B_SANDBOX_ID']") == sandbox.sandbox_id


@pytest.mark.quick
def test_contexts_are_separate_and_restart(sandbox):
    context = sandbox.create_code_context(cwd="/tmp/work")
    sandbox.run_code("x = 'default'")
    assert value(sandbox, "import os; y = 1; 'x' in dir(), os.getcwd()", context=context) == "(False, '/tmp/work')"
    assert [found.cwd for found in sandbox.list_code_contexts()] == ["/home/user", "/tmp/work"]
    sandbox.restart_code_context(context)
    assert sandbox.run_code("y", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(SandboxException, match="no Jupyter kernel runs 'cobol'"):
        sandbox.run_code("1", language="cobol")
    assert value(sandbox, "x") == "default"


def test_a_timeout_interrupts_a_cell_and_a_dead_kernel_is_replaced(sandbox):
    with pytest.raises(TimeoutException):
        sandbox.run_code("x = 1\nwhile True: pass", timeout=1)
    assert value(sandbox, "x") == "1"
    assert sandbox.run_code("import os; os._exit(1)").error.name == "KernelStopped"
    assert value(sandbox, "'x' in dir()") == "False"


def test_eight_forks_keep_the_variables_and_draw_different_numbers(sandbox):
    value(sandbox, "import random, numpy; secret = random.random(); numpy.random.rand()")
    secret = value(sandbox, "secret")
    forks = sandbox.fork(count=8, timeout=120)
    assert [value(fork, "secret") for fork in forks] == [secret] * 8
    for draw in ["random.random()", "numpy.random.rand()"]:
        assert len({value(one, draw) for one in [sandbox, *forks]}) == 9
    assert all(fork.kill() for fork in forks)


def test_variables_survive_a_pause_and_a_snapshot_of_files_starts_afresh(sandbox):
    sandbox.run_code("x = 7; open('kept', 'w').write('file')")
    sandbox.pause()

    async def resume_and_run():
        return await (await AsyncSandbox.connect(sandbox.sandbox_id)).run_code("x * 6")

    assert asyncio.run(resume_and_run()).text == "42"
    snapshot = sandbox.create_snapshot(mode="filesystem").snapshot_id
    with Sandbox.create(snapshot) as booted:
        assert value(booted, "'x' in dir(), open('kept').read()") == "(False, 'file')"
    assert Sandbox.delete_snapshot(snapshot)


def test_the_port_is_never_public(server, sandbox):
    assert httpx.post(f"{server.url}/proxy/{sandbox.sandbox_id}/49999/execute", json={"code": "1"}).status_code == 403
