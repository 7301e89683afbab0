"""A database server. Each connection has its own transaction, and sends one SQL statement a line, as JSON."""

import json
import sqlite3
from socketserver import StreamRequestHandler, ThreadingTCPServer


class Session(StreamRequestHandler):
    def handle(self) -> None:
        database = sqlite3.connect("/srv/shop.db")
        for line in self.rfile:
            statement, *values = json.loads(line)
            rows = database.execute(statement, values).fetchall()
            self.wfile.write(json.dumps(rows).encode() + b"\n")


ThreadingTCPServer(("", 5000), Session).serve_forever()
