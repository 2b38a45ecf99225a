"""What a statement does, and which tables it names."""

import random

import pytest

from sidecar.sql.reader import MAX_STATEMENT_BYTES
from sidecar.sql.references import ANYTHING, Match
from sidecar.sql.statements import analyze

PARAMS = {"t": "given", "s": "d.lookup"}
CASES = [
    # What touches no rows.
    ("SELECT 1", "READ", ""),
    ("DESCRIBE (SELECT * FROM t)", "READ", ""),
    ("SHOW CREATE TABLE t", "READ", ""),
    ("GRANT SELECT ON t TO u", "READ", ""),
    ("SELECT name FROM system.tables WHERE name = 't'", "READ", ""),
    ("CREATE TABLE u AS t", "WRITE", ""),
    ("CREATE TABLE u AS t ENGINE = Buffer(d, t, 1, 1, 1, 1, 1, 1, 1)", "WRITE", ""),
    ("CREATE VIEW v AS SELECT * FROM t", "WRITE", ""),
    ("SYSTEM RESTART REPLICA t", "MAINTAIN", ""),
    # Reads. Columns, aliases, strings and comments are not tables.
    ("select t, 'FROM x' AS u /* FROM y */ from d.a WHERE t > 1 ORDER BY a, t", "READ", "d.a"),
    ('FROM `a b` x, d."c" JOIN e ON f = g, h SELECT i, j', "READ", "db.a b, d.c, db.e, db.h"),
    ("(SELECT (SELECT 1 FROM a), z FROM (SELECT y, x FROM b), c)", "READ", "db.a, db.b, db.c"),
    ("SELECT 1 IN a, 2 GLOBAL NOT IN (d.b), notIn(3, c)", "READ", "db.a, d.b, db.c"),
    ("SELECT * FROM {t:Identifier}, {t:Identifier}.u", "READ", "db.given, given.u"),
    ("SELECT * FROM {unset:Identifier}", "READ", "?"),
    ("SELECT * FROM with_parameter(x = 1)", "READ", "db.with_parameter"),
    ("SELECT dictGet({s:String}, 'a', 1), joinGet(j, 'a', 1)", "READ", "d.lookup, db.j"),
    ("SELECT dictGet(concat('d', 'i'), 'a', 1)", "READ", "?"),
    ("SELECT * FROM merge('^a'), merge(d, 'b')", "READ", "db.~^a, d.~b, db.merge"),
    (
        "SELECT * FROM remote('h', d.t), cluster(c, currentDatabase(), u)",
        "READ",
        "d.t, db.u, db.remote, db.cluster",
    ),
    ("SELECT sum(rows) FROM system.parts", "READ", "?"),
    ("SELECT total_rows FROM system.tables", "READ", "?"),
    # Copies and deletes.
    ("INSERT INTO a (t, u) SELECT * FROM b", "WRITE", "db.a, db.b"),
    ("WITH 1 AS x INSERT INTO TABLE d.a SELECT x FROM b", "WRITE", "d.a, db.b"),
    ("INSERT INTO FUNCTION remote('h', d, a) VALUES (1)", "WRITE", "d.a"),
    ("INSERT INTO a VALUES (now(), (SELECT max(n) FROM b))", "WRITE", "db.a, db.b"),
    ("INSERT INTO a FORMAT CSV\nSELECT FROM b", "WRITE", "db.a"),
    ("CREATE TABLE IF NOT EXISTS a ENGINE = Log AS SELECT * FROM b", "WRITE", "db.b"),
    ("CREATE TABLE a CLONE AS b", "WRITE", "db.b"),
    ("CREATE OR REPLACE TABLE a (n UInt8) ENGINE = Null", "WRITE", "db.a"),
    ("CREATE MATERIALIZED VIEW v TO a AS SELECT * FROM b", "WRITE", "db.b"),
    ("TRUNCATE t", "WRITE", "db.t"),
    ("TRUNCATE ALL TABLES FROM IF EXISTS d", "WRITE", "d.~"),
    ("DELETE FROM t WHERE u = 'FROM x'", "WRITE", "db.t"),
    ("UPDATE d.t SET n = 1, u = 2 WHERE 1", "WRITE", "d.t"),
    ("ALTER TABLE t ON CLUSTER c UPDATE `n` = 1 WHERE n IN u", "WRITE", "db.t, db.u"),
    ("ALTER TABLE t MOVE PARTITION 1 TO TABLE d.u", "WRITE", "db.t, d.u"),
    ("ALTER TABLE t REPLACE PARTITION 1 FROM u", "WRITE", "db.t, db.u"),
    ("OPTIMIZE TABLE t FINAL DEDUPLICATE", "WRITE", "db.t"),
    ("BACKUP DATABASE d TO Null", "WRITE", "?"),
    ("DROP TABLE a PARALLEL WITH DROP TABLE b", "WRITE", "?"),
    ("DROP TABLE IF EMPTY a, b SYNC", "DROP", "db.a, db.b"),
    ("DROP DATABASE IF EXISTS d", "DROP", "d.~"),
    ("RENAME TABLE a TO b, d.c TO a", "RENAME", "db.a, db.b, d.c"),
    ("EXCHANGE TABLES a AND d.b", "RENAME", "db.a, d.b"),
    # Repairs.
    ("alter table d.t ADD COLUMN x UInt8, DROP COLUMN u", "MAINTAIN", "d.t"),
    ("ALTER TABLE t MODIFY SETTING parts_to_throw_insert = 3000", "MAINTAIN", "db.t"),
    ("ALTER TABLE v MODIFY QUERY SELECT * FROM t", "MAINTAIN", "db.v, db.t"),
    ("OPTIMIZE TABLE t FINAL", "MAINTAIN", "db.t"),
    ("DETACH TABLE t PERMANENTLY", "MAINTAIN", "db.t"),
    ("ATTACH TABLE v", "MAINTAIN", "?"),
    ("DROP VIEW v", "MAINTAIN", "db.v"),
    ("SYSTEM FLUSH ASYNC INSERT QUEUE", "MAINTAIN", "?"),
    ("SYSTEM RELOAD DICTIONARY d.lookup", "MAINTAIN", "d.lookup"),
    ("A STATEMENT OF A LATER RELEASE", "MAINTAIN", "?"),
]


