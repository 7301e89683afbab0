"""Docker's command line and docker-py, pointed at aenv's front or at a real engine."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
import httpx
from harness import Server
from image_services import DAEMONS, installed


class Engine:
    def __init__(self, variables: Mapping[str, str], folder: Path) -> None:
        self.host = variables["DOCKER_HOST"]
        self.socket = Path(self.host.removeprefix("unix://"))
        path = f"{installed(DAEMONS / 'bin/docker').parent}:{os.environ['PATH']}"
        self.env = {"PATH": path, "HOME": str(folder), "DOCKER_BUILDKIT": "0", **variables}
        """All that a client needs."""

    def cli(self, *args: object, check: bool = True, **options: Any) -> subprocess.CompletedProcess[Any]:
        options = {"text": True} | ({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options
        done = subprocess.run(["docker", *map(str, args)], env=self.env, capture_output=True, timeout=200, **options)
        assert not check or done.returncode == 0, f"{args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def __call__(self, *args: object, **options: Any) -> str:
        """A command's output, without the last line's end."""
        return str(self.cli(*args, **options).stdout).removesuffix("\n")

    @cached_property
    def py(self) -> Any:
        return docker.DockerClient(base_url=self.host, timeout=200)

    def http(self, method: str, path: str, **options: Any) -> httpx.Response:
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(self.socket), verify=False), timeout=200) as client:
            return client.request(method, f"http://docker/v1.41{path}", **options)

    def state(self, container: str) -> str:
        return self("inspect", "--format", "{{.State.Status}} {{.State.ExitCode}}", container)

    def remove_containers(self) -> None:
        for container in self.http("GET", "/containers/json?all=1").json():
            self.http("DELETE", f"/containers/{container['Id']}?force=1")


@contextlib.contextmanager
def front(server: Server, *flags: object) -> Iterator[Engine]:
    """It acts with that server's key."""
    engine = Engine(server.json("env", "--docker", *flags), server.folder)
    try:
        yield engine
    finally:
        if engine.socket.exists():
            engine.remove_containers()
        server.cli("docker", "stop")
        assert "panicked" not in (engine.socket.parent / "front.log").read_text()
