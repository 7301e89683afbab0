"""Several services that start, fork, pause and end as one."""

import contextlib
import json
import os
import signal

import pytest
from authoring import SMALL
from e2b import Sandbox
from harness import ROOT, eventually
from image_services import object_store
from test_container import DEBUGGER
from test_dev import dev

EXAMPLE = ROOT / "examples/group/shop.aenv.kdl"
COMMITTED = """python3 -c '
import sqlite3
print(*(item for item, in sqlite3.connect("/srv/shop.db").execute("select item from orders")))'"""
CONNECT = """python3 -c '
import socket, sys
try:
    socket.create_connection((sys.argv[1], 5000), 1, (sys.argv[2], 0)).close()
    print("open")
except OSError:
    print("closed")' """

SHARING = """
services:
  main: {image: small, command: sleep infinity, volumes: ["data:/data"]}
  writer: {image: small, command: [python3, -c, "${WRITER}"], volumes: ["data:/out"]}
volumes: {data: }
"""
WRITER = """
import itertools, os, time
log = os.open('/out/log', os.O_WRONLY | os.O_CREAT)
inode = os.fstat(log).st_ino
for number in itertools.count():
    assert os.stat('/out/log').st_ino == os.fstat(log).st_ino == inode
    assert os.fstat(log).st_size == number * 8
    os.write(log, b'%07d ' % number)
    os.fsync(log)
    time.sleep(0.002)
"""
# One request at a time, so some always wait to be accepted.
BUSY = """
import itertools, os, socket, sys, time
if sys.argv[1] == "serve":
    listener = socket.create_server(("", 6000))
    while True:
        while os.path.exists("/tmp/stall"):
            time.sleep(0.05)
        with listener.accept()[0] as connection:
            time.sleep(0.02)
            connection.sendall(connection.recv(100))
for count in itertools.count():
    try:
        connection = socket.create_connection((sys.argv[2], 6000))
    except ConnectionRefusedError:
        time.sleep(0.05)
        continue
    with connection:
        connection.sendall(b"question")
        assert connection.makefile().read() == "question"
    with open(f"/tmp/draft-{os.getpid()}", "w") as draft:
        print(count, file=draft)
    os.rename(draft.name, f"/tmp/answers-{os.getpid()}")
"""


def in_service(server, sandbox, service, script):
    return server.cli("exec", "--service", service, sandbox, "sh", "-ec", script).stdout.strip()


def committed(server, sandbox):
    return in_service(server, sandbox, "db", COMMITTED)


@pytest.fixture(scope="module")
def applied_shop(shared_server):
    project = shared_server.project("shop")
    project.cli("apply", EXAMPLE)
    yield project
    project.cli("destroy", EXAMPLE)


@pytest.fixture
def shop(applied_shop):
    yield applied_shop
    applied_shop.delete_sandboxes("shop")


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
@pytest.mark.timeout(1800)  # Nested emulation.
def test_each_copy_of_the_example_commits_its_own_transaction(shop):
    (parent,) = shop.fork("tea-in-cart")
    assert shop.sh(parent, "shop add milk") == "tea milk"
    first, second = shop.fork(parent, 2)
    shop.cli("pause", second)
    shop.cli("resume", second)
    for sandbox, item in [(first, "jam"), (second, "bread")]:
        assert committed(shop, sandbox) == ""
        shop.sh(sandbox, f"shop add {item}; shop checkout")
        assert committed(shop, sandbox) == f"tea milk {item}"
    assert shop.sh(parent, "shop checkout") == committed(shop, parent) == "tea milk"


def test_a_group_goes_wherever_a_template_does(shop, monkeypatch):
    shop.apply("""
        pool "carts" from="tea-in-cart" warm=1
        fork "orders" from="tea-in-cart" count=2 {
            run "shop add $AENV_FORK_INDEX; shop checkout >/orders"
            score "cut -c5 /orders"
        }
        snapshot "best" from="orders" pick="highest"
    """)
    assert committed(shop, *shop.fork("best")) == "tea 1"

    eventually(lambda: shop.json("status")["pools"][0]["ready"] == 1)
    for name, value in shop.env().items():
        monkeypatch.setenv(name, value)
    claimed = Sandbox.create("carts")
    assert claimed.commands.run("shop checkout").stdout == "tea\n"
    sandbox = claimed.sandbox_id
    assert [row["services"] for row in shop.json("ls") if row["id"] == sandbox] == [["main", "db"]]
    machine_ids = {
        in_service(shop, copy, service, "cat /etc/machine-id")
        for copy in [sandbox, *shop.fork(sandbox)]
        for service in ["main", "db"]
    }
    assert len(machine_ids) == 4

    shop.cli("rollback", sandbox, "shop")
    assert shop.sh(sandbox, "shop add jam; shop checkout").split() == ["jam", "jam"]
    (booted,) = shop.fork(sandbox, 1, "--no-memory")
    assert committed(shop, booted) == "jam"
    shop.cli("destroy", shop.file)


