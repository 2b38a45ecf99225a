"""Reads an array, tuple, map or object that stands in one cell of CSV or TSV."""

import re
from contextlib import suppress

from sidecar.schema.values import Mismatch, Value, load, quote
from sidecar.sql import unescape

_WORDS = {"NULL": "null", "None": "null", "True": "true", "False": "false", "(": "[", ")": "]"}
_WORDS |= {"nan": "NaN", "inf": "Infinity"}
# Only the escapes that ClickHouse and Python read alike. Any other leaves a quote behind, which is not JSON.
_TOKEN = re.compile(
    r"""(?P<quoted>'(?:[^'\\]++|\\[\\'0bfnrt])*+')|"(?:[^"\\]++|\\.)*+"|['"].*"""
    r"|(?P<key>(?>[-+\w.]+))(?=\s*:)|[()]|[\w.]++",
    re.DOTALL,
)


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
