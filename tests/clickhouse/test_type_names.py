import pytest

from sidecar.clickhouse.type_names import uses_type


@pytest.mark.parametrize(
    ("sql", "uses"),
    [
        ("JSON", True),
        ("JSON(max_dynamic_paths = 8, a UInt8)", True),
        ("Map(String, Array(JSON))", True),
        ("Tuple(\n    a JSON,\n    b UInt8)", True),
        ("CREATE TABLE d.t (`j` JSON DEFAULT '{}') ENGINE = Log", True),
        ("SELECT CAST(s, 'Array(json)') FROM t", True),
        ("SELECT CAST(concat('{', s), 'JSON') FROM t", True),
        ("Enum8('CSV' = 1, 'JSON' = 2)", False),
        ("Tuple(JSON String, `JSON` UInt8)", False),
        ("CREATE TABLE d.t (`JSON` String DEFAULT 'JSON' COMMENT 'JSON') ENGINE = Log", False),
        ("SELECT CAST('JSON', 'String'), JSONExtractString(s, 'json') FROM t WHERE kind = 'JSON'", False),
        ("SELECT CAST(s, 'Enum8(\\'JSON\\' = 1)') FROM t", False),
    ],
)
def test_only_a_type_counts(sql, uses):
    assert uses_type(sql, "JSON") is uses
