"""The few kinds of statement, beside INSERT, that the sidecar must know when it sees them. Pure."""

import contextlib
import re
from collections.abc import Mapping
from itertools import islice

from sidecar.sql import MAX_STATEMENT_BYTES, OutOfText, TokenKind, TokenReader, tokenize

_MAX_TOKENS = 48
_CHANGES_SESSION = re.compile(
    r"(?:SET|USE|BEGIN|START TRANSACTION|EXECUTE AS|(?:CREATE (?:OR )?)?(?:REPLACE )?TEMPORARY) "
)
_CHANGES_DATABASE = re.compile(r"USE |SET (?:.* )?DATABASE ")
_CHANGES_TABLES = re.compile(
    r"(?:ALTER|RENAME|EXCHANGE|TRUNCATE|DELETE|UPDATE|DROP|DETACH|(?:CREATE OR )?REPLACE) "
)
_WHOLE_DATABASES = re.compile(r"\w+ (?:DATABASE|(?:ALL )?TABLES FROM) ")
_BEFORE_KEYWORD = (b"TABLE", b"TABLES", b"DATABASE", b"FROM")
_BEFORE_NAME = {
    *_BEFORE_KEYWORD,
    b"EXISTS",
    b"EMPTY",
    b"TO",
    b"AND",
    b",",
    b"RENAME",
    b"TRUNCATE",
    b"UPDATE",
    b"VIEW",
}


def outline(text: bytes) -> str:
    """The first tokens in upper case, each followed by a space, with `_` for a quoted name."""
    stand_ins = {TokenKind.NAME: b"_", TokenKind.ERROR: b"?"}
    tokens = list(islice(tokenize(text, MAX_STATEMENT_BYTES), _MAX_TOKENS))
    more = len(tokens) == _MAX_TOKENS or len(text) > MAX_STATEMENT_BYTES
    words = b"".join(stand_ins.get(token.kind, token.text.upper()) + b" " for token in tokens)
    return words.decode(errors="replace") + ("…" if more else "")


def changes_tables(words: str) -> bool:
    return bool(_CHANGES_TABLES.match(words))


def removes_names(words: str) -> bool:
    return words.startswith(("DROP ", "DETACH ", "RENAME "))


def named_tables(text: bytes, params: Mapping[str, str]) -> set[tuple[str, str]]:
    """The databases and tables that such a statement may concern. Either is empty where it is left open.

    It takes each name that stands where a table can, so a column after a comma is among them.
    """
    reader, found = TokenReader(text, params, complete=True), set[tuple[str, str]]()
    whole = bool(_WHOLE_DATABASES.match(outline(text)))
    with contextlib.suppress(OutOfText):
        while token := reader.next().text:
            if token.upper() in _BEFORE_NAME and not reader.at(b"IF", *_BEFORE_KEYWORD):
                with contextlib.suppress(ValueError):
                    first = reader.name()
                    found.add(
                        (first, "") if whole else (first, reader.name()) if reader.take(b".") else ("", first)
                    )
    return found


def changes_session(words: str) -> bool:
    return bool(_CHANGES_SESSION.match(words))


def changes_database(words: str) -> bool:
    return bool(_CHANGES_DATABASE.match(words))
