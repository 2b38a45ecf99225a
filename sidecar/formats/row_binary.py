"""RowBinary: nothing marks where a row ends, so each is walked by steps made from its columns' types.

The steps are stored with the rows, as JSON. Those for `DateTime, UUID, String, Nullable(Float64)` are
`[20, "String", {"Nullable": [8]}]`, in which a number is that many bytes. They only say where rows end. What
the bytes mean is still up to the table.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from sidecar.formats.base import Format, Framed, FramingError
from sidecar.formats.layout import MAX_TYPE_BYTES, Layout, Reader, Unverifiable, layout_of
from sidecar.model import Column, Shape

ROW_BINARY = ("RowBinary", "RowBinaryWithDefaults", "RowBinaryWithNames", "RowBinaryWithNamesAndTypes")

LAYOUT = "param_row_layout"
"""The steps are among a shape's settings, which every store of dead letters keeps. No client can set this."""

_NULL_VARIANT = 255

Steps = list[Any]
Skip = Callable[[bytes, int], int]
"""From where a value begins to where it ends. In a cut body, that is past the end or an IndexError."""


class RowBinary(Format):
    merges = True
    has_records = True
    is_binary = True

    def __init__(self, name: str, layout: str) -> None:
        super().__init__(name)
        self._skips, self._tail = _compile(msgspec.json.decode(layout))
        self._header = b""
        """The last that was read, which the next body most likely begins with too."""

    def frame(self, body: bytes) -> Framed:
        header = self._header
        if "Names" in self.name and not (header and body.startswith(header)):
            header = self._header = read_header(self.name, body)[0]
        data = body[len(header) :]
        if self._skips:
            rows, end = self._count(data)
        else:
            rows = len(data) // self._tail
            end = rows * self._tail
        if end != len(data):
            raise FramingError(f"row {rows + 1} is cut short, or is not {self.name} of the table's columns")
        return Framed(data, rows, header)

    def sizes(self, data: bytes) -> Iterator[int]:
        return (end - start for start, end in itertools.pairwise(itertools.chain([0], self._ends(data))))

    def _count(self, data: bytes) -> tuple[int, int]:
        """The number of whole rows, and where the last of them ends."""
        last = (0, 0)
        for last in enumerate(self._ends(data), 1):  # noqa: B007
            pass
        return last

    def _ends(self, data: bytes) -> Iterator[int]:
        """Where each row ends, up to the first that is not whole."""
        skips, tail, at, size = self._skips, self._tail, 0, len(data)
        try:
            while at < size:
                for gap, skip in skips:
                    at += gap
                    if skip is _skip_string and data[at] < 0x80:  # a call would double the time
                        at += data[at] + 1
                    else:
                        at = skip(data, at)
                at += tail
                if at <= size:
                    yield at
        except IndexError:
            return


def layout_setting(name: str, body: bytes, columns: Sequence[Column]) -> dict[str, str]:
    """The setting under which this body is walked. `columns` are those that its statement fills.

    It is empty if a type is not known or cannot be walked. The body is then left for ClickHouse to read.
    """
    types = [column.type for column in columns]
    if "Names" in name:
        _, names, types = read_header(name, body)
        by_name = {column.name: column.type for column in columns}
        types = types or [by_name.get(column, "") for column in names]
    if any(len(kind) > MAX_TYPE_BYTES for kind in types):
        return {}
    try:
        layouts = [layout_of(kind) for kind in types]
    except (Unverifiable, ValueError):
        return {}
    if name == "RowBinaryWithDefaults":  # a byte before each value says whether it is left out, as for a NULL
        layouts = [Layout("nullable", 1, (layout,)) for layout in layouts]
    return {LAYOUT: msgspec.json.encode(_steps(layouts)).decode()} if layouts else {}


def is_walked(shape: Shape) -> bool:
    return shape.format in ROW_BINARY and LAYOUT in dict(shape.settings)


def as_sent(shape: Shape) -> tuple[Shape, bytes]:
    """The shape that the request would have had unwalked, and the header that its body then begins with."""
    if not is_walked(shape):
        return shape, b""
    settings = tuple(pair for pair in shape.settings if pair[0] != LAYOUT)
    return msgspec.structs.replace(shape, header=b"", settings=settings), shape.header


