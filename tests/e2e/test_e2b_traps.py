"""Twelve ways in which a server can follow E2B's schema and still break its SDKs."""

from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    Template,
    TimeoutException,
    Volume,
)
from e2b.exceptions import SandboxNotRunningException
from harness import eventually
from sdk_support import Link, declare, unique

pytestmark = pytest.mark.usefixtures("sdk")


def listed(**metadata):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(metadata=metadata)).next_items()]


@pytest.mark.quick
@pytest.mark.parametrize("prefix", ["/v2", ""])
def test_01_create_and_connect_have_old_and_new_routes(server, prefix):
    created = server.api("POST", f"{prefix}/sandboxes", json={"templateID": "base", "secure": True}).json()
    connected = server.api("POST", f"{prefix}/sandboxes/{created['sandboxID']}/connect", json={"timeout": 60}).json()
    assert connected["envdAccessToken"] == created["envdAccessToken"]
    assert Sandbox.kill(created["sandboxID"])


@pytest.mark.quick
def test_02_every_error_is_json_with_its_status_as_code(server):
    for method, path, body, status in [
        ("GET", "/nowhere", b"", 404),
        ("PATCH", "/v2/sandboxes", b"", 405),
        ("POST", "/v2/sandboxes", b"{", 400),
        ("POST", "/v2/sandboxes", b'{"templateID": 7}', 400),
        ("POST", "/v2/sandboxes", b" " * (2**21 + 1), 413),
        ("GET", "/v2/sandboxes?limit=many", b"", 400),
        ("GET", "/sandboxes/%ff", b"", 400),
        ("GET", "/sandboxes/Not-An-Id", b"", 404),
    ]:
        response = server.api(method, path, content=body)
        assert (response.status_code, response.json()["code"]) == (status, status), path
        assert response.json()["message"]
    with pytest.raises(AuthenticationException, match="not valid"):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect("nosuchsandbox")
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create("no-such-template")


@pytest.mark.quick
def test_03_success_statuses_are_exact(server):
    created = server.api("POST", "/v2/sandboxes", json={"templateID": "base"})
    path = f"/sandboxes/{created.json()['sandboxID']}"
    template = server.api("POST", "/v3/templates", json={"name": unique("statuses")})
    template_path = f"/templates/{template.json()['templateID']}"
    calls = [
        ("POST", f"/v2{path}/connect", 200),
        ("POST", f"{path}/pause", 204),
        ("POST", f"{path}/pause", 409),
        ("POST", f"/v2{path}/connect", 201),
        ("DELETE", path, 204),
        ("DELETE", path, 404),
        ("GET", f"{template_path}/files/{'a' * 64}", 201),
        ("DELETE", template_path, 204),
    ]
    assert (created.status_code, template.status_code) == (201, 202)
    assert [(method, path, server.api(method, path).status_code) for method, path, _ in calls] == calls


def test_04_two_fields_are_null_and_other_absent_ones_are_left_out(server):
    run = unique("run")
    with Sandbox.create(metadata={"run": run}) as sandbox:
        alone = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()
        [in_list] = server.api("GET", f"/v2/sandboxes?metadata=run%3D{run}").json()
        for info in (alone, in_list):
            assert {name for name, value in info.items() if value is None} == {"pausedRetentionSeconds", "expiresAt"}
        assert sandbox.get_info().network is None


@pytest.mark.parametrize("ending", ["pause", "kill"])
def test_05_a_sandbox_that_is_not_running_is_502_not_found(ending):
    with Sandbox.create() as sandbox:
        getattr(sandbox, ending)()
        assert sandbox.is_running() is False
        for call in (sandbox.files.exists, sandbox.files.read, sandbox.commands.run):
            with pytest.raises(SandboxNotRunningException):
                call("/bin/true")


