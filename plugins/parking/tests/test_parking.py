import dataclasses
import random

import pytest
from sidecar_parking import Settings, TableOverrides, decide

from sidecar.plugin import BackoffOpen, Duration, Kind, Park, UserError, hookimpl
from sidecar.testing import KEEPER, eventually, own_engine, writes_rows

FAILING = BackoffOpen(
    tenant="default",
    table="db.t",
    scope="table",
    kind=Kind.TABLE,
    code=252,
    message="",
    open_for=0,
    attempts=1,
)

NO_QUERY_LOG = {"log_queries": 0}
"""The log would settle a batch in doubt before it is parked."""


@pytest.mark.parametrize(
    ("facts", "parks"),
    [
        ({"open_for": 899}, False),
        ({"open_for": 901}, True),
        ({"open_for": 901, "code": 774, "other_tables": ("db.u",)}, True),
        ({"open_for": 1e9, "scope": "server"}, False),
        ({"open_for": 1e9, "dead_letters_enabled": False}, False),
        ({"open_for": 3599, "code": 242}, False),
        ({"open_for": 3601, "code": 242}, True),
        ({"open_for": 1e9, "code": 242, "other_tables": ("db.u",)}, False),
    ],
)
def test_when_it_parks(facts, parks):
    """By default: a table's own fault after 15 minutes, and a lone read-only replica after an hour."""
    assert decide(dataclasses.replace(FAILING, **facts), Settings()) == (Park() if parks else None)


def test_a_table_inherits_what_it_leaves_out():
    """A bare name means the tenant's database only, and `false` overrides like any other value."""
    own = TableOverrides(after=Duration(5), return_when_healed=False)
    settings = Settings(read_only_after=Duration(7), tables={"t": own})
    found = settings.for_table("db.t", "db")
    assert (found.after, found.read_only_after, found.return_when_healed) == (5, 7, False)
    assert settings.for_table("other.t", "db").after == 900


class Asked:
    """Hears the same questions as parking, so that a test can wait until parking has had its chances."""

    def __init__(self):
        self.events = []

    @hookimpl
    async def on_backoff_open(self, event):
        self.events.append(event)

    async def again(self, table, times=3):
        def count():
            return sum(event.table.endswith(f".{table}") and event.open_for > 0.1 for event in self.events)

        before = count()
        await eventually(lambda: count() >= before + times)


@pytest.fixture
def asked():
    return Asked()


@pytest.fixture
def start(start_sidecar, asked):
    def start(parking=None, **sections):
        plugins = {"enabled": ["parking"], "parking": {"after": "50ms", **(parking or {})}}
        return start_sidecar(with_plugins={"asked": asked}, plugins=plugins, **sections)

    return start


def rows(numbers):
    return [{"n": n} for n in numbers]


async def parked(sidecar, count, table="t"):
    async def seen():
        status = await sidecar.status(table)
        return status["state"], status["backlog_rows"], status["dead_letters"]

    await eventually(seen, ("parked", 0, count))


async def returned(sidecar, database, count, table="t"):
    async def seen():
        status = await sidecar.status(table)
        return status["state"], status["backlog_rows"], status["dead_letters"], status["replay"]

    await eventually(seen, ("ok", 0, 0, None))
    assert await database.column(table) == list(range(count))


@pytest.mark.parametrize("fault", ["read_only", "too_many_parts", "missing", "view"])
async def test_rows_are_parked_and_return(start, database, fault):
    """Whatever broke the table, its rows return once each when it heals, though no new row comes."""
    await database.create("t")
    sidecar = await start()
    await sidecar.ingest("t", rows([0]), wait=True)
    await database.break_table("t", fault)
    await sidecar.ingest("t", rows(range(1, 10)))
    await parked(sidecar, 9)
    await sidecar.ingest("t", rows(range(10, 20)))
    await parked(sidecar, 19)
    assert {letter["reason"] for letter in await sidecar.dead_letters()} == {"parked"}
    await database.heal("t")
    await returned(sidecar, database, 20)


