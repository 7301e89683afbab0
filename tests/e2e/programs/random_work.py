"""Does seeded random things to files, locks and memory in a few processes, and says all that they can see.

It takes requests from the pipe /tmp/ask and answers into /tmp/answer:

    work SEED STEPS   does that many operations, and gives the outcome of each
    look              describes everything but the mappings that are left unread, whose holes must stay holes
    look all          describes those too
    stamps            gives what differs between twins, but must not change in a capture

The same requests give the same answers, so no answer holds an address, a pid or a descriptor's number.
"""

import contextlib
import ctypes
import dataclasses
import errno
import fcntl
import itertools
import json
import mmap
import os
import random
import signal
import socket
import stat
import struct
import traceback
import zlib

PAGE = mmap.PAGESIZE
HUGE = 2 << 20
BLOCK = HUGE // PAGE
ZEROS = bytes(PAGE)
TOP = "/work"
ADDRESS = "\0random-work"
MOST_WORKERS = 4
MOST_PAGES = (96 << 20) // PAGE
"""In one process."""
MOST_REGIONS = 24
MOST_OPEN = 10

READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
MAP_FIXED = 0x10
MAY_MOVE, MOVE_TO = 1, 3
MADV_WIPEONFORK = 18

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    function = getattr(libc, name)
    function.restype = ctypes.c_long if name in ("mmap", "mremap") else ctypes.c_int
    result = function(*map(ctypes.c_long, arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), name)
    return result


