"""Stands between aenv and a real registry or S3 server: it notes what passes, and misbehaves when told to."""

import contextlib
import http.client
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

Kind = Literal["stall", "cut", "ignore-range", "429", "503", "wrong-bytes"]
ALWAYS = 1 << 30


@dataclass
class Fault:
    kinds: tuple[Kind, ...]
    path: str
    """A regular expression."""
    times: int


@dataclass
class Exchange:
    path: str
    range: str | None
    length: int


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.address = upstream, f"127.0.0.1:{self.server_address[1]}"
        self.gets: list[Exchange] = []
        self.fault: Fault | None = None
        self.lock, self.closing = threading.Lock(), threading.Event()

    def misbehave(self, *kinds: Kind, path: str = "/blobs/", times: int = ALWAYS) -> Fault:
        """For the next `times` GETs that match. With no kinds it behaves again."""
        self.fault = Fault(kinds, path, times)
        return self.fault

    def fetched(self, path: str = "/blobs/") -> int:
        return sum(get.length for get in self.gets if re.search(path, get.path))

    def take_fault(self, path: str) -> tuple[Kind, ...]:
        with self.lock:
            if not (self.fault and self.fault.times and re.search(self.fault.path, path)):
                return ()
            self.fault.times -= 1
            return self.fault.kinds

    def handle_error(self, *_: object) -> None:
        """Clients hang up, and try TLS first."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        if self.rfile.peek(1)[:1].isalpha():  # type: ignore[attr-defined]
            super().handle()

    def forward(self) -> None:
        faults = self.server.take_fault(self.path) if self.command == "GET" else ()
        request = self.rfile.read(int(self.headers["Content-Length"] or 0))
        for status in {"429", "503"} & set(faults):
            return self.answer(int(status), {"Retry-After": "0", "Content-Length": "0"}, b"")
        headers = {k: v for k, v in self.headers.items() if k.lower() != "range" or "ignore-range" not in faults}
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=120)) as upstream:
            upstream.request(self.command, self.path, request, headers)
            response = upstream.getresponse()
            body = response.read()
        headers = {k.title(): v for k, v in response.getheaders() if k.lower() != "transfer-encoding"}
        headers.setdefault("Content-Length", str(len(body)))
        if "wrong-bytes" in faults:
            changed = bytearray(body)
            for at in range(len(body) // 2 % 4096, len(body), 4096):
                changed[at] ^= 1
            body = bytes(changed)
        if {"cut", "stall"} & set(faults):
            body, self.close_connection = body[: len(body) // 2], True
        if self.command == "GET":
            self.server.gets.append(Exchange(self.path, self.headers["Range"], len(body)))
        self.answer(response.status, headers, body)
        if "stall" in faults:
            self.server.closing.wait()

    def answer(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@contextlib.contextmanager
def serving(server: ThreadingHTTPServer) -> Iterator[None]:
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextlib.contextmanager
def proxy(upstream: str) -> Iterator[Proxy]:
    server = Proxy(upstream)
    with serving(server):
        try:
            yield server
        finally:
            server.closing.set()
