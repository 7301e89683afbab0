"""Three nodes, two gateways and a scheduler: placement, moves and failures.

A test that passes leaves the cluster whole for the next. After one that fails, the next gets a new cluster.
"""

import base64
import contextlib
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from cluster_support import Role, running_cluster
from harness import eventually
from image_services import DAEMONS, daemon, registry, run
from sdk_support import busybox_image, frame, frames

# `/tell WORD` answers with every word so far, which only a process's memory holds.
FILE = """
template "box" {{
    from image="oci:{image}"
    cpus 1
    memory "64MiB"
    write "/keeper" "while read -r word </ask; do kept=$kept$word; echo $kept >/answer; done"
    write "/tell" "echo $1 >/ask; cat /answer"
    write "/www/index.html" "served"
    run "mkfifo /ask /answer"
    start "httpd -p 8080 -h /www; exec sh /keeper"
    ready port=8080
}}
"""


class SharedCluster:
    """Started when it is first needed, and again after it has been discarded."""

    def __init__(self, image):
        self.image, self.stack, self.cluster = image, contextlib.ExitStack(), None

    def get(self):
        if not self.cluster:
            self.cluster = self.stack.enter_context(running_cluster())
            self.cluster.apply(FILE.format(image=self.image))
        return self.cluster

    def discard(self):
        self.cluster = None
        # What is wrong with it has been reported by the test that broke it.
        with contextlib.suppress(Exception):
            self.stack.close()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    shared = SharedCluster(busybox_image(tmp_path_factory.mktemp("cluster") / "image"))
    with shared.stack:
        yield shared


@pytest.fixture
def cluster(shared, request):
    failures, is_whole = request.session.testsfailed, False
    try:
        cluster = shared.get()
        yield cluster
        if request.session.testsfailed == failures:
            cluster.delete_sandboxes()
            eventually(lambda: not any(node.guests() for node in cluster.nodes.values()))
            is_whole = True
    finally:
        if not is_whole:
            shared.discard()


def tell(cluster, sandbox, word=""):
    return cluster.sh(sandbox, f"sh /tell {word}")


def remembering(cluster, word):
    (sandbox,) = cluster.fork("box")
    assert tell(cluster, sandbox, word) == word
    return sandbox


def row(cluster, sandbox):
    return cluster.api("GET", f"/aenv/v1/sandboxes/{sandbox}").raise_for_status().json()


def declare(cluster, text):
    file = cluster.folder / f"{uuid.uuid4().hex}.aenv.kdl"
    file.write_text(text)
    cluster.cli("apply", file)
    return file


def read_through(gateway, sandbox, **headers):
    headers = {"E2b-Sandbox-Id": sandbox, **{name.replace("_", "-"): value for name, value in headers.items()}}
    return httpx.get(f"{gateway.url}/files?path=/etc/hostname&username=root", headers=headers, verify=False, timeout=60)


class Counting:
    """A command that prints numbers, to a client that never asks twice, as E2B's SDKs do not."""

    def __init__(self, cluster, sandbox):
        self.cluster, self.sandbox, self.output = cluster, sandbox, b""
        script = "i=0; until [ -e /stop ]; do echo $i; i=$((i+1)); sleep 0.02; done; echo printed $i; exit 7"
        self.reader = ThreadPoolExecutor(1).submit(self.read, {"process": {"cmd": "sh", "args": ["-c", script]}})
        eventually(lambda: self.output or self.reader.done())

    def read(self, request):
        headers = {"E2b-Sandbox-Id": self.sandbox, "X-API-Key": self.cluster.key}
        headers["Content-Type"] = "application/connect+json"
        url, others = f"{self.cluster.gateways[-1].url}/process.Process/Start", []
        with httpx.stream("POST", url, headers=headers, content=frame(request), timeout=200, verify=False) as answer:
            for message in frames(answer.iter_bytes()):
                if data := message.get("event", {}).get("data"):
                    self.output += base64.b64decode(data["stdout"])
                else:
                    others.append(message)
        return others

    def finish(self):
        self.cluster.sh(self.sandbox, "touch /stop")
        start, end, last = self.reader.result(60)
        assert ("start" in start["event"], end["event"]["end"]["exitCode"], last) == (True, 7, {})
        *numbers, total = self.output.decode().splitlines()
        assert numbers == [str(number) for number in range(int(total.removeprefix("printed ")))]


