"""One chaos run. The seed fixes the order and the lengths of the faults drawn; timing does the rest."""

import asyncio
import collections
import contextlib
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from sidecar.testing import eventually
from tests.chaos.count import Count, payload
from tests.chaos.faults import CLUSTER_FAULTS, EMBEDDED_FAULTS, ONE_SERVER_FAULTS
from tests.chaos.replica_faults import REPLICA_FAULTS
from tests.chaos.watch import StatusWatch
from tests.chaos.world import (
    CHANGING,
    DATABASE,
    DEDUPED,
    EVERY_TABLE,
    FLEETING,
    GROWING,
    SECRET,
    SUMMED,
    TABLES,
    TRANSFORMED,
    TWIN,
    VIEW_TARGET,
    open_world,
)
from tests.chaos.writers import Writers

_LONG_SECONDS = 7
"""Longer than a heartbeat lasts, and than the sidecar waits for NATS or ClickHouse."""
_SETTLE_SECONDS = 180
_SECONDS_A_FAULT = 15
_FAULTS_WAITING = 10
"""For one target that is busy. More are passed over, so that a slow kind of fault does not set the pace."""
_RESPITE_AFTER_SECONDS = 60
"""While a fault has lasted longer, no other is drawn. A slow machine would else fall ever further behind."""
_BUSY = ["plain", "partitioned", "viewed", SUMMED]
_NOT_ALWAYS_JUDGED = (SUMMED, "viewed", CHANGING, GROWING)
"""On one server, reading back cannot always judge a sum, a view's target or a table that has been altered."""
_WRITERS = [
    *((_BUSY, 0.4, retries) for retries in (True, False)),
    *(([*_BUSY, "quiet"], 1, retries) for retries in (True, False)),
    *(([CHANGING] * 4 + [GROWING], 1.5, retries) for retries in (True, False)),
    ([FLEETING], 6, False),
    ([DEDUPED], 1, True),
]
"""Each one's tables, its longest pause in seconds, and whether it retries."""


@dataclass(frozen=True)
class RunOptions:
    faults: int
    seed: int = 1
    cluster: bool = False
    kinds: Sequence[str] = ()
    """Of faults; by default all that the mode has."""
    sabotage: Sequence[str] = ()
    """Defects to give the sidecars."""
    pace: float = 1
    """Scales the faults' lengths, and the times between them."""
    minutes: float = math.inf
    """No fault begins after this long."""
    replicas: bool = False


def faults_of(*, cluster=False, replicas=False):
    """Those of a mode, by name."""
    of_nats = CLUSTER_FAULTS if cluster else EMBEDDED_FAULTS
    return of_nats | (REPLICA_FAULTS if replicas else ONE_SERVER_FAULTS)


async def run(directory, options, say=lambda line: None):
    launcher = ["-m", "sidecar"]
    if options.sabotage:
        launcher = [Path(__file__).with_name("sabotage.py"), ",".join(options.sabotage)]
    rng, count = random.Random(options.seed), Count()
    async with (
        asyncio.timeout(3 * _SETTLE_SECONDS + options.faults * _SECONDS_A_FAULT),
        open_world(directory, launcher, cluster=options.cluster, replicas=options.replicas) as world,
        asyncio.TaskGroup() as tasks,
    ):
        writers, watch = Writers(world, count), StatusWatch(world, count)
        for table in writers.sent:  # a table that has never been seen is a typo while it is missing
            await writers.send(table, random.Random(rng.random()), retries=True)
        await _drain(world, count)
        watching = tasks.create_task(watch.run())
        writing = [
            tasks.create_task(
                writers.write(tables, random.Random(rng.random()), retries=retries, pause=pause)
            )
            for tables, pause, retries in _WRITERS
        ]
        await _strike(world, options, rng, count, say)
        writers.stopping = True
        await asyncio.wait(writing)
        if options.replicas:  # the dead letters can be read only once their table takes inserts again
            await world.replicas.in_step(*EVERY_TABLE)
        letters = await _settle(world, count)
        watching.cancel()
        await asyncio.gather(*map(watch.look, world.sidecars))
        watch.read_logs()
        count.retirements = world.retirements
        count.replaced_disks = world.cluster.replaced_disks if options.cluster else 0
        count.error_codes = sum(
            (each.error_codes for each in world.balancers.values()), collections.Counter()
        )
        if options.replicas:
            await _compare_replicas(world.replicas, count)
        await _count(world, writers.sent, letters, count)
        for problem, cases in count.found.items():
            world.note(f"{problem}: {cases}")
    return count


def _draw(rng, options):
    """From shuffled decks, so that every kind comes up."""
    known = faults_of(cluster=options.cluster, replicas=options.replicas)
    deck = [(name, known[name]) for name in options.kinds or known for _ in range(known[name].weight)]
    while True:
        yield from rng.sample(deck, len(deck))


