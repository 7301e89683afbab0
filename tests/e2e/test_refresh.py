"""`--refresh` reaches every source that can move, from any checkout."""

import image_services
import pytest
from authoring import plan, read
from harness import CACHE
from image_tools import member, tar

# There is no route to Debian's mirror. This lists one package, and bootstraps the image that follows it, with a report
# of what a package's script could do.
MMDEBSTRAP = """#!/bin/sh
case "$*" in *--simulate*) echo "Inst it ({version} Debian:12/stable [amd64])" >&2; exit;; esac
mkdir image; sed '1,/^exit$/d' "$0" | tar -xC image
printf {version} >image/version
chroot / sh -c '
    awk "{{ print \\$2 }}" /proc/self/uid_map
    sed -n "s/:.*//p" /proc/self/net/dev | grep -vE "tunl|sit|gre|vti|tnl|erspan" | tr -d " "
    for power in "ls {home}" "cat /etc/shadow" "touch /usr/file" "mount -t tmpfs none /tmp" "unshare --user true"; do
        $power >/dev/null 2>&1 && echo "$power"
    done' >image/powers
tar -cC image .
exit
"""


@pytest.fixture
def debian(new_server, layout, tmp_path):
    """A server with a cache of its own, and a function that sets the version of Debian's one package."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/bin").symlink_to(CACHE / "bin")
    server = new_server(cache_dir=tmp_path / "cache")
    with layout.unpacked("busybox") as root:
        server.host(f"tar -cf {tmp_path}/image.tar -C {root} .")
    stand_in = tmp_path / "mmdebstrap"

    def publish(version):
        script = MMDEBSTRAP.format(version=version, home=server.home)
        stand_in.write_bytes(script.encode() + (tmp_path / "image.tar").read_bytes())

    publish("1")
    server.host(f"chmod 755 {stand_in}; mount --bind {stand_in} /usr/bin/mmdebstrap")
    yield server, publish
    server.host("umount /usr/bin/mmdebstrap")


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


def test_debian_is_bootstrapped_again_once_its_packages_have_moved(debian):
    server, publish = debian
    refreshes(server, 'template "app" { from debian="bookworm"; }', publish)


@pytest.mark.quick
def test_a_projects_packages_get_no_power_over_the_host_and_no_room_in_its_cache(debian, tmp_path):
    project = debian[0].project("team")
    project.apply('template "app" { from debian="bookworm"; }')
    assert project.sh(project.fork("app")[0], "cat /powers").split("\n") == [str(0x7200_0000), "lo"]
    assert not list(tmp_path.glob("cache/debian/*/*/image-*"))


@pytest.mark.parametrize("daemon", ["docker", pytest.param("buildkitd", marks=pytest.mark.slow)])
def test_a_dockerfile_is_built_again_once_its_base_has_moved(
    daemon, image_server, registry, prefix, publish_image, tmp_path_factory, monkeypatch
):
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
