import asyncio
import time
import types

import pytest

from sidecar.formats.compression import compress
from sidecar.formats.row_binary import LAYOUT
from sidecar.intake import group_commit, keys
from sidecar.intake.keys import fingerprint
from sidecar.intake.rows import Document, Rows
from sidecar.jetstream.errors import Full, NatsAway, NoAnswer
from sidecar.lanes.chunk import Chunk, Header, Request
from sidecar.lanes.writer import Writer
from sidecar.model import LaneKey, Shape, Table
from sidecar.schema.options import Options
from sidecar.settings.types import QueueSettings
from sidecar.testing import eventually
from tests.api.protocol.support import fate, send
from tests.delivery.support import ParkAtOnce, drained, lane_of, numbers_in, order, returned
from tests.intake.support import PADDED, fill, numbered
from tests.lanes.support import NO_LOGIN, OwnNats

KEY = {"Idempotency-Key": "order-1"}
SIZES = pytest.mark.parametrize("pad", [10, 700_000], ids=["one message", "several messages"])


def replayed(reply):
    assert reply.status == 200, reply.body
    return "Idempotent-Replayed" in reply.headers


def test_fingerprints_are_those_of_the_first_release():
    """A retry that spans an upgrade is still known. On `/` the shape's repr counts, so mind a new field."""
    row, shape = b'{"n":1}\n', Shape(columns="(n)", settings=(("a", "1"),))
    assert fingerprint("k", Document(row, "", Options())).hex() == "74eb447990db849aaa7749ecf7e9e916"
    assert fingerprint("k", Rows(shape, row, 1, len(row))).hex() == "0fc139dd45e06107f8ffc541c564f317"


def test_a_fingerprint_is_of_the_request_as_it_was_sent():
    """Whether or not the table was known, so that its RowBinary could be walked."""
    whole = Rows(Shape("RowBinaryWithNames"), b"\1\1n\7", 1, 4)
    walked = Rows(Shape("RowBinaryWithNames", header=b"\1\1n", settings=((LAYOUT, "[1]"),)), b"\7", 1, 1)
    assert fingerprint("k", whole) == fingerprint("k", walked)


@SIZES
async def test_a_retry_is_stored_once(start_sidecar, database, pad):
    """Retries at the same time and after delivery get the first answer. One after a restart is dropped."""
    await database.create("t", PADDED)
    sidecar, rows = await start_sidecar(), numbered(range(3), pad)
    replies = await asyncio.gather(*(sidecar.post("t", rows, headers=KEY) for _ in range(4)))
    assert sorted(map(replayed, replies)) == [False, True, True, True]
    assert {reply.json["accepted"] for reply in replies} == {3}
    assert replayed(await sidecar.post("t", rows, headers=KEY, wait=True))
    await sidecar.restart()
    assert (await sidecar.ingest("t", rows, headers=KEY, wait=True))["accepted"] == 3
    assert await database.column("t") == [0, 1, 2]


@SIZES
async def test_a_key_outlasts_a_restart_of_nats(start_sidecar, database, tmp_path, pad, forgetful):
    await database.create("t", PADDED)
    rows = numbered(range(3), pad)
    async with OwnNats(tmp_path) as server:
        sidecar = await start_sidecar(nats=NO_LOGIN | {"url": server.url})
        await sidecar.ingest("t", rows, headers=KEY, wait=True)
        namespace = sidecar.app.context.namespace
        (lane,) = namespace.existing()

        async def messages():
            return (await lane.rows.refresh()).state.messages

        await eventually(messages, 0)
        await server.stop()
        await server.start()
        await eventually(lambda: namespace.connection.generation > 1 and namespace.connection.up)
        await sidecar.ingest("t", rows, headers=KEY, wait=True)
        await sidecar.stop()
    assert await database.column("t") == [0, 1, 2]


async def test_a_key_covers_only_its_own_request(start_sidecar, database):
    """The same key with other rows, or for another table, is no retry; nor is another key."""
    for table in "tu":
        await database.create(table)
    sidecar = await start_sidecar()
    for table, n, key in (("t", 1, "a"), ("t", 2, "a"), ("u", 1, "a"), ("t", 1, "ключ *.>")):
        assert not replayed(
            await sidecar.post(table, [{"n": n}], headers={"Idempotency-Key": key}, wait=True)
        )
    assert (await database.column("t"), await database.column("u")) == ([1, 1, 2], [1])


