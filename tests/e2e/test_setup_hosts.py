"""Debian's packages on hosts that are not a plain Debian, and `setup` for a host other than this one.

A host is imitated by what apt finds in `/etc/apt`, `/var/lib/apt` and `/usr/share/keyrings`, in a mount namespace. Its
proxy is a stand-in on loopback, which answers for every mirror.
"""

import hashlib
import shutil
import subprocess
from email.utils import formatdate
from pathlib import Path

import pytest
from harness import BINARY, CACHE, Server
from image_services import run
from stand_ins import stand_in
from test_setup import ARCHIVE, VERSION, release

PUBLIC, OWN = "http://deb.debian.org/debian", "http://mirror.test/debian"
KERNEL = "pool/linux-image-tests.deb"


class Host:
    def __init__(self, folder):
        self.folder, self.files = folder, {}
        for name in ("etc/apt.conf.d", "etc/preferences.d", "etc/trusted.gpg.d", "lib/lists/partial", "keys", "bin"):
            (folder / name).mkdir(parents=True)
        (folder / "var-cache").mkdir()
        self.program = folder / "aenv"
        self.program.write_text(self.script(f'{BINARY} "$@"'))
        self.program.chmod(0o755)

    def script(self, command):
        places = {
            "etc": "/etc/apt",
            "lib": "/var/lib/apt",
            "var-cache": "/var/cache/apt",
            "keys": "/usr/share/keyrings",
        }
        mounts = "".join(f"mount --bind {self.folder / name} {place}; " for name, place in places.items())
        return f"#!/bin/sh\nexec unshare --mount sh -ec '{mounts}exec {command}' sh \"$@\"\n"

    def answer(self, request):
        return (200, {}, self.files[request.path]) if request.path in self.files else (404, {}, b"")

    def gpg(self, *arguments, **options):
        return run("gpg", "--homedir", self.folder / "gpg", "--batch", "--quiet", *arguments, **options)

    def make_key(self):
        """One that the host's keyring of Debian has, as it would have a key that is later than aenv."""
        (self.folder / "gpg").mkdir(mode=0o700)
        self.gpg("--passphrase", "", "--quick-generate-key", "tests", "ed25519", "sign")
        self.gpg("--output", self.folder / "keys/debian-archive-keyring.gpg", "--export")

    def publish(self, mirror, suite, label):
        """A suite whose one package is named as the kernel's, and is empty."""
        (self.folder / "package/DEBIAN").mkdir(parents=True, exist_ok=True)
        fields = "Version: 1\nArchitecture: amd64\nMaintainer: tests\nDescription: none\n"
        (self.folder / "package/DEBIAN/control").write_text(f"Package: linux-image-tests\n{fields}")
        run("dpkg-deb", "--build", self.folder / "package")
        package = self.files[f"{mirror}/{KERNEL}"] = (self.folder / "package.deb").read_bytes()
        place = f"Filename: {KERNEL}\nSize: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
        index = f"Package: linux-image-cloud-amd64\nDepends: linux-image-tests\n{fields}{place}\n"
        index = f"{index}Package: linux-image-tests\n{fields}{place}".encode()
        text = f"Label: {label}\nSuite: {suite}\nCodename: {suite}\nDate: {formatdate(usegmt=True)}\n"
        text += f"Architectures: amd64\nComponents: main\nSHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)}"
        signed = self.gpg("--clearsign", input=f"{text} main/binary-amd64/Packages\n")
        self.files[f"{mirror}/dists/{suite}/InRelease"] = signed.encode()
        self.files[f"{mirror}/dists/{suite}/main/binary-amd64/Packages"] = index

    def use(self, *sources):
        for source in sources:
            self.publish(*source)
        lines = [f"deb [trusted=yes] {mirror} {suite} main\n" for mirror, suite, _ in sources]
        (self.folder / "etc/sources.list").write_text("".join(lines))
        run("sh", "-c", self.script("apt-get -oAPT::Sandbox::User=root update --error-on=any"))

    def setup(self, *flags):
        command = [self.program, "setup", "--backend", "firecracker", "--cache-dir", self.folder / "cache", *flags]
        environment = {"PATH": "/usr/sbin:/usr/bin", "AENV_HOME": str(self.folder / "home")}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False).stderr

    def get_kernel(self):
        return self.setup("--firecracker", "/bin/false")

    def asked(self):
        return [request.path for request in self.proxy.requests]


