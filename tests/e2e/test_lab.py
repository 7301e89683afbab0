"""What only the lab can show: ublk, and how microVMs are made."""

import json
import os
import re
import shlex
import signal

import pytest
from harness import BINARY, PYTHON, eventually

microvm = pytest.mark.microvm
MIB = 1 << 20
TINY = f'template "tiny" {{ {PYTHON}; cpus 1; memory "128MiB"; }}'


def block_tests():
    """The newest build of runtime/block/tests/disks.rs."""
    builds = [path for path in (BINARY.parent / "deps").glob("disks-*") if os.access(path, os.X_OK)]
    assert builds, "the block server's tests are not built: run `cargo test --workspace --no-run`"
    return shlex.quote(str(max(builds, key=lambda path: path.stat().st_mtime)))


def pid_of(server, sandbox):
    processes = server.host(f"cat /sys/fs/cgroup/{server.cgroup}/{sandbox}/cgroup.procs").split()
    # KVM may put a thread of the kernel's in the cgroup.
    (pid,) = server.host(f"for pid in {' '.join(processes)}; do [ ! -e /proc/$pid/exe ] || echo $pid; done").split()
    return pid


def mapped(server, sandbox):
    """The inodes of the memory files that its Firecracker maps, and the totals of those mappings in bytes."""
    inodes, totals, is_memory = set(), {}, False
    for line in server.host(f"cat /proc/{pid_of(server, sandbox)}/smaps").splitlines():
        words = line.split()
        if not words[0].endswith(":"):
            if is_memory := words[-1] == "/memory":
                inodes.add((words[3], words[4]))
        elif is_memory and words[-1] == "kB":
            totals[words[0][:-1]] = totals.get(words[0][:-1], 0) + int(words[1]) * 1024
    return inodes, totals


def layer_sizes(server):
    listing = server.host(f"find {server.home}/layers -maxdepth 1 -type f -printf '%f %s\\n'")
    return {name: int(size) for name, size in map(str.split, listing.splitlines())}


@pytest.mark.quick
def test_the_block_server_passes_its_tests_on_ublk(lab):
    before = lab.run("ls /sys/class/ublk-char").stdout
    done = lab.run(f"{block_tests()} --include-ignored ublk::", timeout=400)
    assert int(re.search(r"test result: ok. (\d+) passed; 0 failed; 0 ignored", done.stdout)[1]) >= 8
    assert set(lab.run("ls /sys/class/ublk-char").stdout.split()) <= set(before.split())


@pytest.mark.quick
@microvm
def test_firecracker_is_jailed_and_unprivileged_with_its_disk_on_ublk(example):
    sandboxes = example.fork("snap", 2)
    users = set()
    for sandbox in sandboxes:
        process = f"/proc/{pid_of(example, sandbox)}"
        status = {
            key: value.split()
            for key, _, value in (it.partition(":") for it in example.host(f"cat {process}/status").splitlines())
        }
        (user,) = {*status["Uid"], *status["Gid"]}
        users.add(user)
        assert (status["Name"], status["Groups"], status["NSpid"][1:]) == (["firecracker"], [], ["1"])
        assert int(user) > 1 << 30 and int(status["CapPrm"][0], 16) == int(status["CapEff"][0], 16) == 0
    assert len(users) == 2
    programs = [f"/proc/{pid_of(example, sandbox)}/exe" for sandbox in (*sandboxes, *example.fork("py"))]
    first, sibling, stranger = example.host(f"stat -Lc %d:%i {' '.join(programs)}").split()
    assert first == sibling != stranger, "only guests of one snapshot may share Firecracker's pages"

    theirs, ours = (example.host(f"cd {it}/ns; readlink mnt net pid").split() for it in (process, "/proc/self"))
    assert not set(theirs) & set(ours)
    files = example.host(f"cd {process}/root; find . ! -type d ! -name '*.so' ! -name '*.so.*' -printf '%P\\n'").split()
    assert set(files) - {"dev/userfaultfd"} == {
        *("api.sock", "console", "drive", "firecracker", "firecracker.pid", "memory", "state", "vsock.sock"),
        *("bin/firecracker", "dev/kvm", "dev/net/tun", "dev/urandom"),
    }
    assert example.host(f"readlink /sys/dev/block/$(stat -c %Hr:%Lr {process}/root/drive)").count("/ublkb") == 1
    mounts = [line.split() for line in example.host(f"cat {process}/mounts").splitlines()]
    assert [target for _, target, _, options, *_ in mounts if "ro" not in options.split(",")] == ["/"]


