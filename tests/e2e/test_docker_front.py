"""What only aenv's Docker front does: projects, refusals, restarts, and names as images."""

import json
import os
import signal
import stat

import httpx
import image_services
import pytest
from authoring import SMALL
from docker_support import front
from harness import eventually


@pytest.fixture
def engine(server):
    with front(server) as engine:
        yield engine


@pytest.mark.quick
def test_projects_are_kept_apart(server, busybox, registry):
    ours, theirs = server.project("docker-ours"), server.project("docker-theirs")
    server.cli("project", "grant", "--project", "docker-ours", "--host-port", registry.rpartition(":")[2])
    with front(ours) as own, front(theirs) as other:
        container = own("run", "-d", "--name=secret", busybox, "sleep", "600")
        made = own("commit", container, "private")
        command = own.py.api.exec_create(container, "true")["Id"]
        (sandbox,) = ours.json("ls")
        assert sandbox["labels"] == {"docker.id": container, "docker.name": "secret"}
        assert (other("ps", "-aq"), other("images", "-q"), theirs.json("ls")) == ("", "", [])
        for name in (container, "secret", sandbox["id"]):
            for route in ("GET json", "GET logs?stdout=1", "GET archive?path=/", "POST exec", "POST kill"):
                method, verb = route.split()
                assert other.http(method, f"/containers/{name}/{verb}").status_code == 404
        assert other.http("POST", f"/exec/{command}/start").status_code == 404
        templates = [row["name"] for row in ours.json("template", "ls")]
        for name in (made, "private", sandbox["id"], *templates, *(f"docker-ours/{it}" for it in templates)):
            assert other.http("POST", "/containers/create", json={"Image": name}).status_code in (400, 404), name
            assert other.http("DELETE", f"/images/{name}").status_code in (400, 404), name
        assert other.http("POST", f"/images/create?fromImage={busybox}").status_code == 403
        assert own.state("secret") == "running 0"
        assert theirs.api("GET", f"/proxy/{sandbox['id']}/80/").status_code == 403
        assert [stat.S_IMODE(path.stat().st_mode) for path in (own.socket, own.socket.parent)] == [0o600, 0o700]
        own.remove_containers()
        assert ours.json("ls") == []


def test_what_cannot_be_honoured_is_refused_by_name(engine, busybox, tmp_path):
    refused = {
        f"--volume={tmp_path}:/host": "Binds",
        "--volume=/anonymous": "Volumes",
        f"--mount=type=bind,src={tmp_path},dst=/host": "Mounts",
        "--privileged": "Privileged",
        "--cap-add=NET_ADMIN": "NET_ADMIN",
        "--cap-drop=ALL": "CapDrop",
        "--network=host": "NetworkMode",
        "--pid=host": "PidMode",
        "--tmpfs=/run": "Tmpfs",
        "--read-only": "ReadonlyRootfs",
        "--restart=always": "RestartPolicy",
        "--hostname=mine": "Hostname",
        "--gpus=all": "DeviceRequests",
        "--publish=53:53/udp": "53/udp",
        "--platform=linux/s390x": "s390x",
    }
    for flag, name in refused.items():
        done = engine.cli("run", flag, busybox, "true", check=False)
        assert done.returncode == 125 and "aenv does not support" in done.stderr and name in done.stderr, done.stderr
    assert "does not support Docker's volumes" in engine.cli("volume", "create", check=False).stderr
    for body in (b"{", b"[]", b'{"Cmd": 1}', b'{"HostConfig": 1}', b" " * (5 << 20)):
        assert engine.http("POST", "/containers/create", content=body).status_code == 400
    assert engine("ps", "-aq") == ""
    engine("pull", busybox)
    engine("tag", busybox, "mine")
    assert "tagged here" in engine.cli("build", "-", input="ARG BASE=mine\nFROM $BASE\n", check=False).stderr


def test_sys_admin_adds_no_power(engine, busybox):
    powers = ("sh", "-c", "grep Cap /proc/self/status; mount -t tmpfs none /tmp; unshare -U true; echo $?")
    plain = engine.cli("run", "--rm", busybox, *powers)
    asked = engine.cli("run", "--rm", "--cap-add=SYS_ADMIN", busybox, *powers)
    assert asked.stdout == plain.stdout and asked.stdout.endswith("\n1\n") and "mount: " in asked.stderr


def test_options_become_the_sandboxs(server, engine, busybox):
    engine("run", "-d", "--cpus=2.5", "--memory=100m", "--network=none", "--label=run=7", busybox, "sleep", "600")
    engine("run", "-d", busybox, "sleep", "600")
    limited, usual = server.json("ls")
    assert (limited["cpus"], limited["memory_mib"], limited["labels"]["run"]) == (3, 100, "7")
    assert server.api("GET", f"/sandboxes/{limited['id']}").json()["allowInternetAccess"] is False
    assert usual["memory_mib"] == 2048
    server.json("env", "--docker", "--memory=300MiB")
    engine("run", "-d", busybox, "sleep", "600")
    assert server.json("ls")[-1]["memory_mib"] == 300
    server.json("env", "--docker", "--memory=2GiB")


@pytest.mark.both
def test_a_name_is_an_image(team):
    team.apply(f'template "mine" {{ {SMALL}; env WHO="me"; write "/note" "from the template"; }}')
    with front(team) as engine:
        assert engine("images", "--format={{.Repository}}:{{.Tag}}") == "mine:latest"
        assert engine("run", "--name=kept", "mine", "sh", "-c", "echo $WHO; cat /note") == "me\nfrom the template"
        assert [(row["state"], row["memory_mib"]) for row in team.json("ls")] == [("paused", 128)]
        assert engine("start", "-a", "kept").startswith("me\n")
        assert engine("run", "--rm", "--memory=160m", "mine:latest", "echo", "resized") == "resized"
        assert "is declared by" in engine.cli("rmi", "-f", "mine", check=False).stderr


def test_containers_outlive_the_front_and_the_server(own_server, busybox):
    counts = "i=0; until test -e /go; do i=$((i + 1)); echo $i; sleep 0.01; done; echo last; exit 5"
    with front(own_server) as engine:
        engine("run", "-d", "--name=counts", busybox, "sh", "-c", counts)
        engine("run", "--name=ended", busybox, "sh", "-c", "echo once >>/runs; cat /runs")
        engine("run", "-d", "--name=web", "-p", "80", busybox, "httpd", "-f", "-h", "/etc")
        engine("commit", "ended", "saved")
        address = engine("port", "web", "80")
        os.kill(json.loads((engine.socket.parent / "front.json").read_text())["pid"], signal.SIGKILL)
        eventually(lambda: engine.cli("ps", check=False).returncode)
        assert own_server.json("env", "--docker")["DOCKER_HOST"] == engine.host
        own_server.kill()
        own_server.start()

        assert address.startswith("127.0.0.1:") and "alice" in httpx.get(f"http://{address}/passwd").text
        assert engine("start", "-a", "ended") == engine("run", "--rm", "saved") == "once\nonce"
        engine("exec", "-d", "counts", "touch", "/go")
        assert engine("wait", "counts") == "5"
        *numbers, last = engine("logs", "counts").split()
        assert (numbers, last) == ([str(number + 1) for number in range(len(numbers))], "last")

        own_server.cli("rm", "--label", "docker.name=web")
        assert engine("wait", "web") == "137"
        assert not image_services.answers(f"http://{address}")
        engine.remove_containers()
        own_server.cli("shutdown", env={"AENV_HOME": str(own_server.folder / "home")})
        assert not engine.socket.exists()
        own_server.wait()
