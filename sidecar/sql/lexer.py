"""Cuts SQL into tokens where ClickHouse's own lexer cuts it."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from sidecar.sql.quoting import unescape


class TokenKind(Enum):
    WORD = auto()
    NAME = auto()
    """An identifier in quotes."""
    STRING = auto()
    NUMBER = auto()
    SYMBOL = auto()
    ERROR = auto()
    """A stray character, or a quote or comment that is never closed and so takes the rest of the text."""


class Token(NamedTuple):
    kind: TokenKind
    text: bytes
    start: int
    end: int

    def value(self) -> str:
        """The text that a word, name or string stands for. Raises ValueError unless that is UTF-8."""
        text, first = self.text, self.text[:1]
        if self.kind not in (TokenKind.NAME, TokenKind.STRING):
            return text.decode()
        if first in b"'\"`":
            return unescape(text[1:-1], first).decode()
        if first in b"xXbB":
            digits, bits = text[2:-1], 4 if first in b"xX" else 1
            return int(digits or b"0", 2**bits).to_bytes((len(digits) * bits + 7) // 8).decode()
        fence = text.index(b"$", 1) + 1 if first == b"$" else len("“".encode())
        return text[fence:-fence].decode()


_BLANK = re.compile(
    rb"""(?: \s++ | (?:--|//|\#[ !]) [^\n]*+
           | \xc2[\x85\xa0] | \xe1\xa0\x8e | \xe2\x80[\x80-\x8d\xa8\xa9\xaf] | \xe2\x81[\x9f\xa0]
           | \xe3\x80\x80 | \xef\xbb\xbf )*+""",
    re.VERBOSE,
)
_COMMENT_EDGE = re.compile(rb"/\*|\*/")
_TOKEN = re.compile(
    rb"""(?P<STRING> '(?:[^'\\]++|\\.|'')*+' | [xX]'[0-9a-fA-F]*+' | [bB]'[01]*+'
                   | \xe2\x80\x98.*?\xe2\x80\x99 | (?P<fence>\$\w*+\$).*?(?P=fence) )
       | (?P<NAME> `(?:[^`\\]++|\\.|``)*+` | "(?:[^"\\]++|\\.|"")*+" | \xe2\x80\x9c.*?\xe2\x80\x9d )
       | (?P<ERROR> (?:['"`] | [xXbB]' | \xe2\x80[\x98\x9c] | \$\w*+\$ | /\*) .* )
       | (?P<NUMBER> (?> 0[xX]%(hex)s (?:\.(?:%(hex)s)?)? (?:[pP][+-]?%(digits)s?)?
                       | 0[bB][01]%(digits)s?
                       | (?:%(digits)s (?:\.%(digits)s?)? | \.%(digits)s) (?:[eE][+-]?%(digits)s?)? ) (?!\w) )
       | (?P<WORD> (?!(?:0[xX]%(hex)s|0[bB][01]++|%(digits)s)\.) \d\w*+ | [A-Za-z_][\w$]*+ | \$\w[\w$]*+ )
       | (?P<SYMBOL> <=> | -> | :: | \|\| | @@ | <> | [<>=!]= | \\G | \xe2\x88\x92
                   | [-+*/%%()\[\]{},;.:<>=?^|@$] )
       | .[\x80-\xbf]*+"""
    % {b"digits": rb"(?:\d++(?:_\d++)*+)", b"hex": rb"[0-9a-fA-F]++(?:_[0-9a-fA-F]++)*+"},
    re.VERBOSE | re.DOTALL,
)
# In `t.1.2` the dots qualify and the numbers are whole.
_DOT = re.compile(rb"(?P<SYMBOL>\.)")
_AFTER_DOT = re.compile(rb"(?P<NUMBER>\d++(?:_\d++)*+(?!\w))|(?P<WORD>\d\w*+)")
_OPERANDS = (TokenKind.WORD, TokenKind.NAME, TokenKind.NUMBER)


def skip_blanks(text: bytes, position: int, end: int) -> int:
    """The first offset from `position` on that is neither white space nor inside a closed comment."""
    while True:
        if blank := _BLANK.match(text, position, end):
            position = blank.end()
        if not text.startswith(b"/*", position, end):
            return position
        depth = 0
        for edge in _COMMENT_EDGE.finditer(text, position, end):
            depth += 1 if edge[0] == b"/*" else -1
            if not depth:
                position = edge.end()
                break
        else:
            return position


def tokenize(text: bytes, end: int | None = None) -> Iterator[Token]:
    """The tokens of `text[:end]`, without white space and comments.

    Never raises, takes linear time, and reads no further than the token that was last asked for.
    """
    end = len(text) if end is None else min(end, len(text))
    token = Token(TokenKind.SYMBOL, b"", 0, 0)
    while (start := skip_blanks(text, token.end, end)) < end:
        match = None
        if token.text == b".":
            match = _AFTER_DOT.match(text, start, end)
        elif token.kind in _OPERANDS or token.text in (b")", b"]"):
            match = _DOT.match(text, start, end)
        match = match or _TOKEN.match(text, start, end)
        assert match, "the last alternative takes any byte"
        token = Token(TokenKind[match.lastgroup or "ERROR"], match[0], start, match.end())
        yield token