async def test_a_failing_view_stays_parked(start, database, asked):
    """An empty probe passes a failing view, which must not be taken for healing."""
    await database.create("t")
    await database.break_table("t", "view")
    sidecar = await start()
    await sidecar.ingest("t", rows(range(5)))
    await parked(sidecar, 5)
    await asked.again("t", 5)
    assert await sidecar.metric("sidecar_rows_replayed_total") == 0
    assert await sidecar.field("t", "state") == "parked"


async def test_a_reply_lost_just_before_the_table_broke(start, database, proxy):
    """A batch that ClickHouse took unacknowledged is parked, returns with later rows, and is not repeated."""
    await database.create("t")
    sidecar = await start(clickhouse={"url": proxy.url, "settings": NO_QUERY_LOG})
    proxy.lose_replies(when=lambda exchange: writes_rows(exchange) and not proxy.hang())
    await sidecar.ingest("t", rows(range(10)))
    await eventually(lambda: proxy.lost)
    await database.break_table("t")
    proxy.release()
    await sidecar.ingest("t", rows(range(10, 15)))
    await parked(sidecar, 15)
    assert await database.count("t") == 10
    await database.heal("t")
    await returned(sidecar, database, 15)


async def test_a_batch_in_doubt_returns_from_the_store(start_sidecar, database, proxy):
    """Its token survives the dead-letter table and a restart, so rows already written are not repeated."""
    await database.create("t")
    sidecar = await start_sidecar(
        defaults=True,
        clickhouse={"url": proxy.url, "settings": NO_QUERY_LOG},
        plugins={"parking": {"after": "50ms"}},
    )
    proxy.lose_replies(when=lambda exchange: writes_rows(exchange) and not proxy.hang())
    await sidecar.ingest("t", rows(range(10)))
    await eventually(lambda: proxy.lost)
    await database.break_table("t")
    proxy.release()
    await sidecar.ingest("t", rows(range(10, 15)))
    await parked(sidecar, 15)
    await eventually(lambda: sidecar.metric("sidecar_budget_used_bytes"), 0)
    await sidecar.stop()
    await database.heal("t")
    await sidecar.start()
    await returned(sidecar, database, 15)


async def test_rows_return_after_a_restart(start, database):
    """A table that healed while the sidecar was down gets its rows at the next start."""
    await database.create("t")
    await database.break_table("t")
    sidecar = await start()
    await sidecar.ingest("t", rows(range(10)))
    await parked(sidecar, 10)
    await sidecar.stop()
    await database.heal("t")
    await sidecar.start()
    await returned(sidecar, database, 10)


async def test_the_clock_survives_a_restart(start, database, asked):
    """A sidecar that keeps restarting still reaches `after`."""
    await database.create("t")
    await database.break_table("t")
    sidecar = await start({"after": "1h"})
    await sidecar.ingest("t", rows([0]))
    await asked.again("t")
    await sidecar.stop()
    before, asked.events = asked.events[-1], []
    await sidecar.start()
    after = (await eventually(lambda: asked.events))[0]
    assert after.open_for > before.open_for
    assert await sidecar.field("t", "state") == "backoff"


async def test_the_return_can_be_switched_off(start, database):
    """Parked rows then stay dead letters while new rows flow, until they are replayed."""
    await database.create("t")
    await database.break_table("t")
    sidecar = await start({"return_when_healed": False})
    await sidecar.ingest("t", rows(range(10)))
    await parked(sidecar, 10)
    await database.heal("t")
    await eventually(lambda: sidecar.field("t", "state"), "ok")
    await sidecar.ingest("t", rows([10]), wait=True)
    assert (await database.column("t"), await sidecar.field("t", "dead_letters")) == ([10], 10)
    await sidecar.ops("POST", "dlq/replay", table="t")
    await returned(sidecar, database, 11)