@microvm
def test_siblings_share_one_copy_of_memory_and_a_diff_holds_only_what_changed(example):
    (parent,) = example.fork("snap")
    example.sh(parent, "head -c 32M /dev/urandom >/dev/shm/block")

    def stored_by_a_snapshot(name):
        before = layer_sizes(example)
        example.cli("snapshot", parent, "--name", name)
        return sum(size for layer, size in layer_sizes(example).items() if layer not in before)

    assert 32 * MIB < stored_by_a_snapshot("first-diff") < 56 * MIB
    digest = example.sh(parent, "head -c 2M /dev/urandom >/dev/shm/more; cat /dev/shm/* | cksum")
    assert 2 * MIB < stored_by_a_snapshot("second-diff") < 16 * MIB

    # One after another, since a guest that has to wait for a page is given a copy of it.
    siblings = []
    for _ in range(3):
        siblings += example.fork("second-diff")
        assert example.sh(siblings[-1], "cat /dev/shm/* | cksum") == digest
    inodes, totals = zip(*(mapped(example, sibling) for sibling in siblings), strict=True)
    assert len(set.union(*inodes)) == 1
    for total in totals[1:]:
        assert total["Shared_Clean"] > 32 * MIB and total["Anonymous"] < 16 * MIB, totals
    example.cli("template", "rm", "first-diff", "second-diff")


@microvm
def test_a_paused_guests_pages_are_read_ahead_and_it_keeps_its_copy_of_firecracker(example):
    (sandbox,) = example.fork("snap")
    files = f"{example.home}/block/files/memory-*"

    def program():
        return example.host(f"stat -Lc %d:%i /proc/{pid_of(example, sandbox)}/exe")

    earlier, before = set(example.host(f"ls {files}").split()), program()
    example.cli("pause", sandbox)
    (memory,) = set(example.host(f"ls {files}").split()) - earlier
    eventually(lambda: int(example.host(f"fincore --bytes --noheadings --output RES {memory}")) > 8 * MIB)
    example.cli("resume", sandbox)
    assert program() == before


@microvm
def test_a_fork_amid_disk_writes_loses_none_and_leaves_no_drive_throttled(example):
    (parent,) = example.fork("snap")
    numbered = "while :; do printf '%4095d\\n' $((++n)); [ ! -e /dev/shm/stop ] || break; done"
    writer = f"{numbered} | dd of=/file bs=4k iflag=fullblock oflag=direct; touch /dev/shm/done"
    example.sh(parent, f"setsid bash -c {shlex.quote(writer)} </dev/null >/dev/null 2>&1 &")
    example.sh(parent, "until [ -s /file ]; do sleep 0.1; done")
    for guest in (*example.fork(parent), parent):
        # Throttled, these would take 300 seconds.
        example.sh(guest, "timeout 100 dd if=/dev/zero of=/other bs=4k count=300 oflag=direct")
        example.sh(guest, "touch /dev/shm/stop; until [ -e /dev/shm/done ]; do sleep 0.1; done")
        numbers = example.sh(guest, "dd if=/file bs=1M iflag=direct | tr -d ' '").split()
        assert numbers == [str(number + 1) for number in range(max(len(numbers), 2))]


@microvm
def test_memory_that_a_guest_frees_goes_back_to_the_host(example):
    (sandbox,) = example.fork("snap")
    status = f"/proc/{pid_of(example, sandbox)}/status"

    def held():
        return int(example.host(f"grep RssAnon {status}").split()[1]) * 1024

    example.sh(sandbox, "head -c 64M /dev/zero >/dev/shm/block")
    full = held()
    assert full > 64 * MIB
    example.sh(sandbox, "rm /dev/shm/block")
    eventually(lambda: held() < full - 32 * MIB)


@microvm
def test_a_killed_firecracker_stops_its_sandbox_and_a_machine_that_cannot_be_is_refused(example):
    (sandbox,) = example.fork("snap")
    example.host(f"kill -9 {pid_of(example, sandbox)}")
    cause = eventually(lambda: example.api("GET", f"/aenv/v1/sandboxes/{sandbox}").json().get("cause"))
    assert "Firecracker was killed by signal 9" in cause
    eventually(lambda: sandbox not in example.host(f"ls /sys/fs/cgroup/{example.cgroup} {example.home}/block/devices"))

    refused = example.apply(f'template "vast" {{ {PYTHON}; cpus 33; }}', check=False)
    assert refused.returncode == 1 and "1 to 32 processors" in refused.stderr


