"""A default that reads the clock gets the time at which its row was accepted."""

import itertools
import math
import time

import pytest

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.clock import at_moment, reads_clock
from sidecar.clickhouse.describe import describe
from sidecar.delivery import times
from sidecar.lanes import transitions
from sidecar.model import Column, Table
from sidecar.settings.types import ClickHouseSettings
from sidecar.testing import eventually
from sidecar.testing.engines import own_engine
from sidecar.testing.proxy import writes_rows
from tests.api.protocol.support import HOLD, fate, run, send
from tests.delivery.support import NO_RETRY, ParkAtOnce, drained, order, replay, returned, stuck
from tests.servers import needs_json

FINE = "n UInt32, at DateTime64(6) DEFAULT now64(6)"
MICROS = "toUnixTimestamp64Micro(assumeNotNull(at)) / 1e6"
TEXT = {
    "FORMAT JSONEachRow": '{"n":%d}\n{"n":%d,"at":null}\n',
    "FORMAT CSV": "%d,\n%d,\\N\n",
    "FORMAT TSVWithNames": "n\n%d\n%d\n",
    "(n) VALUES": "(%d),(%d)",
    "VALUES": "(%d,NULL),(%d,NULL)",
    "FORMAT TSKV": "n=%d\nn=%d\n",
}
BINARY = ["(n) FORMAT RowBinary", "(n) FORMAT Native", "FORMAT Native", "FORMAT Parquet", "(n) FORMAT Arrow"]


class Requests:
    """Sends pairs of rows, and knows between which two moments each was accepted."""

    def __init__(self, sidecar, database):
        self.sidecar, self.database = sidecar, database
        self.moments = []

    async def send(self, statement="(n) VALUES"):
        n = len(self.moments)
        if statement in BINARY:
            select = f"SELECT toUInt32({n} + number) AS n FROM numbers(2) FORMAT {statement.split()[-1]}"
            body = (await send(self.sidecar, select, url=self.database.url)).body
        else:
            body = (TEXT.get(statement, '{"n":%d}\n{"n":%d}\n') % (n, n + 1)).encode()
        before = time.time()
        if statement == "ingest":
            await self.sidecar.ingest("t", body)
        else:
            assert fate(await send(self.sidecar, f"INSERT INTO t {statement}", body)) == "buffered"
        self.moments += [(before, time.time())] * 2

    async def assert_times(self, table="t", value=MICROS):
        rows = await self.database.query(f"SELECT n, {value} AS seconds FROM {table} ORDER BY n")
        assert [row["n"] for row in rows] == list(range(len(self.moments)))
        wrong = [row for row, (a, b) in zip(rows, self.moments, strict=True) if not a <= row["seconds"] <= b]
        assert not wrong


@pytest.fixture
def requests(start_sidecar, database):
    async def start(columns=FINE, **sections):
        await database.create("t", columns)
        return Requests(await start_sidecar(**{"batch": HOLD} | sections), database)

    return start


async def test_every_format_gets_the_time_of_its_request(requests):
    sent = await requests()
    for statement in [*TEXT, *BINARY, "ingest"] * 2:
        await sent.send(statement)
    await order(sent.sidecar, "flush", table="t")
    await sent.assert_times()


@pytest.mark.parametrize(
    "columns",
    [
        "n UInt32, at DateTime64(6) MATERIALIZED now64(6)",
        "n UInt32, at Nullable(DateTime64(6)) DEFAULT now64(6, 'Asia/Tokyo')",
        "n UInt32, tags Array(String) DEFAULT ['new'], at DateTime64(6) DEFAULT now64(6)",
        "n UInt32, e DateTime64(6) EPHEMERAL now64(6), at DateTime64(6) DEFAULT e",
        "n UInt32, a DateTime64(6) ALIAS now64(6), at DateTime64(6) DEFAULT a, d Dynamic",
    ],
    ids=["materialized", "nullable", "beside an array", "by an ephemeral", "by an alias, with rows apart"],
)
async def test_every_kind_of_column_gets_it(start_sidecar, database, columns):
    await database.query(
        f"CREATE TABLE t ({columns}) ENGINE MergeTree ORDER BY n", allow_experimental_dynamic_type=1
    )
    sent = Requests(await start_sidecar(batch=HOLD), database)
    for statement in ["ingest", "FORMAT TSVWithNames", "(n) VALUES"] * 2:
        await sent.send(statement)
    await order(sent.sidecar, "flush", table="t")
    await sent.assert_times()


