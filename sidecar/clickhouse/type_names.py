"""Finds a type in SQL as ClickHouse prints it, and is not misled by values or fields of the same name."""

import re

from sidecar.sql.lexer import Token, TokenKind, tokenize

_TAKES_A_TYPE = re.compile(rb"(?i)\w*cast\w*|JSONExtract(KeysAndValues)?|defaultValueOfTypeName|Object")
"""Functions that are given a type as a string, as in `CAST(x, 'JSON')`."""


def uses_type(sql: str, name: str) -> bool:
    """Whether a type, a CREATE statement or a query uses the type of this name, such as "JSON"."""
    if not re.search(rf"\b{name}\b", sql, re.IGNORECASE):  # far quicker than reading the tokens
        return False
    return _uses(sql.encode(), name.encode(), any_case=False)


def _uses(sql: bytes, name: bytes, *, any_case: bool) -> bool:
    """ClickHouse prints types in their proper case, but leaves a type in a string as it was written."""
    edge = Token(TokenKind.SYMBOL, b"", 0, 0)
    tokens = [edge, *tokenize(sql), edge]
    open_calls = [b""]
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token.text == b"(":
            open_calls.append(before.text)
        elif token.text == b")" and len(open_calls) > 1:
            open_calls.pop()
        elif token.kind is TokenKind.STRING and _TAKES_A_TYPE.fullmatch(open_calls[-1]):
            if after.text == b")" and _uses(token.value().encode(), name, any_case=True):
                return True
        elif token.text == name or (any_case and token.text.lower() == name.lower()):
            is_field_name = before.text in (b"(", b",") and after.kind is TokenKind.WORD
            if not is_field_name:
                return True
    return False
