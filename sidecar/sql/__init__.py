"""ClickHouse's SQL, as far as the sidecar reads and writes it: tokens, INSERT statements and quoting."""

from sidecar.sql.cursor import MAX_STATEMENT_BYTES
from sidecar.sql.format_names import canonical_format
from sidecar.sql.insert import (
    Incomplete,
    Insert,
    NotInsert,
    Parsed,
    Reason,
    Unbufferable,
    parse_insert,
)
from sidecar.sql.lexer import Token, TokenKind, tokenize
from sidecar.sql.quoting import quote_name, quote_string, quote_table, unescape

__all__ = [
    "MAX_STATEMENT_BYTES",
    "Incomplete",
    "Insert",
    "NotInsert",
    "Parsed",
    "Reason",
    "Token",
    "TokenKind",
    "Unbufferable",
    "canonical_format",
    "parse_insert",
    "quote_name",
    "quote_string",
    "quote_table",
    "tokenize",
    "unescape",
]
