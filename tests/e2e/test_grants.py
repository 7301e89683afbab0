"""What a project's key may do only with a grant, and the registry logins that it brings."""

import base64
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from authoring import SMALL, read
from guests import Guests
from harness import Server, eventually
from image_fixtures import PASSWORD
from image_proxy import serving
from image_tools import member, tar
from programs.internet import ECHO
from test_network import GATEWAY, MODEL_PORT, probe, stand_in_internet

OPEN = f'template "open" {{ {SMALL}; network {{ host-port {MODEL_PORT}; allow "10.9.0.0/16"; }} }}\n'
OPENINGS = ["--host-port", MODEL_PORT, "--private-range", "10.9.0.0/16"]
HOST, PRIVATE = f"tcp/{GATEWAY}/{MODEL_PORT}", f"tcp/10.9.0.5/{ECHO}"


@pytest.fixture(scope="module")
def admin(tmp_path_factory, private_registry):
    """A server that has a login for the private registry, and no BuildKit."""
    folder = tmp_path_factory.mktemp("grants")
    login = base64.b64encode(f"alice:{PASSWORD}".encode()).decode()
    (folder / "docker.json").write_text(json.dumps({"auths": {private_registry: {"auth": login}}}))
    settings = {"docker_config": folder / "docker.json", "buildkit_host": f"unix://{folder}/absent.sock"}
    server = Server(registry_timeout="2s", open_ranges="192.168.7.0/24", **settings)
    yield server.start()
    server.close()


def change(admin, verb, project, *flags):
    admin.cli("project", verb, "--project", project, *flags)


def refusal(done):
    assert done.returncode == 1, done.stderr
    return " ".join((done.stdout + done.stderr).replace("│", "").split())


def pull(project, image):
    return project.cli("pull", image, "--name", "pulled", "--json", check=False)


def port_of(address):
    return address.rpartition(":")[2]


@pytest.mark.quick
def test_host_ports_and_private_ranges_are_open_only_while_they_are_granted(admin):
    team = admin.project("net")
    assert f"--project net --host-port {MODEL_PORT} --private-range 10.9.0.0/16" in refusal(
        team.apply(OPEN, check=False)
    )
    team.apply(f'template "anyones" lazy=#true {{ {SMALL}; network {{ allow "192.168.7.7"; }} }}')
    assert "administrator" in refusal(team.cli("project", "grant", "--project", "net", *OPENINGS, check=False))
    change(admin, "grant", "net", *OPENINGS)
    admin.shutdown()
    admin.start()
    team.apply(OPEN + 'pool "spares" from="open" warm=1')
    guests = Guests(team)
    with stand_in_internet(admin, as_system_resolver=False):
        running, paused = guests.create("open"), guests.create("open")
        paused.pause()
        assert probe(running, [HOST, PRIVATE]) == {HOST, PRIVATE}
        change(admin, "revoke", "net", "--host-port", MODEL_PORT)
        assert probe(running, [HOST, PRIVATE]) == {PRIVATE}
        change(admin, "revoke", "net", "--private-range", "10.0.0.0/8")
        assert [probe(guest, [HOST, PRIVATE]) for guest in (running, *guests.fork(running))] == [set(), set()]
        assert team.json("status")["pools"][0]["ready"] == 0
        assert team.api("POST", "/sandboxes", json={"templateID": "open"}).status_code == 403
        assert "grant" in refusal(team.cli("resume", paused.id, check=False))
        change(admin, "grant", "net", *OPENINGS)
        paused.resume()
        assert probe(paused, [HOST, PRIVATE]) == {HOST, PRIVATE}
    guests.close()
    team.cli("destroy", team.file)


def test_what_the_administrator_declares_needs_no_grant_and_gives_none(admin):
    team = admin.project("helped")
    admin.apply(OPEN, "--project", "helped")
    with stand_in_internet(admin, as_system_resolver=False):
        assert probe(Guests(team).create("open"), [HOST, PRIVATE]) == {HOST, PRIVATE}
    assert "grant" in refusal(team.apply(OPEN.replace('"open"', '"own"'), check=False))


@pytest.mark.quick
def test_grants_are_shown_and_bad_ones_refused(admin):
    team = admin.project("shown")
    none = {"host_ports": [], "private_ranges": [], "server_logins": False, "dockerfiles": False, "nesting": False}
    assert team.json("project", "show")["grants"] == none
    change(admin, "grant", "shown", "--private-range", "10.9.1.2/16", "--dockerfiles")
    shown = team.json("project", "show", "--project", "shown.dev")["grants"]
    assert shown == none | {"private_ranges": ["10.9.0.0/16"], "dockerfiles": True}
    for words, cause in [
        ("grant --project shown --private-range 0.0.0.0/0", "not inside a private range"),
        ("grant --project shown --private-range ten", "such as"),
        ("grant --project shown --host-port 0", "1 to 65535"),
        ("grant --project shown.dev --dockerfiles", "in that project"),
        ("grant --dockerfiles", "--project"),
        ("revoke --project shown --private-range 10.9.0.5", "part of the grant 10.9.0.0/16"),
    ]:
        assert cause in refusal(admin.cli("project", *words.split(), check=False))


