"""Harbor, unmodified, runs a task through its E2B environment."""

import json
import socket
import subprocess

import pytest
from harness import CACHE, eventually
from sdk_support import busybox_image, installed, run_against

TASK = {
    "instruction.md": "Write the sum of the numbers in numbers.txt to sum.txt.\n",
    "task.toml": 'schema_version = "1.4"\n[environment]\ncpus = 1\nmemory_mb = 256\n',
    "environment/numbers.txt": "20\n22\n",
    "environment/Dockerfile": """FROM {image}
ENV PATH="/opt/tools:$PATH"
WORKDIR /app
COPY numbers.txt .
RUN mkdir -p /opt/tools && echo 'echo $FROM_IMAGE' > /opt/tools/origin && chmod +x /opt/tools/origin
CMD ["/bin/sh"]
""",
    "solution/solve.sh": "#!/bin/sh\nawk '{{ sum += $1 }} END {{ print sum }}' numbers.txt > sum.txt\n",
    "tests/test.sh": """#!/bin/sh
[ "$(cat /app/sum.txt) $(origin)" = "42 the image" ] && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
""",
}


@pytest.fixture
def image(tmp_path):
    """A small image in a real registry on the loopback."""
    program = installed(CACHE / "image-daemons/usr/bin/docker-registry", by="tests/setup.d/images.sh")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    host, config = "{}:{}".format(*address), tmp_path / "registry.yml"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    config.write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": host}}))

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(address) == 0

    with subprocess.Popen([program, "serve", config], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as registry:
        try:
            eventually(is_listening)
            layout = busybox_image(tmp_path / "image", Env=["PATH=/bin", "FROM_IMAGE=the image"])
            push = ["skopeo", "copy", "--dest-tls-verify=false", f"oci:{layout}", f"docker://{host}/busybox:1"]
            subprocess.run(push, check=True, capture_output=True)
            yield f"{host}/busybox:1"
        finally:
            registry.kill()


@pytest.mark.slow
def test_the_oracle_passes_a_task_that_doing_nothing_fails(server, image, tmp_path):
    harbor = installed(CACHE / "harbor/bin/harbor", by="tests/setup.d/sdks.sh --harbor")
    for name, text in TASK.items():
        (tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "task" / name).write_text(text.format(image=image))
    quiet = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    for agent, reward in [("oracle", 1), ("nop", 0)]:
        arguments = ["run", "--path", "task", "--env", "e2b", "--agent", agent, "--jobs-dir", agent]
        run_against(server, harbor, *arguments, cwd=tmp_path, **quiet)
        [trial] = [json.loads(file.read_text()) for file in tmp_path.glob(f"{agent}/*/*/result.json")]
        assert trial["exception_info"] is None, trial["exception_info"]
        assert trial["verifier_result"]["rewards"] == {"reward": reward}
    assert server.json("ls") == []
