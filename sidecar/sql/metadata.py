"""Recognises the statements whose reply does not depend on any table's rows, nor on the time."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sidecar.sql.lexer import Token, TokenKind, tokenize
from sidecar.sql.reader import OutOfText, TokenReader

_KEYWORDS = """
    SELECT DISTINCT AS FROM WHERE AND OR NOT IN LIKE ORDER BY LIMIT FORMAT SETTINGS DESC DESCRIBE TABLE EXISTS
    SHOW CREATE TABLES DATABASES VIEW DICTIONARY
"""
_FUNCTIONS = """
    VERSION REVISION TIMEZONE SERVERTIMEZONE DISPLAYNAME HOSTNAME CURRENTDATABASE DATABASE CURRENTUSER USER
    GETSETTING TOUINT8 TOSTRING LOWER UPPER IF MULTIIF COUNT
"""
_MAY_OPEN = frozenset(f"SELECT WHERE AND OR NOT IN {_FUNCTIONS}".split())
# A query is matched as its tokens, each followed by a space, with _ for an unusual name and ' for a string.
_NAME = r"(?:[\w$]+|\{ \w+ : IDENTIFIER \})"
_TABLE = rf"{_NAME} (?:\. {_NAME} )?"
_END = r"(?:FORMAT \w+ |SETTINGS (?:\w+ = [\w.'-]+ (?:, )?)+)*(?:; )?"
_ABOUT_ONE_TABLE = re.compile(
    rf"(?:DESC(?:RIBE)? (?:TABLE )?{_TABLE}"
    rf"|SELECT (?:\* |(?:[\w$]+ [,.] )*[\w$]+ )FROM {_TABLE}(?:WHERE (?:1 = 0|0 = 1|0|FALSE)|LIMIT 0) ){_END}"
)
_KIND = "(?:TABLE|VIEW|DICTIONARY|DATABASE)"
_LISTING = re.compile(
    rf"(?:(?:EXISTS (?:{_KIND} )?|SHOW CREATE {_KIND} ){_TABLE}"
    rf"|SHOW (?:TABLES|DATABASES) (?:FROM {_NAME} )?(?:LIKE ' )?){_END}"
)
_CATALOG = "SETTINGS|COLUMNS|TABLES|DATABASES|ONE|FUNCTIONS|DATA_SKIPPING_INDICES|PROJECTIONS"
_SOURCE = re.compile(rf"SYSTEM \. (?:{_CATALOG}) (?:(?:WHERE|ORDER|LIMIT|FORMAT|SETTINGS|;) .*)?")
# A second query, a table after IN, the clock, and the columns of the catalog that count rows or bytes.
_NOT_ALLOWED = re.compile(
    r" (?:SELECT|FROM|JOIN|UNION|INTERSECT|EXCEPT|APPLY|CURRENT_[DT]\w+|LOCALTIME\w*) "
    r"| IN (?!\( (?:(?:'|\d+) (?:, )?)+\))| (?:TOTAL_|LIFETIME_|\w*(?:BYTES|PARTS|MARKS))\w* "
)
_BARE_NAME = re.compile(r"(?:^|,) [A-Z_]\w* (?!\()")


class MetadataQuery(NamedTuple):
    tokens: tuple[str, ...]
    """The same for two queries that differ only in spaces, comments, quotes and the case of keywords."""
    table: tuple[str, str] | None = None
    """If it asks for one table's columns: the database, which may be empty, and the name."""


def metadata_query(text: bytes, params: Mapping[str, str]) -> MetadataQuery | None:
    """None unless it asks only about the server or the catalog, or for the columns of a table and no row."""
    try:
        tokens = list(_without_other_functions(text))
        words = "".join(_word(token, value) + " " for token, value in tokens)
        table = None
        if _ABOUT_ONE_TABLE.fullmatch(words):
            reader = TokenReader(text, params, complete=True)
            while reader.next().text.upper() not in (b"DESC", b"DESCRIBE", b"FROM"):
                pass
            reader.take(b"TABLE")
            table = reader.table()
        elif not (_LISTING.fullmatch(words) or _selects_metadata(words)):
            return None
    except (ValueError, OutOfText):
        return None
    spelt = [_spelling(token, value) for token, value in tokens if token.text != b";"]
    if spelt[0] in ("DESC", "DESCRIBE"):
        spelt[: 1 + (spelt[1] == "TABLE")] = ["DESCRIBE"]
    return MetadataQuery(tuple(spelt), table)


def _without_other_functions(text: bytes) -> Iterator[tuple[Token, str]]:
    """Raises ValueError at the first call of a function that is not listed, where most reads end early."""
    before = ""
    for token in tokenize(text):
        if token.text == b"(" and before not in _MAY_OPEN and re.fullmatch(r"[\w$]+|[)}]", before):
            raise ValueError(f"{before} may depend on rows or on the time")
        value = token.value()
        before = _word(token, value)
        yield token, value


def _selects_metadata(words: str) -> bool:
    words = words.replace("GETSETTING ( ' ) ", "GETSETTING ( ) ")  # That string can only be a setting's name.
    columns, has_source, source = words.removeprefix("SELECT").partition(" FROM ")
    rest = f"{columns} {source}"
    return (
        words.startswith("SELECT ")
        and bool(_SOURCE.fullmatch(source) if has_source else not _BARE_NAME.search(columns))
        and not _NOT_ALLOWED.search(rest)
        and " ? " not in rest
        and " ; " not in rest.rstrip()
        # A string among the columns would be stored with the reply, and * would include the counts.
        and not re.search(r" ['{] ", f"{columns} ")
        and (" * " not in f"{columns} " or source.startswith("SYSTEM . SETTINGS "))
    )


def _spelling(token: Token, value: str) -> str:
    if token.kind is TokenKind.STRING:
        return repr(value)
    return word if (word := _word(token, value)) in _KEYWORDS.split() else value


def _word(token: Token, value: str) -> str:
    if token.kind is TokenKind.STRING:
        return "1" if value.lower() == "ping" else "'"
    if token.kind is TokenKind.NAME and (
        not re.fullmatch(r"(?i)(?!false$)[a-z_]\w*", value) or value.upper() in _KEYWORDS.split()
    ):
        return "_"
    return "?" if token.kind is TokenKind.ERROR else value.upper()
