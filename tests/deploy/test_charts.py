"""What the charts render, and what they refuse to."""

import re
import tomllib

import pytest
import yaml

from helm import generate_schema
from sidecar.reload.changes import _AT_START
from sidecar.settings.load import Source
from sidecar.settings.types import DeadLetterSettings, QueueSettings
from sidecar.units import Duration, Size
from tests.deploy.charts import (
    CLAIM,
    GATEWAY,
    MONITORED,
    NATS,
    ChartRefused,
    Release,
    helm,
    render,
    secret,
    settings,
    values,
)
from tests.tools import ROOT

NO_CLAIM = {"storage": {"claimTemplate": {"size": ""}}}
OWN_CLAIM = {"storage": {"existingClaim": "mine"}}
SMALL = {"queue": {"max_bytes": "1GiB"}}
LOSSY = {"storage": {"acceptDataLoss": True}}


def test_the_sidecar_is_a_native_one_that_leaves_readiness_to_the_application():
    """It outlives the application's containers, and an outage of NATS takes no pod out of its Service."""
    release = render("example", CLAIM)
    assert release.pod["initContainers"][-1] is release.sidecar
    assert release.sidecar["restartPolicy"] == "Always"
    assert "readinessProbe" not in release.sidecar
    assert "command" not in release.sidecar
    assert release.sidecar["securityContext"]["readOnlyRootFilesystem"]
    assert tomllib.loads(release.settings_file)["server"]["listen"] == "127.0.0.1:8124"
    assert release.objects.keys() == {"ConfigMap", "StatefulSet"}


@pytest.mark.parametrize(
    ("chart", "layers", "kind", "data"),
    [
        ("example", [NATS], "Deployment", None),
        ("example", [CLAIM], "StatefulSet", "claimTemplate"),
        ("example", [OWN_CLAIM], "Deployment", "persistentVolumeClaim"),
        ("example", [LOSSY], "Deployment", "emptyDir"),
        ("example", [CLAIM, LOSSY], "StatefulSet", "claimTemplate"),
        ("gateway", [GATEWAY], "StatefulSet", "claimTemplate"),
        ("gateway", [GATEWAY, NATS], "Deployment", None),
        ("gateway", [GATEWAY, NO_CLAIM, LOSSY], "StatefulSet", "emptyDir"),
    ],
)
def test_each_storage_choice_gives_its_workload_and_volume(chart, layers, kind, data):
    """Rows wait where the user chose, and the data folder lies on that volume."""
    release = render(chart, *layers, replicas=1)
    found = [*release.volumes.get("sidecar-data", {}).keys() - {"name"}]
    found += ["claimTemplate" for _ in release.workload["spec"].get("volumeClaimTemplates", ())]
    assert (release.workload["kind"], found) == (kind, [data] if data else [])
    folder = tomllib.loads(release.settings_file)["server"]["data_dir"]
    holding = [m["name"] for m in release.sidecar["volumeMounts"] if folder.startswith(m["mountPath"])]
    assert holding == ["sidecar-data" if data else "sidecar-run"]


