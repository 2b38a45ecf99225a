"""What a dead letter holds, and how letters are chosen, replayed and purged."""

from datetime import UTC, datetime

import pytest

from sidecar.testing import eventually
from tests.delivery.support import (
    CHECKED,
    drained,
    lane_of,
    lines,
    numbers_in,
    order,
    replay,
    store,
    stuck,
)


@pytest.fixture
async def sidecar(start_sidecar, database):
    """Has letters 0 to 2 of table `a` under code 27, then 3 to 5 under 469, then 6 and 7 of table `b`."""
    sidecar = await start_sidecar(server={"name": "pod-1"})
    for table in "ab":
        await database.create(table, CHECKED)
    for table, numbers in (("a", range(3)), ("a", range(3, 6)), ("b", range(6, 8))):
        await store(sidecar, table, lines(numbers, unparsable=range(3), refused=numbers))
        await drained(sidecar, table)
    return sidecar


async def test_what_a_letter_holds(start_sidecar, database):
    """The exact bytes, the shape, the cause, the times and the sidecar that took the row in."""
    table, row = await database.create("t", CHECKED), b'{ "ok" : 0,  "n": 18446744073709551615 }\n'
    sidecar, before = await start_sidecar(server={"name": "pod-1"}), datetime.now(UTC)
    await store(sidecar, "t", row, columns="(n, ok)", settings=(("log_comment", "job"),))
    await drained(sidecar, "t")
    (letter,) = await sidecar.dead_letters()
    await sidecar.restart(server={"name": "pod-2"})
    await replay(sidecar, "t")
    (again,) = await sidecar.dead_letters()
    times = [
        datetime.fromisoformat(t) for t in (letter["received_at"], letter["failed_at"], again["failed_at"])
    ]
    assert before < times[0] < times[1] < times[2]
    assert again == letter | {"failed_at": again["failed_at"]}
    assert "Constraint `is_ok`" in letter["error"]
    expected = {"tenant": "default", "table": table, "reason": "bad_row", "code": 469, "sidecar": "pod-1"}
    expected |= {"payload": row.decode(), "columns": "(n, ok)", "settings": {"log_comment": "job"}}
    assert expected.items() <= letter.items()


async def test_an_invalid_row_is_checked_again_on_replay(start_sidecar, database):
    """It stays one letter until the table can hold it, and is never stored as something else."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", [{"n": 1}, {"n": 300}], wait=True)
    (letter,) = await sidecar.dead_letters()
    await replay(sidecar, "t")
    assert [(x["id"], x["reason"]) for x in await sidecar.dead_letters()] == [(letter["id"], "invalid")]
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16")
    await replay(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == ([1, 300], [])


async def test_filters_and_paging(sidecar):
    """List, stats and both dry runs agree on what a filter means, and pages run on across tables."""
    letters = await sidecar.dead_letters(limit=3)
    assert [numbers_in([letter])[0] for letter in letters] == list(range(8))
    between = (datetime.fromisoformat(letters[n]["failed_at"]).timestamp() for n in (2, 3))
    middle = datetime.fromtimestamp(sum(between) / 2, UTC).isoformat()
    for filters, numbers in (
        ({"table": "b"}, [6, 7]),
        ({"code": 27}, [0, 1, 2]),
        ({"table": "a", "code": 469}, [3, 4, 5]),
        ({"reason": "parked"}, []),
        ({"since": middle}, [3, 4, 5, 6, 7]),
        ({"until": middle}, [0, 1, 2]),
        ({"id": [letters[1]["id"], letters[7]["id"]]}, [1, 7]),
    ):
        assert numbers_in(await sidecar.dead_letters(limit=2, **filters)) == numbers
        assert (await sidecar.ops("GET", "dlq/stats", **filters)).json["total"] == len(numbers)
        assert (await order(sidecar, "dlq/replay", dry_run=True, **filters))["would_queue"] == len(numbers)
        assert (await order(sidecar, "dlq/purge", dry_run=True, **filters))["would_purge"] == len(numbers)
    assert await sidecar.dead_letters() == letters


async def test_a_purge_takes_only_what_was_meant(sidecar):
    """A missing or mistaken filter deletes nothing."""
    for filters in (
        {},
        {"tabel": "a"},
        {"reason": "bad"},
        {"until": "yesterday"},
        {"code": "x"},
        {"table": ""},
    ):
        assert (await sidecar.ops("POST", "dlq/purge", **filters)).status == 400, filters
    assert (await order(sidecar, "dlq/purge", until="1970-01-01"))["purged"] == 0
    assert (await order(sidecar, "dlq/purge", id=(await sidecar.dead_letters())[1]["id"]))["purged"] == 1
    await sidecar.restart()
    assert numbers_in(await sidecar.dead_letters()) == [0, 2, 3, 4, 5, 6, 7]
    assert (await order(sidecar, "dlq/purge", all=True))["purged"] == 7
    assert await sidecar.dead_letters() == []


async def test_purges_out_of_order_cost_no_later_letter(start_sidecar, database):
    """The newest letters go first, so the last purge empties the stream short of its end."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar()

    async def make_letters(numbers):
        for n in numbers:
            await store(sidecar, "t", lines([n], refused={n}))
            await drained(sidecar, "t")

    await make_letters(range(4))
    oldest, *newer = [letter["id"] for letter in await sidecar.dead_letters()]
    await order(sidecar, "dlq/purge", id=newer)
    await order(sidecar, "dlq/purge", id=oldest)
    await make_letters(range(4, 6))
    stream = lane_of(sidecar, "t").dead
    await stream.purge(stream.epoch, (await stream.refresh()).state.last_seq - 1)  # as after a hand-over
    assert (await stream.refresh()).state.messages == 1


async def test_a_replay_ordered_twice(sidecar, database):
    """Mended rows arrive once, and those still bad stay one letter each, under their ids."""
    ids = sorted(letter["id"] for letter in await sidecar.dead_letters(code=27))
    await database.query("ALTER TABLE a DROP CONSTRAINT is_ok")
    await order(sidecar, "pause", table="a")
    for _ in range(2):
        assert (await order(sidecar, "dlq/replay", table="a"))["queued"] == 6
    await order(sidecar, "resume", table="a")
    await drained(sidecar, "a")
    assert await database.column("a") == [3, 4, 5]
    assert sorted(letter["id"] for letter in await sidecar.dead_letters(table="a")) == ids


async def test_a_replay_waits_for_a_failing_table(sidecar, database):
    """Its letters stay where they are meanwhile, status shows it, and it outlives a restart."""
    await database.query("ALTER TABLE b DROP CONSTRAINT is_ok")
    await database.break_table("b")
    await store(sidecar, "b", lines([8]))
    await stuck(sidecar, "b")
    await order(sidecar, "dlq/replay", table="b")
    await sidecar.restart()
    await eventually(lambda: sidecar.field("b", "replay"), {"done": 0, "total": 2, "error": None})
    assert numbers_in(await sidecar.dead_letters(table="b")) == [6, 7]
    await database.heal("b")
    await drained(sidecar, "b")
    assert await database.column("b") == [6, 7, 8]
