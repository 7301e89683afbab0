"""The manifests against a real kube-apiserver, and the Compose file against Compose.

No kubelet runs. In its place the test makes each pod from its template, and runs the pod's command in a namespace.
"""

import contextlib
import json
import os
import re
import subprocess
import uuid

import httpx
import pytest
from cluster_support import HUB, Cluster, Host, Role, services
from harness import CACHE, ROOT, eventually
from image_services import daemon, free_address, installed, run
from sdk_support import busybox_image

PROGRAMS = CACHE / "kubernetes/bin"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
PORT = 6443


class Kubernetes:
    def __init__(self, folder):
        self.folder, self.token = folder, uuid.uuid4().hex
        self.certificate = folder / "api/certificates/apiserver.crt"

    def kubectl(self, *args, token=None, input=None):
        access = ["--server", f"https://{HUB}:{PORT}", "--certificate-authority", self.certificate]
        access += ["--token", token or self.token, "--namespace", "aenv", "--warnings-as-errors"]
        command, env = [PROGRAMS / "kubectl", *access, *args], {"HOME": str(self.folder)}
        return run(*command, env=env, input=input and json.dumps(input))

    def call(self, method, path, token=None, **options):
        headers = {"Authorization": f"Bearer {token or self.token}"}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        return httpx.request(
            method, f"https://{HUB}:{PORT}{path}", headers=headers, verify=False, timeout=30, **options
        )

    def is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.call("GET", "/readyz").is_success

    def template(self, kind, name):
        workload = self.call("GET", f"/apis/apps/v1/namespaces/aenv/{kind}/{name}").raise_for_status().json()
        return workload["spec"]["template"]

    def set_ready(self, pod, ready):
        status = {"status": {"conditions": [{"type": "Ready", "status": str(ready)}]}}
        self.call("PATCH", f"/api/v1/namespaces/aenv/pods/{pod}/status", json=status).raise_for_status()


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    server, folder = installed(PROGRAMS / "kube-apiserver"), tmp_path_factory.mktemp("kubernetes")
    kubernetes, etcd, peers = Kubernetes(folder), f"http://{free_address()}", f"http://{free_address()}"
    for name in ("etcd", "api"):
        (folder / name).mkdir()
    (folder / "tokens").write_text(f"{kubernetes.token},admin,1,system:masters\n")
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", folder / "key")
    store = [PROGRAMS / "etcd", "--data-dir", folder / "etcd/data", "--unsafe-no-fsync", "--listen-peer-urls", peers]
    store += ["--listen-client-urls", etcd, "--advertise-client-urls", etcd]
    api = [server, "--etcd-servers", etcd, "--cert-dir", kubernetes.certificate.parent, "--allow-privileged"]
    api += ["--bind-address", HUB, "--advertise-address", HUB, "--secure-port", PORT]
    api += ["--authorization-mode", "RBAC", "--token-auth-file", folder / "tokens", "--anonymous-auth=false"]
    api += ["--service-account-key-file", folder / "key", "--service-account-signing-key-file", folder / "key"]
    api += ["--service-account-issuer", f"https://{HUB}:{PORT}", "--service-cluster-ip-range", "10.96.0.0/24"]
    with services(), daemon(folder / "etcd", store, lambda: True), daemon(folder / "api", api, kubernetes.is_ready):
        kubernetes.kubectl("apply", "--validate=strict", "--kustomize", ROOT / "deploy/kubernetes")
        yield kubernetes


def run_pod(kubernetes, cluster, template, name, machine):
    """What a kubelet would do. The image's settings are those of the Dockerfile, but for the home."""
    pod = {"metadata": {**template["metadata"], "name": name}, "spec": {**template["spec"], "nodeName": machine}}
    spec = kubernetes.call("POST", "/api/v1/namespaces/aenv/pods", json=pod).raise_for_status().json()["spec"]
    (container,), host = spec["containers"], cluster.hosts.setdefault(name, Host())
    secret = {f"AENV_{key.upper()}": value for key, value in {**cluster.stores, "api_key": cluster.key}.items()}
    fields = {"status.podIP": host.address, "spec.nodeName": machine}
    env = {"KUBERNETES_SERVICE_HOST": HUB, "KUBERNETES_SERVICE_PORT": str(PORT)}
    for variable in container["env"]:
        match variable:
            case {"value": value}:
                env[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda reference: env[reference[1]], value)
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                env[variable["name"]] = fields[path]
            case {"valueFrom": {"secretKeyRef": {"name": "aenv", "key": key}}}:
                env[variable["name"]] = secret[key]

    wrapper = list(host.enter)
    if any(mount["mountPath"] == ACCOUNT for mount in container.get("volumeMounts", [])):
        account = cluster.folder / name
        account.mkdir()
        (account / "token").write_text(kubernetes.kubectl("create", "token", spec["serviceAccountName"]))
        (account / "ca.crt").write_text(kubernetes.certificate.read_text())
        (account / "namespace").write_text("aenv")
        script = f'mount -t tmpfs tmpfs /run && mkdir -p {ACCOUNT} && cp {account}/* {ACCOUNT} && exec "$@"'
        wrapper += ["unshare", "--mount", "sh", "-c", script, "sh"]
    listen = re.search(r"AENV_LISTEN=(\S+)", (ROOT / "deploy/Dockerfile").read_text())[1]
    role = Role(
        container["args"], f"{host.address}:{container['ports'][0]['containerPort']}", wrapper, env, listen=listen
    )
    probe = container["readinessProbe"]["httpGet"]
    assert (probe["path"], probe["port"]) == ("/health", container["ports"][0]["name"])
    return role.launch()


