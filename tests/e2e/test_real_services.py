"""A web application, PostgreSQL and Redis, from a Compose file and from images that umoci made."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from guests import PROGRAMS
from harness import CACHE, eventually
from image_services import DAEMONS, registry_config
from image_tools import member, tar

SHOP = PROGRAMS / "shop"
FILES = CACHE / "real-services.tar"
PATH = "--config.env=PATH=/usr/lib/postgresql/15/bin:/usr/sbin:/usr/bin"
CONFIGS = {
    "web": ["--config.cmd=python3", "--config.cmd=/srv/web.py"],
    "postgres": [
        "--config.env=PGDATA=/var/lib/postgresql/data",
        "--config.entrypoint=/srv/postgres.sh",
        "--config.cmd=postgres",
        "--config.cmd=--listen_addresses=*",
    ],
    "redis": ["--config.user=redis", "--config.cmd=redis-server", "--config.cmd=--protected-mode no"],
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(
        not FILES.exists(), reason="its files are missing: run `tests/setup.d/real-services.sh --fetch`"
    ),
]


@pytest.fixture(scope="module")
def pushed(layout, registry):
    layout.add("scratch", "debian", Path(shutil.copy(FILES, layout.folder)))
    scripts = [member(f"srv/{file.name}", file.read_bytes(), mode=0o755) for file in SHOP.iterdir() if file.is_file()]
    layout.add("debian", "scripts", tar(scripts))
    for name, flags in CONFIGS.items():
        layout.configure("scripts", f"--tag={name}", PATH, *flags)
        layout.push(name, registry)


@pytest.fixture
def images(server, pushed, registry, registry_storage, tmp_path):
    """The registry. The lab reaches nothing outside, so it runs its own at that address, over the same files."""
    if server.backend == "container":
        yield registry
        return
    config = tmp_path / "registry.yaml"
    config.write_text(registry_config(registry, registry_storage))
    inside = server.lab.start(f"exec {DAEMONS}/bin/docker-registry serve {config}")
    eventually(lambda: server.host(f"curl -s {registry}/v2/ || :"), 300)
    yield registry
    inside.signal(signal.SIGKILL)


@pytest.mark.both
def test_each_copy_commits_over_the_connection_that_it_had(server, images):
    def ask(sandbox, *paths):
        return json.loads(server.cli("exec", sandbox, "python3", "/srv/ask.py", *paths).stdout)

    def committed(sandbox):
        query = ["psql", "-qAt", "-U", "postgres", "-c", "select item from items order by n"]
        return server.cli("exec", "--service", "db", sandbox, *query).stdout.split()

    def finish(child):
        answer = ask(child, f"add/{child}", "commit")
        assert answer == {"sessions": before["sessions"], "rows": ["tea", child], "cached": ["tea", child]}

    server.file.write_text(f'group "real-shop" compose="{SHOP}/compose.yaml" {{ arg REGISTRY="{images}"; }}')
    with server.popen("apply", server.file, stderr=subprocess.STDOUT) as applying:
        output, _ = applying.communicate(timeout=3000)
    assert applying.returncode == 0, output
    (parent,) = server.fork("real-shop")
    before = ask(parent, "add/tea")
    assert before["rows"] == ["tea"] and committed(parent) == []

    children = server.fork(parent, 32 if server.backend == "container" else 2)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(finish, children))
        assert list(threads.map(committed, children)) == [["tea", child] for child in children]
    assert committed(parent) == []
    assert ask(parent, "commit") == before and committed(parent) == ["tea"]
    server.delete_sandboxes()
    server.cli("destroy", server.file)
