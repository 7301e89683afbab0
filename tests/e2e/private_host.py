"""A stand-in for a machine, on which dockerd, containerd and a kubelet can do as they like.

It has its own network, processes, mounts, files, devices and cgroups, and cannot write the machine's sysctls.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cluster_support import HUB, Host
from harness import CACHE, Server, eventually
from image_services import DAEMONS, run

_SCRIPT = Path(__file__).parent / "programs/private_host.sh"
_JOIN = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
_NAMESPACES = ["--mount", "--pid", "--uts", "--ipc", "--cgroup"]


class PrivateHost:
    """`folder` is at the same path inside."""

    def __init__(self, folder: Path, network: Host, init: int, cgroups: Sequence[Path]) -> None:
        self.folder, self.network = folder, network
        self._enter = [*_joining([it / "init" for it in cgroups]), "nsenter", "--target", str(init), "--all"]
        self._env = {"PATH": f"{DAEMONS}/bin:{DAEMONS}/sbin:/usr/sbin:/usr/bin", "HOME": str(folder)}
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    def run(self, *command: object, **options: Any) -> str:
        return run(*self._enter, *command, env=self._env, **options)

    def succeeds(self, *command: object) -> bool:
        words = [*self._enter, *map(str, command)]
        return subprocess.run(words, env=self._env, capture_output=True, timeout=60, check=False).returncode == 0

    def start(self, name: str, command: Sequence[object], ready: Callable[[], object] = lambda: True) -> None:
        """It ends with the host."""
        with open(self.folder / f"{name}.log", "wb") as log:
            words = [*self._enter, *map(str, command)]
            process = subprocess.Popen(words, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.daemons[name] = process
        eventually(lambda: process.poll() is not None or ready(), 120)
        assert process.poll() is None, self.log(name)

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")[-4000:]


class Client(Server):
    """The command line on a private host's network, pointed at a server that something else runs."""

    def __init__(self, host: PrivateHost, url: str, key: str, log: Callable[[], str]) -> None:
        super().__init__()
        self.url, self.key, self._log = url, key, log
        program = self.folder / "aenv"
        program.write_text(f'#!/bin/sh\nexec {shlex.join([*host.network.enter, str(self.binary)])} "$@"\n')
        program.chmod(0o755)
        self.binary = program

    def nodes(self) -> list[str]:
        """Their states, or none while nothing answers."""
        if self.cli("node", "ls", check=False).returncode != 0:
            return []
        return [node["state"] for node in self.json("node", "ls")]

    def log(self) -> str:
        return self._log()

    def close(self) -> None:
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def private_host() -> Iterator[PrivateHost]:
    """It is on the bridge of `cluster_support.services`, which leads nowhere else."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-host-")))
        for name in ("overlay", "var"):
            (folder / name).mkdir()
        network = stack.enter_context(contextlib.closing(Host()))
        run(*network.enter, "ip", "route", "add", "default", "via", HUB)
        cgroups = _new_cgroups(stack)
        listed = "\n".join(f"{hierarchy} {own}" for hierarchy, own in cgroups.items())
        command = [*network.enter, "unshare", *_NAMESPACES, "--fork", "--kill-child"]
        command += ["bash", str(_SCRIPT), str(folder), listed, str(CACHE)]
        # `unshare` leaves the top cgroup once its child has it as the root, so that it can hand controllers down.
        holder = subprocess.Popen([*_joining(list(cgroups.values())), *command], stdout=subprocess.PIPE, text=True)
        stack.callback(holder.communicate)
        stack.callback(holder.kill)
        init = int(eventually(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text))
        for own in cgroups.values():
            (own / "init/cgroup.procs").write_text(str(holder.pid))
        assert holder.stdout and holder.stdout.readline() == "ready\n"
        host = PrivateHost(folder, network, init, list(cgroups.values()))
        try:
            yield host
        finally:
            holder.kill()
            for process in host.daemons.values():
                process.wait(120)


def _joining(cgroups: Sequence[Path]) -> list[str]:
    return ["sh", "-ec", _JOIN, "sh", *map(str, cgroups), "--"]


def _new_cgroups(stack: contextlib.ExitStack) -> dict[Path, Path]:
    """By hierarchy. On version 1 each is below ours, whose limits then hold for it too."""
    ours = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    name, made = f"aenv-host-{uuid.uuid4().hex}", {}
    for _, place, kind, options, *_ in map(str.split, Path("/proc/mounts").read_text().splitlines()):
        if kind not in ("cgroup", "cgroup2") or not place.startswith("/sys/fs/cgroup"):
            continue
        parents = (path for controllers, path in ours.items() if controllers.split(",")[0] in options.split(","))
        own = made[Path(place)] = Path(place + next(parents, "")) / name
        stack.callback(eventually, lambda own=own: _remove(own), 120)
        for cgroup in (own, own / "init"):
            cgroup.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems") if "cpuset" in options.split(",") else ():
                (cgroup / setting).write_text((cgroup.parent / setting).read_text())
    return made


def _remove(cgroup: Path) -> bool:
    for folder, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not cgroup.exists()
