"""The Python package in deploy/python. Each test runs with both of its clients."""

import asyncio
import inspect

import aenv
import pytest
from authoring import SMALL
from harness import BINARY

FILE = f"""
    var "word"
    template "py" {{ {SMALL}; env WORD="{{{{word}}}}"; }}
    group "pair" {{
        service "main" from="py"
        service "side" from="py" {{ write "/who" "the side"; }}
    }}
    fork "job" from="py" count=2 {{ score "echo $AENV_FORK_INDEX"; }}
"""


@pytest.fixture(params=[aenv.Client, aenv.AsyncClient])
def client(request, team, monkeypatch, done):
    monkeypatch.setenv("AENV_BIN", str(BINARY))
    for name in ("E2B_API_URL", "E2B_API_KEY"):
        monkeypatch.setenv(name, team.env()[name])
    client = request.param()
    yield client
    done(client.close())
    team.file.write_text("")


@pytest.fixture
def done():
    """Gives the outcome of a call of either client."""
    with asyncio.Runner() as runner:
        yield lambda outcome: runner.run(outcome) if inspect.iscoroutine(outcome) else outcome


@pytest.mark.quick
def test_apply_fork_roll_back_and_read_results(client, team, done):
    team.file.write_text(FILE)
    word = "it's {{a}} $b"
    applied = done(client.apply(team.file, vars={"word": word}))
    assert {it.name: it.action for it in applied} == dict.fromkeys(["py", "pair", "job"], "create")
    assert [(it.index, it.status, it.score) for it in done(client.results("job"))] == [(0, "ok", 0), (1, "ok", 1)]
    assert done(client.jobs("j*")) == [aenv.Job("job", {}, done(client.results("job")), unfinished=0)]
    warmed = done(client.warm(["py", "absent"], 1))
    assert [(it.ready, bool(it.error)) for it in warmed] == [(1, False), (0, True)]

    children = done(client.fork("py", 2, labels={"run": "1"}))
    outputs = [done(it.commands.run('echo "$AENV_FORK_INDEX $WORD"')).stdout for it in children]
    assert outputs == [f"0 {word}\n", f"1 {word}\n"]
    done(children[0].files.write("/note", "kept"))
    (grandchild,) = done(client.fork(children[0]))
    assert done(grandchild.files.read("/note")) == "kept"
    done(client.rollback(grandchild, "py"))
    assert not done(grandchild.files.exists("/note"))
    assert len(done(client.delete({"run": "1"}))) == 3

    (pair,) = done(client.fork("pair"))
    assert done(client.services(pair)) == ["main", "side"]
    side = done(client.service(pair, "side"))
    assert (done(side.commands.run("cat /who")).stdout, done(side.files.read("/who"))) == ("the side", "the side")
    assert not done(pair.files.exists("/who"))
    with pytest.raises(aenv.AenvError, match="it has main, side"):
        done(client.service(pair, "absent"))


def test_failures_say_why(client, team, done, monkeypatch):
    team.file.write_text(f'template "broken" {{ {SMALL}; run "echo the reason; exit 3"; }}')
    with pytest.raises(aenv.AenvError, match="the reason"):
        done(client.apply(team.file))
    for name in ("absent", "../status", ".."):
        with pytest.raises(aenv.AenvError) as failure:
            done(client.results(name))
        assert failure.value.status == 404 and name in str(failure.value)

    team.apply(f'template "picky" {{ {SMALL}; on-fork "test $AENV_FORK_INDEX = 0"; }}')
    with pytest.raises(aenv.AenvError, match="1 of 2 children did not start"):
        done(client.fork("picky", 2))
    assert team.json("ls") == []
    monkeypatch.delenv("E2B_API_URL")
    with pytest.raises(aenv.AenvError, match="aenv env"):
        type(client)()
