"""The first row with an id lands, and no row is dropped unless its twin is in the table."""

import asyncio
import random
import struct
import time
import types
import uuid

import msgspec
import pytest

from sidecar.clickhouse.inserts import Inserter
from sidecar.delivery import binary
from sidecar.formats.compression import compress
from sidecar.intake import group_commit
from sidecar.lanes import ids
from sidecar.model import ClickHouseError, Failure, Kind, Shape
from sidecar.settings.convert import SettingsError, convert
from sidecar.settings.types import TableSettings
from sidecar.testing import eventually
from tests.api.protocol.support import fate, send
from tests.delivery.support import (
    CHECKED,
    ParkAtOnce,
    drained,
    lane_of,
    lines,
    numbers_in,
    order,
    parquet,
    replay,
    store,
    stuck,
    tokens_sent,
)
from tests.servers import Login, own_engine, users


@pytest.fixture
def start(start_sidecar, database):
    async def start(columns=CHECKED, dedupe=None, database=database, check_views=True, **sections):
        if columns:
            await database.create("t", columns)
        table = {"dedupe": dedupe or {"key": "n"}, "check_views": check_views}
        return await start_sidecar(tables={f"{database.name}.t": table}, **sections)

    return start


async def deliver(sidecar, *requests):
    """Each request is a format and a body. They form one batch."""
    await order(sidecar, "pause", table="t")
    for name, body in requests:
        assert fate(await send(sidecar, f"INSERT INTO t FORMAT {name}", body)) == "buffered"
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")


def as_json(numbers, **bad):
    return "JSONEachRow", lines(numbers, **bad)


def as_binary(numbers, refused=()):
    return "RowBinary", b"".join(struct.pack("<Q?", n, n not in refused) for n in numbers)


def as_native(numbers, refused=()):
    values = struct.pack(f"<{len(numbers)}Q", *numbers), bytes(n not in refused for n in numbers)
    return "Native", b"\x02%c\x01n\x06UInt64%b\x02ok\x04Bool%b" % (len(numbers), *values)


async def test_across_formats_entrances_restarts_and_sidecars(start, database):
    sidecar = await start()
    await sidecar.ingest("t", [{"n": 1}, {"n": 2}, {"n": 1}], wait=True)
    await deliver(
        sidecar, ("CSV", b'"2",1\n3,1\n'), ("Values", b"(3,1),(4,1)"), as_binary([4, 5]), as_binary([5, 1])
    )
    await sidecar.restart()
    await deliver(sidecar, ("JSONEachRow", b'{"n":"5"}\n{"n":6}'))
    other = await start(None)
    await sidecar.stop()
    await deliver(other, as_json([6, 7, 1]), as_json([2]))
    assert await database.column("t") == [1, 2, 3, 4, 5, 6, 7]
    status = await other.status("t")
    assert (status["delivered_total"], status["deduplicated_total"], status["condition"]) == (7, 10, "ok")
    assert await other.metric("sidecar_rows_deduplicated_total") == 3


@pytest.mark.parametrize(
    "bad", [as_json([1, 2], refused={1}), as_binary([1, 2], refused={1})], ids=["JSON", "RowBinary"]
)
async def test_a_dead_letter_uses_up_no_id(start, database, bad):
    sidecar = await start()
    await deliver(sidecar, bad, as_json([3], unparsable={3}), as_json([1, 2, 3]))
    assert (await database.column("t"), len(await sidecar.dead_letters())) == ([1, 2, 3], 2)
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")
    await replay(sidecar, "t")
    assert (await database.column("t"), numbers_in(await sidecar.dead_letters())) == ([1, 2, 3], [3])


async def test_a_refused_request_uses_up_no_id(start, database):
    sidecar = await start()
    assert (await sidecar.post("t", [{"n": 1, "ok": "no"}])).status == 400
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    assert await database.column("t") == [1]


