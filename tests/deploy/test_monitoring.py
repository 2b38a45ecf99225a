"""The alert rules, the dashboard and their docs, held against each other and against a real sidecar."""

import json
import re
import subprocess
import typing

import pytest
import yaml
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.parser import text_string_to_metric_families
from sidecar_alerts.alert import Name

from sidecar.cli import main
from sidecar.metrics import Metrics
from sidecar.plugin import hookimpl
from sidecar.testing import eventually
from tests.tools import ROOT, need

RULES_FILE, CASES_FILE = ROOT / "monitoring/alerts.yaml", ROOT / "tests/deploy/alert_cases.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
FROM_PROMETHEUS = {"job", "instance"}


def promtool(*arguments, given=None):
    done = subprocess.run([need("promtool"), *arguments], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def declared(metrics):
    return [metric for metric in vars(metrics).values() if isinstance(metric, MetricWrapperBase)]


def unknown(query, legend, exported):
    """The metrics and labels in a query, or in the text shown with it, that `exported` does not have."""
    bare, found, labels = re.sub(r'"[^"]*"', "", query), set(), set(FROM_PROMETHEUS)
    for name, matchers in re.findall(r"\b((?:sidecar|process)_\w+)(\{[^}]*\})?", bare):
        own = FROM_PROMETHEUS | exported.get(name, set())
        found |= set(re.findall(r"\w+", matchers)) - own if name in exported else {name}
        labels |= own
    grouping = " ".join(re.findall(r"\b(?:by|without|ignoring|on) \(([^)]*)\)", bare))
    kept = re.match(r"\w+ by \(([^)]*)\)", bare)
    shown = set(kept[1].split(", ")) if kept else labels
    found |= set(re.findall(r"\w+", grouping)) - labels
    return found | set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", legend)) - shown


class Broken:
    @hookimpl
    def on_insert_error(self, event):
        raise RuntimeError("broken")


async def test_the_queries_use_what_a_real_sidecar_exports(start_sidecar, database, monkeypatch):
    """Rules and dashboard name only real metrics and labels, and the output passes promtool's linter."""
    for table in ("good", "stuck"):
        await database.create(table)
    sidecar = await start_sidecar(with_plugins={"broken": Broken})
    await sidecar.ingest("good", [{"n": 1}, {"n": "x"}], wait=True)
    await sidecar.ingest("stuck", [{"n": 1}], wait=True)
    await database.break_table("stuck")
    await sidecar.ingest("stuck", [{"n": 2}])
    await sidecar.post("absent", [{"n": 1}])
    for name, labels, value in (
        ("rows_accepted_total", {"table": f"{database.name}.stuck"}, 2),
        ("rows_delivered_total", {}, 2),
        ("rows_dead_lettered_total", {"reason": "invalid"}, 1),
        ("requests_refused_total", {"status": "404"}, 1),
        ("lane_state", {"state": "backoff"}, 1),
        ("lane_state", {"state": "ok"}, 1),
        ("backlog_rows", {}, 1),
        ("dead_letters", {}, 1),
        ("nats_up", {}, 1),
        ("server_up", {}, 1),
    ):
        await eventually(lambda name=name, labels=labels: sidecar.metric(f"sidecar_{name}", labels), value)
    for name, labels in (
        ("ingest_retries_total", {"class": "table"}),
        ("backoff_seconds", {"scope": "table"}),
        ("plugin_failures_total", {"plugin": "broken", "hook": "on_insert_error"}),
        ("oldest_row_seconds", {}),
        ("budget_used_bytes", {"budget": "queue"}),
        *((f"{stage}_seconds_count", {}) for stage in ("store", "insert", "delivery")),
    ):
        await eventually(lambda name=name, labels=labels: sidecar.metric(f"sidecar_{name}", labels))

    # Rarer events have tests of their own. Here they only need a series.
    metrics = sidecar.app.context.metrics
    for counter in (metric for metric in declared(metrics) if metric._type == "counter"):
        counter.labels(*counter._labelnames)
    for gauge in (metrics.lane_loss, metrics.lane_stuck, metrics.lane_full):
        gauge.labels(*gauge._labelnames)
        monkeypatch.setattr(gauge, "clear", lambda: None)
    text = (await sidecar.request("GET", f"{sidecar.ops_url}/metrics")).body.decode()
    promtool("check", "metrics", given=text)
    assert "_created" not in text
    assert "absent" not in text, "a client's typo must not become a label"

    exported = {sample.name: set(sample.labels) for sample in samples(text)}
    queries = [(target["expr"], target.get("legendFormat", "")) for target in TARGETS]
    queries += [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES.values()]
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append((selector, "{{" + label + "}}"))
    assert {query: names for query, legend in queries if (names := unknown(query, legend, exported))} == {}
    wrong = 'sum by (db) (sidecar_backlog_rows{shard="1"}) + sidecar_backlog'
    assert unknown(wrong, "{{table}}", exported) == {"db", "shard", "sidecar_backlog", "table"}


async def test_one_sidecar_reports_a_shared_lane(start_sidecar, database):
    """So a sum over the sidecars of a namespace is true."""
    await database.create("events")
    sidecars = [await start_sidecar(server={"name": name}) for name in ("one", "two")]
    await sidecars[0].ops("POST", "pause", table="events")
    await sidecars[1].ingest("events", [{"n": 1}])

    async def reported():
        return sorted([await sidecar.metric("sidecar_backlog_rows") for sidecar in sidecars])

    await eventually(reported, [0, 1])


async def test_rejected_settings_show_until_they_are_mended(start_sidecar):
    """The rule on them fires for as long as a restart would fail."""
    sidecar = await start_sidecar()
    for max_wait, rejected in (("soon", 1), ("1s", 0)):
        await sidecar.reload(batch={"max_wait": max_wait})
        assert await sidecar.metric("sidecar_settings_rejected") == rejected


def test_each_rule_fires_when_it_should_and_not_otherwise():
    """By promtool, with a case of either kind for every rule."""
    promtool("check", "rules", RULES_FILE)
    promtool("test", "rules", CASES_FILE)
    checks = [
        check for case in yaml.safe_load(CASES_FILE.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    assert {(check["alertname"], "exp_alerts" in check) for check in checks} == {
        (name, fires) for name in RULES for fires in (True, False)
    }


def test_the_dashboard_s_queries_are_promql(tmp_path):
    """Prometheus parses each, once Grafana has filled in its interval."""
    queries = (target["expr"].replace("$__rate_interval", "1m") for target in TARGETS)
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (path := tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", path)


def test_the_page_on_metrics_lists_each_with_its_type_and_labels():
    """And none that is gone."""
    rows = re.findall(r"^\| `(sidecar_\w+)` \| (\w+) \|(.*?)\|", (ROOT / "docs/metrics.md").read_text(), re.M)
    assert {name: (kind, tuple(re.findall(r"\w+", labels))) for name, kind, labels in rows} == {
        metric._name + "_total" * (metric._type == "counter"): (metric._type, metric._labelnames)
        for metric in declared(Metrics())
    }


def test_the_runbook_has_an_entry_for_each_alert():
    """The alerts plugin's have the same names as rules, so one entry serves both."""
    assert set(re.findall(r"^## (Sidecar\w+)", (ROOT / "docs/runbook.md").read_text(), re.M)) == RULES.keys()
    assert {f"Sidecar{name}" for name in typing.get_args(Name)} < RULES.keys()
    assert typing.get_args(Name)


@pytest.mark.parametrize("page", ["runbook", "deployment"])
def test_the_commands_in_the_docs_exist(page):
    """With the options that they are given there."""
    lines = re.findall(r"(?:`|-- )sidecar ([a-z][^`\n]*)", (ROOT / f"docs/{page}.md").read_text())
    assert lines
    for line in lines:
        command, words = main, line.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {name for parameter in command.params for name in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line