def test_a_fork_of_64_lands_on_every_node_with_its_parents_memory(cluster):
    parent = remembering(cluster, "parent")
    children = cluster.json("fork", parent, "--count", 64, "--", "sh", "-c", "sh /tell $AENV_FORK_INDEX")
    assert [child["stdout"] for child in children] == [f"parent{index}\n" for index in range(64)]

    ids = {child["id"] for child in children}
    placed = {name: node.guests() & ids for name, node in cluster.nodes.items()}
    print({name: len(guests) for name, guests in placed.items()})
    assert all(placed.values()) and sum(map(len, placed.values())) == 64
    assert placed == {name: set(node["sandboxes"]) & ids for name, node in cluster.rows().items()}
    assert "postgres" not in cluster.sh(parent, "cat /proc/1/environ; env")


@pytest.mark.quick
def test_a_sandbox_paused_on_one_node_forks_and_resumes_on_another(cluster):
    sandbox = remembering(cluster, "one")
    cluster.sh(sandbox, "echo written >/file; rm /www/index.html")
    (first,) = cluster.where(sandbox)
    cluster.cli("pause", sandbox)
    cluster.cli("resume", sandbox)
    assert cluster.where(sandbox) == [first]

    cluster.cli("pause", sandbox)
    cluster.cli("node", "drain", first)
    (child,), (booted,) = cluster.fork(sandbox), cluster.fork(sandbox, 1, "--no-memory")
    assert (row(cluster, sandbox)["state"], cluster.where(sandbox)) == ("paused", [])
    assert tell(cluster, child, "child") == "onechild"
    assert cluster.sh(booted, "cat /file; pidof httpd || true") == "written"
    cluster.cli("resume", sandbox)
    assert tell(cluster, sandbox, "two") == "onetwo"
    assert cluster.sh(sandbox, "cat /file; ls /www") == "written"
    (second,) = cluster.where(sandbox)
    assert second != first
    cluster.cli("node", "undrain", first)


@pytest.mark.quick
def test_a_drain_and_a_sigterm_move_every_sandbox(cluster):
    with cluster.only_on("a"):
        sandboxes = {remembering(cluster, word): word for word in ("x", "y", "z")}
    ends = {sandbox: row(cluster, sandbox)["ends_at"] for sandbox in sandboxes}
    first = next(iter(sandboxes))
    counting = Counting(cluster, first)
    assert "3 sandboxes" in cluster.cli("node", "drain", "a").stdout
    assert not cluster.nodes["a"].guests() and cluster.rows()["a"]["state"] == "drained"
    assert all(len(cluster.where(sandbox)) == 1 for sandbox in sandboxes)
    cluster.cli("node", "undrain", "a")

    (name,) = cluster.where(first)
    node = cluster.nodes[name]
    node.kill(signal.SIGTERM)
    assert node.process.returncode == 0 and node.leftovers() == []
    counting.finish()
    for sandbox, word in sandboxes.items():
        assert len(cluster.where(sandbox)) == 1
        assert (tell(cluster, sandbox, "!"), row(cluster, sandbox)["ends_at"]) == (f"{word}!", ends[sandbox])
    node.start()
    cluster.wait_for(**{name: "ready"})


def test_a_volume_keeps_its_sandboxes_on_its_node_and_a_drain_says_so(cluster):
    file = declare(cluster, 'volume "data"\nsnapshot "mounting" from="box" { mount "data" "/data"; }')
    sandboxes = cluster.fork("mounting", 12)
    (name,) = {name for sandbox in sandboxes for name in cluster.where(sandbox)}
    cluster.sh(sandboxes[0], "echo shared >/data/file")

    drained = cluster.cli("node", "drain", name, check=False)
    assert drained.returncode == 1 and drained.stderr.count("it mounts a volume") == 12
    assert cluster.sh(sandboxes[-1], "cat /data/file") == "shared"
    cluster.cli("node", "undrain", name)
    cluster.delete_sandboxes()
    cluster.cli("destroy", file, "--delete-volumes")


