"""A replay gives each letter its own try, says how it ended, and can move a column's values."""

import json

import pytest

from sidecar.testing import eventually
from tests.cli.support import Command


async def insert(sidecar, table, clauses, body):
    reply = await sidecar.request(
        "POST", sidecar.url, params={"query": f"INSERT INTO {table} {clauses}"}, data=body
    )
    assert reply.status == 200, reply.body


async def replay(sidecar, **options):
    """Delivered, and failed again."""
    name = (await sidecar.ops("POST", "dlq/replay", **options)).json["replay"]

    async def results():
        return [result for result in await sidecar.field("t", "finished_replays") if result["id"] == name]

    [result] = await eventually(results)
    return result["delivered"], result["failed_again"]


@pytest.mark.parametrize("bad", ["bad {}", "1{:03}"], ids=["unparsable", "constraint"])
async def test_a_few_good_rows_among_many_bad_ones(start_sidecar, database, bad):
    """They land, and each of the others ends as a bad row of one cause, even if a search gave up on it."""
    table = await database.create("t", "n UInt64, s FixedString(2), CONSTRAINT small CHECK n < 100")
    sidecar = await start_sidecar()
    rows = [{"n": bad.format(n)} for n in range(200)]
    for n in range(5):
        rows.insert(60 + 31 * n, {"n": n, "s": "long"})
    await insert(sidecar, table, "FORMAT JSONEachRow", json.dumps(rows))
    await eventually(lambda: sidecar.field("t", "dead_letters"), 205)

    await database.query("ALTER TABLE t MODIFY COLUMN s String")
    assert await replay(sidecar) == (5, 200)
    assert await database.column("t") == list(range(5))
    letters = await sidecar.dead_letters()
    assert [letter["reason"] for letter in letters] == ["bad_row"] * 200
    assert len({letter["cause"] for letter in letters}) == 1


async def test_the_command_reports_the_result(start_sidecar, database, tmp_path):
    """Only `--strict` makes rows that fail again an exit status. The result outlasts a restart."""
    await database.create("t", "n UInt8")
    command = Command(tmp_path, sidecar := await start_sidecar())
    await sidecar.ingest("t", [{"n": 1}, {"n": 300}, {"n": "x"}, {"m": 2}], wait=True)
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16")
    assert "1 delivered, 2 failed again" in (await command("dlq", "replay", "--strict", status=3)).out
    group, rest = (
        (await command("dlq", "stats", "--by", "cause"))
        .out.split("unknown field, m")[0]
        .split("c-")[-1]
        .split(maxsplit=1)
    )
    assert rest.startswith("1 row ")
    mended = await command("dlq", "replay", "--strict", "--group", f"c-{group}", "--rename", "m=n")
    assert "1 delivered, 0 failed again" in mended.out
    assert "address 127.0.0.1" in (await command("dlq", "stats", "--by", "sender")).out
    assert "0 delivered, 1 failed again" in (await command("dlq", "replay")).out
    await sidecar.restart()
    assert [result["failed_again"] for result in await sidecar.field("t", "finished_replays")] == [1, 0, 2]
    assert await database.column("t") == [1, 2, 300]


FORMATS = ["JSONEachRow", "CSVWithNames", "CSV", "(old, n, junk) FORMAT TSV", "RowBinary", "Native"]


@pytest.mark.parametrize("defaults", [False, True], ids=["nats", "store"])
async def test_rename_and_drop(start_sidecar, database, defaults):
    """Rows in every kind of format wait while one column is renamed and another dropped."""
    table = await database.create("t", "n UInt8, junk String, old String")
    sidecar = await start_sidecar(defaults=defaults)
    await sidecar.ingest("t", [{"n": 0, "old": "v0"}], wait=True)
    await sidecar.ops("POST", "pause", table="t")
    await sidecar.ingest("t", [{"n": 1, "junk": "j", "old": "v1"}])
    for n, clauses in enumerate(FORMATS, 2):
        columns, _, name = clauses.rpartition(" FORMAT ")
        source = f"(SELECT toUInt8({n}) AS n, 'j' AS junk, 'v{n}' AS old)"
        select = f"SELECT {columns.strip('()') or '*'} FROM {source} FORMAT {name}"
        body = (await sidecar.request("POST", database.url, data=select)).body
        await insert(sidecar, table, f"{columns} FORMAT {name}", body)
    await database.query("ALTER TABLE t RENAME COLUMN old TO new, DROP COLUMN junk")
    await sidecar.ops("POST", "resume", table="t")
    count = 1 + len(FORMATS)
    await eventually(lambda: sidecar.field("t", "dead_letters"), count)

    assert await replay(sidecar, rename="old=new") == (0, count)
    assert await replay(sidecar, rename="old=new", drop="junk") == (count, 0)
    assert await database.query("SELECT * FROM t ORDER BY n") == [
        {"n": n, "new": f"v{n}"} for n in range(count + 1)
    ]


async def test_a_misspelt_key_is_mended(start_sidecar, database):
    """Its value wins over the column's own. One that does not fit, or a wrong name, loses nothing."""
    await database.create("t", "n UInt8, level UInt8")
    sidecar = await start_sidecar()
    rows = [
        {"n": 0},
        {"n": 1, "lvl": 7, "debug": {"a": 1}},
        {"n": 2, "lvl": 300},
        {"n": 3, "lvl": 1, "level": 2},
    ]
    await sidecar.ingest("t", rows, wait=True)
    assert await replay(sidecar, rename="lvl=nope", drop="debug") == (0, 3)
    assert await replay(sidecar, rename="lvl=level", drop="debug") == (2, 1)
    assert await database.column("t", "toString((n, level))") == ["(0,0)", "(1,7)", "(3,1)"]
    assert [json.loads(letter["payload"]) for letter in await sidecar.dead_letters()] == [rows[2]]


@pytest.mark.parametrize(
    "options",
    [
        {"rename": "a"},
        {"rename": "a="},
        {"drop": ""},
        {"rename": ["a=c", "b=c"]},
        {"rename": "a=b", "drop": "a"},
    ],
)
async def test_a_rename_that_is_not_clear_is_refused(start_sidecar, options):
    """So that a slip cannot drop a column."""
    reply = await (await start_sidecar()).ops("POST", "dlq/replay", **options)
    assert reply.status == 400 and "rename" in reply.json["error"]
