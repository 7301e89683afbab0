"""What is stored is checked before it is used: damage is named, harms nothing else, and is built again."""

import json
import tarfile

import pytest
from authoring import SMALL, plan, read
from e2b import Sandbox
from image_services import object_store, s3_call
from image_tools import pull_and_start
from sdk_support import image_of

MARK = "a-text-that-only-this-template-has"
OTHER = f'template "other" {{ {SMALL}; run "echo fine >/file"; }}\n'
# The mark is put together in the guest, so that it is in no input and in no process's memory.
APP = f"""
template "app" {{ {SMALL}; run "echo {MARK.upper()} | tr A-Z a-z >/file"; start "exec sleep infinity"; }}
pool "apps" from="app" warm=0
"""


def overwrite(server, folder, text):
    """Changes a byte of `text` in every file that has it, leaving its size and its times. Gives the files."""
    files = server.host(f"grep -rlaF {text} {server.home}/{folder}").split()
    for file in files:
        server.host(f"""
            changed=$(stat -c %y {file})
            for offset in $(grep -obaF {text} {file} | cut -d: -f1); do
                printf X | dd of={file} bs=1 seek=$offset conv=notrunc status=none
            done
            touch -d "$changed" {file}
        """)
    return files


def refusal(server, *args):
    done = server.cli(*args, check=False)
    assert done.returncode == 1, done
    return " ".join(done.stderr.replace("│", "").split())


def verify(server):
    done = server.cli("verify", "--json", check=False, env={"AENV_API_KEY": server.admin_key})
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["damaged"]) and report["checked"] > 0
    return report["damaged"]


def restart(server):
    server.shutdown()
    server.start()


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
def test_a_changed_layer_is_refused_by_name_and_apply_builds_it_again(own_server):
    server = own_server
    server.apply(APP + OTHER)
    server.shutdown()
    overwrite(server, "layers/private-*", MARK)
    server.start()

    for name in ("app", "apps"):
        said = refusal(server, "fork", name, "--rm", "--", "cat", "/file")
        assert '"app"' in said and "is damaged" in said and "layers/private-" in said and "aenv apply" in said
    assert read(server, "other", "/file") == ["fine"]

    restart(server)
    assert plan(server, APP + OTHER) == {
        "app": ("update", "what was stored of it is damaged"),
        "apps": ("update", "what was stored of it is damaged"),
        "other": ("keep", "unchanged"),
    }
    server.apply(APP + OTHER)
    assert read(server, "app", "/file") == read(server, "apps", "/file") == [MARK]
    server.cli("gc")
    assert verify(server) == []


