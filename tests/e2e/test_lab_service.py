"""The tarball's unit under systemd, in the lab."""

import contextlib
import shutil
from pathlib import Path

import pytest
from harness import Server, eventually
from image_services import run
from sdk_support import busybox_image
from shipped import SECRET, apply_and_fork, tarball

from tests.lab import Lab, missing


class Service(Server):
    """Its clients run outside the lab."""

    def __init__(self, lab):
        super().__init__()
        self.lab, self.home, self.url = lab, Path("/var/lib/aenv"), f"http://127.0.0.1:{lab.ports[0]}"

    def host(self, script):
        return self.lab.run(f"set -e; {script}", timeout=300).stdout

    def log(self):
        return self.host("journalctl --no-pager --lines 80")

    def pid(self):
        return int(self.host("systemctl show --property MainPID --value aenv"))

    def states(self):
        """Looking wakes nothing."""
        return {row["id"]: row["state"] for row in self.api("GET", "/aenv/v1/sandboxes").raise_for_status().json()}

    def guests(self):
        return self.host(f"cat /sys/fs/cgroup/{self.cgroup}/*/cgroup.procs").split()

    def wait_for_boot(self):
        self.host("until systemctl is-active --quiet multi-user.target; do sleep 1; done")


@pytest.fixture
def service():
    if reason := missing():
        pytest.skip(reason)
    if not Path("/lib/systemd/systemd").exists():
        pytest.skip("systemd is not installed")
    with Lab(ports=1, systemd=True) as lab, contextlib.ExitStack() as stack:
        service = Service(lab)
        stack.callback(shutil.rmtree, service.folder)
        yield service


@pytest.fixture(params=["container", "firecracker"])
def guests(request):
    if request.param == "firecracker" and not shutil.which("firecracker"):
        pytest.skip("`firecracker` is not on PATH")
    return request.param


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_sandboxes_outlive_a_restart_an_upgrade_and_a_reboot(guests, packages, service, tmp_path):
    run("tar", "--extract", "--strip-components=1", "--file", tarball(packages), cwd=tmp_path)
    settings = [f'listen "0.0.0.0:{service.lab.ports[0]}"', f'backend "{guests}"']
    if guests == "firecracker":
        settings.append(f'firecracker "{shutil.which("firecracker")}"')
    service.wait_for_boot()
    service.host(f"{tmp_path}/install; echo '{'; '.join(settings)}' >{service.home}/config.kdl")
    # If the start returned early, `status` would find no server or start one of its own.
    status = service.host("systemctl enable --now aenv; /usr/local/bin/aenv status --json")
    assert f'"pid": {service.pid()}' in status
    service.key = service.admin_key = service.host(f"cat {service.home}/api-key").strip()
    (parent, child, paused), secret = apply_and_fork(service, f"oci:{busybox_image(tmp_path / 'image')}")
    service.cli("pause", paused)
    states, processes, server = service.states(), service.guests(), service.pid()
    assert states == {parent: "running", child: "running", paused: "paused"}

    service.host("systemctl restart aenv")
    assert service.pid() != server and (service.states(), service.guests()) == (states, processes)

    service.host(f"{tmp_path}/install")
    assert service.host(f"readlink /proc/{service.pid()}/exe") == "/usr/local/bin/aenv (deleted)\n"
    assert service.sh(child, SECRET) == secret
    service.host("systemctl daemon-reload; systemctl restart aenv")
    assert service.host(f"readlink /proc/{service.pid()}/exe") == "/usr/local/bin/aenv\n"
    assert (service.states(), service.guests()) == (states, processes)
    assert service.host(f"cat /sys/fs/cgroup/{service.cgroup}/{child}/cpu.max") != "max 100000\n"

    boot = service.host("cat /proc/sys/kernel/random/boot_id")
    service.sh(child, "echo unsynced >/file")
    service.lab.reboot()
    service.wait_for_boot()
    assert service.host("cat /proc/sys/kernel/random/boot_id") != boot
    eventually(lambda: service.states() == states, 120)
    assert service.sh(child, f"cat /file; {SECRET}").split() == ["unsynced", secret]
    (grandchild,) = service.fork(parent)
    assert service.sh(grandchild, SECRET) == secret

    service.cli("rm", "--all")
    service.host("systemctl stop aenv; systemctl is-system-running")
    assert not service.leftovers()