async def test_a_full_lane_still_knows_a_retry(start_sidecar, database):
    """A client whose 200 was lost is not told that nothing was stored."""
    await database.create("t", PADDED)
    sidecar, rows = await start_sidecar(queue={"max_bytes": "256KiB"}), numbered(range(200), pad=100)
    await database.break_table("t")
    await sidecar.ingest("t", rows, headers=KEY)
    end, _ = await fill(sidecar, "t", 200)
    assert replayed(await sidecar.post("t", rows, headers=KEY))
    assert (await sidecar.post("t", rows, headers={"Idempotency-Key": "new"})).status == 503
    await database.heal("t")
    await eventually(lambda: database.column("t"), list(range(end)))


async def test_a_retry_is_not_told_of_anothers_dead_letters(start_sidecar, database):
    """The newest chunk must not be taken for its own."""
    await database.create("t", f"{PADDED}, CONSTRAINT small CHECK n < 100")
    sidecar, rows = await start_sidecar(), numbered(range(3), 700_000)
    await sidecar.ingest("t", rows, headers=KEY, wait=True)
    assert (await sidecar.ingest("t", numbered([100]), wait=True))["dead_lettered"] == 1
    assert await sidecar.ingest("t", rows, headers=KEY, wait=True) == {
        "accepted": 3,
        "dead_lettered": 0,
        "errors": [],
    }


async def test_a_refusal_says_whether_rows_may_be_stored(start_sidecar, database, monkeypatch):
    """Only a write that got no answer, or a fault of our own, leaves that open."""
    await database.create("t")
    sidecar, heard = await start_sidecar(), []
    for error in (NatsAway("away"), NoAnswer("silent"), RuntimeError("a bug"), Full("full")):

        async def append(*arguments, error=error):
            raise error

        monkeypatch.setattr("sidecar.lanes.writer.Writer.append", append)
        reply = await sidecar.post("t", numbered([1]), headers=KEY)
        heard.append((reply.status, reply.json["maybe_stored"]))
    assert heard == [(503, False), (503, True), (500, True), (503, False)]


def at_once(sidecar, database, numbers):
    """Past the port, so that they all arrive in one turn of the loop."""
    key, intake = LaneKey("default", Table(database.name, "t")), sidecar.app.context.intake

    def write(n):
        rows = Rows(Shape(), row := b'{"n":%d}\n' % n, 1, len(row))
        rows.requests = [Request(len(row), fingerprint("key", rows))]
        return intake.write(key, rows)

    return asyncio.gather(*map(write, numbers), return_exceptions=True)


@pytest.fixture
def forgetful(monkeypatch):
    """Intake recognises no retry, as if each reached another process."""
    monkeypatch.setattr(keys, "MAX_RECENT_KEYS", 0)


async def test_keyed_requests_share_a_chunk_and_keep_their_keys(start_sidecar, database):
    """Against each other, against earlier ones, and on another sidecar. A retry spoils no neighbour."""
    await database.create("t", deduplicates=False)
    sidecar, other = await start_sidecar(), await start_sidecar()
    await at_once(sidecar, database, [0])
    await order(sidecar, "flush", table="t")
    assert len({placed.receipt for placed in await at_once(sidecar, database, range(1, 41))}) == 1
    again = await at_once(other, database, [41, 7, 42, 42, 0, 43])
    assert [placed.receipt.duplicate for placed in again] == [False, False, False, True, False, False]
    await order(sidecar, "flush", table="t")
    assert await database.column("t") == list(range(44))


async def test_a_full_lane_loses_no_key(start_sidecar, database):
    """Exactly the requests that were not refused are delivered, and a refusal uses up no key."""
    await database.create("t")
    sidecar = await start_sidecar(queue={"max_bytes": "128KiB"})
    await order(sidecar, "pause", table="t")
    results = []
    while not any(isinstance(result, Full) for result in results):
        results += await at_once(sidecar, database, range(len(results), len(results) + 100))
    taken = [n for n, result in enumerate(results) if not isinstance(result, Full)]
    assert all(placed.receipt.duplicate for placed in await at_once(sidecar, database, taken[-100:]))
    await order(sidecar, "resume", table="t")
    await eventually(lambda: database.column("t"), taken)
    await drained(sidecar, "t")
    await at_once(sidecar, database, range(len(results)))
    await eventually(lambda: database.column("t"), list(range(len(results))))


