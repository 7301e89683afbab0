"""What a container's root cannot do, and what the host does when a guest answers in envd's place."""

import json
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
from guests import Guest, Guests, small_guests
from harness import Server, eventually

# chown, dac_override, fowner, fsetid, kill, setgid, setuid, setpcap, net_bind_service, net_raw, sys_chroot,
# audit_write and setfcap.
CAPABILITIES = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31))
DEVICES = ["full", "null", "pts/ptmx", "random", "tty", "urandom", "zero"]
SOCKET = "/dev/.aenv/envd.sock"

# Each call would do no harm if it were let through.
REFUSED_CALLS = """
import ctypes, errno, json, os, socket, stat
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
def outcome(call):
    try:
        call()
    except OSError as error:
        return errno.errorcode[error.errno]
print(json.dumps({name: outcome(call) for name, call in {
    "user namespace": lambda: c(libc.unshare(0x10000000)),
    "mount": lambda: c(libc.mount(b"none", b"/mnt", b"tmpfs", 0, None)),
    "device": lambda: os.mknod("/tmp/null", stat.S_IFCHR, os.makedev(1, 3)),
    "kernel log": lambda: c(libc.klogctl(10, None, 0)),
    "host setting": lambda: os.open("/proc/sys/vm/swappiness", os.O_WRONLY),
    "sysfs": lambda: os.mkdir("/sys/new"),
    "envd": lambda: os.chmod("/dev/.aenv/envd", 0o755),
    "io_uring": lambda: c(libc.syscall(425, 0, None)),
    "rare socket": lambda: socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET),
    "rare socket pair": lambda: socket.socketpair(socket.AF_ALG, socket.SOCK_SEQPACKET),
}.items()}))
"""

IMPOSTOR = f"""
import os, socket, sys
answer = {{
    "noise": b"\\xff" * 4096,
    "not-json": b"HTTP/1.1 200 OK\\r\\ncontent-length: 5\\r\\n\\r\\n<html",
    "endless": b"HTTP/1.1 200 OK\\r\\n\\r\\n",
    "page": b"HTTP/1.1 200 OK\\r\\ncontent-type: text/html\\r\\nset-cookie: a=b\\r\\ncontent-length: 2\\r\\n\\r\\nhi",
}}
server = socket.socket(socket.AF_UNIX)
server.bind("{SOCKET}.new")
server.listen()
os.rename("{SOCKET}.new", "{SOCKET}")
while True:
    client = server.accept()[0]
    try:
        client.recv(65536)
        client.sendall(answer[sys.argv[1]])
        while sys.argv[1] == "endless":
            client.sendall(b" " * (1 << 20))
    except OSError:
        pass
    client.close()
"""


@pytest.fixture
def guests(server: Server) -> Iterator[Guests]:
    with small_guests(server) as guests:
        yield guests


def assert_confined(guest: Guest) -> None:
    status = dict(line.split(":\t", 1) for line in guest.sh("cat /proc/self/status").splitlines() if ":\t" in line)
    assert status["Uid"].split()[0] == "0" and status["Seccomp"] == "2"
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == CAPABILITIES
    inside, outside, _ = map(int, guest.sh("cat /proc/self/uid_map").split())
    assert inside == 0 and outside > 1 << 30
    assert sorted(guest.sh("find /dev -type b -o -type c").split()) == [f"/dev/{name}" for name in DEVICES]
    assert guest.sh("ls /sys/class/net").split() == ["eth0", "lo"]
    assert str(guest.server.home) not in guest.sh("cat /proc/self/mountinfo")
    assert json.loads(guest.python(REFUSED_CALLS)) == {
        **dict.fromkeys(["user namespace", "mount", "device", "kernel log"], "EPERM"),
        "host setting": "EACCES",
        **dict.fromkeys(["sysfs", "envd"], "EROFS"),
        "io_uring": "ENOSYS",
        **dict.fromkeys(["rare socket", "rare socket pair"], "EAFNOSUPPORT"),
    }


@pytest.mark.quick
def test_a_container_has_few_capabilities_and_no_host_device_whether_booted_or_restored(guests: Guests):
    guest = guests.create()
    assert_confined(guest)
    guests.server.cli("pause", "--no-memory", guest.id)
    guest.resume()
    assert_confined(guest)


@pytest.mark.parametrize("answer", ["noise", "not-json", "endless", "page"])
def test_a_guest_that_answers_in_envds_place_harms_only_itself(guests: Guests, answer: str):
    guest, sibling, server = guests.create(), guests.create(), guests.server
    inode = guest.sh(f"stat -c %i {SOCKET}")
    guest.start("impostor", IMPOSTOR, answer)
    eventually(lambda: server.cli("exec", guest.id, "stat", "-c", "%i", SOCKET, check=False).stdout.strip() != inode)

    # A capture closes the host's connections to the real envd, so from here on the impostor gets every call.
    refusal = server.api("POST", f"/sandboxes/{guest.id}/pause", json={})
    assert refusal.status_code == 500 and len(refusal.text) < 1000
    relayed = guest.get(49983, "/envs", x_access_token=guest.token)
    assert "html" not in relayed.headers["content-type"] and "set-cookie" not in relayed.headers
    assert (relayed.text == "hi") == (answer == "page")
    assert sibling.sh("echo well") == "well"
    assert server.api("DELETE", f"/sandboxes/{guest.id}").status_code == 204


def test_the_host_follows_no_link_that_a_guest_puts_in_place_of_envds_socket(guests: Guests, tmp_path: Path):
    guest = guests.create()
    with socket.socket(socket.AF_UNIX) as decoy:
        decoy.bind(str(tmp_path / "decoy"))
        decoy.listen()
        decoy.setblocking(False)
        guest.sh(f"ln -sf {tmp_path / 'decoy'} {SOCKET}")
        assert guests.server.cli("pause", guest.id, check=False).returncode == 1
        with pytest.raises(BlockingIOError):
            decoy.accept()
