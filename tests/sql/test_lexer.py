import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.model import Table
from sidecar.sql.format_names import canonical_format
from sidecar.sql.lexer import TokenKind, tokenize
from sidecar.sql.quoting import quote_name, quote_string, quote_table

HOSTILE = [
    "a`b",
    "a\\",
    "\\`",
    "'; DROP TABLE t; --",
    "{p:String}",
    "\\x41\\N",
    "a\nb\t\0\x7f",
    "“é”",
    "/*",
    "a.b",
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/* /* nested */ */b -- c\nd # e\nf #!g\nh // i", "WORD:a WORD:b WORD:d WORD:f WORD:h"),
        ("\ufeffa\u00a0b\u2003c", "WORD:a WORD:b WORD:c"),
        ("t.1.2 , .5", "WORD:t SYMBOL:. NUMBER:1 SYMBOL:. NUMBER:2 SYMBOL:, NUMBER:.5"),
        ("1_000 0x1F 1e-3 1e 1t a$b", "NUMBER:1_000 NUMBER:0x1F NUMBER:1e-3 NUMBER:1e WORD:1t WORD:a$b"),
        ("a<=>b->c::d", "WORD:a SYMBOL:<=> WORD:b SYMBOL:-> WORD:c SYMBOL::: WORD:d"),
        ("'a''b\\''`c``d`$x$'$$x$", "STRING:'a''b\\'' NAME:`c``d` STRING:$x$'$$x$"),
        ("#a é 'b''", "ERROR:# WORD:a ERROR:é ERROR:'b''"),
        ("a /*/*x*/", "WORD:a ERROR:/*/*x*/"),
    ],
)
def test_tokens(text, expected):
    """Comments and blanks of every kind vanish, and what is left is cut as ClickHouse cuts it."""
    assert " ".join(f"{t.kind.name}:{t.text.decode()}" for t in tokenize(text.encode())) == expected


def test_literals_mean_what_they_mean_to_clickhouse(engine):
    """Every escape and every way to write a string gives the engine's value."""
    literals = [f"'\\{chr(code)}'" for code in range(1, 128) if chr(code) != "x"]
    literals += [
        "'\\x41''\\\\x'",
        "x'414'",
        "X''",
        "b'1000001'",
        "b'100000001'",
        "$$a'\\n$$",
        "$t$$$ $t$",
        "‘a\\n’",
    ]
    [expected] = engine.rows(f"SELECT [{', '.join(f'hex({literal})' for literal in literals)}] AS x")
    tokens = [token for literal in literals for token in tokenize(literal.encode())]
    assert [token.value().encode().hex().upper() for token in tokens] == expected[0]


@settings(derandomize=True, deadline=None)
@given(st.text("\\'`\"xN04 \n\0\x7fé“😀"))
def test_quoted_text_is_one_token(text):
    """Whatever is quoted comes back from a single token."""
    assert [(t.kind, t.value()) for t in tokenize(quote_name(text).encode())] == [(TokenKind.NAME, text)]
    assert [(t.kind, t.value()) for t in tokenize(quote_string(text).encode())] == [(TokenKind.STRING, text)]


@pytest.mark.parametrize("text", HOSTILE)
def test_text_stays_text_in_clickhouse(engine, text):
    """The engine reads a quoted name or string as exactly that text."""
    engine.post(f"CREATE TABLE {quote_table(Table(engine.database, text))} (a Int8) ENGINE = Null")
    found = f"database = currentDatabase() AND name = {quote_string(text)}"
    assert engine.rows(f"SELECT hex(name) FROM system.tables WHERE {found}") == [
        [text.encode().hex().upper()]
    ]


def test_canonical_formats_exist(engine):
    """Each of the engine's formats keeps a name that the engine knows, and aliases share one."""
    names = {name for [name] in engine.rows("SELECT name FROM system.formats WHERE is_input")}
    assert {canonical_format(name) for name in names} <= names
    assert {canonical_format(name) for name in ["ndjson", "JSONLines", "jsonl", "JSONEACHROW"]} == {
        "JSONEachRow"
    }
    assert canonical_format("tabseparatedwithnames") == "TSVWithNames"
