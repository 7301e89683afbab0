"""The sandbox that builds Dockerfiles on a host with no Docker."""

import http.server
import threading

import pytest
from image_tools import start

STAGES = """\
# syntax=docker/dockerfile:1
FROM {base} AS maker
RUN --mount=type=cache,target=/cache <<END
cat /proc/sys/kernel/random/uuid >/made
echo run >>/cache/runs
END
FROM {base}
COPY --from=maker /made /made
COPY <<END /note
{note}
END
RUN --mount=type=cache,target=/cache echo run >>/cache/runs && wc -l </cache/runs >/runs
"""


def build(client, dockerfile, lines="", source="", **options):
    (client.file.parent / "app").mkdir(exist_ok=True)
    (client.file.parent / "app/Dockerfile").write_text(dockerfile)
    return client.apply(f'template "app" {{\nfrom dockerfile="app/Dockerfile" {source}\n{lines}\n}}', **options)


def project(server, name, registry):
    server.cli("project", "grant", "--project", name, "--host-port", registry.rpartition(":")[2])
    return server.project(name)


@pytest.mark.quick
def test_a_second_build_uses_the_cache_and_another_projects_does_not(server, busybox, registry):
    def built(client, note):
        build(client, STAGES.format(base=busybox, note=note))
        return client.sh(start(client, "app"), "cat /made /note /runs").split()

    ours, theirs = (project(server, name, registry) for name in ("cached", "uncached"))
    made, *first = built(ours, "one")
    assert first == ["one", "2"]
    assert built(ours, "two") == [made, "two", "3"]
    other, *rest = built(theirs, "one")
    assert other != made and rest == first


@pytest.mark.microvm
@pytest.mark.slow
@pytest.mark.timeout(3600)  # Nested emulation.
def test_a_microvm_builds_too(server):
    (server.file.parent / "app").mkdir(exist_ok=True)
    (server.file.parent / "app/busybox").write_bytes(open("/bin/busybox", "rb").read())  # noqa: SIM115
    dockerfile = 'FROM scratch\nCOPY --chmod=755 busybox /bin/sh\nRUN echo "$((6 * 7))" >/made\n'
    build(server, dockerfile)
    assert server.sh(start(server, "app"), "read -r line </made; echo $line") == "42"
    server.cli("destroy", server.file)


def test_run_obeys_the_build_network_and_cannot_reach_the_engine(server, busybox):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        port = site.server_port
        dockerfile = f"""FROM {busybox}
            RUN timeout 3 wget -qO /dev/null http://192.0.0.1:{port}/ && echo open >/state || echo shut >/state
            RUN test ! -e /run/docker.sock && test -z "$(netstat -ltn | grep LISTEN)" && ! mount -t tmpfs none /tmp
        """
        for lines, state in [(f"build-network {{ host-port {port}; }}", "open"), ("", "shut")]:
            build(server, dockerfile, lines)
            assert server.sh(start(server, "app"), "cat /state") == state
        site.shutdown()
    server.cli("destroy", server.file)


def test_a_secret_reaches_its_step_and_is_kept_nowhere(own_server, busybox):
    dockerfile = (
        f"FROM {busybox}\nRUN --mount=type=secret,id=token cat /run/secrets/token | tee /dev/stderr | wc -c >/size"
    )
    secret = '{ secret "TOKEN"; }'
    assert "the secret TOKEN is not set" in build(own_server, dockerfile, source=secret, check=False).stderr
    done = build(own_server, dockerfile, source=secret, env={"TOKEN": "sesame-0451"})
    assert "***" in done.stderr and "sesame" not in done.stderr + own_server.log()
    assert own_server.sh(start(own_server, "app"), "cat /size") == "11"
    assert own_server.host(f"grep -rlF sesame-0451 {own_server.home}/layers {own_server.home}/*.db* || :") == ""


def test_only_the_stages_that_are_built_need_their_images(server, busybox):
    build(server, f"FROM {busybox}:absent AS unused\nFROM {busybox}\nRUN echo yes >/built\n")
    assert server.sh(start(server, "app"), "cat /built") == "yes"
    server.cli("destroy", server.file)
