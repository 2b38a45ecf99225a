"""Reading and checking in pieces gives what reading and checking all at once would."""

import random

import pytest

from sidecar.formats.base import Framed, FramingError
from sidecar.formats.registry import get_format
from sidecar.model import Column
from sidecar.schema import pieces
from sidecar.schema.bodies import GrowsTooLarge
from sidecar.schema.cells import Cells
from sidecar.schema.checker import Checker
from sidecar.schema.options import Options
from tests.schema.support import read_rows

COLUMNS = [Column("n", "UInt8"), Column("s", "String")]
ROWS = [b'{"n":1}', b'{"N":"2"}', b'{"n":300}', b'{"s":"}\n{"}', b'{"n":\n NaN\n}', b'{"s":"\xff"}', b"{}"]


def test_stored_rows_are_checked_alike_wherever_the_pieces_end(monkeypatch):
    """The same good bytes and the same rejects with the same numbers, also when rows hold line breaks."""
    rng, checker = random.Random(1), Checker(COLUMNS, Options())
    for _ in range(200):
        monkeypatch.setattr("sidecar.formats.json_rows._WINDOW", rng.choice([1, 9, 100, 10_000]))
        monkeypatch.setattr(pieces, "_ROWS_AT_ONCE", most := rng.choice([1, 3, 50]))
        stored = get_format("JSONEachRow").frame(b"\n".join(rng.choices(ROWS, k=rng.randint(1, 60))))
        whole, steps = checker.check(stored), list(pieces.check_stored(checker, stored.data))
        assert b"".join(step.data for step in steps) == whole.data
        assert [reject for step in steps for reject in step.rejects] == whole.rejects
        assert all(step.rows + len(step.rejects) <= most for step in steps)


def test_a_fault_far_into_a_body_is_named_by_its_place_in_the_body():
    """Not by its place in a piece."""
    start = b"s\n" + b"x\n" * 50_000
    with pytest.raises(FramingError, match=f"byte 0xe9 in position {len(start)}:"):
        read_rows(start + b"\xe9\nx\n", "", Options(), COLUMNS)
    with pytest.raises(GrowsTooLarge, match="at row 20001:"):
        read_rows(start, "", Options(), COLUMNS, 20_000 * len(b'{"s":"x"}\n'))


@pytest.mark.parametrize("saved_as", ["utf-16", "utf-16-le"])
def test_utf_16_needs_no_byte_order_mark(saved_as):
    """When the charset names it."""
    framed, _ = read_rows("s\né\n".encode(saved_as), "", Options(charset="utf-16"), COLUMNS)
    assert framed.data.decode() == '{"s":"é"}\n'


CELLS = {
    "n": ["1", "", "007", "300", " 2", "1\n2", "1,2", "\\N", " "],
    "S": ["a", "", '"', "%s", "a\nb", "\\N", "é\0"],
    "f": ["1.5", "1.234", "01.5", "1e3", "nan", "", "-0"],
    "t": ["2026-01-02 03:04:05", "2026-01-02 03:04:05.5", "2026-01-02 03:61:05", "", "x"],
    "pair": ["['2026-01-02','2026-01-02 03:04:05.5']", "['2026-01-02 03:04:05','2026-01-02 03:04:05']"],
    "computed": ["", "1"],
    "N": ["", "1"],
    "other": ["", "1"],
}


def test_cells_checked_by_column_end_as_they_do_row_by_row():
    """The same values, rejects and warnings, whichever cells share a block."""
    rng, options = random.Random(1), Options(text=True, delimiter=",")
    more = [Column("f", "Float64"), Column("t", "DateTime"), Column("pair", "Tuple(Date, DateTime)")]
    checker = Checker([*COLUMNS, *more, Column("computed", "UInt8", "MATERIALIZED", "1")], options)
    accepted = 0
    for _ in range(3000):
        keys = rng.sample(sorted(CELLS), rng.randint(1, 3))
        rows = [[rng.choice(CELLS[key]) for key in keys] for _ in range(rng.randint(1, 3))]
        cells = Cells(keys, [[None if cell == "\\N" else cell for cell in row] for row in rows])
        by_column, by_row = checker.check_cells(cells), checker.check(Framed(cells.data, cells.rows))
        assert by_column == by_row, (keys, rows)
        accepted += not by_column.rejects
    assert 300 < accepted < 2700