async def test_a_retry_makes_no_dead_letter_twice(start_sidecar, database, forgetful):
    """Whether intake or ClickHouse refused the row, and whether or not the request had a good one."""
    await database.create("t", "n UInt8, CONSTRAINT lucky CHECK n != 13")
    sidecar = await start_sidecar()
    for wait in (False, True, True):
        for numbers in ([1, 300, 13, 2], [3]):
            await sidecar.ingest("t", numbered(numbers), headers=KEY, wait=wait)
    assert (await database.column("t"), numbers_in(await sidecar.dead_letters())) == ([1, 2, 3], [13, 300])
    assert await sidecar.field("t", "deduplicated_total") == 10


async def test_the_retry_of_a_parked_request(start_sidecar, database, forgetful):
    """It is not parked again, and its client does not hear that it was delivered."""
    await database.create("t")
    await database.break_table("t")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce})
    await sidecar.ingest("t", numbered([1, 2]), headers=KEY)
    await eventually(lambda: sidecar.field("t", "dead_letters"), 2)
    assert (await sidecar.post("t", numbered([1, 2]), headers=KEY, wait=True)).status == 202
    await database.heal("t")
    await returned(sidecar, "t")
    assert await database.column("t") == [1, 2]


@pytest.mark.parametrize("format", ["CSV", "RowBinaryWithNames", "Native", "Parquet"])
async def test_retries_in_any_format(start_sidecar, database, proxy, forgetful, format):
    """Their neighbours still share one insert, which is the same when its reply is lost."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, batch={"max_wait": "1h"})
    for n in (0, 2, 0, 4, 2, 6):
        select = f"SELECT number AS n FROM numbers({n}, 2) FORMAT {format}"
        body = (await send(sidecar, body=select.encode(), url=database.url)).body
        assert fate(await send(sidecar, f"INSERT INTO t FORMAT {format}", body, headers=KEY)) == "buffered"
    proxy.lose_replies()
    await sidecar.ops("POST", "flush", table="t")
    await drained(sidecar, "t")
    assert (await database.column("t"), await database.parts_written("t")) == (list(range(8)), 1)


async def test_a_key_lapses(start_sidecar, database, forgetful, monkeypatch):
    """By the times of receipt, however late the rows are delivered."""
    await database.create("t")
    sidecar, now = await start_sidecar(batch={"max_wait": "1h"}), time.time()
    for seconds in (-300, -200, -170, -60):
        clock = types.SimpleNamespace(time=lambda at=now + seconds: at, monotonic=time.monotonic)
        monkeypatch.setattr(group_commit, "time", clock)
        await sidecar.ingest("t", numbered([1]), headers=KEY)
        if seconds == -170:
            await order(sidecar, "flush", table="t")
    await order(sidecar, "flush", table="t")
    assert await database.column("t") == [1, 1]


async def test_keys_that_earlier_releases_stored(start_sidecar, database):
    """One is in a record of the KV bucket, and one in the header of a chunk that still waits."""
    await database.create("t")
    sidecar = await start_sidecar(batch={"max_wait": "1h"})
    namespace, lane = sidecar.app.context.namespace, lane_of(sidecar, "t")
    bodies = [b'{"n":%d}\n' % n for n in range(3)]
    noted, waiting, _ = (fingerprint("order-1", Document(body, "", Options())).hex() for body in bodies)
    await namespace.state.put(f"keys.{lane.id}.7-0", {noted: time.time() + 100}, ttl=100)
    header = Header(shape=Shape(), rows=1, size=len(bodies[1]), at=time.time(), key=waiting)
    await Writer(namespace, lane).append([Chunk(header, compress(bodies[1]))], QueueSettings())
    for body in bodies:
        await sidecar.ingest("t", body, headers=KEY)
    await order(sidecar, "flush", table="t")
    assert await database.column("t") == [1, 2]
