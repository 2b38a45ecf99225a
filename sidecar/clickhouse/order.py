"""Where the order of inserts can change what a table ends up with. Pure."""

import functools
import re

from sidecar.clickhouse.ddl import declared_columns
from sidecar.clickhouse.functions import is_steady
from sidecar.clickhouse.pipeline import DISTRIBUTED, Node
from sidecar.model import Column
from sidecar.sql.calls import split_call
from sidecar.sql.lexer import TokenKind, tokenize

_KEEPS_EVERY_ROW = re.compile(r"(Replicated|Shared)?MergeTree")
_NUMBERS_ITS_ROWS = re.compile(r"\bgenerate(SerialID|SnowflakeID|ULID|UUIDv7)\(")
_SORTING_KEY = re.compile(r" ORDER BY (.*?)(?: SAMPLE BY | TTL | SETTINGS |$)", re.DOTALL)
_NUMBER = re.compile(r"U?Int\d+|Float\d+|Decimal\(.*")
_COMMUTATIVE_STATE = re.compile(
    r"(Simple)?AggregateFunction\((\d+, )?(count|sum|min|max|avg|uniq|quantile|median|groupBit|var|stddev)"
)


@functools.lru_cache(1024)
def order_sensitive_tables(pipeline: Node) -> tuple[Node, ...]:
    """Those that an insert reaches, and whose content depends on which of two rows came first.

    An engine counts unless it is known not to, and so does a table that the login cannot see.
    """
    found = {node.table: node for node in pipeline.walk() if _is_sensitive(node)}
    return tuple(found.values())


def conflict_key(pipeline: Node) -> str:
    """An expression over the first table's columns. Two rows for which it differs may go in any order.

    Empty if none is known, as where a view decides which rows meet.
    """
    sensitive = order_sensitive_tables(pipeline)
    own = pipeline.children[0] if pipeline.engine == DISTRIBUTED else pipeline
    if sensitive != (own,) or not own.engine.endswith("MergeTree") or _NUMBERS_ITS_ROWS.search(own.ddl):
        return ""
    columns, key = declared_columns(own.ddl), _sorting_key(own)
    if columns != declared_columns(pipeline.ddl) or not is_steady(key, columns):
        return ""
    return key


def _is_sensitive(node: Node) -> bool:
    if _NUMBERS_ITS_ROWS.search(node.ddl):
        return True
    if not node.stores_rows or _KEEPS_EVERY_ROW.fullmatch(node.engine):
        return False
    if not node.engine.endswith(("SummingMergeTree", "AggregatingMergeTree")):
        return True
    # Of a column that is neither in the key nor added up, a merge keeps the first row's value.
    keys = _bare_names(_sorting_key(node)) | _bare_names(node.partition_key)
    others = (c for c in declared_columns(node.ddl) if c.name not in keys)
    return not all(c.default_kind in ("ALIAS", "EPHEMERAL") or _is_added_up(c, node) for c in others)


def _is_added_up(column: Column, node: Node) -> bool:
    if _COMMUTATIVE_STATE.match(column.type):
        return True
    if not (node.engine.endswith("SummingMergeTree") and _NUMBER.fullmatch(column.type)):
        return False
    has_arguments = node.engine_full.startswith(f"{node.engine}(")
    arguments = split_call(node.engine_full)[1] if has_arguments else []
    listed = [argument for argument in arguments if not argument.startswith("'")]
    return not listed or column.name in _bare_names(listed[0])


def _sorting_key(node: Node) -> str:
    found = _SORTING_KEY.search(node.engine_full)
    return found[1] if found else ""


def _bare_names(key: str) -> set[str]:
    """The columns that are parts of a key by themselves, and not within an expression."""
    parts = split_call(key)[1] if key.startswith("(") else [key]
    tokenized = (list(tokenize(part.encode())) for part in parts)
    single = (tokens[0] for tokens in tokenized if len(tokens) == 1)
    return {token.value() for token in single if token.kind in (TokenKind.WORD, TokenKind.NAME)}