@pytest.mark.parametrize(
    ("chart", "layers", "message"),
    [
        ("example", [], "nats.url.*claimTemplate.*existingClaim.*acceptDataLoss"),
        ("gateway", [GATEWAY, NO_CLAIM], "acceptDataLoss"),
        ("example", [CLAIM, OWN_CLAIM], "not both"),
        ("example", [OWN_CLAIM], "a data folder serves one pod"),
        ("gateway", [GATEWAY, NO_CLAIM, OWN_CLAIM], "a volume of its own"),
        ("example", [CLAIM, {"image": {"repository": ""}}], "no image is published"),
        ("gateway", [], "clickhouse.url is required"),
        ("gateway", [settings(clickhouse={"url": "http://c"})], "any pod could write as tenant default"),
        ("gateway", [GATEWAY, settings(tenants={"acme": SMALL})], "write as tenant acme"),
        ("gateway", [GATEWAY, settings(server={"role": "ingest"})], "need sidecar.settings.nats.url"),
        ("example", [settings(nats={"url": "nats://n"})], "namespace is required"),
        ("example", [CLAIM, settings(server={"data_dir": "/x"})], "data_dir is the chart's"),
        ("example", [CLAIM, settings(server={"ops_listen": "127.0.0.1:9124"})], "ops_listen"),
        ("example", [CLAIM, settings(server={"drain_timeout": "soon"})], "drain_timeout"),
        ("example", [CLAIM, settings(clikhouse={})], "clikhouse"),
        ("example", [{"storage": {"acceptDataLoss": "no"}}], "acceptDataLoss"),
        ("gateway", [GATEWAY, {"podmonitor": {}}], "podmonitor"),
        ("gateway", [GATEWAY, settings(clickhouse={"password": "hunter2"})], "password would be readable"),
        ("gateway", [GATEWAY, settings(tenants={"a": SMALL | {"keys": ["hunter2"]}})], "keys would be"),
        ("gateway", [GATEWAY, settings(tenants={"default": {"jwt": {"secret": "hunter2"}}})], "secret would"),
        ("gateway", [GATEWAY, settings(tenants={"default": {"jwt": {"jwks": "https://a"}}})], "jwks"),
        ("example", [CLAIM, settings(batch={"max_wiat": "1s"})], "max_wiat"),
        ("example", [CLAIM, settings(tenants={"a": {"tables": {"t": {"dedupe": {"kye": "id"}}}}})], "kye"),
        ("example", [CLAIM, settings(batch={"max_wait": 5})], "max_wait"),
        ("example", [CLAIM, settings(queue={"max_bytes": "1Gi"})], "max_bytes"),
        ("example", [CLAIM, settings(queue={"max_bytes": "4 GB"})], "budgets come to 4.23Gi.* is 4Gi"),
        ("gateway", [GATEWAY, settings(tenants={"a": {"allow_anonymous": True}})], "come to 22.00Gi"),
        ("gateway", [GATEWAY, settings(server={"ops_token": "hunter2"})], "ops_token would be readable"),
        ("gateway", [GATEWAY, settings(nats={"token": {"secretKeyRef": {"name": "n"}}})], "name and a key"),
    ],
)
def test_a_mistake_stops_the_rendering_and_is_named(chart, layers, message):
    """It shows at `helm install`, not as a crashing pod or a lost row, and no secret is echoed."""
    with pytest.raises(ChartRefused, match=message) as refusal:
        render(chart, *layers)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicas": 2}, "do not see each other's rows.*nats.url.*independentPods"),
        ({"ingress": {"enabled": True}}, "ingress.host is required"),
        ({"networkPolicy": {"enabled": True}}, "ingestFrom is empty"),
    ],
)
def test_a_mistake_in_the_gateways_own_values_is_named(values, message):
    with pytest.raises(ChartRefused, match=message):
        render("gateway", GATEWAY, **values)


def test_a_gateway_has_one_pod_unless_its_pods_share_nats():
    """More pods on embedded NATS need an explicit choice."""

    def replicas(*layers, **top):
        return render("gateway", GATEWAY, *layers, **top).workload["spec"]["replicas"]

    assert replicas() == 1
    assert replicas(NATS) == 2
    assert replicas(replicas=3, independentPods=True) == 3
    assert replicas(replicas=0) == 0


def test_the_default_budgets_fit_a_volume_of_exactly_their_size():
    """The chart's idea of the defaults is the sidecar's."""
    megabytes = (QueueSettings().max_bytes + DeadLetterSettings().max_bytes) // 2**20
    render("gateway", GATEWAY, {"storage": {"claimTemplate": {"size": f"{megabytes}Mi"}}})
    with pytest.raises(ChartRefused, match="budgets"):
        render("gateway", GATEWAY, {"storage": {"claimTemplate": {"size": f"{megabytes - 1}Mi"}}})


