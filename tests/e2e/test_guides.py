"""The README, the quick start and the guides, as they are printed, and the manual's links."""

import contextlib
import re
import shutil
from pathlib import Path

import manual
import pytest
from cluster_support import Cluster, Host, Role, services
from harness import BINARY, ROOT, Server, variables
from image_services import DAEMONS, installed

pytestmark = pytest.mark.quick


def follow(guide, server, folder, **more):
    manual.follow(f"docs/guides/{guide}.md", folder, server.env() | more)
    assert server.json("ls") == []


def copy_of(example, tmp_path):
    return shutil.copytree(ROOT / "examples" / example, tmp_path / example)


@pytest.mark.quick(every_case=True)
@pytest.mark.parametrize("page", ["README.md", "docs/quickstart.md"])
def test_the_first_steps_in_a_new_home(page, tmp_path):
    for name in ("deploy", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    # The README also gives the command that runs this test.
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/run").symlink_to("/bin/true")
    with contextlib.closing(Server()) as server:
        try:
            manual.follow(page, tmp_path, variables(server.settings) | {"AENV_BIN": str(BINARY)})
        finally:
            if (server.home / "server.json").exists():
                server.host(f"export AENV_HOME={server.home}; {BINARY} rm --all; {BINARY} shutdown")


def test_an_rl_loop(team, tmp_path):
    follow("rl-loop", team, copy_of("rollout", tmp_path))


def test_a_tree_search(team, tmp_path):
    follow("tree-search", team, copy_of("tree-search", tmp_path))


def test_moving_from_e2b(team, tmp_path):
    follow("from-e2b", team, tmp_path)


def test_moving_from_docker(image_server, layout, registry, tmp_path):
    path = f"{installed(DAEMONS / 'bin/docker').parent}:{manual.PATH}"
    layout.push("busybox", registry, name="library/busybox:1.37")
    server = image_server(registry_mirrors=f"docker.io=http://{registry}")
    try:
        follow("from-docker", server, tmp_path, PATH=path)
    finally:
        server.cli("docker", "stop")


def test_running_a_cluster(tmp_path):
    blocks = {block.name: block.text for block in manual.blocks("docs/guides/cluster.md")}
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with services(), contextlib.closing(Cluster()) as cluster:

        def start(name, where):
            """Runs a block on a host of its own, which has that name."""
            host = cluster.hosts[name] = Host()
            wrapper = [*host.enter, "unshare", "--uts", "env", "--chdir", tmp_path]
            script = f"echo {name} >/proc/sys/kernel/hostname\n{blocks[where]}"
            address, environment = f"{host.address}:8000", {"PATH": manual.PATH}
            return Role(["-ec", script], address, wrapper, environment, Path("/bin/bash")).launch()

        # The reader puts in the addresses of their own stores, and so does this.
        settings = blocks["with your own values"]
        for name, value in variables(cluster.stores).items():
            settings, count = re.subn(rf"{name}=\S+", f"{name}={value}", settings)
            assert count == 1, name
        cluster.host(f"cd {tmp_path}\n{settings}")
        cluster.key = cluster.admin_key = (tmp_path / "admin.key").read_text().strip()

        for name in ("node-1", "node-2"):
            cluster.nodes[name] = start(name, "on each node")
        cluster.schedulers.append(start("scheduler", "on the scheduler"))
        cluster.gateways.append(start("gateway", "on the gateway"))
        cluster.wait_for_roles()
        manual.follow("docs/guides/cluster.md", tmp_path, {"GATEWAY": cluster.hosts["gateway"].address})


def test_output_that_differs_from_a_guides_is_noticed():
    assert manual.matches("a  …\n…\nz.", "a b\nc\nd\nz.\n")
    for printed in ("a b\nzz", "a b\nz.\nmore", "before\na b\nz.", ""):
        assert not manual.matches("a  …\n…\nz.", printed)


def prose(page):
    return manual.FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them, which numbers a heading that repeats."""
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {*slugs, *(f"{slug}-{number}" for slug in slugs for number in range(1, slugs.count(slug)))}


def test_every_link_of_the_manual_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))]
    assert len(links) > 100
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or anchor and anchor not in anchors(target):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)
