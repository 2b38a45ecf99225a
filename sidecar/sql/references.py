"""Finds the tables that SQL names. Where a name may or may not be a table's, it is included."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from sidecar.model import Table
from sidecar.sql.lexer import Token, TokenKind, tokenize

_IN_FUNCTION = re.compile(r"(GLOBAL)?(NOT)?(NULL)?IN(IGNORESET)?")
_LOOKUP_FUNCTION = re.compile(r"DICT(GET|HAS|ISIN).*|JOINGET.*")
_TAKES_TABLE = re.compile(r"BUFFER|ALIAS|DICTIONARY|LOOP|MERGETREE[A-Z]+")
_TAKES_SERVER_AND_TABLE = re.compile(r"DISTRIBUTED|REMOTE(SECURE)?|CLUSTER(ALLREPLICAS)?")
_MAY_READ_ANYTHING = re.compile(r"URL(CLUSTER)?|EXECUTABLE|EVAL")
_BEFORE_TABLE_FUNCTION = ("FROM", "JOIN", "IN", "FUNCTION", "AS", ",", "(")
_COUNTS_ROWS = re.compile(r"ROWS|BYTES|PARTS|^\*$")
_MAX_NESTING = 8


class Match(Enum):
    """How a reference's name is meant."""

    EXACT = auto()
    PATTERN = auto()
    """It is a regular expression, as in a Merge table. An empty one stands for a whole database."""
    REMOTE = auto()
    """The table may exist only on other servers, as behind a Distributed table."""


class Reference(NamedTuple):
    database: str | None
    """None if it may be any database."""
    name: str
    match: Match = Match.EXACT

    @classmethod
    def to(cls, table: Table) -> "Reference":
        return cls(table.database, table.name)

    @property
    def table(self) -> Table | None:
        """None unless it names exactly one."""
        if self.database is None or self.match is Match.PATTERN:
            return None
        return Table(self.database, self.name)


ANYTHING = Reference(None, "", Match.PATTERN)
"""Stands for tables that the text does not reveal."""


class Word(NamedTuple):
    """A token, with a query parameter replaced by its value."""

    key: str = ""
    """A keyword or symbol in upper case. Empty for a quoted name, a string and the end of the text."""
    name: str = ""
    """Set if it can be an identifier."""
    string: str | None = None


_END = Word()
_UNKNOWN_NAME = Word("{}")


def read_words(text: bytes, params: Mapping[str, str]) -> list[Word]:
    tokens = list(tokenize(text))
    words = []
    at = 0
    while at < len(tokens):
        token = tokens[at]
        if token.text == b"{" and _is_parameter(tokens[at : at + 5]):
            value = params.get(_value(tokens[at + 1]))
            if tokens[at + 3].text != b"Identifier":
                words.append(Word(string=value))
            else:
                words.append(Word(name=value) if value else _UNKNOWN_NAME)
            at += 5
            continue

        if token.kind is TokenKind.STRING:
            words.append(Word(string=_value(token)))
        elif token.kind is TokenKind.NAME:
            words.append(Word(name=_value(token)))
        elif token.kind is TokenKind.WORD:
            words.append(Word(_value(token).upper(), _value(token)))
        else:
            words.append(Word(token.text[:3].decode(errors="replace")))
        at += 1
    return words


def _is_parameter(tokens: Sequence[Token]) -> bool:
    """Whether these are `{name:Type}`."""
    shape = [token.text for token in tokens[::2]]
    return shape == [b"{", b":", b"}"] and tokens[1].kind is tokens[3].kind is TokenKind.WORD


def _value(token: Token) -> str:
    try:
        return token.value()
    except ValueError:  # It is not UTF-8, so no buffered table has this name.
        return "\N{REPLACEMENT CHARACTER}"


def word_at(words: Sequence[Word], at: int) -> Word:
    return words[at] if 0 <= at < len(words) else _END


def table_at(words: Sequence[Word], at: int, database: str | None) -> tuple[Reference | None, int]:
    """Reads `name` or `database.name`, and gives the place after it."""
    first, dot, second = (word_at(words, at + offset) for offset in range(3))
    if dot.key != ".":
        second, end = first, at + 1
    else:
        database, end = first.name or None, at + 3
    if second is _UNKNOWN_NAME:
        return ANYTHING, end
    return (Reference(database, second.name) if second.name else None), end


@dataclass
class Names:
    tables: set[Reference] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)
    """Every name that is called. A user's own SQL function can read tables too."""
    database: str | None = None
    """The one in which such a function looks for a table that it names without one."""


