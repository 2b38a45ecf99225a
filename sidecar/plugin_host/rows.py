"""A request's rows as dicts for `before_store`, and back into something that can be stored. Pure.

CSV and TSV go back into their own format, because only ClickHouse knows what a cell's text means.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sidecar.formats.base import Framed
from sidecar.formats.delimited import CSV, TSV, unescape_tsv, unquote_csv
from sidecar.formats.json_rows import JSONCompactEachRow, JSONEachRow
from sidecar.formats.registry import get_format, setting
from sidecar.formats.request import frame_request
from sidecar.model import Column, Shape
from sidecar.plugin import RowsRefused
from sidecar.plugin_host.pieces import RowPieces
from sidecar.plugin_host.values import from_json, from_json_quickly, to_json_lines, to_text
from sidecar.schema.names import Names
from sidecar.sql.insert import parse_column_list
from sidecar.sql.quoting import quote_name

Row = dict[str, Any]

FORMATS = "JSONEachRow, JSONCompactEachRow, CSV or TSV"
_SKIP_UNKNOWN = "input_format_skip_unknown_fields"
_USE_HEADER = "input_format_with_names_use_header"
_CRLF = "input_format_tsv_crlf_end_of_line"
_ABSENT = object()
_QUICK_BYTES = 1 << 20
"""Up to this size JSON is decoded at once, since it cannot have too many values."""


class _Cell(str):
    """A cell that would be spelt otherwise if written anew. If unchanged, it is stored as it came."""

    __slots__ = ("reader", "spelling")

    spelling: str
    reader: object
    """The spelling means nothing to another request's writer, should a plugin keep the value."""


class _CsvCells:
    def __init__(self, form: CSV, settings: Mapping[str, str]) -> None:
        self._format = form
        self.delimiter = form.delimiter
        self._null = settings.get("format_csv_null_representation", r"\N")
        self._empty_is_default = setting(settings, "input_format_csv_empty_as_default", "1") == "1"

    def read(self, record: bytes) -> list[Any]:
        return list(itertools.starmap(self._value, self._format.cells(record)))

    def write(self, value: Any) -> str:
        if value is _ABSENT or value is None:
            return self._null if value is None else ""
        if isinstance(value, _Cell) and value.reader is self:
            return value.spelling
        return '"' + to_text(value).replace('"', '""') + '"'

    def _value(self, spelling: str, quoted: str) -> Any:
        if not spelling and self._empty_is_default:
            return _ABSENT
        if spelling == self._null:
            return None
        if quoted and quoted != spelling:
            raise ValueError("text follows a cell's closing quote")
        return unquote_csv(quoted) if quoted else _cell(self, spelling, spelling)


class _TsvCells:
    delimiter = "\t"
    _ESCAPES = str.maketrans({"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"})

    def __init__(self, form: TSV, settings: Mapping[str, str]) -> None:
        self._format = form
        self._null = settings.get("format_tsv_null_representation", r"\N")

    def read(self, record: bytes) -> list[Any]:
        return list(map(self._value, self._format.cells(record)))

    def write(self, value: Any) -> str:
        if value is _ABSENT or value is None:
            return self._null
        if isinstance(value, _Cell) and value.reader is self:
            return value.spelling
        # ClickHouse reads an array's own escapes straight from the cell, so they are not escaped again.
        return to_text(value) if isinstance(value, list | tuple) else to_text(value).translate(self._ESCAPES)

    def _value(self, spelling: str) -> Any:
        if spelling == self._null:
            return None
        if "\\" not in spelling:
            return spelling
        return _cell(self, unescape_tsv(spelling), spelling)


def _cell(reader: object, text: str, spelling: str) -> _Cell:
    cell = _Cell(text)
    cell.spelling, cell.reader = spelling, reader
    return cell


class _Written(NamedTuple):
    """A piece as text. Lines of CSV and TSV have a cell for each of the `keys` that were known by then."""

    data: bytes
    rows: int
    keys: int