def test_only_the_scheduler_has_rights_and_only_nodes_are_privileged(kubernetes):
    paths = ["namespaces/aenv/pods", "nodes", "namespaces/aenv/secrets", "namespaces/default/pods"]
    for account, statuses in {"scheduler": [200, 200, 403, 403], "no-rights": [403] * 4}.items():
        token = kubernetes.kubectl("create", "token", account).strip()
        assert [kubernetes.call("GET", f"/api/v1/{path}", token).status_code for path in paths] == statuses
        assert kubernetes.call("DELETE", "/api/v1/namespaces/aenv/pods", token).status_code == 403

    strict = {"metadata": {"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    kubernetes.call("POST", "/api/v1/namespaces", json=strict).raise_for_status()
    kubernetes.call("POST", "/api/v1/namespaces/strict/serviceaccounts", json={"metadata": {"name": "any"}})
    for kind, name, status in [
        ("deployments", "gateway", 201),
        ("deployments", "scheduler", 201),
        ("daemonsets", "node", 403),
    ]:
        spec = kubernetes.template(kind, name)["spec"] | {"serviceAccountName": "any", "serviceAccount": "any"}
        made = kubernetes.call(
            "POST", "/api/v1/namespaces/strict/pods", json={"metadata": {"name": name}, "spec": spec}
        )
        assert made.status_code == status, made.text


def test_the_roles_run_as_the_manifests_say_and_follow_readiness_and_cordons(kubernetes, tmp_path):
    with contextlib.closing(Cluster()) as cluster:
        for name in ("a", "b"):
            kubernetes.call("POST", "/api/v1/nodes", json={"metadata": {"name": name}}).raise_for_status()
            cluster.nodes[name] = run_pod(kubernetes, cluster, kubernetes.template("daemonsets", "node"), name, name)
        for name, roles in [("scheduler", cluster.schedulers), ("gateway", cluster.gateways)]:
            roles.append(run_pod(kubernetes, cluster, kubernetes.template("deployments", name), name, "a"))
        for role in cluster.roles():
            eventually(role.is_healthy)
        cluster.url = cluster.gateways[0].url
        cluster.wait_for(a="unready", b="unready")

        kubernetes.set_ready("a", True)
        cluster.wait_for(a="ready", b="unready")
        cluster.apply(f'template "box" {{ from image="oci:{busybox_image(tmp_path / "image")}"; memory "64MiB"; }}')
        (first,) = cluster.fork("box")
        kubernetes.set_ready("b", True)
        kubernetes.kubectl("cordon", "a")
        cluster.wait_for(a="cordoned", b="ready")
        (second,) = cluster.fork("box")
        assert [cluster.where(first), cluster.where(second)] == [["a"], ["b"]]
        assert cluster.sh(first, "hostname") == first
        assert "cannot follow" not in cluster.schedulers[0].log()

        kubernetes.kubectl("delete", "clusterrolebinding", "aenv-scheduler")
        eventually(lambda: "cannot follow Kubernetes: 403" in cluster.schedulers[0].log())
        assert cluster.rows()["a"]["state"] == "cordoned"
        kubernetes.kubectl("apply", "--kustomize", ROOT / "deploy/kubernetes")
        kubernetes.kubectl("uncordon", "a")
        cluster.wait_for(a="ready")


@pytest.mark.quick
def test_compose_accepts_its_file_and_asks_for_the_secrets(tmp_path):
    command = [
        installed(PROGRAMS / "docker-compose"),
        "--file",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format",
        "json",
    ]
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "STORE_PASSWORD": "password"}
    refused = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert refused.returncode != 0 and "AENV_API_KEY" in refused.stderr

    services = json.loads(run(*command, env=env | {"AENV_API_KEY": "key"}))["services"]
    # Docker Hub has dropped MinIO, and an image with no tag changes under the file.
    assert re.fullmatch(r"quay\.io/minio/minio:RELEASE\.[-\dTZ]+", services["s3"]["image"])
    assert all(":" in service["image"] for service in services.values())
    roles = {name: service for name, service in services.items() if "build" in service}
    assert sorted(service["command"][2] for service in roles.values()) == ["gateway"] * 2 + ["node"] * 3 + ["scheduler"]
    for service in roles.values():
        assert os.path.exists(os.path.join(service["build"]["context"], service["build"]["dockerfile"]))
        assert service["environment"]["AENV_DATABASE"] == "postgres://aenv:password@postgres/aenv"
