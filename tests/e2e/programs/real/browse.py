"""Keeps a page open in Chromium. Each request counts in that page's script, and draws the page."""

import http.server
import itertools
import json
import os

to_browser, from_browser = os.pipe(), os.pipe()
flags = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", "--user-data-dir=/tmp/profile"]
moves = [(to_browser[0], 13), (from_browser[1], 14), (13, 3), (14, 4)]
actions = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
os.posix_spawnp("chromium", ["chromium", *flags], os.environ, file_actions=actions)
numbers = itertools.count(1)


def messages():
    unread = b""
    while True:
        *whole, unread = (unread + os.read(from_browser[0], 1 << 16)).split(b"\0")
        yield from map(json.loads, whole)


received = messages()


def call(method, session=None, **params):
    request = {"id": next(numbers), "method": method, "params": params} | ({"sessionId": session} if session else {})
    os.write(to_browser[1], json.dumps(request).encode() + b"\0")
    return next(message for message in received if message.get("id") == request["id"])["result"]


def open_page():
    target = call("Target.createTarget", url="about:blank")["targetId"]
    return call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]


page = open_page()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        script = "document.body.innerText = window.count = (window.count ?? 0) + 1"
        count = call("Runtime.evaluate", page, expression=script)["result"]["value"]
        # A page in the background is not drawn.
        call("Page.bringToFront", page)
        is_drawn = call("Page.captureScreenshot", page)["data"].startswith("iVBOR")
        in_new_page = call("Runtime.evaluate", open_page(), expression="6 * 7")["result"]["value"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{count} {is_drawn} {in_new_page}".encode())


http.server.HTTPServer(("127.0.0.1", 8080), Handler).serve_forever()
