"""One project cannot fill the home's disk, and so stop the others."""

import hashlib

import pytest
from authoring import SMALL
from harness import eventually
from test_operations import small_disk  # noqa: F401

FILE = f"""
volume "data"
template "app" {{ {SMALL}; mount "data" "/data"; }}
"""
REFUSAL = "holds more than its share"
MIB = 1 << 20


def upload(project, content):
    return project.api("PUT", f"/aenv/v1/blobs/{hashlib.sha256(content).hexdigest()}", content=content)


def free_mib(server):
    """Above the reserve."""
    return int(server.host(f"sync -f {server.home}; df --output=avail -BM {server.home}").split()[1][:-1]) - 256


@pytest.mark.quick
def test_a_project_past_its_share_stores_no_more_and_the_others_go_on(small_disk, new_server):  # noqa: F811
    server = new_server(home=small_disk / "home", volume_size="4GiB")
    greedy = server.project("greedy")
    greedy.apply(FILE)
    idle, writer = greedy.fork("app", 2)
    # That is more than nine times what is left, but nobody else is there.
    greedy.sh(writer, f"dd if=/dev/zero of=/data/big bs=1M count={free_mib(server) - 60} conv=fsync status=none")
    assert upload(greedy, b"alone").status_code == 204

    modest = server.project("modest")
    eventually(lambda: upload(greedy, b"more").status_code == 429)
    assert "MiB in volumes" in upload(greedy, b"more").text
    for call in [["snapshot", idle], ["pause", idle], ["fork", idle], ["fork", "app"]]:
        assert REFUSAL in " ".join(greedy.cli(*call, check=False).stderr.replace("│", "").split()), call
    assert greedy.api("POST", "/volumes", json={"name": "another"}).status_code == 429
    volume = greedy.api("GET", "/volumes/data").json()
    token = {"Authorization": f"Bearer {volume['token']}"}
    content = f"/volumecontent/{volume['volumeID']}"
    assert greedy.api("PUT", f"{content}/file?path=/new", headers=token, content="x").status_code == 429

    assert upload(modest, bytes(MIB)).status_code == upload(server, bytes(MIB)).status_code == 204
    modest.apply(f'template "app" {{ {SMALL}; }}')
    modest.cli("snapshot", modest.fork("app")[0])

    write = "while dd if=/dev/zero bs=1M count=1 conv=fsync status=none >>/own; do sleep 0.1; done"
    assert greedy.cli("exec", writer, "sh", "-c", write, check=False).returncode == 125
    rows = eventually(lambda: [row for row in greedy.json("ls") if REFUSAL in (row["cause"] or "")])
    assert [(row["id"], row["state"]) for row in rows] == [(writer, "paused")]
    assert greedy.sh(idle, "echo well") == "well"
    assert free_mib(server) > 10 and upload(server.project("late"), b"some").status_code == 204

    greedy.api("DELETE", f"{content}/path?path=/big", headers=token).raise_for_status()
    eventually(lambda: free_mib(server) and upload(greedy, b"more").status_code == 204)
    greedy.cli("resume", writer)
    assert int(greedy.sh(writer, "stat -c %s /own")) > 4 * MIB


def test_uploads_count_and_stop_short_of_the_reserve(small_disk, new_server):  # noqa: F811
    server = new_server(home=small_disk / "home")
    greedy, modest = server.project("greedy"), server.project("modest")
    server.host(f"fallocate -l {free_mib(server) - 80}M {small_disk}/filler")
    for index in range(100):
        if not upload(greedy, bytes([index]) * MIB).is_success:
            break
    assert index > 65 and REFUSAL in upload(greedy, b"more").text
    assert free_mib(server) > 0 and upload(modest, b"some").status_code == 204


def test_a_groups_shared_volume_counts_and_cannot_take_the_reserve(small_disk, new_server, busybox, registry):  # noqa: F811
    server = new_server(home=small_disk / "home")
    greedy, modest = server.project("greedy"), server.project("modest")
    assert upload(modest, b"here").status_code == 204
    server.cli("project", "grant", "--project", "greedy", "--host-port", registry.rpartition(":")[2])
    service = f'{{image: "{busybox}", command: sleep 9999, volumes: ["data:/data"]}}'
    compose = f"services: {{main: {service}, other: {service}}}\nvolumes: {{data: }}\n"
    (greedy.file.parent / "compose.yaml").write_text(compose)
    greedy.apply('group "pair" compose="compose.yaml"')
    (writer,) = greedy.fork("pair")
    write = "while dd if=/dev/zero bs=1M count=4 status=none >>/data/big; do sleep 0.1; done"
    assert greedy.cli("exec", writer, "sh", "-c", write, check=False).returncode != 0
    eventually(lambda: [row for row in greedy.json("ls") if row["state"] == "paused"])
    assert free_mib(server) > -64 and upload(greedy, b"more").status_code == 429