async def _strike(world, options, rng, count, say):
    started, waiting = time.monotonic(), collections.Counter()

    began = {}

    def has_kept_up():
        return all(time.monotonic() - at < _RESPITE_AFTER_SECONDS for at in began.values())

    def is_over():
        return time.monotonic() - started > 60 * options.minutes or "never healed" in count.found

    async def strike(name, fault, target, seconds, own_rng):
        async with world.busy[target]:
            waiting[target] -= 1
            if is_over():
                return
            count.faults[name] += 1
            found = "".join(f"  ! {problem}" for problem in count.found)
            say(f"{time.monotonic() - started:6.1f}s {count.faults.total():4}  {name} ({target}){found}")
            world.note(f"FAULT {name} ({target}) for {seconds:.1f} s")
            began[target] = time.monotonic()
            try:
                await fault.happen(world, target, seconds, own_rng)
            except AssertionError as error:  # The count that follows may show why.
                count.note("never healed", f"{name} ({target}): {error}")
            else:
                world.note(f"HEALED {name} ({target})")
            del began[target]

    async with asyncio.TaskGroup() as tasks:
        for name, fault in _draw(rng, options):
            target = rng.choice(fault.targets or list(world.sidecars))
            seconds = _LONG_SECONDS if rng.random() < 0.15 else rng.uniform(0.2, 2.5)
            own_rng = random.Random(rng.random())
            await eventually(has_kept_up, timeout=math.inf)
            if is_over() or count.faults.total() + waiting.total() == options.faults:
                break
            if waiting[target] < _FAULTS_WAITING:
                waiting[target] += 1
                tasks.create_task(strike(name, fault, target, seconds * options.pace, own_rng))
            await asyncio.sleep(rng.uniform(0.1, 2) * options.pace)


async def _drain(world, count):
    """Waits until all that can be delivered is."""
    deadline, reply = time.monotonic() + _SETTLE_SECONDS, None
    while time.monotonic() < deadline:
        with contextlib.suppress(aiohttp.ClientError):
            if (reply := await world.next_sidecar().ops("POST", "drain", timeout=1)).status == 200:
                return True
        await asyncio.sleep(0.1)
    count.note("never drained", reply and reply.body)
    return False


async def _settle(world, count):
    """Returns the dead letters that are left when nothing moves any more."""
    sidecar = world.next_sidecar()
    # These wait for an operator by design. Parked rows get no such help: they must have returned unaided.
    while await _drain(world, count):
        letters = await sidecar.dead_letters()
        waiting = {(x["table"], x["reason"]) for x in letters if x["reason"] == "mostly_bad"}
        if not (waiting := {each for each in waiting if each[0] != f"{DATABASE}.{CHANGING}"}):
            return letters
        for table, reason in waiting:
            await world.order("dlq/replay", table=table, reason=reason)
    return await sidecar.dead_letters()


async def _compare_replicas(replicas, count):
    """The count that follows reads only one of them."""
    await replicas.in_step(*EVERY_TABLE)
    for table in EVERY_TABLE:
        first, second = [await database.column(table) for database in replicas.databases.values()]
        count.add_rows("lost", table, collections.Counter(first) - collections.Counter(second))
        count.add_rows("lost", table, collections.Counter(second) - collections.Counter(first))


async def _count(world, sent, letters, count):
    database, by_table = world.database, collections.defaultdict(list)
    for letter in letters:
        by_table[letter["table"].partition(".")[2]].append(letter)
        world.note(
            f"LETTER {letter['table']} {letter['reason']} {payload(letter)[:90]!r} {letter['error']!r}"
        )

    async def numbers(table, where):
        return [row["n"] for row in await database.query(f"SELECT n FROM {table} WHERE {where}")]

    def can_be_judged(table):
        if world.replicas:  # rows that name a column which has been renamed since cannot be sent again
            return table != CHANGING
        return table not in _NOT_ALWAYS_JUDGED

    for table in TABLES:
        # A row that has been summed with its repeat counts twice.
        delivered = await database.column(table)
        delivered += await numbers(table, "one > 1")
        count.add_table(table, sent[table], delivered, by_table[table], can_be_judged=can_be_judged(table))
        wrong = "v != n % 100 OR s != concat('row-', n, ' ', lower(hex(SHA1(toString(n)))))"
        secret = "" if table == TRANSFORMED else f" OR p != '{SECRET}'"
        count.add_rows("altered", table, await numbers(table, wrong + secret))
    count.add_rows("unmasked", TRANSFORMED, await numbers(TRANSFORMED, "p != '***' OR at = 0"))
    for letter in by_table[TRANSFORMED]:
        if SECRET in payload(letter):
            count.note("unmasked", f"letter {letter['id']}")
    source, target = await database.column("viewed"), await database.column(VIEW_TARGET)
    count.add_view(VIEW_TARGET, source, target, by_table["viewed"])

    for table, homes in ((CHANGING, (CHANGING, TWIN)), (GROWING, (GROWING,))):
        delivered, roles = [], collections.defaultdict(frozenset, sent[table].roles)
        for home in homes:
            rows, layout = await database.query(f"SELECT * FROM {home}"), world.layouts[home]
            count.add_rows("altered", home, [r["n"] for r in rows if not layout.is_right(r, roles[r["n"]])])
            delivered += [row["n"] for row in rows]
        count.add_table(
            table,
            sent[table],
            delivered,
            by_table[table],
            changes=table == CHANGING,
            can_be_judged=can_be_judged(table),
        )
