"""A provider for Harbor: `harbor run --env aenv.harbor:AenvEnvironment`."""

import asyncio
import json
import os
import shlex
import shutil
import tarfile
import tempfile
import weakref
from collections.abc import AsyncIterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from e2b import ALL_TRAFFIC, AsyncSandbox, CommandExitException, CommandResult, TimeoutException
from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError, transfer_tar_filter
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.models.task.config import NetworkMode, NetworkPolicy

from . import _calls, _harbor_group
from .async_client import AsyncClient
from .values import AenvError

# Harbor ends its trials itself. This is for those of a Harbor that was killed.
LIFETIME_SECONDS = 24 * 3600
CHUNK = 1 << 20

_turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
_built: set[str] = set()


class AenvEnvironment(BaseEnvironment):  # type: ignore[misc]
    """A task is built and started once, and each trial is a fork of that."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.extra_docker_compose_paths:
            raise ValueError("aenv does not support --extra-docker-compose: put it in the task's docker-compose.yaml")
        self._client = AsyncClient()
        self._sandbox: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "aenv"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def sandbox(self) -> AsyncSandbox:
        """The trial's, for an agent that forks or snapshots it."""
        if self._sandbox is None:
            raise RuntimeError("the environment is not running")
        return self._sandbox

    def _validate_definition(self) -> None:
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)

    async def start(self, force_build: bool) -> None:
        name = await self._build(force_build)
        allowed, denied = _rules(self.network_policy)
        self._sandbox = await AsyncSandbox.create(
            name,
            timeout=LIFETIME_SECONDS,
            metadata={"harbor.task": self.environment_name, "harbor.session": self.session_id},
            network={"allow_out": allowed, "deny_out": denied, "allow_public_traffic": False},
            sandbox_url=str(self._client.http.base_url).rstrip("/"),
        )
        # The image may lack it, and every command starts there.
        if workdir := self.task_env_config.workdir:
            await self.exec(f"mkdir -p -- {shlex.quote(workdir)}", cwd="/", user="root")
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def _build(self, force: bool) -> str:
        folder = self.environment_dir
        image = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force):
            image = None
        harbors = {"CONTEXT_DIR": str(folder.resolve()), "PREBUILT_IMAGE_NAME": image or ""}
        group = await asyncio.to_thread(
            lambda: _harbor_group.declare(
                self.environment_name,
                folder,
                self.environment_id,
                image=image,
                cpus=self._effective_cpus,
                memory_mb=self._effective_memory_mb,
                variables={**os.environ, **self._startup_env(), **harbors},
            )
        )
        async with _turns.setdefault(group.name, asyncio.Lock()):
            if group.name not in _built:
                try:
                    await self._client.apply(group.file, vars=group.vars, adopt=True, rerun=[group.name] * force)
                except AenvError as error:
                    raise SandboxBuildFailedError(str(error)) from error
                _built.add(group.name)
        return group.name

    async def stop(self, delete: bool) -> None:
        """One that is not to be deleted is paused, with its files."""
        try:
            if self._sandbox and delete:
                await self._sandbox.kill()
            elif self._sandbox:
                route = _calls.route("/sandboxes/{}/pause", self._sandbox)
                _calls.read(await self._client.http.post(route, json={"memory": False}))
        finally:
            self._sandbox = None
            await self._client.close()
            self._client = AsyncClient()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        allowed, denied = _rules(network_policy)
        await self.sandbox.update_network({"allow_out": allowed, "deny_out": denied})

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd = cwd or self.task_env_config.workdir
        return await self._run(self.sandbox, command, cwd, self._merge_env(env), timeout_sec, self._resolve_user(user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if service is None or self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(await self._client.service(self.sandbox, service), command, cwd, env, timeout_sec, user)

    async def _run(
        self,
        sandbox: AsyncSandbox,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        report = self._output_callback()
        result: CommandResult
        try:
            result = await sandbox.commands.run(
                command,
                cwd=cwd,
                envs=env,
                user=None if user is None else str(user),
                timeout=timeout_sec or 0,
                on_stdout=report and (lambda text: report(text, "stdout")),
                on_stderr=report and (lambda text: report(text, "stderr")),
            )
        except CommandExitException as failure:
            result = failure
        except TimeoutException as error:
            if not timeout_sec:
                raise
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from error
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def stop_service(self, service: str) -> None:
        """Kills all its processes. Its files stay."""
        await self.service_exec("kill -9 -1", service=service, cwd="/", user=0)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = PurePosixPath(target_path)
        await self._upload(Path(source_path), str(target.parent), target.name)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload(Path(source_dir), target_dir, ".")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile() as spool:
            await self._download("/files", {"path": source_path}, service, spool)
            with open(target_path, "wb") as target:
                await asyncio.to_thread(shutil.copyfileobj, spool, target)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        with tempfile.TemporaryFile() as spool:
            await self._download("/aenv/archive", {"options": json.dumps({"path": source_dir})}, service, spool)
            await asyncio.to_thread(_unpack_contents, spool, Path(target_dir))

    def _envd_headers(self, service: str | None) -> dict[str, str]:
        return {"E2b-Sandbox-Id": self.sandbox.sandbox_id, "Aenv-Service": service or MAIN_SERVICE_NAME}

    async def _upload(self, source: Path, folder: str, name: str) -> None:
        """As a tar, which keeps modes and links."""

        def pack() -> None:
            with tarfile.open(fileobj=spool, mode="w") as archive:
                archive.add(source.resolve(), name)
            spool.seek(0)

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := spool.read(CHUNK):
                yield chunk

        with tempfile.TemporaryFile() as spool:
            await asyncio.to_thread(pack)
            query = {"options": json.dumps({"destination": f"{folder}/", "owner": "0"})}
            headers = self._envd_headers(None)
            _calls.read(await self._client.http.put("/aenv/archive", params=query, headers=headers, content=chunks()))

    async def _download(self, route: str, query: dict[str, str], service: str | None, spool: IO[bytes]) -> None:
        async with self._client.http.stream("GET", route, params=query, headers=self._envd_headers(service)) as answer:
            if not answer.is_success:
                await answer.aread()
                _calls.read(answer)
            async for chunk in answer.aiter_bytes():
                spool.write(chunk)
        spool.seek(0)


def _rules(policy: NetworkPolicy) -> tuple[list[str], list[str]]:
    """What is allowed, and what is denied."""
    return ([], []) if policy.network_mode == NetworkMode.PUBLIC else (list(policy.allowed_hosts), [ALL_TRAFFIC])


def _unpack_contents(tar: IO[bytes], target: Path) -> None:
    """The sandbox wrote it, so nothing in it may lead out of `target`."""

    def without_top_folder(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        name = member.name.partition("/")[2]
        checked: tarfile.TarInfo | None = transfer_tar_filter(member.replace(name=name), destination) if name else None
        return checked

    target.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=tar) as archive:
        archive.extractall(target, filter=without_top_folder)
