"""Sandboxes made through the API, for the tests of the network, the proxy and isolation."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from harness import PYTHON, Server, eventually

PROGRAMS = Path(__file__).parent / "programs"
SMALL_DISK_MIB = 32
SMALL = f"""
template "small" {{
    {PYTHON}
    cpus 1
    memory "128MiB"
    disk "{SMALL_DISK_MIB}MiB"
}}
"""
PATIENCE = 120


@dataclass
class Guest:
    server: Server
    id: str
    token: str
    traffic_token: str

    def sh(self, script: str) -> str:
        return self.server.sh(self.id, script)

    def python(self, program: str) -> str:
        return self.sh(f"python3 -ISc {shlex.quote(program)}")

    def status(self) -> dict[str, Any]:
        return dict(self.server.api("GET", f"/aenv/v1/sandboxes/{self.id}").raise_for_status().json())

    def pause(self) -> None:
        self.server.cli("pause", self.id)

    def resume(self) -> None:
        self.server.cli("resume", self.id)

    def url(self, port: int, path: str = "/") -> str:
        return f"{self.server.url}/proxy/{self.id}/{port}{path}"

    def get(self, port: int, path: str, **headers: str) -> httpx.Response:
        spelt = {name.replace("_", "-"): value for name, value in headers.items()}
        return client.get(self.url(port, path), headers=spelt)

    def start(self, name: str, program: str, *arguments: object) -> None:
        """Leaves a Python program running."""
        self.sh(f"cat > /tmp/{name}.py <<'END'\n{program}\nEND")
        words = " ".join(map(str, arguments))
        self.sh(f"setsid python3 -IS /tmp/{name}.py {words} </dev/null >/tmp/{name}.log 2>&1 &")

    def serve(self, address: str, port: int) -> None:
        self.start(f"serve{port}", (PROGRAMS / "dev_server.py").read_text(), address, port)
        eventually(lambda: self.get(port, "/", x_access_token=self.token).is_success)


client = httpx.Client(timeout=PATIENCE, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


class Guests:
    """Kills the sandboxes that it made when it is closed."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._made: list[Guest] = []

    def create(self, template: str = "small", **fields: object) -> Guest:
        answer = self.server.api("POST", "/sandboxes", json={"templateID": template, "timeout": 900, **fields})
        assert answer.status_code == 201, answer.text
        return self._adopt(answer.json())

    def fork(self, parent: Guest, count: int = 1) -> list[Guest]:
        answer = self.server.api("POST", f"/sandboxes/{parent.id}/fork", json={"count": count, "timeout": 900})
        assert answer.status_code == 201 and all("sandbox" in child for child in answer.json()), answer.text
        return [self._adopt(child["sandbox"]) for child in answer.json()]

    def close(self) -> None:
        if self._made:
            self.server.cli("delete", *(guest.id for guest in self._made), check=False)

    def _adopt(self, fields: dict[str, str]) -> Guest:
        self._made.append(
            Guest(self.server, fields["sandboxID"], fields["envdAccessToken"], fields["trafficAccessToken"])
        )
        return self._made[-1]


@contextlib.contextmanager
def small_guests(server: Server, more: str = "") -> Iterator[Guests]:
    """Applies the template `small`, and `more` nodes, in a project of their own."""
    project = server.project("guests")
    project.apply(SMALL + more, "--adopt", "--prune")
    with contextlib.closing(Guests(project)) as guests:
        yield guests
