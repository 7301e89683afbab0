"""Dockerfiles, built by a real BuildKit."""

import base64
import contextlib
import hashlib
import json
import random

import httpx
import image_services
import pytest
from harness import Server, eventually
from image_fixtures import PASSWORD
from image_tools import failure, start


@pytest.fixture(scope="module", params=["sandbox", "docker", "buildkitd"])
def running_builder(request, tmp_path_factory, private_registry):
    folder = tmp_path_factory.mktemp("builder")
    auth = base64.b64encode(f"alice:{PASSWORD}".encode()).decode()
    (folder / "docker.json").write_text(json.dumps({"auths": {private_registry: {"auth": auth}}}))
    with contextlib.ExitStack() as stack:
        settings = {}
        if request.param != "sandbox":
            setting = "docker_host" if request.param == "docker" else "buildkit_host"
            settings[setting] = stack.enter_context(getattr(image_services, request.param)(folder))
        server = Server(docker_config=folder / "docker.json", **settings)
        try:
            yield server.start()
        finally:
            server.close()


@pytest.fixture
def builder(running_builder):
    yield running_builder
    running_builder.delete_sandboxes()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.quick
def test_a_multi_stage_dockerfile_builds_and_starts(builder, busybox, tmp_path):
    dockerfile = f"""
        FROM {busybox} AS maker
        ARG GREETING=unset
        RUN echo "$GREETING" > /made && echo only-here > /scratchwork && echo "a line of the $GREETING log"
        FROM {busybox}
        COPY --from=maker /made /made
        COPY a b c /dest/
        COPY . /all
        ENV COLOUR=green
        WORKDIR /dest
        USER alice
    """
    files = {"Dockerfile": dockerfile, "a": "1", "b": "2", "c": "3", "empty": "", "d.txt": "", "secret.key": "no"}
    write(tmp_path, files | {"d/kept": "4", "d/left": "no", ".dockerignore": "*.key\nd\n!d/kept\n"})
    large = random.Random(1).randbytes(6_000_001)
    (tmp_path / "large").write_bytes(large)
    (tmp_path / "link").symlink_to("a")
    (tmp_path / "b").chmod(0o751)

    built = builder.cli("build", tmp_path, "--name", "staged", "--build-arg", "GREETING=hello")
    assert "a line of the hello log" in built.stderr
    sandbox = start(builder, "staged")
    assert builder.sh(sandbox, "id -un; pwd; echo $COLOUR; cat /made a c").split() == [
        *("alice", "/dest", "green", "hello", "13")
    ]
    assert builder.sh(sandbox, "cd /all; test ! -e /scratchwork; find . ! -type d | sort | xargs").split() == [
        f"./{name}"
        for name in (".dockerignore", "Dockerfile", "a", "b", "c", "d.txt", "d/kept", "empty", "large", "link")
    ]
    assert builder.sh(sandbox, "stat -c '%a %s' b; readlink /all/link") == "751 1\na"
    assert builder.sh(sandbox, "sha256sum < /all/large").split()[0] == hashlib.sha256(large).hexdigest()

    builder.cli("build", tmp_path, "--name", "maker", "--target", "maker")
    assert builder.sh(start(builder, "maker"), "cat /made /scratchwork") == "unset\nonly-here"


def test_an_edit_or_a_rerun_builds_again(builder, busybox):
    dockerfile = f"FROM {busybox}\nCOPY note /\nRUN cat /proc/sys/kernel/random/uuid > /run-id"
    text = 'template "noted" { from dockerfile="app/Dockerfile"; }'

    def applied(note, *flags):
        write(builder.folder / "app", {"Dockerfile": dockerfile, "note": note})
        builder.apply(text, *flags)
        return builder.sh(start(builder, "noted"), "cat /note /run-id").split()

    first, edited = applied("one\n"), applied("two\n")
    assert (first[0], edited[0]) == ("one", "two")
    assert applied("two\n") == edited
    assert applied("two\n", "--rerun", "noted")[1] != edited[1]


def test_a_failing_run_shows_its_line_and_its_output(builder, busybox, tmp_path):
    write(
        tmp_path, {"Dockerfile": f"FROM {busybox}\n\nRUN true\nRUN echo $((6 * 7)) things; \\\n  ls /absent\nRUN true"}
    )
    error = failure(builder, "build", tmp_path, "--name", "failing")
    for expected in (
        "line 4",
        "4 | RUN echo",
        "5 |   ls /absent",
        "exit code: 1",
        "42 things",
        "/absent: No such file",
    ):
        assert expected in error


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("FORM x", ["line 2", "unknown instruction"]),
        ("COPY absent /", ["2 | COPY absent /", "not found"]),
        ("FROM {}:absent", ["busybox:absent", "not found"]),
    ],
)
def test_a_wrong_dockerfile_is_explained(builder, busybox, tmp_path, rest, words):
    write(tmp_path, {"Dockerfile": f"FROM {busybox}\n{rest.format(busybox)}\n"})
    error = failure(builder, "build", tmp_path, "--name", "wrong")
    assert all(word in error.replace("Not Found", "not found") for word in words), error


def test_buildkit_logs_in_with_dockers_credentials(builder, layout, registry, private_registry, tmp_path):
    with layout.edit("busybox", "private-base") as root:
        (root / "private").write_text("yes")
    layout.push("private-base", registry)
    write(tmp_path, {"Dockerfile": f"FROM {private_registry}/private-base\nRUN cp /private /seen"})
    builder.cli("build", tmp_path, "--name", "private")
    assert builder.sh(start(builder, "private"), "cat /seen") == "yes"
    if "docker_host" in builder.settings:
        with httpx.Client(transport=httpx.HTTPTransport(uds=builder.settings["docker_host"][7:])) as engine:
            assert "aenv-build" not in engine.get("http://docker/images/json").text


def test_a_build_that_the_server_died_in_can_be_retried(builder, busybox, tmp_path):
    write(tmp_path, {"Dockerfile": f"FROM {busybox}\nARG WAIT\nRUN echo begun-$WAIT && sleep $WAIT"})
    command = ("build", tmp_path, "--name", "cut", "--build-arg")
    with builder.popen(*command, "WAIT=300") as client:
        assert any(line.rstrip().endswith("begun-300") for line in client.stderr)
        builder.kill()
        assert client.wait(60) == 1
    builder.start()
    assert "building" not in [row["status"] for row in builder.json("template", "ls")]
    assert not list((builder.home / "layers/staging").iterdir())
    eventually(lambda: "sleep 300" not in builder.host("ps -eo args="))
    builder.cli(*command, "WAIT=0")
    assert builder.sh(start(builder, "cut"), "echo up") == "up"


def test_a_builder_that_does_not_answer_is_named(image_server, tmp_path):
    server = image_server(buildkit_host=f"unix://{tmp_path}/absent.sock")
    context = write(tmp_path / "app", {"Dockerfile": "FROM scratch"})
    error = failure(server, "build", context)
    assert "absent.sock" in error and "in a sandbox" in error and "buildkit-host" in error