async def test_a_retried_batch_is_the_same_batch(start, database, proxy):
    sidecar = await start(clickhouse={"url": proxy.url})
    await deliver(sidecar, as_json([1]))
    proxy.lose_replies(2)
    await deliver(sidecar, as_json([1, 2, 2, 3]))
    await deliver(sidecar, as_json([3, 4]))
    assert await database.column("t") == [1, 2, 3, 4]
    assert len(tokens_sent(proxy)) == 5 and len(set(tokens_sent(proxy)[1:4])) == 1


async def test_no_row_overtakes_a_batch_that_may_have_landed(start, database):
    """A failing view leaves its rows in the source. Were they parked, later twins would land before them."""
    sidecar = await start(with_plugins={"park": ParkAtOnce}, check_views=False)
    await database.break_table("t", "view")
    await sidecar.ingest("t", [{"n": 1}])
    await stuck(sidecar, "t", attempts=3)
    await sidecar.ingest("t", [{"n": 1}, {"n": 2}])
    assert (await sidecar.field("t", "state"), await sidecar.dead_letters()) == ("backoff", [])
    await database.heal("t")
    await drained(sidecar, "t")
    assert await database.column("t") == [1, 2]


UUID = str(uuid.UUID(int=0xABC))


@pytest.mark.parametrize(
    ("column", "values", "landed"),
    [
        ("UInt64", [0, 0, None, None, ..., ...], 5),
        ("String", ["a", "a", "A", "a ", "", "", ..., ...], 7),
        ("LowCardinality(Nullable(String))", ["a", "a", None, None], 3),
        ("UUID", [UUID, UUID.upper(), str(uuid.UUID(int=0)), str(uuid.UUID(int=0))], 3),
        ("UUID DEFAULT generateUUIDv4()", [UUID, UUID, ..., ...], 3),
        ("String DEFAULT 'none'", ["a", "a", ..., ...], 3),
        ("Tuple(UInt8, String)", [[1, "a"], [1, "a"], [1, "b"], ..., ...], 4),
    ],
)
async def test_a_row_without_a_key_lands(start, database, column, values, landed):
    sidecar = await start(f"x UInt8, n {column}")
    await sidecar.ingest(
        "t", [{"x": 1} if v is ... else {"n": v} for v in values if v is not None], wait=True
    )
    await deliver(sidecar, *(("JSONEachRow", b'{"x":%d,"n":null}' % x) for x in range(values.count(None))))
    assert await database.count("t") == landed


async def test_an_insert_that_leaves_the_key_out(start, database):
    sidecar = await start()
    await send(sidecar, "INSERT INTO t (ok) VALUES (1),(1)")
    await deliver(sidecar, ("CSVWithNames", b"ok\n1\n1\n"), as_binary([0, 0]))
    assert await database.count("t") == 6


async def test_an_empty_key_is_not_the_id_0(start, database):
    """ClickHouse reads empty text as 0 for a number, which would make twins of all such rows."""
    sidecar = await start(dedupe={"key": "n", "body": False})
    empty = [("TSV", b"\t1\n"), ("CSV", b'"",1\n'), ("JSONEachRow", b'{"n":""}\n')]
    await deliver(sidecar, *empty, *empty, as_json([0, 0]))
    assert (await database.count("t"), await sidecar.field("t", "deduplicated_total")) == (7, 1)


async def test_ids_of_another_key_drop_no_row(start, database):
    sidecar = await start("n UInt64, m UInt64")
    await deliver(sidecar, ("CSV", b"1,2\n"))
    await sidecar.reload(tables={f"{database.name}.t": {"dedupe": {"key": "m"}}})
    await deliver(sidecar, ("CSV", b"3,1\n4,1\n"))
    assert await database.column("t") == [1, 3]


async def test_more_native_blocks_than_can_be_read_at_once(start, database, monkeypatch):
    """As in the backlog after an outage, which is when producers resend."""
    monkeypatch.setattr(binary, "MAX_BODIES", 2)
    sidecar = await start()
    await deliver(sidecar, *(as_native([n, n + 1]) for n in range(1, 6)))
    assert await database.column("t") == [1, 2, 3, 4, 5, 6]


