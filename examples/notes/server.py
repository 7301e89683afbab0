"""Keeps notes in memory and nowhere else. It answers one line for each connection."""

import json
import random
import socketserver

notes: list[str] = []


class Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        verb, _, text = self.rfile.readline().decode().strip().partition(" ")
        if verb == "add":
            notes.append(text)
        elif verb == "reseed":
            random.seed()
        answer = random.random() if verb == "draw" else notes
        if verb:
            self.wfile.write(json.dumps(answer).encode() + b"\n")


socketserver.TCPServer(("127.0.0.1", 8080), Handler).serve_forever()
