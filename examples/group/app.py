"""A shop with one cart, which is an open transaction. It connects to its database once, and never again."""

import json
import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

connection = socket.create_connection(("db", 5000)).makefile("rw")


def sql(*statement: str) -> Any:
    print(json.dumps(statement), file=connection, flush=True)
    return json.loads(connection.readline())


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        items = [item for (item,) in sql("SELECT item FROM orders")]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(items).encode())

    def do_POST(self) -> None:
        item = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/add":
            sql("INSERT INTO orders VALUES (?)", item)
        else:
            sql("COMMIT")
        self.do_GET()


sql("CREATE TABLE IF NOT EXISTS orders (item)")
HTTPServer(("", 8080), Shop).serve_forever()
