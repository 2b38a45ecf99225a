"""The binary formats whose bodies ClickHouse takes apart for delivery. To add one, name it in `BINARY`.

Their rows are counted here, for replies, metrics and status, and to tell whether a body is worth merging. No
row's fate rests on a count, so a body that cannot be counted is stored all the same and counts as one row.
"""

import struct
import zlib
from collections.abc import Callable

from sidecar.formats.base import Format, Framed
from sidecar.formats.compression import zstd
from sidecar.formats.layout import Reader
from sidecar.formats.row_binary import ROW_BINARY

_MAX_FOOTER_BYTES = 1 << 20
_MAX_PACKED_ROWS = 1 << 20
"""A count above both this and the body's length is not believed: a waiting client is owed a word on each."""


class Binary(Format):
    is_binary = True

    def frame(self, body: bytes) -> Framed:
        rows = self.stated_rows(body)
        return Framed(body, rows) if 0 < rows <= max(len(body), _MAX_PACKED_ROWS) else super().frame(body)

    def stated_rows(self, body: bytes) -> int:
        """How many rows the body says that it has, or 0."""
        try:
            return BINARY[self.name](body)
        except (LookupError, ValueError, struct.error, zlib.error, zstd.ZstdError, RecursionError):
            return 0


def _arrow(body: bytes) -> int:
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


def _parquet(body: bytes) -> int:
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


def _avro(body: bytes) -> int:
    """Adds up the blocks, which follow a map of metadata. Each ends with the same 16 bytes as that does."""
    reader, rows = Reader(body, 4), 0
    while entries := reader.varint() // 2:
        for _ in range(2 * entries):
            reader.skip(reader.varint() // 2)
    marker = body[reader.skip(16) : reader.position]
    while reader.position < len(body):
        rows += reader.varint() // 2
        reader.skip(reader.varint() // 2)
        if not body.startswith(marker, reader.skip(16)):
            return 0
    return rows


def _orc(body: bytes) -> int:
    """Reads the sixth field of the footer. A postscript says how long that is, and how it is compressed."""
    end = len(body) - 1 - body[-1]
    postscript = _protobuf_numbers(body[end:-1])
    footer = body[end - postscript[1] : end]
    if codec := postscript.get(2):
        is_plain, footer = footer[0] & 1, footer[3:]
        if not is_plain:
            footer = _ORC_CODECS[codec](footer)
    return _protobuf_numbers(footer)[6]


def _protobuf_numbers(message: bytes) -> dict[int, int]:
    reader, numbers = Reader(message), {}
    while reader.position < len(message):
        field, kind = divmod(reader.varint(), 8)
        numbers[field] = reader.varint()
        if kind == 2:  # that was the length of some bytes
            reader.skip(numbers[field])
    return numbers


_ORC_CODECS: dict[int, Callable[[bytes], bytes]] = {
    1: lambda data: zlib.decompressobj(-15).decompress(data, _MAX_FOOTER_BYTES),
    5: lambda data: zstd.ZstdDecompressor().decompress(data, _MAX_FOOTER_BYTES),
}


def _uncounted(body: bytes) -> int:
    return 0


BINARY: dict[str, Callable[[bytes], int]] = {
    **dict.fromkeys(ROW_BINARY, _uncounted),  # only where `row_binary` cannot find the rows
    "Arrow": _arrow,
    "ArrowStream": _arrow,
    "Parquet": _parquet,
    "Native": _uncounted,  # only where `native` cannot verify its blocks
    "Avro": _avro,
    "ORC": _orc,
}
"""Each format with the function that counts a body's rows, which gives 0 if it cannot."""
