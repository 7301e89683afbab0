"""A real kube-apiserver, to which the manifests have been applied."""

import contextlib
import json
import uuid

import httpx
from cluster_support import HUB
from harness import CACHE, ROOT
from image_services import daemon, free_address, installed, run

PROGRAMS = CACHE / "kubernetes/bin"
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


@contextlib.contextmanager
def running_kubernetes(folder):
    """It needs the bridge of `cluster_support.services`."""
    server = installed(PROGRAMS / "kube-apiserver")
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
    with daemon(folder / "etcd", store, lambda: True), daemon(folder / "api", api, kubernetes.is_ready):
        kubernetes.kubectl("apply", "--validate=strict", "--kustomize", ROOT / "deploy/kubernetes")
        yield kubernetes
