"""A page that wants the whole of whatever host it is served from."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = b"""<!doctype html><p id="origin"></p><script>
try { document.cookie = "script=1; path=/"; } catch {}
document.getElementById("origin").textContent = self.origin;
</script>"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Set-Cookie", "header=1; path = /; Domain=localhost; HttpOnly")
        self.send_header("Strict-Transport-Security", "max-age=0")
        self.end_headers()
        self.wfile.write(PAGE)


ThreadingHTTPServer(("127.0.0.1", 9000), Handler).serve_forever()
