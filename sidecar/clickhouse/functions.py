"""Which functions an expression calls, and which of them do not always give the same value. Pure."""

import re
from collections.abc import Sequence

from sidecar.model import Column
from sidecar.sql import TokenKind, tokenize

CLOCK = re.compile(
    r"now(64|InBlock\w*)?|today|yesterday|(current|UTC|local)_?(date|timestamp)", re.IGNORECASE
)
UNSTEADY = re.compile(
    rf"{CLOCK.pattern}|rand\w*|generate\w+|dict\w+|joinGet\w*|rowNumberIn\w+|blockNumber|hostName"
    r"|(initial_?)?query_?id|uptime|dateTimeToUUIDv7|array\w*(Shuffle|Random\w+)|fuzzBits",
    re.IGNORECASE,
)


def called_functions(expression: str, columns: Sequence[Column]) -> set[str]:
    """Their names, with those in the defaults of the columns that `expression` reads."""
    found: set[str] = set()
    tokens = list(tokenize(expression.encode()))
    for place, token in enumerate(tokens):
        if token.kind not in (TokenKind.WORD, TokenKind.NAME):
            continue
        name = token.value()
        if place + 1 < len(tokens) and tokens[place + 1].text == b"(":
            found.add(name)
            continue
        for column in columns:
            if column.name == name and column.default_expression:
                others = [other for other in columns if other is not column]
                found |= called_functions(column.default_expression, others)
    return found


def is_steady(expression: str, columns: Sequence[Column]) -> bool:
    """Whether the same row always gives it the same value."""
    return not any(map(UNSTEADY.fullmatch, called_functions(expression, columns)))
