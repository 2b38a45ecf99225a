"""Frames an insert of ClickHouse's protocol so that, stored and merged, it means what it would have alone."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sidecar.formats.base import BOM, Framed, NotBufferable
from sidecar.formats.delimited import CSV, TSV, Delimited
from sidecar.formats.layout import Unverifiable
from sidecar.formats.parameters import bind
from sidecar.formats.registry import UNMERGEABLE_MARKERS, get_format, setting
from sidecar.formats.values import outline, spell_out_casts

MAX_HEADER_BYTES = 64 * 1024

# How each of ClickHouse's type names and their aliases begins. A false match only makes a body go alone.
_TYPE_NAME = re.compile(
    r"(?ia)\s*(?:aggregate|array|bfloat|big|binary|bit|blob|bool|byte|char|clob|date|dec|double|dynamic|enum"
    r"|fixed|float|geo|inet|int|ipv|json|linestring|long|lowcard|map|medium|multi|national|nchar|nested"
    r"|nothing|nullable|numeric|nvarchar|object|point|polygon|qbit|real|ring|set|signed|simple|single|small"
    r"|string|text|time|tiny|tuple|uint|unsigned|uuid|var|year)"
)


class FramedRequest(NamedTuple):
    format: str
    """The name to store in the shape."""
    settings: Mapping[str, str]
    """The settings to store in the shape: the request's own, and at most two more."""
    framed: Framed


def frame_request(
    name: str,
    settings: Mapping[str, str],
    body: bytes,
    columns: Collection[str] | None = None,
    arguments: Mapping[str, str] = {},
) -> FramedRequest:
    """Frames `body`, and says under which format and settings `get_format` will understand the result.

    `columns` are the names of the columns that the statement fills: its list, or else those of the table
    that are not MATERIALIZED, ALIAS nor EPHEMERAL. Only plain CSV and TSV need them, and else go alone.
    `arguments` are the query's parameters, without `param_`, which Values may use.

    Raises NotBufferable for a body that must be passed through, and FramingError for one that is broken.
    """
    if setting(settings, "allow_settings_after_format_in_insert", "0") != "0":
        raise NotBufferable("settings", "allow_settings_after_format_in_insert moves the start of the data")
    form = get_format(name, settings)
    if form.name == "Values":
        return _frame_values(settings, bind(body, arguments) if arguments else body)
    try:
        request = FramedRequest(form.name, settings, form.frame(body))
    except Unverifiable:
        return _unmergeable(form.name, settings, body)
    if isinstance(form, TSV) and form.may_span_rows(request.framed.data):
        return _unmergeable(form.name, settings, body)
    if isinstance(form, Delimited) and not form.header_rows:
        request = _detect_header(form, request, body, columns)
    if isinstance(form, CSV) and form.has_stray_quote(body.removeprefix(BOM)):
        # To parse a long batch in parallel, ClickHouse cuts it by counting quotes, and would miscount.
        request = request._replace(settings={**request.settings, "input_format_parallel_parsing": "0"})
    if len(request.framed.header) > MAX_HEADER_BYTES:
        raise NotBufferable("header", f"the header is longer than {MAX_HEADER_BYTES} bytes")
    return request


def _frame_values(settings: Mapping[str, str], body: bytes) -> FramedRequest:
    """How ClickHouse parses a value depends on the rows before it, so only some rows may be merged."""
    framed = get_format("Values").frame(body)
    bare = outline(framed.data) if b"::" in body or b"{" in body else b""
    if b"]::" in bare or b")::" in bare:  # Each would use up a template: see `spell_out_casts`.
        return _unmergeable("Values", settings, framed.data)
    if b"::" in bare:
        framed = get_format("Values").frame(spell_out_casts(framed.data))  # again, as it now nests deeper
    if b"{" in bare:
        # ClickHouse refuses the literal {'a': 1} after map('a', 1) in the same column. This setting only
        # repeats its default, which gives rows with such literals an insert of their own.
        settings = {"input_format_values_accurate_types_of_literals": "1", **settings}
    return FramedRequest("Values", settings, framed)


def _detect_header(
    form: Delimited, request: FramedRequest, body: bytes, columns: Collection[str] | None
) -> FramedRequest:
    """Looks for a header as ClickHouse would, and stops it from looking again at the start of each batch."""
    name, settings, framed = request
    detect, _ = UNMERGEABLE_MARKERS[name]
    if detect in settings:
        if body.startswith(BOM):
            raise NotBufferable("bom", f"with {detect}=0, the first column's type decides what a BOM means")
        return request
    if columns is None:
        return _unmergeable(name, settings, body)
    rows = form.head(framed.data, 2)
    first, names = set(form.fields(rows[0])) if rows else set(), set(columns)
    if not first or not (first <= names or names <= first):
        return FramedRequest(name, {**settings, detect: "0"}, framed)
    if rows[1:] and all(map(_TYPE_NAME.match, form.fields(rows[1]))):
        return _unmergeable(name, settings, body)  # Only ClickHouse can say whether these are types.
    with_names = get_format(name + "WithNames", settings)
    return FramedRequest(with_names.name, settings, with_names.frame(body))


def _unmergeable(name: str, settings: Mapping[str, str], body: bytes) -> FramedRequest:
    settings = dict([*settings.items(), UNMERGEABLE_MARKERS[name]])
    return FramedRequest(name, settings, get_format(name, settings).frame(body))
