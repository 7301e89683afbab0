"""schemathesis against the OpenAPI document."""

import os
import subprocess
import sys
from pathlib import Path

from authoring import SMALL

# The first two would end the run. Nothing that the others start can pass the server's limit or leave the namespace.
LEFT_OUT = ["/aenv/v1/shutdown", "/aenv/v1/keys/{id}/rotate"]
EXAMPLES = os.environ.get("AENV_TEST_EXAMPLES", "10")


def test_no_request_gets_a_server_error(new_server, tmp_path):
    server = new_server(max_sandboxes=16)
    server.apply(f'project "default" {{ limit sandboxes=8; }}\nvolume "data"\ntemplate "app" {{ {SMALL}; }}')
    (sandbox,) = server.fork("app")
    real = {
        "sandboxID": sandbox,
        "id": sandbox,
        "templateID": "app",
        "template": "app",
        "volumeID": "data",
        "name": "app",
    }
    pinned = {f"path.{name}": value for name, value in real.items()} | {"body.templateID": "app", "body.source": "app"}
    (tmp_path / "real.toml").write_text("[parameters]\n" + "".join(f'"{k}" = "{v}"\n' for k, v in pinned.items()))
    (tmp_path / "none.toml").touch()
    command = ["run", f"{server.url}/openapi.json", "--header", f"X-API-Key: {server.key}", "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--max-examples", EXAMPLES, "--request-timeout", "60"]
    command += [word for path in LEFT_OUT for word in ("--exclude-path", path)]
    # First with names that exist and stay, so that bodies get past the lookup, and then with any.
    for config, flags in [("real.toml", ["--exclude-method", "DELETE"]), ("none.toml", [])]:
        program = [Path(sys.executable).with_name("schemathesis"), "--config-file", config]
        arguments = [*program, *command, "--phases", "fuzzing", *flags]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        print(done.stdout[-1500:])
