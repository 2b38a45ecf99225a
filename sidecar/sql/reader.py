"""Reads a statement token by token, even if only its start has arrived."""

import re
from collections.abc import Mapping

from sidecar.sql.lexer import Token, TokenKind, skip_blanks, tokenize

MAX_STATEMENT_BYTES = 256 * 1024
"""The longest statement that is read, not counting its data: ClickHouse's default `max_query_size`."""

_BEFORE_DATA = re.compile(rb"[ \t\f]*+\r?+(\n?+)")


class OutOfText(Exception):
    """The next step depends on text that has not arrived, or that lies beyond the limit."""


class TokenReader:
    """Reads a token only when asked about it. Text that does not fit the grammar raises ValueError."""

    def __init__(self, text: bytes, params: Mapping[str, str], complete: bool) -> None:
        self._text = text
        self._params = params
        self._end = min(len(text), MAX_STATEMENT_BYTES)
        self._complete = complete and len(text) <= MAX_STATEMENT_BYTES
        self._tokens = tokenize(text, self._end)
        self._ahead: Token | None = None
        self._position = 0

    def peek(self) -> Token:
        """The next token; at the end of the text, an empty ERROR."""
        if self._ahead is None:
            self._ahead = next(self._tokens, None) or Token(TokenKind.ERROR, b"", self._end, self._end)
            self._need(self._ahead.end)
        return self._ahead

    def next(self) -> Token:
        token, self._ahead = self.peek(), None
        self._position = token.end
        return token

    def at(self, *words: bytes) -> bool:
        """Whether the next token is one of these symbols or upper-case keywords."""
        return self.peek().text.upper() in words

    def take(self, word: bytes) -> bool:
        if found := self.at(word):
            self.next()
        return found

    def expect(self, word: bytes) -> None:
        if not self.take(word):
            raise ValueError(f"expected {word!r}")

    def name(self) -> str:
        """Reads an identifier: bare, quoted or `{parameter:Identifier}`."""
        token = self.next()
        name = token.value() if token.kind in (TokenKind.WORD, TokenKind.NAME) else ""
        if token.text == b"{":
            parameter, *rest = (self.next().text for _ in range(4))
            if rest == [b":", b"Identifier", b"}"]:
                name = self._params.get(parameter.decode(), "")
        if not name.encode():
            raise ValueError("expected a name")
        return name

    def table(self) -> tuple[str, str]:
        """Reads `name` or `database.name`. The database is empty if none is given."""
        first = self.name()
        return (first, self.name()) if self.take(b".") else ("", first)

    def start_of_data(self) -> int:
        """After a format's name, data begins past the first line break, or else past the spaces."""
        if self._text.startswith(b";", self._position):
            raise ValueError("a semicolon stands before the data")
        gap = _BEFORE_DATA.match(self._text, self._position, self._end)
        assert gap, "the pattern matches an empty string"
        if not gap[1]:
            self._need(gap.end())
        return gap.end()

    def start_of_values(self) -> int:
        """After VALUES, data begins at the next token."""
        start = skip_blanks(self._text, self._position, self._end)
        if not self._text.startswith(b"(", start, self._end):
            self.peek()  # It may yet turn out to be a comment.
        return start

    def _need(self, offset: int) -> None:
        if offset >= self._end and not self._complete:
            raise OutOfText