def spelled(reference):
    if reference == ANYTHING:
        return "?"
    return f"{reference.database}.{'~' * (reference.match is Match.PATTERN)}{reference.name}"


@pytest.mark.parametrize(("text", "effect", "tables"), CASES)
def test_the_effect_and_the_tables_are_found(text, effect, tables):
    """`?` stands for any table, and `~` begins a pattern."""
    statement = analyze(text.encode(), PARAMS, "db", complete=True)
    assert statement.effect.name == effect
    assert sorted(map(spelled, statement.names.tables)) == sorted(filter(None, tables.split(", ")))


@pytest.mark.parametrize(
    ("text", "tables"),
    [
        ("TRUNCATE t", "db.t"),
        ("TRUNCATE DATABASE d", "d.~"),
        ("DELETE FROM t WHERE n IN u", "db.t"),
        ("ALTER TABLE t ATTACH PARTITION 1 FROM u, DROP PARTITION 2", "db.t"),
        ("ALTER TABLE t MOVE PARTITION 1 TO TABLE u", "db.t"),
        ("DROP TABLE t", "db.t"),
        ("EXCHANGE TABLES t AND u", "db.t, db.u"),
        ("CREATE OR REPLACE TABLE t ENGINE = Log AS SELECT * FROM u", "db.t"),
        ("ALTER TABLE t ATTACH PARTITION 1 FROM u", ""),
        ("ALTER TABLE t DROP COLUMN n", ""),
        ("OPTIMIZE TABLE t FINAL DEDUPLICATE", ""),
        ("DETACH TABLE t", ""),
        ("INSERT INTO t SELECT * FROM u", ""),
    ],
)
def test_the_tables_that_may_lose_rows_are_found(text, tables):
    statement = analyze(text.encode(), {}, "db", complete=True)
    assert ", ".join(sorted(map(spelled, statement.deletes_in))) == tables


@pytest.mark.parametrize(
    ("text", "complete", "effect"),
    [
        (b"SELECT 1", False, "READ"),
        (b"", False, "WRITE"),
        (b"INSERT INTO t VALUES", False, "WRITE"),
        (b"SELECT 1" + b" " * MAX_STATEMENT_BYTES + b"FROM t", True, "READ"),
    ],
    ids=["unfinished", "unreadable", "unread values", "too long"],
)
def test_text_that_was_not_read_may_name_any_table(text, complete, effect):
    statement = analyze(text, {}, "db", complete=complete)
    assert (statement.effect.name, ANYTHING in statement.names.tables) == (effect, True)


def test_no_text_makes_it_raise_or_hides_a_table_after_from():
    rng = random.Random(21)
    pieces = [piece.encode() for text, _, _ in CASES for piece in text.replace("(", " ( ").split()]
    pieces += [b"`\xff`", b"'\\xZZ'", b")", b"{", b"SOURCE(CLICKHOUSE(", b"ENGINE = Merge("]
    for _ in range(3000):
        noise = b" ".join(rng.choices(pieces, k=rng.randrange(12)))
        analyze(noise, PARAMS, rng.choice(["db", None]), complete=rng.random() < 0.8)
        found = analyze(b"SELECT 1 FROM wanted WHERE " + noise, PARAMS, "db", complete=True)
        assert {"db.wanted", "?"} & set(map(spelled, found.names.tables)), noise
