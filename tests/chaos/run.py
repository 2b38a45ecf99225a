"""One chaos run. The seed fixes the faults, their order and their lengths; the scheduler does the rest."""

import asyncio
import random
import time
from pathlib import Path

from sidecar.testing import eventually
from tests.chaos.count import Count
from tests.chaos.faults import FAULTS
from tests.chaos.world import SECRET, TABLES, TRANSFORMED, VIEW_TARGET, open_world
from tests.chaos.writers import Writers, numbers_in

_LONG_SECONDS = 7
"""Longer than a heartbeat lasts, and than the sidecar waits for NATS or ClickHouse."""
_SETTLE_SECONDS = 180
_SECONDS_A_FAULT = 10


async def run(directory, faults, seed, *, kinds=tuple(FAULTS), without_intent=False, say=lambda line: None):
    launcher = [Path(__file__).with_name("without_intent.py")] if without_intent else ["-m", "sidecar"]
    rng, count = random.Random(seed), Count()
    async with (
        asyncio.timeout(2 * _SETTLE_SECONDS + faults * _SECONDS_A_FAULT),
        open_world(directory, launcher) as world,
        asyncio.TaskGroup() as tasks,
    ):
        writers = Writers(world.sidecar)
        for table in TABLES:  # a table that has never been seen is a typo while it is missing
            await writers.send(table, random.Random(rng.random()), retries=True)
        watching = tasks.create_task(world.watch_parking())
        busy = [table for table in TABLES if table != "quiet"]
        writing = [
            tasks.create_task(
                writers.write(tables, random.Random(rng.random()), retries=retries, pause=pause)
            )
            for tables, pause in ((busy, 0.1), (busy, 0.1), (list(TABLES), 0.5))
            for retries in (True, False)
        ]
        await _strike(world, _draw(rng, kinds, faults), rng, count, say)
        writers.stopping = True
        await asyncio.wait(writing)
        letters = await _settle(world.sidecar)
        watching.cancel()
        await _count(world, writers, letters, count)
    return count


def _draw(rng, kinds, faults):
    """From shuffled decks, so that every kind comes up."""
    deck, drawn = [name for name in kinds for _ in range(FAULTS[name].weight)], []
    while len(drawn) < faults:
        drawn += rng.sample(deck, len(deck))
    return drawn[:faults]


async def _strike(world, names, rng, count, say):
    under_way, started = {}, time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for number, name in enumerate(names, 1):
            target = rng.choice(FAULTS[name].targets)
            seconds = _LONG_SECONDS if rng.random() < 0.15 else rng.uniform(0.2, 2.5)
            if target in under_way:
                await asyncio.wait([under_way[target]])
            say(f"{time.monotonic() - started:6.1f}s {number:4}  {name} ({target})")
            under_way[target] = tasks.create_task(FAULTS[name].happen(world, target, seconds))
            count.faults[name] += 1
            await asyncio.sleep(rng.uniform(0.1, 2))


async def _settle(sidecar):
    """Waits until all that can be delivered is, and returns the dead letters."""

    async def waiting():
        reply = await sidecar.ops("POST", "drain", timeout=1)
        return reply.status != 200 and reply.json

    await eventually(waiting, False, timeout=_SETTLE_SECONDS)
    # These wait for an operator by design. Parked rows get no such help: they must have returned unaided.
    for reason in ("in_doubt", "mostly_bad"):
        while await sidecar.dead_letters(reason=reason):
            assert (await sidecar.ops("POST", "dlq/replay", reason=reason)).status == 200
            await eventually(waiting, False, timeout=_SETTLE_SECONDS)
    return await sidecar.dead_letters()


async def _count(world, writers, letters, count):
    database = world.database
    for table, sent in writers.sent.items():
        payloads = [letter["payload"] for letter in letters if letter["table"] == f"{database.name}.{table}"]
        dead = [n for payload in payloads for n in numbers_in(payload)]
        count.add_table(table, sent, await database.column(table), dead)
        if table == TRANSFORMED:
            plain = await database.query(f"SELECT n FROM {table} WHERE p != '***' OR at = 0")
            count.add_unmasked(table, [row["n"] for row in plain])
            count.add_unmasked(table, [n for p in payloads if SECRET in p for n in numbers_in(p)])
    count.add_view(VIEW_TARGET, await database.column("viewed"), await database.column(VIEW_TARGET))
    count.rows["parked on the way, at least"] = world.rows_parked
    count.tracebacks = world.sidecar.output.count("Traceback (most recent call last)")
