"""`--refresh` reaches every source that can move, from any checkout."""

import image_services
import pytest
from authoring import plan, read
from harness import CACHE
from image_tools import member, tar

# There is no route to Debian's mirror. This lists one package, and bootstraps an image that has its version.
MMDEBSTRAP = """#!/bin/sh
case "$*" in *--simulate*) echo "Inst it ($(cat {folder}/version) Debian:12/stable [amd64])" >&2; exit;; esac
for argument; do case $argument in *root.tar) tar -cf "$argument" -C {root} . -C {folder} version;; esac; done
"""


def refreshes(server, text, publish):
    """What a file's template is built from as its source moves on."""

    def applied(*flags):
        server.apply(text, *flags)
        return read(server, "app", "/version")

    publish("1")
    assert applied() == ["1"]
    for old, new in ["12", "23"]:
        publish(new)
        assert (applied(), applied("--refresh")) == ([old], [new])
        assert plan(server, text)["app"][0] == plan(server, text, "--refresh")["app"][0] == "keep"


@pytest.fixture
def publish_image(layout, registry, prefix):
    def publish(version):
        layout.add("busybox", prefix, tar([member("version", version.encode())]))
        layout.push(prefix, registry)

    return publish


def test_debian_is_bootstrapped_again_once_its_packages_have_moved(new_server, layout, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/bin").symlink_to(CACHE / "bin")
    server = new_server(cache_dir=tmp_path / "cache")
    with layout.unpacked("busybox") as root:
        stand_in = tmp_path / "mmdebstrap"
        stand_in.write_text(MMDEBSTRAP.format(folder=tmp_path, root=root))
        stand_in.chmod(0o755)
        server.host(f"mount --bind {stand_in} /usr/bin/mmdebstrap")
        try:
            refreshes(server, 'template "app" { from debian="bookworm"; }', (tmp_path / "version").write_text)
        finally:
            server.host("umount /usr/bin/mmdebstrap")


@pytest.mark.parametrize("daemon", ["docker", pytest.param("buildkitd", marks=pytest.mark.slow)])
def test_a_dockerfile_is_built_again_once_its_base_has_moved(
    daemon, image_server, registry, prefix, publish_image, tmp_path_factory, monkeypatch
):
    monkeypatch.delenv("BUILDKIT_HOST", raising=False)
    with getattr(image_services, daemon)(tmp_path_factory.mktemp("builder")) as host:
        server = image_server(**{"docker_host" if daemon == "docker" else "buildkit_host": host})
        dockerfile = server.folder / "context/Dockerfile"
        dockerfile.parent.mkdir()
        dockerfile.write_text(f"ARG NAME={prefix}\nFROM {registry}/$NAME AS base\nFROM base\nRUN touch /built\n")
        refreshes(server, 'template "app" { from dockerfile="context/Dockerfile"; }', publish_image)


@pytest.mark.quick
@pytest.mark.parametrize(("name", "flags"), [("envs.aenv.kdl", []), ("renamed.aenv.kdl", ["--adopt"])])
def test_pins_follow_a_file_to_another_path(server, team, registry, prefix, publish_image, tmp_path, name, flags):
    project = team.json("status")["project"]
    server.cli("project", "grant", "--project", project, "--host-port", registry.rpartition(":")[2])
    text = f'template "app" {{ from image="{registry}/{prefix}"; }}'
    publish_image("1")
    team.apply(text)
    publish_image("2")
    team.file = tmp_path / name
    team.apply(text, *flags)
    assert read(team, "app", "/version") == ["1"]
    team.apply(text, "--refresh")
    assert read(team, "app", "/version") == ["2"]
