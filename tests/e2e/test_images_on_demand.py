"""Layers that stay in S3 or a registry, and are read through the cache."""

import contextlib
import fcntl
import hashlib
import json
import os
import random
import shutil
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor

import image_lab as in_lab
import pytest
from harness import Server, eventually
from image_services import S3_KEYS, free_address, object_store, s3_call
from image_tools import disk_usage, failure, install, member, pull_and_start, start, tar

MIB = 1 << 20
FILES = 16
PROGRAM = "import argparse, json, pathlib; print(json.dumps(pathlib.Path('/data/700').stat().st_size))"


def convert(reference, s3, prefix):
    """Has a host of its own pull an image, and so leave its layers in the bucket. Gives their ids, lowest first."""
    with contextlib.closing(Server(**object_store(s3, prefix))) as server:
        server.start().cli("pull", reference)
        assert disk_usage(server.home / "layers") - disk_usage(server.home / "layers/cache") < MIB
        return [file.name for file in sorted((server.home / "layers").glob("image-*"), key=os.path.getmtime)]


def data(seed, mebibytes):
    """Files that do not compress."""
    return [member(f"data/{number}", random.Random(f"{seed} {number}").randbytes(MIB)) for number in range(mebibytes)]


def checksums(files):
    return [hashlib.md5(content).hexdigest() for _, content in files]


def read_checksums(server, sandbox, numbers):
    return server.sh(sandbox, f"cd /data; md5sum {' '.join(map(str, numbers))} | cut -c-32").split()


@pytest.fixture(scope="session")
def gibibyte(layout, registry, s3):
    """Python, and 1 GiB of data. It is converted, under the prefix `gibibyte`."""
    with layout.edit("busybox", "gibibyte") as root:
        install(root, "/usr/bin/python3")
        library = sysconfig.get_path("stdlib")
        shutil.copytree(library, root / library[1:], ignore=shutil.ignore_patterns("test", "config-*"))
    noise = random.Random(1).randbytes(MIB)
    tar((member(f"data/{n}", noise[n:] + noise[:n]) for n in range(1024)), layout.folder / "layer.tar")
    layout.add("gibibyte", "gibibyte", layout.folder / "layer.tar")
    convert(layout.push("gibibyte", registry), s3, "gibibyte")
    return "gibibyte"


@pytest.fixture(scope="session")
def small(layout, registry, s3):
    """The name of an image that is converted under the prefix `small`, its layers, and its files' checksums."""
    files = data("small", FILES)
    layout.add("busybox", "small", tar(files))
    return "small", convert(layout.push("small", registry), s3, "small"), checksums(files)


def test_a_start_fetches_at_most_a_tenth_of_a_gibibyte(gibibyte, image_server, registry_proxy, s3_proxy):
    server = image_server(**object_store(s3_proxy.address, gibibyte))
    sandbox = pull_and_start(server, f"{registry_proxy.address}/{gibibyte}")
    assert server.cli("exec", sandbox, "python3", "-c", PROGRAM).stdout == f"{MIB}\n"
    fetched = s3_proxy.fetched("") + registry_proxy.fetched("")
    print(f"{fetched} bytes in {len(s3_proxy.gets)} requests")
    assert MIB < fetched <= 1024 * MIB // 10


@pytest.mark.microvm
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_so_does_a_microvms_start(backend, gibibyte, registry_storage, s3_folder, request):
    # Only now, so that the lab does not boot beside the container that converts the image.
    new_lab_server, lab = map(request.getfixturevalue, ["new_lab_server", "lab"])
    with (
        in_lab.registry(lab, registry_storage) as registry,
        in_lab.s3(lab, s3_folder / "data") as s3,
        contextlib.closing(new_lab_server(**object_store(s3, gibibyte))) as server,
    ):
        before = in_lab.loopback_bytes(lab)
        sandbox = pull_and_start(server, f"{registry}/{gibibyte}")
        assert server.cli("exec", sandbox, "python3", "-c", PROGRAM).stdout == f"{MIB}\n"
        fetched = in_lab.loopback_bytes(lab) - before
    print(f"{fetched} bytes")
    assert MIB < fetched <= 1024 * MIB // 10


