"""No program may notice a capture."""

import os

import pytest
from guests import PROGRAMS
from harness import PYTHON

BEGIN = 'setsid python3 -ISc "$0" </dev/null >/dev/null 2>&1 & until [ -e /tmp/halfway ]; do sleep 0.1; done'
FINISH = "touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.1; done; cd /tmp/results; grep -r '' ."


def noticed(server, sandbox):
    lines = server.cli("exec", "--timeout", 600, sandbox, "sh", "-ec", FINISH).stdout.splitlines()
    assert len(lines) >= 16
    return [line for line in lines if not line.endswith(":unnoticed")]


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
@pytest.mark.timeout(3600)  # Nested emulation.
def test_no_program_notices_a_fork_a_fork_of_a_fork_or_a_pause(server):
    server.apply(f'template "halves" {{ {PYTHON}; cpus 1; memory "384MiB"; }}')
    untouched, parent = server.fork("halves", 2)
    for sandbox in (untouched, parent):
        server.cli("exec", "--timeout", 600, sandbox, "sh", "-c", BEGIN, (PROGRAMS / "two_halves.py").read_text())
    child, resumed = server.fork(parent, 2)
    (grandchild,) = server.fork(child)
    server.cli("pause", resumed)
    server.cli("resume", resumed)

    assert noticed(server, untouched) == noticed(server, parent) == []
    # Linux stamps a process as it makes it, and has no call that sets the stamp.
    impossible = ["./time_of_its_start"] if server.backend == "container" else []
    for sandbox in (child, grandchild, resumed):
        lines = noticed(server, sandbox)
        assert sorted({line.split(":")[0] for line in lines}) == impossible, "\n".join(lines)
    server.cli("destroy", server.file)


@pytest.mark.quick
def test_programs_keep_their_terminals(server):
    server.apply(f'template "terminals" {{ {PYTHON}; cpus 1; memory "256MiB"; }}')
    (parent,) = server.fork("terminals")
    begin = 'setsid python3 -c "$0" </dev/null >/tmp/log 2>&1 & until [ -e /tmp/answer ]; do sleep 0.1; done'
    server.cli("exec", "--timeout", 60, parent, "sh", "-c", begin, (PROGRAMS / "terminals.py").read_text())
    (child,) = server.fork(parent)
    server.cli("pause", child)
    server.cli("resume", child)
    for sandbox in (parent, child, *server.fork(child)):
        tried = server.sh(sandbox, "cat /tmp/answer /tmp/log").split()
        assert tried == [f"{name}=True" for name in ["plain", "nested", "descriptor", "interrupt", "password"]]
    server.cli("destroy", server.file)


def test_the_servers_umask_changes_nothing(new_server):
    usual = os.umask(0o077)
    try:
        server = new_server()
    finally:
        os.umask(usual)
    server.apply(f'template "plain" {{ {PYTHON}; cpus 1; memory "128MiB"; start "exec sleep 999"; }}')
    (sandbox,) = server.fork("plain")
    server.cli("pause", sandbox)
    server.cli("resume", sandbox)
    assert server.sh(sandbox, "umask") == "0022"
