"""Names and owners of uploaded files, the files that an image is given, and a volume's unsent writes."""

import json
import tarfile

import pytest
from e2b import Sandbox, Volume
from harness import CACHE, eventually
from sdk_support import BUSYBOX, declare, image_of, installed, run_against, unique

NAMES = ["a\tb", "a\nb", "a\r\nb", 'a"b', "a\\b", "a\\\\b", 'a\\"b', "ends\\", "a%20b%", "é; name='x'"]


@pytest.fixture
def sandbox(sdk):
    with Sandbox.create() as sandbox:
        yield sandbox


def assert_holds_names(sandbox, names):
    script = "import json, os; print(json.dumps({name: open(name, newline='').read() for name in os.listdir()}))"
    found = sandbox.commands.run(f'python3 -c "{script}"', cwd="/tmp/names").stdout
    assert json.loads(found) == {name: name for name in names}


def test_python_writes_several_files_under_the_names_given(sandbox):
    names = [*NAMES, "a\x01b"]
    written = sandbox.files.write_files([{"path": f"/tmp/names/{name}", "data": name} for name in names])
    assert [file.name for file in written] == names
    assert_holds_names(sandbox, names)


def test_javascript_writes_several_files_under_the_names_given(server, sandbox):
    names = [*NAMES, "a%09b"]
    program = f"""
        import {{ Sandbox }} from "e2b";
        const sandbox = await Sandbox.connect("{sandbox.sandbox_id}");
        await sandbox.files.write({json.dumps(names)}.map((name) => ({{ path: "/tmp/names/" + name, data: name }})));
    """
    run_against(server, installed(CACHE / "sdk-js/node"), "--input-type=module", "-e", program, cwd=CACHE / "sdk-js")
    assert_holds_names(sandbox, names)


def test_all_that_a_call_creates_is_its_users(sandbox):
    sandbox.commands.run("mkdir /tmp/new; ln -s /tmp/new/target /tmp/link")
    sandbox.files.write_files([{"path": path, "data": "x"} for path in ("/tmp/link", "/tmp/new/a/b/file")])
    sandbox.files.make_dir("/tmp/new/c/d")
    sandbox.files.rename("/tmp/new/a/b/file", "/tmp/new/e/f/file")
    owners = sandbox.commands.run("find /tmp/new -printf '%u:%g\\n'").stdout.split()
    assert owners == ["user:user"] * 9


def entry(name, mode, content=b"", kind=tarfile.REGTYPE, link=""):
    header = tarfile.TarInfo(name)
    header.mode, header.type, header.linkname = mode, kind, link
    return header, content


IMAGES = {
    "private": [
        entry(".", 0o700, kind=tarfile.DIRTYPE),
        entry("etc/hosts", 0o600, b"::1 localhost\n"),
        entry("etc/hostname", 0o000),
        entry("etc/resolv.conf", 0o600, b"nameserver 203.0.113.1\n"),
        entry("etc/mtab", 0o644, b"/dev/sda1 / ext4 rw 0 0\n"),
    ],
    "odd": [
        entry("etc/empty", 0o644),
        entry("etc/hosts", 0o644, kind=tarfile.LNKTYPE, link="etc/empty"),
        entry("etc/machine-id", 0o644, kind=tarfile.LNKTYPE, link="etc/empty"),
        entry("etc/hostname", 0o755, kind=tarfile.DIRTYPE),
        entry("etc/resolv.conf", 0o777, kind=tarfile.SYMTYPE, link="../run/systemd/resolve/stub-resolv.conf"),
    ],
}


@pytest.mark.both
@pytest.mark.parametrize("image", IMAGES)
@pytest.mark.slow_in_lab
def test_any_user_can_use_what_docker_would_set_up(server, sdk, tmp_path, image):
    applets = [entry(f"bin/{name}", 0o777, kind=tarfile.SYMTYPE, link="busybox") for name in ("sh", "cat", "grep")]
    layout = image_of(tmp_path, [*IMAGES[image], entry("bin/busybox", 0o755, BUSYBOX.read_bytes()), *applets])
    name = unique(image)
    declare(server, f'template "{name}" {{ from image="oci:{layout}"; }}')
    with Sandbox.create(name) as sandbox:

        def output(script):
            return server.cli("exec", "--user", "1000", sandbox.sandbox_id, "sh", "-ec", script).stdout

        hostname = output("busybox hostname")
        hosts = {tuple(line.split()[:2]) for line in output("cat /etc/hosts").splitlines()}
        assert hosts == {("127.0.0.1", "localhost"), ("::1", "localhost"), ("127.0.1.1", hostname.strip())}
        assert output("cat /etc/hostname /etc/resolv.conf") == f"{hostname}nameserver 192.0.0.1\n"
        assert output("busybox tr '\\0' '\\n' </proc/$$/environ | grep ^HOSTNAME=") == f"HOSTNAME={hostname}"
        assert output("grep -c '^proc /proc ' /etc/mtab; cat /etc/empty 2>/dev/null || true") == "1\n"
        assert output("cat /proc/sys/net/ipv4/ip_unprivileged_port_start") == "0\n"


UNSENT = """
import mmap, os, time
file = os.open("/data/file", os.O_RDWR | os.O_CREAT)
os.write(file, b"---")
# A plain write is sent at once, and a change to a mapping is not.
mapping = mmap.mmap(file, 3)
mapping[:] = b"old"
open("/tmp/written", "w").close()
while not os.path.exists("/tmp/close"):
    time.sleep(0.1)
mapping.close()
os.close(file)
open("/tmp/closed", "w").close()
"""


@pytest.mark.both
def test_a_fork_does_not_send_its_parents_writes_to_a_volume_again(sdk, example):
    volume = Volume.create(unique("unsent"))

    def close_the_file(sandbox):
        sandbox.files.write("/tmp/close", "")
        eventually(lambda: sandbox.files.exists("/tmp/closed"))

    with Sandbox.create("py", volume_mounts={"/data": volume}) as parent:
        # Or the kernel would send the write by itself within half a minute. A container has no such setting of its own.
        # With an interval of 0 it would send it at once.
        if example.backend == "firecracker":
            parent.commands.run("echo 360000 >/proc/sys/vm/dirty_writeback_centisecs", user="root")
        parent.files.write("/tmp/unsent.py", UNSENT)
        parent.commands.run("python3 /tmp/unsent.py", background=True, timeout=0).disconnect()
        eventually(lambda: parent.files.exists("/tmp/written"))
        assert example.backend == "container" or volume.read_file("/file") == "---", "nothing is left to send"
        [child] = parent.fork(timeout=300)
        with child:
            assert volume.read_file("/file") == "old"
            close_the_file(parent)
            parent.commands.run("printf new | dd of=/data/file conv=notrunc,fsync")
            close_the_file(child)
    assert volume.read_file("/file") == "new"
    assert Volume.destroy(volume.volume_id)
