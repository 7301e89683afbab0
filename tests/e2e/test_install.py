"""The install script and the tarball on a host that has nothing else, and what a release is made with."""

import os
import shutil
import subprocess

import pytest
from bare_host import BareHost, install_command, published
from harness import BINARY, CACHE, ROOT
from image_services import installed, run
from shipped import FILE, SECRET, tarball
from stand_ins import stand_in

CRIU_SOURCE = "criu_4.2.1.orig.tar.xz"


@pytest.mark.slow
def test_with_no_compiler_or_apt_the_tarball_pulls_an_image_and_forks_it_with_its_memory(packages, busybox, tmp_path):
    host = BareHost(tmp_path / "root")
    (host.root / "keeper.aenv.kdl").write_text(FILE % busybox)
    (host.root / "volume.aenv.kdl").write_text(
        f'volume "data"\ntemplate "mounting" {{ from image="{busybox}"; memory "64MiB"; mount "data" "/data"; }}'
    )
    with published(packages) as release:
        done = host.run(f"""
            for program in cc make apt-get nft criu; do if command -v $program; then exit 1; fi; done
            {install_command(release)}
            umask 077
            aenv setup >&2
            aenv warm base --count 0 >&2 || true
            aenv apply keeper.aenv.kdl >&2
            parent=$(aenv start --detach keeper)
            for sandbox in $parent $(aenv fork $parent --count 3); do
                aenv exec $sandbox sh -c "$(cat <<'END'\n{SECRET}\nEND\n)"
            done
            aenv apply volume.aenv.kdl >&2
            aenv exec $(aenv start --detach mounting) sh -c 'echo kept >/data/file'
            aenv exec $(aenv start --detach mounting) cat /data/file
        """)
    assert done.returncode == 0, done.stdout + done.stderr
    *secrets, kept = done.stdout.split()
    assert (len(secrets), len(set(secrets)), kept) == (4, 1, "kept")
    assert "needs apt, which this host lacks" in done.stderr
    assert "at /usr/local/libexec/aenv/criu, with aenv's changes: forks share memory" in done.stderr


@pytest.mark.slow
def test_the_install_script_installs_nothing_that_is_damaged_or_missing(packages, tmp_path):
    host, folder = BareHost(tmp_path / "root"), tmp_path / "release"
    folder.mkdir()
    shutil.copy(packages / "install.sh", folder)
    with published(folder) as release:
        assert f"Cannot download {release}/SHA256SUMS" in host.run(install_command(release)).stderr
        (folder / "SHA256SUMS").write_text("")
        assert "has no tarball for x86_64" in host.run(install_command(release)).stderr
        shutil.copy(packages / "SHA256SUMS", folder)
        (folder / tarball(packages).name).write_bytes(tarball(packages).read_bytes()[:-1])
        damaged = host.run(install_command(release))
    assert damaged.returncode == 1 and "does not match its checksum" in damaged.stderr
    assert not (host.root / "usr").exists() and not list((host.root / "tmp").iterdir())


@pytest.mark.slow
def test_each_program_and_library_in_the_tarball_comes_with_its_licence(packages, tmp_path):
    run("tar", "--extract", "--strip-components=1", "--file", tarball(packages), cwd=tmp_path)
    licences = tmp_path / "share/doc/aenv/licences"
    sources = {line.partition("=")[0] for line in (licences / "debian/SOURCES").read_text().split()}
    assert {"e2fsprogs", "glibc", "nftables"} <= sources
    for library in (tmp_path / "libexec/aenv/lib").iterdir():
        package = run("dpkg-query", "--search", f"*/x86_64-linux-gnu/{library.name}").partition(":")[0]
        assert (licences / "debian" / package).stat().st_size > 0
        assert run("dpkg-query", "--show", "--showformat=${source:Package}", package) in sources
    assert "GNU GENERAL PUBLIC LICENSE" in (licences / "CRIU").read_text()
    notices = {part.split()[0]: part for part in (licences / "CRATES").read_text().split("\n======== ")[1:]}
    assert "Permission is hereby granted" in notices["tokio"]


@pytest.mark.slow
def test_actionlint_accepts_the_release_workflow():
    workflows = list((ROOT / ".github/workflows").glob("*.yml"))
    assert workflows and run(installed(CACHE / "deployments/actionlint/bin/actionlint"), *workflows) == ""


@pytest.fixture(params=["apt", "no apt"])
def get_criu(request, tmp_path):
    """Runs `setup` with an empty cache. Every mirror is the proxy's stand-in."""
    hide = "mount -t tmpfs tmpfs /usr/lib/apt; " if request.param == "no apt" else ""
    script = f'mount -t tmpfs tmpfs /etc/apt; mount -t tmpfs tmpfs /var/lib/apt; {hide}exec "$@"'

    def get(proxy, *flags):
        command = ["unshare", "--mount", "sh", "-ec", script, "sh", BINARY, "setup", "--criu-only", *flags]
        env = {"PATH": os.environ["PATH"], "http_proxy": f"http://{proxy.address}"}
        env |= {"AENV_CACHE_DIR": str(tmp_path / "cache"), "AENV_HOME": str(tmp_path / "home")}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=580, check=False)

    return get


def test_setup_builds_no_criu_but_the_one_whose_checksum_it_knows(get_criu, tmp_path):
    with stand_in(lambda request: (200, {}, b"another version")) as proxy:
        refused = get_criu(proxy, "--debian-mirror", "http://mirror.test/debian/")
    assert refused.returncode == 1 and "does not match its checksum" in refused.stderr
    assert f"put the file at {tmp_path}/cache/{CRIU_SOURCE}" in refused.stderr
    assert [it.path for it in proxy.requests] == [f"http://mirror.test/debian/pool/main/c/criu/{CRIU_SOURCE}"]
    assert list((tmp_path / "cache").iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("get_criu", ["apt"], indirect=True)
def test_setup_builds_the_pinned_criu_after_the_mirrors_have_dropped_it(get_criu, tmp_path):
    source = installed(CACHE / CRIU_SOURCE).read_bytes()
    with stand_in(lambda request: (404, {}, b"") if "/pool/" in request.path else (200, {}, source)) as proxy:
        built = get_criu(proxy)
    assert built.stdout == f"{tmp_path}/cache/bin/criu\n", built.stderr
    assert ["/pool/" in it.path for it in proxy.requests] == [True, False]
    assert run(built.stdout.strip(), "--version").startswith("Version: 4.2.1\nGitID: aenv-1-")
