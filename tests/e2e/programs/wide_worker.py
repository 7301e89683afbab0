"""A server that claims its whole origin for a service worker."""

from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(204)
        self.send_header("Service-Worker-Allowed", "/")
        self.end_headers()


HTTPServer(("127.0.0.1", 9000), Handler).serve_forever()
