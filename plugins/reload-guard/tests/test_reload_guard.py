import random

import pytest
from sidecar_reload_guard import decide
from structlog.testing import capture_logs

from sidecar.plugin import Allow, Defer, Keep, Refuse, Resize, UserError
from sidecar.testing import eventually

MODES = ("defer", "refuse", "warn", "grow_only")
OLD = 1 << 30


@pytest.mark.parametrize(
    ("budget", "new", "held", "would_delete", "verdicts"),
    [
        ("dead_letters", 50, 60, 0, (Defer, Refuse, Allow, Keep)),
        ("dead_letters", 50, 40, 3, (Defer, Refuse, Allow, Keep)),
        ("dead_letters", 50, 20, 0, (None, None, None, Keep)),
        ("dead_letters", 200, 300, 0, (None, None, None, None)),
        ("queue", 50, 60, 0, (None, None, None, None)),
    ],
)
def test_verdicts(budget, new, held, would_delete, verdicts):
    """Only a shrink of the dead letters' budget is guarded, and only `grow_only` minds one that fits."""
    event = Resize(tenant="a", budget=budget, old=100, new=new, held=held, would_delete=would_delete)
    assert tuple((verdict := decide(event, mode)) and type(verdict) for mode in MODES) == verdicts


@pytest.fixture
def hold_100(start_sidecar, database):
    """Starts a sidecar that holds 100 dead letters. Gives it, their ids, and a budget that fits about 15."""

    async def hold(mode, *, one_by_one=False, when_full="drop_oldest"):
        await database.create("t", "n UInt64, s String")
        sidecar = await start_sidecar(
            plugins={"enabled": ["reload-guard"], "reload-guard": {"mode": mode}},
            dead_letters={"when_full": when_full},
            batch={"max_wait": "1ms"},
        )
        generator = random.Random(0)
        bad = [{"n": "bad", "s": generator.randbytes(400).hex()} for _ in range(100)]
        for rows in [[row] for row in bad] if one_by_one else [bad]:
            await sidecar.ingest("t", [{"n": 1}, *rows], wait=True)
        await eventually(lambda: sidecar.field("t", "dead_letters"), 100)
        held = await sidecar.metric("sidecar_budget_used_bytes", {"budget": "dead_letters"})
        return sidecar, await ids(sidecar), int(held * 0.155 / 0.6)  # a lone table's share is 60%

    return hold


async def ids(sidecar):
    return [letter["id"] for letter in await sidecar.dead_letters()]


def budget(sidecar):
    return sidecar.metric("sidecar_budget_bytes", {"budget": "dead_letters"})


def said(reply):
    return "\n".join(finding["message"] for finding in reply.json["findings"])


@pytest.mark.parametrize(
    ("mode", "status", "word"),
    [("defer", 200, "deferred"), ("refuse", 422, "refused"), ("grow_only", 200, "ignored")],
)
async def test_three_modes_keep_all_100(hold_100, mode, status, word):
    """At a reload and at a start alike. Only `refuse` takes the rest of the reload with it."""
    sidecar, before, small = await hold_100(mode)
    reply = await sidecar.reload(dead_letters={"max_bytes": small}, batch={"max_rows": 7})
    assert (reply.status, reply.json["adopted"]) == (status, status == 200)
    assert f"{word}: dead_letters.max_bytes" in said(reply)
    assert ("adopted: batch.max_rows" in said(reply)) == (status == 200)
    assert (await ids(sidecar), await budget(sidecar)) == (before, OLD)

    await sidecar.restart(dead_letters={"max_bytes": small})
    assert (await ids(sidecar), await budget(sidecar)) == (before, OLD)


async def test_defer_adopts_once_they_fit(hold_100):
    """No second reload is needed."""
    sidecar, _, small = await hold_100("defer")
    await sidecar.reload(dead_letters={"max_bytes": small})
    await sidecar.ops("POST", "dlq/purge", table="t")
    await eventually(lambda: budget(sidecar), small)


@pytest.mark.parametrize("one_by_one", [False, True])
async def test_warn_logs_the_number_that_goes(hold_100, one_by_one):
    """The dry run, the log, the reply and the metric agree, and the newest stay however they came."""
    sidecar, before, small = await hold_100("warn", one_by_one=one_by_one)
    with capture_logs() as logs:
        dry = await sidecar.reload(dry_run=True, dead_letters={"max_bytes": small})
        assert await ids(sidecar) == before
        reply = await sidecar.reload(dead_letters={"max_bytes": small})
    (logged,) = (line["rows"] for line in logs if line.get("plugin") == "reload-guard")
    assert 85 <= logged <= 88  # what JetStream adds to each message is only estimated
    assert f"would delete {logged} dead letters" in said(dry)
    assert f"deleted {logged} dead letters" in said(reply)
    assert await ids(sidecar) == before[logged:]
    assert await sidecar.metric("sidecar_rows_dropped_total") == logged
    assert await budget(sidecar) == small


async def test_a_chunk_that_was_cut_gives_way(hold_100):
    """The letters spared in a chunk that straddles the limit do not block newer ones."""
    sidecar, before, small = await hold_100("warn")
    await sidecar.reload(dead_letters={"max_bytes": small})
    await sidecar.ingest("t", [{"n": 1}, {"n": "worse"}], wait=True)
    (only,) = await ids(sidecar)
    assert only not in before
    assert await sidecar.metric("sidecar_rows_dropped_total") == 100


async def test_warn_deletes_nothing_under_hold(hold_100):
    """The budget is applied all the same."""
    sidecar, before, small = await hold_100("warn", when_full="hold")
    assert "held are kept" in said(await sidecar.reload(dead_letters={"max_bytes": small}))
    assert (await ids(sidecar), await budget(sidecar)) == (before, small)


@pytest.mark.parametrize(
    ("old", "new", "left"), [("warn", "refuse", 100), ("warn", "defer", 100), ("refuse", "warn", 15)]
)
async def test_the_new_mode_judges_its_own_reload(hold_100, old, new, left):
    """One edit can both choose the mode and shrink."""
    sidecar, _, small = await hold_100(old)
    reply = await sidecar.reload(dead_letters={"max_bytes": small}, plugins={"reload-guard": {"mode": new}})
    assert reply.json["adopted"] == (new != "refuse")
    assert len(await ids(sidecar)) == left


async def test_an_unknown_mode_stops_the_start(start_sidecar):
    """The message lists the modes."""
    with pytest.raises(UserError, match=r"plugins\.reload-guard\.mode: .*defer, grow_only, refuse, warn"):
        await start_sidecar(plugins={"enabled": ["reload-guard"], "reload-guard": {"mode": "ask"}})
