"""What a release stored with memory, or left running, must go on under this build. Memory suits only a like machine."""

import contextlib
from pathlib import Path

import pytest
from harness import BINARY, CACHE, EXAMPLE, STOCK_CRIU, Server

RELEASES = (Path(__file__).parent / "homes/releases").read_text().split()
STATE = "notes list; cat /work/file"


@pytest.fixture(params=RELEASES)
def old_server(request):
    binary = CACHE / f"releases/aenv-{request.param}"
    if not binary.exists():
        pytest.skip("that release is not built: run `tests/setup.d/releases.sh --fetch`")
    with contextlib.closing(Server(criu=STOCK_CRIU)) as server:
        server.binary = binary
        yield server.start()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [Server.shutdown, Server.kill])
def test_sandboxes_and_snapshots_keep_their_memory_through_an_upgrade(old_server, stop):
    server = old_server
    server.cli("apply", EXAMPLE)
    paused, running = server.fork("snap", 2)
    states = {}
    for sandbox in (paused, running):
        states[sandbox] = server.sh(sandbox, f"notes add {sandbox} >/dev/null; echo {sandbox} >/work/file; {STATE}")
    server.cli("snapshot", running, "--name", "kept")
    server.cli("pause", paused)
    stop(server)

    server.binary = BINARY
    del server.settings["criu"]
    server.start()
    assert server.sh(server.fork("kept")[0], STATE) == states[running]
    for sandbox, state in states.items():
        server.api("POST", f"/aenv/v1/sandboxes/{sandbox}/connect").raise_for_status()
        assert server.sh(sandbox, STATE) == state
        later = server.sh(sandbox, f"notes add later >/dev/null; echo later >>/work/file; {STATE}")
        (child,) = server.fork(sandbox)
        server.cli("pause", child)
        server.cli("resume", child)
        assert server.sh(server.fork(child)[0], STATE) == later
    server.cli("apply", EXAMPLE)
    assert "written before the snapshot" in server.sh(server.fork("snap")[0], "notes list")