def describe_page(page, index):
    """A filled page says who filled it, and where it was then. Neighbours that belong together read the same."""
    if page == ZEROS:
        return "zeros"
    if page is None:
        return "past the file's end"
    if page == page[:8] * (PAGE // 8):
        fill, origin = struct.unpack_from("II", page)
        return f"fill {fill} moved by {index - origin}"
    return f"sum {zlib.crc32(page):08x}"


@dataclasses.dataclass
class Region:
    """Lies within one of the kernel's mappings."""

    address: int
    pages: int
    kind: str
    protection: int = READ_WRITE
    unread: bool = False
    inherited: bool = True
    wiped: bool = False
    freed: dict[int, int] = dataclasses.field(default_factory=dict)
    """The sums of pages under MADV_FREE, which may turn to zeros at any time."""

    @property
    def size(self):
        return self.pages * PAGE

    def part(self, start, end):
        freed = {index - start: checksum for index, checksum in self.freed.items() if start <= index < end}
        return dataclasses.replace(self, address=self.address + start * PAGE, pages=end - start, freed=freed)

    def read(self, index):
        address = self.address + index * PAGE
        if "file" not in self.kind:
            return ctypes.string_at(address, PAGE)
        # Through /proc, a page past the file's end gives an error and not a signal.
        with contextlib.suppress(OSError), open("/proc/self/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), PAGE, address)
        return None

    def write(self, offset, data):
        if "file" not in self.kind:
            ctypes.memmove(self.address + offset, data, len(data))
            return
        with open("/proc/self/mem", "r+b", 0) as memory:
            os.pwrite(memory.fileno(), data, self.address + offset)

    def describe(self):
        def state(index):
            page = self.read(index)
            if index in self.freed and (page == ZEROS or zlib.crc32(page) == self.freed[index]):
                return "freed"
            return describe_page(page, index)

        with self.readable():
            runs = [(what, len(list(run))) for what, run in itertools.groupby(map(state, range(self.pages)))]
        starts = itertools.accumulate((length for _, length in runs), initial=0)
        return [f"page {start}+{length}: {what}" for start, (what, length) in zip(starts, runs, strict=False)]

    @contextlib.contextmanager
    def readable(self):
        if self.protection == 0:
            call("mprotect", self.address, self.size, mmap.PROT_READ)
        yield
        if self.protection == 0:
            call("mprotect", self.address, self.size, 0)


class Memory:
    """Each public method is an operation."""

    def __init__(self, files):
        self.files = files
        self.regions = []

    def _room(self, pages):
        return len(self.regions) < MOST_REGIONS and sum(it.pages for it in self.regions) + pages <= MOST_PAGES

    @staticmethod
    def _pages(chance):
        return chance.choice(
            [1, chance.randint(2, 64), chance.randint(65, 2 * BLOCK), BLOCK * chance.randint(1, 4)]
            + [chance.randint(2 * BLOCK, 6 * BLOCK), chance.randint(6 * BLOCK, 20 * BLOCK)]
        )

    @staticmethod
    def _span(chance, pages):
        """All of it, a page, whole blocks or anything."""
        start = chance.randrange(pages)
        block = start // BLOCK * BLOCK
        spans = [(0, pages), (start, start + 1), (block, min(pages, block + BLOCK * chance.randint(1, 3)))]
        return chance.choice([*spans, (start, chance.randint(start + 1, pages))])

    @staticmethod
    def _place(chance, pages):
        """Reserves addresses, often from the start of a 2 MiB block."""
        size, shift = pages * PAGE, chance.choice([0, 0, chance.randrange(BLOCK) * PAGE])
        low = call("mmap", 0, size + 2 * HUGE, 0, PRIVATE, -1, 0)
        address = -(-low // HUGE) * HUGE + shift
        for start, end in (low, address), (address + size, low + size + 2 * HUGE):
            if start < end:
                call("munmap", start, end - start)
        return address

    def _pick(self, chance, wanted=lambda region: True):
        return chance.choice([region for region in self.regions if wanted(region)])

    def _private(self, chance):
        return self._pick(chance, lambda region: region.kind == "private")

    def _writable(self, chance):
        return self._pick(chance, lambda region: region.protection == READ_WRITE)

    def _cut(self, chance, region):
        """Makes a random span a region of its own."""
        start, end = self._span(chance, region.pages) if self._room(0) else (0, region.pages)
        middle, at = region.part(start, end), self.regions.index(region)
        parts = [region.part(0, start), middle, region.part(end, region.pages)]
        self.regions[at : at + 1] = [part for part in parts if part.pages]
        return middle

    def _fill(self, chance, region, indexes):
        fill = chance.randrange(1, 1 << 32)
        for index in indexes:
            region.freed.pop(index, None)
            region.write(index * PAGE, struct.pack("II", fill, index) * (PAGE // 8))
        return f"{region.kind} {indexes} as {fill}"

    def map(self, chance):
        kind = chance.choice(["private"] * 5 + ["shared"])
        pages = self._pages(chance) if kind == "private" else chance.randint(1, BLOCK + 64)
        if not self._room(pages):
            return self.unmap(chance)
        flags = PRIVATE if kind == "private" else mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
        address = call("mmap", self._place(chance, pages), pages * PAGE, READ_WRITE, flags | MAP_FIXED, -1, 0)
        self.regions.append(Region(address, pages, kind, unread=chance.random() < 0.25))
        return self._fill(chance, self.regions[-1], range(0, pages, chance.choice([1, 1, 1, 61, 700])))

    def map_file(self, chance):
        path, pages, offset = self.files.existing(chance), chance.randint(1, 8), chance.randrange(3) * PAGE
        kind, flags = chance.choice([("private file", mmap.MAP_PRIVATE), ("shared file", mmap.MAP_SHARED)])
        protection = chance.choice([READ_WRITE, READ_WRITE, mmap.PROT_READ])
        if not self._room(pages):
            return self.unmap(chance)
        with open(path, "r+b", 0) as file:
            address = call("mmap", 0, pages * PAGE, protection, flags, file.fileno(), offset)
        self.regions.append(Region(address, pages, kind, protection))
        return f"{kind} {path}"

    def map_over(self, chance):
        """New memory at an old address."""
        region = self._cut(chance, self._private(chance))
        call("mmap", region.address, region.size, READ_WRITE, PRIVATE | MAP_FIXED, -1, 0)
        self.regions[self.regions.index(region)] = Region(region.address, region.pages, "private")
        return region.pages

    def unmap(self, chance):
        region = self._cut(chance, self._pick(chance))
        call("munmap", region.address, region.size)
        self.regions.remove(region)
        return region.pages

    def fill(self, chance):
        region = self._writable(chance)
        return self._fill(chance, region, range(*self._span(chance, region.pages), chance.choice([1, 1, 97])))

    def poke(self, chance):
        region = self._writable(chance)
        offset = chance.randrange(region.size)
        if offset // PAGE not in region.freed:
            region.write(offset, chance.randbytes(1))
        return offset

    def write_zeros(self, chance):
        region = self._writable(chance)
        span = range(*self._span(chance, region.pages))
        for index in span:
            region.freed.pop(index, None)
            region.write(index * PAGE, ZEROS)
        return span

    def protect(self, chance):
        region = self._cut(chance, self._pick(chance))
        protection = chance.choice([0, mmap.PROT_READ, READ_WRITE, READ_WRITE])
        call("mprotect", region.address, region.size, protection)
        region.protection = protection
        return protection

    def drop(self, chance):
        region = self._pick(chance)
        start, end = self._span(chance, region.pages)
        call("madvise", region.address + start * PAGE, (end - start) * PAGE, mmap.MADV_DONTNEED)
        region.freed = {index: checksum for index, checksum in region.freed.items() if not start <= index < end}
        return start, end

    def free(self, chance):
        region = self._private(chance)
        start, end = self._span(chance, region.pages)
        with region.readable():
            region.freed = {index: zlib.crc32(region.read(index)) for index in range(start, end)} | region.freed
        call("madvise", region.address + start * PAGE, (end - start) * PAGE, mmap.MADV_FREE)
        return start, end

    def advise(self, chance):
        region = self._cut(chance, self._private(chance))
        advice = chance.choice([mmap.MADV_HUGEPAGE, mmap.MADV_NOHUGEPAGE, mmap.MADV_DONTFORK, MADV_WIPEONFORK])
        call("madvise", region.address, region.size, advice)
        region.inherited &= advice != mmap.MADV_DONTFORK
        region.wiped |= advice == MADV_WIPEONFORK
        return advice

    def resize(self, chance):
        region = self._private(chance)
        for pages in chance.randint(1, region.pages), region.pages + self._pages(chance):
            if chance.random() < 0.6 and self._room(pages - region.pages):
                region.address = call("mremap", region.address, region.size, pages * PAGE, MAY_MOVE)
                region.freed, region.pages = region.part(0, pages).freed, pages
        return region.pages

    def move(self, chance):
        region = self._cut(chance, self._pick(chance))
        target = self._place(chance, region.pages)
        region.address = call("mremap", region.address, region.size, region.size, MOVE_TO, target)
        return region.pages

    def move_over(self, chance):
        """Old pages at the address of other old pages."""
        region = self._cut(chance, self._private(chance))
        victim = self._pick(chance, lambda other: other is not region and other.pages >= region.pages)
        region.address = call("mremap", region.address, region.size, region.size, MOVE_TO, victim.address)
        rest, at = victim.part(region.pages, victim.pages), [it is victim for it in self.regions].index(True)
        self.regions[at : at + 1] = [rest] if rest.pages else []
        return region.pages

    def _after_fork(self):
        self.regions = [region for region in self.regions if region.inherited]
        for region in self.regions:
            if region.wiped:
                region.freed = {}

    def _look(self, everything):
        with open("/proc/self/maps") as maps:
            spans = [([int(end, 16) for end in line.split()[0].split("-")], line.split()[1]) for line in maps]
        for number, region in enumerate(self.regions):
            rights = {
                rights for (low, high), rights in spans if low < region.address + region.size and region.address < high
            }
            yield f"region {number}: {region.kind}, {region.pages} pages, {sorted(rights)}"
            if everything or not region.unread:
                yield from (f"region {number} {line}" for line in region.describe())


class Files:
    """Each public method is an operation."""

    def __init__(self):
        self.held = []

    @staticmethod
    def _path(chance):
        return "/".join([TOP, *chance.choices("abcd", k=chance.choice([1, 1, 2, 2, 3]))])

    @staticmethod
    def existing(chance, test=os.path.isfile):
        return chance.choice([path for path in all_paths() if test(path)])

    def create(self, chance):
        path = self._path(chance)
        with open(path, "ab") as file:
            file.write(chance.randbytes(chance.randint(0, 10 * PAGE)))
        return path

    def make_folder(self, chance):
        os.mkdir(self._path(chance))

    def remove_folder(self, chance):
        os.rmdir(self.existing(chance, os.path.isdir))

    def enter_folder(self, chance):
        os.chdir(self.existing(chance, os.path.isdir))

    def unlink(self, chance):
        os.unlink(self.existing(chance, os.path.lexists))

    def rename(self, chance):
        os.rename(self.existing(chance, os.path.lexists), self._path(chance))

    def link(self, chance):
        os.link(self.existing(chance), self._path(chance))

    def symlink(self, chance):
        os.symlink(self._path(chance), self._path(chance))

    def open(self, chance):
        if len(self.held) == MOST_OPEN:
            return self.close(chance)
        path = self.existing(chance, chance.choice([os.path.isfile] * 5 + [os.path.isdir]))
        flags = chance.choice([os.O_RDWR, os.O_RDWR, os.O_RDWR | os.O_APPEND, os.O_RDONLY])
        self.held.append(os.open(path, os.O_RDONLY if os.path.isdir(path) else flags))
        return path

    def duplicate(self, chance):
        if len(self.held) < MOST_OPEN:
            self.held.append(os.dup(chance.choice(self.held)))

    def close(self, chance):
        os.close(self.held.pop(self.held.index(chance.choice(self.held))))

    def write(self, chance):
        return os.write(chance.choice(self.held), chance.randbytes(chance.randint(1, 2 * PAGE)))

    def truncate(self, chance):
        os.ftruncate(chance.choice(self.held), chance.randint(0, 12 * PAGE))

    def change_mode(self, chance):
        os.fchmod(chance.choice(self.held), chance.randrange(0o1000))

    def lock(self, chance):
        how = chance.choice([fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN])
        fcntl.flock(chance.choice(self.held), how | fcntl.LOCK_NB)

    def lock_range(self, chance):
        command = chance.choice([fcntl.F_SETLK, fcntl.F_SETLK, fcntl.F_OFD_SETLK])
        how = chance.choice([fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_WRLCK, fcntl.F_UNLCK])
        request = struct.pack("hhqqi4x", how, os.SEEK_SET, chance.randrange(16), chance.randrange(5), 0)
        fcntl.fcntl(chance.choice(self.held), command, request)

    def _look(self):
        yield f"works in {name_of('cwd')}"
        for number, held in enumerate(self.held):
            status = os.fstat(held)
            yield f"file {number}: {name_of(f'fd/{held}')}, mode {status.st_mode:o}"
            if stat.S_ISREG(status.st_mode):
                checksum = zlib.crc32(os.pread(held, status.st_size, 0))
                yield f"file {number}: {status.st_nlink} links, at {os.lseek(held, 0, os.SEEK_CUR)}, sum {checksum:08x}"
            with open(f"/proc/self/fdinfo/{held}") as details:
                locks = [line.split() for line in details if line.startswith("lock:")]
            yield from sorted(f"file {number}: {words[2]} {words[4]} {words[7]}-{words[8]}" for words in locks)


def name_of(link):
    """A deleted file may come back under another former name."""
    name = os.readlink(f"/proc/self/{link}")
    return "something deleted" if name.endswith(" (deleted)") else name


def all_paths():
    return sorted(f"{folder}/{name}" for folder, folders, files in os.walk(TOP) for name in folders + files)


def describe_tree():
    first_names = {}
    for path in all_paths():
        status = os.lstat(path)
        line = f"{path}: mode {status.st_mode:o}"
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                line += f", sum {zlib.crc32(file.read()):08x}, {status.st_nlink} links"
            line += f", the same as {first_names.setdefault(status.st_ino, path)}"
        yield line


def stamps():
    for path in all_paths():
        status = os.lstat(path)
        yield f"{path}: inode {status.st_ino}" + f", changed at {status.st_mtime_ns}" * stat.S_ISREG(status.st_mode)


FILE_OPERATIONS = {"create": 4, "make_folder": 2, "open": 5, "write": 2, "lock": 2, "lock_range": 6} | dict.fromkeys(
    ["remove_folder", "enter_folder", "unlink", "rename", "link", "symlink", "duplicate", "close"]
    + ["truncate", "change_mode"],
    1,
)
MEMORY_OPERATIONS = {"map": 5, "map_file": 3, "fill": 5, "poke": 5, "drop": 3, "resize": 3, "move": 2} | dict.fromkeys(
    ["map_over", "unmap", "write_zeros", "protect", "free", "advise", "move_over"], 1
)
OPERATIONS = FILE_OPERATIONS | MEMORY_OPERATIONS | {"fork": 1.5, "exit": 0.3}


class Line:
    """Carries JSON between the conductor and one worker."""

    def __init__(self, connection):
        self.stream = connection.makefile("rw")
        connection.close()

    @classmethod
    def to_conductor(cls):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(ADDRESS)
        return cls(connection)

    def send(self, value):
        print(json.dumps(value), file=self.stream, flush=True)

    def receive(self):
        return json.loads(self.stream.readline() or '["the worker has ended"]')

    def ask(self, *request):
        self.send(request)
        return self.receive()


def serve_as_worker():
    files = Files()
    memory, line = Memory(files), Line.to_conductor()
    while True:
        operation, argument = line.receive()
        if operation == "look":
            line.send([*files._look(), *memory._look(argument)])
        elif operation == "fork":
            if os.fork():
                line.send("forked")
            else:
                line.stream.close()
                memory._after_fork()
                line = Line.to_conductor()
        elif operation == "exit":
            # Its locks must be gone before the next operation begins.
            for held in files.held:
                os.close(held)
            line.send("ended")
            os._exit(0)
        else:
            try:
                line.send(
                    str(getattr(files if operation in FILE_OPERATIONS else memory, operation)(random.Random(argument)))
                )
            except IndexError:
                line.send("nothing to do it to")
            except OSError as error:
                line.send(errno.errorcode[error.errno])


class Conductor:
    def __init__(self):
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(ADDRESS)
        self.listener.listen()
        if os.fork() == 0:
            try:
                serve_as_worker()
            finally:
                traceback.print_exc()
                os._exit(1)
        self.workers = [Line(self.listener.accept()[0])]

    def work(self, seed, steps):
        chance = random.Random(seed)
        for operation in chance.choices(list(OPERATIONS), list(OPERATIONS.values()), k=int(steps)):
            if (operation, len(self.workers)) in (("fork", MOST_WORKERS), ("exit", 1)):
                continue
            number = chance.randrange(len(self.workers))
            yield f"worker {number} {operation}: {self.workers[number].ask(operation, chance.getrandbits(64))}"
            if operation == "fork":
                self.workers.append(Line(self.listener.accept()[0]))
            elif operation == "exit":
                self.workers.pop(number).stream.close()

    def look(self, scope=None):
        yield from describe_tree()
        for number, worker in enumerate(self.workers):
            yield from (f"worker {number} {line}" for line in worker.ask("look", scope == "all"))

    def stamps(self):
        return stamps()


def main():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.mkdir(TOP)
    conductor = Conductor()
    os.mkfifo("/tmp/answer")
    os.mkfifo("/tmp/ask")
    while True:
        with open("/tmp/ask") as pipe:
            verb, *arguments = pipe.read().split()
        with open("/tmp/answer", "w") as pipe:
            pipe.writelines(f"{line}\n" for line in getattr(conductor, verb)(*arguments))


if __name__ == "__main__":
    main()