def test_the_ingress_and_the_policy_lead_to_the_ingest_port_alone():
    """The ops port stays closed unless it is given peers, and the spread counts the gateway's own pods."""
    clients = [{"podSelector": {}}]
    release = render(
        "gateway",
        GATEWAY,
        ingress={"enabled": True, "host": "ingest.example"},
        networkPolicy={"enabled": True, "ingestFrom": clients},
    )
    service, policy = release.objects["Service"], release.objects["NetworkPolicy"]["spec"]
    (path,) = release.objects["Ingress"]["spec"]["rules"][0]["http"]["paths"]
    assert path["path"] == "/v1"
    assert path["backend"]["service"]["name"] == service["metadata"]["name"]
    assert path["backend"]["service"]["port"]["name"] == service["spec"]["ports"][0]["name"]
    assert policy["ingress"] == [{"from": clients, "ports": [{"port": "sidecar-ingest"}]}]
    selectors = [spread["labelSelector"] for spread in release.pod["topologySpreadConstraints"]]
    assert [*selectors, policy["podSelector"]] == 3 * [release.workload["spec"]["selector"]]


def test_settings_reach_the_sidecar_as_they_were_written(tmp_path):
    """Integers stay integers, and odd names and texts stay what they were."""
    awkward = 'a "b" \\ <c> & {{ d }} #e\n\té😀'
    written = {
        "clickhouse": {
            "url": ["http://a", "http://b"],
            "settings": {"insert_quorum": 2, "x": 0.5, "y": False},
        },
        "queue": {"max_bytes": 10 * 2**30},
        "batch": {"max_rows": 1_000_000},
        "tables": {"shop.order lines": {"settings": {"log_comment": awkward, "z": 0}}, "keys": {}},
        "tenants": {"default": {"allow_anonymous": True}},
        "plugins": {"enabled": [], "mine": {"rules": [{"n": 1}, {"n": 2}]}},
    }
    path = tmp_path / "sidecar.toml"
    path.write_text(render("gateway", settings(**written)).settings_file)
    read = tomllib.loads(path.read_text())
    assert {name: read[name] for name in written} == written
    loaded = Source(path, {}, {"server": {"ops_token": "t"}}).load().tenants["default"]
    assert str(loaded.clickhouse.settings["insert_quorum"]) == "2"
    assert loaded.queue.max_bytes == Size.parse("10GiB")


def test_a_reference_at_any_depth_becomes_a_mounted_file():
    """Each is mounted once."""
    release = render(
        "example",
        CLAIM,
        settings(
            server={"ops_token": secret("ops", "token")},
            clickhouse={
                "ca_file": secret("tls", "ca.crt"),
                "logins": [{"user": "app", "password": secret("clickhouse", "password")}],
            },
        ),
    )
    read, folder = tomllib.loads(release.settings_file), "/etc/sidecar/secrets"
    assert read["server"]["ops_token_file"] == f"{folder}/ops/token"
    assert read["clickhouse"]["ca_file"] == f"{folder}/tls/ca.crt"
    assert read["clickhouse"]["logins"] == [{"user": "app", "password_file": f"{folder}/clickhouse/password"}]
    sources = release.volumes["sidecar-settings"]["projected"]["sources"]
    assert sorted(source["secret"]["name"] for source in sources[1:]) == ["clickhouse", "ops", "tls"]
    assert release.containers.keys() == {"sidecar", "app"}


@pytest.mark.parametrize("drain", ["20s", "1m30s", "1.5 m", "1h", "2000ms"])
def test_the_grace_period_follows_the_drain_time(drain):
    """The chart reads a duration as the sidecar does."""
    release = render("example", CLAIM, {"workloadStopSeconds": 7}, settings(server={"drain_timeout": drain}))
    assert release.pod["terminationGracePeriodSeconds"] == 7 + Duration.parse(drain) + 15


