"""A large body is checked in pieces, with the results of one check, and holds up no other table."""

import asyncio
import threading
import tracemalloc

import pytest

from sidecar.intake import rows, validator
from sidecar.intake.rows import Document
from sidecar.model import LaneKey, Table
from sidecar.schema.options import Options
from sidecar.testing import eventually

BODIES = pytest.mark.parametrize(
    ("head", "row"), [(b"", b'{"n":%d}\n'), (b"n\n", b"%d\n")], ids=["json", "csv"]
)


@BODIES
async def test_rows_keep_their_numbers_across_pieces(start_sidecar, database, monkeypatch, head, row):
    """Those that the check refuses and those that ClickHouse refuses, in a chunk of several frames."""
    monkeypatch.setattr(rows, "_FRAME_BYTES", 50_000)
    await database.create("t", "n UInt32, CONSTRAINT lucky CHECK n != 29000")
    sidecar, invalid = await start_sidecar(), (1, 1025, 28_000, 30_000)
    body = head + b"".join(row % (-n if n in invalid else n) for n in range(1, 30_001))
    reply = await sidecar.ingest("t", body, wait=True)
    assert [error["row"] for error in reply["errors"]] == [1, 1025, 28_000, 29_000, 30_000]
    assert await database.column("t") == [n for n in range(1, 30_001) if n not in (*invalid, 29_000)]
    assert len(await eventually(sidecar.dead_letters)) == 5


@BODIES
async def test_a_fault_in_the_last_piece_stores_nothing(start_sidecar, database, head, row):
    """And all its memory is given back."""
    await database.create("t")
    sidecar = await start_sidecar()
    reply = await sidecar.post("t", head + row % 1 * 40_000 + b'{"n":1,"')
    assert (reply.status, reply.json["maybe_stored"]) == (400, False)
    assert (sidecar.app.context.namespace.lanes, sidecar.app.context.resources.bodies.used) == ({}, 0)


@BODIES
async def test_memory_does_not_grow_with_the_body(start_sidecar, database, monkeypatch, head, row):
    """Beside the body itself, a check of four times the rows takes hardly more."""
    monkeypatch.setattr(rows, "_FRAME_BYTES", 50_000)
    await database.create("t")
    sidecar = await start_sidecar()
    known = await sidecar.app.context.catalog.refresh(LaneKey("default", Table(database.name, "t")))

    def peak(count):
        document = Document(head + row % 10**15 * count, "", Options())
        tracemalloc.start()
        try:
            *_, result = validator._steps(known, document, 1 << 30, checking=True)
            assert result.count == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100_000 if not head else 40_000) < 1.5 * peak(25_000 if not head else 10_000)


async def test_another_table_waits_for_one_piece(start_sidecar, database, monkeypatch):
    """However many bodies of a busy table came first."""
    for table in ("busy", "other"):
        await database.create(table)
    sidecar, turns, go = await start_sidecar(), [], threading.Event()
    check, take_turn = sidecar.app.context.intake._validator, validator._take_turn

    def counted(steps):
        go.wait()
        turns.append(step := take_turn(steps))
        return step

    monkeypatch.setattr(validator, "_TURN_SECONDS", 0)
    monkeypatch.setattr(validator, "_take_turn", counted)
    try:
        busy = asyncio.gather(*(sidecar.ingest("busy", b"n\n" + b"1\n" * 3000) for _ in range(10)))
        await eventually(lambda: (sidecar.app.context.in_hand, len(check._queues)), (10, 1))
        other = asyncio.create_task(sidecar.ingest("other", b"n\n" + b"1000000\n" * 500))
        await eventually(lambda: len(check._queues), 2)
    finally:
        go.set()
    await asyncio.gather(busy, other)
    assert [turn.count for turn in turns[:5] if not isinstance(turn, int)] == [500]
