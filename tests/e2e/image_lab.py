"""The registry and the S3 server again, inside the lab, since no connection leads out of it."""

import contextlib
import shlex
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness import eventually
from image_services import BUCKET, DAEMONS, MINIO, MINIO_ENV, installed, registry_config

from tests.lab import SCRATCH, Lab


@contextlib.contextmanager
def _daemon(lab: Lab, script: str, probe: str, env: Mapping[str, str] | None = None) -> Iterator[None]:
    command = lab.start(script, env=env)
    try:
        eventually(lambda: not command.running or lab.run(f"sleep 1; curl -fs {probe}", check=False).code == 0, 300)
        assert command.running, command.output("stdout") + command.output("stderr")
        yield
    finally:
        if command.running:
            command.signal(signal.SIGKILL)
        command.wait(60)


@contextlib.contextmanager
def registry(lab: Lab, storage: Path) -> Iterator[str]:
    """Serves the images in the storage of a registry on the host."""
    address, config, program = "127.0.0.1:5000", SCRATCH / "registry.yml", installed(DAEMONS / "bin/docker-registry")
    script = f"echo {shlex.quote(registry_config(address, storage))} > {config}; exec {program} serve {config}"
    with _daemon(lab, script, f"http://{address}/v2/"):
        yield address


@contextlib.contextmanager
def s3(lab: Lab, data: Path | None = None) -> Iterator[str]:
    """Starts empty, or with a copy of the data of an S3 server on the host."""
    address, folder = "127.0.0.1:9000", SCRATCH / "s3"
    fill = f"cp -r {data}/{BUCKET} {folder}" if data else f"mkdir {folder}/{BUCKET}"
    script = f"rm -rf {folder}; mkdir {folder}; {fill}; exec {installed(MINIO)} server --address {address} {folder}"
    with _daemon(lab, script, f"http://{address}/minio/health/cluster", MINIO_ENV):
        yield address


def loopback_bytes(lab: Lab) -> int:
    """All that has passed to and from these servers, headers included."""
    return int(lab.run("cat /sys/class/net/lo/statistics/rx_bytes").stdout)
