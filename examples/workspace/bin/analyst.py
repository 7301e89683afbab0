"""Holds a dataset in memory and a database open. It answers one line for each connection."""

import json
import os
import random
import socketserver
import sqlite3
import zlib

MIB = 1 << 20

generator = random.Random(0)
data = bytearray(int(os.environ["DATA_MIB"]) * MIB)
for start in range(0, len(data), MIB):
    data[start : start + MIB] = generator.randbytes(MIB)

database = sqlite3.connect(os.path.expanduser("~/findings.db"))
database.execute("pragma journal_mode = wal")
database.execute("create table findings (text)")


def answer(verb: str, argument: str) -> object:
    if verb == "checksum":
        return zlib.crc32(data)
    if verb == "record":
        with database:
            database.execute("insert into findings values (?)", [argument])
    return [text for (text,) in database.execute("select text from findings")]


class Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        verb, _, argument = self.rfile.readline().decode().strip().partition(" ")
        if verb:
            self.wfile.write(json.dumps(answer(verb, argument)).encode() + b"\n")


socketserver.TCPServer(("127.0.0.1", 8080), Handler).serve_forever()
