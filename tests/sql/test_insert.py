import pytest

from sidecar.sql.insert import (
    Incomplete,
    Insert,
    NotInsert,
    PassReason,
    Unbufferable,
    parse_column_list,
    parse_insert,
)
from sidecar.sql.reader import MAX_STATEMENT_BYTES
from tests.formats.engine import EngineRefused
from tests.fuzz import statements
from tests.fuzz.harness import samples


def formatted(engine, text):
    """The statement as the engine's own parser prints it."""
    return engine.post(f"SELECT formatQuerySingleLine(unhex('{text.hex()}')) FORMAT RawBLOB")


def test_everything_at_once():
    """Comments, case, TABLE, quotes, parameters, nested columns, settings and an alias are all understood."""
    head = (
        b' /* a */ -- b\n iNsErT into TABLE {d:Identifier} . "t""1" (a, `b c`, n.x,) '
        b"settings z = 'it''s', a = -1.5, t = true, f = FALSE, bare, n = +1_000 format ndjson \r\n"
    )
    assert parse_insert(head + b"'\xff", {"d": "my.db"}) == Insert(
        "my.db",
        't"1',
        "(`a`, `b c`, `n`.`x`)",
        ("a", "b c", "n.x"),
        (("a", "-1.5"), ("bare", "1"), ("f", "0"), ("n", "1000"), ("t", "1"), ("z", "it's")),
        "JSONEachRow",
        len(head),
    )


@pytest.mark.parametrize(
    ("tail", "data"),
    [
        (b"FORMAT TSV", b""),
        (b"FORMAT TSV \t\f1", b"1"),
        (b"FORMAT TSV \r\n\t1", b"\t1"),
        (b"FORMAT TSV\n\n1", b"\n1"),
        (b"FORMAT TSV -- 1", b"-- 1"),
        (b"FORMAT TSV SETTINGS a=1", b"SETTINGS a=1"),
        (b'FORMAT JSONEachRow{"a":1}', b'{"a":1}'),
        (b"VALUES(1)", b"(1)"),
        (b"values\n/* c */ (1)", b"(1)"),
    ],
)
def test_where_data_begins(tail, data):
    """One line break after the format belongs to the statement, and all that follows is data."""
    text = b"INSERT INTO t " + tail
    assert text[parse_insert(text).data_offset :] == data


@pytest.mark.parametrize(
    ("tail", "reason", "data"),
    [
        (b"t SELECT 1 FORMAT CSV", PassReason.SELECT, None),
        (b"t (a) WITH 1 AS x SELECT x", PassReason.SELECT, None),
        (b"t (SELECT 1)", PassReason.SELECT, None),
        (b"t FROM u SELECT format('{}', 1)", PassReason.SELECT, None),
        (b"t SELECT * FROM input('a Int8') FORMAT CSV\n1", PassReason.SELECT, b"1"),
        (b"t SELECT format('{}', a) FROM input('a Int8') FORMAT CSV\n1", PassReason.SELECT, b"1"),
        (b"FUNCTION null('a String DEFAULT '')''') FORMAT CSV\n1", PassReason.FUNCTION, b"1"),
        (b"TABLE FUNCTION file('a') PARTITION BY a % 2 (a) VALUES (1)", PassReason.FUNCTION, b"(1)"),
        (b"FUNCTION null('a Int8') SELECT * FROM values(1)", PassReason.FUNCTION, None),
        (b"t FROM INFILE 'a' FORMAT CSV", PassReason.INFILE, None),
        (b"t (* APPLY(f)) FORMAT CSV\n1", PassReason.COLUMNS, b"1"),
        (b"t (* except a, b) FORMAT CSV\n1", PassReason.COLUMNS, b"1"),
        (b"t (a, * EXCEPT a) FORMAT CSV\n1", PassReason.COLUMNS, b"1"),
        (b"t (* EXCEPT STRICT (a, b) EXCEPT 'x') FORMAT CSV\n1", PassReason.COLUMNS, b"1"),
        (b"t (* EXCEPT ('^a')) FORMAT CSV\n1", PassReason.COLUMNS, b"1"),
        (b"t (n, COLUMNS('^a') EXCEPT (ab), COLUMNS(c, d)) FORMAT CSV\n1", PassReason.COLUMNS, b"1"),
        (b"t SETTINGS a = DEFAULT FORMAT CSV\n1", PassReason.SETTINGS, b"1"),
        (b"t SETTINGS a = {'b': 1} FORMAT CSV\n1", PassReason.SETTINGS, b"1"),
        (b"t SETTINGS a = 0x10 FORMAT CSV\n1", PassReason.SETTINGS, b"1"),
        (b"t SETTINGS query = 'DROP TABLE t' FORMAT CSV\n1", PassReason.SETTINGS, b"1"),
        (b"t SETTINGS `a&b` = 1 FORMAT CSV\n1", PassReason.SETTINGS, b"1"),
        (b"t FORMAT CSV;", PassReason.UNPARSABLE, None),
        (b"t FORMAT `CSV; DROP`", PassReason.UNPARSABLE, None),
        (b"{missing:Identifier} VALUES", PassReason.UNPARSABLE, None),
        (b"`\xff` VALUES", PassReason.UNPARSABLE, None),
        (b"1.5t VALUES", PassReason.UNPARSABLE, None),
        (b"1e VALUES", PassReason.UNPARSABLE, None),
        (b"a.b.c VALUES", PassReason.UNPARSABLE, None),
        (b"t () VALUES", PassReason.UNPARSABLE, None),
        (b"t", PassReason.UNPARSABLE, None),
    ],
)
def test_unbufferable(tail, reason, data):
    """What cannot be buffered says why, and still where its data begins."""
    text = b"INSERT INTO " + tail
    parsed = parse_insert(text)
    assert (type(parsed), parsed.reason) == (Unbufferable, reason)
    assert (parsed.data_offset and text[parsed.data_offset :]) == data


