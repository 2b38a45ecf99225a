"""Renders the charts, and picks the result apart."""

import json
import subprocess

import yaml

from sidecar.settings.load import merge
from tests.tools import ROOT, need


def secret(name, key):
    return {"secretKeyRef": {"name": name, "key": key}}


IMAGE = {"image": {"repository": "ingest-sidecar"}}
CLAIM = {"storage": {"claimTemplate": {"size": "4Gi"}}}
NATS = {"settings": {"nats": {"url": "nats://nats:4222", "namespace": "shop"}}}
GATEWAY = {
    "settings": {
        "clickhouse": {"url": "http://clickhouse:8123"},
        "tenants": {"default": {"keys": secret("ingest", "keys")}},
    }
}
MONITORED = {"podMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}}


def settings(**sections):
    return {"settings": sections}


class ChartRefused(Exception):
    pass


def helm(*arguments, values=None, kubeconfig="/dev/null"):
    done = subprocess.run(
        [need("helm"), *arguments, *(["--values", "-"] if values else [])],
        input=json.dumps(values, ensure_ascii=False),
        # Without a folder for it, the cache of what the API server offers would go into the current one.
        env={"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": f"{kubeconfig}.cache"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise ChartRefused(done.stdout + done.stderr)
    return done.stdout


def values(*layers, **top):
    """`layers` go under `sidecar`, each over the one before."""
    merged = IMAGE
    for layer in layers:
        merged = merge(merged, layer)
    return top | {"sidecar": merged}


def render(chart, *layers, **top):
    return Release(helm("template", "shop", ROOT / "helm" / chart, values=values(*layers, **top)))


class Release:
    def __init__(self, text):
        self.text = text
        self.objects = {found["kind"]: found for found in yaml.safe_load_all(text) if found}
        self.workload = self.objects.get("Deployment") or self.objects["StatefulSet"]
        self.template = self.workload["spec"]["template"]
        self.pod = self.template["spec"]
        self.containers = {c["name"]: c for c in self.pod.get("initContainers", []) + self.pod["containers"]}
        self.sidecar = self.containers["sidecar"]
        self.volumes = {volume["name"]: volume for volume in self.pod["volumes"]}
        self.settings_file = self.objects["ConfigMap"]["data"]["sidecar.toml"]

    def as_pod(self):
        """The Pod that the workload's controller would make."""
        claims = [
            {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "claim-0"}}
            for claim in self.workload["spec"].get("volumeClaimTemplates", ())
        ]
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": self.template["metadata"] | {"name": "shop-0"},
            "spec": self.pod | {"volumes": self.pod["volumes"] + claims},
        }