@pytest.fixture
def host(tmp_path):
    if not shutil.which("gpg"):
        pytest.skip("gpg is not installed")
    host = Host(tmp_path)
    with stand_in(host.answer) as host.proxy:
        (tmp_path / "etc/apt.conf.d/proxy").write_text(f'Acquire::http::Proxy "http://{host.proxy.address}";\n')
        try:
            host.make_key()
            yield host
        finally:
            run("gpgconf", "--homedir", tmp_path / "gpg", "--kill", "all")


@pytest.fixture
def signed_by_debian():
    """The name of a suite, and its release file as Debian signed it."""
    for suite in ("trixie", "bookworm"):
        for file in Path("/var/lib/apt/lists").glob(f"*_dists_{suite}_InRelease"):
            return suite, file.read_bytes()
    pytest.skip("apt has no list of Debian 12 or 13")


UBUNTU = ("http://archive.test/ubuntu", "noble", "Ubuntu")
BACKPORTS = ("http://backports.test/debian", "bookworm-backports", "Debian Backports")
DEBIAN = (OWN, "bookworm", "Debian")


@pytest.mark.parametrize(
    ("sources", "setting", "mirror"),
    [
        pytest.param([UBUNTU], "", PUBLIC, id="ubuntu"),
        pytest.param([BACKPORTS, DEBIAN], "", OWN, id="backports-first"),
        pytest.param([DEBIAN], 'APT::Default-Release "bookworm";', OWN, id="default-release"),
        pytest.param([DEBIAN], 'APT::Update::Post-Invoke { "false"; };', OWN, id="failing-hook"),
        pytest.param([DEBIAN], "", PUBLIC, id="mirror-of-one-suite"),
    ],
)
def test_setup_gets_debians_packages_whatever_the_hosts_apt_is_set_to(host, sources, setting, mirror):
    host.use(*sources)
    host.publish(mirror, "trixie", "Debian")
    (host.folder / "etc/apt.conf.d/local").write_text(setting)
    (host.folder / "etc/preferences.d/local").write_text("Package: *\nPin: release n=trixie\nPin-Priority: -1\n")
    said = host.get_kernel()
    assert "the package has no kernel" in said, said
    assert f"{mirror}/{KERNEL}" in host.asked()


def test_setup_knows_debians_keys_where_the_host_does_not_and_trusts_no_others(host, signed_by_debian):
    host.use(UBUNTU)
    host.publish(PUBLIC, "trixie", "Debian")
    (host.folder / "keys/debian-archive-keyring.gpg").write_bytes(b"")
    said = host.get_kernel()
    assert "NO_PUBKEY" in said or "Missing key" in said, said
    assert not any(f"{PUBLIC}/dists/trixie/main/" in url for url in host.asked())

    # apt asks for an index only once it has checked the signature of the file that lists it.
    host.files[f"{PUBLIC}/dists/trixie/InRelease"] = signed_by_debian[1]
    said = host.get_kernel()
    assert any(f"{PUBLIC}/dists/trixie/main/" in url for url in host.asked()), said


def test_a_bootstrap_knows_debians_keys_where_the_host_does_not(host, signed_by_debian, monkeypatch):
    suite, host.files[f"{PUBLIC}/dists/{signed_by_debian[0]}/InRelease"] = signed_by_debian
    monkeypatch.setenv("http_proxy", f"http://{host.proxy.address}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (host.folder / "cache").mkdir()
    server = Server(cache_dir=host.folder / "cache", criu=CACHE / "bin/criu")
    server.binary = host.program
    try:
        said = server.start().apply(f'template "debian" {{ from debian="{suite}"; }}', check=False).stderr
    finally:
        server.close()
    assert any(f"{PUBLIC}/dists/{suite}/main/" in url for url in host.asked()), said


def test_firecracker_that_is_asked_for_by_name_is_installed_without_virtualisation(host):
    if any(Path(folder, "firecracker").exists() for folder in ("/usr/bin", "/usr/sbin")):
        pytest.skip("a Firecracker among the system's programs cannot be kept off PATH")
    archive = host.files[f"/{VERSION}/{ARCHIVE}"] = release()
    host.files[f"/{VERSION}/{ARCHIVE}.sha256.txt"] = hashlib.sha256(archive).hexdigest().encode()
    said = host.setup("--firecracker-mirror", f"http://{host.proxy.address}")
    installed = host.folder / "cache/firecracker" / VERSION
    assert sorted(file.name for file in installed.glob("*")) == ["firecracker", "jailer"], said
