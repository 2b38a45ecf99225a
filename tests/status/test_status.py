import secrets
import shlex
import time

import pytest
from msgspec.structs import replace

from sidecar.deadletters import recount
from sidecar.lanes.records import LetterCount
from sidecar.model import Failure, Kind, Table
from sidecar.status import history
from sidecar.status.remedies import remedy
from sidecar.testing import eventually
from tests.cli.support import numbered
from tests.delivery.support import MemoryStore, ParkAtOnce, lane_of
from tests.servers import needs_read_only


@needs_read_only
async def test_the_remedy_for_a_read_only_table_mends_it(start_sidecar, database):
    """Status counts the waiting rows, also after a restart, and its remedy can be run as it stands."""
    await database.create("my table")
    sidecar = await start_sidecar()
    await database.break_table("my table")
    await sidecar.ingest("my table", numbered(1, 2))
    await eventually(lambda: sidecar.field("my table", "state"), "backoff")
    await sidecar.ingest("my table", numbered(3))
    await sidecar.restart()
    lane = await sidecar.status("my table")
    assert (lane["backlog_rows"], lane["scope"], lane["code"]) == (3, "table", 774)
    assert lane["backlog_bytes"] > 0 and lane["oldest_seconds"] > 0
    await database.query(lane["remedy"])
    await eventually(lambda: sidecar.field("my table", "delivered_total"), 3)
    lane = await sidecar.status("my table")
    assert (lane["state"], lane["backlog_rows"], lane["last_error"], lane["remedy"]) == ("ok", 0, None, None)


async def test_since_when_and_the_next_retry(start_sidecar, database):
    """A failure is timed from its first insert, and a pause from the order, however old the rows are."""
    await database.create("t")
    sidecar = await start_sidecar(backoff={"initial": "1h", "max": "1h"})
    await sidecar.ingest("t", numbered(1), wait=True)
    before = time.time()
    await sidecar.ops("POST", "pause", table="t")
    await sidecar.ingest("t", numbered(2))
    await sidecar.restart()
    lane = await sidecar.status("t")
    assert before <= lane["paused_since"] <= time.time() - lane["oldest_seconds"] + 0.01
    assert lane["failing_since"] is lane["next_retry_at"] is None

    await database.break_table("t")
    before = time.time()
    await sidecar.ops("POST", "resume", table="t")
    await eventually(lambda: sidecar.field("t", "failing_since"))
    lane = await sidecar.status("t")
    assert before <= lane["failing_since"] < lane["next_retry_at"] <= time.time() + 3600
    assert lane["paused_since"] is None


async def test_the_rows_of_a_removed_tenant_stay_in_sight(start_sidecar, database):
    """With the remedy that brings them home."""
    await database.create("t")
    sidecar = await start_sidecar(tenants={"acme": {}})
    await database.break_table("t")
    await sidecar.ingest("t", numbered(1), headers={"X-Tenant-ID": "acme"})
    del sidecar.settings["tenants"]
    await sidecar.restart()
    lane = await sidecar.status("t", "acme")
    assert lane["backlog_rows"] == 1 and "add the tenant again" in lane["remedy"]


@pytest.mark.parametrize("kind", Kind)
def test_every_kind_of_failure_has_a_remedy(kind):
    """Also with a code that is not known."""
    assert remedy(Failure(kind, 99999, ""), Table("d", "t"))


def test_a_fault_in_a_views_target_is_not_blamed_on_the_source():
    """The ALTER that would mend the target must not be offered for another table."""
    failure = Failure(Kind.TABLE, 774, "Table is in readonly mode: target of materialized view d.v")
    assert "`t`" not in remedy(failure, Table("d", "t"))


async def test_sidecars_of_one_name_report_a_lane_once(start_sidecar, database):
    """Two on one host have the same name, and the sum of their gauges must still be true."""
    await database.create("t")
    both = [await start_sidecar(), await start_sidecar(server={"role": "ingest"})]
    await database.break_table("t")
    await both[0].ingest("t", numbered(1))
    await eventually(lambda: both[1].field("t", "state"), "backoff")
    await eventually(lambda: both[1].field("t", "worker"))
    assert [await sidecar.metric("sidecar_backlog_rows") for sidecar in both] == [1, 0]


