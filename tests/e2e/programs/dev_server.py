"""A small development server for the proxy's tests. It runs in a sandbox: dev_server.py ADDRESS PORT."""

import base64
import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# The image holds back the page's load event until the script has done its work.
PAGE = '<!doctype html><p id="result">waiting</p><script type="module" src="/app.js"></script><img src="/held">'
SCRIPT = """
const name = await (await fetch("/hostname")).text();
const socket = new WebSocket(`ws://${location.host}/socket`);
socket.onopen = () => socket.send(`hello from ${name.trim()}`);
socket.onmessage = (event) => {
    document.getElementById("result").textContent = event.data;
    fetch("/release");
};
"""
WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
released = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/":
                self.answer(PAGE, "text/html")
            case "/app.js":
                self.answer(SCRIPT, "text/javascript")
            case "/hostname":
                self.answer(Path("/etc/hostname").read_text())
            case "/request":
                self.answer(json.dumps({"path": self.path, **{k.lower(): v for k, v in self.headers.items()}}))
            case "/held":
                self.answer(str(released.acquire(timeout=60)))
            case "/release":
                released.release()
                self.answer("")
            case "/events":
                self.events()
            case "/socket":
                self.echo_messages()
            case _:
                self.send_error(404)

    def do_POST(self) -> None:
        self.answer(hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest())

    def answer(self, text: str, kind: str = "text/plain") -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def events(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        self.wfile.write(b"data: released\n\n" if released.acquire(timeout=60) else b"data: gave up\n\n")

    def echo_messages(self) -> None:
        """Only unfragmented messages of under 126 bytes."""
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof).decode())
        self.end_headers()
        self.close_connection = True
        while len(head := self.rfile.read(6)) == 6:
            length, mask = head[1] & 0x7F, head[2:]
            payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([head[0], length]) + payload)

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET


Server((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
