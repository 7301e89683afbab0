"""The client for code that blocks. `async_client` has the same methods."""

import contextlib
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import httpx
from e2b import Sandbox

from . import _calls
from ._calls import ApplyOptions, ForkOptions, route
from .values import AenvError, Applied, Job, Result, Warmed


class Client:
    """The server and the key default to those of `aenv env`."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._connection = _calls.Connection(url, api_key)
        self.http = httpx.Client(
            base_url=self._connection.url, headers=self._connection.headers, timeout=_calls.TIMEOUT
        )
        """For routes that have no method here."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.http.close()

    def apply(self, file: _calls.Path, **options: Unpack[ApplyOptions]) -> list[Applied]:
        """Builds and starts what a `.aenv.kdl` file declares."""
        command, env = self._connection.apply_command(file, **options)
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        return _calls.applied(done.returncode, done.stdout, done.stderr)

    def fork(self, source: str | Sandbox, count: int = 1, **options: Unpack[ForkOptions]) -> list[Sandbox]:
        """Starts children of a name, an image or a sandbox, by index. It gives all of them, or leaves none."""
        children = self._call("POST", "/aenv/v1/fork", {"source": _calls.name_of(source), "count": count, **options})
        if failure := _calls.fork_failure(children):
            for child in filter(lambda child: child["id"], children):
                with contextlib.suppress(AenvError):
                    self._call("DELETE", route("/sandboxes/{}", child["id"]))
            raise failure
        info = self._call("GET", route("/sandboxes/{}", children[0]["id"]))
        return [self._connection.sandbox(Sandbox, info, child["id"], child["access_token"]) for child in children]

    def warm(self, names: str | Sequence[str], count: int = 1, *, ttl: int | None = None) -> list[Warmed]:
        """Builds each name and tops it up to `count` spares. A failure is in its `error`, and stops no other."""
        body = {"names": _calls.as_list(names), "count": count, "ttl": ttl}
        return _calls.values(Warmed, self._call("POST", "/aenv/v1/warm", body))

    def rollback(self, sandbox: str | Sandbox, snapshot: str) -> None:
        """Gives a sandbox the files and processes of a snapshot. Its id and tokens stay."""
        self._call("POST", route("/aenv/v1/sandboxes/{}/rollback", sandbox), {"snapshot": snapshot})

    def services(self, sandbox: str | Sandbox) -> list[str]:
        """Those of a group, the main one first."""
        row = self._call("GET", route("/aenv/v1/sandboxes/{}", sandbox))
        return list(row.get("services", []))

    def service(self, sandbox: str | Sandbox, name: str) -> Sandbox:
        """The same group, with `commands`, `files` and `pty` acting in that service."""
        _calls.check_service(self._call("GET", route("/aenv/v1/sandboxes/{}", sandbox)), name)
        info = self._call("GET", route("/sandboxes/{}", sandbox))
        return self._connection.sandbox(Sandbox, info, info["sandboxID"], info["envdAccessToken"], name)

    def results(self, job: str) -> list[Result]:
        """How each child of a job ended."""
        return _calls.values(Result, self._call("GET", route("/aenv/v1/results/{}", job)))

    def jobs(self, pattern: str) -> list[Job]:
        """The results of every job that a pattern such as `try-*` matches."""
        return _calls.jobs(self._call("GET", route("/aenv/v1/jobs/{}", pattern)))

    def delete(self, labels: Mapping[str, str]) -> list[str]:
        """Deletes the sandboxes that have all these labels, and gives their ids."""
        answer = self._call("POST", "/aenv/v1/sandboxes/delete", {"labels": dict(labels)})
        return list(answer["deleted"])

    def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            return _calls.read(self.http.request(method, path, json=body))
        except httpx.TransportError as error:
            raise _calls.unreachable(self._connection.url, error) from error
