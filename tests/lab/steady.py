"""Runs inside the lab, and keeps in use the kernel's features that it rewrites its own code to turn on and off.

QEMU can translate an instruction just before another processor overwrites it, and keeps that translation. Linux
patches code by way of a breakpoint, so the lab would then panic with "Oops: int3". Here each feature is turned on once,
while nothing else runs.
"""

import fcntl
import os
import signal
import subprocess
from pathlib import Path

_KVM_CREATE_VM = 0xAE01
_KVM_CREATE_IRQCHIP = 0xAE60
_KVM_CREATE_VCPU = 0xAE41
_HOOKS = {"ip": ("prerouting", "input", "forward", "output", "postrouting"), "arp": ("input",)}
_CGROUPS = Path("/sys/fs/cgroup")


def keep_a_processor() -> None:
    """It never runs."""
    machine = fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), _KVM_CREATE_VM)
    fcntl.ioctl(machine, _KVM_CREATE_IRQCHIP)
    fcntl.ioctl(machine, _KVM_CREATE_VCPU)


def keep_firewall_hooks() -> None:
    """In a network namespace that only this process has."""
    script = ""
    for family, hooks in _HOOKS.items():
        script += f"add table {family} steady\n"
        for hook in hooks:
            script += f"add chain {family} steady {hook} {{ type filter hook {hook} priority 0; }}\n"
    subprocess.run(["/usr/sbin/nft", "-f", "-"], input=script, text=True, check=True)


def keep_a_limited_cgroup() -> None:
    (_CGROUPS / "cgroup.subtree_control").write_text("+cpu +memory")
    (_CGROUPS / "steady").mkdir()
    (_CGROUPS / "steady/cpu.max").write_text("100000")
    # Otherwise systemd would turn them off again.
    (_CGROUPS / "steady/cgroup.subtree_control").write_text("+cpu +memory")


keep_a_processor()
keep_firewall_hooks()
keep_a_limited_cgroup()
if os.fork() == 0:
    signal.pause()
