import asyncio
import time

from sidecar import catalog
from sidecar.jetstream.errors import NatsAway
from sidecar.model import LaneKey, Table
from sidecar.testing import eventually
from tests.intake.support import patient  # noqa: F401


def looks(proxy):
    """Statements that travel in the body: those of the catalog, since no row is delivered in these tests."""
    return sum(not exchange.query for exchange in proxy.requests)


async def remembered_types(sidecar, database):
    known = await sidecar.app.context.catalog.refresh(LaneKey("default", Table(database.name, "t")))
    assert known.failure, "ClickHouse must not have been the source"
    return [column.type for column in known.definition.columns]


async def test_columns_are_kept_across_restarts(start_sidecar, database, proxy):
    """With ClickHouse down, a new process still knows the table's columns."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    await proxy.stop()
    await sidecar.restart()
    assert await remembered_types(sidecar, database) == ["UInt8"]


async def test_looks_are_at_a_bounded_rate(start_sidecar, database, proxy):
    """However many bad rows come, ClickHouse is asked ten times a second at most."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await sidecar.post("t", [{"n": 300}])
    before, started = looks(proxy), time.monotonic()
    replies = await asyncio.gather(*(sidecar.post("t", [{"n": 300}]) for _ in range(200)))
    assert {reply.status for reply in replies} == {400}
    assert 1 <= looks(proxy) - before <= 1 + (time.monotonic() - started) * 10


async def test_a_narrowed_column_is_noticed_unasked(start_sidecar, database):
    """No row is rejected to prompt that look: it follows any use of the table."""
    await database.create("t", "n UInt16")
    known = (await start_sidecar()).app.context.catalog
    key = LaneKey("default", Table(database.name, "t"))
    await known.refresh(key)
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt8")
    await eventually(lambda: known.get_and_schedule_refresh(key).definition.columns[0].type, "UInt8")


async def test_what_could_not_be_saved_is_saved_later(start_sidecar, database, proxy, monkeypatch):
    """A definition that was learned while NATS was away is stored by the next look."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    context, key = sidecar.app.context, LaneKey("default", Table(database.name, "t"))

    async def away(*arguments, **options):
        raise NatsAway

    with monkeypatch.context() as patch:
        patch.setattr(context.namespace.state, "put", away)
        assert (await context.catalog.refresh(key)).definition
    await context.catalog.refresh(key)
    await proxy.stop()
    await sidecar.restart()
    assert await remembered_types(sidecar, database) == ["UInt8"]


async def test_typos_do_not_pile_up(start_sidecar, database, monkeypatch):
    """Names that were never tables are forgotten, and real ones are not."""
    monkeypatch.setattr(catalog, "_MAX_WITHOUT_LANE", 3)
    await database.create("t")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", [{"n": 1}])
    for n in range(12):
        assert (await sidecar.post(f"typo{n}", [{"n": 1}])).status == 404
    known = sidecar.app.context.catalog
    names = [key.table.name for key in (*known._with_lane, *known._without_lane)]
    assert "t" in names and len(names) <= 5
