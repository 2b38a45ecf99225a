"""The manifests, before a real kube-apiserver: `helm lint` and `helm --dry-run=server` pass broken ones."""

import contextlib
import json
import secrets
import subprocess
import time

import pytest

from sidecar.testing.ports import Port
from tests.deploy.charts import CLAIM, GATEWAY, MONITORED, NATS, render, settings
from tests.servers import Process
from tests.tools import ROOT, need

EXTRAS = MONITORED | {
    "plugins": {"install": ["my-plugin==1.0"]},
    "readinessProbe": True,
    "extraEnv": [{"name": "PIP_INDEX_URL", "valueFrom": {"secretKeyRef": {"name": "pip", "key": "url"}}}],
    "extraVolumes": [{"name": "wheels", "configMap": {"name": "wheels"}}],
    "extraVolumeMounts": [{"name": "wheels", "mountPath": "/wheels"}],
}
PLACED = {
    "podLabels": {"team": "data"},
    "podAnnotations": {"note": "1"},
    "imagePullSecrets": [{"name": "pull"}],
    "serviceAccountName": "default",
    "nodeSelector": {"disk": "fast"},
    "tolerations": [{"operator": "Exists"}],
    "service": {"annotations": {"note": "1"}},
}


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """Validates manifests in a namespace that enforces the restricted profile, and returns the complaints."""
    folder = tmp_path_factory.mktemp("kubernetes")
    client, peer, port = Port(), Port(), Port()
    token, key = secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    subprocess.run([need("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    cluster = {"server": f"https://{port.address}", "certificate-authority": f"{folder}/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "shop"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    etcd = [
        need("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://{client.address}",
        f"--advertise-client-urls=http://{client.address}",
        f"--listen-peer-urls=http://{peer.address}",
        f"--initial-advertise-peer-urls=http://{peer.address}",
        f"--initial-cluster=default=http://{peer.address}",
    ]
    api_server = [
        need("kube-apiserver"),
        f"--etcd-servers=http://{client.address}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port.number}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://localhost",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    command = [need("kubectl"), f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache"]

    def kubectl(*arguments, manifests=""):
        done = subprocess.run([*command, *arguments], input=manifests, env={}, capture_output=True, text=True)
        assert done.returncode == 0 or done.stderr
        return done.stderr

    with contextlib.ExitStack() as stack:
        log, deadline = folder / "log", time.monotonic() + 180
        servers = [stack.enter_context(Process(server, log, env={})) for server in (etcd, api_server)]
        while kubectl("get", "--raw=/readyz"):
            assert time.monotonic() < deadline, log.read_text()[-3000:]
            assert all(server.running for server in servers), log.read_text()[-3000:]
            time.sleep(0.5)
        assert not kubectl("apply", "-f", ROOT / "tests/deploy/cluster.yaml")
        assert not kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
        yield lambda text: kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", manifests=text)


def with_pod(release):
    """The profile is enforced on Pods alone: a Deployment that breaks it gets only a warning."""
    return f"{release.text}\n---\n{json.dumps(release.as_pod())}"


def test_every_shape_is_accepted_under_the_restricted_profile(apply):
    """Without so much as a warning."""
    for release in (
        render("example", CLAIM, EXTRAS),
        render("example", NATS),
        render("example", {"storage": {"existingClaim": "mine"}}, replicas=1),
        render("example", {"storage": {"acceptDataLoss": True}}),
        render("gateway", GATEWAY),
        render("gateway", GATEWAY, NATS, EXTRAS, **PLACED),
        render("gateway", GATEWAY, NATS, settings(server={"role": "deliver"})),
    ):
        assert apply(with_pod(release)) == ""


def test_the_check_fails_on_a_broken_manifest(apply):
    """An unknown field, a wrong value, a missing volume and a broken profile are each refused."""
    whole = with_pod(render("example", CLAIM, EXTRAS))
    for right, wrong, complaint in (
        ("livenessProbe", "livelinessProbe", "unknown field"),
        ("podMetricsEndpoints", "podMetricEndpoints", "unknown field"),
        ("containerPort: 9124", "containerPort: 91240", "must be between 1 and 65535"),
        ('"sidecar-tmp", "emptyDir"', '"other", "emptyDir"', 'Not found: "sidecar-tmp"'),
        ('"runAsNonRoot": true', '"runAsNonRoot": false', 'forbidden: violates PodSecurity "restricted'),
    ):
        assert complaint in apply(whole.replace(right, wrong))
