"""CSV and TSV. Every line is a row, a blank one too, as in ClickHouse."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from itertools import islice

from sidecar.formats.base import BOM, Format, Framed, FramingError, NotBufferable, last_match, take_header
from sidecar.sql.quoting import unescape

_MAX_DEPTH = 16
_QUOTED = r'(?:"[^"]*+")++'
_TSV_CELL = re.compile(r"(?s)((?:[^\\\t\n]++|\\.)*+)[\t\n]")


class Delimited(Format, ABC):
    """Rows that end at a newline, unless a quote or an escape protects it."""

    merges = True
    has_records = True

    def __init__(self, name: str, header_rows: int, record: bytes) -> None:
        super().__init__(name)
        self.header_rows = header_rows
        self._record = re.compile(record, re.DOTALL)
        # What is left when no record matches is taken whole, or the search would begin again at each byte.
        self._record_or_rest = re.compile(record + b"|.+", re.DOTALL)

    def frame(self, body: bytes) -> Framed:
        data = body.removeprefix(BOM)
        if data and not data.endswith(b"\n"):
            data += b"\n"
        if self._is_plain(data):
            framed = Framed(data, data.count(b"\n"))
        else:
            rows, last = last_match(self._record_or_rest, data)
            if not self._record.fullmatch(last[0]):
                raise self._fault(rows, last[0])
            framed = Framed(data, rows)
        if not self.header_rows:
            return framed
        return take_header(framed, self.head(data, self.header_rows), self.header_rows, self.name)

    def split(self, data: bytes) -> list[bytes]:
        return self._record_or_rest.findall(data)

    def sizes(self, data: bytes) -> Iterator[int]:
        return (match.end() - match.start() for match in self._record_or_rest.finditer(data))

    def head(self, data: bytes, count: int) -> list[bytes]:
        """The first pieces of `split`."""
        return [match[0] for match in islice(self._record_or_rest.finditer(data), count)]

    @abstractmethod
    def fields(self, record: bytes) -> list[str]:
        """The values of one record, as ClickHouse reads them into strings."""

    @abstractmethod
    def _is_plain(self, data: bytes) -> bool:
        """True only if each newline ends a record."""

    @abstractmethod
    def _fault(self, row: int, rest: bytes) -> FramingError:
        """Why `rest` does not begin with a record."""


class CSV(Delimited):
    def __init__(self, name: str, header_rows: int, delimiter: bytes = b",") -> None:
        # A quote opens only at the start of a field, blanks aside. Elsewhere it is an ordinary character.
        parts = {b"d": re.escape(delimiter), b"quoted": _QUOTED.encode()}
        field = rb'[ \t]*+(?:%(quoted)s(?!")|(?!"))[^%(d)s\n]*+' % parts
        # The first alternative strides from quote to quote, the second goes field by field.
        usual = rb'[^"\n]*+(?:(?<![^%(d)s\n])%(quoted)s[^"\n]*+)*+\n' % parts
        general = rb"%s(?:%s%s)*+\n" % (field, parts[b"d"], field)
        # ClickHouse takes LF CR for one line end, so a leading CR would belong to whichever row came before.
        super().__init__(name, header_rows, rb"(?!\r[^\n])(?:%s|%s)" % (usual, general))
        self._paired = re.compile(rb'[^"]*+(?:(?<![^%(d)s\n])%(quoted)s[^"]*+)*+' % parts)
        self.delimiter = delimiter.decode()
        ends = re.escape(self.delimiter) + r"\n"
        self._cell = re.compile(rf"([ \t]*+({_QUOTED})?+[^{ends}]*+)[{ends}]")

    def has_stray_quote(self, data: bytes) -> bool:
        """False only if every quote opens or closes a field, or is doubled inside one."""
        return b'"' in data and not self._paired.fullmatch(data)

    def frame(self, body: bytes) -> Framed:
        # ClickHouse trims a field only if something follows it, so the newline that we add would change it.
        if body.endswith((b" ", b"\t", b"\r")):
            raise NotBufferable("line_ends", "the body ends in white space: end its last line with LF")
        return super().frame(body)

    def cells(self, record: bytes) -> list[tuple[str, str]]:
        """Each cell of one record as it is spelt, trimmed, with its quoted part if it begins with one."""
        found = self._cell.findall(record.decode(errors="surrogateescape"))
        return [(spelling.strip(" \t\r"), quoted) for spelling, quoted in found]

    def fields(self, record: bytes) -> list[str]:
        return [unquote_csv(quoted) if quoted else spelling for spelling, quoted in self.cells(record)]

    def _is_plain(self, data: bytes) -> bool:
        return b'"' not in data and (b"\r" not in data or not (data[:1] == b"\r" or b"\n\r" in data))

    def _fault(self, row: int, rest: bytes) -> FramingError:
        if rest.startswith(b"\r"):
            return NotBufferable("line_ends", f"row {row} begins with a CR: end lines with LF or CR LF")
        return FramingError(
            f'row {row} of the body has a quote that is never closed: inside quotes, write ""'
        )


@cache
def _open_bracket() -> re.Pattern[bytes]:
    """Finds a field that begins as an array, tuple or map would, and is not closed within its row."""
    flat = rb"[^'()\[\]{}\n]++|'(?:[^'\\\n]++|\\x[0-9a-fA-F]{2}|\\[^x])*+'"
    rest = rb"(?:%s)*+[)\]}]" % flat
    for _ in range(_MAX_DEPTH - 1):
        rest = rb"(?:%s|[(\[{]%s)*+[)\]}]" % (flat, rest)
    # Text such as `(see above` or `{"a":` is neither: ClickHouse would refuse it before the row's end.
    literal = rb"[(\[{\s]{32}|[(\[{ \t\r\f\v]*+(?:'|[\w.+-]*+[ \t\r\f\v]*+[,:)\]}\n])"
    return re.compile(rb"[(\[{](?<![^\t\n].)(?=%s)(?!%s)" % (literal, rest))


class TSV(Delimited):
    def __init__(self, name: str, header_rows: int, *, crlf: bool = False) -> None:
        # After \x ClickHouse takes two bytes, whatever they are.
        super().__init__(name, header_rows, rb"(?:[^\\\n]++|\\x..|\\[^x])*+\n")
        self._crlf = crlf

    def may_span_rows(self, data: bytes) -> bool:
        """Inside an array, tuple or map ClickHouse reads on past a newline, into the rows that follow."""
        return (b"[" in data or b"(" in data or b"{" in data) and bool(_open_bracket().search(data))

    def frame(self, body: bytes) -> Framed:
        framed = super().frame(body)
        # ClickHouse refuses this in the first row of an insert, but would store the CR of any later one.
        if not self._crlf and any(row.endswith(b"\r\n") for row in self.head(framed.data, 1)):
            raise NotBufferable("line_ends", "lines end with CR LF: set input_format_tsv_crlf_end_of_line=1")
        return framed

    def cells(self, record: bytes) -> list[str]:
        """Each cell of one record as it is spelt."""
        if self._crlf and record.endswith(b"\r\n"):
            record = record[:-2] + b"\n"
        return _TSV_CELL.findall(record.decode(errors="surrogateescape"))

    def fields(self, record: bytes) -> list[str]:
        try:
            return list(map(unescape_tsv, self.cells(record)))
        except ValueError:
            raise NotBufferable(
                "escape", "a \\x in the first rows lacks its two hexadecimal digits"
            ) from None

    def _is_plain(self, data: bytes) -> bool:
        return b"\\" not in data or not re.search(rb"\\(?:\n|x.?\n)", data)

    def _fault(self, row: int, rest: bytes) -> FramingError:
        return FramingError(f"row {row} of the body stops inside an escape: write a backslash as \\\\")


def unquote_csv(quoted: str) -> str:
    return quoted[1:-1].replace('""', '"')


def unescape_tsv(spelling: str) -> str:
    """Raises ValueError for a `\\x` without its digits."""
    return unescape(spelling.encode(errors="surrogateescape")).decode(errors="surrogateescape")
