"""Which functions an expression calls, and which of them do not always give the same value. Pure."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from sidecar.model import Column
from sidecar.sql.lexer import Token, TokenKind, tokenize
from sidecar.sql.quoting import quote_string

CLOCK = re.compile(
    r"now(64|InBlock\w*)?|today|yesterday|(current|UTC|local)_?(date|timestamp)", re.IGNORECASE
)
UNSTEADY = re.compile(
    rf"{CLOCK.pattern}|rand\w*|generate\w+|dict\w+|joinGet\w*|rowNumberIn\w+|blockNumber|hostName"
    r"|(initial_?)?query_?id|uptime|dateTimeToUUIDv7|array\w*(Shuffle|Random\w+)|fuzzBits",
    re.IGNORECASE,
)
LOGIN = re.compile(
    r"(current_?|session_|auth|authenticated)?user|(current|default|enabled)(Roles|Profiles)", re.IGNORECASE
)
REQUEST = re.compile(
    rf"{LOGIN.pattern}|getClientHTTPHeader|(initial_?|current_?)?query_?id|initial_?query_?start_?time"
    r"|connection_?id|currentRequestURL|currentHandler|getSetting(OrDefault)?",
    re.IGNORECASE,
)
"""These read the request that brings the rows, which for a batch is ours."""
NEEDS_NO_PARENTHESES = re.compile(r"current_(date|timestamp|user)|localtimestamp", re.IGNORECASE)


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
        if NEEDS_NO_PARENTHESES.fullmatch(name):
            found.add(name)
        for column in columns:
            if column.name == name and column.default_expression:
                others = [other for other in columns if other is not column]
                found |= called_functions(column.default_expression, others)
    return found


def is_steady(expression: str, columns: Sequence[Column]) -> bool:
    """Whether the same row always gives it the same value."""
    return not any(map(UNSTEADY.fullmatch, called_functions(expression, columns)))


def columns_read(column: Column, columns: Sequence[Column], unless: Collection[Column] = ()) -> list[Column]:
    """Those that its default reads, and those that theirs do. It stops at the columns in `unless`."""
    by_name = {other.name: other for other in columns if other not in unless}
    found: list[Column] = []
    pending = [column]
    while pending:
        names = {token.value() for token in _names(pending.pop().default_expression)}
        new = [by_name.pop(name) for name in sorted(names & by_name.keys())]
        found += new
        pending += new
    return found


def with_names_replaced(expression: str, replacements: Mapping[str, str]) -> str:
    text = expression.encode()
    for token in reversed(list(_names(expression))):
        if token.value() in replacements:
            text = text[: token.start] + replacements[token.value()].encode() + text[token.end :]
    return text.decode()


def with_defaults_inlined(expression: str, columns: Sequence[Column]) -> str:
    """The expression with the default of each of these columns in the place of its name."""
    names = {token.value() for token in _names(expression)}
    defaults = {
        column.name: with_defaults_inlined(default_of(column), [x for x in columns if x is not column])
        for column in columns
        if column.name in names
    }
    return with_names_replaced(expression, defaults)


def default_of(column: Column) -> str:
    kind = quote_string(column.type)
    if column.default_expression:
        return f"CAST({column.default_expression}, {kind})"
    return f"defaultValueOfTypeName({kind})"


def _names(expression: str) -> Iterator[Token]:
    """The tokens that can name a column."""
    tokens = list(tokenize(expression.encode()))
    for place, token in enumerate(tokens):
        is_call = place + 1 < len(tokens) and tokens[place + 1].text == b"("
        is_member = place > 0 and tokens[place - 1].text == b"."
        if token.kind in (TokenKind.WORD, TokenKind.NAME) and not (is_call or is_member):
            yield token