def one_line_type(name: str) -> str:
    """As a header must spell it: without the line breaks that DESCRIBE puts in a named tuple."""
    return re.sub(r"\n *", " ", re.sub(r"(?<=\()\n *", "", name))


def typed_header(columns: Sequence[Column]) -> bytes:
    """That of RowBinaryWithNamesAndTypes."""
    names = [column.name for column in columns]
    types = [one_line_type(column.type) for column in columns]
    return _as_varint(len(columns)) + b"".join(_as_varint(len(x)) + x for x in map(str.encode, names + types))


def read_header(name: str, body: bytes) -> tuple[bytes, list[str], list[str]]:
    """The header with which the body begins, the names in it, and the types if it has them."""
    reader = Reader(body)
    try:
        names = [reader.text() for _ in range(reader.varint() if body else 0)]
        types = [reader.text() for _ in names if name.endswith("AndTypes")]
    except IndexError:
        raise FramingError(f"the header is cut short, or is not that of {name}") from None
    return body[: reader.position], names, types


def _steps(layouts: Iterable[Layout]) -> Steps:
    """For these values one after another."""
    steps: Steps = []
    for step in itertools.chain.from_iterable(map(_own_steps, layouts)):
        if isinstance(step, int) and steps and isinstance(steps[-1], int):
            steps[-1] += step
        else:
            steps.append(step)
    return steps


def _own_steps(layout: Layout) -> Steps:
    match layout.kind:
        case "fixed":
            return [layout.width]
        case "string":
            return ["String"]
        case "nullable" | "nullable dictionary":
            return [{"Nullable": _steps(layout.parts)}]
        case "array":
            return [{"Array": _steps(layout.parts)}]
        case "variant":
            return [{"Variant": [_steps([part]) for part in layout.parts]}]
    return _steps(layout.parts)


def _compile(steps: Steps) -> tuple[list[tuple[int, Skip]], int]:
    """Each value whose length varies, with the fixed bytes before it; and the fixed bytes after the last."""
    skips: list[tuple[int, Skip]] = []
    gap = 0
    for step in steps:
        match step:
            case int():
                gap += step
                continue
            case {"Nullable": inner}:
                skip = _tagged({0: inner, 1: []})
            case {"Variant": choices}:
                skip = _tagged({**dict(enumerate(choices)), _NULL_VARIANT: []})
            case {"Array": inner}:
                skip = _array(inner)
            case _:
                skip = _skip_string
        skips.append((gap, skip))
        gap = 0
    return skips, gap


def _sequence(steps: Steps) -> Skip:
    skips, tail = _compile(steps)

    def skip_each(data: bytes, at: int) -> int:
        for gap, skip in skips:
            at = skip(data, at + gap)
        return at + tail

    return _skip_string if steps == ["String"] else skip_each


def _tagged(choices: dict[int, Steps]) -> Skip:
    """For a value whose first byte says what follows."""
    skips = {tag: _sequence(steps) for tag, steps in choices.items()}

    def skip_chosen(data: bytes, at: int) -> int:
        skip = skips.get(data[at])
        if not skip:
            raise IndexError
        return skip(data, at + 1)

    return skip_chosen


def _array(steps: Steps) -> Skip:
    skips, width = _compile(steps)
    skip_element = _sequence(steps)

    def skip_array(data: bytes, at: int) -> int:
        count, at = _varint(data, at)
        if not skips:
            return at + count * width
        for _ in range(count):  # each element reads a byte, so a false count ends with the body
            at = skip_element(data, at)
        return at

    return skip_array


def _skip_string(data: bytes, at: int) -> int:
    size, at = _varint(data, at)
    return at + size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    if data[at] < 0x80:
        return data[at], at + 1
    if data[at + 1] < 0x80:
        return data[at] & 0x7F | data[at + 1] << 7, at + 2
    reader = Reader(data, at)
    return reader.varint(), reader.position


def _as_varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _as_varint(number >> 7)