def test_an_image_starts_by_its_reference(cluster, layout, tmp_path):
    with registry(tmp_path, tmp_path / "storage") as address:
        image = layout.push("busybox", address, name="task:1")
    with contextlib.ExitStack() as stack:
        # Each node has a loopback of its own.
        for host in cluster.hosts.values():
            serve = [*host.enter, DAEMONS / "bin/docker-registry", "serve", tmp_path / "config.yml"]
            stack.enter_context(daemon(tmp_path, serve, lambda host=host: address in run(*host.enter, "ss", "-Htln")))
        children = cluster.fork(image, 3)
        assert cluster.api("POST", "/v2/sandboxes", json={"templateID": f"{image}0"}).status_code == 404
    assert [cluster.sh(child, "id -un") for child in children] == ["root"] * 3
    assert cluster.api("POST", "/v2/sandboxes", json={"templateID": image}).json()["alias"] == image
    cluster.cli("template", "rm", image)


def test_killing_a_gateway_and_the_scheduler_loses_nothing(cluster, tmp_path):
    (cluster.folder / "uploaded").write_text("from the client")
    image = busybox_image(cluster.folder / "image")
    file = declare(
        cluster,
        f"""
        template "later" lazy=#true {{ from image="oci:{image}"; copy "uploaded" "/it"; }}
        fork "job" from="box" count=1 {{ run "echo collected >/result"; collect "/result"; }}
        """,
    )
    running, paused = remembering(cluster, "running"), remembering(cluster, "paused")
    cluster.cli("pause", paused)
    token = cluster.api("POST", f"/aenv/v1/sandboxes/{running}/connect").json()["access_token"]

    cluster.gateways[0].kill()
    cluster.leader().kill()
    other = cluster.gateways[1]
    assert read_through(other, running, x_access_token=token).text.strip() == running
    assert read_through(other, running, x_api_key=cluster.key).text.strip() == running
    assert read_through(other, running, x_access_token=token[::-1], x_api_key=cluster.key[:-1]).status_code == 401
    assert httpx.get(f"{other.url}/proxy/{running}/8080/", verify=False).text.strip() == "served"

    cluster.schedulers.pop().close()
    cluster.gateways[0].start()
    cluster.add_scheduler()
    assert {it["id"]: it["state"] for it in cluster.json("ls")} == {running: "running", paused: "paused"}
    cluster.cli("resume", paused)
    assert [tell(cluster, sandbox) for sandbox in (running, paused)] == ["running", "paused"]
    assert cluster.json("fork", "later", "--rm", "--", "cat", "/it")[0]["stdout"] == "from the client"
    cluster.cli("results", "job", "--out", tmp_path)
    assert (tmp_path / "0/result").read_text() == "collected\n"
    cluster.cli("destroy", file)


