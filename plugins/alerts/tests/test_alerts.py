import asyncio
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest
from aiohttp import ClientError, web
from aiohttp.test_utils import TestServer
from sidecar_alerts import webhook as bodies
from sidecar_alerts.alert import Alert, Facts, Key
from sidecar_alerts.settings import Settings
from sidecar_alerts.watch import Watch
from structlog.testing import capture_logs

from sidecar.plugin import Duration, LaneStatus, Secret, UserError
from sidecar.testing import Port, Process, eventually, need


class Webhook:
    def __init__(self):
        self.status = 200
        self.taken = []
        self.authorization = None
        self.open = asyncio.Event()
        self.open.set()

    async def handle(self, request):
        self.authorization = request.headers.get("Authorization")
        body = await request.json()
        if self.status == 200:
            self.taken.append(body)
        status = self.status
        await self.open.wait()
        return web.Response(status=status)

    def story(self):
        return [(body["name"], body["status"]) for body in self.taken]


@pytest.fixture
async def webhook():
    hook, app = Webhook(), web.Application()
    app.router.add_post("/s3cret", hook.handle)
    async with TestServer(app) as server:
        hook.url = str(server.make_url("/s3cret"))
        yield hook


@pytest.fixture
async def start(webhook, start_sidecar, database):
    await database.create("t")

    def start(alerts=None, **sections):
        settings = {"window": "500ms", "webhook_url": webhook.url, **(alerts or {})}
        return start_sidecar(plugins={"enabled": ["alerts"], "alerts": settings}, **sections)

    return start


async def fail(sidecar, database, fault="too_many_parts"):
    await database.break_table("t", fault)
    await sidecar.ingest("t", [{"n": 1}, {"n": 2}])


def firing(sidecar, name="TableFailing"):
    return sidecar.metric("sidecar_alert_firing", {"alert": name})


ONCE = [("TableFailing", "firing"), ("TableFailing", "resolved")]


async def test_an_alert_reaches_log_metric_and_webhook(start, database, webhook):
    """It names the table, ClickHouse's error, the backlog and the remedy, and resolves under the same id."""
    with capture_logs() as logs:
        sidecar = await start({"webhook_token": "t0ken"})
        await fail(sidecar, database)
        await eventually(lambda: firing(sidecar), 1)
        await database.heal("t")
        await eventually(webhook.story, ONCE)
    fired, resolved = webhook.taken
    assert (fired["table"], fired["code"], fired["backlog_rows"]) == (f"{database.name}.t", 252, 2)
    assert "Too many parts" in fired["error"] and "merges are behind" in fired["remedy"]
    assert resolved["id"] == fired["id"] and resolved["resolved_at"] > fired["started_at"]
    assert (await firing(sidecar), webhook.authorization) == (0, "Bearer t0ken")
    own = [line for line in logs if line.get("plugin") == "alerts"]
    assert [line["event"] for line in own] == ["an alert is firing", "an alert has resolved"]
    assert (own[0]["error"], own[0]["remedy"]) == (fired["error"], fired["remedy"])


async def test_an_outage_blames_the_server(start, database, webhook, proxy):
    """Two tables wait, and there is one alert."""
    await database.create("u")
    sidecar = await start(clickhouse={"url": proxy.url})
    for table in "tu":
        await sidecar.ingest(table, [{"n": 1}], wait=True)
    await proxy.stop()
    for table in "tu":
        await sidecar.ingest(table, [{"n": 2}])
    await eventually(lambda: webhook.taken)
    await proxy.start()
    await eventually(webhook.story, [("ServerFailing", "firing"), ("ServerFailing", "resolved")])


