import pytest

from sidecar.sql.metadata import metadata_query


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SELECT 1", True),
        ("SELECT 'ping'", True),
        ("SELECT 'a secret'", False),
        ("SELECT displayName(), version(), revision(), timezone()", True),
        ("SELECT serverTimezone(), toUInt8(getSetting('readonly'))", True),
        ("SELECT getSetting('readonly'), 'a secret'", False),
        ("select 1 AS check\n FORMAT Native", True),
        ("SELECT name, value, readonly FROM system.settings LIMIT 10000\n FORMAT Native", True),
        ("/* c */ DESC `a b`.t;", True),
        ("DESCRIBE TABLE {t:Identifier}", True),
        ("SELECT 1 FROM t", False),
        ("SELECT now()", False),
        ("SELECT x", False),
        ("SELECT name FROM users", False),
        ("SELECT name FROM system.settings UNION ALL SELECT name FROM users", False),
        ("DESCRIBE s3('bucket', 'key', 'secret')", False),
        ("DESCRIBE (SELECT 1)", False),
        ("SELECT currentUser() AS user, timezone() AS timezone, version() AS version LIMIT 1", True),
        ("SELECT `a b`, n.x FROM d.t WHERE 1=0", True),
        ("SELECT * FROM t LIMIT 0 FORMAT Native", True),
        ("DESCRIBE t SETTINGS describe_compact_output = 1 FORMAT TSKV", True),
        (
            "SELECT name, type FROM system.columns WHERE table = {t:String} ORDER BY position",
            True,
        ),
        ("SELECT engine_full FROM system.tables WHERE engine IN ('View', 'Log') AND is_temporary = 0", True),
        ("EXISTS TABLE `d`.`t`", True),
        ("SHOW TABLES FROM d", True),
        ("SHOW CREATE TABLE t", True),
        ("SHOW CREATE USERS", False),
        ("SHOW PROCESSLIST", False),
        ("SELECT n FROM t WHERE 1=0 OR 1", False),
        ("SELECT count() FROM t WHERE 1=0", False),
        ("SELECT n FROM t LIMIT 0, 5", False),
        ("SELECT n FROM t WHERE `0`", False),
        ("SELECT total_rows FROM system.tables", False),
        ("SELECT `total_rows` FROM system.tables", False),
        ("SELECT * FROM system.tables", False),
        ("SELECT tables.* FROM system.tables", False),
        ("SELECT name FROM system.columns ORDER BY data_compressed_bytes", False),
        ("SELECT name FROM system.parts", False),
        ("SELECT 1 FROM system.one, t", False),
        ("SELECT 1 FROM system.one WHERE 1 IN t", False),
        ("SELECT 1 IN (t)", False),
        ("SELECT (SELECT n FROM t)", False),
        ("SELECT dictGet(d, n, 1)", False),
        ("SELECT `now`()", False),
        ("SELECT current_timestamp", False),
        ("SELECT 1; DROP TABLE t", False),
        ("SELECT {secret:String}", False),
        ("", False),
        ("SELECT " + "1, " * 23 + "1 FROM t", False),
    ],
)
def test_no_query_of_a_tables_rows_is_metadata(text, expected):
    """Only facts about the server and the catalog, and the columns of a named table."""
    assert bool(metadata_query(text.encode(), {"t": "t"})) is expected


def test_spelling_does_not_matter_but_names_do():
    """Spaces, comments, quotes and the case of keywords are ignored."""
    first, *same, other = (
        metadata_query(text, {})
        for text in (b"DESCRIBE TABLE d.t", b'desc `d` . "t";', b"/* c */ Describe d.t", b"DESCRIBE d.T")
    )
    assert same == [first] * 2 and other.tokens != first.tokens
    assert first.table == metadata_query(b"SELECT n FROM d.t WHERE 1=0", {}).table == ("d", "t")
