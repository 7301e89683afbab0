"""A node that is away keeps what only it has, and catches up with what it missed."""

import contextlib
import http.server
import re
import signal
import threading
import time

import pytest
from cluster_support import HUB, LEASE_SECONDS
from harness import eventually
from test_cluster import cluster, remembering, row, shared, tell  # noqa: F401

# ruff: noqa: F811


def test_a_node_that_stops_with_no_scheduler_keeps_its_sandboxes_however_long_it_is_away(cluster):
    with cluster.only_on("c"):
        kept, deleted = remembering(cluster, "kept"), remembering(cluster, "deleted")
    node, scheduler = cluster.nodes["c"], cluster.leader()
    scheduler.kill(signal.SIGTERM)
    node.kill(signal.SIGTERM)
    scheduler.start()
    cluster.wait_for(a="ready", c="stopped")
    assert "c: its home has the only copy" in cluster.cli("node", "ls").stderr
    assert row(cluster, kept)["state"] == "paused"
    for command in (["resume", kept], ["fork", kept]):
        assert "node c, which has stopped" in cluster.cli(*command, check=False).stderr
    cluster.cli("rm", deleted)
    time.sleep(2 * LEASE_SECONDS)
    cluster.cli("gc")

    # It even starts before the database does.
    with cluster.postgres.stopped():
        node.launch()
        time.sleep(LEASE_SECONDS)
    cluster.wait_for(c="ready")
    assert tell(cluster, kept, "!") == "kept!"
    eventually(lambda: not cluster.where(deleted))


@pytest.mark.slow
def test_a_node_that_stops_while_the_bucket_is_away_keeps_its_sandboxes(cluster):
    with cluster.only_on("a"):
        running, paused = remembering(cluster, "running"), remembering(cluster, "paused")
    with cluster.store.killed():
        assert "paused only on its node" in cluster.cli("pause", paused, check=False).stderr
        cluster.nodes["a"].kill(signal.SIGTERM)
    cluster.wait_for(a="stopped")
    time.sleep(2 * LEASE_SECONDS)
    assert [row(cluster, sandbox)["state"] for sandbox in (running, paused)] == ["paused"] * 2
    cluster.nodes["a"].start()
    cluster.wait_for(a="ready")
    cluster.cli("resume", paused)
    assert (tell(cluster, running), tell(cluster, paused)) == ("running", "paused")


def test_a_stopped_node_is_given_up_once_its_sandboxes_are_deleted(cluster):
    with cluster.only_on("b"):
        sandbox = remembering(cluster, "word")
    scheduler = cluster.leader()
    scheduler.kill(signal.SIGTERM)
    cluster.nodes["b"].kill(signal.SIGTERM)
    scheduler.start()
    cluster.wait_for(b="stopped")
    cluster.cli("rm", sandbox)
    cluster.wait_for(b="lost")
    cluster.nodes["b"].start()
    cluster.wait_for(b="ready")


class Mirror(http.server.BaseHTTPRequestHandler):
    """Backwards, since a secret in an answer is masked."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers.get("Authorization", "nepo").encode()[::-1])


@pytest.fixture
def mirror(cluster):
    with http.server.ThreadingHTTPServer((HUB, 0), Mirror) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://{HUB}:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def restarting(cluster, sandbox):
    (name,) = cluster.where(sandbox)
    cluster.nodes[name].kill()
    yield
    cluster.nodes[name].start()
    cluster.wait_for(**{name: "ready"})


def test_a_secret_that_changes_while_a_node_restarts_reaches_its_sandboxes(cluster, mirror):
    file = cluster.folder / "agent.aenv.kdl"
    upstream = f'upstream "m" url="{mirror}" {{ header Authorization="Bearer" secret="KEY"; }}'
    file.write_text(f'snapshot "agent" from="box" {{ {upstream}; }}')
    cluster.cli("apply", file, env={"KEY": "first-secret"})
    (sandbox,) = cluster.fork("agent")

    def sent():
        return cluster.sh(sandbox, "wget -qO- $AENV_UPSTREAM_M/ || true")[::-1]

    assert sent() == "Bearer first-secret"
    with restarting(cluster, sandbox):
        cluster.cli("apply", file, env={"KEY": "second-secret"})
    eventually(lambda: sent() == "Bearer second-secret", 15)
    with restarting(cluster, sandbox):
        cluster.cli("destroy", file)
    eventually(lambda: sent() == "", 15)


def test_a_grant_that_is_revoked_while_a_node_restarts_is_closed(cluster, mirror, shared):
    grant = ["--project", "granted", "--private-range", f"{HUB}/32"]
    cluster.cli("project", "grant", *grant)
    image = f'from image="oci:{shared.image}"; cpus 1; memory "64MiB"'
    project = cluster.project("granted")
    project.apply(f'template "net" {{ {image}; network {{ allow "{HUB}"; }}; }}')
    (sandbox,) = project.fork("net")
    fetch = f"timeout 2 wget -qO- {mirror} || true"
    assert project.sh(sandbox, fetch) == "open"
    with restarting(cluster, sandbox):
        assert "until its node answers" in cluster.cli("project", "revoke", *grant, check=False).stderr
    eventually(lambda: project.sh(sandbox, fetch) == "", 15)
    project.cli("rm", sandbox)


def test_a_node_that_the_bucket_refuses_gets_no_sandboxes(cluster):
    node = cluster.nodes["b"]
    right = node.settings["s3_endpoint"]
    for endpoint, state in [(re.sub(r":[^:@/]*@", ":wrong-secret@", right), "incompatible"), (right, "ready")]:
        node.kill(signal.SIGTERM)
        node.settings["s3_endpoint"] = endpoint
        node.start()
        cluster.wait_for(b=state)
        assert ("AWS_SECRET_ACCESS_KEY" in cluster.cli("node", "ls").stderr) == (state == "incompatible")
