"""Fuzzes the tokenizer, quoting and `parse_insert`."""

from sidecar.sql.insert import Incomplete, Insert, Unbufferable, parse_insert
from sidecar.sql.lexer import TokenKind, skip_blanks, tokenize
from sidecar.sql.quoting import quote_name, quote_string
from tests.fuzz.harness import fuzz, spell

KEYWORDS = "INSERT INTO TABLE FUNCTION VALUES FORMAT SETTINGS SELECT FROM INFILE EXCEPT STRICT"
FRAGMENTS = r"""input( COLUMNS( CSV t a= true 1 1e 0x 1.5 - + . , ( ) * ; ' ` " 's' `n` \ \x x' b' $$ $a$
    /* */ -- #! {p:Identifier} { “ ” ‘ ’ é"""
WORDS = [
    *(f" {keyword} ".encode() for keyword in KEYWORDS.split()),
    *(word.encode() for word in [*FRAGMENTS.split(), *"\n\r \u00a0\ufeff"]),
    *[b"\xff", b"\xe2\x80"],
]
AROUND = [
    (b"", b""),
    (b"", b"INSERT INTO t VALUES (1)"),
    (b"INSERT INTO ", b" FORMAT CSV\n1"),
    (b"INSERT INTO t (", b") VALUES (1)"),
    (b"INSERT INTO t (* EXCEPT ", b") VALUES (1)"),
    (b"INSERT INTO t SETTINGS a=", b" FORMAT CSV\n1"),
    (b"INSERT INTO t FORMAT CSV", b""),
    (b"INSERT INTO t VALUES", b""),
    (b"INSERT INTO FUNCTION f(", b") FORMAT CSV\n1"),
]
PARAMS = {"p": "a`b.c"}


def statement(data):
    before, after = AROUND[data[0] % len(AROUND)]
    return before + spell(data[2:], WORDS) + after


def render(insert):
    table = ".".join(quote_name(part) for part in (insert.database, insert.table) if part)
    settings = ", ".join(f"{quote_name(name)} = {quote_string(value)}" for name, value in insert.settings)
    clause = f"SETTINGS {settings}" if settings else ""
    return f"INSERT INTO {table} {insert.columns} {clause} FORMAT {insert.format}\n".encode()


def check(data):
    if len(data) < 2:
        return
    text = statement(data)

    position = 0
    for token in tokenize(text):
        assert token.start == skip_blanks(text, position, len(text)) < token.end
        assert token.text == text[token.start : token.end]
        position = token.end
    assert skip_blanks(text, position, len(text)) == len(text)

    words = text.decode(errors="replace")
    for quote, kind in (quote_name, TokenKind.NAME), (quote_string, TokenKind.STRING):
        [token] = tokenize(quote(words).encode())
        assert (token.kind, token.value()) == (kind, words)

    parsed = parse_insert(text, PARAMS)
    assert parsed != Incomplete()
    for cut in len(text) * data[1] // 255, len(text) - 1, len(text):
        assert parse_insert(text[:cut], PARAMS, complete=False) in (Incomplete(), parsed)
    if isinstance(parsed, Insert | Unbufferable) and parsed.data_offset is not None:
        assert parse_insert(text[: parsed.data_offset], PARAMS) == parsed
    if isinstance(parsed, Insert):
        again = parse_insert(render(parsed))
        assert (render(again), again.names) == (render(parsed), parsed.names)


if __name__ == "__main__":
    fuzz(check)
