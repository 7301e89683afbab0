"""Sandboxes call a model through their host, and never have its key."""

import contextlib
import gzip
import http.server
import json
import ssl
import threading

import pytest
from authoring import SMALL
from image_services import run

KEY = "sk-stand-in-0123456789"
CLIENT = """
import http.client, os, sys, time, urllib.parse
base = urllib.parse.urlsplit(os.environ['OPENAI_BASE_URL'])
def call(method, path):
    connection = http.client.HTTPConnection(base.netloc)
    connection.putrequest(method, base.path + path)
    connection.putheader('Authorization', 'Bearer any')
    return connection
if sys.argv[1] == 'talk':
    connection = call('POST', '/talk')
    connection.putheader('Transfer-Encoding', 'chunked')
    connection.endheaders(b'4\\r\\none\\n\\r\\n')
    answer = connection.getresponse()
    for piece in [b'4\\r\\ntwo\\n\\r\\n', b'0\\r\\n\\r\\n']:
        print(answer.readline().decode(), end='')
        connection.sock.sendall(piece)
    print(answer.read().decode())
else:
    connection = call(*sys.argv[1:])
    connection.endheaders()
    answer = connection.getresponse()
    print(answer.status, answer.getheader('X-Key'), answer.read().decode())
"""


class Model(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        key = self.headers["Authorization"]
        self.server.calls.append((self.path, key))
        body = json.dumps({"key": key}).encode()
        self.send_response(200)
        self.send_header("X-Key", key)
        if self.path.endswith("/gzip"):
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        """Answers each piece before the next is sent, which only a stream in both directions allows."""
        self.server.calls.append((self.path, self.headers["Authorization"]))
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while size := int(self.rfile.readline(), 16):
            self.wfile.write(b"%x\r\n%s" % (size, self.rfile.read(size + 2).upper()))
        self.rfile.readline()
        self.wfile.write(b"3\r\nend\r\n0\r\n\r\n")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(context=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model) as model:
        model.calls = []
        if context:
            model.socket = context.wrap_socket(model.socket, server_side=True)
        threading.Thread(target=model.serve_forever, daemon=True).start()
        yield model
        model.shutdown()


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It speaks TLS, with a certificate that servers started from now on trust."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    extensions = ["-addext", "subjectAltName=DNS:localhost", "-addext", "basicConstraints=critical,CA:FALSE"]
    files = ["-keyout", key, "-out", certificate]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost", *extensions, *files)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with serving(context) as served:
        yield served


def agent(url, rest=""):
    return f"""
        template "agent" {{
            {SMALL}
            write "/client" {json.dumps(CLIENT)}
            network {{ deny "0.0.0.0/0"; }}
            upstream "model" url="{url}" env="OPENAI_BASE_URL" {{ header Authorization="Bearer" secret="MODEL_KEY"; }}
        }}
        {rest}"""


@pytest.mark.quick
def test_a_rollout_streams_through_an_upstream_and_the_key_is_nowhere(model, new_server):
    server = new_server()
    rest = """
        pool "warm" from="agent" warm=1
        fork "rollout" from="warm" count=2 {
            run "python3 /client talk | tee /heard; python3 /client GET /echo >/echoed; setsid sleep 999 &"
            score "grep -c ONE /heard"
        }
        snapshot "best" from="rollout" pick="highest"
    """
    applied = server.apply(agent(f"https://localhost:{model.server_port}/v1", rest), env={"MODEL_KEY": KEY})
    assert [child["output"].split() for child in server.json("results", "rollout")] == [["ONE", "TWO", "end"]] * 2
    assert set(model.calls) == {("/v1/talk", f"Bearer {KEY}"), ("/v1/echo", f"Bearer {KEY}")}

    (sandbox,) = server.fork("best")
    stars = "Bearer " + "*" * len(KEY)
    assert server.sh(sandbox, "cat /echoed") == f'200 {stars} {{"key": "{stars}"}}'
    assert server.sh(sandbox, "python3 /client GET /gzip").startswith("502 None")
    # A process keeps the answer, and so the pause stores it.
    server.sh(sandbox, "setsid python3 -c \"import time; a = open('/echoed').read() * 2; time.sleep(999)\" >&- 2>&- &")
    server.sh(sandbox, "sleep 1")
    server.cli("pause", sandbox)

    def holding(text):
        return server.host(f"grep -rlF -- '{text}' {server.home}/layers {server.home}/parts {server.home}/graph || :")

    assert "/parts/" in holding(stars) and holding(KEY) == ""
    assert KEY not in server.log() + applied.stderr + json.dumps(server.json("template", "ls"))


def test_a_key_goes_only_where_it_was_given_for_and_can_be_changed(new_server):
    server = new_server()
    with serving() as model:
        url = f"http://127.0.0.1:{model.server_port}"
        assert "the secret MODEL_KEY is not set" in server.apply(agent(f"{url}/v1"), check=False).stderr
        server.apply(agent(f"{url}/v1"), env={"MODEL_KEY": KEY})
        assert "is not set" in server.apply(agent(f"{url}/elsewhere"), check=False).stderr
        running, paused = server.fork("agent", 2)

        def status(sandbox, request="GET /models?a=b"):
            return server.sh(sandbox, f"python3 /client {request}").split()[0]

        refused = ["GET /../admin", "GET /%2e%2e%2fadmin", "TRACE /", "GET x/"]
        assert [status(running, request) for request in refused] == ["400", "400", "405", "404"]
        assert model.calls == []

        server.cli("pause", paused)
        server.apply(agent(f"{url}/v1"), env={"MODEL_KEY": "the-second-key\n"})
        server.kill()
        server.start()
        server.cli("resume", paused)
        assert [status(running), status(paused)] == ["200", "200"]
        assert model.calls == [("/v1/models?a=b", "Bearer the-second-key")] * 2

        server.cli("destroy", server.file)
        assert status(running) == "503"


def test_a_project_reaches_the_hosts_ports_only_while_they_are_granted(server):
    team = server.project("caller")
    with serving() as model:
        team.apply(agent(f"http://localhost:{model.server_port}"), env={"MODEL_KEY": KEY})
        grant = ("--project", "caller", "--host-port", model.server_port)
        assert f"--host-port {model.server_port}" in team.sh(team.fork("agent")[0], "python3 /client GET /")
        server.cli("project", "grant", *grant)
        (sandbox,) = team.fork("agent")
        assert team.sh(sandbox, "python3 /client GET /").startswith("200")
        server.cli("project", "revoke", *grant)
        assert team.sh(sandbox, "python3 /client GET /").startswith("502")
        assert len(model.calls) == 1
    team.delete_sandboxes("caller")
    team.cli("destroy", team.file)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('upstream "m" url="llm.example.com"', "`url=` is like"),
        ('upstream "m" url="https://me:pass@llm.example.com"', "with a password"),
        ('upstream "My Model" url="https://llm.example.com"', "lower-case"),
        ('upstream "m" url="https://llm.example.com" { header secret="K"; }', "sets one header"),
        ('upstream "m" url="https://{{row}}" { header a="" secret="K"; }', "must not choose where"),
    ],
)
def test_a_wrong_upstream_is_explained(team, line, words):
    text = f'each "row" {{ values "a"; template "t" {{ {SMALL}; {line}; }} }}'
    assert words in team.apply(text, check=False).stderr
