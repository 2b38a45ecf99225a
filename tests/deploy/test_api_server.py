"""The manifests, before a real kube-apiserver: `helm lint` and `helm --dry-run=server` pass broken ones."""

import contextlib
import json
import secrets
import subprocess
import time

import pytest

from sidecar.testing.ports import Port
from tests.deploy.charts import CLAIM, GATEWAY, MONITORED, NATS, ChartRefused, helm, render, settings, values
from tests.servers import Process
from tests.tools import ROOT, need

EXTRAS = MONITORED | {
    "plugins": {"install": ["my-plugin==1.0"]},
    "readinessProbe": True,
    "extraEnv": [{"name": "PIP_INDEX_URL", "valueFrom": {"secretKeyRef": {"name": "pip", "key": "url"}}}],
    "extraVolumes": [{"name": "wheels", "configMap": {"name": "wheels"}}],
    "extraVolumeMounts": [{"name": "wheels", "mountPath": "/wheels"}],
}
TLS = settings(server={"ops_tls": True}) | {
    "tlsSecret": "pod-tls",
    "podMonitor": {"tlsConfig": {"serverName": "ingest.example"}},
}
PLACED = {
    "podLabels": {"team": "data"},
    "podAnnotations": {"note": "1"},
    "imagePullSecrets": [{"name": "pull"}],
    "serviceAccountName": "default",
    "nodeSelector": {"disk": "fast"},
    "tolerations": [{"operator": "Exists"}],
    "service": {"annotations": {"note": "1"}},
    "ingress": {"enabled": True, "host": "ingest.example", "className": "edge", "tlsSecret": "edge-tls"},
    "networkPolicy": {
        "enabled": True,
        "ingestFrom": [{"podSelector": {}}],
        "opsFrom": [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}],
        "egress": [{"ports": [{"port": 8123}]}],
    },
    "extraContainers": [
        {
            "name": "proxy",
            "image": "proxy",
            "securityContext": {
                "runAsNonRoot": True,
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }
    ],
}


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    return tmp_path_factory.mktemp("kubernetes") / "kubeconfig"


@pytest.fixture(scope="module")
def kubectl(kubeconfig):
    """Runs kubectl in a namespace that enforces the restricted profile, and returns its complaints."""
    folder = kubeconfig.parent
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
    kubeconfig.write_text(json.dumps(config))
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
    command = [need("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={folder}/cache"]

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
        yield kubectl


@pytest.fixture
def apply(kubectl):
    """Validates manifests, and stores nothing."""
    return lambda text: kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", manifests=text)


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
        render("gateway", GATEWAY, MONITORED, TLS, **PLACED),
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


def test_an_upgrade_leaves_no_claim_without_its_pod(kubectl, kubeconfig):
    """The default of one pod and a move to shared NATS are refused while they would leave a claim behind."""

    def upgrade(*layers, **top):
        chart, given = ROOT / "helm/gateway", values(GATEWAY, *layers, **top)
        helm("upgrade", "--install", "old", chart, values=given, kubeconfig=kubeconfig)

    upgrade(replicas=2, independentPods=True)
    # No controller runs here to make the claims. The last belongs to another release.
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "16Gi"}}}
    for pod in ("old-gateway-0", "old-gateway-1", "old-gateway-2-gateway-1"):
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": spec}
        claim["metadata"] = {"name": f"sidecar-data-{pod}"}
        assert not kubectl("create", "-f-", manifests=json.dumps(claim))

    with pytest.raises(ChartRefused, match=r"sidecar-data-old-gateway-1 may hold rows.*replicas: 2"):
        upgrade()
    upgrade(replicas=2, independentPods=True)

    assert not kubectl("delete", "--wait=false", "pvc/sidecar-data-old-gateway-1")
    upgrade()
    with pytest.raises(ChartRefused, match="sidecar-data-old-gateway-0 may hold rows"):
        upgrade(NATS)
