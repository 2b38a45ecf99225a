"""The `Store` contract, on the real engine."""

import asyncio
import math
import random
import time

import pytest
from sidecar_dlq_clickhouse import rows, schema
from sidecar_dlq_clickhouse.conditions import naming

from sidecar.plugin import ClickHouseError, Selection, Shape
from sidecar.testing import eventually, writes_rows

ALL = Selection(tenant="default", table="db.t")
COLUMNS = ", ".join(f"{name} {kind}" for name, kind in schema.COLUMNS.items())
DAY = 86400


async def add(store, letters):
    await store.add(letters[0].tenant, letters[0].table, letters)


async def held(store, selection=ALL):
    return await store.page(selection, 100_000, 1 << 30)


async def test_every_field_comes_back(open_store, letter):
    """Whatever its text and bytes."""
    dice, now = random.Random(1), time.time()
    pieces = [*"\\\t\n\r\0'\"`{}%\x7f\ufeff\u2028é😀 a", "\\N", "\\x"]

    def text():
        return "".join(dice.choices(pieces, k=dice.randrange(6)))

    def shape():
        check = dice.choice([None, (), ((text(), text()),)])
        return Shape(text(), text(), dice.randbytes(9), ((text(), text()),), text(), check)

    tenant, table = "o'ne\\", "`a.b`.\t'\\{x:String}"
    letters = [
        letter(
            n,
            tenant=tenant,
            table=table,
            **{name: text() for name in ("id", "reason", "error", "sidecar", "doubt")},
            code=dice.randrange(1001),
            received_at=dice.choice([0.0, now * dice.uniform(0.5, 1)]),
            failed_at=now - dice.uniform(0, 80 * DAY),
            shape=shape(),
            payload=dice.choice([b"", b"\\N", bytes(range(256)), dice.randbytes(50)]),
            rows=dice.choice([1, 2**40]),
        )
        for n in range(300)
    ]
    await add(store := open_store(), letters)
    selection = Selection(tenant=tenant, table=table)
    assert await held(store, selection) == letters
    assert await store.count(selection) == {table: sum(x.rows for x in letters)}


async def test_times_select_as_in_nats(open_store, letter):
    """Even between neighbouring floats."""
    moments = [now := time.time(), after := math.nextafter(now, math.inf), math.nextafter(after, math.inf)]
    letters = [letter(n, failed_at=moment) for n, moment in enumerate(moments)]
    await add(store := open_store(), letters)
    for bound in ({name: moment} for name in ("since", "until") for moment in moments):
        selection = Selection(tenant="default", table="db.t", **bound)
        assert await held(store, selection) == list(filter(selection.matches, letters))


async def test_page_bounds(open_store, letter):
    """A page keeps within both, but always has a first letter."""
    letters = [letter(n, payload=b"x" * 10) for n in range(5)]
    await add(store := open_store(), letters)
    assert await store.page(ALL, 2, 1000) == letters[:2]
    assert await store.page(ALL, 5, 39) == letters[:3]
    assert await store.page(ALL, 5, 1) == letters[:1]
    inner = Selection(tenant="default", table="db.t", after=letters[1].position, before=letters[4].position)
    assert await store.page(inner, 5, 1000) == letters[2:4]


@pytest.mark.parametrize("maker", ["plugin", "operator"])
async def test_one_copy(maker, open_store, letter, database, stored):
    """Letters that come again among others are not repeated, with or without a deduplication log."""
    if maker == "operator":
        columns = COLUMNS.replace("tenant String", "tenant LowCardinality(String)") + ", note String"
        await database.create("sidecar_dead_letters", columns, deduplicates=False)
    letters = [letter(n) for n in range(6)]
    await add(open_store(), letters[:4])
    await database.query("SYSTEM STOP MERGES sidecar_dead_letters")
    await add(open_store(), letters[:4])
    await add(store := open_store(), letters[2:])
    assert await stored() == 6
    assert await held(store) == letters


async def test_attempts_that_overlap(open_store, letter, database, stored):
    """Two sidecars that hand over the same letters at once leave one copy."""
    stores = [open_store() for _ in range(3)]
    for store in stores:
        await add(store, [letter(0)])
    await database.query("SYSTEM STOP MERGES sidecar_dead_letters")
    await asyncio.gather(*(add(store, [letter(1), letter(2)]) for store in stores))
    assert await stored() == 3


async def test_copies_in_the_table_count_once(open_store, letter, database, stored):
    """And resolving takes them all."""
    await database.create("sidecar_dead_letters", COLUMNS, deduplicates=False)
    await add(store := open_store(), letters := [letter(0), letter(1)])
    await database.query("INSERT INTO sidecar_dead_letters SELECT * FROM sidecar_dead_letters")
    assert (await held(store), await store.count(ALL)) == (letters, {"db.t": 2})
    await store.resolve("default", "db.t", [x.position for x in letters])
    assert await stored() == 0


async def test_long_errors_go_in_several_bodies(open_store, letter, monkeypatch, database):
    """All of which arrive."""
    monkeypatch.setattr(rows, "_MAX_BODY", 5000)
    await add(store := open_store(), letters := [letter(n, error="e" * 2000) for n in range(7)])
    assert await held(store) == letters
    assert await database.parts_written("sidecar_dead_letters") >= 3


