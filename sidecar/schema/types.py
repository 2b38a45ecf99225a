"""Reads the names of ClickHouse's types, as DESCRIBE TABLE writes them."""

import re
from collections.abc import Iterator

_QUOTED = r"""'(?:[^'\\]|\\.|'')*'|`(?:[^`\\]|\\.|``)*`|"(?:[^"\\]|\\.|"")*\""""
_ESCAPES = {
    "0": "\0",
    "a": "\a",
    "b": "\b",
    "e": "\x1b",
    "f": "\f",
    "n": "\n",
    "r": "\r",
    "t": "\t",
    "v": "\v",
}


def take_apart(type_name: str) -> tuple[str, list[str]]:
    """`Map(String, Array(UInt8))` as `Map` and its two arguments."""
    name, _, rest = type_name.strip().partition("(")
    return name, [argument for argument in _arguments(rest[:-1]) if argument]


def _arguments(text: str) -> Iterator[str]:
    depth = start = 0
    for token in re.finditer(f"{_QUOTED}|[(),]", text, re.DOTALL):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] == "," and not depth:
            yield text[start : token.start()].strip()
            start = token.end()
    yield text[start:].strip()


def labelled(argument: str) -> tuple[str | None, str]:
    """The name, if any, and the rest of a tuple's `name Type` or an enum's `'name' = 1`."""
    match = re.fullmatch(rf"({_QUOTED}|\w+(?=\s))[\s=]*(.*)", argument, re.DOTALL)
    return (unquote(match[1]), match[2]) if match else (None, argument)


def unquote(text: str) -> str:
    """A name or a string without its quotes and escapes."""
    if text[0] not in "'`\"":
        return text
    return unescape(text[1:-1], doubled=text[0])


def unescape(text: str, doubled: str = "") -> str:
    """Undoes ClickHouse's backslash escapes, and the doubling of a quote."""
    pattern = rf"\\(.)|{doubled * 2}" if doubled else r"\\(.)"
    return re.sub(pattern, lambda m: _ESCAPES.get(m[1], m[1]) if m[1] else doubled, text, flags=re.DOTALL)
