"""`aenv bench --suite peers`, with a Docker engine of its own. Put gVisor's `runsc` on the PATH first.

AENV_BIN=target/release/aenv tests/offline /var/cache/aenv/venv/bin/python tests/bench/peers.py [FLAG...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from harness import BINARY  # noqa: E402
from image_services import DAEMONS, docker  # noqa: E402

if __name__ == "__main__":
    if not os.environ.get("AENV_TESTS_OFFLINE"):
        sys.exit("run this through tests/offline")
    with tempfile.TemporaryDirectory() as folder, docker(Path(folder)) as host:
        environment = os.environ | {"DOCKER_HOST": host, "PATH": f"{DAEMONS}/bin:{os.environ['PATH']}"}
        bench = [str(BINARY), "bench", "--suite", "peers", "--home", f"{folder}/home", *sys.argv[1:]]
        sys.exit(subprocess.run(bench, env=environment, check=False).returncode)
