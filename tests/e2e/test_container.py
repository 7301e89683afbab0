"""What CRIU and overlayfs must carry through a capture on the container backend."""

import random
from collections.abc import Iterator

import pytest
from guests import Guest, Guests, small_guests
from harness import Server, eventually

# Holds a shell on a terminal, a watch and a loopback connection, and reports on them when it is asked.
HOLDER = """
import ctypes, os, pty, select, socket
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("bash", ["bash", "--norc"])
os.write(terminal, b"kept=41\\n")

libc = ctypes.CDLL(None)
watches = libc.inotify_init()
for folder in (b"/srv/made-here", b"/usr/share"):
    os.makedirs(folder, exist_ok=True)
    assert libc.inotify_add_watch(watches, folder, 0x100) > 0

listener = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(listener.getsockname())
far = listener.accept()[0]
near.sendall(b"sent before, ")

def until(descriptor, wanted):
    seen = b""
    while wanted not in seen and select.select([descriptor], [], [], 20)[0]:
        seen += os.read(descriptor, 4096)
    return wanted in seen

os.mkfifo("/tmp/ask")
while True:
    name = open("/tmp/ask", "rb").read().strip()
    os.write(terminal, b"[ -t 0 ] && echo %s-$((kept + 1))\\n" % name)
    near.sendall(name)
    results = {"terminal": until(terminal, name + b"-42"), "tcp": until(far.fileno(), b"sent before, " + name)}
    near.sendall(b"sent before, ")
    for folder in (b"/srv/made-here/", b"/usr/share/"):
        open(folder + name, "w").close()
        results[folder.decode()] = until(watches, name)
    open("/tmp/answer", "w").write(" ".join(what for what, works in results.items() if works) + "\\n")
"""

# A descriptor on its way through a socket is something that CRIU cannot save.
UNDUMPABLE = """
import socket, time
ours, theirs = socket.socketpair()
socket.send_fds(ours, [b"x"], [socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).detach()])
queue = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
queue.send(bytes([20, 0, 0, 0, 18, 0, 1, 3]) + bytes(12))
open("/tmp/ready", "w").close()
time.sleep(600)
"""

DEBUGGER = """
import ctypes, os, subprocess, time
program = subprocess.Popen(["sleep", "600"])
PTRACE_SEIZE = 0x4206
assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, program.pid, None, None) == 0
print(os.getpid(), program.pid, file=open("/tmp/pids", "w"), flush=True)
os.rename("/tmp/pids", "/tmp/ready")
time.sleep(600)
"""

LIST_FILES = """
set +e; cd /
find work etc/apt usr/share/doc/bash -type d -printf '%p %m %U\\n' -o -printf '%p %y %m %U %s %T@ %l\\n' 2>&1 | sort
find work -type f -exec md5sum {} + | sort
"""


@pytest.fixture
def guests(server: Server) -> Iterator[Guests]:
    with small_guests(server) as guests:
        yield guests


def wait_for(guest: Guest, path: str) -> None:
    eventually(lambda: guest.sh(f"test -e {path} && echo there || true"))


@pytest.mark.quick
def test_a_terminal_a_watch_and_a_loopback_connection_survive_a_fork_and_a_pause(guests: Guests):
    parent = guests.create()
    parent.sh("mkfifo /tmp/answer")
    parent.start("holder", HOLDER)
    wait_for(parent, "/tmp/ask")
    first, second = guests.fork(parent, 2)
    second.pause()
    second.resume()
    (grandchild,) = guests.fork(first)
    for guest in (parent, first, second, grandchild):
        answer = guest.sh(f"echo {guest.id} > /tmp/ask; timeout 60 cat /tmp/answer || cat /tmp/holder.log")
        assert answer.split() == ["terminal", "tcp", "/srv/made-here/", "/usr/share/"]


def test_sudo_works_in_a_fork_and_a_command_under_sudo_survives_one(guests: Guests):
    parent, server = guests.create("base"), guests.server
    as_root = "touch /tmp/ready; cat /tmp/go; id -u > /root/who"
    waiting = f"mkfifo /tmp/go; setsid sudo sh -c '{as_root}' </dev/null >/dev/null 2>&1 &"
    server.cli("exec", "--user", "user", parent.id, "sh", "-c", waiting)
    wait_for(parent, "/tmp/ready")
    (child,) = guests.fork(parent)
    script = "id -un; echo > /tmp/go; until sudo test -s /root/who; do sleep 0.05; done; sudo cat /root/who"
    assert server.cli("exec", "--user", "user", "--timeout", "60", child.id, "sh", "-c", script).stdout == "user\n0\n"


