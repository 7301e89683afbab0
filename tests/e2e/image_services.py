"""The real servers that the image tests run against. Each listens on loopback, or on a socket in its own folder."""

import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
import pytest
from harness import CACHE, eventually

DAEMONS = CACHE / "image-daemons/usr"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "aenv-tests", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
BUCKET = "layers"
MINIO = CACHE / "s3/bin/minio"
MINIO_ENV = dict(zip(["MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], S3_KEYS.values(), strict=True))
MINIO_ENV |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}


def installed(program: Path) -> Path:
    if not program.exists():
        pytest.skip(f"{program.name} is not installed: run tests/setup")
    return program


def run(*command: object, **options: Any) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=500, check=False, **options)
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return str(done.stdout)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def answers(url: str, **options: Any) -> bool:
    try:
        with httpx.Client(verify=False, **options) as client:
            return client.get(url).status_code < 500
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def daemon(
    folder: Path, command: Sequence[object], ready: Callable[[], object], env: Mapping[str, str] | None = None
) -> Iterator[None]:
    with open(folder / "log", "wb") as log:
        environment = {"PATH": f"{DAEMONS}/bin:{DAEMONS}/sbin:{os.environ['PATH']}", "HOME": str(folder), **(env or {})}
        process = subprocess.Popen(
            [*map(str, command)], env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
    try:
        eventually(lambda: process.poll() is not None or ready())
        assert process.poll() is None, (folder / "log").read_text()
        yield
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(20)
        process.kill()
        process.wait()


def registry_config(address: str, storage: Path) -> str:
    where = {"filesystem": {"rootdirectory": str(storage)}}
    return json.dumps({"version": "0.1", "log": {"level": "error"}, "http": {"addr": address}, "storage": where})


@contextlib.contextmanager
def registry(folder: Path, storage: Path, **settings: object) -> Iterator[str]:
    """Gives its address. A setting is named as in `http_tls_key=`. Registries may share their `storage`."""
    program, address = installed(DAEMONS / "bin/docker-registry"), free_address()
    config = folder / "config.yml"
    config.write_text(registry_config(address, storage))
    env = {f"REGISTRY_{name.upper()}": str(value) for name, value in settings.items()}
    with daemon(folder, [program, "serve", config], lambda: answers(f"http://{address}/v2/"), env):
        yield address


def _confined(*command: object) -> list[object]:
    """An engine's mounts and children end with it, and it finds no other engine's sockets in `/run`."""
    namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*namespaces, "sh", "-c", 'mount -t tmpfs tmpfs /run && exec "$@"', "sh", *command]


@contextlib.contextmanager
def docker(folder: Path) -> Iterator[str]:
    """Gives the `DOCKER_HOST` of an engine whose bridge leads nowhere."""
    path, config, bridge = folder / "docker.sock", folder / "daemon.json", "builder0"
    config.write_text(f'{{"deprecated-key-path": "{folder}/key.json"}}')
    command = _confined(
        installed(DAEMONS / "sbin/dockerd"),
        *("--host", f"unix://{path}", "--config-file", config, "--data-root", folder / "data", "--group", "root"),
        *("--iptables=false", "--bridge", bridge, "--ip-forward=false"),
    )
    run("ip", "link", "add", bridge, "type", "bridge")
    try:
        run("ip", "address", "add", "172.31.77.1/24", "dev", bridge)
        ping = functools.partial(answers, "http://docker/_ping", transport=httpx.HTTPTransport(uds=str(path)))
        with daemon(folder, command, ping):
            yield f"unix://{path}"
    finally:
        run("ip", "link", "delete", bridge)


@contextlib.contextmanager
def buildkitd(folder: Path) -> Iterator[str]:
    """Gives a `BUILDKIT_HOST`. No distribution packages the program, so it is used only where somebody put it."""
    program, path = CACHE / "bin/buildkitd", folder / "buildkitd.sock"
    if not program.exists():
        pytest.skip(f"there is no {program}")
    command = _confined(
        program,
        *("--addr", f"unix://{path}", "--root", folder / "data", "--config", folder / "none.toml"),
        *("--containerd-worker=false", "--oci-worker-net=host"),
    )
    with daemon(folder, command, lambda: "running server" in (folder / "log").read_text()):
        yield f"unix://{path}"


def object_store(address: str, prefix: str) -> dict[str, str]:
    """A server's settings."""
    return {"object_store": f"s3://{BUCKET}/{prefix}", "s3_endpoint": f"http://{':'.join(S3_KEYS.values())}@{address}"}


def s3_call(address: str, key: str, *flags: object) -> str:
    """curl is the client, so that tests see the bucket as any other program would."""
    user = ":".join(S3_KEYS.values())
    signing = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", user, "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD")
    return run("curl", "--silent", "--show-error", "--fail", *signing, *flags, f"http://{address}/{BUCKET}/{key}")


def s3_keys(address: str, object_store: str) -> list[str]:
    """The first thousand keys under an `s3://` URL."""
    prefix = object_store.removeprefix(f"s3://{BUCKET}/")
    return re.findall(f"<Key>{prefix}/([^<]*)</Key>", s3_call(address, f"?prefix={prefix}%2F"))


@contextlib.contextmanager
def s3(folder: Path) -> Iterator[str]:
    """Gives the address of an S3 server that has `BUCKET`, and takes `S3_KEYS`."""
    address = free_address()
    (folder / "data" / BUCKET).mkdir(parents=True)
    command = [installed(MINIO), "server", "--quiet", "--address", address, folder / "data"]
    with daemon(folder, command, lambda: answers(f"http://{address}/minio/health/cluster"), MINIO_ENV):
        yield address
