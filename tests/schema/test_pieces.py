import csv
import io
import json
import random

import pytest

from sidecar.formats.base import FramingError
from sidecar.model import Column
from sidecar.schema import pieces
from sidecar.schema.delimited import Sheet
from sidecar.schema.options import Options
from sidecar.schema.pieces import cut
from tests.schema.support import read_rows

COLUMNS = [Column(name, "String") for name in ("id", "a", "b")]


def some_file(rng):
    def text():
        return "".join(
            rng.choices(["x", "é", "😀", "\n", "\r\n", '"', ",", ";", "}", "]", " "], k=rng.randint(0, 6))
        )

    rows = [{"id": 10**20 + n, "a": text(), "b": text()} for n in range(rng.randint(1, 40))]
    style = {"indent": rng.choice([None, 2]), "ensure_ascii": rng.random() < 0.5}
    sheet = io.StringIO(newline="")
    sheet.write(rng.choice(["", "Report\r\n\r\n"]))
    csv.writer(sheet, delimiter=rng.choice(",;\t")).writerows([list(rows[0]), *(r.values() for r in rows)])
    forms = [json.dumps(rows, **style), "\n".join(json.dumps(row, **style) for row in rows), sheet.getvalue()]
    return rng.choice(forms).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])), len(rows)


def test_pieces_read_as_the_whole_file(monkeypatch):
    """Wherever reads and pieces end, the records and their options are those of the file sent whole."""
    rng = random.Random(6)
    for _ in range(300):
        monkeypatch.setattr(pieces, "_BLOCK", rng.choice([1, 7, 100, 10_000]))
        (data, rows), size = some_file(rng), rng.choice([1, 200, 1000])
        whole, options = read_rows(data, "", Options(), COLUMNS)
        cuts = list(cut(io.BytesIO(data), size, Options()))
        read = [read_rows(piece.body, piece.content_type, Options(), COLUMNS) for piece in cuts]
        assert whole.rows == rows
        assert b"".join(framed.data for framed, _ in read) == whole.data
        assert [(framed.rows, its) for framed, its in read] == [(piece.rows, options) for piece in cuts]
        assert all(len(piece.body) <= size or piece.rows == 1 for piece in cuts)


@pytest.mark.parametrize(("start", "row"), [(b"[", b'{"id":1},'), (b"id,a\n", b"1,x\n")])
def test_a_file_is_streamed(start, row):
    """The first piece comes long before the file has been read."""
    file = io.BytesIO(start + row * 1_000_000)
    pieces = cut(file, 1000, Options())
    assert next(pieces).rows > 100
    assert file.tell() < 500_000


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b'{"id":1}\n' * 40_000 + b'{"id":]\n{"id":1}', "line 40001"),
        (b'[{"id":1},\n{"id":2}', "line 2: the array is not closed"),
        (b'{"id":1}\n{"a":"x', "line 2"),
        (b"[1]", "not a JSON object"),
        (b"id,a\n" + b"1,x\n" * 2000 + b"1\n", "line 2002 has 1 cell"),
        (b"id,a\n1,\xe9\n", "charset="),
    ],
    ids=range(6),
)
def test_a_fault_is_named_by_its_line_in_the_file(data, said):
    """A file that is cut short or broken never looks complete."""
    with pytest.raises(FramingError, match=said):
        list(cut(io.BytesIO(data), 1000, Options()))


@pytest.mark.parametrize("data", [b"", b"\r\n \n", b"[]", b"id,a\n"])
def test_a_file_without_rows_has_no_pieces(data):
    """Nothing is sent for it."""
    assert list(cut(io.BytesIO(data), 1000, Options())) == []


def test_blocks_of_any_size_give_the_rows_and_faults_that_single_rows_give():
    dice, faults = random.Random(18), 0
    usual, odd = ("a", "17", "b c"), ("", " ", '"x\ny"', '"q"""', 'a"b', '"', "0,5", "2.500", "a\0", "\x1c")

    def outcome(rows):
        try:
            return list(rows)
        except FramingError as error:
            return str(error)

    def line(delimiter):
        cells = (dice.choice(odd if dice.random() < 0.08 else usual) for _ in range(3))
        row = dice.choices([delimiter.join(cells), "", delimiter * 2, "a"], [60, 2, 2, 0.3])[0]
        return row + dice.choice(("\n", "\r\n", "\r"))

    for _ in range(1500):
        delimiter = dice.choice(",;\t|")
        text = delimiter.join("xyz") + "\n" + "".join(line(delimiter) for _ in range(dice.randrange(1, 20)))
        try:
            by_row, by_block = (
                Sheet(io.StringIO(text, newline=""), Options(delimiter=delimiter), None) for _ in range(2)
            )
        except FramingError:
            continue
        expected = outcome(tuple(row.cells[: len(by_row.keys)]) for row in by_row.rows())
        blocks = by_block.blocks(dice.randrange(1, 8), dice.randrange(1, 200))
        assert outcome(row for b in blocks for row in zip(*b.columns.values(), strict=True)) == expected, text
        faults += isinstance(expected, str)
    assert 100 < faults < 1000