async def test_keys_that_are_read_in_several_queries(start, database, monkeypatch):
    """Each query gets the header, and a repeat is found whichever query its twin was in."""
    monkeypatch.setattr("sidecar.delivery.rows.WINDOW_BYTES", 10)
    sidecar = await start()
    await deliver(sidecar, ("CSVWithNames", b"ok,n\n" + b"".join(b"1,%d\n" % (n % 7) for n in range(20))))
    assert await database.column("t") == list(range(7))


async def test_rows_that_are_checked_at_delivery(start, database):
    sidecar = await start()
    await store(sidecar, "t", lines([1, 2, 3, 1, 2], unparsable={3}), check=())
    await drained(sidecar, "t")
    assert (await database.column("t"), await sidecar.field("t", "dedupe_warning")) == ([1, 2], None)


async def test_the_window(start, database, monkeypatch):
    """It is measured between times of receipt, from the newest row that landed."""
    sidecar, now = await start(dedupe={"key": "n", "body": False}), time.time()
    for minutes in (-130, -80, -65, -30, 0, -200, 1):
        clock = types.SimpleNamespace(time=lambda at=now + 60 * minutes: at, monotonic=time.monotonic)
        monkeypatch.setattr(group_commit, "time", clock)
        await deliver(sidecar, ("CSV", b"1,1\n"))
    assert (await database.count("t"), await sidecar.field("t", "condition")) == (4, "ok")


async def test_past_the_limit_the_window_shortens(start, database):
    sidecar = await start(dedupe={"key": "n", "max_ids": 4})
    await deliver(sidecar, as_json([1, 2, 3]))
    assert await sidecar.field("t", "dedupe_warning") is None
    await deliver(sidecar, as_json([4, 5, 6]))
    status = (await sidecar.ops("GET", "status")).json
    assert status["health"] == {"level": "warning", "summary": "1 table not fully deduplicated"}
    assert "the window has shortened" in status["tables"][0]["dedupe_warning"]
    await sidecar.restart()
    await deliver(sidecar, as_json([1, 6]))
    assert await database.column("t") == [1, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("more", "words"), [("", "is no column"), (", id UInt64 MATERIALIZED n", "is MATERIALIZED")]
)
async def test_a_key_that_no_row_can_have(start, database, more, words):
    sidecar = await start(f"n UInt64, ok Bool{more}", dedupe={"key": "id"})
    await deliver(sidecar, as_json([1, 1]))
    assert await database.column("t") == [1, 1]
    assert f"'id', {words}" in await sidecar.field("t", "dedupe_warning")


async def test_without_the_grant_to_read_keys(start, tmp_path):
    logins = users(app=Login("pw", ["GRANT INSERT ON d.*"]))
    async with own_engine(tmp_path, "d", users=logins) as (engine, database):
        login = {"url": engine.url, "database": "d", "user": "app", "password": "pw"}
        sidecar = await start(database=database, clickhouse=login)
        await store(sidecar, "t", lines([1, 1]))
        await eventually(lambda: database.column("t"), [1, 1])
        assert "GRANT CREATE TEMPORARY TABLE" in await eventually(
            lambda: sidecar.field("t", "dedupe_warning")
        )
        await sidecar.stop()


async def test_an_identical_request_is_a_retry(start, database):
    """Equal rows that are not the same request all land, and so does the retry of a row that was refused."""
    sidecar = await start(dedupe={"body": True})
    twice, mixed, packed = as_json([1, 1]), as_json([2, 3], refused={3}), as_binary([4, 5])
    await deliver(sidecar, twice, as_json([1]), twice, mixed, packed, packed)
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")
    await sidecar.restart()
    await deliver(sidecar, twice, mixed, packed, as_binary([4]))
    assert await database.column("t") == [1, 1, 1, 2, 3, 4, 4, 5]
    assert await sidecar.field("t", "deduplicated_total") == 9


async def test_a_bad_row_in_a_native_block_changes_no_other_blocks_id(start, database):
    """A retry beside the bad block is still dropped, and an equal block is no retry."""
    sidecar, good, (_, bad) = await start(dedupe={"body": True}), as_native([1]), as_native([2, 3], {3})
    await deliver(sidecar, good)
    await deliver(sidecar, good, ("Native", bad + bad), ("Native", bad))
    await deliver(sidecar, ("Native", bad))
    assert await database.column("t") == [1, 2, 2, 2]


