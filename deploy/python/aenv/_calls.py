"""All that the two clients share: what they send, and what they make of the answers."""

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import httpx
from e2b import AsyncSandbox, ConnectionConfig, Sandbox
from packaging.version import Version

from .values import AenvError, Applied, Job, Result

# A call may wait for a template to be built.
TIMEOUT = httpx.Timeout(None, connect=15)

T = TypeVar("T")
S = TypeVar("S", Sandbox, AsyncSandbox)
Path = str | os.PathLike[str]


class ForkOptions(TypedDict, total=False):
    timeout: int
    """Seconds. Without it the source's, or else an hour."""
    seed: int
    env: dict[str, str]
    labels: dict[str, str]
    cpus: int
    memory_mib: int
    memory: bool
    """False boots the children from the source's files, without its processes."""
    internet_access: bool
    public_ports: bool


class ApplyOptions(TypedDict, total=False):
    vars: Mapping[str, object]
    targets: Sequence[str]
    rerun: Sequence[str]
    refresh: bool
    prune: bool
    adopt: bool


class Connection:
    def __init__(self, url: str | None, api_key: str | None) -> None:
        self.url = (url or os.environ.get("E2B_API_URL", "")).rstrip("/")
        self.api_key = api_key or os.environ.get("E2B_API_KEY", "")
        if not (self.url and self.api_key):
            raise AenvError('no server is known: run `eval "$(aenv env)"`, or pass url and api_key')
        self.headers = {"X-API-Key": self.api_key}

    def apply_command(self, file: Path, **options: Unpack[ApplyOptions]) -> tuple[list[str], dict[str, str]]:
        """The program reads the file and hashes what it names, so an apply is the same from here as from a shell."""
        program = shutil.which(os.environ.get("AENV_BIN") or "aenv")
        if not program:
            raise AenvError("apply needs the aenv program: put it on the PATH, or name it in AENV_BIN")
        command = [program, "apply", "--json", "--quiet"]
        command += [f"--var={name}={_text(value)}" for name, value in options.get("vars", {}).items()]
        command += [f"--target={name}" for name in as_list(options.get("targets", []))]
        command += [f"--rerun={name}" for name in as_list(options.get("rerun", []))]
        command += [f"--{flag}" for flag in ("refresh", "prune", "adopt") if options.get(flag)]
        inherited = {name: value for name, value in os.environ.items() if name != "AENV_PROJECT"}
        return [*command, "--", os.fspath(file)], inherited | {"AENV_URL": self.url, "AENV_API_KEY": self.api_key}

    def sandbox(self, kind: type[S], info: Mapping[str, Any], sandbox_id: str, token: str, service: str = "") -> S:
        """`info` is what the server says of this sandbox, or of a sibling."""
        headers = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(ConnectionConfig.envd_port)}
        headers |= {"X-Access-Token": token} | ({"Aenv-Service": service} if service else {})
        config = ConnectionConfig(
            domain=info["domain"],
            api_key=self.api_key,
            api_url=self.url,
            sandbox_url=self.url,
            extra_sandbox_headers=headers,
        )
        return kind(
            sandbox_id=sandbox_id,
            sandbox_domain=info["domain"],
            envd_version=Version(info["envdVersion"]),
            envd_access_token=token,
            traffic_access_token=None,
            connection_config=config,
        )


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def name_of(source: str | Sandbox | AsyncSandbox) -> str:
    return source if isinstance(source, str) else source.sandbox_id


def route(template: str, value: str | Sandbox | AsyncSandbox) -> str:
    """The value stays one segment, whatever it holds."""
    return template.format(quote(name_of(value), safe="").replace(".", "%2E"))


def read(response: httpx.Response) -> Any:
    if response.is_success:
        return response.json() if response.content else None
    try:
        message = response.json()["message"]
    except (ValueError, KeyError, TypeError):
        message = f"the server answered {response.status_code}: {response.text[:200]}"
    raise AenvError(message, response.status_code)


def unreachable(url: str, error: httpx.TransportError) -> AenvError:
    return AenvError(f"cannot reach the server at {url}: {error}")


def values(kind: type[T], rows: Sequence[Mapping[str, Any]]) -> list[T]:
    """A later server may add fields."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return [kind(**{name: value for name, value in row.items() if name in names}) for row in rows]


def jobs(rows: Sequence[Mapping[str, Any]]) -> list[Job]:
    current = [row for row in rows if not row.get("is_outdated")]
    return values(Job, [{**row, "children": values(Result, row["children"])} for row in current])


def applied(exit_code: int | None, stdout: bytes, stderr: bytes) -> list[Applied]:
    if exit_code != 0:
        raise AenvError(stderr.decode(errors="replace").strip() or f"`aenv apply` exited with {exit_code}")
    return values(Applied, json.loads(stdout))


def fork_failure(children: Sequence[Mapping[str, Any]]) -> AenvError | None:
    errors = [child["error"] for child in children if not child["id"]]
    return AenvError(f"{len(errors)} of {len(children)} children did not start: {errors[0]}") if errors else None


def check_service(row: Mapping[str, Any], name: str) -> None:
    if name not in (services := row.get("services", [])):
        raise AenvError(f"sandbox {row['id']} has no service {name!r}: it has {', '.join(services) or 'none'}", 404)
