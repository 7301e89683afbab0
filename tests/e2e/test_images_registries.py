"""Reaching registries: logins, TLS, mirrors, tags, and ones that misbehave."""

import base64
import hashlib
import json
import os
import random
import ssl
import subprocess
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import image_services
import pytest
from harness import Server
from image_fixtures import PASSWORD
from image_proxy import serving
from image_services import free_address, run
from image_tools import failure, member, pull_and_start, start, tar

LOGIN = base64.b64encode(f"alice:{PASSWORD}".encode()).decode()


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """A server that gives a registry one second."""
    server = Server(registry_timeout="1s", docker_config=tmp_path_factory.mktemp("docker") / "config.json")
    yield server.start()
    server.close()


@pytest.fixture
def fresh(layout, registry, request):
    """Pushes an image whose top layer no server has, and gives its name, that layer's digest and `/data`'s."""
    data = random.Random(request.node.name).randbytes(300_000)
    layout.add("busybox", "fresh", tar([member("data", data)]))
    layout.push("fresh", registry)
    return "fresh", layout.manifest("fresh")["layers"][-1]["digest"], hashlib.md5(data).hexdigest()


def certificate(folder, name, *flags):
    key, file = folder / f"{name}.key", folder / f"{name}.pem"
    run(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        file,
        "-subj",
        f"/CN={name}",
        *flags,
    )
    return file, key


@pytest.mark.quick
def test_credentials_come_from_dockers_file_or_its_helper(
    image_server, busybox, private_registry, tmp_path, monkeypatch
):
    helper = tmp_path / "docker-credential-tests"
    helper.write_text(f"#!/bin/sh\ncat >/dev/null\necho '{json.dumps({'Username': 'alice', 'Secret': PASSWORD})}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    server, image, config = image_server(), f"{private_registry}/busybox", tmp_path / "docker.json"
    assert f"docker login {private_registry}" in failure(server, "pull", image)
    config.write_text(json.dumps({"auths": {private_registry: {"auth": base64.b64encode(b"alice:wrong").decode()}}}))
    assert "401" in failure(server, "pull", image)
    for settings in [{"auths": {private_registry: {"auth": LOGIN}}}, {"credHelpers": {private_registry: "tests"}}]:
        config.write_text(json.dumps(settings))
        server.cli("pull", image)
    assert PASSWORD not in server.log()


def test_a_registry_with_tokens_and_its_own_authority(image_server, busybox, registry_storage, tmp_path):
    authority, authority_key = certificate(tmp_path, "authority")
    leaf = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    file, key = certificate(tmp_path, "registry", "-CA", authority, "-CAkey", authority_key, *leaf)

    def encode(value):
        return base64.urlsafe_b64encode(value if isinstance(value, bytes) else json.dumps(value).encode()).rstrip(b"=")

    class Tokens(BaseHTTPRequestHandler):
        def do_GET(self):
            query = parse_qs(urlsplit(self.path).query)
            kind, name, action = query["scope"][0].split(":")
            actions = [action] if self.headers["Authorization"] == f"Basic {LOGIN}" else []
            claims = {"iss": "tests", "aud": query["service"][0], "exp": int(time.time()) + 600}
            chain = ["".join(authority.read_text().splitlines()[1:-1])]
            claims["access"] = [{"type": kind, "name": name, "actions": actions}]
            token = encode({"alg": "RS256", "x5c": chain}) + b"." + encode(claims)
            signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", authority_key], input=token)
            grant = json.dumps({"token": (token + b"." + encode(signature)).decode()}).encode()
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(grant)))
            self.end_headers()
            self.wfile.write(grant)

    tokens, context = ThreadingHTTPServer(("127.0.0.1", 0), Tokens), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file, key)
    tokens.socket = context.wrap_socket(tokens.socket, server_side=True)
    settings = {"http_tls_certificate": file, "http_tls_key": key, "auth": "token"}
    settings |= {"auth_token_realm": f"https://127.0.0.1:{tokens.server_port}/", "auth_token_service": "registry"}
    settings |= {"auth_token_issuer": "tests", "auth_token_rootcertbundle": authority}
    with serving(tokens), image_services.registry(tmp_path, registry_storage, **settings) as address:
        assert "registry-ca" in failure(image_server(), "pull", f"{address}/busybox")
        server = image_server(registry_ca=authority)
        assert "docker login" in failure(server, "pull", f"{address}/busybox")
        (tmp_path / "docker.json").write_text(json.dumps({"auths": {address: {"auth": LOGIN}}}))
        assert server.sh(pull_and_start(server, f"{address}/busybox"), "echo up") == "up"


