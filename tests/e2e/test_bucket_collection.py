"""`gc` in a bucket that several hosts share."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import eventually
from image_services import object_store, s3_call, s3_keys
from image_tools import pull_and_start, start
from test_images_gc import remove_everything


@pytest.fixture
def keys(s3, prefix):
    return lambda folder="": [
        key for key in s3_keys(s3, object_store(s3, prefix)["object_store"]) if key.startswith(folder)
    ]


@pytest.mark.quick
def test_what_another_host_reads_or_a_record_needs_stays_and_then_nothing(image_server, busybox, s3, prefix, keys):
    first, second = (image_server(**object_store(s3, prefix)) for _ in range(2))
    sandbox = pull_and_start(first, busybox)
    first.sh(sandbox, "head -c 4000000 /dev/urandom >/file; setsid sleep 999 >&- 2>&- &")
    digest = first.sh(sandbox, "md5sum /file")
    first.cli("snapshot", sandbox, "--name", "shared")
    first.cli("publish", "shared")
    remove_everything(first)
    assert not keys("holds/")

    child = start(second, "shared")
    first.cli("unpublish", "shared")
    first.cli("gc")
    assert second.sh(child, "md5sum /file; pidof sleep >&-; true") == digest
    remove_everything(second)
    eventually(lambda: first.cli("gc") and not keys())


def test_a_host_waits_for_a_collector_that_has_doomed_its_layer(image_server, busybox, s3, prefix, keys, tmp_path):
    first, second = (image_server(**object_store(s3, prefix)) for _ in range(2))
    first.cli("pull", busybox)
    layers, expires = keys("layers/"), {"secs_since_epoch": int(time.time()) + 600, "nanos_since_epoch": 0}
    doomed = keys("blobs/") + layers
    (tmp_path / "notice").write_text(json.dumps({"keys": layers, "expires": expires}))
    s3_call(s3, f"{prefix}/collecting", "--upload-file", tmp_path / "notice")
    holds = len(keys("holds/"))
    with ThreadPoolExecutor() as callers:
        starting = callers.submit(pull_and_start, second, busybox)
        eventually(lambda: len(keys("holds/")) > holds)
        time.sleep(1)
        for key in [*doomed, "collecting"]:
            s3_call(s3, f"{prefix}/{key}", "--request", "DELETE")
    assert second.sh(starting.result(), "echo runs") == "runs" and keys("layers/") == layers


def test_what_a_host_of_the_first_release_can_read_is_never_deleted(image_server, busybox, s3, prefix, keys, tmp_path):
    server = image_server(**object_store(s3, prefix))
    server.cli("pull", busybox)
    for key in (layers := keys("layers/")):
        index = json.loads(s3_call(s3, f"{prefix}/{key}"))
        (tmp_path / "index").write_text(json.dumps(index | {"version": 1}))
        s3_call(s3, f"{prefix}/{key}", "--upload-file", tmp_path / "index")
    remove_everything(server)
    assert not keys("holds/") and keys("layers/") == layers and len(keys("blobs/")) == len(layers) > 0
