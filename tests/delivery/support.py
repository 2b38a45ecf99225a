"""What the tests of delivery and of dead letters share."""

import io
import json
from collections import Counter

import pyarrow.parquet

from sidecar.clickhouse.client import Client
from sidecar.formats.registry import get_format
from sidecar.intake.rows import Rows
from sidecar.model import LaneKey, Shape, Table
from sidecar.plugin import Park, hookimpl
from sidecar.testing import eventually
from sidecar.testing.proxy import writes_rows

CHECKED = "n UInt64, ok UInt8 DEFAULT 1, CONSTRAINT is_ok CHECK ok = 1"
"""A table that refuses the rows which `lines` is told are `refused`."""
NO_RETRY = {"initial": "1h", "max": "1h"}
"""A backoff under which a lane tries again only when the test says `resume`."""
UNCHECKED_VIEWS = {"*.*": {"check_views": False}}
"""For `tables`: a view then fails only after its source has stored the rows."""


def lines(numbers, *, unparsable=(), refused=()):
    def line(n):
        if n in unparsable:
            return b'{"n":"x%d"}\n' % n
        return b'{"n":%d,"ok":0}\n' % n if n in refused else b'{"n":%d}\n' % n

    return b"".join(map(line, numbers))


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def without(numbers, bad):
    return [n for n in numbers if n not in bad]


def key_of(sidecar, table):
    return LaneKey("default", Table(sidecar.settings["clickhouse"]["database"], table))


def lane_of(sidecar, table):
    return sidecar.app.context.namespace.lane(key_of(sidecar, table))


async def store(sidecar, table, body, format="JSONEachRow", **shape):
    """Queues a body unchecked, so that ClickHouse is the first to see what is wrong with it."""
    reader = get_format(format)
    framed = reader.frame(body)
    shape = Shape(format, header=framed.header, **shape)
    rows = Rows(shape, framed.data, framed.rows, len(framed.data), reader.merges)
    await sidecar.app.context.intake.write(key_of(sidecar, table), rows)


async def is_drained(sidecar, table):
    """No row waits in the lane, and none is on its way back to it."""
    lane = lane_of(sidecar, table)
    cursor, letters = await lane.cursor.load(), await lane.letters.load()
    if letters.replays or letters.returned != cursor.healed:
        return False
    return not (await lane.rows.refresh()).state.messages


async def drained(sidecar, table):
    await eventually(lambda: is_drained(sidecar, table), timeout=200)


async def returned(sidecar, table):
    """Waits until the table is known to have healed, and has its parked rows back."""
    await eventually(lambda: not lane_of(sidecar, table).cursor.value.parking)
    await drained(sidecar, table)


async def stuck(sidecar, table, *, attempts=1, **facts):
    """Waits until the lane has failed so often, with a trouble that has these fields, and returns it."""

    def trouble():
        found = lane_of(sidecar, table).cursor.value.trouble
        matches = found and found.attempts >= attempts and all(getattr(found, k) == facts[k] for k in facts)
        return matches and found

    return await eventually(trouble)


async def order(sidecar, route, **params):
    reply = await sidecar.ops("POST", route, **params)
    assert reply.status == 200, reply.body
    return reply.json


async def replay(sidecar, table, **filters):
    queued = (await order(sidecar, "dlq/replay", table=table, **filters))["queued"]
    await drained(sidecar, table)
    return queued


def numbers_in(letters):
    rows = (json.loads(line) for letter in letters for line in letter["payload"].splitlines())
    return sorted(int(str(row["n"]).lstrip("x")) for row in rows)


def reasons_of(letters):
    return Counter(letter["reason"] for letter in letters)


def tokens_sent(proxy):
    return [sent.params["insert_deduplication_token"] for sent in proxy.requests if writes_rows(sent)]


def hang_inserts(monkeypatch, freed, hangs):
    """Holds an insert until `freed` if `hangs` accepts the statements so far. Returns that growing list."""
    insert, statements = Client.insert, []

    async def held(client, statement, *rest):
        statements.append(statement)
        if hangs(statements):
            await freed.wait()
        await insert(client, statement, *rest)

    monkeypatch.setattr(Client, "insert", held)
    return statements


class ParkAtOnce:
    returns = True

    @hookimpl
    async def on_backoff_open(self, event):
        return Park(return_when_healed=self.returns)


class Observer:
    """Keeps every hand-over that it is given, and fails them while `failing`."""

    def __init__(self, *, failing=False):
        self.failing = failing
        self.offered = []
        self.taken = []

    @hookimpl
    async def on_dead_letter(self, event):
        self.offered.append(event)
        if self.failing:
            raise RuntimeError("not now")
        self.taken += event.letters


class MemoryStore:
    """A store that outlives a restart of its sidecar. `write` wraps each of its changes."""

    def __init__(self, write=lambda change: change()):
        self.letters = {}
        self.tokens = {}
        self.loses_replies = False
        self.is_down = False
        self._write = write

    @hookimpl
    async def setup(self, host):
        host.add_store(self)

    @hookimpl
    async def on_dead_letter(self, event):
        async def take():
            self.letters |= {letter.position: letter for letter in event.letters}
            self.tokens.setdefault(event.token, set()).add(event.letters)

        self._require_up()
        await self._write(take)
        if self.loses_replies:
            raise RuntimeError("the reply was lost")

    async def page(self, selection, limit, max_bytes):
        self._require_up()
        return sorted(filter(selection.matches, self.letters.values()), key=lambda x: x.position)[:limit]

    async def count(self, selection):
        self._require_up()
        counts = Counter()
        for letter in filter(selection.matches, self.letters.values()):
            counts[letter.table] += letter.rows
        return counts

    async def resolve(self, tenant, table, positions):
        async def remove():
            for position in positions:
                self.letters.pop(position, None)

        self._require_up()
        await self._write(remove)

    def _require_up(self):
        if self.is_down:
            raise ConnectionError("the store is down")
