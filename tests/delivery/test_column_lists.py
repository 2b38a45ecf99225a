"""Delivery reads rows with the columns that their statement's list means, however it is spelt."""

import pytest

from sidecar.testing import eventually
from tests.api.protocol.support import fate, send
from tests.delivery.support import drained, key_of, order

COLUMNS = "n UInt8, nest Nested(a UInt8), unsent UInt8, e UInt8 EPHEMERAL, CONSTRAINT lucky CHECK n != 13"


async def send_paused(sidecar, database, columns, form, bodies):
    """Sends a body for each list of numbers, all into one batch. The nested column repeats the number."""
    await sidecar.ingest("t", [{"n": 0, "nest.a": [0]}], wait=True)
    await order(sidecar, "pause", table="t")
    for numbers in bodies:
        select = f"SELECT toUInt8(arrayJoin({numbers})) AS n, [n] AS `nest.a` FORMAT {form}"
        body = (await send(sidecar, select, url=database.url)).body
        assert fate(await send(sidecar, f"INSERT INTO t {columns} FORMAT {form}", body)) == "buffered"
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")


@pytest.mark.parametrize("form", ["Native", "RowBinary", "JSONCompactEachRow"])
@pytest.mark.parametrize("columns", ["(n, nest.a)", "(n, `nest.a`)", "(* EXCEPT unsent)"])
async def test_the_neighbours_of_a_bad_row_keep_every_value(start_sidecar, database, columns, form):
    await database.create("t", COLUMNS)
    sidecar = await start_sidecar()
    await send_paused(sidecar, database, columns, form, [[1], [2, 13, 3]])
    assert await database.column("t", "nest.a") == [[0], [1], [2], [3]]
    await eventually(lambda: sidecar.field("t", "dead_letters"), 1)


async def test_a_view_is_tried_on_the_values_that_were_sent(start_sidecar, database):
    """It would refuse a row of defaults, and refuses only one of these rows."""
    await database.create("t", "n UInt8, unsent UInt8")
    await database.create("shares", "n UInt8")
    await database.query("CREATE MATERIALIZED VIEW v TO shares AS SELECT intDiv(6, n) AS n FROM t")
    await database.query("INSERT INTO t (n) VALUES (1)")
    sidecar = await start_sidecar()
    assert fate(await send(sidecar, "INSERT INTO t (* EXCEPT unsent) FORMAT CSV", b"2\n0\n3\n")) == "buffered"
    await drained(sidecar, "t")
    assert (await database.column("t"), await database.column("shares")) == ([1, 2, 3], [2, 3, 6])


async def test_an_asterisk_means_the_columns_of_its_time(start_sidecar, database):
    await database.create("t", "n UInt8, m UInt8, unsent UInt8")
    sidecar = await start_sidecar()
    await order(sidecar, "pause", table="t")
    assert fate(await send(sidecar, "INSERT INTO t (* EXCEPT unsent) FORMAT CSV", b"1,2\n")) == "buffered"
    await sidecar.app.context.catalog.refresh(key_of(sidecar, "t"), at_once=True)
    await database.query("ALTER TABLE t MODIFY COLUMN m UInt8 FIRST")
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert await database.query("SELECT n, m FROM t") == [{"n": 1, "m": 2}]