def test_exec_cp_and_logs_take_a_service(shop, tmp_path):
    (sandbox,) = shop.fork("shop")
    assert in_service(shop, sandbox, "db", "hostname; ls /srv/*.py").split() == ["db", "/srv/db.py"]
    (tmp_path / "note").write_text("for the database")
    shop.cli("cp", "--service", "db", tmp_path / "note", f"{sandbox}:/note")
    assert in_service(shop, sandbox, "db", "cat /note") == "for the database"
    assert shop.sh(sandbox, "test -e /note || echo absent") == "absent"
    assert "for the database" in shop.cli("logs", "--service", "db", sandbox).stdout
    assert "for the database" not in shop.cli("logs", sandbox).stdout

    for verb in (["exec", "--service", "bd", sandbox, "true"], ["logs", "--service", "bd", sandbox]):
        refusal = shop.cli(*verb, check=False)
        assert refusal.returncode and "its services are main, db" in refusal.stderr
    (single,) = shop.fork("shop-python")
    assert "it is no group" in shop.cli("exec", "--service", "db", single, "true", check=False).stderr


def test_only_its_own_services_reach_a_service(shop):
    (sandbox,) = shop.fork("shop")
    address = shop.sh(sandbox, "getent hosts db").split()[0]
    assert in_service(shop, sandbox, "db", "hostname -i") == address
    assert shop.sh(sandbox, f"{CONNECT} {address} 0.0.0.0") == "open"
    assert shop.sh(sandbox, f"{CONNECT} {address} 192.0.0.2") == "closed"

    (single,) = shop.fork("shop-python")
    assert shop.sh(single, f"getent hosts db || {CONNECT} {address} 0.0.0.0") == "closed"
    # In another copy the same address is that copy's own service, which here runs nothing.
    (booted,) = shop.fork(sandbox, 1, "--no-memory")
    assert shop.sh(booted, f"{CONNECT} {address} 0.0.0.0") == "closed"


def test_a_service_that_cannot_be_captured_is_named_and_the_group_runs_on(own_server):
    server = own_server
    server.cli("apply", EXAMPLE)
    (sandbox,) = server.fork("tea-in-cart")
    server.cli("cp", "--service", "db", "-", f"{sandbox}:/debugger.py", input=DEBUGGER)
    in_service(server, sandbox, "db", "python3 /debugger.py >/dev/null 2>&1 & until [ -e /tmp/ready ]; do :; done")
    parts = set(server.host(f"ls {server.home}/parts").split())
    for verb, *flags in (["fork"], ["pause"], ["snapshot", "--name", "never"]):
        refusal = server.cli(verb, sandbox, *flags, check=False)
        assert refusal.returncode and "service db" in refusal.stderr and "is attached to" in refusal.stderr
        server.sh(sandbox, f"shop add {verb}")
    assert server.sh(sandbox, "shop checkout") == "tea fork pause snapshot"
    assert [(row["id"], row["state"]) for row in server.json("ls")] == [(sandbox, "running")]
    server.cli("rm", sandbox)
    eventually(lambda: set(server.host(f"ls {server.home}/parts").split()) <= parts)


def apply_sharing(server, compose=SHARING, **options):
    (server.file.parent / "compose.yaml").write_text(compose.replace('"${WRITER}"', json.dumps(WRITER)))
    return server.apply(f'template "small" {{ {SMALL}; }}\ngroup "pair" compose="compose.yaml"', **options)


def test_a_service_that_cannot_be_started_is_named_and_leaves_nothing(own_server):
    server = own_server
    refusal = apply_sharing(server, SHARING.replace("data:/out", "data:/etc/passwd/out"), check=False)
    assert refusal.returncode and "service writer" in refusal.stderr and "/etc/passwd/out" in refusal.stderr
    assert not [left for left in server.leftovers() if left.startswith("guest") or "/shares/" in left]


