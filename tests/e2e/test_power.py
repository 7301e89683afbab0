"""The lab's power is cut while snapshots are being taken."""

import contextlib
import itertools
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from authoring import SMALL
from direct import Direct
from e2b import Volume
from harness import eventually
from lab_server import LabServer

from tests.lab import Lab, missing

CUTS = 3


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("guests", ["container", "firecracker"])
def test_lab_power_cuts_lose_nothing_that_was_acknowledged(guests, monkeypatch):
    if reason := missing():
        pytest.skip(reason)
    if guests == "firecracker" and not shutil.which("firecracker"):
        pytest.skip("`firecracker` is not on PATH")
    chance, numbers, snapshots, paused = random.Random(3), itertools.count(), [], {}
    show = "read -r file </count; read -r memory </dev/shm/count; echo $file $memory"

    def take_snapshots(api, sandbox):
        with contextlib.suppress(httpx.TransportError):
            for number in numbers:
                api.run(sandbox, f"echo {number} >/count; echo {number} >/dev/shm/count")
                api.call("POST", f"/sandboxes/{sandbox}/snapshots", name=f"snapshot-{number}")
                snapshots.append(number)

    with (
        Lab(ports=1) as lab,
        contextlib.closing(LabServer(lab, backend=guests)) as server,
        ThreadPoolExecutor() as thread,
    ):
        server.start().apply(f'template "app" {{ {SMALL}; }}\npool "spares" from="app" warm=1')
        api = Direct(server)
        for name, value in server.env().items():
            monkeypatch.setenv(name, value)
        volume = Volume.create("kept")
        for cut in range(CUTS):
            sleeper, busy = api.fork("app", 2)
            api.run(sleeper, f"echo {cut} >/count; echo {cut} >/dev/shm/count")
            taking, before = thread.submit(take_snapshots, api, busy), len(snapshots)
            eventually(lambda before=before, taking=taking: len(snapshots) > before or taking.done(), 120)
            time.sleep(chance.uniform(0, 3))
            volume.write_file(f"/{cut}", "written")
            api.call("POST", f"/sandboxes/{sleeper}/pause")
            paused[sleeper] = cut
            lab.cut_power()
            assert not taking.exception(), f"{taking.exception()}\n{server.log()}\n{lab.console()[-4000:]}"

            server.start()
            assert api.states().get(busy, "stopped") == "stopped"
            for number in snapshots[before:]:
                (child,) = api.fork(f"snapshot-{number}")
                assert api.run(child, show) == f"{number} {number}"
                api.delete(child)
            eventually(lambda: server.json("status")["pools"][0]["ready"] == 1, 120)
        for sleeper, cut in paused.items():
            api.call("POST", f"/aenv/v1/sandboxes/{sleeper}/connect")
            assert (api.run(sleeper, show), volume.read_file(f"/{cut}")) == (f"{cut} {cut}", "written")
        print(f"{len(snapshots)} snapshots and {len(paused)} pauses survived {CUTS} cuts")