class RowCodec:
    """Reads one request's rows and writes what the plugins made of them, a piece at a time."""

    def __init__(self, shape: Shape, columns: Sequence[Column]) -> None:
        """`columns` is empty if the table has never been seen. Raises `RowsRefused` for other formats."""
        self._shape = shape
        self._settings = settings = dict(shape.settings)
        self._format = form = get_format(shape.format, settings)
        if not isinstance(form, JSONEachRow | JSONCompactEachRow | CSV | TSV):
            raise RowsRefused(
                f"they cannot be shown this {shape.format}: send {FORMATS}, with named columns and the "
                "format's usual settings"
            )
        self._cells: _CsvCells | _TsvCells | None = None
        if isinstance(form, CSV):
            self._cells = _CsvCells(form, settings)
        elif isinstance(form, TSV):
            self._cells = _TsvCells(form, settings)
        self._listed = parse_column_list(shape.columns).names
        if shape.columns and not self._listed:
            raise RowsRefused("the column list holds a pattern: name each column, or none")
        self._columns = columns
        self._known = {column.name for column in columns}
        self._names = _names_of((*self._listed, *self._known))
        self._keys_read: set[str] = set()
        self._rows_read = 0
        self._keys_written: dict[str, None] = {}
        self._written: list[_Written] = []

    def pieces(self, framed: Framed) -> RowPieces:
        return RowPieces(self._format, framed.data)

    def read(self, piece: bytes) -> list[Row]:
        """Keys are spelt as the columns that they stand for. Raises `RowsRefused`."""
        rows: list[Row] = []
        spellings: dict[tuple[str, ...], tuple[str, ...]] = {}
        try:
            for row in self._rows(piece):
                if (names := spellings.get(keys := tuple(row))) is None:
                    names = spellings[keys] = self._column_names(keys)
                rows.append(row if names == keys else dict(zip(names, row.values(), strict=True)))
        except (ValueError, ArithmeticError, RecursionError) as error:
            number = self._rows_read + len(rows) + 1
            raise RowsRefused(f"row {number} cannot be read ({_problem(error)}): correct it") from None
        self._rows_read += len(rows)
        keys_read = {name for names in spellings.values() for name in names}
        if self._listed and setting(self._settings, _SKIP_UNKNOWN, "1") == "1":
            # ClickHouse would skip these. Left in, they would keep a plugin from filling the column.
            for name in (keys_read & self._known).difference(self._listed):
                keys_read.remove(name)
                for row in rows:
                    row.pop(name, None)
        self._keys_read |= keys_read
        return rows

    def write(self, rows: Sequence[Row]) -> int:
        """Returns their size. Raises TypeError, ValueError or RecursionError for what cannot be stored."""
        keys = self._keys_written
        keys.update(dict.fromkeys(itertools.chain.from_iterable(rows)))
        if self._cells:
            data = self._lines([row.get(key, _ABSENT) for key in keys] for row in rows)
        else:
            data = to_json_lines(rows)
        self._written.append(_Written(data, len(rows), len(keys)))
        return len(data)

    def finish(self) -> tuple[Shape, Framed]:
        """All that was written. Raises as `write` does, and `FramingError`."""
        keys, written, self._written = list(self._keys_written), self._written, []
        if not written:
            return self._shape, Framed(b"", 0)
        added = [key for key in keys if key not in self._keys_read]
        settings = {name: value for name, value in self._settings.items() if name not in (_USE_HEADER, _CRLF)}
        if added and self._known and self._keys_read.intersection(keys) <= self._known:
            settings[_SKIP_UNKNOWN] = "0"  # a plugin's misspelt key must not be skipped in silence
        if not keys:
            name, data = "JSONEachRow", b"{}\n" * sum(piece.rows for piece in written)
        elif self._cells:
            name = self._format.name[:3] + "WithNames"
            data = b"".join([self._lines([keys]), *map(self._with_every_key, written)])
        else:
            name, data = "JSONEachRow", b"".join(piece.data for piece in written)
        del written
        name, kept, framed = frame_request(name, settings, data)
        removed = self._keys_read.difference(keys)
        listed = dict.fromkeys([*(name for name in self._listed if name not in removed), *added])
        columns = (
            f"({', '.join(map(quote_name, listed))})" if self._listed and listed else self._shape.columns
        )
        return Shape(name, columns, framed.header, tuple(sorted(kept.items())), self._shape.token), framed

    def _lines(self, lines: Iterable[Iterable[Any]]) -> bytes:
        cells = self._cells
        assert cells
        text = "".join([cells.delimiter.join(map(cells.write, line)) + "\n" for line in lines])
        return text.encode(errors="surrogateescape")

    def _with_every_key(self, piece: _Written) -> bytes:
        """Adds a cell to each line for each key that only a later piece has brought."""
        missing = len(self._keys_written) - piece.keys
        if not missing:
            return piece.data
        if not piece.keys:
            return self._lines([[_ABSENT] * missing]) * piece.rows
        assert self._cells
        ending = self._cells.delimiter.encode() + self._lines([[_ABSENT] * missing])
        return b"".join(line[:-1] + ending for line in self._format.split(piece.data))

    def _rows(self, data: bytes) -> Iterator[Row]:
        if not isinstance(self._format, JSONEachRow):
            positional = self._positional_keys()
            yield from (self._row(record, positional) for record in self._format.split(data))
        elif len(data) <= _QUICK_BYTES and (rows := from_json_quickly(data)):
            yield from rows
        else:
            yield from (from_json(record.decode()) for record in self._format.split(data))

    def _row(self, record: bytes, positional: Sequence[str]) -> Row:
        values = self._values(record)
        if len(values) == len(positional) + 1 and values[-1] is _ABSENT:  # CSV may end with a delimiter
            values.pop()
        if len(values) != len(positional):
            raise ValueError(f"it has {len(values)} values for {len(positional)} columns")
        return {key: value for key, value in zip(positional, values, strict=True) if value is not _ABSENT}

    def _values(self, record: bytes) -> list[Any]:
        if self._cells:
            return self._cells.read(record)
        return list(from_json(record.decode()))

    def _positional_keys(self) -> Sequence[str]:
        if self._shape.header and setting(self._settings, _USE_HEADER, "1") == "1":
            header = self._values(self._format.split(self._shape.header)[0])
            if not all(isinstance(name, str) for name in header) or len(set(header)) < len(header):
                raise RowsRefused("the header must give each column a name of its own")
            return list(map(str, header))
        filled = [column.name for column in self._columns if column.default_kind in ("", "DEFAULT")]
        if not (self._listed or filled):
            raise RowsRefused("the table's columns are not known now: list them in the statement")
        return self._listed or filled

    def _column_names(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        """So that `Email`, which would be stored in the column `email`, cannot slip past a plugin."""
        names = tuple(found[0] if len(found := self._names.matches(key)) == 1 else key for key in keys)
        if len(set(names)) < len(names):
            raise ValueError("it names a column twice")
        return names


def _problem(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return str(error) if isinstance(error, ValueError) else "a number is huge"


_names_of = functools.lru_cache(64)(Names)
