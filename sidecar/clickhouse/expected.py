"""Has an insert state what it expects of its table. Pure.

An ALTER can come between our look at a table and our insert. A list of the columns makes a reordering
harmless and a rename an error, and a header of types makes a changed type one. Delivery then looks again.
"""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from sidecar.clickhouse.inserts import column_list, filled_columns, listed_names
from sidecar.formats.compression import compress
from sidecar.formats.registry import UNMERGEABLE_MARKERS, get_format, has_usual_framing, setting
from sidecar.formats.row_binary import one_line_type, read_header, typed_header
from sidecar.model import Column, Shape

_USES_HEADER = {"input_format_with_names_use_header": "1", "input_format_with_types_use_header": "1"}
_TSV_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


def with_expectations(
    shape: Shape, frames: list[bytes], columns: Sequence[Column]
) -> tuple[Shape, list[bytes]]:
    """The same rows, in an insert that only a table with these `columns` takes.

    `frames` are zstd, and the shape's header has the first to itself.
    """
    filled, listed = filled_columns(shape, columns), listed_names(shape)
    if len(filled) < len(listed):
        return shape, frames  # ClickHouse will name the column that is missing
    if not listed:
        shape = replace(shape, columns=column_list(filled))

    header = _header_of_types(shape, filled)
    if not header:
        return shape, frames
    if shape.header:
        frames = frames[1:]
    settings = tuple(sorted((dict(shape.settings) | _USES_HEADER).items()))
    name = shape.format.removesuffix("WithNames") + "WithNamesAndTypes"
    return replace(shape, format=name, settings=settings), [compress(header), *frames]


def _header_of_types(shape: Shape, filled: Sequence[Column]) -> bytes:
    """Empty for a format that has no such header, or a body that may begin with a header of its own."""
    name, settings = shape.format, dict(shape.settings)
    if not has_usual_framing(name, settings):
        return b""
    if name == "RowBinary":
        return typed_header(filled)
    if name == "RowBinaryWithNames" and shape.header:
        by_name = {column.name: column for column in filled}
        _, names, _ = read_header(name, shape.header)
        return typed_header([by_name[each] for each in names]) if by_name.keys() >= set(names) else b""

    lines = [column.name for column in filled], [one_line_type(column.type) for column in filled]
    if name == "JSONCompactEachRow":
        return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
    if name not in ("CSV", "TSV") or not get_format(name, settings).has_records:
        return b""
    detects_header, _ = UNMERGEABLE_MARKERS[name]
    if setting(settings, detects_header, "1") != "0":
        return b""
    if name == "TSV":
        rows = ("\t".join(cell.translate(_TSV_ESCAPES) for cell in line) for line in lines)
    else:
        delimiter = settings.get("format_csv_delimiter", ",")
        rows = (delimiter.join('"' + cell.replace('"', '""') + '"' for cell in line) for line in lines)
    return "".join(row + "\n" for row in rows).encode()
