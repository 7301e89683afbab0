"""Keeps orders in memory. A POST adds one, and every answer lists them."""

import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

orders: list[str] = []


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.environ['SHOP_NAME']}: {', '.join(orders)}".encode())

    def do_POST(self) -> None:
        orders.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.do_GET()


ThreadingHTTPServer(("", 8080), Shop).serve_forever()
