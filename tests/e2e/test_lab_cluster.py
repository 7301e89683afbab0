"""A cluster of two Firecracker nodes. Every role is in the lab. PostgreSQL and S3 are outside, where they are quick."""

import contextlib
import shlex
import shutil
import signal
import uuid

import httpx
import leaks
import pytest
from cluster_support import HUB, new_stores, services
from harness import BINARY, Server, eventually, variables
from sdk_support import busybox_image
from shipped import SECRET, apply_and_fork

from tests.lab import OUTSIDE, SCRATCH, Lab, missing


class LabCluster(Server):
    """As its clients see it, from outside the lab."""

    def __init__(self, lab, port):
        super().__init__()
        self.lab, self.url, self.roles = lab, f"http://127.0.0.1:{port}", {}
        self.key = self.admin_key = f"e2b_{uuid.uuid4().hex}{uuid.uuid4().hex[:8]}"
        self.homes = SCRATCH / self.folder.name

    def launch(self, name, role, **settings):
        env = variables({"home": self.homes / name, "lease": "2m", **settings})
        self.roles[name] = self.lab.start(f"exec {shlex.quote(str(BINARY))} serve --role {role}", env=env)

    def log(self):
        return "\n".join(f"{name}:\n{role.output('stderr')[-700:]}" for name, role in self.roles.items())

    def ready_nodes(self):
        assert all(role.running for role in self.roles.values()), self.log()
        with contextlib.suppress(httpx.HTTPError):
            rows = self.api("GET", "/aenv/v1/nodes", timeout=20).raise_for_status().json()
            return {row["name"] for row in rows if row["state"] == "ready"}

    def microvms(self, node):
        """The sandboxes whose cgroups on that node have a Firecracker."""
        script = f"""
            for group in /sys/fs/cgroup/{leaks.cgroup_name(self.homes / node)}/*/; do
                for pid in $(cat $group/cgroup.procs); do
                    if grep -qs fc_vcpu /proc/$pid/task/*/comm; then basename $group; fi
                done
            done
        """
        return set(self.lab.run(script).stdout.split())

    def close(self):
        """The roles end with the lab."""
        shutil.rmtree(self.folder)


@pytest.fixture
def cluster():
    if reason := missing():
        pytest.skip(reason)
    if not shutil.which("firecracker"):
        pytest.skip("`firecracker` is not on PATH")
    with (
        services(),
        Lab(ports=1, servers=[(HUB, 5432), (HUB, 9000)]) as lab,
        contextlib.closing(LabCluster(lab, port := lab.ports[0])) as cluster,
    ):
        lab.run(f"curl --fail --max-time 15 http://{OUTSIDE}:9000/minio/health/cluster")
        common = {name: value.replace(HUB, OUTSIDE) for name, value in new_stores().items()}
        common["join_token"], database = uuid.uuid4().hex, common.pop("database")
        node = {"backend": "firecracker", **common}
        cluster.launch("a", "node", node_name="a", listen="127.0.0.1:8001", database=database, **node)
        cluster.launch("b", "node", node_name="b", listen="127.0.0.1:8002", gateway=f"127.0.0.1:{port}", **node)
        scheduler = {"database": database, "api_key": cluster.key, **common}
        cluster.launch("scheduler", "scheduler", listen="127.0.0.1:8003", **scheduler)
        cluster.launch("gateway", "gateway", listen=f"0.0.0.0:{port}", database=database)
        eventually(lambda: cluster.ready_nodes() == {"a", "b"}, 240)
        yield cluster


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_microvms_fork_and_move_between_nodes_with_their_memory(cluster, tmp_path):
    cluster.cli("node", "drain", "b")
    (parent, child), secret = apply_and_fork(cluster, f"oci:{busybox_image(tmp_path / 'image')}", 1)
    assert (cluster.microvms("a"), cluster.microvms("b")) == ({parent, child}, set())

    # The other node has no layer of it yet, so it reads the disk and the memory from the bucket.
    cluster.cli("rm", parent)
    cluster.cli("node", "undrain", "b")
    cluster.cli("node", "drain", "a")
    assert cluster.sh(child, f"cat /parent; {SECRET}").split() == [parent, secret]
    (grandchild,) = cluster.fork(child)
    assert cluster.sh(grandchild, SECRET) == secret
    assert (cluster.microvms("a"), cluster.microvms("b")) == (set(), {child, grandchild})

    cluster.cli("rm", "--all")
    for node in "ab":
        cluster.roles[node].signal(signal.SIGTERM)
    for node in "ab":
        assert cluster.roles[node].wait(120).code == 0
        assert not cluster.lab.run(f"exec bash -c {shlex.quote(leaks.script(cluster.homes / node))}").stdout
