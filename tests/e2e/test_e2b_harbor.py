"""Harbor, unmodified, runs a task through its E2B environment."""

import json

import pytest
from harness import CACHE
from image_services import registry, run
from sdk_support import image_of_layer, installed, run_against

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
def image(example, tmp_path):
    """Debian, in a real registry on the loopback."""
    (sandbox,) = example.fork("py")
    pack = ["tar", "-C", "/", "--one-file-system", "--exclude=./usr/share", "-c", "."]
    files = example.cli("exec", sandbox, *pack, text=False).stdout
    example.cli("rm", sandbox)
    layout = image_of_layer(tmp_path / "image", files, Env=["PATH=/usr/sbin:/usr/bin", "FROM_IMAGE=the image"])
    with registry(tmp_path, tmp_path / "registry") as host:
        run("skopeo", "copy", "--dest-tls-verify=false", f"oci:{layout}", f"docker://{host}/debian:1")
        yield f"{host}/debian:1"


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
