"""An image's reference in place of a name."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox
from harness import Server, eventually
from image_fixtures import PASSWORD
from image_tools import member, start, tar


@pytest.fixture(scope="module")
def hub(tmp_path_factory, registry):
    """A server for which `registry` stands in for Docker Hub."""
    settings = {"docker_config": tmp_path_factory.mktemp("references") / "docker.json", "image_metadata_key": "image"}
    server = Server(registry_mirrors=f"docker.io=http://{registry}", **settings)
    yield server.start()
    server.close()


def push(layout, registry, name, text):
    """An image whose file `/version` holds `text`."""
    layout.add("busybox", "referenced", tar([member("version", text.encode())]))
    return layout.push("referenced", registry, name=name)


def names(server):
    return {row["name"]: row for row in server.json("template", "ls")}


def version(server, source):
    return server.cli("fork", source, "--rm", "--", "cat", "/version").stdout.split()[1]


def options(server):
    return {"api_key": server.key, "api_url": server.url, "sandbox_url": server.url}


@pytest.mark.quick
def test_callers_of_any_spelling_share_one_template(hub, layout, registry):
    team = hub.project("spellings")
    push(layout, registry, "library/spelled:1", "one")
    full = "docker.io/library/spelled:1"
    spellings = ["spelled:1", "library/spelled:1", "docker://spelled:1", "index.docker.io/spelled:1", full]
    with ThreadPoolExecutor() as pool:
        from_cli = pool.submit(start, team, "spelled:1")
        sandboxes = list(pool.map(lambda it: Sandbox.create(it, **options(team)), spellings))
    assert team.sh(from_cli.result(), "cat /version") == sandboxes[0].commands.run("cat /version").stdout == "one"

    (row,) = names(team).values()
    assert (row["name"], row["kind"], row["status"]) == (full, "template", "ready")
    assert {sandbox.get_info().template_id for sandbox in sandboxes} == {row["id"]}
    assert [it["source"] for it in team.json("ls")] == [full] * 6
    assert len(team.api("GET", "/v2/sandboxes", params={"template": "spelled:1"}).json()) == 6
    assert team.api("GET", "/v2/templates/spelled:1").json()["templateID"] == row["id"]
    assert hub.log().count(f'made a template of an image project=spellings name="{full}"') == 1
    assert team.json("warm", "spelled:1") == [{"name": "spelled:1", "ready": 1, "error": None}]
    team.cli("rm", "--all")


def test_a_name_wins_and_a_mistyped_one_is_not_pulled(hub, layout, registry):
    team = hub.project("named")
    # Each would start if it were taken for an image.
    unknown = ["pyy", "other/py", "named/gone:v1", "other/py:default", "gone:default", "py:v2"]
    for text in [*unknown, "py:v1"]:
        push(layout, registry, text if "/" in text else f"library/{text}", "image")
    sandbox = start(team, "docker.io/py:v1")
    team.sh(sandbox, "echo ours > /version")
    team.api("POST", f"/sandboxes/{sandbox}/snapshots", json={"name": "py:v1"}).raise_for_status()
    assert [version(team, it) for it in ("py:v1", "named/py:v1", "docker.io/py:v1")] == ["ours", "ours", "image"]

    for text in unknown:
        answer = team.api("POST", "/v2/sandboxes", json={"templateID": text})
        assert answer.status_code == 404 and "does not exist" in answer.json()["message"], text
    for text, complaint in [("pyy", "does not exist"), (f"oci:{layout.path}:busybox", "aenv pull")]:
        assert complaint in team.cli("start", text, "--detach", check=False).stderr
    assert set(names(team)) == {"py", "docker.io/library/py:v1"}
    team.cli("rm", "--all")


def test_a_pull_has_the_rights_of_its_key_and_a_failed_one_leaves_no_name(hub, busybox, registry, private_registry):
    team, image = hub.project("puller"), f"{private_registry}/busybox"

    def refusal(caller, reference):
        answer = caller.api("POST", "/v2/sandboxes", json={"templateID": reference})
        return answer.status_code, answer.json()["message"]

    status, message = refusal(hub, f"{registry}/busybox:absent")
    assert status == 404 and f"{registry} answered 404" in message
    assert refusal(hub, f"{registry}/Busybox")[0] == 400
    assert not any("busybox" in name.lower() for name in names(hub))

    port = private_registry.rpartition(":")[2]
    status, message = refusal(team, image)
    assert status == 403 and f"--host-port {port}" in message
    hub.cli("project", "grant", "--project", "puller", "--host-port", port)
    assert f"aenv project login {private_registry}" in refusal(team, image)[1]
    assert names(team) == {}
    team.cli("project", "login", private_registry, "--username", "alice", input=f"{PASSWORD}\n")
    team.cli("rm", start(team, image))
    assert refusal(hub.project("neighbour"), image)[0] == 403


def test_the_metadata_gives_the_image_unless_a_template_is_named(hub, layout, registry):
    team = hub.project("slime")
    for name in ("first", "second"):
        push(layout, registry, f"library/{name}", name)
    for template, expected in [(None, "first"), ("second:latest", "second")]:
        with Sandbox.create(template, metadata={"image": "first"}, **options(team)) as sandbox:
            assert sandbox.commands.run("cat /version").stdout == expected
            assert sandbox.get_info().metadata == {"image": "first"}
    local = {"templateID": "base", "metadata": {"image": f"oci:{layout.path}:busybox"}}
    assert team.api("POST", "/v2/sandboxes", json=local).status_code == 400


def test_a_file_starts_from_an_image(hub, layout, registry):
    team = hub.project("author")
    push(layout, registry, "org/task:1", "task")
    text = """
        snapshot "stepped" from="org/task:1" { run "echo stepped > /version"; }
        pool "ready" from="docker.io/org/task:1" warm=1 max=1
    """
    team.apply(text)
    assert {row["action"] for row in team.json("plan", team.file)} == {"keep"}
    assert version(team, "stepped") == "stepped"
    assert team.sh(start(team, "org/task:1"), "cat /version") == "task"
    assert team.api("POST", "/v2/sandboxes", json={"templateID": "org/task:1"}).status_code == 429
    team.cli("rm", "--all")
    team.cli("destroy", team.file)


def test_a_tag_is_pinned_across_a_restart_until_its_template_is_removed_or_unused(image_server, layout, registry):
    server = image_server()
    moving = push(layout, registry, "moving:1", "old")
    paused, warm, parent = (push(layout, registry, f"{name}:1", name) for name in ("paused", "warm", "parent"))
    assert version(server, moving) == "old"
    push(layout, registry, "moving:1", "new")
    server.cli("pause", start(server, paused))
    server.apply(f'pool "child" from="{parent}" warm=0')
    server.cli("gc")
    before = names(server)
    server.kill(signal.SIGKILL)
    server.start()
    assert names(server) == before and version(server, moving) == "old"
    server.cli("template", "rm", moving)
    assert version(server, moving) == "new"

    server.kill(signal.SIGTERM)
    server.settings["image_retention"] = "1s"
    server.start()
    server.cli("warm", warm)
    eventually(lambda: moving not in names(server))
    time.sleep(2.5)
    server.cli("gc")
    assert set(names(server)) == {paused, warm, parent, "child"}

    server.cli("rm", "--all")
    server.cli("destroy", server.file)
    server.cli("rm", start(server, warm))
    eventually(lambda: names(server) == {})
    assert server.json("gc")["snapshots_kept"] == 0
