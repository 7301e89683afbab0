"""The ways to a sandbox's port that are not plain HTTP: `aenv forward`, and `https://` with the home's authority."""

import os
import socket
import ssl
import subprocess

import pytest
from harness import eventually

ECHO_AT_THE_END = """
import socket
server = socket.create_server(("127.0.0.1", 5432))
open("/tmp/listening", "w")
while True:
    with server.accept()[0] as client:
        client.sendall(b"hello")
        client.sendall(client.makefile("rb").read())
"""


@pytest.mark.quick
def test_forward_carries_plain_tcp_and_a_half_close(example):
    (sandbox,) = example.fork("py")
    serve = 'python3 -c "$0" >/dev/null 2>&1 & until test -e /tmp/listening; do sleep 0.05; done'
    example.cli("exec", sandbox, "sh", "-c", serve, ECHO_AT_THE_END)
    data = os.urandom(1 << 20)
    with example.popen("forward", sandbox, "0:5432") as forward:
        try:
            host, port = forward.stdout.readline().split(":")
            assert host == "127.0.0.1"
            for _ in range(2):
                with socket.create_connection((host, int(port)), timeout=60) as client:
                    assert client.recv(5) == b"hello"
                    client.sendall(data)
                    client.shutdown(socket.SHUT_WR)
                    assert client.makefile("rb").read() == data
        finally:
            forward.kill()


def test_forward_says_what_is_wrong(example):
    (sandbox,) = example.fork("py")
    assert example.cli("forward", sandbox, "70000", check=False).returncode == 2
    assert "not found" in example.cli("forward", "a" * 20, "80", check=False).stderr
    assert "no service" in example.cli("forward", sandbox, "0:80", "--service=db", check=False).stderr
    with example.popen("forward", sandbox, "0:81") as forward:
        try:
            with socket.create_connection(("127.0.0.1", int(forward.stdout.readline().split(":")[1]))) as client:
                assert client.recv(1) == b""
            forward.stderr.readline()
            assert "81" in forward.stderr.readline()
        finally:
            forward.kill()


@pytest.mark.quick
def test_https_reaches_a_port_with_the_homes_authority(example):
    (sandbox,) = example.fork("py")
    example.sh(sandbox, "cd /tmp; echo secure >page; python3 -m http.server 8123 >/dev/null 2>&1 &")
    variables = example.json("env", "--https")
    url = f"https://8123-{sandbox}.{variables['E2B_DOMAIN']}/page"

    def curl(**env):
        return subprocess.run(["curl", "--silent", "--show-error", url], env=env, capture_output=True, text=True)

    eventually(lambda: example.api("GET", f"/proxy/{sandbox}/8123/page").is_success)
    trusting = curl(**variables)
    assert trusting.stdout == "secure\n", trusting.stderr
    assert curl().returncode == 60, "it is trusted without the variables"

    context = ssl.create_default_context(cafile=variables["SSL_CERT_FILE"])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    address = ("127.0.0.1", int(example.url.rpartition(":")[2]))
    context.wrap_socket(socket.create_connection(address), server_hostname=f"8123-{sandbox}.localhost").close()
    with pytest.raises(ssl.SSLError), socket.create_connection(address) as plain:
        context.wrap_socket(plain, server_hostname="other.test")
    shown = example.host(f"openssl x509 -noout -ext nameConstraints -in {example.home}/authority.pem")
    assert shown.split()[4:7] == ["Permitted:", "DNS:localhost", "Excluded:"]
