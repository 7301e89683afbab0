"""The client for asyncio. `client` has the same methods."""

import asyncio
import contextlib
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import httpx
from e2b import AsyncSandbox

from . import _calls
from ._calls import ApplyOptions, ForkOptions, route
from .values import AenvError, Applied, Job, Result, Warmed


class AsyncClient:
    """The server and the key default to those of `aenv env`."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._connection = _calls.Connection(url, api_key)
        self.http = httpx.AsyncClient(
            base_url=self._connection.url, headers=self._connection.headers, timeout=_calls.TIMEOUT
        )
        """For routes that have no method here."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.http.aclose()

    async def apply(self, file: _calls.Path, **options: Unpack[ApplyOptions]) -> list[Applied]:
        """Builds and starts what a `.aenv.kdl` file declares. Cancelling it keeps the finished steps."""
        command, env = self._connection.apply_command(file, **options)
        process = await asyncio.create_subprocess_exec(
            *command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        try:
            stdout, stderr = await process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        return _calls.applied(process.returncode, stdout, stderr)

    async def fork(
        self, source: str | AsyncSandbox, count: int = 1, **options: Unpack[ForkOptions]
    ) -> list[AsyncSandbox]:
        """Starts children of a name, an image or a sandbox, by index. It gives all of them, or leaves none."""
        children = await self._call(
            "POST", "/aenv/v1/fork", {"source": _calls.name_of(source), "count": count, **options}
        )
        if failure := _calls.fork_failure(children):
            for child in filter(lambda child: child["id"], children):
                with contextlib.suppress(AenvError):
                    await self._call("DELETE", route("/sandboxes/{}", child["id"]))
            raise failure
        info = await self._call("GET", route("/sandboxes/{}", children[0]["id"]))
        return [self._connection.sandbox(AsyncSandbox, info, child["id"], child["access_token"]) for child in children]

    async def warm(self, names: str | Sequence[str], count: int = 1, *, ttl: int | None = None) -> list[Warmed]:
        """Builds each name and tops it up to `count` spares. A failure is in its `error`, and stops no other."""
        body = {"names": _calls.as_list(names), "count": count, "ttl": ttl}
        return _calls.values(Warmed, await self._call("POST", "/aenv/v1/warm", body))

    async def rollback(self, sandbox: str | AsyncSandbox, snapshot: str) -> None:
        """Gives a sandbox the files and processes of a snapshot. Its id and tokens stay."""
        await self._call("POST", route("/aenv/v1/sandboxes/{}/rollback", sandbox), {"snapshot": snapshot})

    async def services(self, sandbox: str | AsyncSandbox) -> list[str]:
        """Those of a group, the main one first."""
        row = await self._call("GET", route("/aenv/v1/sandboxes/{}", sandbox))
        return list(row.get("services", []))

    async def service(self, sandbox: str | AsyncSandbox, name: str) -> AsyncSandbox:
        """The same group, with `commands`, `files` and `pty` acting in that service."""
        _calls.check_service(await self._call("GET", route("/aenv/v1/sandboxes/{}", sandbox)), name)
        info = await self._call("GET", route("/sandboxes/{}", sandbox))
        return self._connection.sandbox(AsyncSandbox, info, info["sandboxID"], info["envdAccessToken"], name)

    async def results(self, job: str) -> list[Result]:
        """How each child of a job ended."""
        return _calls.values(Result, await self._call("GET", route("/aenv/v1/results/{}", job)))

    async def jobs(self, pattern: str) -> list[Job]:
        """The results of every job that a pattern such as `try-*` matches."""
        return _calls.jobs(await self._call("GET", route("/aenv/v1/jobs/{}", pattern)))

    async def delete(self, labels: Mapping[str, str]) -> list[str]:
        """Deletes the sandboxes that have all these labels, and gives their ids."""
        answer = await self._call("POST", "/aenv/v1/sandboxes/delete", {"labels": dict(labels)})
        return list(answer["deleted"])

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            return _calls.read(await self.http.request(method, path, json=body))
        except httpx.TransportError as error:
            raise _calls.unreachable(self._connection.url, error) from error
