"""An ALTER that comes between the look at a table and the insert changes no value."""

import struct

import pytest

from sidecar.clickhouse.client import Client
from tests.api.protocol.support import HOLD, fate, send
from tests.delivery.support import key_of, order

SCALE, SWAP, RENAME = "MODIFY COLUMN a Decimal(9, 3)", "MODIFY COLUMN b String FIRST", "RENAME COLUMN b TO c"
ZONE = "MODIFY COLUMN a DateTime('Asia/Tokyo')"
NOON = "2026-01-01 12:00:00"
BINARY = struct.pack("<i", 125) + b"\x01y"
AS_SENT = {"a": "12.5", "b": "y"}
AT_NOON = {"a": "2026-01-01 21:00:00", "b": "y"}
# The type of `a`, the format, the body and the change; then the row, or None for a dead letter.
CASES = [
    ("Decimal(9, 1)", "RowBinary", BINARY, SCALE, AS_SENT),
    ("Decimal(9, 1)", "RowBinaryWithNames", b"\x02\x01a\x01b" + BINARY, SCALE, AS_SENT),
    ("String", "Values", b"('12.5','y')", SWAP, AS_SENT),
    ("String", "CSV", b"12.5,y\n", SWAP, AS_SENT),
    ("String", "JSONEachRow", b'{"a":"12.5","b":"y"}', RENAME, None),
    ("DateTime('UTC')", "CSV", f"{NOON},y\n".encode(), ZONE, AT_NOON),
    ("DateTime('UTC')", "TSV", f"{NOON}\ty\n".encode(), ZONE, AT_NOON),
    ("DateTime('UTC')", "JSONCompactEachRow", f'["{NOON}","y"]'.encode(), ZONE, AT_NOON),
]


@pytest.mark.parametrize(("kind", "form", "body", "change", "row"), CASES, ids=[case[1] for case in CASES])
async def test_an_alter_after_the_look(start_sidecar, database, monkeypatch, kind, form, body, change, row):
    await database.create("t", f"a {kind}, b String")
    sidecar = await start_sidecar(batch=HOLD)
    await sidecar.app.context.catalog.refresh(key_of(sidecar, "t"), at_once=True)
    assert fate(await send(sidecar, f"INSERT INTO t FORMAT {form}", body)) == "buffered"
    insert, changes = Client.insert, [change]

    async def altering_first(client, statement, rows, *rest):
        if rows and changes:
            await database.query(f"ALTER TABLE t {changes.pop()}")
        await insert(client, statement, rows, *rest)

    monkeypatch.setattr(Client, "insert", altering_first)
    await order(sidecar, "flush", table="t")
    assert not changes
    rows = await database.query("SELECT * APPLY toString FROM t")
    assert [{name[9:-1]: value for name, value in each.items()} for each in rows] == ([row] if row else [])
    assert [letter["reason"] for letter in await sidecar.dead_letters()] == (
        [] if row else ["schema_changed"]
    )


async def test_the_header_takes_any_name_and_type(start_sidecar, database):
    columns = (
        """`a"b,\\t\\\\é` Enum8('x"\\n' = 1), p Tuple(x UInt8, `y z` String), m Map(String, Tuple(a UInt8))"""
    )
    await database.create("t", columns, deduplicates=False)
    sidecar = await start_sidecar(batch=HOLD)
    await database.query("""INSERT INTO t VALUES (1, (2, 'y'), map('k', tuple(3)))""")
    variants = [
        ("CSV", {"format_csv_delimiter": ";"}),
        ("CSV", {"input_format_with_names_use_header": 0, "input_format_with_types_use_header": 0}),
        ("TSV", {"input_format_tsv_crlf_end_of_line": 1, "output_format_tsv_crlf_end_of_line": 1}),
        ("JSONCompactEachRow", {}),
        ("RowBinary", {}),
    ]
    for form, settings in variants:
        body = (await send(sidecar, f"SELECT * FROM t FORMAT {form}", url=database.url, **settings)).body
        assert fate(await send(sidecar, f"INSERT INTO t FORMAT {form}", body, **settings)) == "buffered"
    await order(sidecar, "flush", table="t")
    assert await database.query("SELECT count() AS n FROM t GROUP BY toString(tuple(*))") == [{"n": 6}]
