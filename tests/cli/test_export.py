"""Whatever `dlq export` writes, `send` takes."""

import pytest

from sidecar.testing import eventually
from tests.api.protocol.support import send
from tests.delivery.support import stuck
from tests.delivery.test_binary import AWKWARD, parquet, written

WAIT = {"X-Sidecar-Wait": "1"}


@pytest.mark.parametrize(
    ("statement", "body"),
    [
        ("(s, n) SETTINGS format_csv_delimiter = ';' FORMAT CSV", b'"a;b";1\n'),
        ("VALUES", b"(1, unhex('613b62'))"),
        ("(s, n) FORMAT RowBinary", b"\3a;b\1"),
        ("FORMAT Parquet", parquet(n=[1], s=["a;b"])),
        ("(n, s) FORMAT JSONCompactEachRow", b'[1,"a;b"]\n'),
    ],
    ids=lambda value: value.split()[-1] if isinstance(value, str) else "",
)
async def test_whole_requests(command, sidecar, database, tmp_path, statement, body):
    """Rows that were set aside as they came land from their file, with no option given."""
    await database.create("u", "n UInt8, s String")
    await database.break_table("u")
    await send(sidecar, f"INSERT INTO u {statement}", body)
    await stuck(sidecar, "u")
    await sidecar.ops("POST", "skip", table="u")
    await eventually(lambda: sidecar.field("u", "dead_letters"), 1)
    await database.heal("u")
    (letter,) = await sidecar.dead_letters()
    shown = (await command("dlq", "show", letter["id"])).out
    assert "\\x" not in shown and ("which is binary" in shown) == statement.endswith(("Binary", "Parquet"))
    await command("dlq", "export", "-o", file := tmp_path / "out")
    assert file.read_bytes().strip() == body.strip()
    assert "Sent 1 row" in (await command("send", "u", file)).out
    assert await database.column("u", "(n, s)") == [[1, "a;b"]]


@pytest.mark.min_clickhouse("26.1", "JSON that reads back exactly for every type")
@pytest.mark.parametrize("is_text", [True, False])
async def test_a_mended_row_of_a_binary_body(command, sidecar, database, tmp_path, is_text):
    """Its other values land just as they were sent, also bytes that are not UTF-8."""
    values = [(kind, v) for kind, some in AWKWARD.items() for v in some if not (is_text and "unhex" in v)]
    casts = ", ".join(f"CAST({value} AS {kind}) AS c{i}" for i, (kind, value) in enumerate(values))
    columns = ", ".join(f"c{i} {kind}" for i, (kind, _) in enumerate(values))
    await database.create("u", f"n UInt8, {columns}, CONSTRAINT not_one CHECK n != 1")
    body = await written(sidecar, database, f"SELECT toUInt8(number) AS n, {casts} FROM numbers(2)", "Native")
    await send(sidecar, "INSERT INTO u FORMAT Native", body, headers=WAIT)
    await command("dlq", "export", "-o", file := tmp_path / "out")
    file.write_bytes(file.read_bytes().replace(b'{"n":1,', b'{"n":2,'))
    await command("send", "u", file)
    last = f"c{len(values) - 1}"
    sent, mended = await database.column("u", f"hex(formatRow('RowBinary', * EXCEPT (n, {last})))")
    assert sent == mended


async def test_read_as(command, sidecar, database):
    """Text is cut between rows, a bad row is named by its place, and a mistake stores nothing."""
    options = ("--read-as", "(n) FORMAT TSV", "--piece-size", "4")
    ran = await command("send", "t", "-", *options, stdin=b"1\n2\n3\nx\n5\n", status=3)
    assert "row 4: " in ran.err
    for mistake, words in [
        ("FORMAT Parket", "Unknown format"),
        ("(m) FORMAT TSV", "No such column m"),
        ("SETTINGS max_threads = 99 FORMAT TSV", "not max_threads"),
        ("SETTINGS input_format_allow_errors_num = 1 FORMAT TSV", "allow_errors"),
        ("SELECT 6", "must look like"),
        ("VALUES (6)", "must look like"),
    ]:
        reply = await sidecar.post("t", b"6\n", read_as=mistake)
        assert (reply.status, words in reply.json["error"]) == (400, True), reply
    assert await database.column("t") == [1, 2, 3, 5]
