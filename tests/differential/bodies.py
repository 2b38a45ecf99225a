"""Writes rows in the text formats, and puts a request in the ways in which clients put it."""

import json

from tests.api.protocol.support import ENCODERS, in_blocks, in_pieces
from tests.differential.values import NULL

TEXT_FORMATS = ["JSONEachRow", "JSONCompactEachRow", "CSV", "TSV", "Values"]
WITH_NAMES = ["JSONCompactEachRowWithNames", "CSVWithNames", "TSVWithNames"]
CONVERTED_FORMATS = ["Native", "RowBinary", "RowBinaryWithNamesAndTypes", "Parquet", "ArrowStream", "JSON"]
"""ClickHouse writes these for us, from JSONEachRow."""

UNFINISHED = {"JSONEachRow": '{"n":1,"c0":"', "JSONCompactEachRow": "[1,", "Values": "(1,'", "TSV": "1\t\\"}
"""Endings that would swallow the next request's rows, if the two were joined."""

_TSV_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\t": "\\t"})


def encode(form, names, rows, style=0):
    """`style` picks among the ways in which a format may part and end its rows.

    Style 3 puts JSON rows in an array, and gives plain CSV and TSV a header for ClickHouse to detect.
    """
    family, named = form.removesuffix("WithNames"), form.endswith("WithNames")
    if family == "JSONEachRow":
        members = ([f"{json.dumps(name)}:{row[name].json}" for name in names if name in row] for row in rows)
        text = "\n, ,"[style].join("{" + ",".join(row) + "}" for row in members)
        return f"[{text}]" if style == 3 else text
    rows = [[row.get(name, NULL) for name in names] for row in rows]
    if family == "Values":
        return (
            ",".join(f"({','.join(value.sql for value in row)})" for row in rows)
            + ["", ";", "\n", " ;\n"][style]
        )
    if family == "JSONCompactEachRow":
        header, lines = json.dumps(names), [f"[{','.join(value.json for value in row)}]" for row in rows]
    elif family == "CSV":
        header, lines = ",".join(names), [",".join(map(_csv_cell, row)) for row in rows]
    else:
        header, lines = "\t".join(names), ["\t".join(map(_tsv_cell, row)) for row in rows]
    named |= style == 3 and family != "JSONCompactEachRow"
    return "\n".join([header] * named + lines) + "\n" * bool(style)


def _csv_cell(value):
    if value == NULL:
        return "\\N"
    if value.text is None and value.sql[0] not in "[{(":
        return value.sql
    return '"' + (value.sql if value.text is None else value.text).replace('"', '""') + '"'


def _tsv_cell(value):
    if value == NULL:
        return "\\N"
    return value.sql if value.text is None else value.text.translate(_TSV_ESCAPES)


def wrap(rng, statement, body):
    """The parameters, headers and data of a request."""
    params, headers = {"query": statement, "query_id": str(rng.random())}, {}
    if rng.random() < 0.4:
        body = params.pop("query").encode() + b"\n" + body
    if rng.random() < 0.15:
        body, params["decompress"] = in_blocks(body), 1
    if rng.random() < 0.3:
        headers["Content-Encoding"] = encoding = rng.choice(list(ENCODERS))
        body = ENCODERS[encoding](body)
    return params, headers, in_pieces(body, 17) if rng.random() < 0.2 else body
