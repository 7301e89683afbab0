"""A server on Firecracker, in the lab. Its clients, the command line included, run outside."""

import json
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import pytest
from harness import BINARY, Server, eventually, variables

from tests.lab import SCRATCH, Command, Lab, missing

MOST_SERVERS = 16
"""That run at once."""


class LabServer(Server):
    backend = "firecracker"
    wide = 8

    def __init__(self, lab: Lab, **settings: object) -> None:
        super().__init__(**settings)
        self.lab = lab
        self.port = lab.ports.pop(0)
        self.home = SCRATCH / self.folder.name
        self.settings |= {"home": self.home, "listen": f"0.0.0.0:{self.port}"}
        self.runs: list[Command] = []

    def start(self) -> Self:
        run = self.lab.start(f"exec {shlex.quote(str(BINARY))} serve", env=variables(self.settings))
        self.runs.append(run)

        def listens() -> bool:
            assert run.running, f"the server ended as it started:\n{self.log()}"
            return "listening at" in run.output("stderr")

        eventually(listens, 180)
        self.url = f"http://127.0.0.1:{self.port}"
        self.key = self.admin_key = self.key or self.host(f"cat {self.home}/api-key").strip()
        return self

    def is_running(self) -> bool:
        return any(run.running for run in self.runs)

    def kill(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.runs[-1].signal(how)
        self.wait()

    def wait(self) -> None:
        self.runs[-1].wait(300)

    def host(self, script: str) -> str:
        return self.lab.run(f"exec bash -ec {shlex.quote(script)}", timeout=300).stdout

    def log(self) -> str:
        return "".join(run.output("stderr") for run in self.runs)

    def leftovers(self) -> list[str]:
        return super().leftovers() + [f"device {name}" for name in self.ublk_devices()]

    def ublk_devices(self) -> list[str]:
        """Those that no other home has a record of."""
        script = f"""
            shopt -s nullglob
            echo /sys/class/ublk-char/*
            for record in {SCRATCH}/*/block/devices/*; do
                [[ $record = {self.home}/* ]] || {{ read -r line <$record || :; echo "$line"; }}
            done
        """

        def look() -> set[str]:
            devices, *records = self.host(script).splitlines()
            theirs = {f"ublkc{json.loads(record).get('device')}" for record in records if record}
            return {Path(device).name for device in devices.split()} - theirs

        # Another home's device has no record for a moment as it comes and as it goes.
        if devices := look():
            time.sleep(3)
            devices &= look()
        return sorted(devices)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.lab.ports.append(self.port)


@pytest.fixture(scope="session")
def lab() -> Iterator[Lab]:
    if reason := missing():
        pytest.skip(reason)
    with Lab(ports=MOST_SERVERS) as lab:
        yield lab


@pytest.fixture(scope="session")
def new_lab_server(request: pytest.FixtureRequest) -> Callable[..., LabServer]:
    """Starts servers with the settings given. The caller closes them."""
    if not shutil.which("firecracker"):
        pytest.skip("`firecracker` is not on PATH")
    lab = request.getfixturevalue("lab")
    return lambda **settings: LabServer(lab, **settings).start()
