"""Data folders that earlier code wrote. `python -m tests.e2e.stored.make` writes today's."""

import json
import tarfile
from pathlib import Path

import pytest

from sidecar.testing import Database, eventually

NEW_SERVER = pytest.mark.min_clickhouse("26.1", "the settings of the recorded tables")


@pytest.mark.parametrize("version", ["1", "2", pytest.param("3", marks=NEW_SERVER)])
async def test_folder_is_delivered_whole(version, start_process, clickhouse_url, tmp_path):
    """Backlog and parked rows land, a committed batch is not repeated, dead letters and a pause stay."""
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    contents = json.loads((tmp_path / "contents.json").read_text())
    delivers, paused, letters = contents["delivers"], contents["paused"], contents["dead_letters"]
    database = Database(clickhouse_url, contents["clickhouse"]["database"])

    def rows(table):
        return database.query(f"SELECT * FROM {table} ORDER BY n")

    await database.open()
    try:
        existing = contents.get("existing", {})
        for table in (*delivers, *paused, *letters):
            if table not in existing:
                await database.create(table, contents["columns"])
            for statement in existing.get(table, ()):
                await database.query(statement)
        if version == "2":  # its ids name this row, and are forgotten if the table is found empty
            await database.query("INSERT INTO deduped VALUES (1, 'row 1')")
            delivers["deduped"].insert(0, {"n": 1, "s": "row 1"})
        committed = contents["committed"]
        await database.query(
            f"INSERT INTO {committed['table']} FORMAT JSONEachRow {json.dumps(committed['rows'])}",
            insert_deduplication_token=committed["token"],
            query_id=committed.get("query_id", ""),
            async_insert=0,
        )
        assert await rows(committed["table"]) == committed["rows"]

        sidecar = await start_process(
            server={"data_dir": str(tmp_path / "data")},
            clickhouse=contents["clickhouse"],
            tables=contents.get("tables", {}),
        )
        for table, expected in delivers.items():
            await eventually(lambda table=table: rows(table), expected)
        for table, expected in paused.items():
            assert (await sidecar.field(table, "state"), await rows(table)) == ("paused", [])
            await sidecar.ops("POST", "resume", table=table)
            await eventually(lambda table=table: rows(table), expected)
        assert (await sidecar.ops("POST", "drain")).json["drained"]
        assert {table: await rows(table) for table in delivers} == delivers

        kept = await sidecar.dead_letters()
        written = [letter for some in letters.values() for letter in some]
        assert [
            {name: now[name] for name in then} for now, then in zip(kept, written, strict=True)
        ] == written
    finally:
        await database.query(f"DROP DATABASE {database.name}", database="default")
        await database.close()
