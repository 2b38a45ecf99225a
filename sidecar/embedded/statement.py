"""Divides a request's text into SQL and the data of an INSERT."""

import re
from dataclasses import dataclass

_Q = rb"""(?:'(?:[^'\\]|\\.)*+'|`(?:[^`\\]|\\.)*+`|"(?:[^"\\]|\\.)*+"|[^'`"])"""
_INSERT = re.compile(
    rb"(\s*INSERT\s+INTO\b%s*?)(\bSETTINGS\b%s*?)?\b(?:FORMAT\s+(\w+)[ \t]*\r?\n?|VALUES\b|(SELECT)\b)"
    % (_Q, _Q),
    re.I | re.S,
)


@dataclass(frozen=True)
class Statement:
    head: bytes
    """All of the SQL; or, with data, what comes before the place for FROM INFILE."""
    tail: bytes = b""
    data: bytes | None = None
    format: str = ""
    """The format that a query asks for its result."""


def read_statement(text: bytes) -> Statement:
    if (match := _INSERT.match(text)) and not match[4]:
        tail = b"%s FORMAT %s" % (match[2] or b"", match[3] or b"Values")
        return Statement(match[1], tail, text[match.end() :])
    named = re.search(rb"\bFORMAT\s+(\w+)[\s;]*$", text, re.I)
    return Statement(text, format=named[1].decode() if named else "")
