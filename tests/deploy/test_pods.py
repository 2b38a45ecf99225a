"""Real sidecars, started from what the charts render: its settings, secrets, arguments and probes."""

import json

from sidecar.testing import eventually
from sidecar.testing.ports import Port
from tests.api.tokens import SECRET, bearer, token
from tests.certificates import issue
from tests.deploy.charts import CLAIM, GATEWAY, render, secret, settings
from tests.deploy.pod import Pod

PASSWORD = {"clickhouse": {"password": ""}}


async def test_a_gateway_pod_delivers_reloads_and_answers_kubectl_exec(tmp_path, database):
    """It takes keys from a Secret, adopts a changed Secret and ConfigMap, and keeps /v1/ops to its token."""
    table, pod = await database.create("events"), Pod(tmp_path)
    layers = [GATEWAY, pod.listening("0.0.0.0"), settings(clickhouse={"url": database.url})]
    pod.mount(render("gateway", *layers), {"ingest": {"keys": "first\n"}})
    async with pod.run():
        await eventually(lambda: pod.passes("readinessProbe"))
        assert (await pod.post(table, [{"n": 0}])).status == 401
        await pod.ingest(table, [{"n": 1}], headers=bearer("first"))

        changed = render("gateway", *layers, settings(queue={"max_bytes": 12 * 2**30}))
        pod.mount(changed, {"ingest": {"keys": "second\n"}})
        await eventually(lambda: pod.metric("sidecar_budget_bytes", {"budget": "queue"}), 12 * 2**30)
        assert (await pod.post(table, [{"n": 0}], headers=bearer("first"))).status == 401
        await pod.ingest(table, [{"n": 2}], headers=bearer("second"))

        assert (await pod.ops("GET", "status")).status == 401
        drained = await pod.exec("sidecar", "drain")
        assert drained.returncode == 0, drained.stderr
        assert await database.column("events") == [1, 2]
        status = await pod.exec("sidecar", "status", "--json")
        assert [lane["table"] for lane in json.loads(status.stdout)["tables"]] == [table]


async def test_a_gateway_pod_speaks_tls_from_a_secret(tmp_path, database):
    """Its probes and `kubectl exec` follow it to TLS on the ops port."""
    table, pod, issued = await database.create("events"), Pod(tmp_path), issue(tmp_path / "issued")
    tls = settings(clickhouse={"url": database.url}, server={"ops_tls": True}) | {"tlsSecret": "tls"}
    pair = {"tls.crt": issued.cert.read_text(), "tls.key": issued.key.read_text()}
    release = render("gateway", GATEWAY, pod.listening("0.0.0.0"), tls)
    pod.mount(release, {"ingest": {"keys": "key"}, "tls": pair})
    async with pod.run():
        await eventually(lambda: pod.passes("readinessProbe"))
        url = f"{pod.url}/v1/ingest/{table}".replace("http:", "https:")
        reply = await pod.request("POST", url, json={"n": 1}, headers=bearer("key"), ssl=issued.trusting())
        assert reply.status == 200
        drained = await pod.exec("sidecar", "drain")
        assert drained.returncode == 0, drained.stderr
    assert await database.column("events") == [1]


async def test_a_gateway_pod_takes_jwts_in_place_of_keys(tmp_path, database):
    table, pod = await database.create("events", "n UInt8, user_id String"), Pod(tmp_path)
    jwt = {"secret": secret("ingest", "jwt"), "claims": {"user_id": "sub"}}
    tenant = {"jwt": jwt, "origins": ["https://app.example"]}
    own = settings(clickhouse={"url": database.url}, tenants={"default": tenant})
    pod.mount(render("gateway", pod.listening("0.0.0.0"), own), {"ingest": {"jwt": SECRET}})
    async with pod.run():
        await eventually(lambda: pod.passes("readinessProbe"))
        assert (await pod.post(table, [{"n": 0}])).status == 401
        headers = bearer(token()) | {"Origin": "https://app.example"}
        await pod.ingest(table, [{"n": 1}], headers=headers, wait=True)
    assert await database.column("events", "user_id") == ["ann"]


async def test_a_claim_carries_rows_to_the_next_pod(tmp_path, database, proxy):
    """What a deleted pod could not deliver, its successor does, though it starts during the outage."""
    table = await database.create("events")
    outage = settings(clickhouse={"url": proxy.url, "user": "default"}, server={"drain_timeout": "1s"})
    first, second = Pod(tmp_path), Pod(tmp_path)

    first.mount(render("example", CLAIM, outage, first.listening()), PASSWORD)
    async with first.run():
        await eventually(first.is_ready)
        await first.ingest(table, [{"n": 1}], wait=True)
        await proxy.stop()
        await first.ingest(table, [{"n": 2}])
    assert await database.column("events") == [1]

    second.mount(render("example", CLAIM, outage, second.listening()), PASSWORD)
    async with second.run():
        await proxy.start()
        await eventually(lambda: database.column("events"), [1, 2])


async def test_the_sidecar_drains_although_the_application_never_stops(tmp_path, database):
    """No kubelet signals the sidecar here. The timer that its hook leaves behind starts the drain."""
    table, pod = await database.create("events"), Pod(tmp_path)
    slow = settings(clickhouse={"url": database.url, "user": "default"}, batch={"max_wait": "1h"})
    pod.mount(render("example", CLAIM, slow, pod.listening(), {"workloadStopSeconds": 1}), PASSWORD)
    async with pod.run():
        await eventually(pod.is_ready)
        await pod.ingest(table, [{"n": 1}])
        hook = await pod.exec(*pod.release.sidecar["lifecycle"]["preStop"]["exec"]["command"])
        assert hook.returncode == 0, hook.stderr
        assert await pod.process.wait() == 0
    assert await database.column("events") == [1]


async def test_start_up_and_liveness_wait_for_neither_nats_nor_clickhouse(tmp_path):
    """With both away the pod starts and lives, is not ready, and tells clients to try again."""
    pod, nats, clickhouse = Pod(tmp_path), Port(), Port()
    away = settings(
        nats={"url": f"nats://{nats.address}", "namespace": "shop"},
        clickhouse={"url": f"http://{clickhouse.address}"},
    )
    pod.mount(render("example", away, {"readinessProbe": True}, pod.listening()), PASSWORD)
    async with pod.run():
        assert (await pod.post("events", [{"n": 1}])).status == 503
        assert await pod.passes("livenessProbe")
        assert not await pod.passes("readinessProbe")


async def test_a_deliver_only_gateway_needs_no_keys_and_no_service(
    tmp_path, database, nats_server, start_sidecar
):
    """It passes its probes without an ingest port, and delivers what another sidecar took in."""
    table, pod = await database.create("events"), Pod(tmp_path)
    intake = await start_sidecar(server={"role": "ingest"})
    await intake.ingest(table, [{"n": 1}])
    shared = settings(
        server={"role": "deliver"},
        clickhouse={"url": database.url, "database": database.name},
        nats=intake.settings["nats"] | {"password": secret("nats", "password")},
    )
    release = render("gateway", pod.listening("0.0.0.0"), shared)
    assert "Service" not in release.objects
    pod.mount(release, {"nats": {"password": nats_server.password}})
    async with pod.run():
        await eventually(lambda: pod.passes("readinessProbe"))
        await eventually(lambda: database.column("events"), [1])
