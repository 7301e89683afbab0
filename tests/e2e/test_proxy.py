"""Reaching a sandbox's ports through the server."""

import base64
import hashlib
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from guests import PATIENCE, Guest, Guests, client, small_guests
from harness import Server

PORT = 8080


@pytest.fixture
def guests(server: Server) -> Iterator[Guests]:
    with small_guests(server) as guests:
        yield guests


@pytest.fixture
def site(guests: Guests) -> Guest:
    guest = guests.create()
    guest.serve("127.0.0.1", PORT)
    return guest


def host_of(guest: Guest) -> str:
    return f"{PORT}-{guest.id}.localhost:{urlsplit(guest.server.url).port}"


def open_websocket(guest: Guest) -> socket.socket:
    server = urlsplit(guest.server.url)
    connection = socket.create_connection((server.hostname, server.port), timeout=PATIENCE)
    key = base64.b64encode(os.urandom(16)).decode()
    headers = (
        f"Host: {host_of(guest)}\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: {key}"
    )
    connection.sendall(f"GET /socket HTTP/1.1\r\n{headers}\r\nSec-WebSocket-Version: 13\r\n\r\n".encode())
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
        head += byte
    assert head.startswith(b"HTTP/1.1 101"), head
    return connection


def echo(connection: socket.socket, text: bytes) -> bytes:
    mask = os.urandom(4)
    connection.sendall(bytes([0x81, 0x80 | len(text)]) + mask + bytes(b ^ mask[i % 4] for i, b in enumerate(text)))
    with connection.makefile("rb") as incoming:
        return incoming.read(2 + len(text))[2:]


def assert_streams(guest: Guest) -> None:
    with open_websocket(guest) as connection:
        assert [echo(connection, text) for text in (b"one", b"two")] == [b"one", b"two"]
    # The server ends the stream only when it is told to, which is after the first event has been seen.
    with client.stream("GET", guest.url(PORT, "/events")) as response:
        events = (line for line in response.iter_lines() if line)
        assert next(events) == "data: first"
        guest.get(PORT, "/release").raise_for_status()
        assert list(events) == ["data: released"]


def test_64_forks_each_serve_their_own_answer_on_one_port(guests: Guests, site: Guest):
    children = guests.fork(site, 64)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda child: child.get(PORT, "/hostname").text.strip(), children))
    assert answers == [child.id for child in children] and len(set(answers)) == 64


@pytest.mark.quick
@pytest.mark.both
def test_websockets_and_events_stream_before_and_after_a_fork(guests: Guests, site: Guest):
    assert_streams(site)
    with open_websocket(site) as held:
        assert echo(held, b"open") == b"open"
        (child,) = guests.fork(site)
        assert held.recv(1) == b"", "a capture closes connections, so that no client waits on one"
    for guest in (site, child):
        assert guest.get(PORT, "/hostname").text.strip() == guest.id
        assert_streams(guest)


def test_a_page_with_a_module_a_fetch_and_a_websocket_loads_in_chromium(site: Guest, tmp_path: Path):
    if not shutil.which("chromium"):
        pytest.skip("Chromium is missing: run tests/setup.d/network.sh")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-proxy-server"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom", f"http://{host_of(site)}/"]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert f'<p id="result">hello from {site.id}</p>' in shown.stdout, shown.stderr


@pytest.mark.quick
def test_every_way_of_naming_a_port_leads_to_it(site: Guest):
    url, path = site.server.url, "/request?a=%20b&c"
    routing = {"E2b-Sandbox-Id": site.id, "E2b-Sandbox-Port": str(PORT)}
    for target, headers in [
        (site.url(PORT, path), {}),
        (url + path, {"Host": host_of(site)}),
        (url + path, routing),
        (f"{url}/proxy{path}", routing),
    ]:
        assert client.get(target, headers=headers).json()["path"] == path
    body = os.urandom(8 << 20)
    assert client.post(site.url(PORT), content=body).text == hashlib.sha256(body).hexdigest()


def test_a_server_is_found_wherever_it_is_bound_and_a_closed_port_says_so(guests: Guests):
    guest = guests.create()
    for port, address in enumerate(["::1", "192.0.0.2", "0.0.0.0"], start=80):
        guest.serve(address, port)
        assert guest.get(port, "/hostname").text.strip() == guest.id
    for response, status, words in [
        (guest.get(9, "/"), 502, "port is not open"),
        (guest.get(70000, "/"), 400, "not a port"),
        (client.get(f"{guest.server.url}/proxy/{'a' * 20}/80/"), 502, "was not found"),
    ]:
        assert response.status_code == status and words in response.json()["message"]


@pytest.mark.quick
def test_a_private_sandbox_needs_its_token_and_never_sees_a_credential(guests: Guests):
    guest, other = guests.create(network={"allowPublicTraffic": False}), guests.create()
    guest.serve("127.0.0.1", PORT)
    (child,) = guests.fork(guest)
    for sandbox, token in [(guest, ""), (guest, other.traffic_token), (child, ""), (child, guest.traffic_token)]:
        assert sandbox.get(PORT, "/request", e2b_traffic_access_token=token).status_code == 403
    assert guest.get(PORT, "/request", x_api_key=guests.server.project("strangers").key).status_code == 403

    credentials = {"e2b_traffic_access_token": guest.traffic_token, "x_access_token": guest.token}
    for header, secret in {**credentials, "x_api_key": guest.server.key}.items():
        seen = guest.get(PORT, "/request", **{header: secret}).raise_for_status().text
        assert "/request" in seen and secret not in seen


@pytest.mark.quick
def test_a_request_wakes_a_paused_sandbox_only_if_it_may(guests: Guests, site: Guest):
    sleeper = guests.create(autoPause=True, autoResume={"enabled": True}, network={"allowPublicTraffic": False})
    sleeper.serve("127.0.0.1", PORT)
    site.pause()
    sleeper.pause()
    refusal = site.get(PORT, "/hostname")
    assert refusal.status_code == 502 and "paused" in refusal.json()["message"]
    assert sleeper.get(PORT, "/hostname").status_code == 403
    assert sleeper.status()["state"] == "paused"

    def visit(_: int) -> str:
        return sleeper.get(PORT, "/hostname", e2b_traffic_access_token=sleeper.traffic_token).text.strip()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(visit, range(8))) == {sleeper.id}


def test_a_stream_that_a_capture_cuts_ends_with_an_error(guests: Guests, site: Guest):
    with client.stream("GET", site.url(PORT, "/events")) as response:
        lines = response.iter_lines()
        assert next(lines) == "data: first"
        site.pause()
        with pytest.raises(httpx.TransportError):
            list(lines)
    site.resume()
    assert site.get(PORT, "/hostname").text.strip() == site.id
