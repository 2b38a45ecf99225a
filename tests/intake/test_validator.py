"""Rows are checked against their table, as well as it is known."""

import asyncio

import pytest
from structlog.testing import capture_logs

from sidecar.intake import tables, validator
from sidecar.testing import eventually
from tests.intake.support import numbered

CSV = {"Content-Type": "text/csv"}


async def payloads(sidecar):
    return sorted(letter["payload"].strip() for letter in await sidecar.dead_letters())


async def test_rejects_are_named_kept_and_replayed(start_sidecar, database):
    """Good rows go in. The others are named, kept as they came, and go in after an ALTER and a replay."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar()
    reply = await sidecar.ingest("t", [{"n": 1}, {"n": 300}, {"n": 2, "extra": "x"}], wait=True)
    assert (reply["accepted"], reply["dead_lettered"]) == (1, 2)
    assert [(e["row"], e["column"], e["value"]) for e in reply["errors"]] == [
        (2, "n", "300"),
        (3, "extra", '"x"'),
    ]
    assert "255" in reply["errors"][0]["expected"]
    assert await database.column("t") == [1]
    await eventually(lambda: payloads(sidecar), ['{"n":2,"extra":"x"}', '{"n":300}'])

    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16, ADD COLUMN extra String")
    assert (await sidecar.ops("POST", "dlq/replay", table="t")).json["queued"] == 2
    await eventually(lambda: database.column("t", "(n, extra)"), [[1, ""], [2, "x"], [300, ""]])
    await eventually(sidecar.dead_letters, [])


async def test_errors_are_capped(start_sidecar, database):
    """The reply names a hundred rows and counts them all."""
    await database.create("t", "n UInt8")
    reply = await (await start_sidecar()).ingest("t", numbered(range(1000)))
    assert (reply["accepted"], reply["dead_lettered"], len(reply["errors"])) == (256, 744, 100)


async def test_a_small_body_cannot_take_much_memory(start_sidecar, database, monkeypatch):
    """Neither by a long name that each row would repeat, nor by the number of its errors."""
    monkeypatch.setattr(validator, "MAX_REJECTS", 50)
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar()
    reply = await sidecar.post("t", b"n," + b"x" * 50_000 + b"\n" + b"1,1\n" * 2000, ignore_unknown=True)
    assert reply.status == 413 and "smaller pieces" in reply.json["error"]
    reply = await sidecar.post("t", numbered(range(307)))
    assert reply.status == 400 and "over 50 rows are invalid" in reply.json["error"]
    assert not sidecar.app.context.namespace.lanes
    assert (await sidecar.ingest("t", numbered(range(306))))["dead_lettered"] == 50


@pytest.mark.parametrize(
    ("numbers", "enabled", "says"), [([300], True, "no row is valid"), ([1, 300], False, "are off")]
)
async def test_rows_with_nowhere_to_go(start_sidecar, database, numbers, enabled, says):
    """With no good row, or no dead letters for the bad ones, the answer is 400 and nothing is stored."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar(dead_letters={"enabled": enabled})
    reply = await sidecar.post("t", numbered(numbers))
    assert (reply.status, reply.json["errors"][0]["row"]) == (400, len(numbers))
    assert says in reply.json["error"]
    assert not sidecar.app.context.namespace.lanes


async def test_an_alter_works_at_once(start_sidecar, database):
    """The very next request may use a new column, as JSON or as CSV."""
    await database.create("t")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", numbered([1]))
    await database.query("ALTER TABLE t ADD COLUMN a UInt8")
    assert (await sidecar.ingest("t", [{"n": 2, "a": 5}]))["dead_lettered"] == 0
    await database.query("ALTER TABLE t ADD COLUMN b UInt8")
    await sidecar.ingest("t", b"n,b\n3,6\n", headers=CSV)
    await eventually(lambda: database.column("t", "(n, a, b)"), [[1, 0, 0], [2, 5, 0], [3, 0, 6]])


async def test_an_unknown_table(start_sidecar, database):
    """It is 404 with the nearest name, costs no lane, and works as soon as it is made."""
    await database.create("events")
    sidecar = await start_sidecar()
    for reply in await asyncio.gather(
        *(sidecar.post(name, numbered([1])) for name in ("evnts", "EVENTS", "event"))
    ):
        assert reply.status == 404
        assert reply.json["error"].endswith(f"did you mean {database.name}.events?")
    for name in ("orders", "no_such_database.t"):
        reply = await sidecar.post(name, numbered([1]))
        assert reply.status == 404 and "create it first" in reply.json["error"]
    assert not sidecar.app.context.namespace.lanes
    await database.create("orders")
    await sidecar.ingest("orders", numbered([1]), wait=True)


@pytest.mark.parametrize(
    ("body", "headers"),
    [(b'{"N":1,"d":"31.12.2026"}\n{"n":300}\n', {}), (b"N;d\r\n1;31.12.2026\r\n300;\r\n", CSV)],
    ids=["json", "csv"],
)
async def test_a_table_never_seen_is_checked_before_delivery(start_sidecar, database, proxy, body, headers):
    """A sidecar starts and takes rows with ClickHouse down. 300 still does not become 44."""
    await database.create("t", "n UInt8, d Date")
    await proxy.stop()
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    assert (await sidecar.request("GET", f"{sidecar.ops_url}/readyz")).status == 200
    assert (await sidecar.ingest("t", body, headers=headers))["accepted"] == 2
    await proxy.start()
    (letter,) = await eventually(sidecar.dead_letters)
    assert letter["reason"] == "invalid" and "300" in letter["payload"]
    await eventually(lambda: database.column("t", "(n, d)"), [[1, "2026-12-31"]])


async def test_a_time_cut_after_the_reply_is_logged(start_sidecar, database, proxy):
    """With no reply left to warn in, the log names the column."""
    await database.create("t", "at DateTime('UTC')")
    await proxy.stop()
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    with capture_logs() as logs:
        await sidecar.ingest("t", [{"at": "2026-12-31T23:59:58.750Z"}])
        await proxy.start()
        await eventually(lambda: database.column("t", "at"), ["2026-12-31 23:59:58"])
    assert [line["columns"] for line in logs if "columns" in line] == [["at"]]


async def test_a_clickhouse_that_hangs_does_not_hang_intake(start_sidecar, database, proxy, monkeypatch):
    """Rows for a table never seen are taken while the question about it is still unanswered."""
    monkeypatch.setattr(tables, "_PATIENCE_SECONDS", 0.05)
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url, "timeout": "1h"})
    proxy.hang()
    await sidecar.ingest("t", numbered([1]))
    proxy.release()
    await eventually(lambda: database.column("t"), [1])


async def test_ignore_unknown(start_sidecar, database):
    """A table or a request can choose it, and the request's word counts."""
    for table in ("lax", "strict"):
        await database.create(table)
    sidecar, rows = await start_sidecar(tables={"lax": {"ignore_unknown": True}}), [{"n": 1, "x": 2}]
    assert (await sidecar.post("strict", rows)).status == 400
    assert (await sidecar.post("lax", rows, ignore_unknown=False)).status == 400
    await sidecar.ingest("lax", rows, wait=True)
    await sidecar.ingest("strict", rows, ignore_unknown=True, wait=True)
    assert await database.column("lax") == await database.column("strict") == [1]
