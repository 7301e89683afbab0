"""Groups from Compose files."""

import socket

import pytest
from harness import ROOT, eventually

SERVICES = """
x-small: &small {image: "${IMAGE}", cpus: 0.5, mem_limit: 96m}
services:
  main:
    <<: *small
    command: [sh, -c, "wget -qO /tmp/first http://store/seeded; exec sleep 9999"]
    volumes: ["data:/data", "./conf:/home:ro", "./cache:/home/cache", "own:/var/own"]
    tmpfs: /scratch
    networks: [default, back]
    extra_hosts: ["far.test:192.0.2.7"]
    depends_on: {db: {condition: service_healthy}}
  db:
    <<: *small
    command: [sh, -c, "sleep 1; echo $$$$ >/tmp/pid; exec httpd -f -h /srv"]
    restart: always
    volumes: ["data:/srv"]
    networks: {back: {aliases: [store]}}
    healthcheck: {test: "wget -qO- http://127.0.0.1/seeded", interval: 200ms, retries: 300}
    depends_on: {seed: {condition: service_completed_successfully}}
  seed:
    <<: *small
    command: [sh, -c, "echo try >>/out/tries; test $$(wc -l </out/tries) = 2 && echo rows >/out/seeded"]
    restart: on-failure:3
    volumes: ["data:/out"]
    network_mode: none
  front:
    <<: *small
    command: sleep 9999
    restart: always
    user: alice
    environment: {discovery.type: single, status: mine}
    volumes: ["./conf/a.log:/etc/app/a.log:ro", "./out:/work/out"]
networks: {back: {internal: true}}
volumes: {data: , own: }
"""


@pytest.mark.quick
def test_the_example_forks_with_its_shop(team):
    team.file = ROOT / "examples/compose/task.aenv.kdl"
    team.cli("apply", team.file)
    (parent,) = team.fork("task")
    assert team.sh(parent, "python3 order.py tea") == "The corner shop: tea"
    for child, item in zip(team.fork(parent, 2), ("milk", "jam"), strict=True):
        assert team.sh(child, f"python3 order.py {item}") == f"The corner shop: tea, {item}"
    assert team.sh(parent, "python3 order.py bread") == "The corner shop: tea, bread"


def test_order_volumes_networks_and_restarts_are_as_in_compose(server, busybox, tmp_path):
    (tmp_path / "compose.yaml").write_text(SERVICES)
    (tmp_path / "conf").mkdir()
    (tmp_path / "out").mkdir()
    (tmp_path / "cache").mkdir()
    (tmp_path / "conf/.dockerignore").write_text("*.log\n")
    (tmp_path / "conf/a.log").write_text("mounted")

    def sh(sandbox, service, script):
        return server.cli("exec", "--service", service, sandbox, "sh", "-c", script).stdout.strip()

    def reaches(service, host, port):
        return sh(child, service, f"nc -w 2 {host} {port} -e true; echo $?") == "0"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server.apply(f"""
            group "composed" compose="{tmp_path}/compose.yaml" {{
                arg IMAGE="{busybox}"
                network {{ host-port {port}; }}
            }}
        """)
        (parent,) = server.fork("composed")
        (child,) = server.fork(parent)
        ways_out = {name: reaches(name, "192.0.0.1", port) for name in ("main", "front", "db", "seed")}
        assert ways_out == {"main": True, "front": True, "db": False, "seed": False}
    assert [reaches(name, "db", 80) for name in ("main", "front", "seed")] == [True, False, False]

    # `main` started once `db` was healthy, and that once `seed` had succeeded, at its second try.
    assert server.sh(child, "cat /tmp/first /data/tries") == "rows\ntry\ntry"
    server.sh(child, "echo child >/data/seeded")
    assert [server.sh(one, "wget -qO- http://db/seeded") for one in (child, parent)] == ["child", "rows"]

    assert server.sh(child, "ls -A /home; stat -c %a /scratch /var/own").split() == [
        ".dockerignore",
        "a.log",
        "cache",
        "1777",
        "755",
    ]
    assert server.sh(child, "grep far.test /etc/hosts") == "192.0.2.7\tfar.test"
    assert sh(child, "front", "whoami; cat /etc/app/a.log") == "alice\nmounted"
    for service, path in [("main", "/home/new"), ("main", "/home/a.log"), ("front", "/etc/app/a.log")]:
        assert "Read-only file system" in sh(child, service, f"touch {path} 2>&1; :")
    assert sh(child, "main", "touch /home/cache/new && echo written") == "written"
    assert sh(child, "front", "touch /work/out/new && echo written") == "written"

    first = sh(child, "db", "cat /tmp/pid; kill $(cat /tmp/pid)")
    eventually(lambda: sh(child, "db", "cat /tmp/pid") != first and reaches("main", "db", 80))
    # The shell that restarts a command would drop the one and overwrite the other.
    environment = sh(child, "front", "cat /proc/$(pidof sleep)/environ").split("\0")
    assert {"discovery.type=single", "status=mine"} <= set(environment)
