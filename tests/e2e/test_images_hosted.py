"""What hosted registries and Amazon's S3 do that the servers of the other tests do not. Stand-ins front those."""

import base64
import json
import re
from urllib.parse import parse_qs, urlsplit

import image_services
import pytest
from harness import Server
from image_services import BUCKET, MINIO_ENV, S3_KEYS, object_store
from image_tools import failure, pull_and_start
from stand_ins import stand_in


@pytest.fixture(scope="module")
def puller(tmp_path_factory):
    server = Server(docker_config=tmp_path_factory.mktemp("docker") / "config.json")
    yield server.start()
    server.close()


def login(word):
    return base64.b64encode(f"user:{word}".encode()).decode()


def with_tokens(answer, scope, *, announced=True, password=None):
    """Has a registry ask for a token of its own, which it gives only for `scope`."""

    def guarded(request):
        host = request.headers["Host"]
        if request.path.startswith("/token"):
            is_known = not password or request.headers["Authorization"] == f"Basic {login(password)}"
            is_right = parse_qs(urlsplit(request.path).query)["scope"] == scope.split()
            return 200, {}, json.dumps({"token": f"for-{host}" if is_known and is_right else "useless"}).encode()
        if request.headers["Authorization"] == f"Bearer for-{host}":
            return answer(request)
        challenge = f'Bearer realm="http://{host}/token",service="tests"' + f',scope="{scope}"' * announced
        return 401, {"WWW-Authenticate": challenge}, b""

    return guarded


def manifest_requests(server):
    return [(it.method, it.path.rpartition("/")[2][:6]) for it in server.requests if "/manifests/" in it.path]


def test_a_tag_is_resolved_by_head_so_a_pull_gets_its_manifest_once(puller, registry, busybox):
    with stand_in(lambda request: request.pass_to(registry)) as hub:
        puller.cli("pull", f"{hub.address}/busybox")
    assert [it for it in manifest_requests(hub) if it[0] == "GET"] == [("GET", "sha256")]


@pytest.mark.parametrize("status", [200, 404, 405, 501])
def test_a_registry_that_tells_a_head_nothing_is_asked_by_get(puller, registry, busybox, status):
    with stand_in(lambda request: (status, {}, b"") if request.method == "HEAD" else request.pass_to(registry)) as old:
        puller.cli("pull", f"{old.address}/busybox")
    assert manifest_requests(old)[:2] == [("HEAD", "latest"), ("GET", "latest")]


def test_a_token_is_asked_for_with_the_registrys_own_scope(puller, registry, busybox):
    with stand_in(with_tokens(lambda request: request.pass_to(registry), "aws repository:other:pull")) as scoped:
        assert puller.sh(pull_and_start(puller, f"{scoped.address}/busybox"), "echo up") == "up"


@pytest.mark.parametrize("password", [None, "second"])
def test_a_redirect_to_another_registry_is_followed_and_each_gets_only_its_own_login(
    puller, registry, busybox, password
):
    def redirect(request):
        return 307, {"Location": f"http://{second.address}{request.path.replace('/alias/', '/busybox/')}"}, b""

    real = with_tokens(lambda it: it.pass_to(registry), "repository:busybox:pull", announced=False, password=password)
    with stand_in(real) as second, stand_in(with_tokens(redirect, "repository:alias:pull", password="first")) as first:
        logins = {first.address: "first"} | ({second.address: password} if password else {})
        config = {"auths": {address: {"auth": login(word)} for address, word in logins.items()}}
        puller.settings["docker_config"].write_text(json.dumps(config))
        puller.cli("pull", f"{first.address}/alias")
    for server in (first, second):
        own = {None, f"Bearer for-{server.address}", f"Basic {login(logins.get(server.address))}"}
        assert {request.headers["Authorization"] for request in server.requests} <= own
    assert sum(request.path.startswith("/token") for request in second.requests) <= 3


def s3_error(status, code, **headers):
    body = f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>{code}.</Message></Error>'
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body.encode()


def stores_an_image(server, image):
    assert server.sh(pull_and_start(server, image), "echo up") == "up"


def test_a_bucket_in_another_region_is_found_as_amazon_tells_of_it(image_server, busybox, s3, prefix, monkeypatch):
    def amazon(request):
        region = re.search(r"Credential=[^/]*/\d+/([^/]*)/", request.headers["Authorization"] or "")
        if region and (region[1], urlsplit(request.path).hostname) == ("eu-west-3", "s3.eu-west-3.amazonaws.com"):
            return request.pass_to(s3, "/" + request.path.split("/", 3)[3])
        return s3_error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-3")

    # It is the server's proxy, and so answers under Amazon's names.
    with stand_in(amazon) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        stores_an_image(image_server(**object_store("s3.amazonaws.com", prefix)), busybox)
    assert any(request.method == "PUT" and "/layers/image-" in request.path for request in proxy.requests)


def test_a_secret_with_a_slash_and_a_server_with_a_region_of_its_own(image_server, busybox, tmp_path, monkeypatch):
    secret = "12/ab+cd/ef#gh?ij@kl"
    monkeypatch.setitem(MINIO_ENV, "MINIO_ROOT_PASSWORD", secret)
    monkeypatch.setitem(MINIO_ENV, "MINIO_REGION", "ap-south-2")
    with image_services.s3(tmp_path) as address:
        endpoint = f"http://{S3_KEYS['AWS_ACCESS_KEY_ID']}:{secret}@{address}"
        server = image_server(object_store=f"s3://{BUCKET}/aenv", s3_endpoint=endpoint)
        stores_an_image(server, busybox)
        server.delete_sandboxes()
    assert secret not in server.log() and list((tmp_path / "data" / BUCKET / "aenv/layers").iterdir())


def test_a_key_that_may_not_list_works_and_one_that_may_not_read_is_told_what_it_needs(
    image_server, busybox, s3, prefix
):
    may_read = False

    def amazon(request):
        answer = request.pass_to(s3)
        is_denied = request.method == "GET" and (answer[0] == 404 or not may_read)
        return s3_error(403, "AccessDenied") if is_denied else answer

    with stand_in(amazon) as strict:
        server = image_server(**object_store(strict.address, prefix))
        assert "s3:GetObject" in failure(server, "pull", busybox)
        may_read = True
        stores_an_image(server, busybox)
        server.delete_sandboxes()