def test_a_private_image_needs_the_projects_own_login_or_a_grant(admin, busybox, private_registry):
    image, team = f"{private_registry}/busybox", admin.project("puller")
    assert pull(admin, image).returncode == 0
    assert f"--host-port {port_of(private_registry)}" in refusal(pull(team, image))
    change(admin, "grant", "puller", "--host-port", port_of(private_registry))
    assert f"aenv project login {private_registry}" in refusal(pull(team, image))
    team.apply(f'template "lazy" lazy=#true {{ from image="{image}"; }}')
    assert "401" in refusal(admin.cli("warm", "lazy", "--project", "puller", check=False))
    build = team.api("POST", "/v3/templates", json={"name": "sdk"}).json()
    path = f"/templates/sdk/builds/{build['buildID']}"
    team.api("POST", f"/v2{path}", json={"fromImage": image}).raise_for_status()
    assert "401" in eventually(lambda: team.api("GET", f"{path}/status").json().get("reason"))["message"]

    team.cli("project", "login", private_registry, "--username", "alice", input=f"{PASSWORD}\n")
    assert pull(team, image).returncode == 0 and read(team, "pulled", "/etc/group")[0] == "root:x:0:"
    assert team.json("project", "show")["logins"] == [{"registry": private_registry, "username": "alice"}]
    assert PASSWORD not in team.api("GET", "/aenv/v1/project").text + admin.log()
    team.cli("project", "logout", private_registry)
    assert "401" in refusal(pull(team, image))
    change(admin, "grant", "puller", "--server-logins")
    assert pull(team, image).returncode == 0


def test_knowing_the_digests_of_an_images_layers_does_not_give_the_image(admin, layout):
    layout.add("busybox", "confidential", tar([member("confidential", b"theirs")]))
    manifest = layout.manifest("confidential")
    manifest["layers"][-1] = layout.put(manifest["layers"][-1]["mediaType"], tar([member("nothing")]))
    layout.tag("forged", manifest["mediaType"], manifest)
    for owner in (admin, admin.project("owner")):
        assert pull(owner, f"oci:{layout.path}:confidential").returncode == 0
    assert "does not match its digest" in refusal(pull(admin.project("forger"), f"oci:{layout.path}:forged"))


def test_a_name_or_a_redirect_does_not_lead_the_server_where_a_project_may_not_go(admin, busybox, registry):
    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(307)
            self.send_header("Location", f"http://{registry}{self.path}")
            self.send_header("Content-Length", "0")
            self.end_headers()

    team, front = admin.project("redirected"), ThreadingHTTPServer(("127.0.0.1", 0), Redirect)
    change(admin, "grant", "redirected", "--host-port", front.server_port)
    with serving(front):
        assert f"--host-port {port_of(registry)}" in refusal(pull(team, f"127.0.0.1:{front.server_port}/busybox"))
        change(admin, "grant", "redirected", "--host-port", port_of(registry))
        assert pull(team, f"127.0.0.1:{front.server_port}/busybox").returncode == 0
    with stand_in_internet(admin):
        for host, address in [("10.9.0.5", "10.9.0.5"), ("private.test", "10.9.0.6")]:
            assert f"--private-range {address}" in refusal(pull(team, f"{host}:{ECHO}/image"))


def test_a_dockerfile_reaches_buildkit_only_while_it_is_granted(admin):
    team = admin.project("builder")
    (team.file.parent / "Dockerfile").write_text("FROM scratch\n")
    assert "--dockerfiles" in refusal(team.cli("build", team.file.parent, "--name", "a", check=False))
    assert "absent.sock" in refusal(admin.cli("build", team.file.parent, "--name", "a", "--json", check=False))
    change(admin, "grant", "builder", "--dockerfiles")
    assert "absent.sock" in refusal(team.cli("build", team.file.parent, "--name", "a", "--json", check=False))
    team.apply('template "later" lazy=#true { from dockerfile="Dockerfile"; }')
    change(admin, "revoke", "builder", "--dockerfiles")
    assert "--dockerfiles" in refusal(team.cli("start", "later", "--detach", check=False))


def test_a_projects_own_image_needs_no_grant(team, layout):
    assert pull(team, f"oci:{layout.path}:busybox").returncode == 0
    assert read(team, "pulled", "/etc/group")[0] == "root:x:0:"