@microvm
def test_a_guest_that_a_killed_server_left_paused_before_its_snapshot_answers_again(own_server):
    server = own_server
    server.apply(TINY)
    (sandbox,) = server.fork("tiny")
    server.sh(sandbox, "echo kept >/dev/shm/note")
    socket = f"/proc/{pid_of(server, sandbox)}/root/api.sock"
    server.kill()
    server.host(f"""curl -sSf --unix-socket {socket} -X PATCH -d '{{"state": "Paused"}}' http://localhost/vm""")
    server.start()
    assert server.sh(sandbox, "cat /dev/shm/note") == server.sh(server.fork(sandbox)[0], "cat /dev/shm/note") == "kept"


@pytest.mark.slow
def test_containers_work_inside_a_cgroup_namespace_that_has_processes(lab):
    """As under `docker run --privileged`."""
    inside = f"umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; {BINARY} doctor --json"
    script = f"""
        cd /sys/fs/cgroup; echo +cpu +cpuset +memory +pids >cgroup.subtree_control
        mkdir docker; echo $$ >docker/cgroup.procs; cd /
        AENV_BACKEND=container AENV_HOME=$TMPDIR/docker unshare --cgroup --mount sh -ec {shlex.quote(inside)}
    """
    report = json.loads(lab.run(script, timeout=600).stdout)
    assert [check["ok"] for check in report["checks"] if check["name"] == "trial"] == [True]


@microvm
def test_a_snapshot_is_whole_after_a_diff_was_lost(example):
    (parent,) = example.fork("snap")
    example.sh(parent, "notes add 'in the lost diff'")
    staging = example.home / "layers/staging"
    example.host(f"mv {staging} {staging}.away")
    try:
        failed = example.cli("fork", parent, check=False)
    finally:
        example.host(f"mv {staging}.away {staging}")
    assert failed.returncode == 1 and "storing the sandbox's memory" in failed.stderr
    (child,) = example.fork(parent)
    assert json.loads(example.sh(child, "notes list"))[-1] == "in the lost diff"


@microvm
@pytest.mark.slow
def test_on_fuse_a_snapshot_keeps_its_firecracker_and_nothing_is_left_of_a_crash(backend, new_lab_server, lab):
    host = "cat /proc/mounts; ip -br link; nft list tables; ls -d /dev/ublk[bc]* /sys/block/loop*/loop 2>/dev/null; :"
    before = set(lab.run(host).stdout.splitlines())
    programs = lab.run('d=$(mktemp -d); cp "$(which firecracker)" "$(which jailer)" "$d"; echo "$d"').stdout.strip()
    server = new_lab_server(block_transport="fuse", firecracker=f"{programs}/firecracker")
    try:
        server.apply(TINY)
        kept, doomed = server.fork("tiny", 2)
        assert server.host(f"stat -f -c %T /proc/{pid_of(server, kept)}/root/drive").startswith("fuse")
        server.sh(kept, "echo disk >/file; echo memory >/dev/shm/file")
        server.cli("pause", kept)

        # While no server runs, a guest dies and Firecracker is upgraded.
        server.kill(signal.SIGKILL)
        server.host(f"kill -9 {pid_of(server, doomed)}; echo upgraded >>{programs}/firecracker")
        server.start()
        assert (
            server.host(f"find /sys/fs/cgroup/{server.cgroup} -mindepth 1 -type d; ls {server.home}/block/uppers") == ""
        )

        server.cli("resume", kept)
        assert server.sh(kept, "cat /file /dev/shm/file") == "disk\nmemory"
        server.host(f'cmp /proc/{pid_of(server, kept)}/exe "$(which firecracker)"')
    finally:
        server.close()
        lab.run(f"rm -r {programs}")
    assert set(lab.run(host).stdout.splitlines()) <= before


