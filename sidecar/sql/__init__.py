"""ClickHouse's SQL, as far as the sidecar reads and writes it: tokens, INSERT statements and quoting."""

from sidecar.sql.calls import split_call, split_label, unquote
from sidecar.sql.format_names import canonical_format
from sidecar.sql.insert import (
    Incomplete,
    Insert,
    NotInsert,
    Parsed,
    PassReason,
    Unbufferable,
    parse_column_list,
    parse_insert,
)
from sidecar.sql.lexer import Token, TokenKind, tokenize
from sidecar.sql.metadata import MetadataQuery, metadata_query
from sidecar.sql.quoting import quote_name, quote_string, quote_table, unescape
from sidecar.sql.reader import MAX_STATEMENT_BYTES, OutOfText, TokenReader

__all__ = [
    "MAX_STATEMENT_BYTES",
    "Incomplete",
    "Insert",
    "MetadataQuery",
    "NotInsert",
    "OutOfText",
    "Parsed",
    "PassReason",
    "Token",
    "TokenKind",
    "TokenReader",
    "Unbufferable",
    "canonical_format",
    "metadata_query",
    "parse_column_list",
    "parse_insert",
    "quote_name",
    "quote_string",
    "quote_table",
    "split_call",
    "split_label",
    "tokenize",
    "unescape",
    "unquote",
]
