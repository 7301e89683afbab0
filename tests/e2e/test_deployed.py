"""The image, under Docker, under Compose and on a kubelet. Each runs on a private host."""

import base64
import contextlib
import json
import re
import uuid
from pathlib import Path

import pytest
import stand_in_images
from cluster_support import HUB, new_stores, services
from harness import CACHE, ROOT, eventually, variables
from image_services import DAEMONS, daemon, installed, run
from kubernetes_support import PORT, PROGRAMS, running_kubernetes
from private_host import Client, private_host
from sdk_support import busybox_image
from shipped import SECRET, apply_and_fork

pytestmark = [pytest.mark.slow, pytest.mark.alone, pytest.mark.timeout(1200)]

IMAGE, PAUSE = "aenv:0.1.0", "pause:stand-in"
KEY = f"e2b_{uuid.uuid4().hex}{uuid.uuid4().hex[:8]}"


def modest_runc(folder):
    """A runc that gives a privileged container only the capabilities that we have. Docker 20.10 asks for all."""
    ours = int(re.search(r"CapBnd:\s(\w+)", Path("/proc/self/status").read_text())[1], 16)
    lacking = [name for bit, name in enumerate(run("setpriv", "--list-caps").upper().split()) if not ours >> bit & 1]
    edits = "".join(f's/,"CAP_{name}"//g;' for name in lacking)
    program = folder / "modest-runc"
    program.write_text(f"""#!/bin/sh
        for word; do
            [ "$last" != --bundle ] || sed -i '{edits}' "$word/config.json"
            [ "$last" != --process ] || sed -i '{edits}' "$word"
            last=$word
        done
        exec runc "$@"
    """)
    program.chmod(0o755)
    return program


@pytest.fixture(scope="module")
def engine(packages):
    """A host whose dockerd has built the image."""
    program = installed(DAEMONS / "sbin/dockerd")
    installed(CACHE / "deployments/debian.tar")
    with services(), private_host() as host:
        settings = {"runtimes": {"modest": {"path": str(modest_runc(host.folder))}}, "default-runtime": "modest"}
        (host.folder / "daemon.json").write_text(json.dumps(settings))
        command = [program, "--config-file", host.folder / "daemon.json", "--group", "root", "--oom-score-adjust", "0"]
        host.start("dockerd", command, lambda: host.succeeds("docker", "info"))
        stand_in_images.build_aenv(host, packages, IMAGE)
        yield host


@pytest.fixture
def image(tmp_path):
    return f"oci:{busybox_image(tmp_path / 'image')}"


@pytest.fixture(autouse=True)
def no_device_is_left():
    yield
    files = Path("/sys/block").glob("loop*/loop/backing_file")
    assert not [file for file in files if _read(file).startswith("/var/lib/aenv")]


def _read(file):
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""


@pytest.fixture
def container(engine):
    """The command that the manual gives."""
    manual = (ROOT / "docs/deployment.md").read_text().replace("\\\n", "")
    command = re.search(r"^docker run .*", manual, re.MULTILINE)[0]
    engine.run("env", f"AENV_API_KEY={KEY}", "sh", "-c", command)
    client = Client(engine, "http://127.0.0.1:8000", KEY, lambda: engine.run("sh", "-c", "docker logs aenv 2>&1"))
    with contextlib.closing(client):
        yield client
    engine.run("docker", "rm", "--force", "aenv")


def test_the_image_serves_alone_and_a_stop_loses_nothing(engine, container, image):
    def answers():
        return container.cli("status", check=False).returncode == 0

    eventually(answers)
    (parent, *_), secret = apply_and_fork(container, image)
    engine.run("docker", "restart", "aenv")
    eventually(answers)
    assert container.sh(parent, SECRET) == secret
    container.cli("rm", "--all")
    engine.run("docker", "stop", "aenv")


@pytest.fixture
def compose(engine):
    file = engine.folder / "checkout/deploy/compose.yaml"
    secrets = ["env", f"AENV_API_KEY={KEY}", "STORE_PASSWORD=not-a-secret"]

    def compose(*arguments):
        return engine.run(*secrets, installed(PROGRAMS / "docker-compose"), "--file", file, *arguments)

    declared = json.loads(compose("config", "--format", "json"))["services"]
    stand_in_images.add_postgres(engine, declared["postgres"]["image"])
    stand_in_images.add_minio(engine, declared["s3"]["image"])
    yield compose
    compose("down", "--volumes", "--timeout", "20")


@pytest.fixture
def composed(engine, compose):
    with contextlib.closing(Client(engine, "http://127.0.0.1:8000", KEY, lambda: compose("logs", "-n", "8"))) as client:
        yield client


def test_compose_brings_up_a_cluster_that_forks_and_keeps_its_sandboxes_while_it_is_down(compose, composed, image):
    def up():
        compose("up", "--no-build", "--pull", "never", "--wait", "--wait-timeout", "240")
        eventually(lambda: composed.nodes() == ["ready"] * 3, 120)

    up()
    sandboxes, secret = apply_and_fork(composed, image)
    compose("down")
    up()
    composed.url = "http://127.0.0.1:8001"
    assert [composed.sh(sandbox, SECRET) for sandbox in sandboxes] == [secret] * 3
    composed.cli("rm", "--all")