@pytest.fixture
async def refusing_view(database):
    """It refuses a row that is not `ok`, with a code that the sidecar does not know to blame a row."""
    await database.query("CREATE TABLE t (n UInt64, ok Bool) ENGINE = Null")
    await database.create("out")
    await database.query("CREATE MATERIALIZED VIEW v TO out AS SELECT n FROM t WHERE NOT throwIf(NOT ok)")


async def test_an_unknown_code_changes_no_other_blocks_id(start, database, refusing_view):
    """Neither a retry beside the bad block lands, nor the later retry of a block that was beside it."""
    sidecar, first, second = await start(None, {"body": True}), as_native([1]), as_native([4, 5])
    await deliver(sidecar, first)
    await deliver(sidecar, as_native([3], {3}), first, second)
    await deliver(sidecar, second)
    assert await database.column("out") == [1, 4, 5]
    assert numbers_in(await sidecar.dead_letters(code=395)) == [3]


async def test_another_token_makes_another_request(start, database):
    """ClickHouse takes both as well."""
    sidecar = await start(dedupe={"body": True})
    for token in "aba":
        await send(sidecar, f"INSERT INTO t SETTINGS insert_deduplication_token='{token}' FORMAT CSV", b"1,1")
    await drained(sidecar, "t")
    assert await database.column("t") == [1, 1]


async def test_requests_that_come_together_are_told_apart(start, database):
    sidecar = await start(dedupe={"body": True})
    await asyncio.gather(*(sidecar.ingest("t", [{"n": n % 10}]) for n in range(100)))
    await drained(sidecar, "t")
    assert await database.column("t") == list(range(10))


async def test_bodies_still_share_an_insert(start, database):
    """A body that is left out does not come between the others."""
    sidecar = await start(dedupe={"body": True})
    await deliver(sidecar, *(("Parquet", parquet(n=[n % 20])) for n in range(30)))
    await deliver(sidecar, *(as_binary([n % 20 + 20]) for n in range(30)), ("Parquet", parquet(n=[3])))
    assert (await database.column("t"), await database.parts_written("t")) == (list(range(40)), 2)


async def test_a_request_that_takes_several_inserts_has_one_id(start, database):
    await database.create("t", CHECKED, clauses="PARTITION BY n ORDER BY n")
    limit = {"settings": {"max_partitions_per_insert_block": 2}}
    sidecar = await start(None, {"body": True, "max_ids": 1}, clickhouse=limit)
    for _ in range(2):
        await deliver(sidecar, as_json(range(6)))
    assert (await database.count("t"), await sidecar.field("t", "dedupe_warning")) == (6, None)


async def test_ids_of_bodies_that_release_0_2_0_stored(start, database):
    """It kept an id for each row of a request, in a stream with another subject."""
    sidecar = await start(dedupe={"body": True})
    namespace, lane = sidecar.app.context.namespace, lane_of(sidecar, "t")
    request = ids.id_of(
        repr(Shape("CSV", settings=(("input_format_csv_detect_header", "0"),))).encode()
        + compress(b"1,1\n2,1\n")
    )
    subject = f"sidecar-ids.{namespace.name}.{lane.id}"
    await namespace.jetstream.create(
        {"name": f"sidecar-ids_{namespace.name}_{lane.id}", "subjects": [subject], "allow_direct": True}
    )
    block = [1, "token", [[time.time(), ids.id_of(request + b"0") + ids.id_of(request + b"1")]]]
    await namespace.jetstream.publish([(subject, msgspec.msgpack.encode(block))], first={}, last={})
    await database.query("INSERT INTO t VALUES (1, 1), (2, 1)")
    for body in (b"1,1\n2,1\n", b"3,1\n", b"3,1\n"):
        await send(sidecar, "INSERT INTO t FORMAT CSV", body, wait_for_async_insert=1)
    assert await database.column("t") == [1, 2, 3]


