"""Makes images with umoci, and moves them with skopeo: neither shares any code with aenv."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Server
from image_services import installed, run

BUSYBOX = Path("/bin/busybox")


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

    def add(self, base: str, tag: str, tar: Path) -> None:
        """Adds a layer exactly as it is."""
        run("umoci", "raw", "add-layer", "--image", f"{self.path}:{base}", "--tag", tag, tar)

    def configure(self, tag: str, *flags: str) -> None:
        run("umoci", "config", "--image", f"{self.path}:{tag}", *flags)

    def copy(self, tag: str, destination: str, *flags: str) -> None:
        run("skopeo", "--insecure-policy", "copy", "--quiet", *flags, f"oci:{self.path}:{tag}", destination)

    def push(self, tag: str, registry: str, *flags: str, name: str | None = None) -> str:
        """Gives the image's reference."""
        reference = f"{registry}/{name or tag}"
        self.copy(tag, f"docker://{reference}", "--dest-tls-verify=false", "--dest-no-creds", *flags)
        return reference


def start(server: Server, name: str) -> str:
    return str(server.cli("start", name, "--detach").stdout).strip()


def pull_and_start(server: Server, image: str, name: str = "pulled") -> str:
    server.cli("pull", image, "--name", name)
    return start(server, name)


def disk_usage(*folders: Path) -> int:
    """Files that vanish meanwhile are left out."""
    blocks = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            blocks += path.lstat().st_blocks
    return blocks * 512
