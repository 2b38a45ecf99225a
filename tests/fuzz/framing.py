"""Fuzzes the framing checks: against slow readers that go byte by byte, and for spills into the next body."""

import json
import re
from functools import partial
from unittest.mock import patch

from sidecar.formats import json_rows
from sidecar.formats.base import BOM, FramingError
from sidecar.formats.delimited import Delimited
from sidecar.formats.registry import get_format
from sidecar.formats.request import frame_request
from sidecar.schema.pieces import joined
from tests.fuzz.harness import fuzz, spell

JSON = [
    *rb'{ } [ ] " \ , : ; 1 NaN "a" {"a": {} [] {"a":1} [1] "}" \u'.split(),
    b"\n",
    b"\r\n",
    b" ",
    b"\xff",
    BOM,
]
TEXT = [*rb'" "" , a b 1 \ \x \x41 "a" String'.split(), b"\n", b"\n", b"\r\n", b"\r", b" ", b"\t", b"\t", BOM]
VALUES = [*rb"( ) [ ] { } , : ; ' \ \x 1 'a' (1) (1,'a') NULL now() /* --".split(), b"\n", b" ", BOM]
NATIVE = [
    *(
        b"\1a" + bytes([len(kind)]) + kind
        for kind in [b"Int8", b"String", b"Array(String)", b"Nullable(Int8)"]
    ),
    *(
        b"\1a" + bytes([len(kind)]) + kind
        for kind in [b"LowCardinality(String)", b"Map(Int8, Tuple(a Int8))"]
    ),
    *(number.to_bytes(8, "little") for number in [0, 1, 2, 0x600, 2**64 - 1]),
    *[b"\1\1", b"\1\0", b"\0", b"\1", b"\x80", b"\xff", b"\1\1\1a\4Int8\7", b"Tuple(", b"Decimal("],
]
# A format, its words, and a sound body that must survive standing after any other.
CASES = [
    ("JSONEachRow", JSON, b'{"next":"}"}\n'),
    ("JSONCompactEachRow", JSON, b'["]"]\n'),
    ("JSONCompactEachRowWithNames", JSON, b'["]"]\n'),
    ("CSV", TEXT, b'"x\n",y\n'),
    ("CSVWithNamesAndTypes", TEXT, b'"x\n",y\n'),
    ("TSV", TEXT, b"x\\\n\ty\n"),
    ("TSVWithNames", TEXT, b"x\\\n\ty\n"),
    ("Values", VALUES, b"(')')\n"),
    ("Native", NATIVE, b"\1\1\1a\4Int8\7"),
]


def csv_rows(text):
    """The number of rows, or None if the last does not end."""
    rows, state = 0, "start"
    for char in text.decode("latin-1"):
        if state == "quoted":
            state = "closed" if char == '"' else state
        elif char == '"' and state != "bare":
            state = "quoted"
        elif char in ",\n":
            rows, state = rows + (char == "\n"), "start"
        elif state != "start" or char not in " \t":
            state = "bare"
    return None if state == "quoted" else rows


def tsv_rows(text):
    rows = position = 0
    while position < len(text):
        ended = text[position] == ord("\n")
        rows += ended
        position += 4 if text.startswith(b"\\x", position) else 2 if text[position] == ord("\\") else 1
    return rows if not text or ended else None


def json_objects(body):
    """The objects that the standard library reads, numbers as text, or None."""

    def refuse(constant):
        raise ValueError(constant)

    decoder = json.JSONDecoder(parse_constant=refuse, parse_int=str, parse_float=str)
    space = " \t\n\r\f\v"
    try:
        text, rows = body.decode("utf-8-sig").strip(space).removesuffix(";").rstrip(space), []
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1].strip(space)
        while text:
            row, end = decoder.raw_decode(text)
            rows.append(row)
            text = text[end:].lstrip(space).removeprefix(",").lstrip(space)
    except ValueError:
        return None
    return rows if all(isinstance(row, dict) for row in rows) else None


def attempt(frame, body):
    try:
        return frame(body)
    except FramingError:
        return None


def frame_plainly(form, body):
    """Without the refusals and the line breaks that only ClickHouse's protocol needs."""
    if form.name == "JSONEachRow":
        return joined(form.windows(body))
    if isinstance(form, Delimited):
        return Delimited.frame(form, body)
    return form.frame(body)


def check(data):
    if len(data) < 2:
        return
    name, words, neighbour = CASES[data[0] % len(CASES)]
    form, body = get_format(name), spell(data[2:], words)
    plainly = partial(frame_plainly, form)
    strict, lenient = attempt(plainly, body), attempt(form.frame, body)

    for framed in filter(None, [strict, lenient]):
        pieces = form.split(framed.data)
        assert b"".join(pieces) == framed.data
        with patch.object(json_rows, "_WINDOW", data[1] // 8 + 1):
            assert list(form.sizes(framed.data)) == list(map(len, pieces))
        assert sum(map(form.count, pieces)) == framed.rows
        assert all(form.split(piece) == [piece] for piece in pieces)
        assert form.split(framed.data + neighbour) == [*pieces, neighbour]
        assert form.split(neighbour + framed.data) == [neighbour, *pieces]

    if name.startswith("JSON"):
        with patch.object(json_rows, "_WINDOW", data[1] // 8 + 1):
            assert (attempt(plainly, body), attempt(form.frame, body)) == (strict, lenient)
    if name.startswith("JSON") and lenient:
        assert lenient.rows == strict.rows
    if name == "JSONEachRow":
        objects = json_objects(body)
        assert (strict and json_objects(strict.data)) == objects
        # The standard library lets half a surrogate pair pass.
        if objects and not re.search(rb"\\u[dD]", body):
            assert strict.rows == strict.data.count(b"\n") == len(objects)
    if name in ("CSV", "TSV") and not re.search(rb"(?:^|\n)\r[^\n]", text := body.removeprefix(BOM)):
        text += b"\n" if text and not text.endswith(b"\n") else b""
        assert (strict and strict.rows) == (csv_rows if name == "CSV" else tsv_rows)(text)
    if name == "Values" and strict:
        assert not re.search(rb"now|/\*|--|;", re.sub(rb"(?s)'(?:[^'\\]|\\.)*'", b"", strict.data))

    if request := attempt(lambda body: frame_request(name, {}, body, ["a", "b"]), body):
        stored = get_format(request.format, request.settings)
        if stored.merges:
            assert sum(map(stored.count, stored.split(request.framed.data))) == request.framed.rows
        else:
            assert request.framed.data == body


if __name__ == "__main__":
    fuzz(check)
