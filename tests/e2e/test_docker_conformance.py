"""One suite for Docker's command line and docker-py. Each test runs against aenv, and against Debian's dockerd."""

import io
import json
import socket
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import docker.errors
import httpx
import image_services
import pytest
from docker_support import Engine, front
from harness import eventually
from image_tools import member, tar

WAITS = ("sh", "-c", 'trap "exit 7" TERM; echo up; while :; do sleep 0.05; done')


@pytest.fixture(scope="module")
def image(layout, registry):
    flags = ["--config.cmd=echo", "--config.cmd=from the image", "--config.env=COLOUR=red", "--config.env=PATH=/bin"]
    layout.configure("busybox", "--tag=conformance", "--config.workingdir=/tmp", *flags)
    return layout.push("conformance", registry)


@pytest.fixture(scope="module", params=["aenv", "dockerd"])
def running_engine(request, shared_server, tmp_path_factory, image):
    folder = tmp_path_factory.mktemp("engine")
    if request.param == "aenv":
        with front(shared_server) as engine:
            engine("pull", image)
            yield engine
    else:
        with image_services.docker(folder) as host:
            engine = Engine({"DOCKER_HOST": host}, folder)
            engine("pull", image)
            yield engine


@pytest.fixture
def engine(running_engine):
    yield running_engine
    running_engine.remove_containers()


@pytest.fixture
def box(engine, image):
    """A running container, which exits with 7 at SIGTERM."""
    engine("run", "-d", "--name=box", "-e", "OWN=1", image, *WAITS)
    eventually(lambda: engine("logs", "box").startswith("up"))
    return "box"


@pytest.mark.quick
def test_run_gives_both_outputs_and_the_exit_code(engine, image):
    done = engine.cli("run", "--rm", image, "sh", "-c", "echo out; echo err >&2; exit 3", check=False)
    assert (done.stdout, done.stderr, done.returncode) == ("out\n", "err\n", 3)
    assert engine("ps", "-aq") == ""
    assert engine.py.containers.run(image, remove=True) == b"from the image\n"
    with pytest.raises(docker.errors.ContainerError) as failure:
        engine.py.containers.run(image, ["sh", "-c", "echo why >&2; exit 4"])
    assert (failure.value.exit_status, failure.value.stderr) == (4, b"why\n")


def test_a_containers_settings_go_over_its_images(engine, image):
    show = ("sh", "-c", 'echo "$COLOUR $MORE $(id -u):$(id -g) $PWD"')
    assert engine("run", "--rm", image, *show) == "red  0:0 /tmp"
    flags = ("-e", "COLOUR=a=b", "-e", "MORE=it's $x", "-u", "alice", "-w", "/new/folder")
    assert engine("run", "--rm", *flags, image, *show) == "a=b it's $x 1234:1235 /new/folder"
    assert engine("run", "--rm", "--entrypoint=echo", image) == ""
    assert engine("run", "--rm", "--entrypoint=echo", image, "a  b") == "a  b"
    assert engine("run", "--rm", "--cap-add=SYS_ADMIN", "--init", "--network=none", image) == "from the image"


@pytest.mark.parametrize(("program", "code"), [("absent", 127), ("/bin/absent", 127), ("/etc/passwd", 126)])
def test_a_command_that_cannot_start(engine, image, program, code):
    assert engine.cli("run", "--name=failed", image, program, check=False).returncode == code
    assert engine.state("failed") == f"created {code}"
    assert engine.cli("run", "--rm", "-u", "nobody-here", image, check=False).returncode == 125
    eventually(lambda: engine("ps", "-a", "--format={{.Names}}") == "failed")


def test_input_and_output_pass_byte_for_byte(engine, image, box):
    data = bytes(range(256)) * 8192
    assert engine.cli("run", "--rm", "-i", image, "cat", input=data, text=False).stdout == data
    assert engine.cli("exec", "-i", box, "cat", input=data, text=False).stdout == data
    assert engine("exec", box, "cat", input="not attached") == ""


def test_terminals(engine, image, box):
    script = ("sh", "-c", "test -t 0 && echo out; echo err >&2")
    assert engine.cli("run", "--rm", "-t", image, *script, text=False).stdout == b"out\r\nerr\r\n"
    assert engine.cli("exec", "-t", box, *script, text=False).stdout == b"out\r\nerr\r\n"
    api = engine.py.api
    command = ["sh", "-c", 'echo ready; read -r word; echo "$word $(stty size)"']
    shell = api.exec_create(box, command, stdin=True, tty=True)
    with api.exec_start(shell, tty=True, socket=True) as stream:
        assert stream.readline() == b"ready\r\n"
        api.exec_resize(shell, height=33, width=101)
        stream._sock.sendall(b"size\n")
        assert stream.readall().endswith(b"size 33 101\r\n")


