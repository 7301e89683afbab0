"""A sandbox's life through the Python SDK."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import CommandExitException, Sandbox, SandboxException, SandboxQuery, SandboxState, Template
from harness import eventually
from sdk_support import unique

pytestmark = pytest.mark.usefixtures("sdk")


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def pages(query, **options):
    paginator, found = Sandbox.list(query, **options), []
    while paginator.has_next:
        found.append([info.sandbox_id for info in paginator.next_items()])
    return found


def test_base_has_the_account_and_the_tools_that_e2b_code_expects():
    with Sandbox.create(envs={"GIVEN": "yes"}) as sandbox:
        script = "id -un; pwd; sudo id -u; echo $GIVEN $E2B_SANDBOX_ID; python -c 'print(1)'; touch /usr/local/bin/x"
        assert sandbox.commands.run(script).stdout == f"user\n/home/user\n0\nyes {sandbox.sandbox_id}\n1\n"
        sandbox.commands.run("set -e; for tool in curl git ss pgrep pip python3; do command -v $tool; done")
        assert sandbox.files.exists("/etc/ssl/certs/ca-certificates.crt")


@pytest.mark.quick
def test_lists_filter_and_page():
    run, began = {"run": unique("run")}, datetime.now(UTC)
    ids = [Sandbox.create(metadata=run).sandbox_id for _ in range(3)]
    Sandbox.pause(ids[1])
    assert pages(SandboxQuery(metadata=run), limit=2) == [[ids[2], ids[1]], [ids[0]]]
    assert pages(SandboxQuery(metadata=run), order="asc") == [ids]
    assert pages(SandboxQuery(metadata=run, state=[SandboxState.PAUSED])) == [[ids[1]]]
    assert pages(SandboxQuery(metadata=run, template="base", started_after=began)) == [ids[::-1]]
    assert pages(SandboxQuery(metadata=run, template="other")) == [[]]
    assert pages(SandboxQuery(metadata=run, started_after=began + timedelta(hours=1))) == [[]]
    assert [Sandbox.kill(id) for id in [*ids, ids[0]]] == [True, True, True, False]


@pytest.mark.quick
def test_connect_only_extends_a_timeout_and_set_timeout_also_shortens_it():
    sandbox = Sandbox.create(timeout=100)
    sandbox.connect(timeout=10)
    assert 60 < seconds_left(sandbox) <= 100
    sandbox.connect(timeout=500)
    assert 400 < seconds_left(sandbox) <= 500
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    eventually(lambda: not Sandbox.kill(sandbox.sandbox_id))


@pytest.mark.quick
def test_a_timeout_can_pause_and_traffic_can_resume():
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        process = sandbox.commands.run("sleep 600", background=True, timeout=0)
        sandbox.set_timeout(0)
        eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        assert [found.pid for found in sandbox.commands.list()] == [process.pid]
        assert sandbox.get_info().state == SandboxState.RUNNING
        assert seconds_left(sandbox) > 200


@pytest.mark.quick
def test_retention_deletes_a_paused_sandbox():
    run = {"run": unique("run")}
    sandbox = Sandbox.create(metadata=run, lifecycle={"paused_retention": 3600})
    assert (sandbox.pause(), sandbox.pause()) == (True, False)
    assert sandbox.get_info().paused_expires_at - datetime.now(UTC) > timedelta(minutes=58)
    sandbox.set_paused_retention(None)
    assert sandbox.get_info().paused_expires_at is None
    sandbox.set_paused_retention(1)
    eventually(lambda: pages(SandboxQuery(metadata=run)) == [[]])


@pytest.mark.quick
def test_a_pause_without_memory_boots_from_the_files():
    boot_id = "/proc/sys/kernel/random/boot_id"
    with Sandbox.create() as sandbox:
        sandbox.files.write("kept", "yes")
        sandbox.commands.run("sleep 600", background=True, timeout=0)
        first_boot = sandbox.files.read(boot_id)
        sandbox.pause()
        sandbox.connect()
        assert (len(sandbox.commands.list()), sandbox.files.read(boot_id)) == (1, first_boot)
        sandbox.pause(mode="filesystem")
        sandbox.connect(on_resume={"action": "reboot", "memory_mb": 256})
        assert (sandbox.files.read("kept"), sandbox.commands.list()) == ("yes", [])
        assert sandbox.files.read(boot_id) != first_boot
        assert sandbox.get_info().memory_mb == 256


@pytest.mark.quick
def test_metrics_follow_the_sandbox():
    with Sandbox.create(memory_mb=300, cpu_count=1) as sandbox:
        before = sandbox.get_metrics()[-1]
        assert (before.mem_total, before.cpu_count) == (300 << 20, 1)
        hog = "python3 -c 'import time; held = b\"x\" * (100 << 20); time.sleep(600)'"
        sandbox.commands.run(hog, background=True)
        eventually(lambda: sandbox.get_metrics()[-1].mem_used > before.mem_used + (80 << 20))
        assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []


@pytest.mark.quick
def test_forks_have_the_parents_state_and_tokens_of_their_own(server):
    with Sandbox.create(metadata={"from": "parent"}, envs={"A": "1"}) as parent:
        parent.files.write("state", "parent")
        with (children := parent.fork(timeout=60, count=2))[0] as first, children[1] as second:
            first.files.write("state", "first")
            assert [one.files.read("state") for one in (parent, first, second)] == ["parent", "first", "parent"]
            assert second.commands.run("echo $A $AENV_FORK_INDEX").stdout == "1 1\n"
            assert second.get_info().metadata == {"from": "parent"}
            token = server.api("GET", f"/sandboxes/{parent.sandbox_id}").json()["envdAccessToken"]
            for sandbox, status in [(parent, 200), (first, 401)]:
                headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
                assert httpx.get(f"{server.url}/files?path=state", headers=headers).status_code == status


@pytest.mark.quick
def test_a_snapshot_outlives_its_sandbox_and_its_name_moves():
    name = unique("saved")
    with Sandbox.create() as source:
        source.files.write("version", "1")
        unnamed, _ = source.create_snapshot(), source.create_snapshot(name)
        source.files.write("version", "2")
        named = source.create_snapshot(name)
        assert {one.snapshot_id for one in source.list_snapshots().next_items()} == {
            unnamed.snapshot_id,
            named.snapshot_id,
        }
    for reference, version in [(unnamed.snapshot_id, "1"), (named.snapshot_id, "2"), (name, "2")]:
        with Sandbox.create(reference) as copy:
            assert copy.files.read("version") == version
    for snapshot in (unnamed, named):
        assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]
    assert not Template.exists(name)


@pytest.mark.quick
def test_a_rollback_keeps_the_id_and_the_token(server):
    with Sandbox.create() as sandbox:
        process = sandbox.commands.run("sleep 600", background=True, timeout=0)
        snapshot = sandbox.create_snapshot().snapshot_id
        process.kill()
        sandbox.files.write("later", "x")
        server.cli("rollback", sandbox.sandbox_id, snapshot)
        assert [found.pid for found in sandbox.commands.list()] == [process.pid]
        assert sandbox.commands.run("hostname").stdout == sandbox.sandbox_id + "\n"
        with pytest.raises(CommandExitException):
            sandbox.commands.run("test -e later")
        assert Sandbox.delete_snapshot(snapshot)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mcp": {"duckduckgo": {}}}, "MCP gateway"),
        ({"network": {"egress_proxy": {"address": "proxy.test:1080"}}}, "egress proxy"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"A": "b"}}}]}}}, "per-domain rules"),
        ({"network": {"dns_servers": ["192.0.2.1"]}}, "DNS servers"),
        ({"network": {"https_ports": [443]}}, "HTTPS"),
        ({"network": {"expose_localhost_ports": False}}, "localhost ports"),
        ({"iam": {"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}}}, "workload identity"),
    ],
)
def test_what_is_left_out_is_refused_by_name(options, named):
    with pytest.raises(SandboxException, match=f"does not support .*{named}"):
        Sandbox.create(**options)


def test_secrets_are_refused_by_name(server):
    response = server.api("POST", "/secrets", json={"name": "a", "value": "b"})
    assert (response.status_code, "does not support secrets" in response.json()["message"]) == (501, True)


@pytest.mark.quick
def test_the_openapi_document_has_the_routes_and_every_schema_that_they_name(server):
    response = server.api("GET", "/openapi.json")
    document = response.json()
    assert {"/v2/sandboxes", "/v3/templates", "/volumes", "/aenv/v1/sandboxes/{id}/rollback"} <= set(document["paths"])
    named = {part.split('"')[0] for part in response.text.split("#/components/schemas/")[1:]}
    assert "SandboxInfo" in named
    assert named <= set(document["components"]["schemas"])
