"""Exactly once, whichever write a sidecar dies at.

Each point of death has a table of its own, so that one restart serves them all.
"""

import asyncio
import contextlib
import contextvars
import re
import struct
from dataclasses import dataclass

import pytest

from sidecar.clickhouse.client import Client
from sidecar.deadletters.worker import DeadLetterWorker
from sidecar.delivery.worker import Worker
from sidecar.jetstream.connection import Connection
from sidecar.testing import eventually
from tests.delivery.support import (
    CHECKED,
    NO_RETRY,
    UNCHECKED_VIEWS,
    MemoryStore,
    ParkAtOnce,
    drained,
    is_drained,
    lane_of,
    lines,
    numbers_in,
    order,
    store,
    without,
)

_READS = re.compile(r"\$JS\.API\.(DIRECT\.GET|STREAM\.(INFO|LIST|MSG\.GET))")
_table = contextvars.ContextVar("table", default=None)


class Killed(asyncio.CancelledError):
    pass


@dataclass
class Fate:
    write: int = 0
    """The write at which to die, from 1; 0 for none."""
    after: bool = False
    writes: int = 0
    dead: bool = False


class Reaper:
    """Kills a lane's two workers together. From then on nothing of theirs reaches a server."""

    def __init__(self, monkeypatch):
        self.fates = {}
        request, insert, work, keep = Connection.request, Client.insert, Worker.run, DeadLetterWorker.run

        async def mortal_request(connection, subject, *args, **options):
            def send():
                return request(connection, subject, *args, **options)

            if ".catalog." in subject:  # the catalog's tasks belong to no lane
                return await send()
            return await self.step(send, writes=not _READS.match(subject))

        async def mortal_insert(client, statement, body, *args):
            writes = bool(body) and "FUNCTION null" not in statement
            return await self.step(lambda: insert(client, statement, body, *args), writes=writes)

        async def mortal_work(worker):
            token = _table.set(worker._lane.key.table.name)
            try:
                await work(worker)
            except Killed:
                await eventually(lambda: worker._state.retiring, timeout=600)
            finally:
                _table.reset(token)

        async def mortal_keep(letters):
            _table.set(letters.lane.key.table.name)
            with contextlib.suppress(Killed):
                await keep(letters)

        monkeypatch.setattr(Connection, "request", mortal_request)
        monkeypatch.setattr(Client, "insert", mortal_insert)
        monkeypatch.setattr(Worker, "run", mortal_work)
        monkeypatch.setattr(DeadLetterWorker, "run", mortal_keep)

    async def step(self, action, writes=True):
        fate = self.fates.get(_table.get(), Fate())
        fate.writes += writes
        is_last = writes and fate.writes == fate.write
        fate.dead |= is_last and not fate.after
        if fate.dead:
            raise Killed
        result = await action()
        fate.dead |= is_last
        if fate.dead:
            raise Killed
        return result

    async def at_every_write(self, sidecar, prepare, begin, is_over=is_drained):
        """Runs the scene once to count its writes, then dies before and after each. Returns the tables."""
        at_once = asyncio.Semaphore(4)

        async def is_ended(table):
            return self.fates[table].dead or await is_over(sidecar, table)

        async def play(table, fate):
            async with at_once:
                await prepare(table)
                self.fates[table] = fate
                await begin(table)
                await eventually(lambda: is_ended(table))

        await play("unharmed", unharmed := Fate())
        fates = {
            f"{'after' if after else 'before'}_{n}": Fate(n, after)
            for n in range(1, unharmed.writes + 1)
            for after in (False, True)
        }
        await asyncio.gather(*(play(table, fate) for table, fate in fates.items()))
        # The last few writes are clean-up, whose number depends on how the two workers interleave.
        assert sum(fate.dead for fate in fates.values()) >= max(8, len(fates) // 2)
        await sidecar.stop()
        self.fates = {}
        await sidecar.start()
        for table in fates:
            await eventually(lambda table=table: is_over(sidecar, table))
        return ["unharmed", *fates]


@pytest.fixture
def reaper(monkeypatch):
    return Reaper(monkeypatch)


@pytest.fixture
def start(start_sidecar):
    return lambda **more: start_sidecar(server={"drain_timeout": "200ms"}, backoff=NO_RETRY, **more)


async def rows_by_table(database, tables):
    found = await database.query(
        "SELECT _table AS name, arraySort(groupArray(n)) AS rows "
        "FROM merge(currentDatabase(), '^(unharmed|(before|after)_[0-9]+)$') GROUP BY name"
    )
    return {table: [] for table in tables} | {line["name"]: line["rows"] for line in found}


async def assert_all(sidecar, database, tables, *, rows, letters):
    assert await rows_by_table(database, tables) == {table: list(rows) for table in tables}
    everything = await sidecar.dead_letters()
    for table in tables:
        own = [letter for letter in everything if letter["table"] == f"{database.name}.{table}"]
        assert numbers_in(own) == list(letters), table


async def test_bad_rows(reaper, start, database):
    """A batch with an unparsable row and a refused one leaves each row in the table or a letter, once."""
    sidecar = await start()
    tables = await reaper.at_every_write(
        sidecar,
        lambda table: database.create(table, CHECKED),
        lambda table: store(sidecar, table, lines(range(6), unparsable={1}, refused={4})),
    )
    await assert_all(sidecar, database, tables, rows=without(range(6), {1, 4}), letters=[1, 4])
    lanes = (await sidecar.ops("GET", "status")).json["tables"]
    assert {(x["delivered_total"], x["dead_lettered_total"], x["dead_letters"]) for x in lanes} == {(4, 2, 2)}


async def test_binary_bodies(reaper, start, database):
    """Two bodies that are merged, and one that is taken apart once refused, leave each row in one place."""
    sidecar = await start(batch={"max_rows": 3, "max_wait": "1h"})  # `store` counts a body as one row
    sidecar.settings["batch"] = {"max_wait": "20ms"}  # for the restart

    async def begin(table):
        for numbers, token in [((0, 1), ""), ((2, 3), "own"), ((4, 5), "")]:
            body = b"".join(struct.pack("<Q?", n, n not in (2, 4)) for n in numbers)
            await store(sidecar, table, body, "RowBinary", token=token)

    tables = await reaper.at_every_write(sidecar, lambda table: database.create(table, CHECKED), begin)
    await assert_all(sidecar, database, tables, rows=[0, 1, 3, 5], letters=[2, 4])


async def test_dedupe(reaper, start, database):
    """No id is used up by a row that has not landed, and none that has landed is forgotten."""
    sidecar = await start(tables={f"{database.name}.*": {"dedupe": {"key": "n"}}})
    first = lines([0, 1, 0, 2], refused={2}) + lines([2, 1])
    tables = await reaper.at_every_write(
        sidecar, lambda table: database.create(table, CHECKED), lambda table: store(sidecar, table, first)
    )
    for table in tables:
        await store(sidecar, table, lines(range(4)))
    for table in tables:
        await drained(sidecar, table)
    await assert_all(sidecar, database, tables, rows=range(4), letters=[2])
    lanes = (await sidecar.ops("GET", "status")).json["tables"]
    assert {(lane["delivered_total"], lane["deduplicated_total"]) for lane in lanes} == {(4, 5)}


async def test_split(reaper, start, database):
    """A batch that is split for its partitions arrives once."""
    sidecar = await start(clickhouse={"settings": {"max_partitions_per_insert_block": 2}})
    tables = await reaper.at_every_write(
        sidecar,
        lambda table: database.create(table, clauses="PARTITION BY intDiv(n, 2) ORDER BY n"),
        lambda table: store(sidecar, table, lines(range(8))),
    )
    await assert_all(sidecar, database, tables, rows=range(8), letters=[])


async def is_parked(sidecar, table):
    return lane_of(sidecar, table).cursor.value.parking and await is_drained(sidecar, table)


async def is_back(sidecar, table):
    return not lane_of(sidecar, table).cursor.value.parking and await is_drained(sidecar, table)


async def test_parking(reaper, start, database):
    """Rows being parked from a failing view, and so in doubt, are parked once and return without a repeat."""
    sidecar = await start(with_plugins={"park": ParkAtOnce}, tables=UNCHECKED_VIEWS)

    async def prepare(table):
        await database.create(table)
        await database.break_table(table, "view")

    tables = await reaper.at_every_write(
        sidecar, prepare, lambda table: store(sidecar, table, lines(range(3))), is_parked
    )
    assert numbers_in(await sidecar.dead_letters()) == sorted([0, 1, 2] * len(tables))
    for table in tables:
        await database.heal(table)
        await order(sidecar, "resume", table=table)
    for table in tables:
        await eventually(lambda table=table: is_back(sidecar, table))
    await assert_all(sidecar, database, tables, rows=range(3), letters=[])


async def test_return_of_parked_rows(reaper, start, database):
    """A parked batch in doubt and the rows parked behind it return once each."""
    sidecar = await start(with_plugins={"park": ParkAtOnce}, tables=UNCHECKED_VIEWS)

    async def prepare(table):
        await database.create(table)
        await database.break_table(table, "view")
        for numbers in (range(3), range(3, 6)):
            await store(sidecar, table, lines(numbers))
            await eventually(lambda: is_parked(sidecar, table))
        await database.heal(table)

    tables = await reaper.at_every_write(
        sidecar, prepare, lambda table: order(sidecar, "resume", table=table), is_back
    )
    await assert_all(sidecar, database, tables, rows=range(6), letters=[])


async def is_handed_over(sidecar, table):
    if not await is_drained(sidecar, table):
        return False
    return not (await lane_of(sidecar, table).dead.refresh()).state.messages


async def test_hand_over(reaper, start, database):
    """The store ends with each letter, NATS with none, and a token never stands for two sets of letters."""
    home = MemoryStore(reaper.step)
    sidecar = await start(with_plugins={"home": home})
    tables = await reaper.at_every_write(
        sidecar,
        database.create,
        lambda table: store(sidecar, table, lines([1], unparsable={1})),
        is_handed_over,
    )
    await assert_all(sidecar, database, tables, rows=[], letters=[1])
    assert len(home.letters) == len(home.tokens) == len(tables)
    assert {len(sets) for sets in home.tokens.values()} == {1}


@pytest.mark.parametrize("in_store", [False, True], ids=["from NATS", "from a store"])
async def test_replay(reaper, start, database, in_store):
    """Replayed rows arrive once, and leave no letter behind."""
    sidecar = await start(with_plugins={"home": MemoryStore(reaper.step)} if in_store else {})

    async def prepare(table):
        await database.create(table, "n UInt8")
        await store(sidecar, table, b'{"n":1,"s":1}\n{"n":2,"s":1}\n', settings=strict)
        await drained(sidecar, table)
        if in_store:
            await eventually(lambda: is_handed_over(sidecar, table))
        await database.query(f"ALTER TABLE {table} ADD COLUMN s UInt8")

    strict = (("input_format_skip_unknown_fields", "0"),)
    tables = await reaper.at_every_write(sidecar, prepare, lambda t: order(sidecar, "dlq/replay", table=t))
    await assert_all(sidecar, database, tables, rows=[1, 2], letters=[])