async def notes(sidecar, table, tenant="default"):
    return {note["label"]: note["text"] for note in await sidecar.field(table, "notes", tenant)}


async def test_a_remedys_command_names_its_table_and_tenant(start_sidecar, database):
    """A shell reads the name back exactly."""
    name = await database.create("it's  $HOME")
    sidecar = await start_sidecar(tenants={"acme": {}})
    await sidecar.ingest(name, numbered(1), headers={"X-Tenant-ID": "acme"}, wait=True)
    await sidecar.ops("POST", "pause", table=name, tenant="acme")
    words = shlex.split((await notes(sidecar, name, "acme"))["remedy"].split("`")[1])
    assert words == ["sidecar", "resume", name, "--tenant", "acme"]


async def test_a_count_that_the_store_cannot_give_is_marked(start_sidecar, database, proxy, monkeypatch):
    """After a restart in an outage it is the last count, marked as old; with no last count it is unknown."""
    monkeypatch.setattr(recount, "RETRY_SECONDS", 0)
    await database.create("t")
    sidecar = await start_sidecar(defaults=True, clickhouse={"url": proxy.url})
    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}, {"n": "y"}], wait=True)
    await eventually(lambda: sidecar.metric("sidecar_budget_used_bytes"), 0)

    async def count():
        lane = await sidecar.status("t")
        return lane["dead_letters"], lane["dead_letters_stale"], bool(lane["dead_letters_counted_at"])

    await eventually(count, (2, False, True))
    await proxy.stop()
    await sidecar.restart()
    await eventually(count, (2, True, True))
    assert "The count is from 20" in (await notes(sidecar, "t"))["dead letters"]
    assert await sidecar.metric("sidecar_dead_letters_stale") == 1

    # Release 0.2.0 kept no count in the lane's record.
    await lane_of(sidecar, "t").letters.update(lambda old: replace(old, stored=LetterCount(), counted_at=0))
    await sidecar.restart()
    assert await count() == (0, True, False)
    assert "unknown" in (await notes(sidecar, "t"))["dead letters"]
    assert b"sidecar_dead_letters{" not in (await sidecar.request("GET", f"{sidecar.ops_url}/metrics")).body
    await proxy.start()
    await eventually(count, (2, False, True))


@pytest.mark.parametrize("store", [[], ["dlq-clickhouse"]], ids=["in NATS", "in the store"])
async def test_parked_rows_are_told_from_dead_letters(start_sidecar, database, store):
    """With their number and age, through a restart, and whether they need a replay."""
    await database.create("t")
    plugins = {"enabled": ["parking", *store], "parking": {"after": "100ms"}}
    sidecar = await start_sidecar(plugins=plugins)
    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}], wait=True)
    await database.break_table("t")

    async def counts():
        lane = await sidecar.status("t")
        return lane["state"], lane["parked_rows"], lane["dead_letters"]

    await sidecar.ingest("t", numbered(2, 3))
    await eventually(counts, ("parked", 2, 3))
    since = await sidecar.field("t", "parked_since")
    await sidecar.ingest("t", numbered(4))
    await eventually(counts, ("parked", 3, 4))
    await sidecar.restart()
    await eventually(counts, ("parked", 3, 4))
    assert await sidecar.field("t", "parked_since") == pytest.approx(since, abs=0.01)
    assert "return by themselves" in (await notes(sidecar, "t"))["parked"]
    assert await sidecar.metric("sidecar_parked_rows") == 3

    await sidecar.reload(plugins={"parking": {"return_when_healed": False}})
    await eventually(lambda: sidecar.field("t", "parked_rows_return"), False)
    await database.heal("t")
    await eventually(counts, ("ok", 3, 4))
    assert f"--reason parked --table {database.name}.t`" in (await notes(sidecar, "t"))["parked"]
    await sidecar.ops("POST", "dlq/replay", reason="parked")
    await eventually(counts, ("ok", 0, 1))


