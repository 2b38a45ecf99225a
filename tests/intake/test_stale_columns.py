"""Columns that may be out of date never refuse, drop or misread a value."""

import asyncio
import threading

import pytest

from sidecar import catalog
from sidecar.api.protocol import patience
from sidecar.intake import validator
from sidecar.model import LaneKey, Table
from sidecar.testing import eventually
from tests.api.protocol.support import fate, insert, send


@pytest.fixture(autouse=True)
def never_looks_unasked(monkeypatch):
    """So the sidecar believes its old columns for as long as it ever can."""
    monkeypatch.setattr(patience, "SECONDS", 60)
    monkeypatch.setattr(catalog, "CURRENT_SECONDS", 3600)
    monkeypatch.setattr(catalog, "CONFIRM_SECONDS", 3600)


def look(sidecar, database):
    return sidecar.app.context.catalog.refresh(LaneKey("default", Table(database.name, "t")))


@pytest.mark.parametrize("body", [b'{"added":7}', b"added\n7\n"], ids=["json", "csv"])
@pytest.mark.parametrize("noticed", [False, True], ids=["outage not noticed", "outage noticed"])
async def test_a_new_column_can_be_used_during_an_outage(start_sidecar, database, proxy, body, noticed):
    """The row gets 200 and lands, and is no dead letter."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    await proxy.stop()
    await database.query("ALTER TABLE t ADD COLUMN added UInt8")
    if noticed:
        await look(sidecar, database)
    assert await sidecar.ingest("t", body) == {"accepted": 1, "dead_lettered": 0, "errors": []}
    await proxy.start()
    await eventually(lambda: database.column("t", "(n, added)"), [[0, 7], [1, 0]])


async def test_ignore_unknown_keeps_a_column_that_was_just_added(start_sidecar, database):
    """A key that names no column at delivery is still left out, and an invalid row is still named."""
    await database.create("t")
    sidecar = await start_sidecar(tables={"t": {"ignore_unknown": True}})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    await database.query("ALTER TABLE t ADD COLUMN added UInt8")
    await sidecar.ingest("t", [{"n": 2, "added": 7, "junk": 1}], wait=True)
    reply = await sidecar.ingest("t", [{"n": -1}, {"N": 3, "junk": 1}], wait=True)
    assert [error["row"] for error in reply["errors"]] == [1]
    assert await database.column("t", "(n, added)") == [[1, 0], [2, 7], [3, 0]]


async def test_a_change_during_a_long_check_is_not_missed(start_sidecar, database, monkeypatch):
    """The body is checked again, so 300 does not pass as good for a column that is a UInt8 by then."""
    await database.create("t", "n UInt64, v UInt64")
    sidecar, begun, go, take_turn = (
        await start_sidecar(),
        threading.Event(),
        threading.Event(),
        validator._take_turn,
    )
    monkeypatch.setattr(validator, "_take_turn", lambda steps: (begun.set(), go.wait(), take_turn(steps))[2])
    try:
        posting = asyncio.create_task(sidecar.ingest("t", b"n,v\n" + b"1,1\n" * 1000 + b"2,300\n"))
        await eventually(begun.is_set)
        await database.query("ALTER TABLE t MODIFY COLUMN v UInt8")
        await look(sidecar, database)
    finally:
        go.set()
    assert [error["row"] for error in (await posting)["errors"]] == [1001]


@pytest.mark.parametrize(
    ("change", "body", "outcome"),
    [
        ("ADD COLUMN c String", b"c,a\ny,x\n", (117, [])),
        ("ADD COLUMN c String", b"a,b,c\nx,,y\n", ("buffered", [["x", "y"]])),
        ("RENAME COLUMN b TO c", b"a,c\nx,y\n", (117, [])),
    ],
)
async def test_a_header_with_a_new_name_is_not_stored_as_a_row(
    start_sidecar, database, change, body, outcome
):
    """On `/`. A body that both tables would take, each in its own way, becomes a dead letter."""
    await database.create("t", "a String, b String")
    sidecar = await start_sidecar()
    await look(sidecar, database)
    await database.query(f"ALTER TABLE t {change}")
    reply = await send(sidecar, "INSERT INTO t FORMAT CSV", body, wait_for_async_insert=1)
    assert (fate(reply), await database.column("t", "(a, c)")) == outcome


async def test_a_dropped_column_gets_clickhouses_error_again(start_sidecar, database):
    """A statement that has passed its probe is probed anew once the table's columns have changed."""
    await database.create("t", "n UInt64, v UInt64")
    sidecar, statement = await start_sidecar(), "INSERT INTO t (n, v) FORMAT JSONEachRow"
    assert await insert(sidecar, 1, statement, wait_for_async_insert=1) == "buffered"
    await database.query("ALTER TABLE t DROP COLUMN v")
    await look(sidecar, database)
    assert await insert(sidecar, 2, statement) == 16