def test_a_cache_a_tenth_the_size_of_the_images_serves_them_rightly(image_server, layout, registry, s3, prefix):
    limit, images = 12 * MIB, [data(number, 40) for number in range(3)]
    server = image_server(**object_store(s3, prefix), cache_size="12MiB")
    sandboxes = []
    for number, files in enumerate(images):
        layout.add("busybox", f"evicted-{number}", tar(files))
        sandboxes.append(pull_and_start(server, layout.push(f"evicted-{number}", registry), f"evicted-{number}"))

    def read_twice(number):
        # Direct reads, so that the second pass is not the kernel's page cache answering.
        script = "cd /data; for n in {}; do dd if=$n iflag=direct bs=64k status=none | md5sum | cut -c-32; done"
        order = random.Random(number).sample(range(40), 40) * 2
        seen = server.sh(sandboxes[number], script.format(" ".join(map(str, order)))).split()
        expected = checksums(images[number])
        assert seen == [expected[file] for file in order]

    cache, sizes = server.home / "layers/cache", []
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read_twice, number) for number in range(3)]
        while not all(reader.done() for reader in readers):
            with locked(cache):
                sizes.append(disk_usage(cache))
            time.sleep(0.02)
        for reader in readers:
            reader.result()
    print(f"at most {max(sizes) / limit:.1%} of the limit, in {len(sizes)} samples")
    assert limit * 0.8 < max(sizes) <= limit * 1.05
    assert disk_usage(server.home / "layers") <= limit * 1.05
    assert [row["state"] for row in server.json("ls")] == ["running"] * 3


