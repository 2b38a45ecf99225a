"""Native: blocks of columns. A block is verified by walking every column to its end."""

import struct
from collections.abc import Iterator
from io import BytesIO

from sidecar.formats.base import Format, Framed, FramingError
from sidecar.formats.layout import MAX_TYPE_BYTES, Layout, Reader, Unverifiable, layout_of

_HAS_OWN_KEYS = 1 << 9
_NEW_DICTIONARY = 1 << 10


class Native(Format):
    """Splits into blocks, which lets bodies be merged end to end and their rows be counted."""

    merges = True
    is_binary = True

    def frame(self, body: bytes) -> Framed:
        out, total = BytesIO(), 0
        for block, rows in _blocks(body):
            if rows:
                out.write(block)
                total += rows
        return Framed(out.getvalue(), total)

    def sizes(self, data: bytes) -> Iterator[int]:
        return (len(block) for block, _ in _blocks(data))

    def count(self, piece: bytes) -> int:
        reader = _BlockReader(piece)
        reader.varint()
        return reader.varint()


def block_columns(block: bytes) -> dict[str, str]:
    """The type of each column in a piece from `split`."""
    reader = _BlockReader(block)
    reader.block()
    return reader.columns


def _blocks(body: bytes) -> Iterator[tuple[bytes, int]]:
    reader = _BlockReader(body)
    while (start := reader.position) < len(body):
        try:
            rows = reader.block()
        except IndexError:
            raise FramingError(f"the Native block at byte {start} is cut short, or is not Native") from None
        yield body[start : reader.position], rows


class _BlockReader(Reader):
    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self.columns: dict[str, str] = {}

    def block(self) -> int:
        columns, rows = self.varint(), self.varint()
        if not columns and (rows or self.position < len(self.body)):
            raise Unverifiable("ClickHouse stops reading at a block without columns")
        for _ in range(columns):
            column = self.text()
            name = self.body[self.skip(self.varint()) : self.position]
            if len(name) > MAX_TYPE_BYTES:
                raise Unverifiable(f"a type is longer than {MAX_TYPE_BYTES} bytes")
            self.columns[column] = name.decode(errors="replace")
            try:
                layout = layout_of(self.columns[column])
            except ValueError:
                raise Unverifiable("the name of a tuple's element is not UTF-8") from None
            if rows:
                self._prefix(layout)
                self._column(layout, rows)
        return rows

    def _uint64(self) -> int:
        return int(struct.unpack_from("<Q", self.body, self.skip(8))[0])

    def _prefix(self, layout: Layout) -> None:
        """The versions of all dictionaries in a column come before any of its data."""
        if layout.kind == "variant":
            raise Unverifiable("a column is a Variant")
        if "dictionary" in layout.kind and self._uint64() != 1:
            raise Unverifiable("a LowCardinality column has an unknown version")
        for part in layout.parts:
            self._prefix(part)

    def _column(self, layout: Layout, rows: int) -> None:
        if not rows:
            return
        if layout.kind == "string":
            self._strings(rows)
        elif "dictionary" in layout.kind:
            self._dictionary(layout.parts[0], rows)
        else:
            self.skip(layout.width * rows)
            if layout.kind == "array":
                self.position -= 8  # The last offset is the number of elements.
                rows = self._uint64()
            for part in layout.parts:
                self._column(part, rows)

    def _strings(self, rows: int) -> None:
        body, position = self.body, self.position
        for _ in range(rows):
            size = body[position]
            if size < 0x80:
                position += size + 1
            else:
                self.position = position
                self.skip(self.varint())
                position = self.position
        self.skip(position - self.position)

    def _dictionary(self, keys: Layout, rows: int) -> None:
        index_type = (self._uint64() & ~_NEW_DICTIONARY) ^ _HAS_OWN_KEYS
        if index_type > 3:
            raise Unverifiable("a LowCardinality column does not hold its own dictionary")
        self._column(keys, self._uint64())
        if self._uint64() != rows:
            raise Unverifiable("a LowCardinality column is not in one piece")
        self.skip(rows << index_type)
