"""What a dead letter's error blames, without the value that it quotes. Pure."""

import hashlib
import json
import re
from functools import lru_cache
from typing import NamedTuple

UNKNOWN_FIELD, WRONG_VALUE = "unknown field", "wrong value"

_OUR_COLUMN = re.compile(r'column "((?:[^"\\…]|\\.)*+…?)')
UNKNOWN_TO_US = ", expected a column of the table; this name is unknown"
# ClickHouse's words for each, in the order in which they are tried.
_PATTERNS = [
    (problem, re.compile(pattern, re.DOTALL))
    for problem, pattern in [
        ("column changed", r"\Aits table has changed: column `(.+?)`"),
        ("constraint", r"(?:\A|DB::Exception: )Constraint `?(.+?)`? for table "),
        (UNKNOWN_FIELD, r"DB::Exception: Unknown field found while parsing \w+ format: (.*?): \(at row "),
        (UNKNOWN_FIELD, r"DB::Exception: No such column (.+?) in table "),
        (WRONG_VALUE, r": \(while reading the value of key (.*?)\): \(at row "),
        (WRONG_VALUE, r"\A.*\nColumn \d+, +name: ([^\n]*?), +type: "),  # the last that it got to
        (WRONG_VALUE, r"while converting (?:source )?column `?(.+?)`? (?:from type|to destination) "),
    ]
]


class Blame(NamedTuple):
    problem: str = ""
    """Such as `wrong value`; empty if the error is not understood."""
    column: str = ""


@lru_cache(256)
def blame(error: str) -> Blame:
    """For grouping only: a value that imitates ClickHouse's words can move its own row to another group."""
    if ours := _OUR_COLUMN.match(error):
        return Blame(UNKNOWN_FIELD if UNKNOWN_TO_US in error else WRONG_VALUE, ours[1])
    if error.startswith("the row "):
        return Blame("unreadable row")
    for problem, pattern in _PATTERNS:
        if found := pattern.search(error):
            name = found[1][:256]
            return Blame(f"constraint {name}") if problem == "constraint" else Blame(problem, name)
    return Blame()


@lru_cache(1024)
def group_id(*parts: object) -> str:
    """Stores keep these, so the same parts must give the same id in every release."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