async def test_counts_come_from_one_moment(start_sidecar, database):
    """While rows are parked, move to the store and return, the one bad row is all that counts as bad."""
    await database.create("t")
    sidecar = await start_sidecar(defaults=True, with_plugins={"park": ParkAtOnce})
    await sidecar.ingest("t", numbered(0, "x"), wait=True)
    await database.break_table("t")
    seen = []

    async def parked():
        lane = await sidecar.status("t")
        seen.append((lane["dead_letters"] - lane["parked_rows"], lane["parked_rows"]))
        return lane["parked_rows"]

    for lot in range(1, 9):
        await sidecar.ingest("t", numbered(*range(20 * lot, 20 * lot + 20)))
        await eventually(parked, 20 * lot)
    assert seen == sorted(seen)
    await database.heal("t")
    await eventually(parked, 0)
    assert {bad for bad, _ in seen} == {1}
    assert await sidecar.field("t", "parked_since") is None


async def test_parked_rows_of_the_last_release_are_recognised(start_sidecar, database):
    """It did not record which letters are parked, whether in NATS or in the store."""
    await database.create("t")
    await database.break_table("t")
    home = MemoryStore()
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce, "home": home})
    await sidecar.ingest("t", numbered(1, 2))
    await eventually(lambda: lane_of(sidecar, "t").letters.value.stored.parked, 2)
    home.loses_replies = True
    await sidecar.ingest("t", numbered(3))
    await eventually(lambda: lane_of(sidecar, "t").cursor.value.dead_rows, 3)
    await eventually(lambda: len(home.letters), 3)
    unknown = {"stored": LetterCount(), "counted_at": 0, "parked": (), "first_parked": None}
    await lane_of(sidecar, "t").letters.update(lambda old: replace(old, **unknown))
    await sidecar.restart()
    await eventually(lambda: sidecar.field("t", "parked_rows"), 3)
    assert await sidecar.field("t", "dead_letters") == 3 and await sidecar.field("t", "parked_since")


async def test_every_sidecar_says_that_writers_are_refused(start_sidecar, database, monkeypatch):
    """Whichever of them refused, and until the table has room again."""
    monkeypatch.setattr("sidecar.lanes.lane.FULL_SECONDS", 0)
    await database.create("t", "s String")
    await database.break_table("t")
    small = {"max_bytes": "1MiB"}
    worker, front = (
        await start_sidecar(queue=small),
        await start_sidecar(queue=small, server={"role": "ingest"}),
    )

    async def write():
        return (await front.post("t", [{"s": secrets.token_hex(100_000)}])).status

    await eventually(write, 503)
    for sidecar in (front, worker):
        await eventually(lambda sidecar=sidecar: sidecar.field("t", "condition"), "full")
        assert "Writers are being refused" in (await notes(sidecar, "t"))["full"]
    assert await worker.metric("sidecar_lane_full") == 1
    await database.heal("t")
    await eventually(lambda: worker.field("t", "condition"), "ok")


async def test_the_backlog_has_a_history_that_nobody_had_to_ask_for(start_sidecar, database, monkeypatch):
    """A figure for each time, and nothing for a table that never had a backlog."""
    monkeypatch.setattr(history, "STEP_SECONDS", 0.05)
    sidecar, name = await start_sidecar(), await database.create("t")
    await database.break_table("t")
    await sidecar.ingest("t", numbered(1, 2))

    async def ends():
        found = (await sidecar.ops("GET", "history")).json
        assert all(len(table["backlog_rows"]) == len(found["times"]) for table in found["tables"])
        return [(table["table"], table["backlog_rows"][-1]) for table in found["tables"]]

    await eventually(ends, [(name, 2)])
    await database.heal("t")
    await eventually(ends, [(name, 0)])


async def test_a_table_whose_every_request_is_refused_is_shown(start_sidecar, database):
    """Though it has never taken a row."""
    await database.create("t")
    sidecar = await start_sidecar()
    assert (await sidecar.post("t", numbered("x"))).status == 400
    status = (await sidecar.ops("GET", "status")).json
    [table] = status["unbuffered_tables"]
    assert (status["tables"], status["health"]["level"], table["condition"]) == ([], "warning", "rejecting")
    assert table["notes"][0]["text"].startswith("1 request, the last with 400")
