"""What a sandbox sees of an image, and what images take on disk."""

import hashlib
import io
import os
import random
import stat
import struct
import subprocess
import tarfile

import image_services
import pytest
from image_services import run
from image_tools import disk_usage, failure, install, member, pull_and_start, start, tar

TOPS = ["bin", "lib", "lib64", "subject", "usr"]
ARCHIVE = ["/usr/bin/tar", "--create", "--format=posix", "--sort=name", "--numeric-owner", "--xattrs"]
ARCHIVE += ["--xattrs-include=*", "--pax-option=delete=atime,delete=ctime"]
LINK_COUNTS = f"/bin/busybox find {' '.join(TOPS)} -exec /bin/busybox stat -c '%h %n' {{}} +"
DIRECTORY = {"type": tarfile.DIRTYPE, "mode": 0o755}


def fill(subject):
    randomly = random.Random(1)
    for name in ("deep/" * 40, "emptied/old", "removed/inner", "becomes-file", "many"):
        (subject / name).mkdir(parents=True)
    names = ["deleted", "emptied/old/file", "removed/inner/file", "becomes-directory", "n" * 255, "sp ace\nü"]
    for name in [*names, "deep/" * 40 + "file", "linked", "setuid", "capable", *(f"many/{n}" for n in range(500))]:
        (subject / name).write_text(name)
    for size in (0, 1, 4095, 4096, 4097, 3_000_000):
        (subject / f"size-{size}").write_bytes(randomly.randbytes(size))
    with open(subject / "holes", "wb") as file:
        file.seek(5_000_000)
        file.write(b"middle")
        file.truncate(9_000_000)
    for name in ("linked-2", "linked-3", "many/linked-4"):
        os.link(subject / "linked", subject / name)
    for name, target in {"short": "linked", "long": "x/" * 200, "absolute": "/etc/passwd"}.items():
        (subject / name).symlink_to(target)
    os.mkfifo(subject / "pipe", 0o620)
    os.mknod(subject / "character", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    os.mknod(subject / "block", stat.S_IFBLK | 0o600, os.makedev(4000, 70_000))
    os.chown(subject / "setuid", 70_000, 80_000)
    os.lchown(subject / "short", 1234, 1235)
    (subject / "setuid").chmod(0o6711)
    (subject / "many").chmod(0o3777)
    run("setcap", "cap_net_bind_service=ep", subject / "capable")
    os.setxattr(subject / "size-1", "user.binary", bytes(range(256)))
    os.setxattr(subject / "many", "user.note", b"on a directory")
    acl = [(1, 6, -1), (2, 4, 1234), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
    os.setxattr(
        subject / "size-0", "system.posix_acl_access", b"\2\0\0\0" + b"".join(struct.pack("HHi", *e) for e in acl)
    )
    os.utime(subject / "size-4096", (0, 4_000_000_000))


@pytest.fixture(scope="session")
def varied(layout):
    """The tag of an image with every kind of file, and later layers that change them in every way."""
    with layout.edit("busybox", "varied") as root:
        install(root, "/usr/bin/tar")
        fill(root / "subject")
    with layout.edit("varied", "varied") as root:
        subject = root / "subject"
        run("rm", "-r", "deleted", "removed", "becomes-file", "becomes-directory", "linked-2", "many/7", cwd=subject)
        (subject / "linked-2").write_text("replaced")
        (subject / "becomes-file").write_text("a file now")
        (subject / "becomes-directory/child").mkdir(parents=True)
        (subject / "size-4097").chmod(0o400)
    members = [
        member("subject/emptied", **DIRECTORY),
        member("subject/emptied/.wh..wh..opq"),
        member("subject/emptied/new", b"new", pax_headers={"mtime": "1700000000.123456789"}),
    ]
    layout.add("varied", "varied", tar(members))
    return "varied"


def entries(archive):
    def describe(files, info):
        content = hashlib.sha256(files.extractfile(info).read()).hexdigest() if info.isfile() else None
        fields = ("type", "mode", "uid", "gid", "size", "mtime", "linkname", "devmajor", "devminor", "pax_headers")
        return {field: getattr(info, field) for field in fields} | {"content": content}

    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        return {info.name: describe(files, info) for info in files}


@pytest.fixture(scope="session")
def as_umoci_unpacks_it(layout, varied):
    with layout.unpacked(varied) as root:
        archive = subprocess.run([*ARCHIVE, *TOPS], cwd=root, capture_output=True, check=True).stdout
        return entries(archive), sorted(run("sh", "-c", LINK_COUNTS, cwd=root).splitlines())


def check_tree(server, sandbox, expected):
    expected_entries, expected_counts = expected
    seen = entries(server.cli("exec", "--workdir", "/", sandbox, *ARCHIVE, *TOPS, text=False).stdout)
    assert seen.keys() == expected_entries.keys()
    for name, entry in seen.items():
        assert entry == expected_entries[name], name
    assert sorted(server.sh(sandbox, f"cd /; {LINK_COUNTS}").splitlines()) == expected_counts

    # So that two equal trees do not pass for having both lost something.
    assert seen["subject/emptied/new"]["pax_headers"]["mtime"] == "1700000000.123456789"
    for name, xattr in [
        ("capable", "security.capability"),
        ("size-0", "system.posix_acl_access"),
        ("many", "user.note"),
    ]:
        assert f"SCHILY.xattr.{xattr}" in seen[f"subject/{name}"]["pax_headers"]


@pytest.mark.parametrize(
    ("flag", "media_type"),
    [("--format=oci", "tar+gzip"), ("--dest-compress-format=zstd", "tar+zstd"), ("--format=v2s2", "diff.tar.gzip")],
)
def test_a_pulled_tree_equals_umocis(image_server, layout, varied, as_umoci_unpacks_it, tmp_path, flag, media_type):
    # A registry of its own, so that skopeo cannot reuse the blobs of another form.
    with image_services.registry(tmp_path, tmp_path / "storage") as registry:
        reference = layout.push(varied, registry, flag)
        assert media_type in run(
            "skopeo", "inspect", "--raw", "--no-creds", "--tls-verify=false", f"docker://{reference}"
        )
        server = image_server()
        check_tree(server, pull_and_start(server, reference), as_umoci_unpacks_it)


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_an_archives_tree_equals_umocis(server, layout, varied, as_umoci_unpacks_it, tmp_path):
    layout.copy(varied, f"oci-archive:{tmp_path}/image.tar")
    check_tree(server, pull_and_start(server, f"oci-archive:{tmp_path}/image.tar"), as_umoci_unpacks_it)


def test_hard_links_share_an_inode_and_deleted_files_are_gone(server, layout, registry, varied):
    sandbox = pull_and_start(server, layout.push(varied, registry))
    links = server.sh(sandbox, "cd /subject; stat -c '%h %i' linked linked-3 many/linked-4 linked-2").splitlines()
    assert links[0] == links[1] == links[2] and links[0].startswith("3 ") and links[3].startswith("1 ")
    assert server.sh(sandbox, "cd /subject; cat linked-3 linked-2") == "linkedreplaced"
    assert server.sh(sandbox, "cd /subject; test ! -e deleted; ls -A emptied; find / -xdev -name '.wh.*'") == "new"


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["oci", "docker-archive"])
def test_local_images_apply_their_user_folder_and_variables(server, layout, tmp_path, kind):
    layout.add("busybox", "configured", tar([member("note", kind.encode())]))
    layout.configure("configured", "--config.user=alice", "--config.workingdir=/made/here", "--config.env=A=b c=d")
    layout.copy("configured", f"{kind}:{tmp_path}/image")
    sandbox = pull_and_start(server, f"{kind}:{tmp_path}/image")
    assert server.sh(sandbox, 'id -u; id -g; pwd; echo "$A"; cat /note') == f"1234\n1235\n/made/here\nb c=d\n{kind}"


def test_a_capability_works_and_50000_names_arrive(server, layout, registry):
    names = [f"name-{number}-{'x' * (number % 40)}" for number in range(50_000)]
    raw_sockets = struct.pack("5I", 0x2000001, 1 << 13, 0, 0, 0).decode()
    with open("/bin/busybox", "rb") as busybox:
        capable = member("capable/cat", busybox.read(), mode=0o755)
    capable[0].pax_headers = {"SCHILY.xattr.security.capability": raw_sockets}
    layout.add("busybox", "crowded", tar([capable, *(member(f"crowd/{name}") for name in names)]))
    sandbox = pull_and_start(server, layout.push("crowded", registry))
    # Asking for each one's size looks it up in the directory's index.
    assert sorted(server.sh(sandbox, "cd /crowd; find . -size 0 -type f | cut -c3-").split()) == sorted(names)
    for program, capabilities in [("/capable/cat", 1 << 13), ("/bin/cat", 0)]:
        status = server.cli("exec", "--user", "alice", sandbox, program, "/proc/self/status").stdout
        assert f"CapEff:\t{capabilities:016x}" in status


@pytest.mark.slow
def test_an_image_of_over_4_gib_arrives_whole(image_server, layout, registry, tmp_path):
    filler, digests = random.Random(1).randbytes(1 << 20), {}
    for name, mebibytes in [("before", 3), ("huge", 4200), ("later", 5)]:
        digest = hashlib.md5()
        with open(tmp_path / name, "wb") as file:
            for number in range(mebibytes):
                piece = f"{name}{number}".encode() + filler
                file.write(piece)
                digest.update(piece)
        digests[name] = digest.hexdigest()
    run("tar", "--create", "--remove-files", "--file", "layer.tar", *digests, cwd=tmp_path)
    layout.add("busybox", "huge", tmp_path / "layer.tar")
    server = image_server()
    sandbox = pull_and_start(server, layout.push("huge", registry))
    assert server.sh(sandbox, "cd /; md5sum before huge later | cut -c-32").split() == list(digests.values())


def test_a_layer_writes_nothing_outside_its_root(server, layout, registry, tmp_path):
    (tmp_path / "kept").write_text("the host's")
    members = [
        member(f"{'../' * 20}{tmp_path}/dots", b"1"),
        member(f"{tmp_path}/absolute", b"2"),
        member("way-out", type=tarfile.SYMTYPE, linkname=str(tmp_path)),
        member("way-out/linked", b"3"),
        member("way-out/.wh.kept"),
    ]
    layout.add("busybox", "wayward", tar(members))
    sandbox = pull_and_start(server, layout.push("wayward", registry))
    assert server.sh(sandbox, f"cd {tmp_path}; cat dots absolute linked") == "123"
    assert os.listdir(tmp_path) == ["kept"]

    layout.add("busybox", "wayward", tar([member("taken", type=tarfile.LNKTYPE, linkname=f"{tmp_path}/kept")]))
    assert "does not exist" in failure(server, "pull", layout.push("wayward", registry))


def test_damaged_layers_are_refused_or_converted_and_never_crash(server, layout, tmp_path):
    members = [
        member("d", **DIRECTORY, pax_headers={"SCHILY.xattr.user.a": "b"}),
        member("d/" + "long" * 40, b"text" * 300),
        member("d/link", type=tarfile.LNKTYPE, linkname="bin/busybox"),
        member("d/symbolic", type=tarfile.SYMTYPE, linkname="../d"),
        member("d/symbolic/.wh.link"),
    ]
    whole, refused = tar(members).rstrip(b"\0"), 0
    for seed in range(40):
        randomly, layer = random.Random(seed), bytearray(whole + bytes(1024))
        for _ in range(4):
            at = randomly.randrange(len(whole) // 512) * 512
            is_header = layer[at + 257 : at + 262] == b"ustar"
            layer[at + randomly.choice([randomly.randrange(30), randomly.randrange(100, 160)])] = randomly.choice(
                b"\0\xff/.17KLSx"
            )
            # With its checksum put right, the damage reaches what lies behind that check.
            if is_header:
                layer[at + 148 : at + 156] = b" " * 8
                layer[at + 148 : at + 155] = b"%06o\0" % sum(layer[at : at + 512])
        layout.add("scratch", "damaged", bytes(layer[: randomly.choice([None, None, randomly.randrange(len(whole))])]))
        layout.copy("damaged", f"oci:{tmp_path}/{seed}", "--preserve-digests")
        done = server.cli("pull", f"oci:{tmp_path}/{seed}", "--name", "damaged", check=False)
        said = done.stdout + done.stderr
        assert "panicked" not in said and "converter ended" not in said, f"seed {seed}: {said}"
        assert done.returncode == 0 or "layer 1 of 1" in said.partition("error")[2], f"seed {seed}: {said}"
        refused += done.returncode
    assert 10 < refused < 40


def test_twenty_images_store_their_base_once(image_server, layout, registry):
    base = tar(member(f"base/{number}", random.Random(number).randbytes(400_000)) for number in range(100))
    layout.add("busybox", "common", base)
    with layout.unpacked("busybox") as root:
        inputs = len(base) + disk_usage(root)
    nodes = []
    for number in range(20):
        own = tar([member("own", f"{number}\n".encode() + random.Random(-number).randbytes(1_000_000))])
        layout.add("common", f"task-{number}", own)
        nodes.append(f'template "task-{number}" {{ from image="{layout.push(f"task-{number}", registry)}"; }}')
        inputs += len(own)
    server = image_server()
    server.apply("\n".join(nodes))
    assert [server.sh(start(server, f"task-{number}"), "head -1 /own") for number in (0, 19)] == ["0", "19"]
    stored = disk_usage(server.home / "layers")
    print(f"{stored} bytes for {inputs}; {disk_usage(server.home / 'parts')} more for the templates' memory")
    assert inputs * 0.9 < stored <= inputs * 1.2