@pytest.mark.quick
def test_a_process_that_cannot_be_dumped_gives_the_cause_and_the_sandbox_runs_on(guests: Guests):
    guest, server = guests.create(), guests.server
    guest.start("undumpable", UNDUMPABLE)
    wait_for(guest, "/tmp/ready")
    find = "grep -l undumpabl[e] /proc/[0-9]*/cmdline | cut -d/ -f3"
    pid = guest.sh(find)
    for verb in (["snapshot", guest.id, "--name", "never"], ["pause", guest.id], ["fork", guest.id]):
        refusal = server.cli(*verb, check=False)
        assert refusal.returncode == 1 and "CRIU" in refusal.stderr and "socket" in refusal.stderr, refusal
        assert f'"python3" (pid {pid})' in refusal.stderr and "--no-memory" in refusal.stderr
        assert guest.status()["state"] == "running" and guest.sh(find) == pid
        assert "sleeping" in guest.sh(f"grep State /proc/{pid}/status")
    guest.sh(f"kill {pid}")
    (child,) = guests.fork(guest)
    assert child.sh("ls /tmp/ready") == "/tmp/ready"


def test_a_debugger_is_named_with_its_program_and_the_way_out(guests: Guests):
    guest, server = guests.create(), guests.server
    guest.start("debugger", DEBUGGER)
    wait_for(guest, "/tmp/ready")
    debugger, program = guest.sh("cat /tmp/ready").split()
    refusal = server.cli("fork", guest.id, check=False).stderr
    assert f'"python3" (pid {debugger}) is attached to "sleep" (pid {program})' in refusal and "--no-memory" in refusal
    assert server.sh(server.fork(guest.id, 1, "--no-memory")[0], "cat /tmp/ready").split() == [debugger, program]


def random_edits(chance: random.Random) -> str:
    """Shell commands, many of which make no sense and fail."""

    def path() -> str:
        return "/work/" + "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    forms = ["mkdir -p {0}", "mkdir -p {0}", "echo {2} > {0}", "echo {2} >> {0}", "rm -f {0}", "rm -rf {0}"]
    forms += ["mv -T {0} {1}", "mv -T {0} {1}", "chmod {2} {0}", "chown {2} {0}", "ln -s {2} {0}"]
    edits = (chance.choice(forms).format(path(), path(), f"{chance.randrange(0o1000):o}") for _ in range(12))
    return f"{{ set +e; {'; '.join(edits)}; }} 2>/dev/null"


def test_files_stay_right_through_more_snapshots_and_pauses_than_fit_in_a_stack_of_layers(guests: Guests):
    chance, guest = random.Random(6), guests.create()
    # These are the image's, so deleting and renaming them takes whiteouts and redirects.
    guest.sh("mkdir /work; mv /etc/apt /work/a; mv /usr/share/base-files /work/b; rm -rf /usr/share/doc/bash")
    listings = set()
    for round_ in range(60):
        before = guest.sh(f"{random_edits(chance)}; echo {round_} > /work/round; {LIST_FILES}")
        listings.add(before)
        if round_ % 4:
            guest.pause()
            guest.resume()
        else:
            (child,) = guests.fork(guest)
            assert child.sh(LIST_FILES) == before, f"in the fork of round {round_}"
            guest = chance.choice([guest, child])
        assert guest.sh(LIST_FILES) == before, f"after round {round_}"
    assert len(listings) == 60


def test_a_long_line_of_snapshots_of_one_sandbox_stores_an_old_file_once(guests: Guests):
    chance, guest, server = random.Random(8), guests.create(), guests.server
    guest.sh("mkdir /work; head -c 8M /dev/urandom >/old-and-large")
    stored_kib = f"du -skc {server.home}/layers {server.home}/parts | tail -1 | cut -f1"
    before = int(server.host(stored_kib))
    for round_ in range(18):
        listing = guest.sh(f"{random_edits(chance)}; echo {round_} > /work/round; {LIST_FILES}")
        server.cli("snapshot", guest.id, "--name", f"line-{round_}")
    assert int(server.host(stored_kib)) - before < 16 << 10
    (child,) = server.fork("line-17")
    assert server.sh(child, LIST_FILES) == listing
    assert server.sh(child, "cksum /old-and-large") == guest.sh("cksum /old-and-large")
    server.cli("template", "rm", *(f"line-{round_}" for round_ in range(18)))


def test_a_restarted_server_captures_what_a_container_wrote_before_and_keeps_its_disk_limit(own_server: Server):
    with small_guests(own_server) as guests:
        guest = guests.create()
        guest.serve("127.0.0.1", 8080)
        guest.sh("echo before > /kept")
        own_server.kill()
        own_server.start()
        assert guest.get(8080, "/hostname").text.strip() == guest.id
        assert "No space left" in guest.sh("head -c 100M /dev/zero 2>&1 > /big || rm /big")
        (child,) = guests.fork(guest)
        assert child.sh("cat /kept") == "before"
