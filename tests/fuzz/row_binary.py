"""Fuzzes the walker of RowBinary, against a slow reader and for spills into the next body."""

import io
import random

from sidecar.formats.base import FramingError
from sidecar.formats.layout import layout_of
from sidecar.formats.registry import get_format
from sidecar.formats.row_binary import layout_setting
from sidecar.model import Column
from tests.fuzz.harness import fuzz, spell

TYPES = [
    *["UInt8", "Int16", "FixedString(3)", "String", "Nullable(Int8)", "LowCardinality(Nullable(String))"],
    *["Array(Int16)", "Array(Array(Nullable(String)))", "Map(String, Tuple(a Int8, b String, c Int8))"],
    "Variant(Array(Int8), String, UInt8)",
]
WORDS = [*[b"\0"] * 6, *[b"\1"] * 4, b"\2", b"\1a", b"\x80\0", b"\x81\1" + bytes(129), b"\xff", b"\xff" * 9]


def take(file, size):
    data = file.read(min(size, 1 << 30))
    if len(data) < size:
        raise EOFError
    return data


def varint(file):
    digits = take(file, 1)
    while digits[-1] >= 0x80 and len(digits) < 9:
        digits += take(file, 1)
    if digits[-1] >= 0x80:
        raise EOFError
    return sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits))


def read_value(file, layout):
    parts, count = layout.parts, 1
    if layout.kind in ("fixed", "string"):
        take(file, layout.width or varint(file))
    elif layout.kind == "array":
        count = varint(file)
    elif layout.kind == "variant":
        parts = read_choice(file, {255: (), **{tag: (part,) for tag, part in enumerate(parts)}})
    elif layout.kind.startswith("nullable"):
        parts = read_choice(file, {0: parts, 1: ()})
    for _ in range(count):
        for part in parts:
            read_value(file, part)


def read_choice(file, choices):
    (tag,) = take(file, 1)
    if tag not in choices:
        raise EOFError
    return choices[tag]


def slow_rows(body, types, has_defaults):
    """The rows, or None if the body is not whole ones."""
    file, rows = io.BytesIO(body), []
    try:
        while (start := file.tell()) < len(body):
            for kind in types:
                if not has_defaults or read_choice(file, {0: True, 1: False}):
                    read_value(file, layout_of(kind))
            rows.append(body[start : file.tell()])
    except EOFError:
        return None
    return rows


def check(data):
    """Returns whether the body was whole rows."""
    if len(data) < 3:
        return False
    dice, body = random.Random(data[:2]), spell(data[2:], WORDS)
    types = dice.choices(TYPES, k=dice.randint(1, 3))
    name = dice.choice(["RowBinary", "RowBinaryWithDefaults"])
    form = get_format(name, layout_setting(name, body, [Column("c", kind) for kind in types]))
    rows = slow_rows(body, types, name != "RowBinary")
    try:
        framed = form.frame(body)
    except FramingError:
        assert rows is None
        return False
    assert (framed.data, framed.rows) == (body, len(rows))
    assert form.split(body + body) == rows + rows
    assert list(form.sizes(body)) == list(map(len, rows))
    return True


if __name__ == "__main__":
    fuzz(check)