def test_memory_that_is_cut_or_missing_is_refused_and_can_be_put_back(new_server):
    server = new_server()
    server.apply(APP + OTHER)
    sandbox, bystander = server.fork("app", 2)
    server.sh(sandbox, "echo mine >/own")
    server.cli("snapshot", sandbox, "--name", "kept")
    # Now, since the pause has pages of its own too, which the snapshot does not need.
    pages = max(server.home.glob("parts/*/pages-*.img"), key=lambda file: file.stat().st_size)
    server.cli("pause", sandbox)
    assert verify(server) == []

    whole = pages.read_bytes()
    pages.write_bytes(whole[: len(whole) // 2])
    assert f"sandbox {sandbox} is damaged: {pages.parent}" in refusal(server, "resume", sandbox)
    assert '"kept": snapshot' in refusal(server, "fork", "kept")
    assert "is damaged" in refusal(server, "rollback", bystander, "kept")
    assert server.sh(bystander, "cat /file") == MARK
    server.cli("rm", bystander)
    ((path, names, sandboxes),) = [(it["path"], it["names"], it["sandboxes"]) for it in verify(server)]
    assert (path, sandboxes) == (str(pages.parent), [sandbox]) and "default/kept" in names
    assert "default/other" not in names and read(server, "other", "/file") == ["fine"]

    server.shutdown()
    pages.parent.rename(server.folder / "aside")
    server.start()
    assert f"{pages.parent} is missing" in refusal(server, "resume", sandbox)
    (server.folder / "aside").rename(pages.parent)
    pages.write_bytes(whole)
    server.cli("resume", sandbox)
    assert server.sh(sandbox, "cat /own") == server.sh(server.fork("kept")[0], "cat /own") == "mine"
    assert verify(server) == []


def test_verify_finds_damage_to_images_inputs_and_results_and_apply_mends_it(new_server, monkeypatch):

    server = new_server()
    for name, value in server.env().items():
        if name.startswith("E2B_"):
            monkeypatch.setenv(name, value)
    image_of(server.folder / "image", [(tarfile.TarInfo("greeting"), b"of-the-image")])
    (server.folder / "input").write_text("of-the-input")
    text = f"""
        template "image" {{ from image="oci:image"; }}
        template "lazy" lazy=#true {{ {SMALL}; copy "input" "/input"; }}
        template "app" {{ {SMALL}; }}
        fork "job" from="app" count=2 {{ run "echo of-child-$AENV_FORK_INDEX >/out"; collect "/out"; }}
    """
    server.apply(text)
    seeds = [child["seed"] for child in server.json("results", "job")]
    (layer,) = [file for file in server.home.glob("layers/image-*") if b"of-the-image" in file.read_bytes()]
    damaged = overwrite(server, layer.relative_to(server.home), "of-the-image")
    damaged += overwrite(server, "graph/blobs", "of-the-input") + overwrite(server, "graph/results", "of-child-1")

    found = verify(server)
    assert [it["path"] for it in found] == sorted(damaged)
    assert [it["names"] for it in found] == [[], ["default/job"], ["default/image"]]
    assert f"{layer} does not match its checksum" in server.cli("verify", check=False).stdout
    assert server.project("nosy").api("POST", "/aenv/v1/verify").status_code == 403
    assert '"job" collected is damaged' in refusal(server, "results", "job", "--out", server.folder / "out")
    assert "apply again" in refusal(server, "fork", "lazy")

    server.apply(text)
    assert verify(server) == []
    assert Sandbox.create("image").files.read("/greeting") == "of-the-image"
    assert read(server, "lazy", "/input") == ["of-the-input"]
    assert [child["seed"] for child in server.json("results", "job", "--out", server.folder / "out")] == seeds
    assert (server.folder / "out/1/out").read_text() == "of-child-1\n"

    # With no `verify` first.
    overwrite(server, "graph/results", "of-child-0")
    server.apply(text.replace('"lazy"', '"later"').replace('"/input"', '"/elsewhere"'))
    overwrite(server, "graph/blobs", "of-the-input")
    server.kill()
    server.start()
    assert "is damaged" in refusal(server, "results", "job", "--out", server.folder / "again")
    assert "apply again" in refusal(server, "fork", "later")


def test_neither_a_damaged_snapshot_is_published_nor_a_changed_record_used(image_server, busybox, s3, prefix, tmp_path):
    first, second = (image_server(**object_store(s3, prefix)) for _ in range(2))
    sandbox = pull_and_start(first, busybox)
    first.sh(sandbox, f"echo {MARK.upper()} | tr A-Z a-z >/file")
    first.cli("snapshot", sandbox, "--name", "marked")
    first.cli("pull", busybox)
    first.cli("publish", "busybox")
    first.delete_sandboxes()
    overwrite(first, "layers/private-*", MARK)
    restart(first)
    assert "is damaged" in refusal(first, "publish", "marked")

    key, record = f"{prefix}/snapshots/default/busybox", tmp_path / "record"
    s3_call(s3, key, "--output", record)
    record.write_text(record.read_text().replace("/usr/", "/use/").replace('"cpus":2', '"cpus":3'))
    s3_call(s3, key, "--upload-file", record)
    assert "record in the object store is damaged" in refusal(second, "start", "busybox", "-d")