@pytest.mark.parametrize("dedupe", [{"key": "n"}, {"body": True}], ids=["key", "body"])
@pytest.mark.parametrize(
    "statement", ["TRUNCATE TABLE t", "DELETE FROM t WHERE n < 3", "ALTER TABLE t DELETE WHERE n < 3"]
)
async def test_deleted_rows_can_be_loaded_again(start, database, dedupe, statement):
    """Whichever sidecar the statement goes through, and they are deduplicated again afterwards."""
    sidecar = await start(dedupe=dedupe)
    await deliver(sidecar, as_json([1, 2]))
    if "TRUNCATE" not in statement:
        await deliver(sidecar, as_json([3]))
    other = await start(None, dedupe, server={"role": "ingest"})
    assert (await send(other, body=statement.encode(), mutations_sync=1)).status == 200
    for _ in range(2):
        await deliver(sidecar, as_json([1, 2]))
    assert [n for n in await database.column("t") if n < 3] == [1, 2]


@pytest.mark.parametrize("dedupe", [{"key": "n"}, {"body": True}], ids=["key", "body"])
@pytest.mark.parametrize("statement", ["TRUNCATE TABLE t", "EXCHANGE TABLES t AND other"])
async def test_a_table_that_is_emptied_or_replaced_around_the_sidecar(start, database, dedupe, statement):
    """Also when other rows come first, so that it is no longer empty."""
    sidecar = await start(dedupe=dedupe)
    await database.create("other", CHECKED)
    await database.query("INSERT INTO other VALUES (9, 1)")
    await deliver(sidecar, as_json([1, 2]))
    await database.query(statement)
    await deliver(sidecar, as_json([3]))
    await sidecar.restart()
    for _ in range(2):
        await deliver(sidecar, as_json([1, 2]))
    assert [n for n in await database.column("t") if n < 9] == [1, 2, 3]


async def test_a_passing_error_lets_no_repeat_land(start, database, monkeypatch):
    sidecar, query, errors = await start(), Inserter.query, [Failure(Kind.TOO_BIG, 241, "memory")]
    await deliver(sidecar, as_json([1, 2]))

    async def short_of_memory_once(*arguments, **options):
        if errors:
            raise ClickHouseError(errors.pop())
        return await query(*arguments, **options)

    monkeypatch.setattr(Inserter, "query", short_of_memory_once)
    await deliver(sidecar, as_json([2, 1, 3]))
    assert (await database.column("t"), errors) == ([1, 2, 3], [])


async def test_against_a_model(start, database):
    """Whatever the formats and the bad rows, each id that has a good row is in the table once."""
    sidecar, dice, good = await start(), random.Random(16), set()
    for _ in range(4):
        requests = []
        for _ in range(6):
            numbers = dice.choices(range(1, 60), k=dice.randint(1, 6))
            refused = {n for n in numbers if dice.random() < 0.15}
            requests.append(dice.choice([as_json, as_binary])(numbers, refused=refused))
            good |= set(numbers) - refused
        await deliver(sidecar, *requests)
        assert await database.column("t") == sorted(good)


async def test_ids_go_with_a_retired_table(start, database):
    """So a table that was emptied can be loaded again."""
    sidecar = await start()
    await deliver(sidecar, as_json([1]))
    namespace = sidecar.app.context.namespace
    name = ids.stream_name(namespace.name, next(iter(namespace.lanes.values())).id, ids.IdKind.DEDUPE)
    assert (await namespace.jetstream.info(name)).state.messages == 1
    await order(sidecar, "retire", table="t")
    assert await namespace.jetstream.info(name) is None
    await database.query("TRUNCATE TABLE t")
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    assert await database.column("t") == [1]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"dedupe": {}}, "needs one of key"),
        ({"dedupe": {"key": "n", "body": True}}, "not both"),
        ({"dedupe": {"key": "n", "window": "0s"}}, "window"),
        ({"dedupe": {"key": "n", "windw": "1h"}}, "windw"),
        ({"dedupe": {"key": "n"}, "buffer": False}, "bypass dedupe"),
    ],
)
def test_settings_that_cannot_work(section, words):
    with pytest.raises(SettingsError, match=words):
        convert(section, TableSettings, "tables.t")
