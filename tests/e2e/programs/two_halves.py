"""Programs that stop halfway, for a capture that they must not notice.

Each runs in a process and a folder of its own. /tmp/halfway appears when all have stopped, and after /tmp/go each
leaves "unnoticed", or what went wrong, in /tmp/results.
"""

import ctypes
import fcntl
import mmap
import os
import select
import socket
import sqlite3
import struct
import subprocess
import sys
import time
import traceback
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
IN_MODIFY, IN_CREATE, IN_DELETE, IN_ONESHOT = 0x2, 0x100, 0x200, 0x80000000


def succeeds(program):
    return subprocess.run([sys.executable, "-ISc", program], capture_output=True, check=False).returncode == 0


def watch(path, mask):
    queue = libc.inotify_init1(os.O_NONBLOCK)
    assert libc.inotify_add_watch(queue, path, ctypes.c_uint32(mask)) > 0
    return queue


def events(queue):
    data, found = os.read(queue, 1 << 16) if select.select([queue], [], [], 0)[0] else b"", []
    while data:
        _, mask, _, length = struct.unpack_from("iIII", data)
        found.append((mask, data[16 : 16 + length].rstrip(b"\0")))
        data = data[16 + length :]
    return found


def open_database():
    database = sqlite3.connect("db", isolation_level=None)
    database.execute("create table rows (n)")
    yield
    database.execute("insert into rows values (7)")
    assert sqlite3.connect("db").execute("select n from rows").fetchall() == [(7,)]


def database_in_a_transaction():
    database = sqlite3.connect("db", isolation_level=None)
    database.executescript(
        "pragma journal_mode = wal; create table rows (n); begin immediate; insert into rows values (1)"
    )
    yield
    intrude = "import sqlite3; sqlite3.connect('db', timeout=0, isolation_level=None).execute('delete from rows')"
    assert not succeeds(intrude)
    database.execute("commit")
    assert succeeds(intrude)


def locks():
    with open("whole", "w") as whole, open("part", "w") as part:
        fcntl.flock(whole, fcntl.LOCK_EX)
        fcntl.lockf(part, fcntl.LOCK_EX, 10, 20)
        yield
        assert not succeeds("import fcntl; fcntl.flock(open('whole'), fcntl.LOCK_SH | fcntl.LOCK_NB)")
        take = "import fcntl; fcntl.lockf(open('part', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, {})"
        assert [succeeds(take.format(byte)) for byte in (19, 20, 29, 30)] == [True, False, False, True]


def stamps_of_files():
    Path("new").touch()
    paths = ["new", ".", "/etc/passwd", "/usr"]
    before = [(status.st_ino, status.st_ctime_ns) for status in map(os.stat, paths)]
    yield
    assert [(status.st_ino, status.st_ctime_ns) for status in map(os.stat, paths)] == before


def linked_names():
    Path("one").write_text("before")
    os.link("one", "other")
    yield
    Path("other").write_text("after")
    assert (Path("one").read_text(), os.stat("one").st_nlink) == ("after", 2)


def shared_mapping():
    Path("file").write_text("before")
    with open("file") as file:
        view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    yield
    os.pwrite(os.open("file", os.O_WRONLY), b"BE", 0)
    assert view[:] == b"BEfore"


def folder_replaced_under_a_process():
    os.mkdir("out")
    sleeper = subprocess.Popen(["sleep", "inf"], cwd="out")
    os.rmdir("out")
    os.mkdir("out")
    Path("out/index").touch()
    yield
    assert sleeper.poll() is None and os.listdir("out") == ["index"] and os.listdir() == ["out"]
    assert os.listdir(f"/proc/{sleeper.pid}/cwd") == []


def deleted_file_whose_name_is_taken():
    with open("name", "w+") as old:
        print("old", end="", file=old, flush=True)
        os.remove("name")
        Path("name").write_text("new")
        yield
        assert (os.pread(old.fileno(), 9, 0), Path("name").read_text(), os.listdir()) == (b"old", "new", ["name"])


def moved_socket():
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("draft")
    listener.listen()
    os.replace("draft", "final")
    yield
    socket.socket(socket.AF_UNIX).connect("final")
    assert listener.accept() and os.listdir() == ["final"] and listener.getsockname() == "draft"


def edited_resolver():
    with open("/etc/resolv.conf", "a") as file:
        file.write("options ndots:3\n")
    before = Path("/etc/resolv.conf").read_text()
    yield
    assert Path("/etc/resolv.conf").read_text() == before


def watched_file_with_no_name():
    with open("gone", "w") as file:
        queue = watch(b"gone", IN_MODIFY)
        os.remove("gone")
        yield
        os.write(file.fileno(), b"x")
        assert events(queue) == [(IN_MODIFY, b"")]


def events_not_yet_read():
    queue = watch(b".", IN_CREATE | IN_DELETE)
    Path("brief").touch()
    os.remove("brief")
    yield
    Path("later").touch()
    assert events(queue) == [(IN_CREATE, b"brief"), (IN_DELETE, b"brief"), (IN_CREATE, b"later")]


def watch_that_fires_once():
    queue = watch(b".", IN_CREATE | IN_ONESHOT)
    yield
    Path("first").touch()
    Path("second").touch()
    assert [name for _, name in events(queue) if name] == [b"first"]


def queued_messages():
    queue = libc.mq_open(b"/letters", os.O_CREAT | os.O_RDWR | os.O_NONBLOCK, 0o600, None)
    for text, priority in [(b"low", 1), (b"top", 9)]:
        assert libc.mq_send(queue, text, len(text), priority) == 0
    yield
    room = ctypes.create_string_buffer(8192)
    for descriptor, text in [(queue, b"top"), (libc.mq_open(b"/letters", os.O_RDONLY), b"low")]:
        assert libc.mq_receive(descriptor, room, len(room), None) == 3 and room.value == text


def protection_key():
    # As V8 does, it takes one if it can.
    key, page = libc.pkey_alloc(0, 0), mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    yield
    assert libc.pkey_mprotect(address, mmap.PAGESIZE, mmap.PROT_READ, key) == 0


def time_of_its_start():
    def started():
        return Path("/proc/self/stat").read_text().split()[21]

    before = started()
    yield
    assert started() == before


def wait_for(is_so):
    while not is_so():
        time.sleep(0.1)


def run(case):
    name, halves = case.__name__, case()
    os.makedirs(f"/work/{name}")
    os.chdir(f"/work/{name}")
    try:
        next(halves)
        Path("/tmp/stopped", name).touch()
        wait_for(Path("/tmp/go").exists)
        result = next(halves, "unnoticed")
    except Exception:
        result = traceback.format_exc()
    Path("/tmp/stopped", name).touch()
    Path("/tmp/results", name).write_text(result)


CASES = [
    open_database,
    database_in_a_transaction,
    locks,
    stamps_of_files,
    linked_names,
    shared_mapping,
    folder_replaced_under_a_process,
    deleted_file_whose_name_is_taken,
    moved_socket,
    edited_resolver,
    watched_file_with_no_name,
    events_not_yet_read,
    watch_that_fires_once,
    queued_messages,
    protection_key,
    time_of_its_start,
]
os.mkdir("/tmp/stopped")
os.mkdir("/tmp/results")
for each in CASES:
    if os.fork() == 0:
        run(each)
        os._exit(0)
wait_for(lambda: len(os.listdir("/tmp/stopped")) == len(CASES))
Path("/tmp/halfway").touch()
for _ in CASES:
    os.wait()
Path("/tmp/done").touch()