def test_exec(engine, box):
    script = 'echo "$OWN $COLOUR $(id -un) $PWD"; echo err >&2; exit 9'
    done = engine.cli("exec", "-e", "COLOUR=blue", "-u", "alice", "-w", "/etc", box, "sh", "-c", script, check=False)
    assert (done.stdout, done.stderr, done.returncode) == ("1 blue alice /etc\n", "err\n", 9)
    container = engine.py.containers.get(box)
    assert container.exec_run(["sh", "-c", script], demux=True) == (9, (b"1 red root /tmp\n", b"err\n"))
    assert container.exec_run("absent").exit_code == 126
    assert container.exec_run(["sh", "-c", "kill -9 $$"]).exit_code == 137
    engine("exec", "-d", box, "sh", "-c", "sleep 0.2; touch /later")
    eventually(lambda: container.exec_run("test -e /later").exit_code == 0)


def test_no_output_is_lost_by_many_commands_at_once(engine, box):
    container = engine.py.containers.get(box)
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda number: container.exec_run(f"echo {number}"), range(48)))
    assert outputs == [(0, b"%d\n" % number) for number in range(48)]


def test_a_command_ends_with_its_container(engine, box):
    api = engine.py.api
    command = api.exec_create(box, ["sh", "-c", "echo began; sleep 600"])
    output = api.exec_start(command, stream=True)
    assert next(output) == b"began\n"
    assert api.exec_inspect(command)["Running"] and api.exec_inspect(command)["ExitCode"] is None
    engine("kill", box)
    assert list(output) == []
    eventually(lambda: api.exec_inspect(command)["ExitCode"] == 137)


def test_a_stopped_container_keeps_its_files_and_its_log(engine, box, tmp_path):
    engine("exec", box, "sh", "-c", "echo kept >/note; sleep 600 >/dev/null 2>&1 &")
    engine("stop", box)
    assert (engine.state(box), engine("wait", box), engine("ps", "-q")) == ("exited 7", "7", "")
    engine("cp", f"{box}:/note", tmp_path)
    assert (tmp_path / "note").read_text() == "kept\n"
    engine("start", box)
    assert (engine.state(box), engine("exec", box, "cat", "/note")) == ("running 0", "kept")
    assert "600" not in engine("exec", box, "ps", "-o", "args")
    eventually(lambda: engine("logs", box) == "up\nup")
    engine("restart", box)
    engine("kill", box)
    assert engine.state(box) == "exited 137"


def test_stop_kills_what_ignores_it(engine, image):
    engine("run", "-d", "--name=deaf", image, "sh", "-c", "trap '' TERM; echo up; while :; do sleep 1; done")
    eventually(lambda: engine("logs", "deaf"))
    engine("stop", "-t", "1", "deaf")
    assert engine.state("deaf") == "exited 137"


def test_pause_keeps_processes(engine, box):
    api = engine.py.api
    command = api.exec_create(box, ["sh", "-c", "echo began; until test -e /go; do sleep 0.05; done; echo ended"])
    output = api.exec_start(command, stream=True)
    assert next(output) == b"began\n"
    engine("pause", box)
    assert engine.state(box) == "paused 0" and "(Paused)" in engine("ps")
    assert engine.http("POST", f"/containers/{box}/exec", json={"Cmd": ["true"]}).status_code == 409
    engine("unpause", box)
    engine("exec", box, "touch", "/go")
    assert list(output) == [b"ended\n"]
    engine("kill", "-s", "TERM", box)
    assert (engine("wait", box), engine("logs", box)) == ("7", "up")


def test_logs(engine, image):
    script = "seq 5; echo err >&2; until test -e /go; do sleep 0.05; done; echo last"
    container = engine.py.containers.run(image, ["sh", "-c", script], detach=True)
    eventually(lambda: container.logs(stdout=False) == b"err\n" and container.logs(stderr=False).endswith(b"5\n"))
    following = container.logs(stderr=False, stream=True, follow=True)
    container.exec_run("touch /go")
    assert list(following) == [b"1\n", b"2\n", b"3\n", b"4\n", b"5\n", b"last\n"]
    assert container.wait()["StatusCode"] == 0
    assert engine("logs", "--tail=1", container.id) == "last"
    stamp, line = engine("logs", "--tail=1", "--timestamps", container.id).split()
    assert (len(stamp), stamp[-1], line) == (30, "Z", "last")


