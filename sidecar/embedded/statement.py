"""Divides a request's text into SQL and the data of an INSERT."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from sidecar.embedded.errors import EngineError
from sidecar.sql import Insert, Reason, Token, TokenKind, Unbufferable, parse_insert, tokenize


@dataclass(frozen=True)
class Plain:
    """A statement that takes no data."""

    sql: bytes
    format: str
    """What its FORMAT clause asks for; empty without one."""


@dataclass(frozen=True)
class Upload:
    """An INSERT and its data. FROM INFILE belongs between `head` and `tail`."""

    head: bytes
    tail: bytes
    data: memoryview


def read_statement(text: bytes, parameters: dict[str, str]) -> Plain | Upload:
    """Raises EngineError for what chdb would run and a server would not."""
    match parse_insert(text, parameters):
        case Insert(format=name, data_offset=offset) | Unbufferable(format=name, data_offset=int(offset)):
            return _upload(text, name, offset)
        case Unbufferable(reason=Reason.INFILE):
            raise EngineError(78, "Query has infile and was sent directly to server", "UNKNOWN_TYPE_OF_QUERY")
    tokens = list(_outermost(tokenize(text)))
    while tokens and tokens[-1].text == b";":
        tokens.pop()
    if not tokens:
        raise EngineError(62, "Empty query", "SYNTAX_ERROR")
    if tokens[0].kind is TokenKind.ERROR:  # chdb takes this for an empty query, and succeeds.
        raise EngineError(62, "Syntax error: unrecognized token at the start", "SYNTAX_ERROR")
    words = [token.text.upper() for token in tokens]
    if b";" in words:
        raise EngineError(62, "Syntax error (Multi-statements are not allowed)", "SYNTAX_ERROR")
    if (b"INTO", b"OUTFILE") in pairwise(words):
        raise EngineError(358, "INTO OUTFILE is not allowed", "INTO_OUTFILE_NOT_ALLOWED")
    return Plain(text, _output_format(tokens, words))


def _upload(text: bytes, format_name: str, offset: int) -> Upload:
    *tokens, last = _outermost(tokenize(text, offset))
    words = [token.text.upper() for token in tokens]
    # A table may be called `format` or `settings`, so a word in a name's place is no keyword.
    keywords = [
        (word, token.start)
        for before, word, token in zip(words, words[1:], tokens[1:], strict=False)
        if before not in (b"INTO", b"TABLE", b".")
    ]
    end = tokens[-1].start if (b"FORMAT", tokens[-1].start) in keywords else last.start
    cut = next((start for word, start in keywords if word in (b"SETTINGS", b"WITH", b"SELECT")), end)
    return Upload(
        text[:cut], b"%s FORMAT %s" % (text[cut:end], format_name.encode()), memoryview(text)[offset:]
    )


def _output_format(tokens: list[Token], words: list[bytes]) -> str:
    for index, (word, name) in enumerate(pairwise(words)):
        is_last_clause = words[index + 2 : index + 3] in ([], [b"SETTINGS"])
        is_name = tokens[index + 1].kind is TokenKind.WORD and name not in (b"ASC", b"DESC", b"FINAL")
        if word == b"FORMAT" and is_name and is_last_clause:
            return tokens[index + 1].value()
    return ""


def _outermost(tokens: Iterable[Token]) -> Iterator[Token]:
    """Leaves out what is between parentheses."""
    depth = 0
    for token in tokens:
        depth -= token.text == b")"
        if depth <= 0:
            yield token
        depth += token.text == b"("
