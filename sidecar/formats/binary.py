"""The binary formats whose bodies ClickHouse takes apart for delivery. To add one, name it in `BINARY`.

Their rows are counted here, for replies, metrics and status. Nothing else rests on a count, so a body that
cannot be counted, or is broken, is stored all the same and counts as one row.
"""

import struct
from collections.abc import Callable, Sequence

from sidecar.formats.base import Format
from sidecar.formats.native import Layout, Reader, Unverifiable, layout_of

_MAX_PACKED_ROWS = 1 << 20
"""A count above both this and the body's length is not believed: a waiting client is owed a word on each."""

Types = Sequence[tuple[str, str]]
"""The names and types of the columns that a statement fills, in its order."""


class Binary(Format):
    is_binary = True

    def count_rows(self, body: bytes, columns: Types) -> int:
        try:
            rows = BINARY[self.name](body, columns)
        except (LookupError, ValueError, struct.error, RecursionError, Unverifiable):
            rows = 0
        return rows if 0 < rows <= max(len(body), _MAX_PACKED_ROWS) else min(1, len(body))


def _row_binary(*, headers: int = 0, defaults: bool = False) -> Callable[[bytes, Types], int]:
    def count(body: bytes, columns: Types) -> int:
        reader, known = Reader(body), dict(columns)
        types = list(known.values())
        if headers:
            names = [reader.text() for _ in range(reader.varint())]
            types = [reader.text() if headers > 1 else known[name] for name in names]
        layouts = tuple(map(layout_of, types))
        if defaults:  # a byte before each value says whether it is left out, just as for a NULL
            layouts = tuple(Layout("nullable", 1, (layout,)) for layout in layouts)
        if layouts and all(layout.kind == "fixed" for layout in layouts):
            rows, rest = divmod(len(body) - reader.position, sum(layout.width for layout in layouts))
            return 0 if rest else rows
        skip, position, rows = _skipper(Layout("tuple", 0, layouts)), reader.position, 0
        while layouts and position < len(body):
            position, rows = skip(body, position), rows + 1
        return rows if position == len(body) else 0

    return count


def _skipper(layout: Layout) -> Callable[[bytes, int], int]:
    """A function from where a RowBinary value begins to where it ends."""
    parts, width = [_skipper(part) for part in layout.parts], layout.width

    def each(body: bytes, at: int) -> int:
        for part in parts:
            at = part(body, at)
        return at

    def repeated(body: bytes, at: int) -> int:
        if (size := body[at]) < 0x80:
            at += 1
        else:
            reader = Reader(body, at)
            size, at = reader.varint(), reader.position
        if not parts or size > len(body):
            return at + size
        for _ in range(size):
            if (at := each(body, at)) > len(body):
                break
        return at

    match layout.kind:
        case "fixed":
            return lambda body, at: at + width
        case "nullable" | "nullable dictionary":
            return lambda body, at: at + 1 if body[at] else each(body, at + 1)
        case "string" | "array":
            return repeated
    return each


def _arrow(body: bytes, _: Types) -> int:
    """Adds up the record batches. Each message is a FlatBuffer, followed by as many bytes as that says."""

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from("<" + code, body, at)[0])

    def place(table: int, field: int) -> int:
        """0 for a field that is left out."""
        slots = table - number("i", table)
        offset = number("H", slots + 4 + 2 * field) if 4 + 2 * field < number("H", slots) else 0
        return offset and table + offset

    at, rows = 8 if body.startswith(b"ARROW1") else 0, 0
    while body[at : at + 4] == b"\xff" * 4 and (size := number("I", at + 4)):
        message = at + 8 + number("I", at + 8)
        kind, header, data = (place(message, field) for field in (1, 2, 3))
        if body[kind] == 3 and (length := place(header + number("I", header), 0)):
            rows += number("Q", length)
        at += 8 + size + (data and number("Q", data))
    return rows


def _parquet(body: bytes, _: Types) -> int:
    """Reads `num_rows`, the third field of the footer, which is in Thrift's compact encoding."""
    reader = Reader(body, max(0, len(body) - 8 - int.from_bytes(body[-8:-4], "little")))

    def skip(kind: int) -> None:
        if kind == 3:
            reader.skip(1)
        elif kind in (4, 5, 6):
            reader.varint()
        elif kind == 8:
            reader.text()
        elif kind == 9:
            size, element = divmod(reader.byte(), 16)
            for _ in range(reader.varint() if size == 15 else size):
                skip(max(element, 3))
        elif kind == 12:
            while field := reader.byte():
                if field < 16:  # its number follows
                    reader.varint()
                skip(field % 16)
        elif kind not in (1, 2):
            raise ValueError(kind)

    skip(reader.byte() % 16)  # the version
    skip(reader.byte() % 16)  # the schema
    return reader.varint() // 2 if reader.byte() == 0x16 else 0


def _uncounted(body: bytes, _: Types) -> int:
    return 0


BINARY: dict[str, Callable[[bytes, Types], int]] = {
    "RowBinary": _row_binary(),
    "RowBinaryWithNames": _row_binary(headers=1),
    "RowBinaryWithNamesAndTypes": _row_binary(headers=2),
    "RowBinaryWithDefaults": _row_binary(defaults=True),
    "Arrow": _arrow,
    "ArrowStream": _arrow,
    "Parquet": _parquet,
    "Native": _uncounted,  # only where `native` cannot verify its blocks
    "Avro": _uncounted,
    "ORC": _uncounted,
}
"""Each format with the function that counts a body's rows, which gives 0 if it cannot."""
