"""The official Go, Java and Rust clients and the OpenTelemetry exporter need only another port."""

from functools import partial

import pytest

from sidecar.testing import Database, eventually
from tests.api.protocol.support import HOLD
from tests.clients.programs import COLUMNS, LOGIN, Program

DRIVERS = [
    Program("go-client", "batch"),
    *(Program("go-client", f"batch+{name}") for name in ("lz4", "zstd", "gzip", "deflate", "br")),
    Program("go-client", "exec"),
    Program("go-client", "exec+lz4"),
    Program("go-client", "exec+gzip"),
    Program("go-client", "async"),
    Program("go-client", "parameters"),
    Program("java-client", "client"),
    Program("java-client", "client+lz4"),
    Program("java-client", "jdbc"),
    Program("java-client", "jdbc+binary"),
    Program("rust-client", "default"),
    Program("rust-client", "unvalidated"),
]
EXPORTERS = [
    Program("otel-exporter", "maps"),
    pytest.param(Program("otel-exporter", "json"), marks=pytest.mark.min_clickhouse("25.3", "the JSON type")),
]
EXPORTED = {"otel_logs": "Body", "otel_traces": "SpanName", "otel_metrics_gauge": "MetricName"}
"""The exporter's tables, each with the column that holds a row's number."""


@pytest.fixture
async def direct(database):
    """A second database, for what a client sends straight to ClickHouse."""
    made = Database(database.url, f"{database.name}_direct")
    await made.open()
    yield made
    await made.query(f"DROP DATABASE {made.name}", database="default")
    await made.close()


async def make_tables(program, sidecar, database, direct):
    """Makes the tables in both databases. Returns their names, each with the column of a row's number."""
    if program.name == "otel-exporter":
        await program.run(sidecar.url, database)
        await program.run(direct.url, direct)
        return EXPORTED
    await database.create("t", COLUMNS)
    await direct.create("t", COLUMNS)
    return {"t": "n"}


async def contents(database, table, column):
    return await database.query(f"SELECT * FROM {table} ORDER BY {column}")


@pytest.mark.parametrize("program", DRIVERS + EXPORTERS, ids=str)
async def test_a_program_makes_and_reads_the_same_table_as_directly(program, start_sidecar, database, direct):
    """Rows are held until the program reads them, so all that it inserted before makes one part."""
    sidecar = await start_sidecar(clickhouse=LOGIN, batch=HOLD)
    tables = await make_tables(program, sidecar, database, direct)
    await program.run(direct.url, direct, "1,2", "3,4", "5,6", "7,8")

    await program.run(sidecar.url, database, "1,2")
    assert await program.run(sidecar.url, database, "3,4", "5,6", "read") == [6] * len(tables)
    for table in tables:
        assert await database.parts_written(table) == 1

    # The row 13 now breaks a constraint, and costs no other row.
    for table, column in tables.items():
        await database.query(f"ALTER TABLE {table} ADD CONSTRAINT lucky CHECK toString({column}) != '13'")
    assert await program.run(sidecar.url, database, "7,13,8", "read") == [8] * len(tables)
    for table, column in tables.items():
        await eventually(partial(direct.count, table), 8)  # An async insert is answered before it lands.
        assert await contents(database, table, column) == await contents(direct, table, column)
        await eventually(partial(sidecar.field, table, "dead_letters"), 1)
    letters = await sidecar.dead_letters()
    assert [(letter["reason"], letter["rows"]) for letter in letters] == [("bad_row", 1)] * len(tables)


@pytest.mark.parametrize("name", ["go-client", "java-client", "rust-client"])
async def test_a_driver_starts_during_an_outage(name, sidecar, database, outage):
    """In each of its modes, having started once before."""
    programs = [program for program in DRIVERS if program.name == name]
    await database.create("t", COLUMNS, deduplicates=False)  # which would drop the modes' equal inserts
    for program in programs:
        await program.run(sidecar.url, database, "0", "read")
    async with outage():
        for program in programs:
            await program.run(sidecar.url, database, "1")
    await eventually(lambda: database.column("t"), sorted([0, 1] * len(programs)))


@pytest.mark.parametrize("program", EXPORTERS, ids=str)
async def test_the_exporter_starts_during_an_outage(program, sidecar, database, outage):
    """It sends `CREATE … IF NOT EXISTS` for its database and all its tables at each start."""
    await program.run(sidecar.url, database, "0", "read")
    async with outage():
        await program.run(sidecar.url, database, "1")
    for table, column in EXPORTED.items():
        await eventually(partial(database.column, table, f"toUInt64({column})"), [0, 1])