@contextlib.contextmanager
def locked(folder):
    """Keeps the cache's writers out, or a walk would count both a chunk and the one that replaces it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def test_what_a_first_start_read_is_fetched_ahead_on_the_next_host(
    image_server, layout, registry, s3, s3_proxy, prefix
):
    files = data("traced", FILES)
    layout.add("busybox", "traced", tar(files))
    reference, first = layout.push("traced", registry), image_server(**object_store(s3, prefix))
    read_checksums(first, pull_and_start(first, reference), [3, 9, 11])

    def recorded():
        texts = {file.name: file.read_text() for file in (first.home / "layers/traces").iterdir()}
        return {f"{layer}/{chunk}" for layer, text in texts.items() if text for chunk in json.loads(text)["chunks"]}

    # A trace is saved once a second.
    chunks = set()
    while not chunks or chunks != recorded():
        chunks = recorded()
        time.sleep(1.2)
    first.shutdown()

    second = image_server(**object_store(s3_proxy.address, prefix), registry_timeout="1s")
    sandbox = pull_and_start(second, reference)
    eventually(lambda: all((second.home / "layers/cache" / chunk).exists() for chunk in chunks), 20)
    assert 3 * MIB < s3_proxy.fetched() < FILES * MIB * 0.75
    s3_proxy.misbehave("503")
    assert read_checksums(second, sandbox, [3, 9, 11]) == [checksums(files)[number] for number in (3, 9, 11)]


@pytest.mark.quick
def test_reads_go_on_while_the_server_is_down(image_server, registry, s3_proxy, small, prefix):
    name, _, expected = small
    server = image_server(**object_store(s3_proxy.address, prefix))
    sandbox = pull_and_start(server, f"{registry}/{name}")
    server.sh(sandbox, "(sleep 1; md5sum /data/9 > /tmp/read) >/dev/null 2>&1 &")
    server.kill()
    before = s3_proxy.fetched()
    eventually(lambda: s3_proxy.fetched() > before + MIB // 2)
    server.start()
    assert eventually(lambda: server.sh(sandbox, "cat /tmp/read"))[:32] == expected[9]


def check_faults(server, sandbox, proxy, expected, *more_faults):
    """Each file is read for the first time, with the fault passing for some and lasting for others."""
    unread = iter(range(0, FILES, 2))
    for kind in ("stall", "cut", "429", "wrong-bytes", *more_faults):
        server.host(f"rm -rf {server.home}/layers/cache/image-*")
        fault, number = proxy.misbehave(kind, times=1), next(unread)
        assert (read_checksums(server, sandbox, [number]), fault.times) == ([expected[number]], 0), kind
    # The kernel also tries again, so only the log shows that no read failed.
    assert "disk container-" not in (server.home / "block/log").read_text()
    for kind in ("wrong-bytes", "429"):
        server.host(f"rm -rf {server.home}/layers/cache/image-*")
        fault, number = proxy.misbehave(kind), next(unread)
        refused = server.cli("exec", sandbox, "md5sum", f"/data/{number}", check=False)
        assert (refused.stdout, "Input/output error" in refused.stderr) == ("", True), refused
        proxy.misbehave()
        assert read_checksums(server, sandbox, [number]) == [expected[number]]


def test_a_faulty_object_store_gives_a_retry_or_an_error_and_never_wrong_data(image_server, registry, s3_proxy, small):
    name, _, expected = small
    server = image_server(**object_store(s3_proxy.address, name), registry_timeout="1s")
    check_faults(server, pull_and_start(server, f"{registry}/{name}"), s3_proxy, expected)
    assert "did not match their digest" in (server.home / "block/log").read_text()


@pytest.fixture(scope="session")
def native(layout, registry, s3, small):
    """`small` in overlaybd's form: each layer a ZFile in a tar, as overlaybd's tools push it."""
    name, layers, expected = small
    file, base = layout.folder / "overlaybd.commit", "scratch"
    for layer in layers:
        s3_call(s3, f"{name}/layers/{layer}", "--output", file)
        s3_call(s3, f"{name}/{json.loads(file.read_text())['origin']['bucket']['key']}", "--output", file)
        blob = tar([member(file.name, file.read_bytes(), pax_headers={"size": str(file.stat().st_size)})])
        digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
        layout.add(base, base := "native", blob, {"containerd.io/snapshot/overlaybd/blob-digest": digest})
    layout.push("native", registry)
    return "native", expected


@pytest.mark.quick
def test_an_overlaybd_image_is_read_from_its_registry_if_that_is_trusted(
    image_server, registry, registry_proxy, native
):
    name, expected = native
    server = image_server(overlaybd_registries=registry_proxy.address, registry_timeout="1s")
    assert "overlaybd-registries" in failure(server, "pull", f"{registry}/{name}")
    sandbox = pull_and_start(server, f"{registry_proxy.address}/{name}")
    assert registry_proxy.fetched() < FILES * MIB // 3
    check_faults(server, sandbox, registry_proxy, expected, "ignore-range")
    assert read_checksums(server, sandbox, range(FILES)) == expected


def test_an_overlaybd_image_is_downloaded_from_a_registry_that_ignores_ranges(image_server, registry_proxy, native):
    name, expected = native
    server = image_server(overlaybd_registries=registry_proxy.address, registry_timeout="1s")
    registry_proxy.misbehave("ignore-range")
    assert "ignores the range" in server.cli("pull", f"{registry_proxy.address}/{name}").stderr
    registry_proxy.misbehave("503")
    assert read_checksums(server, start(server, name), range(FILES)) == expected


def test_layers_move_into_an_object_store_that_is_set_later(
    image_server, layout, registry, s3, small, prefix, monkeypatch
):
    name, _, expected = small
    server = image_server()
    server.cli("pull", f"{registry}/{name}")
    server.shutdown()
    for variable, value in (S3_KEYS | {"AWS_ENDPOINT_URL": f"http://{s3}"}).items():
        monkeypatch.setenv(variable, value)
    server.settings["object_store"] = object_store(s3, prefix)["object_store"]
    layout.add(name, "above-small", tar([member("data/more", b"more")]))
    sandbox = pull_and_start(server.start(), layout.push("above-small", registry))
    assert max(file.stat().st_size for file in (server.home / "layers").glob("image-*")) < MIB
    assert server.sh(sandbox, "cat /data/more") == "more"
    assert read_checksums(server, start(server, name), range(FILES)) == expected


@pytest.mark.parametrize("wrong", ["key", "bucket", "address"])
def test_a_wrong_object_store_is_explained(image_server, busybox, s3, wrong):
    right, mistake, advice = {
        "key": (S3_KEYS["AWS_SECRET_ACCESS_KEY"], "a-wrong-secret", "AWS_SECRET_ACCESS_KEY"),
        "bucket": ("s3://", "s3://absent-", "make the bucket"),
        "address": (s3, free_address(), "error sending request"),
    }[wrong]
    settings = {name: value.replace(right, mistake) for name, value in object_store(s3, "wrong").items()}
    server = image_server(**settings, registry_timeout="1s")
    error = failure(server, "pull", busybox)
    assert advice in error and "-secret" not in error + server.log(), error