def test_cp(engine, box, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/a b").write_text("text")
    (tmp_path / "in/deep/a b").chmod(0o750)
    (tmp_path / "in/link").symlink_to("deep/a b")
    engine("cp", tmp_path / "in", f"{box}:/renamed")
    engine("cp", f"{tmp_path}/in/.", f"{box}:/root")
    assert engine("exec", box, "cat", "/renamed/link", "/root/link") == "texttext"
    for source, destination in [("/renamed", "whole"), ("renamed/.", "contents")]:
        engine("cp", f"{box}:{source}", tmp_path / destination)
        assert str((tmp_path / destination / "link").readlink()) == "deep/a b"
        assert (tmp_path / destination / "deep/a b").stat().st_mode & 0o777 == 0o750
    engine("cp", f"{box}:/renamed/link", tmp_path / "link")
    engine("cp", "-L", f"{box}:/renamed/link", tmp_path / "followed")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "followed").read_text() == "text"


def test_archives_reach_a_container_before_it_starts(engine, image):
    container = engine.py.containers.create(image, ["stat", "-c", "%u:%g %a %s", "/tmp/given"])
    container.put_archive("/tmp", tar([member("given", b"12345", uid=42, gid=43, mode=0o640)]))
    chunks, stat = container.get_archive("/tmp/given")
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
        assert archive.extractfile("given").read() == b"12345"
    assert (stat["name"], stat["size"], stat["mode"]) == ("given", 5, 0o640)
    assert engine.state(container.id) == "created 0"
    assert engine("start", "-a", container.id) == "42:43 640 5"


def test_lists_and_labels(engine, image, box):
    first = engine("create", "--name=first", "--label=run=1", "--label=kind=x", image)
    engine("run", "--name=second", "--label=run=2", image)

    def names(*filters):
        return engine("ps", "-a", "--format={{.Names}}", *(f"--filter={it}" for it in filters)).split()

    assert names() == names(f"ancestor={image}") == ["second", "first", "box"]
    assert (names("label=run"), names("label=run", "label=kind=x")) == (["second", "first"], ["first"])
    assert (names("status=exited"), names("name=^b"), names(f"id={first[:8]}")) == (["second"], ["box"], ["first"])
    assert [it.name for it in engine.py.containers.list()] == ["box"]
    engine("rename", first[:12], "third")
    found = engine.py.containers.get("third")
    assert (found.id, found.labels, found.image.tags) == (first, {"run": "1", "kind": "x"}, [f"{image}:latest"])
    assert (found.attrs["Config"]["Cmd"], found.attrs["Config"]["Entrypoint"]) == (["echo", "from the image"], None)


def test_a_memory_limit_holds(engine, image):
    eat = ("dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1")
    assert engine.cli("run", "--memory=64m", "--memory-swap=64m", image, *eat, check=False).returncode == 137
    assert engine.cli("run", "--memory=400m", "--cpus=1", image, *eat).returncode == 0


def test_published_ports(engine, image):
    fixed = image_services.free_address()
    serve = ("sh", "-c", "echo served >index.html; exec httpd -f -p 80")
    engine("run", "-d", "--name=web", "-p", f"{fixed}:80", "-p", "127.0.0.1::80", image, *serve)
    addresses = engine("port", "web", "80").split()
    assert len(addresses) == 2 and fixed in addresses
    for address in addresses:
        eventually(lambda address=address: image_services.answers(f"http://{address}"))
        assert httpx.get(f"http://{address}").text == "served\n"
    assert engine.cli("run", "-d", "-p", f"{fixed}:80", image, check=False).returncode == 125
    engine("kill", "web")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(fixed.partition(":")[2])))


def test_commit_tag_and_remove(engine, image):
    engine("run", "--name=maker", "-e", "MADE=here", image, "sh", "-c", 'test -e /made && echo "$MADE"; touch /made')
    made = engine("commit", "maker", "team/made:1")
    engine("tag", "team/made:1", "other")
    assert engine("run", "--name=user", "other") == "here"
    assert sorted(engine.py.images.get(made[7:19]).tags) == ["other:latest", "team/made:1"]
    assert [it.id for it in engine.py.images.list("team/*")] == [made]
    assert engine("rmi", "team/made:1") == "Untagged: team/made:1"
    assert engine.http("DELETE", "/images/other").status_code == 409
    engine("rm", "user")
    assert f"Deleted: {made}" in engine("rmi", "other")
    with pytest.raises(docker.errors.ImageNotFound):
        engine.py.images.get(made)