@pytest.mark.quick
def test_06_a_signed_url_finds_its_sandbox_with_no_id_and_no_header():
    with Sandbox.create() as parent, parent.fork(timeout=60)[0] as child:
        for sandbox in (parent, child):
            upload = httpx.post(sandbox.upload_url("a b+é.txt"), files={"file": sandbox.sandbox_id.encode()})
            assert upload.json()[0]["path"] == "/home/user/a b+é.txt"
        for sandbox in (parent, child):
            url = sandbox.download_url("a b+é.txt", use_signature_expiration=60)
            assert set(parse_qs(urlsplit(url).query)) == {"path", "signature", "signature_expiration"}
            assert httpx.get(url).text == sandbox.sandbox_id
        assert httpx.get(url.replace(".txt", ".other")).status_code == 401
        assert httpx.post(url, files={"file": b"a URL for reading"}).status_code == 401
        expired = httpx.get(child.download_url("a b+é.txt", use_signature_expiration=-5))
        assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_07_volume_calls_never_default_to_a_public_host(server):
    assert server.json("env")["E2B_VOLUME_API_URL"] == server.url
    volume = Volume.create(unique("local"))
    assert Volume.get_info(volume.volume_id).domain == f"localhost:{urlsplit(server.url).port}"
    volume.write_file("/here", "yes")
    assert volume.read_file("/here") == "yes"
    assert Volume.destroy(volume.volume_id)


def test_08_a_timeout_kills_a_command_and_a_disconnect_does_not():
    with Sandbox.create() as sandbox:
        left = sandbox.commands.run("sleep 600", background=True, timeout=0)
        left.disconnect()
        with pytest.raises(TimeoutException):
            sandbox.commands.run("sleep 601", timeout=1)
        eventually(lambda: [process.pid for process in sandbox.commands.list()] == [left.pid])
        assert sandbox.commands.run("pgrep -a sleep").stdout == f"{left.pid} sleep 600\n"


def test_09_the_metadata_filter_is_encoded_three_times():
    awkward = {"a b": unique("x&y=z"), "100%": "%20+é/?"}
    with Sandbox.create(metadata=awkward) as sandbox, Sandbox.create(metadata={**awkward, "100%": "  é/?"}):
        assert listed(**awkward) == [sandbox.sandbox_id]


def test_10_a_finished_build_has_a_last_page_of_logs():
    lines = []
    template = Template().from_base_image().run_cmd("seq -f line-%g 250")
    build = Template.build(template, unique("logs"), on_build_logs=lambda entry: lines.append(entry.message))
    assert [line for line in lines if line.startswith("line-")] == [f"line-{number}" for number in range(1, 251)]
    assert len(Template.get_build_status(build, logs_offset=100).log_entries) == 100
    assert Template.get_build_status(build, logs_offset=1000).log_entries == []
    assert Template.delete(build.template_id)


@pytest.mark.quick
def test_11_a_retried_create_makes_one_sandbox(server):
    run = unique("run")
    with Link(server.url, answers_lost=1) as link:
        sandbox = Sandbox.create(metadata={"run": run}, idempotency_key=run, api_url=link.url)
        assert (link.answers_lost, listed(run=run)) == (0, [sandbox.sandbox_id])
    with pytest.raises(SandboxException, match="different request"):
        Sandbox.create(idempotency_key=run)
    assert Sandbox.kill(sandbox.sandbox_id)


def test_11_a_create_that_ran_something_and_failed_is_not_retried(server):
    name = unique("failing")
    declare(
        server,
        f"""
        volume "{name}-tries"
        template "{name}" {{
            from template="base"
            mount "{name}-tries" "/tries"
            on-fork "touch /tries/$AENV_SANDBOX_ID; echo no luck; exit 3"
        }}""",
    )
    with pytest.raises(SandboxException, match="no luck"):
        Sandbox.create(name)
    assert len(Volume.connect(f"{name}-tries").list("/")) == 1


def test_12_a_multipart_filename_is_the_whole_path():
    paths = ["/tmp/one/same.txt", "/tmp/two/deeper/same.txt", "relative/é ;x=y.txt", "back\\slash"]
    with Sandbox.create() as sandbox:
        sandbox.files.write_files([{"path": path, "data": path} for path in paths])
        assert [sandbox.files.read(path) for path in paths] == paths
