"""What the engine says of a table."""

import pytest

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import describe
from sidecar.model import Table
from sidecar.settings.types import ClickHouseSettings
from tests.servers import needs_json


@pytest.fixture
async def look(database):
    client = Client(ClickHouseSettings(database.url))

    async def definition_of(name):
        definition, _ = await describe(client, Table(database.name, name))
        return definition

    yield definition_of
    await client.close()


@pytest.mark.parametrize(
    ("engine", "window"),
    [
        ("MergeTree ORDER BY n", 0),
        ("ReplacingMergeTree ORDER BY n SETTINGS non_replicated_deduplication_window = 5", 5),
        ("MergeTree ORDER BY n SETTINGS non_replicated_deduplication_window = 0", 0),
        ("Memory", 0),
    ],
)
async def test_its_deduplication_window(database, look, engine, window):
    """Under any name."""
    name = "it's `odd`"
    await database.query(f"CREATE TABLE {database.quoted(name)} (n UInt8) ENGINE = {engine}")
    definition = await look(name)
    assert definition.window(definition.pipeline) == window


@pytest.mark.parametrize(
    ("alter", "changes"),
    [
        ("ADD CONSTRAINT k CHECK n > 0", True),
        ("MODIFY COLUMN n String", True),
        ("ADD COLUMN x Int64 MATERIALIZED intDiv(1, n)", True),
        ("MODIFY SETTING parts_to_throw_insert = 0", False),
    ],
)
async def test_the_fingerprint(database, look, alter, changes):
    """It changes with what can refuse a row, and not when a table is broken and healed by a setting."""
    await database.create("t")
    before = await look("t")
    await database.query(f"ALTER TABLE t {alter}")
    assert ((await look("t")).fingerprint != before.fingerprint) is changes


@needs_json
@pytest.mark.parametrize(
    ("target", "select", "isolation"),
    [
        ("d Dynamic COMMENT 'kept', unfilled Dynamic", "d", "blocks"),
        ("`a b` Dynamic", "d AS `a b`", "blocks"),
        ("s String COMMENT 'Dynamic'", "s", "blocks"),
        ("s Dynamic", "s", "inserts"),
        ("d Dynamic", "s AS d", "inserts"),
        ("d Dynamic", "'d' AS d", "inserts"),
        ("s String", "toString(CAST(s, 'Dynamic')) AS s", "inserts"),
    ],
)
async def test_requests_share_an_insert_if_a_view_only_passes_values_on(
    database, look, target, select, isolation
):
    await database.create("t", "s String, d Dynamic")
    await database.create("out(", target)
    await database.query(f"CREATE MATERIALIZED VIEW v TO `out(` AS SELECT {select} FROM t")
    assert (await look("t")).isolation == isolation


async def test_a_member_of_an_enum_is_no_type(database, look):
    """Its rows are not parsed one by one, as those of a JSON or Dynamic column are."""
    await database.create("t", "kind Enum('JSON' = 1, 'Dynamic' = 2) DEFAULT 'JSON'")
    definition = await look("t")
    assert (definition.isolation, definition.json_isolation) == ("none", "none")