async def test_resolve_takes_only_what_is_named(open_store, letter, stored):
    """Not the letters between them, nor those of another table, tenant or namespace at the same place."""
    dice = random.Random(2)
    letters = [letter(n, seq=1 + n // 700) for n in range(18_000)]
    others = [letter(5, table="db.u"), letter(5, tenant="other"), letter(5, epoch="b")]
    store = open_store()
    for some in (letters, *([other] for other in others)):
        await add(store, some)
    chances = [1, 0.5, 0.9, 0.9, 0.995, 0]
    named = {x.position for n, x in enumerate(letters) if dice.random() < chances[n // 3000]}

    await store.resolve("default", "db.t", [*named, letter(1, epoch="c").position])

    left = [x for x in letters if x.position not in named]
    assert await held(store) == [*left, others[2]]
    assert await stored() == len(left) + 3


def test_conditions_stay_small(letter):
    """A page of neighbours is one short condition, and no page makes one beyond max_query_size."""
    [whole] = naming(letter(n).position for n in range(20_000))
    assert len(whole) < 200
    for period in (2, 100, 101):
        conditions = list(naming(letter(n).position for n in range(20_000) if n % period))
        assert len(conditions) <= 5
        assert max(map(len, conditions)) < 200_000


async def test_resolving_again_starts_no_mutation(open_store, letter, proxy):
    """So retries cannot pile them up."""
    await add(store := open_store(), [letter(0), letter(1)])
    await store.resolve("default", "db.t", [letter(0).position])
    await open_store(proxy.url).resolve("default", "db.t", [letter(0).position])
    assert [x for x in proxy.requests if "lightweight_deletes_sync" in x.params] == []
    assert await held(store) == [letter(1)]


async def test_an_insert_that_outlives_its_timeout_brings_no_letter_back(open_store, letter, proxy):
    """The second letter is replayed meanwhile, so the next hand-over has only the first."""
    store, letters = open_store(proxy.url), [letter(0), letter(1)]
    late = []

    def is_first_insert(request):
        if writes_rows(request) and not late:
            late.append(request)
        return any(request is each for each in late)

    proxy.hang(is_first_insert)
    adding = asyncio.create_task(add(store, letters))
    await eventually(lambda: late)
    adding.cancel()
    await asyncio.wait([adding])
    await add(store, letters[:1])
    await store.resolve("default", "db.t", [letters[1].position])
    proxy.release()
    await eventually(lambda: late[0].status, 200)
    assert await held(store) == letters[:1]


async def test_writes_are_synchronous_and_reads_see_them(open_store, letter, proxy):
    """The settings that a replicated table needs for this go with every insert, read and delete."""
    await add(store := open_store(proxy.url), [letter(0)])
    [insert] = [x.params for x in proxy.requests if x.query and x.body_length]
    assert (insert["async_insert"], insert["insert_quorum"], insert["insert_quorum_parallel"]) == (
        "0",
        "2",
        "0",
    )
    proxy.requests.clear()
    await held(store), await store.count(ALL), await store.resolve("default", "db.t", [letter(0).position])
    *reads, delete = [x.params for x in proxy.requests if b"system.columns" not in x.text]
    assert {read["select_sequential_consistency"] for read in reads} == {"1"}
    assert delete["lightweight_deletes_sync"] == "2"


async def test_ttl_spares_parked_rows(open_store, letter, database):
    """Old letters go; parked rows and young letters stay."""
    old = time.time() - 91 * DAY
    letters = [letter(0, failed_at=old), letter(1, failed_at=old, reason="parked"), letter(2)]
    await add(store := open_store(), letters)
    await database.query("OPTIMIZE TABLE sidecar_dead_letters FINAL")
    assert await held(store) == letters[1:]


@pytest.mark.min_clickhouse("25.1", "a system.detached_tables that forgets a table once it is attached")
async def test_a_detached_table_is_not_an_empty_one(open_store, letter, database):
    """Its letters are out of reach, which is an error; a dropped table has none, and is made again."""
    await add(store := open_store(), [letter(0)])
    await database.query("DETACH TABLE sidecar_dead_letters")
    with pytest.raises(ClickHouseError):
        await held(store)
    with pytest.raises(ClickHouseError):
        await store.resolve("default", "db.t", [letter(0).position])
    await database.query("ATTACH TABLE sidecar_dead_letters")
    await database.query("DROP TABLE sidecar_dead_letters SYNC")
    assert (await held(store), await store.count(ALL)) == ([], {})
    await add(store, [letter(1)])
    assert await held(store) == [letter(1)]


async def test_a_replica_without_the_table_is_not_an_empty_one(open_store, letter, database):
    """The others may have it, with its letters."""
    await add(store := open_store(), [letter(0)])
    await database.query("DROP TABLE sidecar_dead_letters SYNC")
    store.host.client.replicas = 2
    with pytest.raises(ClickHouseError):
        await store.count(ALL)
