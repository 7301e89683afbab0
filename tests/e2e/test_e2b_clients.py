"""The other SDKs, and the examples, each told of the server only through its environment."""

import asyncio
import re
import shutil
import sys
from pathlib import Path

import pytest
from e2b import AsyncSandbox, AsyncTemplate, AsyncVolume, CommandExitException, FilesystemEventType, PtySize, Template
from harness import CACHE, ROOT
from sdk_support import installed, run_against, unique

CLIENTS = Path(__file__).parent / "sdk_clients"
EXAMPLES = ROOT / "examples"


async def use_the_async_sdk():
    name, volume = unique("async"), await AsyncVolume.create(unique("async"))
    await AsyncTemplate.build(Template().from_base_image().run_cmd("echo built > /tmp/built"), name)
    async with await AsyncSandbox.create(name, volume_mounts={"/data": volume}) as sandbox:
        results = await asyncio.gather(*(sandbox.commands.run(f"echo {number}") for number in range(20)))
        assert [int(result.stdout) for result in results] == list(range(20))

        events, screen = asyncio.Queue(), asyncio.Queue()
        watcher = await sandbox.files.watch_dir("/home/user", events.put_nowait)
        command = await sandbox.commands.run("read line; echo $line; exit 3", background=True, stdin=True)
        # Streams carry on behind the SDK's back when a fork cuts their connections to envd.
        [child] = await sandbox.fork()
        await child.kill()
        await sandbox.files.write("seen", b"x")
        event = await events.get()
        assert (event.name, event.type) == ("seen", FilesystemEventType.CREATE)
        await watcher.stop()
        await command.send_stdin("typed\n")
        with pytest.raises(CommandExitException) as end:
            await command.wait()
        assert (end.value.stdout, end.value.exit_code) == ("typed\n", 3)

        terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), screen.put_nowait)
        await sandbox.pty.send_stdin(terminal.pid, b"cp /tmp/built /data; exit\n")
        await terminal.wait()
        assert not screen.empty()
    assert await volume.read_file("/built") == "built\n"
    assert await AsyncVolume.destroy(volume.volume_id) and await AsyncTemplate.delete(name)


@pytest.mark.quick
def test_python_async(sdk):
    asyncio.run(use_the_async_sdk())


def test_python_2_45(server):
    python = installed(CACHE / "sdk-2.45/bin/python")
    assert run_against(server, python, CLIENTS / "older.py") == "2.45.1 works\n"


@pytest.mark.quick
def test_javascript(server, tmp_path):
    node = installed(CACHE / "sdk-js/node")
    (tmp_path / "node_modules").symlink_to(CACHE / "sdk-js/node_modules")
    shutil.copy(CLIENTS / "sdk.test.mjs", tmp_path)
    report = run_against(server, node, "--test-reporter=tap", "sdk.test.mjs", cwd=tmp_path)
    assert "# pass 6\n# fail 0\n" in report, report


def test_the_code_interpreter_example(server, tmp_path):
    server.cli("warm", "code-interpreter-v1", "--count", "0")
    output = run_against(server, sys.executable, EXAMPLES / "code-interpreter/analyse.py", cwd=tmp_path)
    assert (tmp_path / "sales.png").read_bytes().startswith(b"\x89PNG")
    assert len(set(re.findall(r"^fork \d: (.*)$", output, re.MULTILINE))) == 4, output


def test_the_rollout_example_learns_and_cleans_up(server):
    project = server.project(unique("rollout"))
    project.cli("apply", EXAMPLES / "rollout/envs.aenv.kdl")
    output = run_against(project, sys.executable, EXAMPLES / "rollout/train.py")
    rewards = [float(reward) for reward in re.findall(r"mean reward ([\d.]+)", output)]
    assert rewards[-1] > rewards[0] + 0.3, output
    assert output.endswith("the best patch scores 1.00\n")
    assert project.json("ls") == []
    project.cli("destroy", EXAMPLES / "rollout/envs.aenv.kdl")