def test_pull(engine, layout, registry):
    layout.configure("busybox", "--tag=pulled", "--config.entrypoint=echo", "--config.user=alice")
    reference = layout.push("pulled", registry, name="some/pulled:v1")
    assert engine.cli("inspect", reference, check=False).returncode == 1
    assert engine("run", "--rm", reference, "pulled on use") == "pulled on use"
    pulled = engine.py.images.pull(reference)
    config = pulled.attrs["Config"]
    assert (pulled.tags, config["User"], config["Entrypoint"]) == ([reference], "alice", ["echo"])
    assert json.loads(engine("inspect", reference))[0]["Id"] == pulled.id
    assert reference in engine("images", "--format={{.Repository}}:{{.Tag}}").split()
    engine("rmi", reference)
    assert engine.http("GET", f"/images/{reference}/json").status_code == 404
    with pytest.raises(docker.errors.NotFound):
        engine.py.images.pull(f"{registry}/absent")


@pytest.mark.slow
def test_build(engine, image, tmp_path):
    (tmp_path / "word").write_text("copied")
    stages = f"FROM {image} AS maker\nARG MORE\nCOPY word /\nRUN echo $(cat /word) $MORE >/made\n"
    (tmp_path / "Dockerfile").write_text(f'{stages}FROM {image}\nCOPY --from=maker /made /\nCMD ["cat", "/made"]\n')
    built = engine("build", "-q", "-t", "built", "--build-arg=MORE=and more", tmp_path)
    assert engine("run", "--rm", "built") == engine("run", "--rm", built) == "copied and more"
    assert engine("build", "-q", "--build-arg=MORE=and more", tmp_path) == built
    first, _ = engine.py.images.build(path=str(tmp_path), target="maker", labels={"a": "b"}, forcerm=True)
    assert (first.labels, engine("run", "--rm", first.id, "cat", "/word")) == ({"a": "b"}, "copied")
    with pytest.raises(docker.errors.BuildError):
        engine.py.images.build(fileobj=io.BytesIO(f"FROM {image}\nRUN false\n".encode()), forcerm=True)


def test_an_interrupted_client_signals_its_container(engine, image):
    command = ["docker", "run", "--rm", image, *WAITS]
    with subprocess.Popen(command, env=engine.env, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline() == "up\n"
        client.terminate()
        assert client.wait(60) == 7


def test_bad_input_gets_dockers_statuses(engine, image, box):
    engine("create", "--name=idle", image)
    expected = [
        (404, "GET /containers/absent/json", None),
        (404, "POST /containers/absent/start", None),
        (404, "DELETE /containers/absent", None),
        (404, "GET /exec/absent/json", None),
        (404, "POST /exec/absent/start", {}),
        (404, "GET /images/absent/json", None),
        (404, "DELETE /images/absent", None),
        (404, "POST /images/absent/tag?repo=other", None),
        (404, "POST /commit?container=absent", {}),
        (404, "GET /no/such/route", None),
        (404, "POST /containers/create", {"Image": "absent"}),
        (400, "POST /containers/create", {}),
        (400, "POST /containers/create", {"Image": "Not A Reference"}),
        (400, "POST /containers/create?name=a%20b", {"Image": image}),
        (400, "POST /containers/create", {"Image": image, "WorkingDir": "relative"}),
        (400, "POST /containers/create", {"Image": image, "Env": ["=1"]}),
        (400, "POST /containers/create", {"Image": image, "StopSignal": "SIGNOTHING"}),
        (400, "POST /containers/create", {"Image": image, "HostConfig": {"Memory": 1}}),
        (400, "POST /containers/create", {"Image": image, "HostConfig": {"PortBindings": {"80": [{"HostPort": "x"}]}}}),
        (409, "POST /containers/create?name=box", {"Image": image}),
        (409, "POST /containers/idle/rename?name=box", None),
        (304, "POST /containers/box/start", None),
        (304, "POST /containers/idle/stop", None),
        (409, "POST /containers/idle/kill", None),
        (409, "POST /containers/idle/pause", None),
        (500, "POST /containers/box/unpause", None),
        (400, "POST /containers/box/kill?signal=NOTHING", None),
        (409, "DELETE /containers/box", None),
        (409, "POST /containers/idle/exec", {"Cmd": ["true"]}),
        (400, "POST /containers/box/exec", {"Cmd": []}),
        (400, "GET /containers/box/logs", None),
        (400, "GET /containers/json?filters=%7B%22odd%22:[%22x%22]%7D", None),
        (400, "GET /containers/box/archive", None),
        (404, "GET /containers/box/archive?path=/absent", None),
        (404, "PUT /containers/box/archive?path=/absent", None),
    ]
    answers = [(engine.http(*route.split(), json=body).status_code, route, body) for _, route, body in expected]
    assert answers == expected
