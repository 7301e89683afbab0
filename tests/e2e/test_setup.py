"""`aenv setup` and `aenv doctor`, about Firecracker. Releases come from a stand-in on the loopback."""

import base64
import hashlib
import io
import json
import re
import shlex
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest
from harness import BINARY, CACHE, eventually

from tests.lab import SCRATCH

VERSION = "v1.16.1"
ARCHIVE = f"firecracker-{VERSION}-x86_64.tgz"
KERNEL = CACHE / "firecracker/kernel/vmlinux"
PROGRAMS = {"firecracker": f"#!/bin/sh\necho Firecracker {VERSION}\n", "jailer": "#!/bin/sh\necho Error: stand-in\n"}


def release(programs=PROGRAMS):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in programs.items():
            for suffix, content in [("", text), (".debug", "symbols")]:
                member = tarfile.TarInfo(f"release-{VERSION}-x86_64/{name}-{VERSION}-x86_64{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content.encode()))
    return packed.getvalue()


class Mirror:
    """A folder of the lab that is served over HTTP, and a cache to install into."""

    def __init__(self, lab):
        self.lab, self.folder = lab, SCRATCH / f"mirror-{uuid.uuid4().hex}"
        lab.run(f"mkdir -p {self.folder}/{VERSION} {self.folder}/bin")
        self.server = lab.start(f"exec {sys.executable} -ISum http.server -b 127.0.0.1 -d {self.folder} 0")
        self.port = eventually(lambda: re.search(r"port (\d+)", self.server.output("stdout")))[1]
        self.installed = f"{self.folder}/cache/firecracker/{VERSION}"

    def publish(self, archive, checksum_of=None):
        checksum = f"{hashlib.sha256(checksum_of or archive).hexdigest()}  {ARCHIVE}"
        path = f"{self.folder}/{VERSION}/{ARCHIVE}"
        self.lab.run(
            f"echo {base64.b64encode(archive).decode()} | base64 -d >{path}; echo '{checksum}' >{path}.sha256.txt"
        )

    def setup(self):
        flags = f"--backend firecracker --kernel {KERNEL} --cache-dir {self.folder}/cache"
        command = f"{shlex.quote(str(BINARY))} setup {flags} --firecracker-mirror http://127.0.0.1:{self.port}"
        return self.lab.run(command, env={"PATH": f"{self.folder}/bin:/usr/sbin:/usr/bin"}, check=False)

    def has_installed(self):
        return self.lab.run(f"test -e {self.installed}", check=False).code == 0

    def requests(self):
        return self.server.output("stderr").count("GET ")


@pytest.fixture
def mirror(lab):
    if lab.run("ls /usr/bin/firecracker /usr/sbin/firecracker", check=False).stdout:
        pytest.skip("a Firecracker among the system's programs cannot be kept off PATH")
    mirror = Mirror(lab)
    yield mirror
    mirror.server.signal(9)
    lab.run(f"rm -r {mirror.folder}")


def test_lab_setup_installs_a_release_only_if_it_matches_its_checksum_and_none_is_on_path(mirror):
    refused = mirror.setup()
    assert refused.code == 1 and "404" in refused.stderr and "on PATH instead" in refused.stderr

    mirror.publish(release(PROGRAMS | {"firecracker": "tampered"}), checksum_of=release())
    assert "does not match the checksum" in mirror.setup().stderr
    assert not mirror.has_installed()

    mirror.publish(release({"firecracker": PROGRAMS["firecracker"]}))
    assert "it has no jailer" in mirror.setup().stderr
    assert not mirror.has_installed()

    mirror.publish(release())
    requests = mirror.requests()
    mirror.lab.run(f"cp /bin/true {mirror.folder}/bin/firecracker")
    assert "it is not Firecracker" in mirror.setup().stdout
    assert mirror.requests() == requests and not mirror.has_installed()

    mirror.lab.run(f"rm {mirror.folder}/bin/firecracker")
    # What it installed is found and tried, and a program that only says that it is Firecracker does not pass.
    assert "a guest did not boot: Error: stand-in" in mirror.setup().stdout
    assert mirror.lab.run(f"cd {mirror.installed}; cat *").stdout == "".join(PROGRAMS.values())
    mirror.setup()
    assert mirror.requests() == requests + 2


@pytest.mark.quick
def test_without_virtualisation_setup_downloads_nothing_and_doctor_says_why(tmp_path):
    if re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        pytest.skip("this processor offers virtualisation")
    flags = ["--cache-dir", tmp_path, "--criu", "/bin/true", "--firecracker-mirror", "http://127.0.0.1:0"]
    options = {"env": {"PATH": "/usr/sbin:/usr/bin"}, "capture_output": True, "text": True, "timeout": 120}
    cause = "is PVM" if Path("/sys/module/kvm_pvm").exists() else "offers no virtualisation"
    complaints = subprocess.run([BINARY, "setup", *flags], **options).stderr
    assert cause in complaints and "Downloading" not in complaints
    assert list(tmp_path.iterdir()) == []
    checks = json.loads(subprocess.run([BINARY, "doctor", "--json", *flags], **options).stdout)["checks"]
    assert [(it["ok"], cause in it["detail"]) for it in checks if it["name"] == "firecracker"] == [(False, True)]
