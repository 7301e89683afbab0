"""Starts and stops the emulated machine."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import initramfs
from .channel import Channel, Command, LabError, OnOutput, Result
from .prepare import QEMU, cache_dir, files_dir, missing

SCRATCH = Path("/scratch")
"""An empty ext4 filesystem in the lab."""
OUTSIDE = "10.0.2.100"
"""Where the lab finds the servers that it was given."""

_BOOT_TIMEOUTS = (90, 180)
"""Now and then QEMU hangs before the kernel has printed a line, so there is a second try."""
_DISK_BYTES = 64 << 30
# virtiofsd fills the lab's pages behind QEMU's back. Unless the kernel clears a page first (init_on_alloc),
# QEMU goes on running its translation of the code that was there before.
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=1 cryptomgr.notests no_timer_check tsc=reliable "
    "audit=0 lsm=landlock nowatchdog rcupdate.rcu_cpu_stall_suppress=1 transparent_hugepage=madvise"
)
# Whenever any of QEMU's processors loads its x87 state, it rewrites a word of the first one's flags with no lock
# (`cpu_clear_ignne`). That word also says whether a nested guest is running, so no program may use the first.
_SPARE_FIRST_PROCESSOR = "isolcpus=0"


class Lab:
    """A booted lab. It sees the host's files as they were when it first read them, and its writes stay its own.

    Folders in `shares` are live and writable on both sides. `ports` TCP ports, listed in `self.ports`, lead
    from the host's loopback to the same number on the lab's `eth0`. No connection leads out, but to a test's own
    `servers`, each at its port of `OUTSIDE`. With `systemd`, the host's is its first process, and
    `/var/lib/aenv` is on its disk.
    """

    def __init__(
        self,
        *,
        kernel: str = "backports",
        memory_mib: int = 4096,
        shares: Sequence[Path] = (),
        ports: int = 0,
        servers: Sequence[tuple[str, int]] = (),
        systemd: bool = False,
    ) -> None:
        if reason := missing():
            raise LabError(reason)
        for share in shares:
            if not share.is_dir():
                raise LabError(f"cannot share {share}: it is not a folder")
        self._kernel = files_dir() / kernel
        self._servers, self._systemd = servers, systemd
        self._forwarded = _free_ports(ports)
        self.ports = list(self._forwarded)
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-lab-")))
            self._processes = stack.enter_context(contextlib.ExitStack())
            self._memory_mib, self._shares = memory_mib, [share.resolve() for share in shares]
            self._make_disk()
            self._power_on()
            self._stack = stack.pop_all()

    def __enter__(self) -> "Lab":
        return self

    def __exit__(self, *_: object) -> None:
        self.power_off()

    def power_off(self) -> None:
        self._stack.close()

    def cut_power(self) -> None:
        """Boots again from what had reached the disk."""
        self._processes.close()
        self._power_on()

    def reboot(self, timeout: float = 300) -> None:
        """Has systemd take the machine down, and boots it again."""
        self.start("systemctl reboot")
        try:
            self._qemu.wait(timeout)
        except subprocess.TimeoutExpired:
            raise LabError(f"the lab did not go down:\n{self.console()}") from None
        self.cut_power()

    def console(self) -> str:
        """What the lab's kernel and QEMU have printed."""
        return (self._folder / "console").read_text(errors="replace")

    def start(
        self, command: str, *, env: Mapping[str, str] | None = None, on_output: OnOutput | None = None
    ) -> Command:
        """Starts a shell command as root, in the host's current folder and with its PATH."""
        defaults = {
            "PATH": os.environ["PATH"],
            "HOME": "/root",
            "TMPDIR": str(SCRATCH / "tmp"),
            "AENV_CACHE_DIR": str(cache_dir()),
        }
        return self._channel.start(command, os.getcwd(), {**defaults, **(env or {})}, on_output)

    def run(
        self, command: str, *, env: Mapping[str, str] | None = None, timeout: float = 120, check: bool = True
    ) -> Result:
        """Runs a shell command to its end."""
        result = self.start(command, env=env).wait(timeout)
        if check and result.code != 0:
            raise LabError(f"`{command}` exited with {result.code}:\n{result.stdout}{result.stderr}")
        return result

    def _make_disk(self) -> None:
        with open(self._folder / "disk", "wb") as disk:
            disk.truncate(_DISK_BYTES)
        lazily = "lazy_itable_init=1,lazy_journal_init=1,assume_storage_prezeroed=1,nodiscard"
        subprocess.run(["mke2fs", "-qt", "ext4", "-E", lazily, self._folder / "disk"], check=True, timeout=60)

    def _power_on(self) -> None:
        for timeout in _BOOT_TIMEOUTS:
            self._channel = self._boot(self._memory_mib, self._shares)
            if self._channel.wait_for_agent(timeout):
                return
            self._processes.close()
        raise LabError(f"the lab did not boot:\n{self.console()}")

    def _boot(self, memory_mib: int, shares: Sequence[Path]) -> Channel:
        (self._folder / "initramfs").write_bytes(initramfs.build(files_dir(), self._kernel, shares, self._systemd))
        filesystems = self._export("host", Path("/"), "always")
        for index, share in enumerate(shares):
            filesystems += self._export(f"share{index}", share, "none")
        forwards = "".join(f",hostfwd=tcp:127.0.0.1:{port}-:{port}" for port in self._forwarded)
        for host, port in self._servers:
            forwards += f",guestfwd=tcp:{OUTSIDE}:{port}-cmd:{files_dir()}/busybox nc {host} {port}"
        ours, theirs = socket.socketpair()
        with theirs:
            options = [
                ("-machine", "q35,memory-backend=memory,sata=off,smbus=off"),
                ("-accel", "tcg"),
                # With the "fast" string instructions the kernel copies byte by byte, and each is emulated.
                ("-cpu", "max,la57=off,erms=off,fsrm=off,fsrs=off,fzrm=off,fsrc=off"),
                ("-smp", "3"),
                ("-object", f"memory-backend-memfd,id=memory,size={memory_mib}M,share=on"),
                ("-kernel", str(self._kernel / "image")),
                ("-initrd", "initramfs"),
                ("-append", f"{_KERNEL_ARGUMENTS} {_SPARE_FIRST_PROCESSOR}"),
                ("-display", "none"),
                ("-serial", "stdio"),
                ("-drive", "file=disk,format=raw,if=virtio,cache=unsafe,discard=unmap"),
                ("-netdev", f"user,id=net,restrict=on,ipv6=off{forwards}"),
                ("-device", "virtio-net-pci,netdev=net,romfile="),
                ("-chardev", f"socket,id=agent,fd={theirs.fileno()}"),
                ("-device", "virtio-serial-pci,max_ports=2"),
                ("-device", "virtserialport,chardev=agent"),
                *filesystems,
            ]
            words = [word for pair in options for word in pair]
            self._qemu = self._spawn([QEMU, "-nodefaults", "-no-reboot", *words], theirs)
        return Channel(ours)

    def _export(self, tag: str, folder: Path, cache: str) -> list[tuple[str, str]]:
        """Serves a folder of the host, and returns QEMU's options for it."""
        source = str(folder).replace("\\", "\\\\").replace(",", "\\,")
        (self._folder / tag).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._folder / tag))
            listener.listen()
            options = f"source={source},cache={cache},sandbox=chroot,log_level=warn"
            daemon = [str(files_dir() / "virtiofsd"), f"--fd={listener.fileno()}", "--rlimit-nofile=0", "-o", options]
            self._spawn(daemon, listener)
        return [("-chardev", f"socket,id={tag},path={tag}"), ("-device", f"vhost-user-fs-pci,chardev={tag},tag={tag}")]

    def _spawn(self, command: list[str], inherited: socket.socket) -> subprocess.Popen[bytes]:
        """Starts a process that ends with the lab, or with us if we are killed."""
        with open(self._folder / "console", "ab") as console:
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[inherited.fileno()],
            )
        self._processes.callback(process.wait, 30)
        self._processes.callback(process.kill)
        return process


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
