"""Docker inside a sandbox."""

import pytest
from harness import ROOT

EXAMPLE = ROOT / "examples/docker/docker.aenv.kdl"
DOCKER = 'from debian="trixie" { packages "ca-certificates" "docker-cli" "docker.io"; }'
SERVE = """
tar -ch /bin/sleep $(ldd /bin/sleep | grep -o '/[^ ]*') | docker import - sleeper >/dev/null
docker run -d --name sleeper --memory 64m sleeper /bin/sleep 1000 >/dev/null
"""


def said(done):
    return " ".join((done.stdout + done.stderr).replace("│", "").split())


@pytest.mark.quick
@pytest.mark.both
@pytest.mark.slow_in_lab
@pytest.mark.timeout(3600)  # Nested emulation.
def test_the_example_runs_an_image_that_a_step_made(server):
    server.cli("apply", EXAMPLE)
    (sandbox,) = server.fork("docker")
    assert server.sh(sandbox, "docker run --rm hello /bin/echo from inside") == "from inside"
    assert server.sh(sandbox, "docker info --format '{{.Driver}}'") == "overlay2"
    server.sh(sandbox, SERVE)

    running = "docker ps --format '{{.Names}}'"
    if server.backend == "firecracker":
        (child,) = server.fork(sandbox)
        assert server.sh(child, running) == "sleeper"
    else:
        for verb in ("fork", "pause", "snapshot"):
            refused = said(server.cli(verb, sandbox, check=False))
            assert "`nesting` cannot be saved with its processes" in refused and "--no-memory" in refused
        (child,) = server.fork(sandbox, 1, "--no-memory")
        assert server.sh(child, "docker image ls --format '{{.Repository}}' | sort | xargs") == "hello sleeper"
    assert server.sh(sandbox, running) == "sleeper"
    # A frozen process cannot be killed on cgroup v1.
    server.sh(sandbox, "docker pause sleeper")
    server.cli("rm", sandbox, child)
    server.cli("destroy", EXAMPLE)


def test_a_container_with_nesting_keeps_its_limits_and_has_no_power_over_the_host(server):
    team = server.project("nester")
    team.apply(f'template "nest" {{ {DOCKER}; nesting #true; memory "256MiB"; }}', check=False)
    assert "--nesting" in said(team.cli("apply", team.file, check=False))
    server.cli("project", "grant", "--project", "nester", "--nesting")
    team.cli("apply", team.file)
    (sandbox,) = team.fork("nest")
    assert team.sh(sandbox, "unshare --mount --pid --fork sh -c 'mount -t proc proc /proc; echo $$'") == "1"
    for attempt in [
        "cd /sys/fs/cgroup; echo 1G >memory/memory.limit_in_bytes || echo 1G >memory.max",
        "cd /sys/fs/cgroup; echo max >pids/pids.max || echo max >pids.max",
        "cat /proc/sys/kernel/core_pattern >/proc/sys/kernel/core_pattern",
        "mknod /tmp/null c 1 3",
        "mkdir /sys/fs/cgroup/own; echo $$ >/sys/fs/cgroup/own/cgroup.procs; head -c 400M /dev/zero | tail",
    ]:
        assert team.cli("exec", sandbox, "sh", "-c", attempt, check=False).returncode not in (0, 125), attempt

    team.sh(sandbox, "echo kept >/note")
    server.cli("project", "revoke", "--project", "nester", "--nesting")
    assert [row["state"] for row in team.json("ls")] == ["paused"]
    for call in (["resume", sandbox], ["fork", sandbox], ["fork", "nest"]):
        assert "--nesting" in said(team.cli(*call, check=False)), call
    server.cli("project", "grant", "--project", "nester", "--nesting")
    team.cli("resume", sandbox)
    assert team.sh(sandbox, "cat /note") == "kept"
