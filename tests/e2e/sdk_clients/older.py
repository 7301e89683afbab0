"""Run with `e2b` 2.45, which uses the routes without `/v2`."""

import uuid
from importlib.metadata import version
from urllib.request import urlopen

from e2b import Sandbox, SandboxQuery, SandboxState, Template

name = f"older-{uuid.uuid4().hex}"
Template.build(Template().from_base_image().run_cmd("echo built > /tmp/built"), name)
with Sandbox.create(name, metadata={"run name": name}, envs={"A": "b"}) as sandbox:
    assert sandbox.commands.run("echo $A; cat /tmp/built").stdout == "b\nbuilt\n"
    sandbox.files.write("file", "text")
    assert urlopen(sandbox.download_url("file")).read() == b"text"

    assert sandbox.pause()
    [info] = Sandbox.list(SandboxQuery(metadata={"run name": name})).next_items()
    assert (info.sandbox_id, info.state) == (sandbox.sandbox_id, SandboxState.PAUSED)
    with Sandbox.connect(sandbox.sandbox_id).fork()[0] as child:
        assert child.files.read("file") == "text"
    assert sandbox.get_metrics()
assert not sandbox.is_running()
assert Sandbox.delete_snapshot(name)
print(version("e2b"), "works")
