"""What moves between nodes through the bucket: disks and memory that stand on earlier ones, and only where they fit."""

import signal
from pathlib import Path

from harness import BINARY, eventually
from image_services import run
from sdk_support import busybox_image
from test_cluster import FILE, cluster, remembering, row, shared, tell  # noqa: F401

# ruff: noqa: F811

FEATURE = "sse4_2"


def layers(cluster):
    """Those in the cluster's part of the bucket that sandboxes wrote."""
    return {key for key in cluster.objects() if key.startswith("layers/private-")}


def move(cluster, sandbox):
    """By a pause on its node and a resume on another."""
    (name,) = cluster.where(sandbox)
    cluster.cli("node", "drain", name)
    cluster.cli("node", "undrain", name)
    assert cluster.where(sandbox) not in ([name], [])


def on_an_older_processor(folder):
    """The start of a command under which the processor is of the same model, and lacks a feature."""
    (folder / "cpuinfo").write_text(Path("/proc/cpuinfo").read_text().replace(f" {FEATURE}", ""))
    # Linux lets a container mount its /proc only where another has nothing mounted over it.
    (folder / "proc").mkdir()
    mounts = f"mount -t proc proc {folder}/proc && mount --bind {folder}/cpuinfo /proc/cpuinfo"
    return ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]


def test_forks_of_forks_keep_their_files_and_memory_from_node_to_node(cluster):
    sandbox, words = remembering(cluster, "0"), "0"
    look = "cd /tmp; stat -c '%n %i %h' *; cat * /www/index.html | md5sum"
    for generation in "123":
        cluster.sh(sandbox, f"cd /tmp; head -c 300000 /dev/urandom >{generation}; ln {generation} link{generation}")
        files, (parents_node,) = cluster.sh(sandbox, look), cluster.where(sandbox)
        children = cluster.fork(sandbox, 16)
        child = min({*children} - cluster.nodes[parents_node].guests())
        cluster.cli("rm", sandbox, *{*children} - {child})
        # The child now reads, on demand, layers that no snapshot names.
        cluster.cli("gc")
        sandbox, words = child, words + generation
        assert (tell(cluster, sandbox, generation), cluster.sh(sandbox, look)) == (words, files)
    for _ in range(2):
        move(cluster, sandbox)
        cluster.cli("gc")
        words += "m"
        assert (tell(cluster, sandbox, "m"), cluster.sh(sandbox, look)) == (words, files)


def test_gc_deletes_a_sandboxs_layers_once_nobody_can_read_them(cluster):
    cluster.cli("gc")
    before, sandbox = layers(cluster), remembering(cluster, "kept")
    cluster.sh(sandbox, "head -c 3000000 /dev/urandom >/file")
    checksum = cluster.sh(sandbox, "md5sum /file")
    move(cluster, sandbox)
    written = layers(cluster) - before
    cluster.cli("gc")
    assert written and written <= layers(cluster) and cluster.sh(sandbox, "md5sum /file") == checksum
    cluster.cli("rm", sandbox)
    eventually(lambda: cluster.cli("gc") and not layers(cluster) - before)

    sandbox = remembering(cluster, "published")
    cluster.sh(sandbox, "echo written >/file")
    cluster.cli("snapshot", sandbox, "--name", "shared")
    cluster.cli("publish", "shared")
    cluster.cli("rm", sandbox)
    cluster.cli("template", "rm", "shared")
    for _ in range(2):
        cluster.cli("gc")
    assert cluster.json("fork", "shared", "--rm", "--", "cat", "/file")[0]["stdout"] == "written\n"


def test_a_wide_fork_is_read_from_the_bucket_once(cluster):
    counted = "table ip counted { counter s3 {}; chain input { type filter hook input priority 0; %s; }; }"
    parent, size = remembering(cluster, "wide"), 16 << 20
    cluster.sh(parent, f"head -c {size // 2} /dev/urandom | tee /file | gzip -1 >/dev/shm/memory")
    digests = cluster.sh(parent, "md5sum /file /dev/shm/memory") + "\n"
    for host in cluster.hosts.values():
        run(*host.enter, "nft", counted % "tcp sport 9000 counter name s3")

    children = cluster.json("fork", parent, "--count", 24, "--", "md5sum", "/file", "/dev/shm/memory")
    assert [child["stdout"] for child in children] == [digests] * 24
    assert all(node.guests() for node in cluster.nodes.values())
    counters = [run(*host.enter, "nft", "list counter ip counted s3") for host in cluster.hosts.values()]
    for host in cluster.hosts.values():
        run(*host.enter, "nft", "delete table ip counted")
    *others, most = sorted(int(text.split("bytes")[1].split()[0]) for text in counters)
    assert size < most < 1.25 * size and sum(others) < size / 4, counters


def test_memory_starts_only_on_nodes_that_have_its_processors_features(cluster, tmp_path):
    older = cluster.nodes["c"]
    usual = older.command

    def restart(command):
        older.kill(signal.SIGTERM)
        older.command = command
        older.start()
        cluster.wait_for(c="ready")

    restart([*on_an_older_processor(tmp_path), *usual])
    parent = remembering(cluster, "newer")
    children = cluster.fork(parent, 32)
    assert [bool(node.guests()) for node in cluster.nodes.values()] == [True, True, False]
    cluster.cli("rm", *children)

    for name in "ab":
        cluster.cli("node", "drain", name)
    assert row(cluster, parent)["state"] == "paused"
    for verb in ("resume", "fork"):
        refusal = cluster.cli(verb, parent, check=False).stderr
        assert f"node c lacks the processor features {FEATURE}" in refusal, refusal
    (booted,) = cluster.fork(parent, 1, "--no-memory")
    assert cluster.where(booted) == ["c"]

    # What began on the older processor runs on the newer.
    cluster.sh(booted, "setsid sh /keeper </dev/null >/dev/null 2>&1 &")
    assert tell(cluster, booted, "older") == "older"
    for name in "ab":
        cluster.cli("node", "undrain", name)
    restart(usual)
    cluster.cli("resume", parent)
    assert [tell(cluster, sandbox) for sandbox in (booted, parent)] == ["older", "newer"]


def test_a_host_that_has_lost_a_feature_refuses_old_memory_and_builds_its_templates_again(new_server, tmp_path):
    server, text = new_server(), FILE.format(image=busybox_image(tmp_path / "image"))
    server.apply(text)
    sandbox = remembering(server, "newer")
    server.cli("pause", sandbox)
    server.shutdown()

    server.binary = tmp_path / "older"
    *start, script, name = on_an_older_processor(tmp_path)
    server.binary.write_text(f"#!/bin/sh\nexec {' '.join(start)} '{script}' {name} {BINARY} \"$@\"\n")
    server.binary.chmod(0o755)
    server.start()
    refusal = server.cli("resume", sandbox, check=False).stderr
    assert f"lacks the processor features {FEATURE}" in refusal and "--no-memory" in refusal, refusal
    assert row(server, sandbox)["state"] == "paused"
    server.apply(text)
    remembering(server, "older")
