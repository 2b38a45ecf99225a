"""Says what a statement does, and to which tables, as far as its text shows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from sidecar.sql.insert import Insert, Unbufferable, parse_insert
from sidecar.sql.reader import MAX_STATEMENT_BYTES
from sidecar.sql.references import (
    ANYTHING,
    Match,
    Names,
    Reference,
    Word,
    find_names,
    named_by_call,
    read_words,
    table_at,
    word_at,
)


class Effect(Enum):
    """What a statement does with the rows of its tables."""

    READ = auto()
    MAINTAIN = auto()
    """It neither copies nor deletes rows, so it may be what a failing table needs."""
    WRITE = auto()
    """It copies, adds, changes or deletes rows, also through views."""
    RENAME = auto()
    """It gives the tables that it names, with their rows, other names."""
    DROP = auto()
    """It deletes the tables that it names, but nothing behind them."""

    @property
    def is_harmless(self) -> bool:
        """Whether no row is lost, doubled or brought back if it runs ahead of held rows."""
        return self in (Effect.READ, Effect.MAINTAIN)


@dataclass
class Statement:
    effect: Effect
    names: Names = field(default_factory=Names)
    """What it reads or changes. Empty if it concerns no table's rows."""
    inserts_into: Reference | None = None
    redefines: set[Reference] = field(default_factory=set)
    """The tables that may have other columns afterwards, or come or go."""
    deletes_in: set[Reference] = field(default_factory=set)
    """The tables that may lack rows afterwards which they had before, also because another has the name."""

    @property
    def touches_rows(self) -> bool:
        return bool(self.names.tables or self.names.functions)


# These patterns are matched against a statement's keywords and symbols, each followed by a space.
_NO_ROWS = re.compile(
    r"(DESC|DESCRIBE|EXISTS|SHOW|SET|USE|GRANT|REVOKE|KILL|BEGIN|START|COMMIT|ROLLBACK|MOVE|CHECK GRANT) "
    r"|(CREATE|ALTER|DROP) (OR REPLACE )?(USER|ROLE|QUOTA|ROW|POLICY|MASKING|SETTINGS|PROFILE|NAMED|FUNCTION"
    r"|WORKLOAD|RESOURCE|INDEX) "
)
_QUERY = re.compile(r"(SELECT|WITH|FROM|EXPLAIN|\() ")
_HEAD = re.compile(
    r"(ALTER|RENAME|EXCHANGE|TRUNCATE|DELETE|UPDATE|DROP|UNDROP|DETACH|ATTACH|CREATE|REPLACE|OPTIMIZE|CHECK) "
    r"(OR REPLACE )?(DEFINER = \S* )?(SQL SECURITY \w+ )?(TEMPORARY |MATERIALIZED |LIVE |WINDOW )?"
    r"(?P<kind>(ALL )?TABLES FROM |TABLES? |VIEW |DICTIONARY |DICTIONARIES |DATABASE |FROM )?"
    r"(IF (NOT )?EXISTS )?(IF EMPTY )?"
)
_ALTER_OF_ROWS = re.compile(
    r" (DELETE (WHERE|IN)|UPDATE \S* [=.]|CLEAR COLUMN|FREEZE"
    r"|(DROP|DETACH|ATTACH|MOVE|REPLACE|EXPORT) (PARTITION|PART)) "
)
_ALTER_THAT_ONLY_ADDS = re.compile(r"(FREEZE|(ATTACH|EXPORT) PART(ITION)?)")
_SYSTEM_ON_EVERY_TABLE = re.compile(r"SYSTEM (FLUSH ASYNC INSERT QUEUE|RELOAD DICTIONARIES) ")
_SYSTEM_ON_ONE_TABLE = re.compile(r"SYSTEM (FLUSH DISTRIBUTED|RELOAD DICTIONARY|REFRESH VIEW|SYNC REPLICA) ")
_VALUES_MAY_READ = re.compile(rb"(?i)\b(select|dict|joinget|in\b)")


def rows_follow(text: bytes, params: Mapping[str, str]) -> bool:
    """Whether `text` holds all of an insert's SQL, so that whatever follows is data."""
    insert = parse_insert(text, params, complete=False)
    return isinstance(insert, Insert | Unbufferable) and insert.format not in ("", "Values")


def analyze(text: bytes, params: Mapping[str, str], database: str | None, *, complete: bool) -> Statement:
    """`database` is the current one, or None if that is unknown. Without `complete`, more text may follow.

    It errs on the side of naming too many tables, and never raises.
    """
    insert = parse_insert(text, params, complete=complete)
    if isinstance(insert, Insert | Unbufferable) and insert.data_offset is not None:
        is_sql = insert.format == "Values" and _VALUES_MAY_READ.search(text, insert.data_offset)
        text = text[: MAX_STATEMENT_BYTES if is_sql else insert.data_offset]
        complete = True

    words = read_words(text[:MAX_STATEMENT_BYTES], params)
    keys = "".join(f"{word.key} " for word in words)
    if isinstance(insert, Insert | Unbufferable) or keys.startswith("INSERT "):
        statement = _insert(words, keys, database)
    elif " PARALLEL WITH " in keys or keys.startswith("EXECUTE ") or not (words or complete):
        statement = Statement(Effect.WRITE, Names({ANYTHING}))
    elif _NO_ROWS.match(keys) or not words:
        return Statement(Effect.READ)
    else:
        statement = _other(words, keys, database)

    if not complete or len(text) > MAX_STATEMENT_BYTES:
        statement.names.tables.add(ANYTHING)
    return statement