def start_controllers(stack, kubernetes, config):
    controllers = [PROGRAMS / "kube-controller-manager", "--root-ca-file", kubernetes.certificate]
    controllers += ["--service-account-private-key-file", kubernetes.folder / "key"]
    controllers += ["--flex-volume-plugin-dir", kubernetes.folder / "plugins"]
    for command in (controllers, [PROGRAMS / "kube-scheduler"]):
        folder = kubernetes.folder / command[0].name
        folder.mkdir()
        flags = ["--kubeconfig", config, "--leader-elect=false", "--secure-port=0"]
        stack.enter_context(daemon(folder, [*command, *flags], lambda: True))


def start_kubelet(host, config, images):
    """With containerd, a bridge for pods and kube-proxy."""
    folder, socket = host.folder, "/run/containerd/containerd.sock"
    ipam = {"type": "host-local", "subnet": "10.244.0.0/24"}
    bridge = {"type": "bridge", "isDefaultGateway": True, "ipMasq": True, "hairpinMode": True, "ipam": ipam}
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        cni = {{ bin_dir = "{installed(CACHE / "deployments/cni/usr/lib/cni")}", conf_dir = "{folder}/cni" }}
    """)
    containerd = ["containerd", "--config", folder / "containerd.toml"]
    host.start("containerd", containerd, lambda: host.succeeds("test", "-S", socket))
    with open(images, "rb") as archive:
        host.run("ctr", "--namespace", "k8s.io", "images", "import", "-", stdin=archive)

    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{socket}",
        "failSwapOn": False,
        "failCgroupV1": False,
        "oomScoreAdj": 0,
        # The machine's disk may be nearly full, and there is no registry to get an image from again.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    (folder / "kubelet.json").write_text(json.dumps(settings))
    (folder / "kubeconfig").write_text(config.read_text())
    access = ["--kubeconfig", folder / "kubeconfig"]
    host.start("kubelet", [PROGRAMS / "kubelet", *access, "--config", folder / "kubelet.json"])
    proxy = ["--proxy-mode=nftables", "--conntrack-max-per-core=0", "--oom-score-adj=0"]
    host.start("kube-proxy", [PROGRAMS / "kube-proxy", *access, *proxy])


@pytest.fixture
def kubernetes(tmp_path):
    with running_kubernetes(tmp_path) as kubernetes:
        yield kubernetes


@pytest.fixture
def on_kubelet(engine, kubernetes):
    """The manifests, applied as the manual says."""
    kubectl, config = kubernetes.kubectl, kubernetes.folder / "kubeconfig"
    authority = kubernetes.certificate.read_bytes()
    place = {"server": f"https://{HUB}:{PORT}", "certificate-authority-data": base64.b64encode(authority).decode()}
    access = {
        "clusters": [{"name": "it", "cluster": place}],
        "users": [{"name": "it", "user": {"token": kubernetes.token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    }
    config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "it", **access}))
    # This cluster has no DNS.
    url = f"http://{kubectl('get', 'service', 'aenv', '--output=jsonpath={.spec.clusterIP}')}:8000"
    secrets = {**new_stores(), "api_key": KEY, "gateway": url, "join_token": uuid.uuid4().hex}
    literals = [f"--from-literal={name}={value}" for name, value in variables(secrets).items()]
    kubectl("create", "secret", "generic", "aenv", *literals)
    # All of them together ask for more processors than a small machine has.
    kubectl("set", "resources", "deployments,daemonsets", "--all", "--requests=cpu=100m")
    stand_in_images.add_pause(engine, PAUSE)
    engine.run("docker", "save", "--output", engine.folder / "images.tar", IMAGE, PAUSE)

    with contextlib.ExitStack() as stack:
        start_controllers(stack, kubernetes, config)
        host = stack.enter_context(private_host())
        start_kubelet(host, config, engine.folder / "images.tar")

        def log():
            pods = host.run("sh", "-c", "tail -n 4 /var/log/pods/*/*/*.log || :")
            return host.log("kubelet")[-1000:] + kubectl("get", "pods") + pods

        yield stack.enter_context(contextlib.closing(Client(host, url, KEY, log)))


def test_on_a_kubelet_the_manifests_fork_and_sandboxes_outlive_their_pod(kubernetes, on_kubelet, image):
    kubectl, client = kubernetes.kubectl, on_kubelet
    eventually(lambda: kubectl("get", "nodes", "--output=name"))
    kubectl("label", "node", "private", "aenv/node=true")
    for deployment in ("gateway", "scheduler"):
        kubectl("rollout", "status", f"deployment/{deployment}", "--timeout=180s")
    eventually(lambda: client.nodes() == ["ready"], 120)
    sandboxes, secret = apply_and_fork(client, image)

    kubectl("cordon", "private")
    eventually(lambda: client.nodes() == ["cordoned"])
    kubectl("uncordon", "private")
    eventually(lambda: client.nodes() == ["ready"])

    kubectl("delete", "pods", "--selector=app.kubernetes.io/component=node", "--timeout=180s")
    eventually(lambda: client.nodes() == ["ready"], 120)
    assert [client.sh(sandbox, SECRET) for sandbox in sandboxes] == [secret] * 3
    restarts = kubectl("get", "pods", "--output=jsonpath={.items[*].status.containerStatuses[*].restartCount}")
    assert restarts.split() == ["0"] * 5

    client.cli("rm", "--all")
    kubectl("delete", "daemonset", "node", "--cascade=foreground", "--timeout=180s")