async def test_dead_letters_and_a_full_buffer(start, webhook):
    """The figures of a real lane set these off."""
    sidecar = await start(queue={"max_bytes": "8KiB"})
    await sidecar.ingest("t", [{"n": 1}, {"n": "bad"}], wait=True)
    await sidecar.ops("POST", "pause", table="t")
    while (await sidecar.post("t", [{"n": 1}])).status == 200:
        pass
    expected = {
        ("DeadLettersRising", "firing"),
        ("DeadLettersRising", "resolved"),
        ("BufferNearFull", "firing"),
    }
    await eventually(lambda: set(webhook.story()), expected)


async def test_a_webhook_that_is_down_misses_nothing(start, database, webhook):
    """What fired and resolved meanwhile arrives in order, across a restart. No secret or row is logged."""
    webhook.status = 503
    with capture_logs() as logs:
        sidecar = await start()
        await fail(sidecar, database, "view")
        await eventually(lambda: sidecar.metric("sidecar_alert_webhook_failures_total"))
        await database.heal("t")
        await eventually(lambda: sidecar.metric("sidecar_alerts_unsent"), 2)
        await sidecar.restart()
        webhook.status = 200
        await eventually(webhook.story, ONCE)
    assert "throwIf" in webhook.taken[0]["error"]
    assert "the webhook is down" in str(logs)
    assert "s3cret" not in str(logs) and "throwIf" not in str(logs)


async def test_a_refused_body_blocks_nothing(start, database, webhook):
    """It is dropped, and the next notice goes out."""
    webhook.status = 400
    sidecar = await start()
    await fail(sidecar, database)
    await eventually(lambda: sidecar.metric("sidecar_alert_webhook_failures_total"), 1)
    webhook.status = 200
    await database.heal("t")
    await eventually(webhook.story, ONCE[1:])


@pytest.mark.parametrize("takeover", [False, True])
async def test_a_successor_neither_repeats_nor_forgets(start, database, webhook, takeover):
    """An alert fires once and resolves, whether its sidecar restarts or another takes over."""
    sidecars = [await start() for _ in range(1 + takeover)]
    await fail(sidecars[0], database)
    await eventually(lambda: webhook.taken)

    async def settled():
        for sidecar in sidecars:
            if await firing(sidecar) and not await sidecar.metric("sidecar_alerts_unsent"):
                return sidecar
        return None

    leader = await eventually(settled)
    await leader.stop()
    if takeover:
        sidecars.remove(leader)
    else:
        await leader.start()
    await eventually(settled)
    await database.heal("t")
    await eventually(webhook.story, ONCE)


async def test_a_stop_lets_a_request_finish(webhook):
    """So it is recorded as sent, and the successor does not repeat it."""
    status = AsyncMock(return_value=[LaneStatus(tenant="a", table="db.t", queue_fill=1)])
    webhook.open.clear()
    host, task = watch(status, webhook_url=Secret(webhook.url))
    await eventually(lambda: webhook.taken)
    assert len(host.remember.await_args.args[0]["unsent"]) == 1
    task.cancel()
    webhook.open.set()
    await asyncio.wait([task])
    assert task.cancelled() and host.remember.await_args.args[0]["unsent"] == []


async def test_slack_gets_text(start, database, webhook):
    """What ClickHouse echoes can mention no one, link nowhere and start no line."""
    echo = "<!channel> & <http://localhost|x>\\n[RESOLVED]"
    await database.query(
        f"CREATE MATERIALIZED VIEW v ENGINE = Null AS SELECT throwIf(n >= 0, '{echo}') AS x FROM t"
    )
    sidecar = await start({"webhook_format": "slack"})
    await sidecar.ingest("t", [{"n": 1}])
    message = (await eventually(lambda: webhook.taken))[0]
    assert message["text"].startswith(f"[FIRING] TableFailing: {database.name}.t")
    assert "&lt;!channel&gt; &amp; &lt;http://localhost|x&gt; [RESOLVED]" in message["text"]
    assert "<" not in message["text"] and message["mrkdwn"] is False
    assert "Backlog: 1 rows" in message["text"]