async def test_limits_by_table(start, database, asked):
    """Only the table with a short limit is parked; nor is one that is exempt or has no dead letters."""
    limits = {
        "t": {"after": "50ms"},
        f"{database.name}.exempt": {"after": "50ms", "enabled": False},
        "bare": {"after": "50ms"},
    }
    sidecar = await start(
        {"after": "1h", "tables": limits}, tables={"bare": {"dead_letters": {"enabled": False}}}
    )
    for table in ("t", "patient", "exempt", "bare"):
        await database.create(table)
        await database.break_table(table)
        await sidecar.ingest(table, rows([0]))
    await parked(sidecar, 1)
    for table in ("patient", "exempt", "bare"):
        await asked.again(table)
        status = await sidecar.status(table)
        assert (status["state"], status["backlog_rows"], status["dead_letters"]) == ("backoff", 1, 0)


async def test_a_bad_table_name_stops_the_start(start):
    """The message names the setting."""
    with pytest.raises(UserError, match=r"plugins\.parking: tables: '\.t' is not a table name"):
        await start({"tables": {".t": {}}})


async def test_a_server_outage_parks_nothing(start, database, proxy, asked):
    """However long it lasts, the rows wait in their lane."""
    await database.create("t")
    sidecar = await start(clickhouse={"url": proxy.url})
    await sidecar.ingest("t", rows([0]), wait=True)
    await proxy.stop()
    await sidecar.ingest("t", rows([1]))
    await asked.again("t")
    status = await sidecar.status("t")
    assert (status["state"], status["scope"], status["dead_letters"]) == ("backoff", "server", 0)


def noise(numbers, generator):
    return [{"n": n, "s": generator.randbytes(500).hex()} for n in numbers]


async def test_writers_get_no_503(start, database):
    """A parked table takes several times what its buffer could hold."""
    await database.create("t", "n UInt64, s String")
    await database.break_table("t")
    sidecar, generator = await start(queue={"max_bytes": "64KiB"}), random.Random(1)
    for sent in range(0, 300, 30):
        await sidecar.ingest("t", noise(range(sent, sent + 30), generator))
        await parked(sidecar, sent + 30)
    await database.heal("t")
    await returned(sidecar, database, 300)


@pytest.mark.parametrize("when_full", ["hold", "drop_oldest"])
async def test_full_dead_letters_lose_nothing(start, database, asked, when_full):
    """What does not fit stays in the lane, and nothing parked is dropped for it."""
    await database.create("t", "n UInt64, s String")
    await database.break_table("t")
    sidecar = await start(dead_letters={"max_bytes": "32KiB", "when_full": when_full})
    await sidecar.ingest("t", noise(range(100), random.Random(2)))
    await eventually(lambda: sidecar.field("t", "dead_letters"))
    await asked.again("t")
    status = await sidecar.status("t")
    assert status["backlog_rows"] and status["dead_letters"] < 100
    await database.heal("t")
    await returned(sidecar, database, 100)


async def test_a_keeper_outage(start, asked, tmp_path):
    """A real 242 waits for `read_only_after`, and is parked only once no other table has it."""
    config = f"<clickhouse>{KEEPER}</clickhouse>"
    async with own_engine(tmp_path, "default", config=config) as (
        server,
        database,
    ):
        login = {"url": server.url, "database": "default", "settings": {"insert_keeper_max_retries": 0}}
        sidecar = await start(clickhouse=login)
        for table in "tu":
            engine = f"ReplicatedMergeTree('/{table}', 'r')"
            await database.query(f"CREATE TABLE {table} (n UInt64) ENGINE = {engine} ORDER BY n")
            await sidecar.ingest(table, rows([0]))
            await asked.again(table)
            assert (await sidecar.field(table, "code"), await sidecar.field(table, "state")) == (
                242,
                "backoff",
            )

        await sidecar.reload(plugins={"parking": {"read_only_after": "50ms"}})
        await asked.again("t")
        assert [await sidecar.field(table, "state") for table in "tu"] == ["backoff", "backoff"]

        await sidecar.ops("POST", "pause", table="u")
        await parked(sidecar, 1)
        await sidecar.stop()
