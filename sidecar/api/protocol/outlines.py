"""Recognises the statements that only read, change a session, or add or remove a name. Pure."""

import re
from itertools import islice

from sidecar.sql.lexer import TokenKind, tokenize
from sidecar.sql.reader import MAX_STATEMENT_BYTES

_MAX_TOKENS = 48
_CHANGES_SESSION = re.compile(
    r"(?:SET|USE|BEGIN|START TRANSACTION|EXECUTE AS|(?:CREATE (?:OR )?)?(?:REPLACE )?TEMPORARY) "
)
_CREATES_IF_ABSENT = re.compile(r"CREATE (?:MATERIALIZED )?(?:TABLE|VIEW|DICTIONARY|DATABASE) IF NOT EXISTS ")
_CHANGES_DATABASE = re.compile(r"USE |SET (?:.* )?DATABASE ")


def outline(text: bytes) -> str:
    """The first tokens in upper case, each followed by a space, with `_` for a quoted name."""
    stand_ins = {TokenKind.NAME: b"_", TokenKind.ERROR: b"?"}
    tokens = list(islice(tokenize(text, MAX_STATEMENT_BYTES), _MAX_TOKENS))
    more = len(tokens) == _MAX_TOKENS or len(text) > MAX_STATEMENT_BYTES
    words = b"".join(stand_ins.get(token.kind, token.text.upper()) + b" " for token in tokens)
    return words.decode(errors="replace") + ("…" if more else "")


def begins_query(words: str) -> bool:
    return words.startswith(("SELECT ", "WITH ", "FROM ", "( "))


def creates_if_absent(words: str) -> bool:
    return bool(_CREATES_IF_ABSENT.match(words))


def removes_names(words: str) -> bool:
    return words.startswith(("DROP ", "DETACH ", "RENAME "))


def changes_session(words: str) -> bool:
    return bool(_CHANGES_SESSION.match(words))


def changes_database(words: str) -> bool:
    return bool(_CHANGES_DATABASE.match(words))
