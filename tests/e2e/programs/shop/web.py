"""Connects to PostgreSQL and Redis once. Every answer says over which sessions it came."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg2
import redis

database = psycopg2.connect(host="db", user="postgres")
cursor = database.cursor()
cursor.execute("create table items (n serial, item text)")
database.commit()
cache = redis.Redis("cache", single_connection_client=True, decode_responses=True)


class Web(BaseHTTPRequestHandler):
    def do_GET(self):
        verb, _, item = self.path[1:].partition("/")
        if verb == "add":
            cursor.execute("insert into items (item) values (%s)", [item])
            cache.rpush("items", item)
        if verb == "commit":
            database.commit()
        cursor.execute("select pg_backend_pid(), array(select item from items order by n)")
        session, rows = cursor.fetchone()
        answer = {"sessions": [session, cache.client_id()], "rows": rows, "cached": cache.lrange("items", 0, -1)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


HTTPServer(("", 8080), Web).serve_forever()