def test_a_resolution_is_short_in_slack():
    """It does not repeat an error that is over."""
    alert = Alert(Key("ServerFailing", server="ch"), 1, 2, Facts("down", error="refused"))
    assert bodies.as_slack([alert], "prod")["text"] == "[RESOLVED] ServerFailing: ch (namespace prod)"


class Alertmanager:
    def __init__(self, directory):
        self._directory = directory
        (directory / "config.yml").write_text("route: {receiver: none}\nreceivers: [{name: none}]\n")
        self._port = Port()
        self.url = f"http://{self._port.address}/api/v2/alerts"

    def run(self):
        command = [
            need("prometheus-alertmanager"),
            f"--config.file={self._directory}/config.yml",
            f"--storage.path={self._directory}",
            f"--web.listen-address={self._port.address}",
            "--cluster.listen-address=",
        ]
        self._process = Process(command, self._directory / "log")
        return self._process

    async def active(self, client):
        assert self._process.running, (self._directory / "log").read_text()
        try:
            return (await client.request("GET", self.url)).json
        except ClientError:
            return None


async def test_the_real_alertmanager(start, database, tmp_path):
    """It shows the alert, has it again after its own restart, and sees it resolve."""
    manager = Alertmanager(tmp_path)
    sidecar = await start({"webhook_url": manager.url, "webhook_format": "alertmanager"})
    with manager.run():
        await fail(sidecar, database)
        (alert,) = await eventually(lambda: manager.active(sidecar))
    where = {"tenant": "default", "table": f"{database.name}.t", "nats_namespace": database.name}
    assert alert["labels"] == {"alertname": "TableFailing", "severity": "warning", **where}
    assert set(alert["annotations"]) == {"summary", "error", "backlog", "remedy"}
    with manager.run():
        (again,) = await eventually(lambda: manager.active(sidecar))
        assert again["startsAt"] == alert["startsAt"]
        await database.heal("t")
        await eventually(lambda: manager.active(sidecar), [])


@pytest.mark.parametrize("url", ["hooks.example/s3cret", "http://[s3cret", "http://localhost:s3cret/"])
async def test_a_bad_url_is_named_but_not_shown(start, url):
    """It stops the start."""
    with pytest.raises(UserError, match="webhook_url must look like") as caught:
        await start({"webhook_url": url})
    assert "s3cret" not in str(caught.value)


def watch(status, **settings):
    """Runs the plugin's task over made-up lanes, since a thousand real ones are slow to make."""
    host = Mock(settings=Settings(window=Duration(0.1), **settings), namespace="n", status=status)
    host.recall, host.remember = AsyncMock(return_value=None), AsyncMock()
    return host, asyncio.create_task(Watch(host).run())


async def watched(status, samples, **settings):
    host, task = watch(status, **settings)
    await eventually(lambda: status.await_count > samples)
    task.cancel()
    await asyncio.wait([task])
    return host


async def test_idle_lanes_cost_no_write():
    """A thousand quiet lanes are only read, and a failure to read them is survived."""
    lanes = [LaneStatus(tenant="a", table=f"db.t{n}", delivered_total=n) for n in range(1000)]
    host = await watched(AsyncMock(side_effect=[lanes, OSError("away"), *[lanes] * 600]), 3)
    assert (host.remember.await_count, host.log.warning.call_count) == (0, 1)


async def test_a_thousand_failing_lanes_fit_in_memory(webhook):
    """What is remembered stays under 1 MB with the longest errors and a webhook that is down."""
    webhook.status = 503
    trouble = {"state": "parked", "scope": "table", "failing_seconds": 9, "last_error": "x" * 2000}
    lanes = [LaneStatus(tenant="default", table=f"analytics.events_{n}", **trouble) for n in range(1000)]
    host = await watched(AsyncMock(return_value=lanes), 1, webhook_url=Secret(webhook.url))
    (memory,) = host.remember.await_args.args
    assert len(memory["firing"]) == len(memory["unsent"]) == 2000
    assert len(msgspec.json.encode(memory)) < 800_000
