"""Alembic, dbt and pandas read and copy what they have just inserted, and leave the same tables both ways."""

import asyncio
import os
from pathlib import Path
from urllib.parse import urlsplit

import clickhouse_connect
import pytest
import sqlalchemy

from tests.api.protocol.support import HOLD
from tests.servers import Login, engine_with
from tests.shards import sharded_database
from tests.tools import need

PROJECTS = Path(__file__).parent / "tools"
# Unless the login's profile has this setting, dbt runs SET, and the inserts of that session pass through.
clickhouse_url = engine_with(default=Login(settings={"allow_nondeterministic_mutations": 1}))


async def run(command, port, database):
    given = {"PORT": str(port), "DATABASE": database, "DO_NOT_TRACK": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    process = await asyncio.create_subprocess_exec(
        *command, env=os.environ | given, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
    )
    output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()


async def alembic(port, database, folder):
    """The second run must find the revision that the first has just recorded."""
    upgrade = [need("alembic-clickhouse"), "--config", PROJECTS / "alembic/alembic.ini", "upgrade"]
    for revision in ("1", "head"):
        await run([*upgrade, revision], port, database)


async def dbt(port, database, folder):
    """The second build truncates the seed, exchanges one model and adds to the other."""
    project = ["--project-dir", PROJECTS / "dbt", "--profiles-dir", PROJECTS / "dbt"]
    outputs = ["--target-path", folder / "target", "--log-path", folder / "logs"]
    for _ in range(2):
        await run([need("dbt-clickhouse"), "build", *project, *outputs], port, database)


async def pandas(port, database, folder):
    frame = pytest.importorskip("pandas").DataFrame({"n": range(100)})

    def load():
        with clickhouse_connect.get_client(host="127.0.0.1", port=port, database=database) as client:
            for table in ("staging", "final"):
                client.command(f"CREATE TABLE {table} (n Int64) ENGINE = MergeTree ORDER BY n")
            client.insert_df("staging", frame)
            assert client.query_df("SELECT n FROM staging ORDER BY n").equals(frame)

            engine = sqlalchemy.create_engine(f"clickhousedb://default@127.0.0.1:{port}/{database}")
            (frame + 100).to_sql("staging", engine, if_exists="append", index=False)
            engine.dispose()
            client.command("INSERT INTO final SELECT * FROM staging")
            client.command("TRUNCATE TABLE staging")

    await asyncio.to_thread(load)


async def contents(database):
    tables = [row["name"] for row in await database.query("SHOW TABLES")]
    return {table: await database.column(table, "toString(tuple(*))") for table in tables}


@pytest.mark.parametrize(
    ("tool", "rows"),
    [
        (alembic, {"users": 12, "alembic_version": 1}),
        (dbt, {"orders": 5, "totals": 3, "large_orders": 3}),
        (pandas, {"staging": 0, "final": 200}),
    ],
    ids=["alembic", "dbt", "pandas"],
)
async def test_a_tool_needs_only_the_port(start_sidecar, database, tmp_path, tool, rows):
    sidecar = await start_sidecar(batch=HOLD)
    async with sharded_database([database], f"{database.name}_direct") as copy:
        await asyncio.gather(
            tool(urlsplit(sidecar.url).port, database.name, tmp_path / "buffered"),
            tool(urlsplit(database.url).port, copy.local.name, tmp_path / "direct"),
        )
        expected = await contents(copy.local)

    assert (await sidecar.ops("POST", "drain", timeout=60)).json["drained"]
    assert await contents(database) == expected
    assert {table: len(found) for table, found in expected.items()} == rows
    assert await sidecar.metric("sidecar_rows_accepted_total") >= max(rows.values())
