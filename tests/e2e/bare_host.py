"""A root that has only BusyBox, glibc and CA certificates: no compiler, no apt, no nft and an empty cache."""

import contextlib
import re
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

import leaks
from image_services import run
from image_tools import BUSYBOX
from stand_ins import Answer, Request, stand_in

FILES = ["/etc/ssl/certs/ca-certificates.crt", "/lib64/ld-linux-x86-64.so.2"]
FILES += [f"/lib/x86_64-linux-gnu/{name}" for name in ("libc.so.6", "libm.so.6", "libgcc_s.so.1")]
_ENTER = """
cd "$1"
mount --bind . . && cd "$1"
for place in dev proc sys; do mount --rbind /$place $place; done
pivot_root . mnt
exec /bin/sh -c 'umount -l /mnt && exec sh -ec "$0"' "$2"
"""


class BareHost:
    def __init__(self, root: Path) -> None:
        self.root = root
        # A home's path names its cgroup, which all of the machine's homes see.
        self.home = Path(f"/var/lib/aenv-{uuid.uuid4().hex}")
        for name in ("bin", "dev", "etc", "mnt", "proc", "root", "run", "sys", "tmp"):
            (root / name).mkdir(parents=True)
        shutil.copy(BUSYBOX, root / "bin")
        for applet in set(run(BUSYBOX, "--list").split()) - {"busybox"}:
            (root / "bin" / applet).symlink_to("busybox")
        for file in FILES:
            (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, root / file[1:])

    def run(self, script: str) -> subprocess.CompletedProcess[str]:
        """Each script has mounts of its own, so its server is shut down as it ends."""
        tidy = "[ ! -e $AENV_HOME/server.json ] || { aenv rm --all; aenv shutdown; } >&2"
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        env |= {"AENV_HOME": str(self.home), "AENV_LISTEN": "127.0.0.1:0"}
        command = ["unshare", "--mount", "sh", "-ec", _ENTER, "sh", str(self.root), f"trap '{tidy}' EXIT\n{script}"]
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=500, check=False
        )
        left = run("bash", "-c", leaks.script(self.home))
        assert not left, f"{left}{done.stdout}{done.stderr}"
        return done


@contextlib.contextmanager
def published(folder: Path) -> Iterator[str]:
    """Gives the URL of a release's files."""

    def answer(request: Request) -> Answer:
        file = folder / request.path.removeprefix("/")
        is_there = re.fullmatch(r"/[\w.-]+", request.path) and file.is_file()
        return (200, {}, file.read_bytes()) if is_there else (404, {}, b"")

    with stand_in(answer) as server:
        yield f"http://{server.address}"


def install_command(release: str) -> str:
    return f"wget -qO- {release}/install.sh | AENV_RELEASE_URL={release} sh"
