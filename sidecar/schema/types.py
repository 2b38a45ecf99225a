"""Reads the names of ClickHouse's types, as DESCRIBE TABLE writes them."""

from sidecar.sql import tokenize


def take_apart(type_name: str) -> tuple[str, list[str]]:
    """`Map(String, Array(UInt8))` as `Map` and its two arguments."""
    name, _, rest = type_name.strip().partition("(")
    text = rest[:-1].encode()
    arguments = []
    depth = start = 0
    for token in tokenize(text):
        depth += {b"(": 1, b")": -1}.get(token.text, 0)
        if token.text == b"," and not depth:
            arguments.append(text[start : token.start])
            start = token.end
    return name, [argument.decode().strip() for argument in [*arguments, text[start:]] if argument]


def labelled(argument: str) -> tuple[str | None, str]:
    """The name, if any, and the rest of a tuple's `name Type` or an enum's `'name' = 1`."""
    text = argument.encode()
    first = next(tokenize(text))
    rest = text[first.end :].decode().lstrip(" =")
    return (first.value(), rest) if rest and rest[0] != "(" else (None, argument)


def unquote(literal: str) -> str:
    """The text of a string literal."""
    return next(tokenize(literal.encode())).value()
