"""Builds aenv's image on a private dockerd, and stand-ins for the public images that it and the Compose file name."""

import hashlib
import shutil
from pathlib import Path

from cluster_support import POSTGRES
from harness import CACHE, ROOT
from image_services import MINIO, installed
from image_tools import BUSYBOX, install
from private_host import PrivateHost
from shipped import tarball
from test_setup import ARCHIVE, VERSION, release

_POSTGRES = """#!/bin/sh -e
export PATH=%s:/bin PGDATA=/var/lib/postgresql/data
if [ ! -e $PGDATA/PG_VERSION ]; then
    echo "$POSTGRES_PASSWORD" >/tmp/password
    initdb --username "$POSTGRES_USER" --pwfile /tmp/password --no-sync --locale C --encoding UTF8
    echo "host all all all scram-sha-256" >>$PGDATA/pg_hba.conf
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
fi
exec postgres -h 0.0.0.0 -k '' -c fsync=off -c jit=off
"""


def _busybox_root(root: Path) -> Path:
    for name in ("bin", "etc", "tmp"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    shutil.copy(BUSYBOX, root / "bin")
    for applet in ("sh", "mkdir", "sleep"):
        (root / "bin" / applet).symlink_to("busybox")
    return root


def _import(host: PrivateHost, root: Path, tag: str, *instructions: str) -> None:
    changes = [f"--change={instruction}" for instruction in instructions]
    host.run("sh", "-c", 'tar -cC "$0" . | docker import "$@"', root, *changes, "-", tag)
    shutil.rmtree(root)


def add_pause(host: PrivateHost, tag: str) -> None:
    _import(host, _busybox_root(host.folder / "pause"), tag, 'ENTRYPOINT ["/bin/sleep", "1000000"]')


def add_minio(host: PrivateHost, tag: str) -> None:
    root = _busybox_root(host.folder / "minio")
    install(root, "/usr/bin/true")
    shutil.copy(installed(MINIO), root / "bin")
    _import(host, root, tag, "ENV MINIO_BROWSER=off MINIO_UPDATE=off")


def add_postgres(host: PrivateHost, tag: str) -> None:
    """Like the public one, it makes the user that its variables name, and a database of that name."""
    root, programs, unpacked = _busybox_root(host.folder / "postgres"), POSTGRES.resolve(), POSTGRES.parent
    shutil.copytree(unpacked, root / unpacked.relative_to("/"), symlinks=True, ignore=shutil.ignore_patterns("bitcode"))
    for program in ("postgres", "initdb"):
        install(root, str(programs / program))
    (root / "usr/share/zoneinfo").mkdir(parents=True)
    shutil.copy("/usr/share/zoneinfo/UTC", root / "usr/share/zoneinfo")
    (root / "etc/passwd").write_text("postgres:x:999:999::/tmp:/bin/sh\n")
    (root / "var/lib/postgresql/data").mkdir(parents=True)
    shutil.chown(root / "var/lib/postgresql/data", 999, 999)
    (root / "start").write_text(_POSTGRES % programs)
    (root / "start").chmod(0o755)
    _import(host, root, tag, "USER postgres", 'CMD ["/start"]')


def build_aenv(host: PrivateHost, packages: Path, tag: str) -> None:
    """With the Dockerfile as it is. Firecracker's release is a stand-in, and the base has the guests' kernel."""
    host.run("docker", "import", installed(CACHE / "deployments/debian.tar"), "bootstrapped")
    base = host.folder / "base"
    shutil.copytree(installed(CACHE / "firecracker/kernel"), base / "kernel")
    steps = ["FROM bootstrapped", "COPY kernel /var/cache/aenv/firecracker/kernel", "RUN : >/etc/apt/sources.list"]
    (base / "Dockerfile").write_text("\n".join(steps))
    build = ["env", "DOCKER_BUILDKIT=1", "docker", "build", "--progress=plain", "--network=host"]
    host.run(*build, "--tag", "debian:bookworm-slim", base)

    context = host.folder / "checkout"
    shutil.copytree(ROOT / "deploy", context / "deploy")
    (context / "target/packages").mkdir(parents=True)
    shutil.copy(tarball(packages), context / "target/packages")
    mirror = host.folder / "mirror" / VERSION
    mirror.mkdir(parents=True)
    (mirror / ARCHIVE).write_bytes(archive := release())
    (mirror / f"{ARCHIVE}.sha256.txt").write_text(hashlib.sha256(archive).hexdigest())
    host.start("mirror", [BUSYBOX, "httpd", "-f", "-p", "127.0.0.1:8080", "-h", mirror.parent])
    arguments = ["--build-arg=PACKAGES=ready", "--build-arg=AENV_FIRECRACKER_MIRROR=http://127.0.0.1:8080"]
    host.run(*build, *arguments, "--file", context / "deploy/Dockerfile", "--tag", tag, context)
