"""Keys, tokens and TLS."""

import re
import ssl
import stat
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from guests import SMALL, Guests, client, small_guests
from harness import Server, eventually

ENVD = 49983
PROCESS_CALLS = ["List", "Connect", "Start", "Update", "StreamInput", "SendInput", "SendSignal", "CloseStdin"]
FILE_CALLS = ["Stat", "MakeDir", "Move", "ListDir", "Remove", "WatchDir", "CreateWatcher", "GetWatcherEvents"]
ENVD_ROUTES = [
    *(("POST", f"/process.Process/{call}") for call in PROCESS_CALLS),
    *(("POST", f"/filesystem.Filesystem/{call}") for call in FILE_CALLS),
    *((method, "/files?path=/etc/hostname") for method in ("GET", "POST")),
    *(("GET", path) for path in ("/metrics", "/envs", "/logs", "/aenv/archive")),
]


@pytest.fixture
def guests(server: Server) -> Iterator[Guests]:
    with small_guests(server) as guests:
        yield guests


def everywhere(secret: str) -> dict[str, str]:
    names = ["X-API-KEY", "X-Access-Token", "E2B-Traffic-Access-Token"]
    return {**dict.fromkeys(names, secret), "Authorization": f"Bearer {secret}"}


@pytest.mark.quick
def test_every_route_refuses_no_key_a_wrong_key_and_another_sandboxes_token(guests: Guests):
    server, victim, other = guests.server, guests.create(), guests.create()
    volume = server.api("POST", "/volumes", json={"name": "guarded"}).raise_for_status().json()["volumeID"]
    paths = server.api("GET", "/openapi.json").json()["paths"]
    operations = [(method.upper(), path) for path, item in paths.items() for method in item if path != "/health"]
    assert len(operations) > 50

    def fill(path: str) -> str:
        real = {"sandboxID": victim.id, "id": victim.id, "volumeID": volume}
        return re.sub(r"\{\*?(\w+)\}", lambda match: real.get(match[1], "small"), path)

    targets = [(method, f"{server.url}{fill(path)}?path=/") for method, path in operations]
    targets += [(method, victim.url(ENVD, path)) for method, path in ENVD_ROUTES]
    admitted = []
    for secret in (None, "e2b_" + "0" * 40, server.key[:-1], other.token, other.traffic_token):
        for method, url in targets:
            url += f"&token={secret}" if secret and "?" in url else ""
            answer = client.request(method, url, headers=everywhere(secret) if secret else {}, json={})
            if answer.status_code not in (401, 403):
                admitted.append((method, url, answer.status_code, answer.text))
    assert admitted == []

    assert client.get(f"{server.url}/health").status_code == 204
    assert victim.get(ENVD, "/files?path=/etc/hostname", x_access_token=victim.token).text.strip() == victim.id
    server.api("DELETE", f"/volumes/{volume}").raise_for_status()


def test_a_sandboxes_own_token_opens_neither_the_api_nor_the_routes_that_steer_envd(guests: Guests):
    guest = guests.create()
    headers = everywhere(guest.token)
    assert client.get(f"{guest.server.url}/sandboxes/{guest.id}", headers=headers).status_code == 401
    for path in ("/aenv/init", "/aenv/quiesce", "/aenv/tunnel?port=22", "//aenv/init", "/files/%2e%2e/aenv/init"):
        assert client.post(guest.url(ENVD, path), headers=headers, json={}).status_code == 404, path


@pytest.mark.quick
def test_keys_are_private_can_be_rotated_and_reach_no_log_or_guest(new_server):
    server = new_server()
    home, first = Path(server.home), server.key
    assert stat.S_IMODE((home / "api-key").stat().st_mode) == 0o600
    assert stat.S_IMODE(home.stat().st_mode) == 0o700

    def accepted(key: str) -> bool:
        return client.get(f"{server.url}/aenv/v1/status", headers={"X-API-KEY": key}).is_success

    with small_guests(server) as guests:
        guest = guests.create()
        inside = guest.sh("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline | tr '\\0' ' '; env")
        project_key, tokens = guests.server.key, [guest.token, guest.traffic_token]
    made = server.json("auth", "create", "--project", "team")
    rotated = server.json("auth", "rotate", made["id"])["key"]
    assert not accepted(made["key"]) and accepted(rotated)
    server.cli("auth", "revoke", made["id"])
    assert not accepted(rotated)
    server.key = server.admin_key = server.json("auth", "rotate")["key"]
    assert not accepted(first) and accepted(server.key)
    assert stat.S_IMODE((home / "api-key").stat().st_mode) == 0o600

    keys = [first, server.key, project_key, made["key"], rotated]
    assert server.log() and [secret for secret in keys + tokens if secret in server.log() + inside] == []
    stored = {path.name: path.read_bytes() for path in home.iterdir() if path.is_file()}
    assert [name for name, content in stored.items() if any(key.encode() in content for key in keys)] == ["api-key"]


def make_certificate(folder: Path, name: str) -> tuple[Path, Path]:
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=box.test"
    names = ["-addext", "subjectAltName=DNS:box.test,DNS:*.box.test", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run([*command.split(), *names, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


@pytest.mark.quick
def test_with_a_certificate_the_port_speaks_only_tls_and_the_cli_still_reaches_it(new_server, tmp_path: Path):
    certificate, key = make_certificate(tmp_path, "server")
    server = new_server(tls_certificate=certificate, tls_key=key, domain="box.test")
    assert server.url.startswith("https://")
    # For the harness's own calls. The command line is left with the system's authorities.
    server.api = partial(server.api, verify=False)
    server.apply(SMALL)
    guest = server.json("start", "small", "--detach")["id"]
    server.sh(guest, "setsid python3 -m http.server 8080 --directory /etc </dev/null >/dev/null 2>&1 &")

    def get(host: str, path: str) -> httpx.Response:
        with httpx.Client(verify=ssl.create_default_context(cafile=certificate), trust_env=False) as verifying:
            return verifying.get(server.url + path, headers={"Host": host}, extensions={"sni_hostname": host})

    assert get("box.test", "/health").status_code == 204
    eventually(lambda: get(f"8080-{guest}.box.test", "/hostname").text.strip() == guest)
    with pytest.raises(httpx.TransportError):
        client.get(f"http://{urlsplit(server.url).netloc}/health")

    for url, advice in [(server.url.replace("https", "http"), "with https://"), (server.url + "/", "SSL_CERT_FILE")]:
        elsewhere = {"AENV_URL": url, "AENV_API_KEY": server.key, "AENV_HOME": str(tmp_path / "other")}
        assert advice in server.cli("ls", env=elsewhere, check=False).stderr

    record = Path(server.home) / "server.json"
    genuine = record.read_text()
    record.write_text(re.sub(r"[0-9a-f]{64}", "0" * 64, genuine))
    refusal = server.cli("status", check=False)
    record.write_text(genuine)
    assert refusal.returncode != 0 and "certificate" in refusal.stderr


def test_a_server_does_not_start_with_half_of_tls_or_with_the_wrong_key(server: Server, tmp_path: Path):
    (certificate, _), (_, other_key) = make_certificate(tmp_path, "one"), make_certificate(tmp_path, "other")
    serve = [
        "serve",
        "--home",
        str(tmp_path / "home"),
        "--listen",
        "127.0.0.1:0",
        "--tls-certificate",
        str(certificate),
    ]
    for more, cause in [([], "tls-key"), (["--tls-key", str(other_key)], "not a certificate and its key")]:
        refusal = server.cli(*serve, *more, check=False)
        assert refusal.returncode == 1 and cause in refusal.stderr
