import io
import json
import tracemalloc

import pytest

from sidecar.formats.base import BOM, Framed, FramingError, NotBufferable
from sidecar.formats.brackets import MAX_DEPTH, RowScanner
from sidecar.formats.registry import get_format
from sidecar.schema.pieces import joined

ROWS = get_format("JSONEachRow")
A, B = b'{"a":18446744073709551615}', b'{"b":[0.100000000000000000000000000001,"}\\n{\\""]}'


def for_ingest(body):
    return joined(ROWS.windows(body))


@pytest.mark.parametrize(
    "layout",
    [
        b"%s\n%s",
        b"%s%s",
        b"%s,%s",
        b"%s,\n%s,\n",
        b"[%s,%s]",
        b" [\n %s,\n %s\n]\n",
        b"\n%s\r\n\r\n%s;",
        BOM + b"%s %s",
    ],
)
def test_layouts(layout):
    """However objects are laid out, they come out one a line with every digit."""
    assert for_ingest(layout % (A, B)) == ROWS.frame(layout % (A, B)) == Framed(A + b"\n" + B + b"\n", 2)


@pytest.mark.parametrize("rows", [1, 2, 20_000])
def test_clean_ndjson_is_untouched(rows):
    """A clean body is not even copied."""
    body = (A + b"\n") * rows
    framed = ROWS.frame(body)
    assert framed.data is body
    assert framed.rows == rows


@pytest.mark.parametrize("body", [b"", b" \r\n", b"[]", BOM])
def test_no_rows(body):
    """Nothing is zero rows, not an error."""
    assert ROWS.frame(body) == Framed(b"", 0)


def test_as_many_lines_as_rows_is_not_enough():
    """Rows are counted as JSON, even where the lines happen to add up."""
    assert for_ingest(b'{"a":\n{}}\n{}{}\n') == Framed(b'{"a":{}}\n{}\n{}\n', 3)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(("start", "gap", "end"), [("", "\n", ""), ("[", ",", "]"), ("", ", ", "")])
def test_bodies_of_many_windows(indent, start, gap, end):
    """Long bodies keep every row, though strings and nested objects look like the gaps between rows."""
    rows = [{"n": n, "s": "},{" * (n % 50), "o": [{}, {}]} for n in range(6000)] + [{"s": "x" * 600_000}, {}]
    framed = for_ingest((start + gap.join(json.dumps(row, indent=indent) for row in rows) + end).encode())
    assert framed.rows == len(rows)
    assert [json.loads(line) for line in framed.data.splitlines()] == rows


def test_memory_does_not_go_by_rows():
    """Half a million tiny rows need no object each at the same time."""
    body = b"{}  \n" * 500_000
    tracemalloc.start()
    try:
        assert ROWS.frame(body).rows == 500_000
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{}\n{"a":1', "row 2: a bracket from byte 3 on is never closed"),
        (b'{}\n{"a":"b}\n', "row 2: the string at byte 8 is never closed"),
        (b'{"a":[1}]', r"row 1: expected \] at byte 7"),
        (b"[{},{}", "not closed after row 2"),
        (b"[{}][{}]", "more follows the array"),
        (b"{}\n7\n{}", "row 2 is not a JSON object: byte 3"),
        (b"[[1]]", "row 1 is not a JSON object"),
        (b"{};{}", "row 2 is not a JSON object"),
        (BOM + b"{},,{}", "row 2 is not a JSON object: byte 6"),
        pytest.param(b"{}\n" * 100_000 + b"x", "row 100001 is not a JSON object: byte 300000", id="late"),
        pytest.param(b'{"a":' * 1_000_000, "row 1 nests deeper than 256", id="deep"),
    ],
)
def test_broken_bodies(body, message):
    """Both entrances refuse a body whose rows cannot be told apart, and say where and why."""
    for frame in for_ingest, ROWS.frame:
        with pytest.raises(FramingError, match=message):
            frame(body)


@pytest.mark.parametrize(
    "row", [b'{"a":NaN}', b'{"a":"\xff"}', b'{"a":"x\ny"}', b'{"a":"\\ud800"}', b'{"a":[[[[[1,]]]]]}']
)
def test_a_well_bracketed_row_is_a_row(row):
    """What is not strict JSON is kept as it is, for the row check or ClickHouse to judge alone."""
    body = b"{}\n%s\n{}\n" % row
    assert for_ingest(body) == ROWS.frame(body) == Framed(body, 3)
    assert ROWS.split(body) == [b"{}\n", row + b"\n", b"{}\n"]


@pytest.mark.parametrize("core", [b"1", b"NaN"])
def test_depth_limit_is_exact(core):
    """The stated depth passes, one more does not, and brackets in strings do not count."""

    def nested(depth):
        return b'{"s":"%s","a":%s%s%s}' % (b"[" * 999, b"[" * (depth - 1), core, b"]" * (depth - 1))

    assert ROWS.frame(nested(MAX_DEPTH)).rows == 1
    with pytest.raises(NotBufferable, match="row 2 nests deeper"):
        ROWS.frame(b"{}" + nested(MAX_DEPTH + 1))


def test_compact_header():
    """Names and types leave the data, wherever the line breaks are."""
    form = get_format("JSONCompactEachRowWithNamesAndTypes")
    assert form.frame(b'["a"],["Int8"] [1]\n[\n2]') == Framed(b"[1]\n[\n2]\n", 2, b'["a"]\n["Int8"]\n')
    with pytest.raises(FramingError, match="needs a row of types"):
        form.frame(b'["a"]')


@pytest.mark.parametrize("step", [1, 3, 1000])
def test_a_file_is_scanned_as_it_is_read(step):
    """Wherever a read ends, the rows are the same, and a fault is named by its line."""
    file = io.BytesIO(b" [%s ,\n%s]\n[%s] %s\n{" % (A, B, A, B))
    scanner = RowScanner(b"", b"{", lambda size: file.read(step))
    assert [scanner.next_row() for _ in range(4)] == [A, B, A, B]
    with pytest.raises(FramingError, match=r"^line 4: row 5: .* never closed"):
        scanner.next_row()