def find_names(words: Sequence[Word], database: str | None, nesting: int = 0) -> Names:
    """What a query, or the part of a statement after its own table, reads.

    `database` is that of a table named without one. The name of a column or alias is left out, since
    it would make the statement wait for an unrelated table of that name.
    """
    found = Names(database=database)
    in_table_list = [False]  # For each open bracket: whether a table follows a comma there.
    expects_table = False
    for at, word in enumerate(words):
        before, after = word_at(words, at - 1), word_at(words, at + 1)
        if expects_table and word.key not in ("(", "SELECT", "WITH"):
            table, _ = table_at(words, at, database)
            if table:
                found.tables.add(table)
            elif word.string and before.key in ("FROM", "JOIN"):
                found.tables.add(Reference(database, word.string))
        if word.name and after.key == "(":
            found.functions.add(word.name)
            found.tables.update(named_by_call(words, at, database, nesting))

        if word.key in ("(", "["):
            expects_table = word.key == "(" and (
                expects_table or bool(_IN_FUNCTION.fullmatch(before.name.upper()))
            )
            in_table_list.append(expects_table)
            continue
        if word.key in (")", "]") and len(in_table_list) > 1:
            in_table_list.pop()
        elif word.key in ("FROM", "JOIN"):
            in_table_list[-1] = True
        elif word.key == "SELECT" or (word.key == "BY" and before.key in ("GROUP", "ORDER")):
            in_table_list[-1] = False
        expects_table = (
            word.key in ("FROM", "JOIN", "IN")
            or (word.key == "," and in_table_list[-1])
            or (before.key, word.key) in (("TO", "TABLE"), ("CLONE", "AS"))
        )

    found.tables = set(_without_system_tables(found.tables, words))
    return found


def _without_system_tables(tables: set[Reference], words: Sequence[Word]) -> Iterator[Reference]:
    """Those that count other tables' rows stand for anything. The rest concern no held row."""
    for table in tables:
        if (table.database or "").lower() not in ("system", "information_schema"):
            yield table
        elif "parts" in table.name or (
            table.name.lower() in ("tables", "columns") and _asks_for_counts(words)
        ):
            yield ANYTHING


def _asks_for_counts(words: Sequence[Word]) -> bool:
    return any(_COUNTS_ROWS.search(word.name.upper() or word.key) for word in words)


def named_by_call(words: Sequence[Word], at: int, database: str | None, nesting: int = 0) -> set[Reference]:
    """The tables in the arguments of a function, a table function, an engine or a dictionary's source."""
    function = words[at].name.upper()
    before = word_at(words, at - 1).key
    if _LOOKUP_FUNCTION.fullmatch(function):
        return {_table_argument(_arguments(words, at)[:1], database)}
    if function == "CLICKHOUSE" and word_at(words, at - 2).key == "SOURCE":
        return _dictionary_source(words[at:], nesting)

    is_engine = before == "ENGINE" or (before == "=" and word_at(words, at - 2).key == "ENGINE")
    if not (is_engine or before in _BEFORE_TABLE_FUNCTION):
        return set()
    if function == "MERGE":
        return {_merged_tables(_arguments(words, at), database)}
    if _TAKES_TABLE.fullmatch(function):
        return {_table_argument(_arguments(words, at), database)}
    if _TAKES_SERVER_AND_TABLE.fullmatch(function):
        table = _table_argument(_arguments(words, at)[1:], database)
        return {table if table == ANYTHING else table._replace(match=Match.REMOTE)}
    if _MAY_READ_ANYTHING.fullmatch(function) and not is_engine:
        return {ANYTHING}
    return set()


def _arguments(words: Sequence[Word], at: int) -> list[list[Word]]:
    """The start of those of the call at this place. Tables are named within the first few words."""
    arguments: list[list[Word]] = [[]]
    depth = 0
    for word in words[at + 2 : at + 40]:
        depth += (word.key == "(") - (word.key == ")")
        if depth < 0:
            break
        if word.key == "," and not depth:
            arguments.append([])
        else:
            arguments[-1].append(word)
    return arguments


def _constant(argument: Sequence[Word]) -> str | None:
    """A name or a string. Empty for the current database, and None for any other expression."""
    keys = [word.key for word in argument]
    if keys == ["CURRENTDATABASE", "(", ")"]:
        return ""
    if len(keys) == 3 and keys[1] == ".":
        return f"{argument[0].name}.{argument[2].name}"
    if len(argument) == 1:
        return argument[0].name or argument[0].string
    return None


def _table_argument(arguments: Sequence[Sequence[Word]], database: str | None) -> Reference:
    """Reads arguments that begin with `table`, `database.table` or `database, table`."""
    parts = [_constant(argument) for argument in arguments[:2]]
    if parts and parts[0] and "." in parts[0]:
        first, _, second = parts[0].partition(".")
        return Reference(first.strip('`"'), second.strip('`"'))
    if not parts or not parts[-1]:
        return ANYTHING
    if len(parts) == 1 or parts[0] == "":
        return Reference(database, parts[-1])
    return Reference(parts[0], parts[-1])


def _merged_tables(arguments: Sequence[Sequence[Word]], database: str | None) -> Reference:
    """Reads `pattern` or `database, pattern`."""
    pattern = _constant(arguments[-1]) or ""
    if len(arguments) > 1 and _constant(arguments[0]) != "":
        database = _constant(arguments[0])
    return Reference(database, pattern, Match.PATTERN)


def _dictionary_source(words: Sequence[Word], nesting: int) -> set[Reference]:
    """Reads `CLICKHOUSE(DB 'd' TABLE 't')` or `CLICKHOUSE(QUERY '…')`."""
    options = {}
    for at, word in enumerate(words[:40]):
        if word.key in ("DB", "TABLE", "QUERY") and word.key not in options:
            options[word.key] = _constant(words[at + 1 : at + 2])
    database, table, query = (options.get(name) for name in ("DB", "TABLE", "QUERY"))
    if table:
        return {Reference(database or None, table)}
    if query and nesting < _MAX_NESTING:
        return find_names(read_words(query.encode(), {}), database or None, nesting + 1).tables
    return {ANYTHING}
