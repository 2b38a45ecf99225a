"""Text into SQL and back. Whatever is quoted here stays one name or one string."""

import re

from sidecar.model import Table

# Control characters are escaped too, so that a statement is one printable line in a log or a URL.
_ESCAPES = {code: f"\\x{code:02X}" for code in [*range(32), 127]} | {ord("\\"): "\\\\"}
_IN_NAME = _ESCAPES | {ord("`"): "\\`"}
_IN_STRING = _ESCAPES | {ord("'"): "\\'"}

_MEANINGS = {
    bytes([key]): bytes([value]) for key, value in zip(b"abefnrtv0", b"\a\b\x1b\f\n\r\t\v\0", strict=True)
}
_MEANINGS |= {bytes([key]): bytes([key]) for key in [*b"\\'\"`/=", *range(32)]} | {b"N": b""}


def quote_name(name: str) -> str:
    return f"`{name.translate(_IN_NAME)}`"


def quote_string(text: str) -> str:
    return f"'{text.translate(_IN_STRING)}'"


def quote_table(table: Table) -> str:
    return f"{quote_name(table.database)}.{quote_name(table.name)}"


def unescape(text: bytes, quote: bytes = b"") -> bytes:
    """What ClickHouse reads from the inside of `quote`s or, without them, from a TSV field.

    Raises ValueError for a `\\x` without two hexadecimal digits, which ClickHouse reads as garbage.
    """
    pattern = rb"(?s)\\x(.{0,2})|\\(.)" + (b"|" + quote * 2 if quote else b"")
    return re.sub(pattern, _meaning, text)


def _meaning(match: re.Match[bytes]) -> bytes:
    digits, letter = match.groups()
    if letter:
        return _MEANINGS.get(letter, match[0])
    if digits is None:
        return match[0][:1]
    [byte] = bytes.fromhex(digits.decode("ascii"))
    return bytes([byte])
