import random

import pytest

from sidecar.plugin import Allow, Defer, Keep, Park, Refuse, hookimpl
from sidecar.testing import eventually


def said(reply):
    return "\n".join(finding["message"] for finding in reply.json["findings"])


def budget(sidecar, which):
    return sidecar.metric("sidecar_budget_bytes", {"budget": which})


def noise(count, **more):
    generator = random.Random(count)
    return [{"n": n, "s": generator.randbytes(500).hex(), **more} for n in range(count)]


async def stored(sidecar):
    """Every chunk in the lane, as NATS holds it."""
    namespace = sidecar.app.context.namespace
    await namespace.refresh_lanes()
    (lane,) = namespace.existing()
    state = lane.rows.info.state
    return state.bytes, [(part.first, part.chunk) async for part in lane.rows.read(0, state.last_seq)]


class Judge:
    def __init__(self, verdict=None):
        self.verdict = verdict
        self.events = []

    @hookimpl
    async def before_resize(self, event):
        self.events.append(event)
        return self.verdict


@pytest.mark.parametrize("how", ["reload", "restart", "both"])
async def test_a_smaller_queue_deletes_nothing(start_sidecar, database, how):
    """Byte for byte. Intake gets 503 until delivery has made room, and then resumes by itself."""
    await database.create("t", "n UInt64, s String")
    await database.break_table("t")
    sidecar, rows = await start_sidecar(plugins={"enabled": ["reload-guard"]}), noise(401)
    for start in range(0, 400, 40):
        await sidecar.ingest("t", rows[start : start + 40])
    before = await stored(sidecar)
    assert before[0] > 200_000

    if how != "restart":
        assert "held are kept, and inserts get 503" in said(
            await sidecar.reload(queue={"max_bytes": "32KiB"})
        )
    if how != "reload":
        await sidecar.restart(queue={"max_bytes": "32KiB"})
    refusal = await sidecar.post("t", rows[400:])
    assert refusal.status == 503 and int(refusal.headers["Retry-After"]) > 0
    assert await budget(sidecar, "queue") == 32 << 10
    assert await stored(sidecar) == before

    async def status():
        return (await sidecar.post("t", rows[400:])).status

    await database.heal("t")
    await eventually(status, 200)
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)
    assert await database.query("SELECT n, s FROM t ORDER BY n") == rows


async def test_a_larger_queue_takes_rows_again(start_sidecar, database):
    """The insert that was refused is stored, though nothing has been delivered."""
    await database.create("t", "n UInt64, s String")
    await database.break_table("t")
    sidecar = await start_sidecar(queue={"max_bytes": "32KiB"})

    async def status():
        return (await sidecar.post("t", noise(10))).status

    await eventually(status, 503)
    await sidecar.reload(queue={"max_bytes": "1MiB"})
    await eventually(status, 200)


async def test_every_change_is_asked_about(start_sidecar):
    """Growth and dry runs too, and a change across a restart; but not a first budget or the same one."""
    judge = Judge()
    sidecar = await start_sidecar(with_plugins={"judge": judge}, queue={"max_bytes": 5000})
    await sidecar.restart()
    await sidecar.reload(dry_run=True, queue={"max_bytes": 6000})
    await sidecar.reload(queue={"max_bytes": 7000})
    await sidecar.restart(dead_letters={"max_bytes": 8000})
    assert [(event.budget, event.old, event.new, event.dry_run) for event in judge.events] == [
        ("queue", 5000, 6000, True),
        ("queue", 5000, 7000, False),
        ("dead_letters", 1 << 30, 8000, False),
    ]
    assert (await budget(sidecar, "queue"), await budget(sidecar, "dead_letters")) == (7000, 8000)


async def test_a_refusal_at_start_keeps_the_old_budget(start_sidecar, database):
    """The sidecar starts, and stores what the new budget could not."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_sidecar(with_plugins={"judge": Judge(Refuse("no"))})
    await sidecar.restart(queue={"max_bytes": "1KiB"})
    await sidecar.ingest("t", noise(50), wait=True)
    assert await budget(sidecar, "queue") == 10 << 30


async def test_only_what_is_deferred_is_asked_again(start_sidecar):
    """Neither a budget that was ignored nor one that later settings took back comes into force."""

    class ByBudget(Judge):
        @hookimpl
        async def before_resize(self, event):
            self.events.append(event)
            return self.verdict or (Keep() if event.new == 5000 else Defer())

    judge = ByBudget()
    sidecar = await start_sidecar(with_plugins={"judge": judge})
    await sidecar.reload(dead_letters={"max_bytes": 6000})
    await sidecar.reload(
        dead_letters={"max_bytes": "1GiB"},
        queue={"max_bytes": 5000},
        tenants={"b": {"queue": {"max_bytes": 9000}}},
    )
    await sidecar.reload(tenants={"b": {"queue": {"max_bytes": 7000}}})
    judge.verdict, judge.events = Allow(), []
    await eventually(lambda: sidecar.metric("sidecar_budget_bytes", {"tenant": "b", "budget": "queue"}), 7000)
    assert [event.new for event in judge.events] == [7000]


async def test_with_no_plugin_a_shrink_that_deletes_is_deferred(start_sidecar, database):
    """Across a restart too. It is adopted by itself once it would delete nothing."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_sidecar(dead_letters={"when_full": "drop_oldest"})
    await sidecar.ingest("t", [{"n": 1}, *noise(100, n="bad")], wait=True)
    assert said(await sidecar.reload(dead_letters={"max_bytes": "8KiB"})).startswith("deferred: dead_letters")
    await sidecar.restart()
    assert (len(await sidecar.dead_letters()), await budget(sidecar, "dead_letters")) == (100, 1 << 30)
    await sidecar.ops("POST", "dlq/purge", table="t")
    await eventually(lambda: budget(sidecar, "dead_letters"), 8 << 10)
    assert await sidecar.metric("sidecar_rows_dropped_total") == 0


async def test_a_shrink_never_takes_parked_rows(start_sidecar, database):
    """Even when it is allowed to delete."""

    class Parker(Judge):
        @hookimpl
        async def on_backoff_open(self, event):
            return Park()

    await database.create("t", "n UInt64, s String")
    await database.break_table("t")
    sidecar = await start_sidecar(
        with_plugins={"p": Parker(Allow())}, dead_letters={"when_full": "drop_oldest"}
    )
    await sidecar.ingest("t", noise(100))
    await eventually(lambda: sidecar.field("t", "dead_letters"), 100)
    assert "held are kept" in said(await sidecar.reload(dead_letters={"max_bytes": "8KiB"}))
    await database.heal("t")
    await eventually(lambda: database.column("t"), list(range(100)))