async def test_sent_values_and_other_defaults_stay_as_they_are(requests, database):
    columns = (
        f"{FINE}, day Date DEFAULT toDate(at), s LowCardinality(String) DEFAULT 'none', id UUID MATERIALIZED "
        "generateUUIDv4(), key String MATERIALIZED concat(toString(today()), toString(id))"
    )
    sent = await requests(columns)
    body = b'{"n":1,"at":"2020-02-03 04:05:06.5","s":""}\n{"n":2,"day":"2001-01-01"}'
    assert fate(await send(sent.sidecar, "INSERT INTO t FORMAT JSONEachRow", body)) == "buffered"
    await order(sent.sidecar, "flush", table="t")
    rows = await database.column("t", "toString((n, at < '2021-01-01', day, s, endsWith(key, toString(id))))")
    assert rows == ["(1,1,'2020-02-03','',1)", "(2,0,'2001-01-01','none',1)"]


async def test_requests_in_turn_get_different_milliseconds_and_share_a_part(requests, database):
    sent = await requests("n UInt32, at DateTime64(3) DEFAULT now64()")
    for n in range(40):
        await run(sent.sidecar, f"INSERT INTO t (n) VALUES ({n})")
    await order(sent.sidecar, "flush", table="t")
    moments = [row["at"] for row in await database.query("SELECT at FROM t ORDER BY n")]
    assert all(a < b for a, b in itertools.pairwise(moments))
    assert (len(moments), await database.parts_written("t")) == (40, 1)


@pytest.mark.parametrize(
    ("prompt", "quarter_hour", "setting", "is_plain"),
    [
        (3600, math.inf, "accepted", True),
        (0, math.inf, "accepted", False),
        (3600, 1e-6, "accepted", False),
        (0, math.inf, "delivered", True),
    ],
    ids=["prompt", "late", "in another hour", "late, with the time of delivery"],
)
async def test_whole_seconds_need_a_select_only_when_late(
    requests, proxy, monkeypatch, prompt, quarter_hour, setting, is_plain
):
    monkeypatch.setattr(times, "PROMPT_SECONDS", prompt)
    monkeypatch.setattr(times, "QUARTER_HOUR", quarter_hour)
    sections = {"clickhouse": {"url": proxy.url}, "tables": {"t": {"default_time": setting}}}
    sent = await requests("n UInt32, at DateTime DEFAULT now()", **sections)
    await sent.send()
    await order(sent.sidecar, "flush", table="t")
    (insert,) = filter(writes_rows, proxy.requests)
    assert ("SELECT" not in insert.query) == is_plain


async def test_parked_and_replayed_rows_keep_their_time(requests, database):
    columns = f"{FINE}, CONSTRAINT allowed CHECK n != 3"
    sent = await requests(columns, batch={}, with_plugins={"park": ParkAtOnce})
    await sent.send()
    await drained(sent.sidecar, "t")
    await database.break_table("t")
    for statement in ("FORMAT Parquet", "FORMAT CSV", "FORMAT CSV"):
        await sent.send(statement)
    await eventually(lambda: sent.sidecar.field("t", "parked_rows"), 6)
    await database.heal("t")
    await returned(sent.sidecar, "t")
    await database.query("ALTER TABLE t DROP CONSTRAINT allowed")
    assert await replay(sent.sidecar, "t") == 1
    await sent.assert_times()


async def test_rows_that_are_cast_keep_their_time(requests, database):
    sent = await requests("n UInt32, at DateTime64(6) MATERIALIZED now64(6)")
    await sent.send()
    await order(sent.sidecar, "flush", table="t")
    for _ in range(2):
        await sent.send()
    await order(sent.sidecar, "pause", table="t")
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16")
    await order(sent.sidecar, "resume", table="t")
    await order(sent.sidecar, "flush", table="t")
    await sent.assert_times()


async def test_a_view_is_tried_on_the_times_that_it_will_get(requests, database):
    sent = await requests()
    await sent.send()
    await database.create("copy", "n UInt32, at DateTime64(6)")
    select = f"SELECT n, at FROM t WHERE NOT throwIf({MICROS} > {time.time()})"
    await database.query(f"CREATE MATERIALIZED VIEW v TO copy AS {select}")
    await order(sent.sidecar, "flush", table="t")
    await sent.assert_times("copy")


@pytest.mark.parametrize("statement", ["FORMAT JSONEachRow", "VALUES", "FORMAT Native"])
@pytest.mark.parametrize("first", ["prompt", "late"])
async def test_a_retry_is_dropped_whatever_form_it_takes(
    requests, database, proxy, monkeypatch, statement, first
):
    monkeypatch.setattr(times, "PROMPT_SECONDS", 3600 if first == "prompt" else 0)
    sent = await requests(
        "n UInt32, at DateTime DEFAULT now()", clickhouse={"url": proxy.url}, backoff=NO_RETRY
    )
    await sent.send(statement)
    await sent.send(statement)
    proxy.lose_replies(when=lambda request: "insert_deduplication_token" in request.params)
    await send(sent.sidecar, "SELECT count() FROM t")
    await eventually(lambda: proxy.lost, 1)
    await stuck(sent.sidecar, "t")
    monkeypatch.setattr(times, "PROMPT_SECONDS", 0)
    await order(sent.sidecar, "resume", table="t")
    await drained(sent.sidecar, "t")
    assert await database.column("t") == [0, 1, 2, 3]


