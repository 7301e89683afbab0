"""Volumes on a filesystem that every node has."""

import signal

import pytest
from authoring import SMALL
from cluster_support import running_cluster
from e2b import Volume
from harness import eventually
from test_cluster import declare, row

APPEND = "for i in $(seq 50); do echo $AENV_FORK_INDEX $i >>/data/log; done"
COUNT = "for i in $(seq 5); do flock /data/lock sh -c 'n=$(cat /data/n); sleep 0.01; echo $((n + 1)) >/data/n'; done"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    (tmp_path / "shared").mkdir()
    with running_cluster(volumes_dir=tmp_path / "shared") as cluster:
        cluster.apply(f'template "box" {{ {SMALL}; }}')
        for name, value in cluster.env().items():
            monkeypatch.setenv(name, value)
        yield cluster


def test_any_node_mounts_a_shared_volume_and_it_outlives_them(cluster, tmp_path):
    volume = Volume.create("data")
    file = declare(cluster, 'snapshot "mounting" from="box" { mount "data" "/data"; }')
    assert volume.write_file("/n", "0", uid=7, gid=8).uid == 7
    children = cluster.json("fork", "mounting", "--count", 24, "--", "sh", "-c", f"{APPEND}; {COUNT}")
    assert all(node.guests() for node in cluster.nodes.values())
    expected = [f"{child} {line}" for child in range(24) for line in range(1, 51)]
    assert sorted(volume.read_file("/log").splitlines()) == sorted(expected)
    assert volume.read_file("/n") == "120\n" and volume.get_info("/log").uid == 0

    kept, *others = [child["id"] for child in children]
    cluster.cli("rm", *others)
    assert cluster.sh(kept, "stat -c %u:%g /data/n /data/log").split() == ["7:8", "0:0"]
    cluster.sh(kept, "mkfifo /lines; setsid sh -c 'while cat /lines; do :; done >>/data/open' >&- 2>&- &")
    (first,) = cluster.where(kept)
    cluster.cli("node", "drain", first)
    cluster.sh(kept, "echo moved >/lines")
    eventually(lambda: volume.read_file("/open") == "moved\n")

    (second,) = cluster.where(kept)
    cluster.nodes[second].kill()
    eventually(lambda: row(cluster, kept)["state"] == "stopped")
    assert cluster.json("fork", "mounting", "--rm", "--", "cat", "/data/n")[0]["stdout"] == "120\n"

    # It comes back with another folder, as it would if the filesystem were not mounted.
    (tmp_path / "empty").mkdir()
    cluster.nodes[second].settings["volumes_dir"] = tmp_path / "empty"
    cluster.nodes[second].start()
    cluster.wait_for(**{second: "incompatible"})
    cluster.delete_sandboxes()
    cluster.cli("destroy", file)
    assert Volume.destroy(volume.volume_id) and not list(tmp_path.glob("shared/*/[!.]*"))


def test_a_sandbox_is_not_moved_while_it_holds_a_lock(cluster):
    declare(cluster, 'volume "data"; snapshot "mounting" from="box" { mount "data" "/data"; }')
    (holder,) = cluster.fork("mounting")
    hold = "setsid flock /data/lock sh -c 'touch /held; until [ -e /release ]; do sleep 0.1; done' >&- 2>&- &"
    hold += " until [ -e /held ]; do sleep 0.1; done"
    cluster.sh(holder, hold)
    (node,) = cluster.where(holder)
    refused = cluster.cli("node", "drain", node, check=False)
    assert refused.returncode == 1 and f"{holder}: it has a lock on a file of a volume" in refused.stderr
    assert cluster.where(holder) == [node]

    # Its user may pause it all the same, and it then resumes only once the lock is free.
    (rival,) = cluster.fork("mounting")
    cluster.cli("pause", holder)
    cluster.sh(rival, hold)
    assert "another sandbox has held it" in cluster.cli("resume", holder, check=False).stderr
    cluster.cli("rm", rival)
    cluster.cli("resume", holder)
    cluster.sh(holder, "! flock --nonblock /data/lock true; (sleep 2; touch /release) >&- 2>&- &")
    (node,) = cluster.where(holder)
    cluster.cli("node", "drain", node)
    assert cluster.where(holder) not in ([], [node])


def test_no_volume_is_made_while_the_nodes_differ(cluster, tmp_path):
    odd = cluster.nodes["b"]
    odd.kill(signal.SIGTERM)
    del odd.settings["volumes_dir"]
    odd.start()
    cluster.wait_for(b="ready")
    assert "do not have the same --volumes-dir" in cluster.apply('volume "data"', check=False).stderr
    cluster.cli("node", "drain", "b")
    cluster.apply('volume "data"')
    assert list(tmp_path.glob("shared/*"))
    cluster.cli("node", "undrain", "b")
    assert "b: it does not see the shared volumes" in cluster.cli("node", "ls").stderr
