"""Values, each with its spelling in every text format."""

import json
from typing import NamedTuple

from sidecar.sql.quoting import quote_string


class Value(NamedTuple):
    json: str
    sql: str
    text: str | None = None
    """What a CSV or TSV cell holds before it is escaped, if that is not `sql`."""


NULL = Value("null", "NULL")


def bare(*spellings):
    """Numbers and booleans."""
    return [Value(str(spelling), str(spelling)) for spelling in spellings]


def strings(*texts):
    return [Value(json.dumps(text), quote_string(text), text) for text in texts]


def array(items, brackets="[]"):
    sql = ",".join(item.sql for item in items)
    return Value(f"[{','.join(item.json for item in items)}]", brackets[0] + sql + brackets[1])


def mapping(items):
    return Value(
        "{" + ",".join(f"{json.dumps(key)}:{item.json}" for key, item in items.items()) + "}",
        "{" + ",".join(f"{quote_string(key)}:{item.sql}" for key, item in items.items()) + "}",
    )


def document(items):
    """For a JSON column, which formats other than JSON fill from a string."""
    text = mapping(items).json
    return Value(text, quote_string(text), text)


# Each of these could end a row, a value or a body early.
TEXTS = strings(
    "", "n", "a,b", 'say "hi"', "it's", "line\nbreak", "tab\t", "back\\", "é😀", "/*", "['", ");", "{"
)
TIMES = strings("2026-01-02 03:04:05", "2026-06-30T23:59:59Z", "2026-01-02 03:04:05.678", "1767323045")
DAYS = strings("2026-01-02", "1999-12-31")
NUMBERS = bare(0, 1, 12, -7, 300, 1.5, "1.0", "1e3", 1767323045, 2**53 + 1, 2**63 + 1)
LOOKALIKES = strings("12", "1.50", "007", "true", "2026", "20260102", "[1]", "1.2.3.4", "NULL", "x")
"""Text that could be taken for another type."""
SCALARS = [*NUMBERS, *bare("true", "false"), *LOOKALIKES, *TIMES, *DAYS, NULL]
