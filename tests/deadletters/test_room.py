"""Dead letters that are full, and the plugins that they wait for."""

import random

from structlog.testing import capture_logs

from sidecar.testing import eventually
from tests.delivery.support import (
    CHECKED,
    MemoryStore,
    Observer,
    ParkAtOnce,
    drained,
    is_drained,
    lane_of,
    lines,
    numbers_in,
    order,
    replay,
    returned,
    store,
    stuck,
)

SMALL = {"max_bytes": "64KiB"}
"""Room for about 10 heavy rows of one table."""
HEAVY = f"{CHECKED}, pad String"


def heavy(numbers, ok=0):
    """Rows of about 3 KB, compressed or not."""
    pads = ((n, random.Random(n).randbytes(3000).hex().encode()) for n in numbers)
    return b"".join(b'{"n":%d,"ok":%d,"pad":"%s"}\n' % (n, ok, pad) for n, pad in pads)


async def test_hold(start_sidecar, database):
    """The table waits and says why, another can still dead-letter, and a purge sets it going again."""
    await database.create("t", HEAVY)
    await database.create("other", CHECKED)
    sidecar = await start_sidecar(dead_letters=SMALL)
    await store(sidecar, "t", heavy(range(14)) + lines([99]))
    await stuck(sidecar, "t", needs_room=True)
    assert "dead letters are full" in await sidecar.field("t", "last_error")
    await store(sidecar, "other", lines([1, 2], refused={1}))
    await drained(sidecar, "other")
    first = await sidecar.dead_letters(table="t")
    await order(sidecar, "dlq/purge", id=[letter["id"] for letter in first])
    await drained(sidecar, "t")
    assert numbers_in(first + await sidecar.dead_letters(table="t")) == list(range(14))
    assert (await database.column("t"), await database.column("other")) == ([99], [2])


async def test_drop_oldest(start_sidecar, database):
    """The lane goes on, the newest letters stay, and each that went is counted and logged."""
    await database.create("t", HEAVY)
    sidecar = await start_sidecar(dead_letters=SMALL | {"when_full": "drop_oldest"})
    with capture_logs() as logs:
        await store(sidecar, "t", heavy(range(25)) + lines([99]))
        await drained(sidecar, "t")
    letters = await sidecar.dead_letters()
    logged = [one for line in logs if "drop_oldest" in line["event"] for one in line["ids"]]
    assert 0 < len(logged) == await sidecar.metric("sidecar_rows_dropped_total")
    assert numbers_in(letters) == list(range(len(logged), 25))
    assert len({*logged, *(letter["id"] for letter in letters)}) == 25
    assert await database.column("t") == [99]


async def test_parking_stops_when_they_are_full(start_sidecar, database):
    """Even `drop_oldest` takes no parked row, and all arrive once the table heals."""
    await database.create("t", HEAVY)
    await database.break_table("t")
    sidecar = await start_sidecar(
        dead_letters=SMALL | {"when_full": "drop_oldest"}, with_plugins={"park": ParkAtOnce}
    )
    await store(sidecar, "t", heavy(range(25), ok=1))
    await eventually(sidecar.dead_letters)
    await stuck(sidecar, "t", attempts=lane_of(sidecar, "t").cursor.value.trouble.attempts + 2)
    assert len(await sidecar.dead_letters()) < 25
    await database.heal("t")
    await returned(sidecar, "t")
    assert await database.column("t") == list(range(25))


async def test_drop_oldest_passes_over_parked_rows(start_sidecar, database):
    """They stay, though they are the oldest."""

    class ParkForGood(ParkAtOnce):
        returns = False

    await database.create("t", HEAVY)
    await database.break_table("t")
    sidecar = await start_sidecar(
        dead_letters=SMALL | {"when_full": "drop_oldest"}, with_plugins={"park": ParkForGood}
    )
    await store(sidecar, "t", heavy([100, 101], ok=1))
    await drained(sidecar, "t")
    await database.heal("t")
    await returned(sidecar, "t")
    await store(sidecar, "t", heavy(range(20)))
    await drained(sidecar, "t")
    assert await sidecar.metric("sidecar_rows_dropped_total") > 0
    assert numbers_in(await sidecar.dead_letters(reason="parked")) == [100, 101]


