import asyncio
import itertools

from aiohttp import web
from aiohttp.test_utils import TestServer

from sidecar.testing import eventually


async def test_a_table_breaks_and_heals(start_sidecar, database):
    """With the default plugins, a read-only table costs its producer nothing and its neighbour no pause."""
    notices = []

    async def webhook(request):
        notice = await request.json()
        notices.append((notice["name"], notice["table"], notice["status"]))
        return web.Response()

    app = web.Application()
    app.router.add_post("/", webhook)
    events, _ = await database.create("events"), await database.create("clicks")
    sent, stop = {"events": 0, "clicks": 0}, {"events": asyncio.Event(), "clicks": asyncio.Event()}

    async def produce(table):
        """Any answer but 200 fails the test. The neighbour also waits for each of its rows to arrive."""
        for start in itertools.count(sent[table], 10):
            rows = [{"n": n} for n in range(start, start + 10)]
            await sidecar.ingest(table, rows, wait=table == "clicks")
            sent[table] += 10
            if stop[table].is_set():
                return
            await asyncio.sleep(0.03)

    async def neighbour_moves():
        before = sent["clicks"]
        await eventually(lambda: sent["clicks"] > before)

    def told(status):
        return {(name, events, status) for name in ("TableFailing", "TableParked")} <= set(notices)

    async def in_dead_letter_table():
        if not await database.query("SHOW TABLES LIKE 'sidecar_dead_letters'"):
            return 0
        found = await database.query(
            "SELECT target_table, reason, error_code FROM sidecar_dead_letters FINAL"
        )
        assert {tuple(row.values()) for row in found} <= {(events, "parked", "252")}
        return len(found)

    def bytes_in_nats():
        lane = next(x for x in sidecar.app.context.namespace.existing() if str(x.key.table) == events)
        return lane.rows.held + lane.dead.held

    async with TestServer(app) as server, asyncio.TaskGroup() as producers:
        alerts = {"window": "1s", "webhook_url": str(server.make_url("/"))}
        sidecar = await start_sidecar(
            defaults=True, plugins={"alerts": alerts, "parking": {"after": "1500ms"}}
        )
        producer = producers.create_task(produce("events"))
        producers.create_task(produce("clicks"))
        await eventually(lambda: database.count("events"))

        await database.break_table("events", "too_many_parts")
        await eventually(lambda: told("firing"))
        await neighbour_moves()
        await eventually(in_dead_letter_table)

        # Only while its producer takes a breath can NATS be seen empty.
        stop["events"].set()
        await producer
        await eventually(in_dead_letter_table, sent["events"] - await database.count("events"))
        await eventually(bytes_in_nats, 0)
        await neighbour_moves()

        stop["events"].clear()
        producer = producers.create_task(produce("events"))
        await database.heal("events")
        await eventually(lambda: told("resolved"))
        await neighbour_moves()
        for each in stop.values():
            each.set()

    for table, count in sent.items():
        await eventually(lambda table=table: database.column(table), list(range(count)))
    await eventually(lambda: sidecar.field("events", "dead_letters"), 0)
    assert await database.column("events") == list(range(sent["events"]))
    assert len(notices) == 4
    assert (await sidecar.status("clicks"))["retries_total"] == 0
