import csv
import io
import json
import random

import pytest

from sidecar.formats import FramingError
from sidecar.model import Column
from sidecar.schema import Options, cut, pieces, read_rows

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
    """The first piece comes long before the file has been read, and the file stays open."""
    file = io.BytesIO(start + row * 1_000_000)
    assert next(cut(file, 1000, Options())).rows > 100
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
