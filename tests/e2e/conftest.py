import contextlib
import os
import signal
import time
from functools import cache
from pathlib import Path

import pytest
from authoring import team  # noqa: F401
from cluster_support import running_cluster
from dashboard_support import page  # noqa: F401
from harness import BINARY, EXAMPLE, Server
from image_fixtures import *  # noqa: F403
from lab_server import LabServer, lab, new_lab_server  # noqa: F401
from shipped import packages  # noqa: F401

from tests.lab import Lab

LAB_FIXTURES = {"lab", "stock_lab", "new_lab_server"}
FIRST_CASES = {}
"""By test function. They are noted as they are collected, since pytest then reorders them."""


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are too slow for CI")
    parser.addoption("--tier", choices=["quick", "rest"], help="run only what is marked `quick`, or the rest")
    parser.addoption("--until", type=int, help="skip the tests that have not begun by then, in seconds since 1970")
    parser.addoption("--cluster", action="store_true", help="make the shared server a cluster of three nodes")
    parser.addoption("--turn", choices=["together", "alone"], help="run only what can run beside others, or the rest")
    parser.addoption("--claims", type=Path, help="a folder through which several runs share out the files of tests")


def pytest_configure(config):
    if not os.environ.get("AENV_TESTS_OFFLINE"):
        raise pytest.UsageError("these tests must have no route out: run them with tests/e2e/run")
    if not BINARY.exists():
        raise pytest.UsageError(f"{BINARY} is not built: run tests/run, or set AENV_BIN")
    if config.getoption("--slow") and config.getoption("--tier") == "quick":
        raise pytest.UsageError("no slow test is in the quick tier: run tests/run --full")
    # A run that is cut short still stops its servers.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        both = metafunc.definition.get_closest_marker("both")
        only = "firecracker" if metafunc.definition.get_closest_marker("microvm") else "container"
        metafunc.parametrize("backend", ["container", "firecracker"] if both else [only], scope="session")


def pytest_itemcollected(item):
    FIRST_CASES.setdefault(item.function, item)
    if "[firecracker" in item.name or "test_lab" in item.nodeid or LAB_FIXTURES & set(item.fixturenames):
        item.add_marker("in_lab")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if (
                item.get_closest_marker("slow")
                or item.get_closest_marker("slow_in_lab")
                and "[firecracker" in item.name
            ):
                item.add_marker(pytest.mark.skip(reason="slow: runs with tests/run --full, or tests/e2e/run --slow"))
    if tier := config.getoption("--tier"):
        items[:] = [item for item in items if is_quick(item) == (tier == "quick")]
    # The lab comes last, so that it never runs beside CRIU. If time runs out, it is for what containers have also run.
    items.sort(key=lambda item: (is_in_lab(item), is_in_lab(item) and item.get_closest_marker("both") is not None))
    if choice := config.getoption("--turn"):
        items[:] = [item for item in items if needs_the_host(item) == (choice == "alone")]


def is_quick(item):
    quick = item.get_closest_marker("quick")
    return quick is not None and (quick.kwargs.get("every_case", False) or item is FIRST_CASES[item.function])


def is_in_lab(item):
    return item.get_closest_marker("in_lab") is not None


def needs_the_host(item):
    return is_in_lab(item) or item.get_closest_marker("alone") is not None


def pytest_runtestloop(session):
    if not (claims := session.config.getoption("--claims")) or session.testsfailed:
        return None

    @cache
    def claim(name):
        try:
            (claims / name).mkdir()
        except FileExistsError:
            return False
        return True

    mine = (item for item in session.items if claim(item.path.name))
    following = next(mine, None)
    while (item := following) and not (session.shouldfail or session.shouldstop):
        following = next(mine, None)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    until = item.config.getoption("--until")
    if until and time.time() > until:
        item.add_marker(pytest.mark.skip(reason="out of time: runs with tests/run --full"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        values = getattr(item, "funcargs", {}).values()
        for server in {value for value in values if isinstance(value, Server)}:
            with contextlib.suppress(Exception):
                report.sections.append(("the server's log", server.log()[-3000:]))
        for machine in {getattr(value, "lab", value) for value in values if isinstance(value, Lab | LabServer)}:
            with contextlib.suppress(Exception):
                report.sections.append(("the lab's console", machine.console()[-8000:]))
    return report


def _start(request, backend):
    return Server().start() if backend == "container" else request.getfixturevalue("new_lab_server")()


@pytest.fixture(scope="session")
def shared_server(request, backend):
    """One for each backend, for fixtures that outlive a test."""
    if backend == "container" and request.config.getoption("--cluster"):
        with running_cluster() as cluster:
            yield cluster
        return
    server = _start(request, backend)
    yield server
    server.close()


@pytest.fixture
def server(shared_server):
    """The shared server. A test's sandboxes in the default project are deleted after it, and its names stay."""
    yield shared_server
    shared_server.delete_sandboxes()


@pytest.fixture
def own_server(request, backend):
    server = _start(request, backend)
    yield server
    server.close()


@pytest.fixture
def new_server():
    """Starts servers on the container backend, with the settings given."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            server = Server(**settings)
            stack.callback(server.close)
            return server.start()

        yield start


@pytest.fixture
def sdk(server, monkeypatch):
    """Points the E2B SDKs of this process at the shared server."""
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(scope="session")
def applied_example(shared_server):
    shared_server.cli("apply", EXAMPLE)


@pytest.fixture
def example(server, applied_example):
    """The shared server, with the template `py`, the snapshot `snap` and the pool `rollouts`."""
    return server
