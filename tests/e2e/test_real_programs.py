"""Large programs, with their threads, locks and shared memory, through a fork of a fork and a pause."""

import pytest
from guests import PROGRAMS
from harness import CACHE

FILE = PROGRAMS / "real/real.aenv.kdl"
FETCHED = CACHE / "real-programs.fetched"
GET = "curl -sSf --max-time 45 http://127.0.0.1:8080/"
INSERT = """psql -qAt -c 'create table if not exists rows (n serial); insert into rows default values returning n'"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        not FETCHED.exists(), reason="its image is missing: run `tests/setup.d/real-programs.sh --fetch`"
    ),
]


@pytest.fixture(scope="module")
def programs(shared_server):
    project = shared_server.project("real")
    project.cli("apply", FILE)
    yield project
    shared_server.delete_sandboxes("real")
    project.cli("destroy", FILE)


@pytest.mark.parametrize(
    ("start", "port", "count", "rest"),
    [
        ("pg_ctlcluster --foreground 15 main start", 5432, f'su postgres -c "cd; pg_isready -qt 60; {INSERT}"', ""),
        # Left to itself, a JVM takes a quarter of the memory that it sees.
        ("java Counter", 8080, GET, " 1 247"),
        ("./counter", 8080, GET, " 1"),
        ("python3 browse.py", 8080, GET, " True 42"),
    ],
    ids=["postgresql", "jvm", "go", "chromium"],
)
def test_it_goes_on_counting_in_a_fork_of_a_fork(programs, start, port, count, rest):
    server = programs
    server.apply(f'snapshot "up" from="real-programs" {{ start "{start}"; ready port={port}; run "sleep 2"; }}')
    (parent,) = server.fork("up")
    assert server.sh(parent, count) == f"1{rest}"
    (child,) = server.fork(parent)
    assert server.sh(child, count) == f"2{rest}"
    grandchild, paused = server.fork(child, 2)
    server.cli("pause", paused)
    server.cli("resume", paused)
    for sandbox, next_count in [(grandchild, 3), (paused, 3), (child, 3), (parent, 2), (grandchild, 4)]:
        assert server.sh(sandbox, count) == f"{next_count}{rest}"
    server.cli("rm", parent, child, grandchild, paused)


def test_node_sees_the_sandboxs_size(programs):
    script = "console.log(os.cpus().length, os.totalmem() / 2 ** 20, v8.getHeapStatistics().heap_size_limit < 2 ** 30)"
    (child,) = programs.json("fork", "real-programs", "--rm", "--", "node", "-e", script)
    assert child["stdout"] == "1 1024 true\n"
