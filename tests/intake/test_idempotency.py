import asyncio

import pytest

from sidecar.intake.intake import fingerprint
from sidecar.intake.rows import Document, Rows
from sidecar.jetstream.api import JetStream
from sidecar.jetstream.errors import Full, NatsAway, NoAnswer
from sidecar.lanes import rounds
from sidecar.model import LaneKey, Shape, Table
from sidecar.schema.options import Options
from sidecar.testing import eventually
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
    assert fingerprint("k", Document(row, "", Options())) == "74eb447990db849aaa7749ecf7e9e916"
    assert fingerprint("k", Rows(shape, row, 1, len(row))) == "0fc139dd45e06107f8ffc541c564f317"


@SIZES
async def test_a_retry_is_stored_once(start_sidecar, database, pad):
    """Retries at the same time, after delivery and after a restart all get the first answer."""
    await database.create("t", PADDED)
    sidecar, rows = await start_sidecar(), numbered(range(3), pad)
    replies = await asyncio.gather(*(sidecar.post("t", rows, headers=KEY) for _ in range(4)))
    assert sorted(map(replayed, replies)) == [False, True, True, True]
    assert {reply.json["accepted"] for reply in replies} == {3}
    assert replayed(await sidecar.post("t", rows, headers=KEY, wait=True))
    await sidecar.restart()
    assert replayed(await sidecar.post("t", rows, headers=KEY, wait=True))
    assert await database.column("t") == [0, 1, 2]


@SIZES
async def test_a_key_outlasts_a_restart_of_nats(start_sidecar, database, tmp_path, pad):
    """NATS forgets the ids of messages that were purged. We do not."""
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
        assert replayed(await sidecar.post("t", rows, headers=KEY, wait=True))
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
    """JetStream does not say where a large write was stored. The newest chunk must not be taken for it."""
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


@pytest.fixture
def batches(monkeypatch):
    """The size of each atomic batch of small writes. Two that wait together make one."""
    sizes, publish_each = [], JetStream.publish_each
    monkeypatch.setattr(rounds, "_LEAST_IN_BATCH", 2)
    monkeypatch.setattr(
        JetStream, "publish_each", lambda self, all: sizes.append(len(all)) or publish_each(self, all)
    )
    return sizes


def at_once(sidecar, database, numbers):
    """Past the port, so that they all arrive in one turn of the loop."""
    key, intake = LaneKey("default", Table(database.name, "t")), sidecar.app.context.intake
    rows = {n: Rows(Shape(), row := b'{"n":%d}\n' % n, 1, len(row)) for n in numbers}
    writes = (intake.write(key, rows[n], f"key-{n}") for n in numbers)
    return asyncio.gather(*writes, return_exceptions=True)


async def test_keyed_requests_share_a_write_and_keep_their_keys(start_sidecar, database, batches):
    """Against each other, against earlier ones, and on another sidecar. A retry spoils no neighbour."""
    await database.create("t")
    sidecar, other = await start_sidecar(), await start_sidecar()
    await at_once(sidecar, database, [0])
    receipts = [placed.receipt for placed in await at_once(sidecar, database, range(1, 41))]
    assert batches == [39]
    assert [receipt.first - receipts[0].first for receipt in receipts] == list(range(40))
    again = await at_once(other, database, [41, 7, 42, 42, 0, 43])
    assert [placed.receipt.duplicate for placed in again] == [False, True, False, True, True, False]
    twice = await at_once(sidecar, database, [44, 45, 45])
    assert [placed.receipt.duplicate for placed in twice] == [False, False, True]
    await sidecar.ops("POST", "flush", table="t")
    assert await database.column("t") == list(range(46))


async def test_a_shared_write_whose_answer_is_lost_is_stored_once(
    start_sidecar, database, batches, monkeypatch
):
    """Each of its requests gets a plain success, and none is taken for a retry."""
    await database.create("t")
    sidecar, publish_each = await start_sidecar(), JetStream.publish_each
    await at_once(sidecar, database, [0])

    async def unanswered(self, messages):
        await publish_each(self, messages)
        raise NoAnswer("lost")

    monkeypatch.setattr(JetStream, "publish_each", unanswered)
    assert not any(placed.receipt.duplicate for placed in await at_once(sidecar, database, range(1, 11)))
    await sidecar.ops("POST", "flush", table="t")
    assert (batches[0], await database.column("t")) == (9, list(range(11)))


async def test_shared_writes_fill_a_lane_and_lose_nothing(start_sidecar, database, batches):
    """Exactly those that were not refused are delivered, and a full lane still knows them."""
    await database.create("t")
    sidecar = await start_sidecar(queue={"max_bytes": "256KiB"})
    await sidecar.ops("POST", "pause", table="t")
    results = await at_once(sidecar, database, range(700))
    taken = [n for n, result in enumerate(results) if not isinstance(result, Exception)]
    assert batches and {type(result) for result in results if isinstance(result, Exception)} == {Full}
    assert all(placed.receipt.duplicate for placed in await at_once(sidecar, database, taken[-100:]))
    await sidecar.ops("POST", "resume", table="t")
    await eventually(lambda: database.column("t"), taken)


async def test_requests_with_invalid_rows_share_a_write(start_sidecar, database, batches):
    """Each waiter hears of its own rows."""
    await database.create("t", "n UInt8, CONSTRAINT lucky CHECK n != 13")
    sidecar = await start_sidecar()
    replies = await asyncio.gather(*(sidecar.ingest("t", numbered([300, n]), wait=True) for n in range(30)))
    assert [n for n, reply in enumerate(replies) if reply["dead_lettered"] == 2] == [13]
    assert batches and await database.count("t") == 29
