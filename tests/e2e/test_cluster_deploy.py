"""The manifests against a real kube-apiserver, and the Compose file against Compose.

No kubelet runs, as one does in the slow `test_deployed.py`.
In its place the test makes each pod from its template, and runs the pod's command in a namespace.
"""

import contextlib
import json
import os
import re
import subprocess

import pytest
from cluster_support import HUB, Cluster, Host, Role, services
from harness import ROOT, eventually
from image_services import installed, run
from kubernetes_support import PORT, PROGRAMS, running_kubernetes
from sdk_support import busybox_image

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with services(), running_kubernetes(tmp_path_factory.mktemp("kubernetes")) as kubernetes:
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
            case {"valueFrom": {"secretKeyRef": {"key": key, "optional": True}}} if key not in secret:
                pass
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
