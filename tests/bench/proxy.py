"""Requests a second through aenv's proxy, beside nginx as a proxy to the same server in the same sandbox.

    apt-get install wrk
    aenv setup --prefetch tests/bench/proxy.aenv.kdl
    AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/proxy.py

Nothing can connect to a sandbox from outside, so the baseline nginx and its load run in the sandbox's network
namespace, outside its cgroup. Both proxies then have one loopback connection on each side.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "e2e"))

from harness import Server, eventually  # noqa: E402

SITE_PORT, BASELINE_PORT = 8080, 8081
TARGET = 0.7
BASELINE = f"""
daemon off;
worker_processes auto;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    keepalive_requests 100000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream site {{ server 127.0.0.1:{SITE_PORT}; keepalive 256; keepalive_requests 100000000; }}
    server {{
        listen 127.0.0.1:{BASELINE_PORT} reuseport;
        location / {{
            proxy_pass http://site;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""


def load(prefix: list[str], url: str, host: str, seconds: int, connections: int) -> float:
    command = [*prefix, "wrk", "--threads=1", f"--connections={connections}", f"--duration={seconds}s"]
    report = subprocess.run([*command, "--header", f"Host: {host}", url], capture_output=True, text=True, check=True)
    rate = re.search(r"Requests/sec:\s+([\d.]+)", report.stdout)
    if rate is None or "Non-2xx" in report.stdout or "Socket errors" in report.stdout:
        sys.exit(f"requests to {url} failed:\n{report.stdout}")
    return float(rate[1])


def measure(server: Server, rounds: int, seconds: int, connections: int) -> list[tuple[float, float]]:
    server.cli("apply", HERE / "proxy.aenv.kdl")
    (sandbox,) = server.fork("site")
    pid = server.host(f"cat $(find /sys/fs/cgroup/ -path '*/{sandbox}/cgroup.procs')").split()[0]
    inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
    # The sandbox's own nginx serves as the baseline too, so that the host needs none.
    nginx = server.folder / "nginx"
    server.cli("cp", f"{sandbox}:/usr/sbin/nginx", nginx)
    (server.folder / "nginx.conf").write_text(BASELINE)
    with subprocess.Popen([*inside, nginx, "-p", server.folder, "-c", "nginx.conf", "-e", "stderr"]) as baseline:
        try:
            eventually((server.folder / "nginx.pid").exists, seconds=10)
            host = f"{SITE_PORT}-{sandbox}.localhost"
            return [
                (
                    load([], f"{server.url}/", host, seconds, connections),
                    load(inside, f"http://127.0.0.1:{BASELINE_PORT}/", host, seconds, connections),
                )
                for _ in range(rounds)
            ]
        finally:
            baseline.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9, help="each is a run of aenv, then one of nginx")
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--connections", type=int, default=64)
    options = parser.parse_args()
    if not os.environ.get("AENV_TESTS_OFFLINE") or not shutil.which("wrk"):
        parser.error("install wrk, and run this through tests/offline")
    server = Server()
    try:
        rates = measure(server.start(), options.rounds, options.seconds, options.connections)
    finally:
        server.close()
    for ours, theirs in rates:
        print(f"aenv {ours:8.0f}/s   nginx {theirs:8.0f}/s   {ours / theirs:.2f}")
    ratio = statistics.median(ours / theirs for ours, theirs in rates)
    print(f"median ratio {ratio:.2f}, target at least {TARGET}")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