def test_a_standby_replaces_a_frozen_scheduler_which_can_then_do_nothing(cluster):
    sandbox, frozen = remembering(cluster, "kept"), cluster.leader()
    epoch, secret = cluster.sql("SELECT epoch, secret FROM cluster_scheduler").split("|")
    writers = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2"
    old_writers = set(cluster.sql(writers).split())
    standby = cluster.add_scheduler()
    assert httpx.get(f"{standby.url}/aenv/v1/status", verify=False).status_code == 503
    file = declare(cluster, 'snapshot "stuck" from="box" { on-fork "sleep 600" timeout="10m"; }')

    with ThreadPoolExecutor() as callers:
        cut = callers.submit(cluster.api, "POST", "/aenv/v1/fork", json={"source": "stuck"})
        (starting,) = eventually(lambda: {it["id"] for it in cluster.json("ls")} - {sandbox})
        # This waits for the start to end, so the scheduler has it when it freezes.
        repeated = callers.submit(cluster.api, "POST", f"/aenv/v1/sandboxes/{starting}/connect")
        eventually(lambda: cluster.where(starting))
        assert row(cluster, starting)["state"] == "creating" and not repeated.done()
        frozen.signal(signal.SIGSTOP)
        listing, forking = callers.submit(cluster.rows), callers.submit(cluster.fork, "box")

    assert (cut.result().status_code, cut.result().headers["Retry-After"]) == (504, "1")
    assert "may have acted" in cut.result().text
    assert repeated.result().status_code == 404, "the successor answers, and has removed what was still starting"
    assert listing.result().keys() == cluster.nodes.keys()
    assert {it["id"] for it in cluster.json("ls")} == {sandbox, *forking.result()}
    assert "serving at" in standby.log() and not cluster.where(starting)
    assert old_writers and not old_writers & set(cluster.sql(writers).split())
    (name,) = cluster.where(sandbox)
    node = cluster.rows()[name]
    stale = {"aenv-cluster-secret": secret, "aenv-cluster-node-epoch": str(node["epoch"])}
    stale["aenv-cluster-scheduler-epoch"] = epoch
    refused = httpx.post(
        f"http://{node['address']}/v1/call", headers=stale, json={"node": {"call": {"kill": sandbox}}}, verify=False
    )
    assert (refused.status_code, refused.json()["message"]) == (503, "another scheduler has taken over")

    frozen.signal(signal.SIGCONT)
    frozen.wait()
    assert frozen.process.returncode == 1 and "lost its lease" in frozen.log()
    assert tell(cluster, sandbox) == "kept"
    cluster.schedulers.remove(frozen)
    frozen.close()
    cluster.cli("destroy", file)


def test_a_node_that_restarts_within_its_lease_keeps_its_sandboxes(cluster):
    sandbox = remembering(cluster, "kept")
    (name,) = cluster.where(sandbox)
    counting = Counting(cluster, sandbox)
    cluster.nodes[name].kill()
    cluster.nodes[name].start()
    cluster.wait_for(**{name: "ready"})
    assert tell(cluster, sandbox) == "kept"
    counting.finish()


def test_a_pause_and_a_rollback_still_end_a_commands_stream(cluster):
    sandbox = remembering(cluster, "kept")
    for verb in (["pause", sandbox], ["rollback", sandbox, "before"]):
        counting = Counting(cluster, sandbox)
        cluster.cli("snapshot", sandbox, "--name", "before")
        cluster.cli(*verb)
        assert counting.reader.result(60)[-1]["error"]["code"] == "unavailable"
        cluster.cli("resume", sandbox)
    cluster.cli("template", "rm", "before")


def test_killing_a_node_loses_only_what_ran_on_it(cluster):
    with cluster.only_on("b"):
        running, paused = remembering(cluster, "snapped"), remembering(cluster, "paused")
        cluster.cli("snapshot", running, "--name", "saved")
        cluster.cli("pause", paused)
        file = declare(cluster, 'pool "spares" from="saved" warm=3')
        eventually(lambda: len(cluster.rows()["b"]["sandboxes"]) == 4)
    node = cluster.nodes["b"]
    node.kill()

    eventually(lambda: row(cluster, running)["state"] == "stopped")
    assert row(cluster, running)["cause"] == "it was lost with its node, b"
    assert cluster.rows()["b"]["state"] == "lost"
    eventually(lambda: sum(len(cluster.nodes[name].guests()) for name in "ac") == 3)
    eventually(lambda: cluster.json("status")["pools"][0]["ready"] == 3)
    cluster.cli("snapshot", paused, "--name", "orphan")
    cluster.cli("resume", paused)
    assert tell(cluster, paused) == tell(cluster, *cluster.fork("orphan")) == "paused"
    assert [it["stdout"] for it in cluster.json("fork", "saved", "--count", 5, "--", "sh", "/tell")] == [
        "snapped\n"
    ] * 5

    # Its guests outlived its process, and the next one ends them before it joins.
    orphans = node.guests()
    assert running in orphans
    node.start()
    assert not orphans & node.guests()
    cluster.wait_for(b="ready")
    assert row(cluster, running)["state"] == "stopped"
    cluster.cli("destroy", file)


