"""A disk that is full, guests that die, and what the operator sees of it all."""

import json
import re
import socket
from urllib.parse import urlsplit

import pytest
from authoring import SMALL, read
from harness import eventually

APP = f'template "app" {{ {SMALL}; }}\n'


def metrics(server):
    text = server.api("GET", "/metrics", headers={"X-API-Key": server.admin_key}).raise_for_status().text
    return {name: float(value) for name, value in re.findall(r"^(aenv_\S+) (\S+)$", text, re.MULTILINE)}


@pytest.fixture
def small_disk(server, tmp_path):
    disk, image = tmp_path / "disk", tmp_path / "image"
    server.host(f"mkdir {disk}; mke2fs -qt ext4 -m0 {image} 1G; mount -o loop {image} {disk}")
    yield disk
    server.host(f"umount {disk}; rm {image}")


@pytest.mark.alone  # Beside other writers, the filler can outrun the writing out of what the sandbox has written.
@pytest.mark.parametrize("room", ["0", "12M"])
def test_a_full_disk_fails_a_build_a_pause_and_a_snapshot_and_harms_nothing(small_disk, new_server, room):
    server = new_server(home=small_disk / "home")
    server.apply(APP)
    (sandbox,) = server.fork("app")
    server.sh(sandbox, "echo early >/early")
    server.cli("snapshot", sandbox, "--name", "earlier")
    fill_memory = "head -c 24M /dev/urandom >/dev/shm/data"
    digest = server.sh(sandbox, f"{fill_memory}; head -c 24M /dev/urandom >/data; sha256sum </data")
    server.file.write_text(APP + f'snapshot "built" from="app" {{ run "{fill_memory}"; }}')
    calls = [["snapshot", sandbox, "--name", "later"], ["apply", server.file], ["pause", sandbox]]

    server.host(f"cd {small_disk}; head -c {room} /dev/zero >room; cat /dev/zero >filler || true; sync -f .")
    server.host(f"cd {small_disk}; cat /dev/zero >>filler || true; rm room; sync -f .")
    for call in calls:
        refusal = server.cli(*call, check=False)
        assert refusal.returncode == 1 and "make room" in " ".join(refusal.stderr.replace("│", "").split()), refusal
        assert server.sh(sandbox, "dd if=/data iflag=direct bs=1M status=none | sha256sum") == digest
    assert "No space left on device" in server.sh(sandbox, "head -c 1M /dev/zero 2>&1 >/more || true")

    server.host(f"rm {small_disk}/filler")
    eventually(lambda: not server.sh(sandbox, "head -c 1M /dev/zero 2>&1 >/more || true"))
    for call in calls:
        server.cli(*call)
    server.cli("resume", sandbox)
    assert server.sh(sandbox, "sha256sum </data") == digest
    assert read(server, "earlier", "/early") == ["early"]
    assert server.sh(server.fork("later")[0], "sha256sum </data") == digest


@pytest.mark.quick
@pytest.mark.parametrize(("signal", "cause"), [("KILL", "killed by signal 9"), ("STOP", "it hung")])
def test_a_sandbox_that_dies_or_hangs_is_reported_and_cleared_away(new_server, signal, cause):
    server = new_server(hang_timeout="3s")
    server.apply(APP)
    victim, sibling = server.fork("app", 2)
    server.host(f"kill -{signal} $(cat $(find /sys/fs/cgroup/ -path '*/{victim}/cgroup.procs') | sort -u)")
    eventually(lambda: [row for row in server.json("ls") if cause in (row["cause"] or "")])
    assert cause in server.cli("exec", victim, "true", check=False).stderr
    assert server.host(f"find /sys/fs/cgroup/ -name {victim}") == ""
    assert server.sh(sibling, "echo well") == "well"
    assert metrics(server)["aenv_deaths_total"] == 1
    server.cli("rm", victim)
    assert cause in server.cli("logs", victim).stdout


@pytest.mark.both
def test_no_guest_notices_that_the_block_server_is_killed(example):
    (sandbox,) = example.fork("snap")
    example.sh(sandbox, "echo unsealed >/file; sync")
    both = f"$(grep -laP 'internal\\0block\\0{example.home}/' /proc/[0-9]*/cmdline | cut -d/ -f3)"
    # The keeper has one thread, and the server many.
    servers = f"for pid in {both}; do grep -q '^Threads:.1$' /proc/$pid/status || echo $pid; done"
    (killed,) = example.host(servers).split()
    example.host(f"kill -9 {killed}")

    unread = "dd if=/usr/bin/dpkg-query iflag=direct bs=64k status=none | head -c 4 | tail -c 3"
    assert example.sh(sandbox, f"{unread}; echo; echo more >>/file; sync") == "ELF"
    (child,) = example.fork(sandbox)
    assert example.sh(child, "cat /file") == "unsealed\nmore"
    assert json.loads(example.sh(child, "notes list")) == ["written before the snapshot"]
    assert example.host(servers).split() not in ([], [killed])


@pytest.mark.quick
def test_logs_show_events_and_output_and_metrics_count_them(new_server):
    server = new_server(log="aenv=debug")
    text = f'template "app" {{ {SMALL}; run "touch /a"; start "echo serving; exec sleep infinity"; }}\n'
    server.apply(text + text.replace('"app"', '"twin"') + 'pool "spares" from="app" warm=1')
    eventually(lambda: server.json("status")["pools"][0]["ready"])
    warm, _ = server.fork("app", 2)
    server.cli("exec", warm, "sh", "-c", "echo oops >&2; exit 3", check=False)
    paused = server.api("POST", f"/sandboxes/{warm}/pause", headers={"X-Request-Id": "my-request"})
    assert paused.headers["X-Request-Id"] == "my-request"
    assert re.search(rf"id=my-request .* sandbox={warm} state=paused", server.log())

    counted = metrics(server)
    assert counted['aenv_sandboxes{project="default",state="paused"}'] == 1
    assert counted['aenv_phase_seconds_count{phase="creating"}'] == 2
    assert counted['aenv_phase_seconds_sum{phase="pausing"}'] > 0
    for cache in ("pool", "step"):
        assert [counted[f'aenv_lookups_total{{cache="{cache}",outcome="{it}"}}'] for it in ("hit", "miss")] == [1, 1]
    assert server.project("nosy").api("GET", "/metrics").status_code == 403
    assert metrics(server)['aenv_requests_total{status="403"}'] == 1

    server.kill()
    server.start()
    server.cli("resume", warm)
    logs = server.json("logs", warm)
    assert " ".join(event["state"] for event in logs["events"]) == "creating running pausing paused resuming running"
    shown = [(command["status"], command["output"]) for command in logs["commands"]]
    assert ("exit status 3", "oops\n") in shown and ("running", "serving\n") in shown
    server.cli("timeout", warm, "1")
    eventually(lambda: "stopped: its time was up" in server.cli("logs", warm).stdout)


def test_bodies_headers_and_counts_have_limits(example):
    def status_of(head):
        address = urlsplit(example.url)
        with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\n" + head + b"\r\n")
            return int(connection.recv(12).split()[1])

    assert [status_of(b"a: b\r\n" * count) for count in (100, 101)] == [204, 431]
    assert [status_of(b"a: " + b"b" * size + b"\r\n") for size in (60_000, 70_000)] == [204, 431]
    assert example.api("POST", "/aenv/v1/fork", content=b" " * (2**21 + 1)).status_code == 413
    for path, body in [("fork", {"source": "py"}), ("warm", {"names": ["py"]})]:
        assert "10000" in example.api("POST", f"/aenv/v1/{path}", json=body | {"count": 10_001}).text
