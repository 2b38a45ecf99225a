"""Which format a name and a shape's settings stand for."""

from collections.abc import Mapping
from functools import lru_cache

from sidecar.formats.base import Format
from sidecar.formats.binary import BINARY, Binary
from sidecar.formats.delimited import CSV, TSV
from sidecar.formats.json_rows import JSONCompactEachRow, JSONEachRow
from sidecar.formats.native import Native
from sidecar.formats.row_binary import LAYOUT, ROW_BINARY, RowBinary
from sidecar.formats.values import Values
from sidecar.model import Pairs
from sidecar.sql.format_names import canonical_format

UNMERGEABLE_MARKERS = {
    "CSV": ("input_format_csv_detect_header", "1"),
    "TSV": ("input_format_tsv_detect_header", "1"),
    "TSVWithNames": ("input_format_tsv_detect_header", "1"),
    "TSVWithNamesAndTypes": ("input_format_tsv_detect_header", "1"),
    "Native": ("input_format_parallel_parsing", "0"),
    "Values": ("input_format_tsv_detect_header", "1"),
}
"""For each format, a setting that changes nothing in ClickHouse and makes a shape's bodies go alone.

A body in which ClickHouse is to look for a header must begin its insert. Native is never parsed in parallel.
"""

READING_SETTING = (
    r"input_format_|format_(csv|tsv|custom|regexp|binary)_|format_schema$|date_time_|bool_|type_json_"
    r"|session_timezone$|compatibility$"
)
"""Matches the start of the names of those settings that decide what a body's values are."""

# Rows can be told apart, and mean the same beside others, only while these settings have these values.
_ALWAYS = {"input_format_allow_errors_num": "0", "input_format_allow_errors_ratio": "0"}
_ASSUMED = {
    "CSV": {
        "compatibility": "",
        "format_csv_allow_double_quotes": "1",
        "format_csv_allow_single_quotes": "0",
        "input_format_csv_allow_cr_end_of_line": "0",
        "input_format_csv_allow_whitespace_or_tab_as_delimiter": "0",
        "input_format_csv_skip_first_lines": "0",
        "input_format_csv_skip_trailing_empty_lines": "0",
        "input_format_csv_trim_whitespaces": "1",
    },
    "TSV": {
        "compatibility": "",
        "input_format_tsv_skip_first_lines": "0",
        "input_format_tsv_skip_trailing_empty_lines": "0",
    },
    "RowBinary": {
        "input_format_binary_decode_types_in_binary_format": "0",
        "input_format_with_names_use_header": "1",
        "input_format_with_types_use_header": "1",
    },
    "Native": {"input_format_native_decode_types_in_binary_format": "0"},
}
_DELIMITERS = frozenset(",;|^~#!@&\x01\x1e\x1f")
_HEADER_ROWS = {"": 0, "WithNames": 1, "WithNamesAndTypes": 2}


def get_format(name: str, settings: Mapping[str, str] = {}) -> Format:
    """The format that `name` means under `settings`, and the same for the same two.

    It is opaque if the name is unknown, or a setting changes the framing in a way not followed here.
    """
    return _build(name, tuple(settings.items()))


def setting(settings: Mapping[str, str], name: str, default: str) -> str:
    """A setting's value, with `true` and `false` as 1 and 0."""
    value = settings.get(name, default)
    return {"true": "1", "false": "0"}.get(value.lower(), value)


def has_usual_framing(name: str, settings: Mapping[str, str]) -> bool:
    """Whether the settings leave this format's rows where they are looked for."""
    assumed = _ALWAYS | _ASSUMED.get(name.partition("With")[0], {})
    return all(setting(settings, key, value) == value for key, value in assumed.items())


def _is_marked_unmergeable(name: str, settings: Mapping[str, str]) -> bool:
    if name not in UNMERGEABLE_MARKERS:
        return False
    marker, value = UNMERGEABLE_MARKERS[name]
    return setting(settings, marker, "") == value


@lru_cache(maxsize=256)
def _build(name: str, pairs: Pairs) -> Format:
    name, settings = canonical_format(name), dict(pairs)
    family = name.partition("With")[0]
    header = name.removeprefix(family)
    opaque = Binary if name in BINARY else Format
    if not has_usual_framing(name, settings):
        return opaque(name)
    if name in ROW_BINARY and LAYOUT in settings:
        return RowBinary(name, settings[LAYOUT])
    if header not in _HEADER_ROWS or _is_marked_unmergeable(name, settings):
        return opaque(name)
    if family == "CSV" and (delimiter := settings.get("format_csv_delimiter", ",")) in _DELIMITERS:
        return CSV(name, _HEADER_ROWS[header], delimiter.encode())
    if family == "TSV":
        crlf = setting(settings, "input_format_tsv_crlf_end_of_line", "0") == "1"
        return TSV(name, _HEADER_ROWS[header], crlf=crlf)
    if family == "JSONCompactEachRow":
        return JSONCompactEachRow(name, _HEADER_ROWS[header])
    return {"JSONEachRow": JSONEachRow, "Values": Values, "Native": Native}.get(name, opaque)(name)