@pytest.mark.quick
def test_mirrors_are_tried_in_order(image_server, busybox, registry_proxy):
    origin, dead = free_address(), free_address()
    mirrors = f"{origin}=http://{dead},{origin}=http://{registry_proxy.address}"
    server = image_server(registry_mirrors=mirrors, registry_timeout="1s")
    server.cli("pull", f"{origin}/busybox")
    assert registry_proxy.fetched() > 500_000
    error = failure(server, "pull", f"{origin}/absent")
    assert "cannot connect" in error and f"mirror {dead}" in error and "404" in error


def test_an_index_gives_this_machines_image(impatient, layout, registry):
    entries = []
    for architecture in ("s390x", "amd64"):
        layout.add("busybox", architecture, tar([member("architecture", architecture.encode())]))
        layout.configure(architecture, f"--architecture={architecture}")
        entries.append(layout.entry(architecture) | {"platform": {"os": "linux", "architecture": architecture}})
    for name, manifests in [("both", entries), ("foreign", entries[:1])]:
        layout.tag(name, "application/vnd.oci.image.index.v1+json", {"schemaVersion": 2, "manifests": manifests})
        layout.push(name, registry, "--all")
    assert impatient.sh(pull_and_start(impatient, f"{registry}/both"), "cat /architecture") == "amd64"
    assert "only for [linux/s390x]" in failure(impatient, "pull", f"{registry}/foreign")


@pytest.mark.quick
def test_a_tag_is_pinned_until_a_refresh(impatient, layout, registry):
    def applied(version, step, *flags):
        layout.add("busybox", "moving", tar([member("version", version.encode())]))
        impatient.apply(
            f'template "pinned" {{ from image="{layout.push("moving", registry)}"; run "{step}"; }}', *flags
        )
        return impatient.sh(start(impatient, "pinned"), "cat /version")

    assert [applied("1", "true"), applied("2", ": changed"), applied("2", ": changed", "--refresh")] == ["1", "1", "2"]
    by_digest = f"{registry}/moving@{layout.entry('moving')['digest']}"
    assert impatient.sh(pull_and_start(impatient, by_digest), "cat /version") == "2"


@pytest.mark.parametrize("faults", ["stall", "cut", "cut ignore-range", "429", "503", "wrong-bytes"])
def test_a_passing_fault_is_retried(impatient, registry_proxy, fresh, faults):
    name, layer, checksum = fresh
    fault = registry_proxy.misbehave(*faults.split(), path=layer, times=2)
    sandbox = pull_and_start(impatient, f"{registry_proxy.address}/{name}")
    assert (fault.times, impatient.sh(sandbox, "md5sum /data")[:32]) == (0, checksum)
    if faults in ("stall", "cut"):
        assert registry_proxy.fetched(layer) < 320_000, "it was not resumed"


@pytest.mark.parametrize(
    ("faults", "part", "cause"),
    [
        ("stall ignore-range", "layer", "stopped answering"),
        ("cut ignore-range", "layer", "transfer failed"),
        ("429", "layer", "429 Too Many Requests"),
        ("wrong-bytes", "layer", "do not match their digest"),
        ("wrong-bytes", "/manifests/", "do not match their digest"),
        ("wrong-bytes", "/blobs/", "do not match their digest"),
    ],
)
def test_a_lasting_fault_is_a_clear_error(impatient, registry_proxy, fresh, faults, part, cause):
    name, layer, _ = fresh
    registry_proxy.misbehave(*faults.split(), path=layer if part == "layer" else part)
    error = failure(impatient, "pull", f"{registry_proxy.address}/{name}", "--name", "never")
    assert cause in error and "gave up after 5 attempts" in error
    assert "never" not in [row["name"] for row in impatient.json("template", "ls")]
    assert not os.listdir(impatient.home / "layers/staging")


def test_a_layer_that_is_not_what_its_configuration_says_is_refused(impatient, layout, registry):
    layout.add("busybox", "lying", tar([member("promised")]))
    manifest = layout.manifest("lying")
    manifest["layers"][-1] = layout.put(manifest["layers"][-1]["mediaType"], tar([member("delivered")]))
    layout.tag("lying", manifest["mediaType"], manifest)
    assert "layer 2 of 2 is damaged" in failure(impatient, "pull", layout.push("lying", registry))