@pytest.mark.both
@pytest.mark.slow_in_lab
@pytest.mark.timeout(1800)
def test_a_shared_volume_is_captured_with_the_services_that_write_it(own_server):
    def goes_on_writing(sandbox):
        """The writer ends if its file is another, or has more or less in it than it wrote."""
        size = server.sh(sandbox, "stat -c %s /data/log")
        eventually(lambda: server.sh(sandbox, "stat -c %s /data/log") != size, 120)

    server = own_server
    apply_sharing(server)
    (parent,) = server.fork("pair")
    server.sh(parent, "echo parent >/data/note")
    first, second = server.fork(parent, 2)
    server.sh(first, "echo first >>/data/note")
    server.cli("pause", second)
    server.kill()
    server.start()
    server.cli("resume", second)
    (grandchild,) = server.fork(first)
    for sandbox, note in [
        (parent, "parent"),
        (first, "parent first"),
        (second, "parent"),
        (grandchild, "parent first"),
    ]:
        assert in_service(server, sandbox, "writer", "cat /out/note").split() == note.split()
        goes_on_writing(sandbox)


def test_a_group_outlives_its_server_and_ends_with_any_of_its_services(own_server):
    server = own_server
    server.cli("apply", EXAMPLE)
    (sandbox,) = server.fork("tea-in-cart")
    server.kill()
    assert "guest" in " ".join(server.leftovers())
    server.start()
    assert server.sh(sandbox, "shop checkout; getent hosts db | wc -l").split() == ["tea", "1"]

    members = server.host(f"find /sys/fs/cgroup/ -path '*/{server.cgroup}/{sandbox}s1/cgroup.procs' | head -1").strip()
    for pid in server.host(f"cat {members}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    eventually(lambda: "service db" in server.cli("logs", sandbox).stdout)
    assert not [left for left in server.leftovers() if left.startswith("guest")]


@pytest.mark.parametrize("server_in", ["main", "db"])
def test_no_request_to_a_busy_server_is_lost_and_one_that_never_accepts_is_named(shop, server_in):
    def run(service, *arguments):
        background = 'python3 -c "$@" >/dev/null 2>>/tmp/errors &'
        shop.cli("exec", "--service", service, parent, "sh", "-c", background, "sh", BUSY, *arguments)

    def all_go_on(sandbox):
        counts = shop.sh(sandbox, "cat /tmp/answers-*").split()
        eventually(lambda: all(map(str.__ne__, shop.sh(sandbox, "cat /tmp/answers-*").split(), counts)), 30)
        assert shop.sh(sandbox, "cat /tmp/errors") == ""

    (parent,) = shop.fork("shop")
    run(server_in, "serve")
    for _ in range(4):
        run("main", "ask", server_in)
    eventually(lambda: shop.sh(parent, "ls /tmp | grep -c answers- || :") == "4")
    (child,) = shop.fork(parent)
    shop.cli("pause", parent)
    shop.cli("resume", parent)
    all_go_on(child)
    all_go_on(parent)

    in_service(shop, parent, server_in, "touch /tmp/stall")
    refusal = shop.cli("fork", parent, check=False).stderr
    assert f"service {server_in}" in refusal and "port 6000 has a connection that it has not accepted" in refusal
    in_service(shop, parent, server_in, "rm /tmp/stall")
    all_go_on(parent)


def test_a_published_group_starts_on_another_server_with_its_open_transaction(new_server, s3, prefix):
    first = new_server(**object_store(s3, prefix))
    first.cli("apply", EXAMPLE)
    first.cli("publish", "tea-in-cart")
    first.shutdown()
    first.remove_home()

    second = new_server(**object_store(s3, prefix))
    (sandbox,) = second.fork("tea-in-cart")
    assert second.sh(sandbox, "shop add jam; shop checkout").endswith("tea jam")
    assert committed(second, sandbox) == "tea jam"


def test_dev_builds_a_service_again_when_its_file_changes(team):
    page = team.file.with_name("page")
    page.write_text("first")
    team.file.write_text(f"""
        group "pair" {{
            service "main" {{ {SMALL}; }}
            service "store" {{ {SMALL}; copy "page" "/page"; }}
        }}""")
    with dev(team) as session:
        for text in ("second", "third"):
            session.wait_for("Waiting for a change")
            page.write_text(text)
        session.wait_for("Waiting for a change")
        (sandbox,) = team.fork("pair", 1, "--project", session.project)
        shown = team.cli("exec", "--project", session.project, "--service", "store", sandbox, "cat", "/page")
        team.cli("rm", "--project", session.project, sandbox)
    assert shown.stdout == "third"