async def test_an_attempt_that_an_older_release_left_in_doubt_goes_as_it_did(requests, proxy, monkeypatch):
    """It got the time of its delivery, and another time could take its token to another partition."""
    record = transitions.attempt_sent
    monkeypatch.setattr(transitions, "attempt_sent", lambda cursor, mark, sent: record(cursor, mark, None))
    sent = await requests(clickhouse={"url": proxy.url})
    await sent.send()
    proxy.lose_replies()
    await order(sent.sidecar, "flush", table="t")
    *_, retry = filter(writes_rows, proxy.requests)
    assert proxy.lost and "SELECT" not in retry.query
    assert await sent.database.column("t") == [0, 1]


async def test_rows_land_under_a_login_that_may_only_insert(start_sidecar, tmp_path, database):
    async with own_engine(tmp_path, database.name) as (engine, own):
        await own.create("t", FINE)
        await engine.regrant(f"GRANT INSERT, SELECT ON {own.name}.*")
        sidecar = await start_sidecar(clickhouse={"url": engine.url})
        await run(sidecar, "INSERT INTO t (n) VALUES (1)", "INSERT INTO t VALUES (2, NULL)")
        await eventually(lambda: own.column("t"), [1, 2])


@pytest.mark.parametrize("clock", ["", ", at DateTime64(6) MATERIALIZED now64(6)"], ids=["plain", "timed"])
async def test_a_session_timezone_gives_the_values_of_a_direct_insert(start_sidecar, database, clock):
    for table in ("t", "direct"):
        columns = f"n UInt8, ts DateTime, fine Array(DateTime64(3)), hour UInt8 DEFAULT toHour(ts){clock}"
        await database.create(table, columns)
    sidecar = await start_sidecar(batch=HOLD)
    for n, form in enumerate(["Parquet", "Parquet", "JSONEachRow", "CSVWithNames", "TSKV"]):
        select = f"SELECT {n} AS n, '2026-01-01 03:00:00' AS ts, [ts] AS fine FORMAT {form}"
        body = (await send(sidecar, select, url=database.url)).body
        for table, url in (("t", None), ("direct", database.url)):
            reply = await send(
                sidecar,
                f"INSERT INTO {table} FORMAT {form}",
                body,
                url=url,
                session_timezone="Asia/Tokyo",
                async_insert=0,
            )
            assert fate(reply) == ("passed" if url else "buffered")
    await order(sidecar, "flush", table="t")
    row = "toString(tuple(*))"
    assert await database.column("t", row) == await database.column("direct", row)


@needs_json
async def test_a_variant_of_times_takes_rows_under_a_session_timezone(requests, database):
    sent = await requests(f"{FINE}, v Variant(DateTime, String)")
    await send(
        sent.sidecar, "INSERT INTO t FORMAT JSONEachRow", b'{"n":1,"v":"x"}', session_timezone="Asia/Tokyo"
    )
    await order(sent.sidecar, "flush", table="t")
    assert await database.column("t", "toString(v)") == ["x"]


async def test_each_clock_function_gives_for_a_moment_what_it_gives_now(database):
    calls = [
        "now()",
        "now('Asia/Tokyo')",
        "now64()",
        "now64(6, 'UTC')",
        "today()",
        "yesterday()",
        "UTCTimestamp()",
    ]
    columns = at_moment([Column("c", "", "DEFAULT", call) for call in calls], "now64(6)")
    for call, column in zip(calls, columns, strict=True):
        same = f"toTypeName({call}) = toTypeName({column.default_expression}) AS same_type"
        gap = f"abs(toInt64({call}) - toInt64({column.default_expression})) <= 1 AS same_time"
        assert await database.query(f"SELECT {same}, {gap}") == [{"same_type": 1, "same_time": 1}], call
    assert reads_clock("CURRENT_TIMESTAMP")
    assert not reads_clock("concat('now()', `now`, today)")


async def test_check_names_what_reads_the_clock_behind_the_table(database):
    for table in ("t", "passed_on", "own_default"):
        await database.create(table, FINE)
    await database.query("CREATE MATERIALIZED VIEW a TO passed_on AS SELECT n, at FROM t")
    await database.query("CREATE MATERIALIZED VIEW b TO own_default AS SELECT n FROM t")
    await database.query("CREATE MATERIALIZED VIEW c TO passed_on AS SELECT n, now64(6) AS at FROM t")
    client = Client(ClickHouseSettings(database.url))
    definition, _ = await describe(client, Table(database.name, "t"))
    await client.close()
    named = sorted(x.message.split()[0] for x in definition.caveats() if "reads the clock" in x.message)
    assert named == [f"{database.name}.c", f"{database.name}.own_default"]
