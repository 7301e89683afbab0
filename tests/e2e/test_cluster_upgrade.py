"""A cluster that a release ran goes on under this build, with its database and its bucket."""

import contextlib
import shutil
import signal

import pytest
from cluster_support import Cluster, services
from harness import BINARY, CACHE, STOCK_CRIU, eventually
from sdk_support import busybox_image
from test_cluster import FILE, Counting, remembering, tell
from test_cluster_moves import move
from test_upgrades import RELEASES


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_clusters_sandboxes_and_snapshots_keep_their_memory_through_an_upgrade(release, tmp_path):
    old = CACHE / f"releases/aenv-{release}"
    if not old.exists():
        pytest.skip("that release is not built: run `tests/setup.d/releases.sh --fetch`")
    with services(), contextlib.closing(Cluster()) as cluster:
        cluster.binary, cluster.stores["criu"] = old, STOCK_CRIU
        cluster.by_gateway = set()
        cluster.start().apply(FILE.format(image=busybox_image(tmp_path / "image")))
        running, paused = remembering(cluster, "running"), remembering(cluster, "paused")
        cluster.sh(running, "echo written >/file")
        cluster.cli("snapshot", running, "--name", "kept")
        # One node is to be as if it had never run that release.
        used = {*cluster.where(running), *cluster.where(paused)}
        newcomer = next(name for name in cluster.nodes if name not in used)
        cluster.cli("pause", paused)

        for role in cluster.roles():
            role.kill()
            role.command[role.command.index(str(old))] = str(BINARY)
            role.settings.pop("criu", None)
        shutil.rmtree(cluster.nodes[newcomer].home / "container/envd")
        for role in cluster.roles():
            role.launch()
        cluster.binary = BINARY
        cluster.wait_for_roles()

        cluster.cli("gc")
        with cluster.only_on(newcomer):
            assert tell(cluster, *cluster.fork("kept"), "?") == "running?"
        cluster.cli("resume", paused)
        for sandbox, word in [(running, "running"), (paused, "paused"), (*cluster.fork("kept"), "running")]:
            move(cluster, sandbox)
            assert tell(cluster, sandbox, "!") == f"{word}!"
        assert cluster.sh(running, "cat /file") == "written"


@pytest.mark.slow
@pytest.mark.parametrize("order", ["nodes first", "gateways first"])
def test_a_cluster_is_upgraded_one_role_at_a_time_from_the_previous_commit(order, tmp_path):
    old = CACHE / "releases/aenv-previous"
    if not old.exists():
        pytest.skip("the previous commit is not built: run `tests/setup.d/releases.sh --previous`")
    with services(), contextlib.closing(Cluster()) as cluster:
        cluster.binary = old
        cluster.start().apply(FILE.format(image=busybox_image(tmp_path / "image")))
        cluster.add_scheduler()
        running, paused, words = remembering(cluster, "r"), remembering(cluster, "paused"), "r"
        cluster.cli("pause", paused)
        counting = Counting(cluster, running)

        for role in cluster.roles()[:: 1 if order == "nodes first" else -1]:
            # A gateway's connections end with it.
            carries_the_stream = role is cluster.gateways[-1]
            if carries_the_stream:
                counting.finish()
                cluster.sh(running, "rm /stop")
            role.kill(signal.SIGTERM)
            role.command[role.command.index(str(old))] = str(BINARY)
            eventually(role.launch().is_healthy)
            cluster.wait_for_roles()
            if carries_the_stream:
                counting = Counting(cluster, running)

            words += "+"
            assert tell(cluster, running, "+") == words
            move(cluster, running)
            (child,) = cluster.fork(paused)
            assert tell(cluster, child) == "paused"
            cluster.cli("rm", child)
            cluster.cli("gc")
        counting.finish()
