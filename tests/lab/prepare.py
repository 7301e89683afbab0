"""Gets what the lab needs. This is the only part that uses the network."""

import lzma
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from .channel import LabError

QEMU = "qemu-system-x86_64"
_SUITE = "bookworm"
_BACKPORTS = f"{_SUITE}-backports"
KERNELS = {"backports": _BACKPORTS, "stock": _SUITE}
"""By name, the suite that each comes from: Linux 6.12, and Debian 12's own 6.1."""
_TOOLS = {"zstd": "zstd", "depmod": "kmod", "mke2fs": "e2fsprogs", "nft": "nftables", "ip": "iproute2"}


def cache_dir() -> Path:
    return Path(os.environ.get("AENV_CACHE_DIR") or "/var/cache/aenv").absolute()


def files_dir() -> Path:
    """Holds `busybox`, `virtiofsd`, and each kernel's `image` and `lib/modules`. The name changes with that layout."""
    return cache_dir() / "lab-2"


def missing() -> str | None:
    """Why the lab cannot start, or None if it can."""
    lacks = [tool for tool in _TOOLS if not shutil.which(tool)]
    if not _qemu_is_recent():
        lacks.append("QEMU 10")
    if not files_dir().is_dir():
        lacks.append(str(files_dir()))
    return f"the lab lacks {', '.join(lacks)}: run `python3 -m tests.lab prepare` as root" if lacks else None


def prepare() -> None:
    """Installs QEMU and a few tools, and unpacks kernels into the cache. The system's apt sources stay as they are."""
    if missing() is None:
        return
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir()) as folder:
        work = Path(folder)
        apt = _Apt(work)
        if packages := [package for tool, package in _TOOLS.items() if not shutil.which(tool)]:
            apt.install(*packages)
        if not _qemu_is_recent():
            apt.install("-t", _BACKPORTS, "qemu-system-x86")
        if not files_dir().is_dir():
            _unpack_files(apt, work / "files")
            (work / "files").rename(files_dir())


def _qemu_is_recent() -> bool:
    """Under QEMU 7.2, Debian 12's own, starting a nested guest panics the kernel."""
    if not shutil.which(QEMU):
        return False
    version = re.search(r"version (\d+)", _output(QEMU, "--version"))
    return version is not None and int(version[1]) >= 10


def _unpack_files(apt: "_Apt", files: Path) -> None:
    for name, suite in KERNELS.items():
        _unpack_kernel(apt.unpack(apt.dependency(f"linux-image-cloud-amd64/{suite}")), files / name)
    shutil.copy(next(apt.unpack("busybox-static").glob("**/bin/busybox")), files)
    # The kernel has no 9p, and Debian 12's only virtiofsd is the one that came with QEMU 7.2.
    shutil.copy(apt.unpack(f"qemu-system-common/{_SUITE}") / "usr/lib/qemu/virtiofsd", files)


def _unpack_kernel(package: Path, folder: Path) -> None:
    (modules,) = package.glob("**/lib/modules/*")
    (folder / "lib/modules").mkdir(parents=True)
    modules = modules.rename(folder / "lib/modules" / modules.name)
    # Decompressing is slow under emulation, so the kernel and its modules are stored plain.
    for packed in list(modules.rglob("*.ko.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()
    _output("depmod", "-b", str(folder), modules.name)
    (folder / "image").write_bytes(_quickest_form((package / f"boot/vmlinuz-{modules.name}").read_bytes()))


def _quickest_form(bzimage: bytes) -> bytes:
    """The ELF inside, if it is packed with zstd. Linux 6.1's is not, and boots only as a bzImage."""
    offset, length = struct.unpack_from("<II", bzimage, 0x248)
    start = (bzimage[0x1F1] + 1) * 512 + offset
    payload = bzimage[start : start + length - 4]  # The last four bytes hold the unpacked size.
    if not payload.startswith(b"\x28\xb5\x2f\xfd"):
        return bzimage
    return subprocess.run(["zstd", "-dc"], input=payload, capture_output=True, check=True, timeout=60).stdout


class _Apt:
    """apt with lists of its own, which add backports from the system's mirror."""

    def __init__(self, work: Path) -> None:
        self._work = work
        targets = _output("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
        mirror = re.search(rf"^{_SUITE} (\S+)$", targets, re.MULTILINE)
        if mirror is None:
            raise LabError("the lab is prepared from Debian 12's packages, and apt has no source for them")
        (work / "sources.list").write_text("".join(f"deb {mirror[1]} {s} main\n" for s in (_SUITE, _BACKPORTS)))
        for folder in ("lists/partial", "cache/archives/partial", "parts"):
            (work / folder).mkdir(parents=True)
        self._options = [
            f"-oDir::Etc::SourceList={work}/sources.list",
            f"-oDir::Etc::SourceParts={work}/parts",
            f"-oDir::State::Lists={work}/lists",
            f"-oDir::Cache={work}/cache",
            "-oAPT::Sandbox::User=root",
            "-oAcquire::Retries=3",
        ]
        _output("apt-get", *self._options, "update", "--error-on=any")

    def install(self, *arguments: str) -> None:
        _output("apt-get", *self._options, "install", "-y", "--no-install-recommends", *arguments)

    def dependency(self, package: str) -> str:
        return str(re.findall(r"Depends: (\S+)", _output("apt-cache", *self._options, "depends", package))[0])

    def unpack(self, package: str) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._work))
        _output("apt-get", *self._options, "download", package, cwd=folder)
        _output("dpkg-deb", "-x", str(next(folder.glob("*.deb"))), str(folder / "root"))
        return folder / "root"


def _output(*command: str, cwd: Path | None = None) -> str:
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900, check=False)
    if done.returncode != 0:
        raise LabError(f"`{' '.join(command)}` failed:\n{done.stderr}")
    return done.stdout