@pytest.mark.parametrize(
    "text", [b"", b"SELECT 1", b"inserted", b"`INSERT` INTO", b"-- INSERT INTO t VALUES"]
)
def test_not_an_insert(text):
    """Only the keyword makes an insert."""
    assert parse_insert(text) == NotInsert()


def test_waits_exactly_as_long_as_needed():
    """Each prefix of the statement is incomplete, and its last byte settles it."""
    text = "\ufeff/* c */ INSERT INTO “d”.t (a) SETTINGS a = 'b' FORMAT CSVWithNames \r\n".encode()
    assert {parse_insert(text[:cut], complete=False) for cut in range(len(text))} == {Incomplete()}
    assert parse_insert(text, complete=False).data_offset == len(text)


def test_limit_is_on_the_statement_alone():
    """Data of any length is fine, and an endless statement gets an answer instead of a wait."""
    assert parse_insert(b"INSERT INTO t FORMAT CSV\n" + b"'" * 2 * MAX_STATEMENT_BYTES).data_offset == 25
    for filler in b"/*", b"'", b" ":
        text = b"INSERT INTO " + filler * 2 * MAX_STATEMENT_BYTES
        assert parse_insert(text) == parse_insert(text, complete=False) == Unbufferable(PassReason.TOO_LONG)


@pytest.mark.parametrize(
    "target",
    [
        "table table",
        "values",
        "1t.1e",
        "“t x”",
        '`a\\x41\\q\\N`."b""\\""',
        "t (a.b.c, `a.b`, columns)",
        "t (* EXCEPT (s))",
        "t (* except a)",
        "t (* EXCEPT (a, `b c`))",
        "t (*)",
    ],
)
def test_canonical_form_means_the_same(engine, target):
    """The engine reads our spelling of a table and its columns as it reads the client's."""
    text = f"insert into {target} format CSV".encode()
    assert formatted(engine, statements.render(parse_insert(text))) == formatted(engine, text)


@pytest.mark.parametrize(
    ("sql", "names", "excluded"),
    [
        ("", (), ()),
        ("(`n`, `nest`.`a`, `nest.b`)", ("n", "nest.a", "nest.b"), ()),
        ("(* EXCEPT (`a`, `b c`))", (), ("a", "b c")),
        ("(`n`, COLUMNS('^a'))", ("(`n`, COLUMNS('^a'))",), ()),
        ("(* EXCEPT ('^a'))", ("(* EXCEPT ('^a'))",), ()),
    ],
)
def test_a_stored_column_list(sql, names, excluded):
    """Release 0.2.0 buffered the last two. They must not be taken for a list of some of their columns."""
    listed = parse_column_list(sql)
    assert (listed.names, listed.excluded) == (names, excluded)


def test_random_statements_agree_with_the_engine(engine):
    """The engine takes each random statement that we would buffer, for the same table and columns."""
    texts = {statements.statement(data) for data in samples(1, 6000)}
    inserts = [(text, parsed) for text in sorted(texts) if isinstance(parsed := parse_insert(text), Insert)]
    heads = {text[: parsed.data_offset]: parsed for text, parsed in inserts}
    assert len(heads) > 50
    for head, parsed in heads.items():
        theirs, ours = formatted(engine, head), formatted(engine, statements.render(parsed))
        if parsed.settings:  # We sort them and write their values as strings.
            theirs, ours = theirs.partition(b" SETTINGS ")[0], ours.partition(b" SETTINGS ")[0]
        assert theirs.lower() == ours.lower(), head


def test_settings_work_as_url_parameters(engine):
    """A SETTINGS clause moved into the URL sets the same values."""
    clause = "log_comment = 'a\\n&=''b', max_block_size = 0_10, extremes = false"
    clause += ", input_format_allow_errors_ratio = 0.50"
    settings = dict(parse_insert(f"INSERT INTO t SETTINGS {clause} VALUES".encode()).settings)
    select = "SELECT " + ", ".join(f"getSetting('{name}')" for name in settings)
    assert engine.post(select, **settings) == engine.post(f"{select} SETTINGS {clause}")


def test_semicolon_before_data_is_refused_by_the_engine_too(engine):
    """Passing it through loses nothing that would have worked."""
    with pytest.raises(EngineRefused, match="excessive ';'"):
        formatted(engine, b"INSERT INTO t FORMAT CSV;")


def test_invariants():
    """Tokens tile the text, a prefix never contradicts the whole, and the canonical form parses to itself."""
    for data in samples(2, 2000):
        statements.check(data)