def test_pods_are_replaced_only_for_settings_that_a_reload_cannot_adopt():
    """Each setting that is read at start changes the pod's template, and the others leave it alone."""
    before = render("gateway", GATEWAY, NATS).template
    reloaded = settings(batch={"max_wait": "5s"}, nats={"user": "other"}, server={"max_body": "1MiB"})
    assert render("gateway", GATEWAY, NATS, reloaded).template == before
    other = {"listen": "0.0.0.0:8000", "ops_listen": "[::]:9124", "role": "ingest", "workers": 2}
    other["replicas"] = 3
    for section, keys in _AT_START.items():
        for key in set(keys) - {"data_dir", "name", "ops_tls"}:
            changed = settings(**{section: {key: other.get(key, "other")}})
            assert render("gateway", GATEWAY, NATS, changed).template != before, key
    tls = {"tlsSecret": "tls"}
    on_one_port = render("gateway", GATEWAY, NATS, tls).template
    on_both = render("gateway", GATEWAY, NATS, tls, settings(server={"ops_tls": True})).template
    assert before != on_one_port != on_both


def test_the_service_and_the_monitor_find_the_pods():
    """Their selectors and port names are the pod's own, and the rules are those of monitoring/."""
    release = render("gateway", GATEWAY, MONITORED)
    labels, ports = release.template["metadata"]["labels"], release.sidecar["ports"]
    numbers = {port["name"]: port["containerPort"] for port in ports}
    service, monitor = release.objects["Service"]["spec"], release.objects["PodMonitor"]["spec"]
    assert service["selector"].items() <= labels.items()
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert numbers[service["ports"][0]["targetPort"]] == 8124
    assert numbers[monitor["podMetricsEndpoints"][0]["port"]] == 9124
    rules = yaml.safe_load((ROOT / "monitoring/alerts.yaml").read_text())
    assert release.objects["PrometheusRule"]["spec"] == rules


def test_a_packaged_chart_stands_alone(tmp_path):
    """`helm package` follows the links, so the archive renders what the folder does."""
    helm("package", ROOT / "helm/gateway", "--destination", tmp_path)
    (archive,) = tmp_path.iterdir()
    packaged = Release(helm("template", "shop", archive, values=values(GATEWAY, MONITORED)))
    assert packaged.objects == render("gateway", GATEWAY, MONITORED).objects


def test_a_chart_kept_elsewhere_can_depend_on_the_library(tmp_path):
    """The example works when it is copied away and given the library's place."""
    chart = yaml.safe_load((ROOT / "helm/example/Chart.yaml").read_text())
    chart["dependencies"][0]["repository"] = f"file://{ROOT}/helm/library"
    (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(chart))
    for name in ("templates", "values.yaml"):
        (tmp_path / name).symlink_to(ROOT / "helm/example" / name)
    helm("dependency", "update", "--skip-refresh", tmp_path)
    assert render(tmp_path, CLAIM, MONITORED).objects == render("example", CLAIM, MONITORED).objects


def test_the_charts_keep_step_with_the_program():
    """Their image tag is its version, and their schema is that of its settings."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    for name in ("library", "gateway"):
        assert yaml.safe_load((ROOT / "helm" / name / "Chart.yaml").read_text())["appVersion"] == version
    is_current = generate_schema.SCHEMA_FILE.read_text() == generate_schema.generate()
    assert is_current, "the settings' types have changed: run `make format` to regenerate the charts' schema"


def test_the_values_in_the_docs_render():
    """The page's first example is all that a gateway needs, and its others can be laid over that."""
    blocks = re.findall(r"```yaml\n(sidecar:.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    release = render("gateway", *(yaml.safe_load(block)["sidecar"] for block in blocks))
    assert release.containers["sidecar-plugins"]["args"][-1] == "my-plugin==1.2.0"