def _insert(words: Sequence[Word], keys: str, database: str | None) -> Statement:
    head = re.search(r"\bINSERT INTO (TABLE )?", keys)
    if not head:
        return Statement(Effect.READ)  # ClickHouse will refuse it.
    start = keys.count(" ", 0, head.end())
    if word_at(words, start).key == "FUNCTION":
        target = next(iter(named_by_call(words, start + 1, database)), None)
    else:
        target, _ = table_at(words, start, database)

    names = find_names(words, database)
    if target:
        names.tables.add(target)
        names.functions.discard(target.name)
    return Statement(Effect.WRITE, names, inserts_into=target)


def _other(words: Sequence[Word], keys: str, database: str | None) -> Statement:
    if _QUERY.match(keys):
        return Statement(Effect.READ, find_names(words, database))
    if _SYSTEM_ON_EVERY_TABLE.match(keys):
        return Statement(Effect.MAINTAIN, Names({ANYTHING}))
    if _SYSTEM_ON_ONE_TABLE.match(keys):
        return Statement(Effect.MAINTAIN, Names(_every_name(words[3:], database)))
    if keys.startswith("SYSTEM "):
        return Statement(Effect.MAINTAIN)
    if keys.startswith(("BACKUP ", "RESTORE ")):
        is_wide = re.search(r" (ALL|DATABASE) ", keys)
        return Statement(Effect.WRITE, Names({ANYTHING} if is_wide else _every_name(words[2:], database)))

    head = _HEAD.match(keys)
    if not head or keys.startswith("CHECK ALL "):
        return Statement(Effect.MAINTAIN, Names({ANYTHING}))
    verb, kind = head[1], head["kind"] or ""
    own, end = _own_tables(words, keys.count(" ", 0, head.end()), database)
    if kind.endswith(("DATABASE ", "TABLES FROM ")):
        own = {_whole_database(table) for table in own}
    redefines = set() if verb in ("TRUNCATE", "DELETE", "UPDATE", "OPTIMIZE", "CHECK") else own

    if verb in ("ATTACH", "UNDROP"):
        # It may bring back a materialized view on any table, which must not get the rows from before.
        return Statement(Effect.MAINTAIN, Names({ANYTHING}), redefines=own)
    names = find_names(words[end:], database)
    if verb in ("CREATE", "REPLACE"):
        return _creation(head[0], keys, own, names)
    names.tables |= own
    effect = _effect(verb, kind, keys)
    deletes_in = own if _deletes(verb, effect, keys) else set()
    return Statement(effect, names, redefines=redefines, deletes_in=deletes_in)


def _deletes(verb: str, effect: Effect, keys: str) -> bool:
    if verb == "ALTER":
        return any(not _ALTER_THAT_ONLY_ADDS.fullmatch(action[1]) for action in _ALTER_OF_ROWS.finditer(keys))
    return not effect.is_harmless and verb != "OPTIMIZE"


def _effect(verb: str, kind: str, keys: str) -> Effect:
    if verb == "CHECK":
        return Effect.READ
    if verb == "DROP":
        return Effect.DROP if kind not in ("VIEW ", "DICTIONARY ") else Effect.MAINTAIN
    if verb in ("RENAME", "EXCHANGE"):
        return Effect.RENAME
    if verb == "ALTER":
        return Effect.WRITE if _ALTER_OF_ROWS.search(keys) else Effect.MAINTAIN
    if verb == "OPTIMIZE":
        return Effect.WRITE if " DEDUPLICATE " in keys else Effect.MAINTAIN
    return Effect.MAINTAIN if verb == "DETACH" else Effect.WRITE


def _creation(head: str, keys: str, own: set[Reference], sources: Names) -> Statement:
    """`own` is what it makes, and `sources` is what its query or engine names."""
    replaces = "REPLACE " in head
    is_table = " TABLE " in head
    copies = is_table and bool(re.search(r" (SELECT|FROM|CLONE AS) ", keys))
    # Held rows that pass through a new view would be there twice after the backfill that follows.
    is_new_view = "MATERIALIZED " in head

    names = sources if copies or is_new_view else Names()
    if replaces:
        names.tables |= own
    repairs_view = replaces and not is_table and " POPULATE " not in keys
    effect = Effect.MAINTAIN if repairs_view else Effect.WRITE
    return Statement(effect, names, redefines=own, deletes_in=own if replaces and is_table else set())


def _own_tables(words: Sequence[Word], at: int, database: str | None) -> tuple[set[Reference], int]:
    """Reads the tables that follow a statement's keywords, such as `a TO b, c TO d`, and gives their end."""
    tables = set()
    while True:
        table, at = table_at(words, at, database)
        if table:
            tables.add(table)
        separator = word_at(words, at).key
        if separator not in (",", "AND", "TO") or words[0].key in ("CREATE", "ATTACH"):
            return tables, at
        at += 1


def _whole_database(name: Reference) -> Reference:
    return name if name == ANYTHING else Reference(name.name, "", Match.PATTERN)


def _every_name(words: Sequence[Word], database: str | None) -> set[Reference]:
    places = (at for at in range(len(words)) if word_at(words, at - 1).key != ".")
    tables = (table_at(words, at, database)[0] for at in places)
    return {table for table in tables if table}