@microvm
@pytest.mark.slow
def test_a_long_line_of_snapshots_is_merged_and_loses_nothing(example):
    (parent,) = example.fork("snap")
    rounds = [str(number) for number in range(34)]
    for number in rounds:
        example.sh(parent, f"echo {number} >>/work/file; echo {number} >>/dev/shm/file")
        example.cli("snapshot", parent, "--name", "long")
    before = set(layer_sizes(example))
    (child,) = example.fork("long")
    assert example.sh(child, "cat /work/file /dev/shm/file").split() == rounds * 2
    assert json.loads(example.sh(child, "notes list")) == ["written before the snapshot"]
    drive = json.loads(example.host(f"cat {example.home}/block/devices/drive-{child}-*"))
    assert len(drive["spec"]["layers"]) < len(rounds) and set(drive["spec"]["layers"]) <= before
    example.cli("template", "rm", "long")


@microvm
@pytest.mark.slow
def test_a_large_disk_grows_and_a_booted_guest_outlives_its_block_server(own_server):
    server = own_server
    server.apply(f'template "roomy" {{ {PYTHON}; cpus 2; memory "256MiB"; disk "100GiB"; }}')
    assert max(layer_sizes(server).values()) < 512 * MIB, "growing the disk wrote its inode tables"
    (sandbox,) = server.fork("roomy")
    server.sh(sandbox, "echo before >/file")
    server.cli("pause", "--no-memory", sandbox)
    server.cli("resume", sandbox)
    assert server.sh(sandbox, "nproc; df --output=avail -BG / | tail -1").split() == ["2", "100G"]

    server.sh(sandbox, "echo unsealed >>/file; sync")
    server.host(f"kill -9 $(grep -laP 'internal\\0block\\0{server.home}/' /proc/[0-9]*/cmdline | cut -d/ -f3)")
    (child,) = server.fork(sandbox)
    for guest in (sandbox, child):
        assert server.sh(guest, "echo 3 >/proc/sys/vm/drop_caches; cat /file") == "before\nunsealed"


@microvm
@pytest.mark.slow
def test_a_full_disk_fails_a_build_a_pause_and_a_snapshot_and_costs_a_microvm_no_write(own_server):
    server, filler = own_server, own_server.home / "filler"
    server.apply(TINY)
    kept, deleted = server.fork("tiny", 2)
    server.file.write_text(TINY + '\nsnapshot "built" from="tiny" { run "touch /built"; }')
    calls = [["snapshot", kept, "--name", "later"], ["apply", server.file], ["pause", kept]]
    write, check = "head -c 4M /dev/urandom >/data; sync; cksum </data", "dd if=/data iflag=direct bs=1M | cksum"
    # A read from the drive would wait behind the writes, so the programs are read now.
    for guest in (kept, deleted):
        server.sh(guest, f"{write}; {check}".replace("/data", "/rehearsal"))
    server.host(f"for size in 8G 256M 8M 256K 4K; do while fallocate -l $size {filler}-$((++n)); do :; done; done")
    try:
        digest = server.sh(kept, write)
        server.sh(deleted, write)
        syncing = server.lab.start("sync /dev/ublkb*")
        for call in calls:
            refusal = server.cli(*call, check=False)
            assert refusal.returncode == 1 and "make room" in " ".join(refusal.stderr.replace("│", "").split()), refusal
        assert syncing.running and server.sh(kept, check) == digest
        server.cli("rm", deleted)
    finally:
        server.host(f"rm {filler}-*")
    syncing.wait(60)
    for call in calls:
        server.cli(*call)
    server.cli("resume", kept)
    assert [server.sh(guest, check) for guest in (kept, *server.fork("later"))] == [digest] * 2


@microvm
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_bench_times_microvms_beside_bare_firecracker(backend, new_lab_server, lab):
    before = lab.run("cat /proc/[0-9]*/comm; :").stdout.split().count("firecracker")
    bench = f"{shlex.quote(str(BINARY))} bench --backend firecracker --home $TMPDIR/bench --rounds 1 --forks 8 --json"
    rows = json.loads(lab.run(bench, timeout=800).stdout)
    print(*rows, sep="\n")
    assert [row["name"] for row in rows if row["baseline"] == "bare Firecracker"] == [
        "start",
        "start-idle",
        "resume",
        "fork-8",
    ]
    assert lab.run("ls -A $TMPDIR/bench").stdout == ""
    assert lab.run("cat /proc/[0-9]*/comm; :").stdout.split().count("firecracker") <= before