def test_after_a_partition_no_sandbox_runs_twice(cluster):
    with cluster.only_on("c"):
        running, paused, resumed = (remembering(cluster, word) for word in ("running", "paused", "resumed"))
        cluster.cli("pause", paused, resumed)
        cluster.cli("resume", resumed)
    before = cluster.rows()["c"]["epoch"]
    cluster.hosts["c"].plug(False)

    # It is asked for while its node still seems to be there.
    cluster.cli("resume", paused)
    assert tell(cluster, paused, "!") == "paused!"
    cluster.wait_for(c="lost")
    assert cluster.nodes["c"].guests() == set()
    # Its last pause is out of date, and must not come back.
    eventually(lambda: [row(cluster, it)["state"] for it in (running, resumed)] == ["stopped"] * 2)
    assert cluster.cli("resume", resumed, check=False).returncode == 1

    cluster.hosts["c"].plug(True)
    cluster.wait_for(c="ready")
    assert cluster.rows()["c"]["epoch"] > before
    assert [len(cluster.where(it)) for it in (running, paused, resumed)] == [0, 1, 0]
    assert tell(cluster, paused) == "paused!"


@contextlib.contextmanager
def blocked(host, *selector):
    """Meanwhile the host cannot send what an `ip rule` selects."""
    run(*host.enter, "ip", "rule", "add", "ipproto", "tcp", *selector, "prohibit")
    try:
        yield
    finally:
        run(*host.enter, "ip", "rule", "delete", "ipproto", "tcp", *selector, "prohibit")


@pytest.mark.slow
def test_a_node_that_only_the_database_hears_keeps_its_sandboxes_and_holds_up_no_scheduler(cluster):
    sandbox = remembering(cluster, "kept")
    (name,) = cluster.where(sandbox)
    with blocked(cluster.hosts[name], "sport", 8000):
        cluster.leader().kill(signal.SIGTERM)
        cluster.schedulers[0].start()
        cluster.wait_for(**{name: "unreachable"})
        assert cluster.where(remembering(cluster, "new")) != [name]
    cluster.wait_for(**{name: "ready"})
    assert tell(cluster, sandbox) == "kept"


@pytest.mark.slow
def test_without_the_object_store_a_snapshot_fails_and_a_pause_waits_on_its_node(cluster):
    sandbox = remembering(cluster, "kept")
    (name,) = cluster.where(sandbox)
    copies = f"SELECT count(*) FROM cluster_sandboxes WHERE id = '{sandbox}' AND record::json->>'paused' IS NOT NULL"
    with blocked(cluster.hosts[name], "dport", 9000):
        assert "object store" in cluster.cli("snapshot", sandbox, check=False).stderr
        assert "paused only on its node" in cluster.cli("pause", sandbox, check=False).stderr
        assert (cluster.sql(copies), row(cluster, sandbox)["state"]) == ("0", "paused")
    eventually(lambda: cluster.sql(copies) == "1")
    cluster.cli("node", "drain", name)
    cluster.cli("resume", sandbox)
    assert tell(cluster, sandbox) == "kept"
    cluster.cli("node", "undrain", name)


def test_a_node_answers_only_the_clusters_roles_under_its_current_lease(cluster):
    sandbox = remembering(cluster, "kept")
    node = cluster.rows()[cluster.where(sandbox)[0]]
    epoch, secret = cluster.sql("SELECT epoch, secret FROM cluster_scheduler").split("|")
    right = {"secret": secret, "node-epoch": str(node["epoch"]), "scheduler-epoch": epoch}

    def ask(changes):
        headers = {f"aenv-cluster-{name}": value for name, value in (right | changes).items() if value}
        url = f"http://{node['address']}/v1/call"
        return httpx.post(
            url, headers=headers, json={"node": {"call": {"get_sandbox": sandbox}}}, verify=False
        ).status_code

    changes = [{}, {"secret": ""}, {"secret": cluster.key}, {"node-epoch": "99999"}, {"scheduler-epoch": ""}]
    assert list(map(ask, changes)) == [200, 401, 401, 503, 400]


