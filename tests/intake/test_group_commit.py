"""Group commit, and waiting for delivery."""

import asyncio

from sidecar.intake.rows import Rows
from sidecar.model import LaneKey, Shape, Table
from sidecar.testing import eventually
from tests.intake.support import numbered
from tests.servers import needs_json


def store(sidecar, database, n, shape=None):
    key = LaneKey("default", Table(database.name, "t"))
    row = b'{"n":%d}\n' % n
    return sidecar.app.context.intake.write(key, Rows(shape or Shape(), row, 1, len(row)))


async def test_requests_at_once_share_a_chunk(start_sidecar, database):
    """One write serves all that were waiting, but never two shapes."""
    await database.create("t")
    sidecar, shapes = await start_sidecar(), [Shape(), Shape(columns="(n)")]
    stored = await asyncio.gather(*(store(sidecar, database, n, shapes[n % 2]) for n in range(200)))
    assert len({place.receipt for place in stored}) == 2
    assert [place.offset for place in stored[::2]] == list(range(100))
    await eventually(lambda: database.column("t"), list(range(200)))


async def test_a_cancelled_request_takes_no_other_with_it(start_sidecar, database):
    """Those that share its chunk still get their answer."""
    await database.create("t")
    sidecar = await start_sidecar()
    first, second = (asyncio.create_task(store(sidecar, database, n)) for n in range(2))
    await asyncio.sleep(0)
    assert first.cancel()
    assert (await second).offset == 1


async def test_wait_answers_after_delivery(start_sidecar, database):
    """With a 200 the rows can be read at once. If time runs out the answer is 202, and they come later."""
    await database.create("t")
    sidecar = await start_sidecar()
    assert await sidecar.ingest("t", numbered([1]), wait=True) == {
        "accepted": 1,
        "dead_lettered": 0,
        "errors": [],
    }
    assert await database.column("t") == [1]
    await sidecar.restart(server={"wait_timeout": "50ms"})
    await database.break_table("t")
    reply = await sidecar.post("t", numbered([2]), wait=True)
    assert (reply.status, reply.json["accepted"], reply.json["delivered"]) == (202, 1, False)
    await database.heal("t")
    await eventually(lambda: database.column("t"), [1, 2])


async def test_wait_names_the_rows_that_clickhouse_refused(start_sidecar, database):
    """They are numbered as sent, among those that the check refused."""
    await database.create("t", "n UInt8, CONSTRAINT small CHECK n < 100")
    sidecar = await start_sidecar()
    reply = await sidecar.ingest("t", numbered([300, 1, 100, 301, 302, 101, 2]), wait=True)
    assert (reply["accepted"], reply["dead_lettered"]) == (2, 5)
    assert [(e["row"], "small" in e["error"]) for e in reply["errors"]] == [
        (1, False), (3, True), (4, False), (5, False), (6, True)
    ]  # fmt: skip
    assert await database.column("t") == [1, 2]


async def test_each_waiter_hears_of_its_own_rows(start_sidecar, database):
    """Also when requests share a chunk."""
    await database.create("t", "n UInt64, CONSTRAINT lucky CHECK n NOT IN (13, 44)")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", numbered([1000]), wait=True)
    bodies = (numbered(range(3 * n, 3 * n + 3)) for n in range(20))
    replies = await asyncio.gather(*(sidecar.ingest("t", rows, wait=True) for rows in bodies))
    assert [(n, e["row"]) for n, reply in enumerate(replies) for e in reply["errors"]] == [(4, 2), (14, 3)]
    assert await database.count("t") == 59


@needs_json
async def test_requests_whose_values_could_change_each_other_stay_apart(start_sidecar, database):
    """Each is one insert, as it would be directly: neither merged, nor cut into an insert for each row."""
    await database.create("t", "j String, p Dynamic MATERIALIZED JSONExtract(j, 'v', 'Dynamic')")
    sidecar = await start_sidecar(batch={"max_wait": "1h"})
    await asyncio.gather(*(sidecar.ingest("t", [{"j": f'{{"v":{n}}}'}] * 3) for n in range(2)))
    await sidecar.ops("POST", "flush", table="t")
    assert (await database.count("t"), await database.parts_written("t")) == (6, 2)
