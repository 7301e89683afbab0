"""Servers on loopback that answer as a function says, and note what they were asked."""

import contextlib
import http.client
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from image_proxy import serving

Answer = tuple[int, Mapping[str, str], bytes]


@dataclass
class Request:
    method: str
    path: str
    """A whole URL, if the server is asked as a proxy."""
    headers: Message
    body: bytes

    def pass_to(self, address: str, path: str | None = None) -> Answer:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as upstream:
            upstream.request(self.method, path or self.path, self.body, dict(self.headers.items()))
            response = upstream.getresponse()
            headers = {name.title(): value for name, value in response.getheaders()}
            headers.pop("Transfer-Encoding", None)
            return response.status, headers, response.read()


class StandIn(ThreadingHTTPServer):
    def __init__(self, answer: Callable[[Request], Answer], host: str = "127.0.0.1") -> None:
        super().__init__((host, 0), _Handler)
        self.answer, self.address = answer, f"127.0.0.1:{self.server_address[1]}"
        self.requests: list[Request] = []


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: StandIn

    def handle(self) -> None:
        # Clients hang up, and try TLS first.
        with contextlib.suppress(ConnectionError):
            if self.rfile.peek(1)[:1].isalpha():  # type: ignore[attr-defined]
                super().handle()

    def respond(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        status, headers, body = self.server.answer(request)
        self.send_response_only(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


@contextlib.contextmanager
def stand_in(answer: Callable[[Request], Answer], host: str = "127.0.0.1") -> Iterator[StandIn]:
    server = StandIn(answer, host)
    with serving(server):
        yield server