def test_gc_deletes_from_the_object_store_only_what_nothing_needs(cluster):
    def objects():
        return len([key for key in cluster.objects() if not key.startswith("traces/")])

    kept = remembering(cluster, "kept")
    (first,) = cluster.where(kept)
    cluster.cli("pause", kept)
    cluster.cli("gc")
    before, gone = objects(), remembering(cluster, "gone")
    cluster.cli("pause", gone)
    assert objects() > before
    cluster.cli("rm", gone)
    cluster.cli("gc")
    assert objects() == before

    cluster.cli("node", "drain", first)
    cluster.cli("resume", kept)
    assert tell(cluster, kept) == "kept"
    cluster.cli("node", "undrain", first)


def test_a_cluster_that_is_stopped_and_started_keeps_its_sandboxes(cluster):
    sandbox = remembering(cluster, "kept")
    for roles in (cluster.nodes.values(), cluster.schedulers):
        for role in roles:
            role.signal(signal.SIGTERM)
        for role in roles:
            role.wait()
            assert (role.process.returncode, role.leftovers()) == (0, [])
    for node in cluster.nodes.values():
        node.remove_home()
    for role in [*cluster.schedulers, *cluster.nodes.values()]:
        role.launch()
    cluster.wait_for_roles()
    assert tell(cluster, sandbox) == "kept"


def test_a_name_that_was_published_is_fetched(cluster):
    file = declare(cluster, 'snapshot "shared" from="box" { run "sh /tell published"; }')
    cluster.cli("publish", "shared")
    cluster.cli("destroy", file)
    cluster.cli("gc")
    assert cluster.json("fork", "shared", "--rm", "--", "sh", "/tell")[0]["stdout"] == "published\n"
    cluster.cli("unpublish", "shared")


def test_mistakes_are_explained(cluster, tmp_path):
    def complaint(*arguments, **settings):
        role = Role(["serve", *arguments], "127.0.0.1:0", (), None, **settings).launch()
        role.wait()
        log = role.log()
        role.close()
        assert role.process.returncode == 1, log
        return log

    (tmp_path / "used").mkdir()
    (tmp_path / "used/catalog.db").touch()
    stores, absent = cluster.stores, cluster.stores["database"] + "x"
    assert "AENV_DATABASE" in complaint("--role", "gateway")
    assert "add --role" in complaint(**stores)
    assert "postgres://USER" in complaint("--role", "gateway", database="mysql://x")
    assert "does not exist" in complaint("--role", "gateway", database=absent)
    assert "3s to 1d" in complaint("--role", "gateway", "--lease", "1s", **stores)
    assert "AENV_API_KEY" in complaint("--role", "scheduler", **stores)
    assert "AENV_OBJECT_STORE" in complaint("--role", "node", database=absent)
    assert "AENV_GATEWAY" in complaint("--role", "node")
    assert "AENV_JOIN_TOKEN" in complaint("--role", "node", gateway=cluster.url)
    assert "32 visible" in complaint("--role", "node", gateway=cluster.url, join_token="short")
    assert "--volumes-dir" in complaint("--role", "node", volumes_dir=tmp_path / "unmounted", **stores)
    assert "only for --role node" in complaint("--role", "gateway", "--volumes-dir", str(tmp_path), **stores)
    assert "--node-name" in complaint("--role", "node", "--node-name", "a/b", **stores)
    assert "a server of its own" in complaint("--role", "node", home=tmp_path / "used", **stores)
    assert "aenv node ls" in cluster.cli("node", "drain", "absent", check=False).stderr
    assert "SIGTERM" in cluster.cli("shutdown", check=False).stderr
    assert "AENV_API_KEY" in cluster.cli("auth", "rotate", "admin", check=False).stderr
