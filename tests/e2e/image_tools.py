"""Makes images with umoci, and moves them with skopeo: neither shares any code with aenv."""

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness import Server
from image_services import installed, run

BUSYBOX = Path("/bin/busybox")
TAG = "org.opencontainers.image.ref.name"


class Layout:
    """An OCI layout, with the image `busybox`."""

    def __init__(self, folder: Path) -> None:
        for program in (BUSYBOX, Path("/usr/bin/umoci"), Path("/usr/bin/skopeo")):
            installed(program)
        self.folder, self.path = folder, folder / "layout"
        run("umoci", "init", "--layout", self.path)
        run("umoci", "new", "--image", f"{self.path}:scratch")
        with self.edit("scratch", "busybox") as root:
            for name in ("bin", "etc", "root", "tmp"):
                (root / name).mkdir()
            (root / "tmp").chmod(0o1777)
            shutil.copy(BUSYBOX, root / "bin")
            for applet in set(run(BUSYBOX, "--list").split()) - {"busybox"}:
                (root / "bin" / applet).symlink_to("busybox")
            (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nalice:x:1234:1235::/tmp:/bin/sh\n")
            (root / "etc/group").write_text("root:x:0:\nalice:x:1235:\n")

    @contextlib.contextmanager
    def unpacked(self, tag: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            run("umoci", "unpack", "--image", f"{self.path}:{tag}", f"{folder}/bundle")
            yield Path(folder, "bundle/rootfs")

    @contextlib.contextmanager
    def edit(self, base: str, tag: str) -> Iterator[Path]:
        """Gives the root of `base`. What is done to it becomes one more layer."""
        with self.unpacked(base) as root:
            yield root
            run("umoci", "repack", "--image", f"{self.path}:{tag}", root.parent)

    def add(self, base: str, tag: str, layer: bytes | Path, annotations: Mapping[str, str] | None = None) -> None:
        """Adds a layer exactly as it is, uncompressed. A file is moved into the layout."""
        manifest = self.manifest(base)
        config = json.loads(self.blob(manifest["config"]).read_text())
        added = self.put("application/vnd.oci.image.layer.v1.tar", layer)
        config["rootfs"]["diff_ids"].append(added["digest"])
        config.pop("history", None)
        manifest["layers"].append(added | {"annotations": annotations or {}})
        manifest["config"] = self.put(manifest["config"]["mediaType"], json.dumps(config).encode())
        self.tag(tag, "application/vnd.oci.image.manifest.v1+json", manifest)

    def entry(self, tag: str) -> dict[str, Any]:
        entries = json.loads((self.path / "index.json").read_text())["manifests"]
        return next(dict(entry) for entry in entries if entry["annotations"][TAG] == tag)

    def manifest(self, tag: str) -> Any:
        return json.loads(self.blob(self.entry(tag)).read_text())

    def blob(self, descriptor: Mapping[str, Any]) -> Path:
        return self.path / "blobs" / str(descriptor["digest"]).replace(":", "/")

    def put(self, media_type: str, content: bytes | Path) -> dict[str, Any]:
        file = content if isinstance(content, Path) else self.folder / "draft"
        if isinstance(content, bytes):
            file.write_bytes(content)
        with open(file, "rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        descriptor = {"mediaType": media_type, "digest": f"sha256:{digest}", "size": file.stat().st_size}
        shutil.move(file, self.blob(descriptor))
        return descriptor

    def tag(self, tag: str, media_type: str, document: Mapping[str, Any]) -> None:
        index = json.loads((self.path / "index.json").read_text())
        entry = self.put(media_type, json.dumps({**document, "mediaType": media_type}).encode())
        others = [other for other in index["manifests"] if other["annotations"][TAG] != tag]
        index["manifests"] = [*others, entry | {"annotations": {TAG: tag}}]
        (self.path / "index.json").write_text(json.dumps(index))

    def configure(self, tag: str, *flags: str) -> None:
        run("umoci", "config", "--image", f"{self.path}:{tag}", *flags)

    def copy(self, tag: str, destination: str, *flags: str) -> None:
        run("skopeo", "--insecure-policy", "copy", "--quiet", *flags, f"oci:{self.path}:{tag}", destination)

    def push(self, tag: str, registry: str, *flags: str, name: str | None = None) -> str:
        """Gives the image's reference. Without `flags`, its layers are sent as they are."""
        flags = flags or ("--preserve-digests",)
        reference = f"{registry}/{name or tag}"
        self.copy(tag, f"docker://{reference}", "--dest-tls-verify=false", "--dest-no-creds", *flags)
        return reference


def member(name: str, content: bytes = b"", **fields: object) -> tuple[tarfile.TarInfo, bytes]:
    info = tarfile.TarInfo(name)
    for field, value in {"size": len(content), "mtime": 1_700_000_000, **fields}.items():
        setattr(info, field, value)
    return info, content


def tar(members: Iterable[tuple[tarfile.TarInfo, bytes]], file: Path | None = None) -> bytes:
    """With a `file`, it is written there instead."""
    buffer = io.BytesIO()
    with tarfile.open(file, "w", None if file else buffer, format=tarfile.PAX_FORMAT) as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def install(root: Path, program: str) -> None:
    """Copies one of this host's programs, and its libraries."""
    for file in [program, *re.findall(r"(/\S+) \(0x", run("ldd", program))]:
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])


def failure(server: Server, *command: object) -> str:
    """The error of a `pull` or a `build` that must fail."""
    failed = server.cli(*command, "--json", check=False)
    assert failed.returncode == 1 and failed.stdout, failed.stderr
    return str(json.loads(failed.stdout)[0]["error"])


def start(server: Server, name: str) -> str:
    return str(server.cli("start", name, "--detach").stdout).strip()


def pull_and_start(server: Server, image: str, name: str = "pulled") -> str:
    server.cli("pull", image, "--name", name)
    return start(server, name)


def disk_usage(*folders: Path) -> int:
    """Files that vanish meanwhile are left out."""
    blocks = 0
    listings = (listing for folder in folders for listing in os.walk(folder))
    for path in (Path(parent, name) for parent, inner, files in listings for name in inner + files):
        with contextlib.suppress(FileNotFoundError):
            blocks += path.lstat().st_blocks
    return blocks * 512
