"""Writes the lab's initramfs."""

import stat
import sys
from collections.abc import Sequence
from pathlib import Path

# Others, such as nftables' many, are loaded on first use. A kernel may have one built in, or lack it.
_TO_BOOT = ("virtio_pci", "virtiofs", "virtio_console", "virtio_blk", "virtio_net", "ext4", "overlay")
_MODULES = (*_TO_BOOT, "kvm-amd", "ublk_drv", "loop", "tun", "veth")
_HERE = Path(__file__).parent


def build(files: Path, kernel: Path, shares: Sequence[Path], systemd: bool) -> bytes:
    contents = {
        "init": (_HERE / "init.sh").read_bytes(),
        "agent.py": (_HERE / "agent.py").read_bytes(),
        "steady.py": (_HERE / "steady.py").read_bytes(),
        "bin/busybox": (files / "busybox").read_bytes(),
        "config/kernel": f"{kernel.resolve()}\n".encode(),
        "config/python": f"{Path(sys.executable).resolve()}\n".encode(),
    }
    contents |= {f"config/share{index}": f"{share}\n".encode() for index, share in enumerate(shares)}
    contents |= {"config/systemd": b""} if systemd else {}
    contents |= {f"modules/{index:02}-{path.name}": path.read_bytes() for index, path in enumerate(_modules(kernel))}
    folders = ("bin", "config", "modules", "proc", "dev", "host", "disk", "root")
    entries = [(name, stat.S_IFDIR, b"") for name in folders]
    entries += [(name, stat.S_IFREG, data) for name, data in contents.items()]
    entries += [("bin/sh", stat.S_IFLNK, b"busybox"), ("TRAILER!!!", 0, b"")]
    return b"".join(_cpio_entry(inode, *entry) for inode, entry in enumerate(entries))


def _modules(kernel: Path) -> list[Path]:
    """The modules to load at boot, each after those that it needs."""
    (folder,) = (kernel / "lib/modules").iterdir()
    lines = [line.replace(":", "").split() for line in (folder / "modules.dep").read_text().splitlines()]
    needs = {Path(paths[0]).stem: paths for paths in lines}
    return list(dict.fromkeys(folder / path for name in _MODULES for path in reversed(needs.get(name, []))))


def _cpio_entry(inode: int, name: str, kind: int, data: bytes) -> bytes:
    fields = (inode, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    header = ("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0").encode()
    return header + bytes(-len(header) % 4) + data + bytes(-len(data) % 4)
