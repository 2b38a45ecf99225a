"""Reads CSV and TSV with a header, as programs and spreadsheets write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from statistics import median_high
from typing import NamedTuple

from msgspec import Struct

from sidecar.formats.base import FramingError
from sidecar.formats.json_values import quote
from sidecar.schema.cells import Cells
from sidecar.schema.names import Names
from sidecar.schema.options import Options
from sidecar.schema.values import shorten
from sidecar.sql.quoting import unescape

MAX_CELL = 2**30
_SAMPLE_LINES = 1000
_SAMPLE_ROWS = 100
_NULL = r"\N"
_TELLING_NUMBER = re.compile(
    r"\t-?(?:(?P<comma>[\d.]+,(?:\d\d?|\d{4,}))|(?P<point>[1-9]\d{0,2}\.\d{3}))(?![^\t])"
)


class Row(Struct, gc=False):
    line: int
    """Where it begins, from 1."""
    cells: list[str]
    reach: int
    """The number of cells up to the last one that is not blank."""
    source: str
    span: int
    """The number of lines that it takes."""


class _Candidate(NamedTuple):
    """How the file reads under one delimiter."""

    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""
    titles: list[Row]
    header: Row
    regular: int
    """How many sampled rows have as many cells as the header."""


class Sheet:
    """The header and the rows of a file. The header is the first row as wide as most of those after it.

    `names` only choose between delimiters and confirm the header, so a file reads the same without them.
    """

    def __init__(self, lines: Iterable[str], options: Options, names: Names | None) -> None:
        # The csv module keeps this limit for the whole process, and its default is below what users bring.
        csv.field_size_limit(MAX_CELL)
        self._backslash = options.backslash
        self._decimal = options.decimal
        lines = iter(lines)
        sample = list(islice(lines, _SAMPLE_LINES))
        delimiters = options.delimiter or ",\t;|"
        if sample and (declared := re.fullmatch(r'(?i)"?sep=([,;\t|])"?[,;\t|\s]*', sample[0])):
            delimiters, sample[0] = declared[1], "\n"
        # All delimiters that the sample lacks read it alike, so the first stands for them.
        text = "".join(sample)
        spare = next((mark for mark in delimiters if mark not in text), "")
        tried = (mark for mark in delimiters if mark in (spare, "\t") or mark in text)
        layouts = [layout for delimiter in tried if (layout := self._layout(sample, delimiter))]
        if not layouts:
            # A misplaced quote may be the cause. Reading the file again raises that error.
            next(self._rows(chain(sample, lines), delimiters[0], spaced=False), None)
            raise FramingError(f"no header line stands in the first {_SAMPLE_LINES} lines: add one")
        best = max(layouts, key=lambda layout: _merit(layout, names))
        self.delimiter, self._spaced, self.titles, self.header, _ = best
        self._lines = chain(sample[self.header.line + self.header.span - 1 :], lines)
        self._marks_seen: dict[str | None, str] = {}
        """The check sees one value at a time, so a file with two decimal marks is refused here."""
        self.keys = [
            cell.strip() or f"column {number}"
            for number, cell in enumerate(self.header.cells[: self.header.reach], 1)
        ]
        if repeated := [key for key, count in Counter(self.keys).items() if count > 1]:
            raise FramingError(
                f"line {self.header.line} names {shorten(quote(repeated[0]))} twice: rename one"
            )

    def confirm(self, names: Names | None) -> None:
        """Refuses a header that may be a row of data, and a title that may be the header."""
        shown = f"line {self.header.line} ({shorten(self.header.source.strip())})"
        if names is None:
            if not _reads_as_names(self.header) or any(_filled(title) > 1 for title in self.titles):
                raise FramingError(
                    f"{shown} may not be the header, and ClickHouse cannot be asked for the table's columns "
                    "now: begin the file with its header, or send it again later"
                )
            return
        known = _known(self.header, names)
        for title in self.titles:
            if _known(title, names) > min(known, 1):
                raise _ragged(self.header, title)
        if not known:
            raise FramingError(
                f"{shown} should be the header but names no column of the table: send JSON with nothing "
                "before its first { or [, or CSV or TSV that begins with the names of its columns (with "
                "curl, by --data-binary rather than -d)"
            )

    def rows(self) -> Iterator[Row]:
        """The rows below the header that are not empty. The file can be read once, by this or by `blocks`."""
        return self._checked_rows(self._lines, self.header.line + self.header.span)

    def blocks(self, most_rows: int, size: int) -> Iterator[Cells]:
        """The rows, about `size` characters at a time, counting the header's names once for each line."""
        line = self.header.line + self.header.span
        while lines := self._take(most_rows, size):
            end = line + len(lines)
            if not (rows := self._plain_rows(lines)):
                # The last row may go on past these lines.
                for row in self._checked_rows(chain(lines, self._lines), line):
                    rows.append(self._unescaped(row) if "\\" in row.source else row.cells)
                    if row.line + row.span >= end:
                        end = row.line + row.span
                        break
            if rows:
                yield Cells(self.keys, rows)
            line = end

    def _take(self, most: int, size: int) -> list[str]:
        lines, names = [], sum(map(len, self.keys))
        for line in islice(self._lines, most):
            lines.append(line)
            if (size := size - names - len(line)) <= 0:
                break
        return lines

    def _plain_rows(self, lines: list[str]) -> list[Sequence[str | None]]:
        """The rows of lines that only have to be split. Empty if any needs what `_checked_rows` does."""
        if self._spaced or '"' in (text := "".join(lines)) or "\\" in text:
            return []
        rows = [line.rstrip("\r\n").split(self.delimiter) for line in lines]
        is_plain = (
            set(map(len, rows)) == {self.header.reach}
            and all(map(str.strip, map(itemgetter(0), rows)))  # so no row is blank
            and self._decimal_marks(chain.from_iterable(rows)).keys() <= self._marks_seen.keys()
        )
        return [*rows] if is_plain else []

    def _checked_rows(self, lines: Iterable[str], line: int) -> Iterator[Row]:
        header, seen = self.header, self._marks_seen
        for row in self._rows(lines, self.delimiter, self._spaced, line):
            for mark, number in self._decimal_marks(row.cells).items():
                seen.setdefault(mark, f"line {row.line} has {shorten(number)}")
            if len(seen) == 2:
                raise FramingError(f"{' but '.join(seen.values())}: add decimal=comma or decimal=point")
            if not row.reach <= header.reach <= len(row.cells):
                raise _ragged(row, header)
            yield row

    def _decimal_marks(self, cells: Iterable[str]) -> dict[str | None, str]:
        """A number for each mark that the cells show. Beside 0,5, the number 2.500 may mean 2500."""
        found: dict[str | None, str] = {}
        if self.delimiter in "\t|" and not self._decimal:
            for number in _TELLING_NUMBER.finditer("\t" + "\t".join(cells)):
                found.setdefault(number.lastgroup, number[0].strip())
        return found

    def _unescaped(self, row: Row) -> Sequence[str | None]:
        return [self._backslashed(cell, row) if "\\" in cell else cell for cell in row.cells]

    def _backslashed(self, cell: str, row: Row) -> str | None:
        if cell == _NULL and self._backslash != "text":
            return None
        if self.delimiter == "\t" and self._backslash == "escape":
            if "\\'" in cell and re.match(r"[\[({][^\\]*'", cell):
                return cell  # An array as ClickHouse writes it. Unescaped, its strings would end early.
            try:
                return unescape(cell.encode()).decode()
            except ValueError:
                raise FramingError(
                    f"line {row.line} has an escape that is not text in {shorten(cell)}: double its backslash"
                ) from None
        if self.delimiter == "\t" and not self._backslash and re.search(r"\\[\\'0bfnrt]", cell):
            raise FramingError(
                f"line {row.line} has a backslash in {shorten(cell)}: add backslash=escape if a database "
                "wrote the file, or backslash=text if it stands for itself"
            )
        return cell

    def _layout(self, sample: list[str], delimiter: str, spaced: bool = False) -> _Candidate | None:
        rows: list[Row] = []
        # The sample may end inside a quoted cell, and a wrong delimiter misplaces quotes.
        with suppress(FramingError):
            rows.extend(islice(self._rows(sample, delimiter, spaced), _SAMPLE_ROWS))
        reaches = [row.reach for row in rows]
        for place, row in enumerate(rows):
            below = rows[place + 1 :]
            # The last rows count too, for a short table under many lines of notes.
            if below and row.reach < max(median_high(reaches[place + 1 :]), median_high(reaches[-3:])):
                continue
            later_names = row.cells[1 : row.reach]
            if (
                not spaced
                and later_names
                and all(cell[:1] == " " and cell[-1] != " " for cell in later_names)
            ):
                return self._layout(sample, delimiter, spaced=True)
            regular = sum(len(other.cells) == len(row.cells) for other in below)
            return _Candidate(delimiter, spaced, rows[:place], row, regular)
        return None

    def _rows(self, lines: Iterable[str], delimiter: str, spaced: bool, line: int = 1) -> Iterator[Row]:
        taken: list[str] = []

        def take() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        quotechar = None if delimiter == "\t" and self._backslash == "escape" else '"'
        try:
            for cells in csv.reader(
                take(), delimiter=delimiter, quotechar=quotechar, skipinitialspace=spaced, strict=True
            ):
                reach = len(cells)
                while reach and not cells[reach - 1].strip():
                    reach -= 1
                if reach:
                    yield Row(line, cells, reach, "".join(taken), len(taken))
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            remedy = ", or add backslash=escape if quotes are plain text" if delimiter == "\t" else ""
            raise FramingError(
                f"line {line} has a quote out of place ({error}): close the cell's quote and double any "
                f"quote inside it{remedy}"
            ) from None


def _merit(layout: _Candidate, names: Names | None) -> tuple[int, bool, int, int]:
    header = layout.header
    known = max(_known(row, names) for row in (*layout.titles, header)) if names else 0
    return known, header.reach > 1 and _reads_as_names(header), layout.regular, header.reach


def _known(row: Row, names: Names) -> int:
    return sum(bool(names.matches(cell)) for cell in set(row.cells))


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _reads_as_names(row: Row) -> bool:
    return not any(re.fullmatch(r"\s*[-+]?\d[-\d.,;:/\sTZ]*", cell) for cell in row.cells)


def _ragged(row: Row, header: Row) -> FramingError:
    count = row.reach if row.reach > header.reach else len(row.cells)
    cells = "1 cell" if count == 1 else f"{count} cells"
    return FramingError(
        f"line {row.line} has {cells} but the header on line {header.line} has {header.reach}: give "
        "each row a cell for each name, and put quotes around a cell that holds the delimiter"
    )
