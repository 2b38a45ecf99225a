"""The cells of CSV or TSV: a block of them as JSON, and an array, tuple, map or object in one of them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from sidecar.formats.json_values import Value, load, quote
from sidecar.schema.values import Mismatch
from sidecar.sql.quoting import unescape

_WORDS = {"NULL": "null", "None": "null", "True": "true", "False": "false", "(": "[", ")": "]"}
_WORDS |= {"nan": "NaN", "inf": "Infinity"}
# Only the escapes that ClickHouse and Python read alike. Any other leaves a quote behind, which is not JSON.
_TOKEN = re.compile(
    r"""(?P<quoted>'(?:[^'\\]++|\\[\\'0bfnrt])*+')|"(?:[^"\\]++|\\.)*+"|['"].*"""
    r"|(?P<key>(?>[-+\w.]+))(?=\s*:)|[()]|[\w.]++",
    re.DOTALL,
)


class Cells:
    """Rows of CSV or TSV, by column. None is a null, and an empty cell leaves its column to its default."""

    def __init__(self, keys: Sequence[str], rows: Sequence[Sequence[str | None]]) -> None:
        self.rows = len(rows)
        self.columns: dict[str, Sequence[str | None]] = dict(
            zip(keys, zip(*rows, strict=False), strict=False)
        )

    @cached_property
    def size(self) -> int:
        """The length of `data`, if no cell has a character that takes more than a byte there."""
        filled = {key: list(filter(None, column)) for key, column in self.columns.items()}
        sizes = (len("".join(cells)) + len(f'"{key}":"",') * len(cells) for key, cells in filled.items())
        return sum(sizes) + 2 * self.rows

    @cached_property
    def data(self) -> bytes:
        """As JSONEachRow records, in which every value is a string or null."""
        return records({key: quoted(column) for key, column in self.columns.items()})


def quoted(column: Sequence[str | None]) -> list[str]:
    if all(column):
        return list(map(quote, column))  # type: ignore[arg-type]
    return ["null" if cell is None else cell and quote(cell) for cell in column]


def are_all(pattern: str, column: Sequence[str]) -> bool:
    """Whether each cell is empty or matches the pattern, which must match no line break."""
    lines = "\n".join(column) + "\n"
    return lines.count("\n") == len(column) and bool(re.fullmatch(f"(?:(?:{pattern}|)\n)*+", lines))


def records(columns: dict[str, Sequence[str]]) -> bytes:
    """JSONEachRow records, from each key's values as JSON. An empty value is left out of its row."""
    labels = [f"{quote(key)}:" for key in columns]
    if all(map(all, columns.values())):
        row = [part for label in labels for part in (f",{label}", "")]
        parts = ["{" + labels[0], *row[1:], "}\n"] * len(next(iter(columns.values())))
        for place, column in enumerate(columns.values()):
            parts[2 * place + 1 :: len(row) + 1] = column
        return "".join(parts).encode()
    rows = zip(*columns.values(), strict=True)
    pairs = ([label + value for label, value in zip(labels, row, strict=True) if value] for row in rows)
    return "".join([f"{{{','.join(row)}}}\n" for row in pairs]).encode()


def parse_cell(cell: str, delimiter: str) -> Value:
    """Takes JSON, and also `['a']`, `(1,2)` and `{'a':1}` as ClickHouse and Python print them."""
    with suppress(ValueError):
        return load(cell)
    # In TSV, a backslash may have been an escape of the file as well as one of the string.
    if cell.lstrip().startswith(("[", "(", "{")) and not (delimiter == "\t" and "\\" in cell):
        with suppress(ValueError):
            return load(_TOKEN.sub(_as_json, cell))
    raise Mismatch(cell, "JSON in the cell", 'write it like ["a","b"] or {"a":1}')


def _as_json(token: re.Match[str]) -> str:
    if token["quoted"]:
        return quote(unescape(token[0][1:-1].encode()).decode())
    return quote(token[0]) if token["key"] else _WORDS.get(token[0], token[0])