async def test_a_replay_frees_a_lane_that_waits_for_room(start_sidecar, database):
    """The replay waits for a moving lane and the lane for room, but not for each other."""
    await database.create("t", HEAVY)
    sidecar = await start_sidecar(dead_letters=SMALL)
    for n in range(20):  # until no further letter fits
        await store(sidecar, "t", heavy([n]))
        if await eventually(lambda: settles(sidecar)) == "full":
            break
    await order(sidecar, "pause", table="t")
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")
    await database.query(f"ALTER TABLE t ADD CONSTRAINT last CHECK n != {n}")
    await order(sidecar, "resume", table="t")
    await stuck(sidecar, "t", needs_room=True)
    assert await replay(sidecar, "t") == n
    assert (await database.column("t"), numbers_in(await sidecar.dead_letters())) == (list(range(n)), [n])


async def settles(sidecar):
    return "full" if lane_of(sidecar, "t").cursor.value.trouble else await is_drained(sidecar, "t")


async def test_a_failing_observer_while_there_is_room(start_sidecar, database):
    """It is offered the same letters and token until it takes them, and only then do they leave."""
    await database.create("t", CHECKED)
    home, observer = MemoryStore(), Observer(failing=True)
    sidecar = await start_sidecar(with_plugins={"home": home, "observer": observer})
    for n in (1, 2):
        await store(sidecar, "t", lines([n], refused={n}))
        await eventually(lambda n=n: len(home.letters) == n and len(observer.offered) > n)
    dead = lane_of(sidecar, "t").dead
    assert (len(set(observer.offered)), (await dead.refresh()).state.messages) == (1, 2)
    assert numbers_in(await sidecar.dead_letters()) == [1, 2]
    observer.failing = False
    await eventually(lambda: dead.held, 0)
    assert observer.taken == list(home.letters.values())
    assert await sidecar.metric("sidecar_plugin_letters_missed_total") == 0


async def test_a_failing_observer_when_room_runs_out(start_sidecar, database):
    """Letters leave without it, and it has or is counted as missing each one."""
    await database.create("t", HEAVY)
    home, observer = MemoryStore(), Observer(failing=True)
    sidecar = await start_sidecar(dead_letters=SMALL, with_plugins={"home": home, "observer": observer})
    await store(sidecar, "t", heavy(range(25)))
    await eventually(lambda: len(home.letters), 25)
    missed = await sidecar.metric("sidecar_plugin_letters_missed_total", {"plugin": "observer"})
    observer.failing = False
    await eventually(lambda: lane_of(sidecar, "t").dead.held, 0)
    assert 0 < missed == 25 - len(observer.taken)


async def test_a_failing_observer_keeps_no_purged_letters(start_sidecar, database):
    """Without a store too, a purge makes room although the plugin was being given those letters."""
    await database.create("t", HEAVY)
    observer = Observer(failing=True)
    sidecar = await start_sidecar(dead_letters=SMALL)
    await store(sidecar, "t", heavy(range(14)))
    await stuck(sidecar, "t", needs_room=True)
    await sidecar.stop()
    sidecar = await start_sidecar(dead_letters=SMALL, with_plugins={"observer": observer})
    purged = await eventually(lambda: observer.offered and observer.offered[0].letters)
    await order(sidecar, "dlq/purge", id=[letter.id for letter in purged])
    await drained(sidecar, "t")
    assert numbers_in(await sidecar.dead_letters()) == list(range(len(purged), 14))


async def test_a_replay_during_a_hand_over_in_doubt(start_sidecar, database):
    """A letter that the store took without saying so counts once, and does not outlive its replay."""
    await database.create("t", CHECKED)
    home = MemoryStore()
    home.loses_replies = True
    sidecar = await start_sidecar(with_plugins={"home": home})
    await store(sidecar, "t", lines([1], refused={1}))
    await eventually(lambda: home.letters)
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")
    assert await replay(sidecar, "t") == 1
    assert await replay(sidecar, "t") == 0
    home.loses_replies = False
    await eventually(lambda: lane_of(sidecar, "t").dead.held, 0)
    assert (home.letters, await database.column("t")) == ({}, [1])


async def test_drop_oldest_while_the_store_takes_nothing(start_sidecar, database):
    """The letters on offer to it make room like any others, and it gets only those that are left."""
    await database.create("t", HEAVY)
    home = MemoryStore()
    home.is_down = True
    sidecar = await start_sidecar(
        with_plugins={"home": home}, dead_letters=SMALL | {"when_full": "drop_oldest"}
    )
    await store(sidecar, "t", heavy([0]))
    await eventually(lambda: lane_of(sidecar, "t").letters.value.store.through)
    await store(sidecar, "t", heavy(range(1, 15)))
    await drained(sidecar, "t")
    dropped = int(await sidecar.metric("sidecar_rows_dropped_total"))
    home.is_down = False
    await eventually(lambda: lane_of(sidecar, "t").dead.held, 0)
    assert dropped and numbers_in(await sidecar.dead_letters()) == list(range(dropped, 15))
