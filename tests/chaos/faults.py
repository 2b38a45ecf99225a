"""The faults. Each makes its trouble, lets it last for `seconds`, and heals it."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import aiohttp
import psutil

from sidecar.testing import eventually
from tests.chaos.balancer import ODD_REPLIES
from tests.chaos.disk import cut_a_write_short, fill_disk
from tests.chaos.layouts import TableLayout
from tests.chaos.migrations import alter, exchange
from tests.chaos.nodes import NODES, cut_short, flip_bit
from tests.chaos.world import CHANGING, FLEETING, GROWING, ROOMY, TABLES, VIEW_TARGET, WITH_WORKER
from tests.disks import can_mount

SIDECARS = ()
"""As a fault's targets: the sidecars that the run has."""
_PASSING_REASONS = ("nats-server did not start (exit status -9)", "Address already in use")
"""The second is for a worker process that was still starting, and has yet to notice the kill."""


class InjectedFault(NamedTuple):
    happen: Callable
    """Takes the world, the target, the seconds, and a `Random` of its own."""
    targets: tuple[str, ...]
    """It strikes one of these. Faults overlap, but no two on one target."""
    weight: int = 1


# Sidecars


async def kill_sidecar(world, name, seconds, rng):
    await world.sidecars[name].kill()
    await _start_again(world.sidecars[name])


async def stop_sidecar(world, name, seconds, rng):
    assert await world.sidecars[name].terminate() == 0
    await _start_again(world.sidecars[name])


async def freeze_sidecar(world, name, seconds, rng):
    await freeze(world.sidecars[name].pid, seconds)


async def kill_worker(world, name, seconds, rng):
    worker = await eventually(lambda: world.worker)
    worker.kill()
    await eventually(lambda: world.worker not in (None, worker))


async def partition_sidecar(world, name, seconds, rng):
    """It still reaches ClickHouse, and so may deliver a lane that another has taken over."""
    await _partition(world.cluster.links(name), seconds, rng)


# Embedded NATS


async def kill_nats(world, target, seconds, rng):
    with contextlib.suppress(psutil.NoSuchProcess):  # it went with its sidecar
        psutil.Process(await _nats_pid(world)).kill()


async def freeze_nats(world, target, seconds, rng):
    await freeze(await _nats_pid(world), seconds)


# The cluster's nodes


async def kill_nodes(how_many, world, target, seconds, rng):
    names = rng.sample(NODES, how_many)
    world.note(f"killing {names}")
    await asyncio.gather(*map(world.cluster.kill, names))
    await asyncio.sleep(seconds)
    for name in names:
        world.cluster.spawn(name)
    await world.cluster.in_step()


async def freeze_node(world, target, seconds, rng):
    world.note(f"freezing {(name := rng.choice(NODES))}")
    await freeze(world.cluster.pids[name], seconds)


async def partition_node(world, target, seconds, rng):
    """From everyone, from one peer, or from both peers while its clients still reach it."""
    name, peer, _ = rng.sample(NODES, 3)
    others = rng.choice((None, [peer], NODES))
    world.note(f"parting {name} from {others or 'everyone'}")
    await _partition(world.cluster.links(name, others), seconds, rng)


async def change_leaders(world, target, seconds, rng):
    world.note(f"electing {(name := world.cluster.damaged or rng.choice(NODES))}")
    await world.cluster.elect(name)


async def harm_disk(harm, world, target, seconds, rng):
    """With no `harm`, the disk is empty. Rows are held back first, so that there are some to lose."""
    cluster, table = world.cluster, rng.choice(["plain", "partitioned", "viewed"])
    name = cluster.damaged or rng.choice(NODES)  # Only one node's data is ever at risk.
    async with world.busy["orders"]:
        await world.order("pause", table=table)
        await asyncio.sleep(1)
        await cluster.in_step()
        await cluster.kill(name)
        await cluster.in_step(without=name)  # All that it has acknowledged is now on both of the others.
        if harm:
            world.note(f"{harm.__name__} in {cluster.damage(name, harm, rng)} blocks of {name}")
        else:
            world.note(f"wiping {name}")
            cluster.wipe(name)
        cluster.spawn(name)
        await cluster.in_step()
        if rng.random() < 0.5:
            world.note(f"electing {name}")
            await cluster.elect(name)
        await world.order("resume", table=table)


# ClickHouse, and the way to it


async def kill_clickhouse(world, target, seconds, rng):
    async with world.engine_up:
        await world.engine.kill()
        await world.engine.start()


async def kill_clickhouse_in_an_insert(world, target, seconds, rng):
    """At a random moment between the start of an insert of rows and its reply."""
    balancer = rng.choice(list(world.balancers.values()))
    while True:
        await balancer.next_insert()
        await asyncio.sleep(rng.uniform(0, 0.03))
        if balancer.inserts_under_way and not world.engine_up.locked():
            return await kill_clickhouse(world, target, seconds, rng)


async def freeze_clickhouse(world, target, seconds, rng):
    async with world.engine_up:
        await freeze(world.engine.pid, seconds)


async def lose_reply(world, target, seconds, rng):
    """Lasts until ClickHouse has committed an insert and its reply has gone missing. Returns whose."""
    before = {name: balancer.lost for name, balancer in world.balancers.items()}
    for balancer in world.balancers.values():
        balancer.lose_replies(1, lambda exchange: exchange.status == 200 and _writes_rows(exchange))
    victims = await eventually(
        lambda: [n for n in before if world.balancers[n].lost > before[n]], timeout=300
    )
    for balancer in world.balancers.values():
        balancer.lose_replies(0)
    return victims[0]


async def lose_reply_and_kill(world, target, seconds, rng):
    """The worst moment for a crash: the rows are in the table, and only the intent says so."""
    async with world.busy[name := await lose_reply(world, target, seconds, rng)]:
        await kill_sidecar(world, name, seconds, rng)


async def answer_oddly(reply, world, target, seconds, rng):
    still_forwards = rng.random() < 0.3
    for balancer in world.balancers.values():
        balancer.odd_reply, balancer.still_forwards = reply, still_forwards
    await asyncio.sleep(min(seconds, 2))
    for balancer in world.balancers.values():
        balancer.odd_reply = None


async def break_table(how, world, table, seconds, rng):
    async with world.engine_up:
        await world.database.break_table(table, how)
    await asyncio.sleep(1 + seconds)  # long enough to be parked
    async with world.engine_up:
        await world.database.heal(table)


# The operator


async def shrink_budget(world, budget, seconds, rng):
    async def reload(sidecar, settings):
        sidecar.configure(**{budget: settings})
        await world.order("reload", at=sidecar)

    await asyncio.gather(*(reload(each, {"max_bytes": "96KiB"}) for each in world.sidecars.values()))
    await asyncio.sleep(1 + seconds)
    await asyncio.gather(*(reload(each, ROOMY[budget]) for each in world.sidecars.values()))


async def replay(world, target, seconds, rng):
    """Not of a table that has changed: that would be the operator's word on what its letters mean."""
    await world.order("dlq/replay", table=rng.choice(list(TABLES)))


async def pause(world, target, seconds, rng):
    await world.order("pause", table="plain")
    await asyncio.sleep(seconds)
    await world.order("resume", table="plain")


async def retire(world, table, seconds, rng):
    """It is refused while the lane holds rows, so it is tried for a while."""
    for _ in range(10):
        with contextlib.suppress(aiohttp.ClientError):
            reply = await world.next_sidecar().ops("POST", "retire", table=table)
            world.note(f"retiring {table}: {reply.status} {reply.body[:200]}")
            assert reply.status in (200, 202, 400, 404, 503), reply.body
            if reply.status < 300:
                world.retirements += 1
                return
        await asyncio.sleep(0.5)


async def _start_again(sidecar):
    """As a supervisor would. A start may fail only for a reason that a kill just before it has left."""
    while True:
        seen = len(sidecar.output)
        try:
            return await sidecar.start(ready=False)
        except AssertionError:
            if not any(reason in sidecar.output[seen:] for reason in _PASSING_REASONS):
                raise
        await sidecar.process.wait()


def _writes_rows(exchange):
    """Of the tables or of the dead letters."""
    return exchange.body_length > 0 and "insert_deduplication_token" in exchange.params


async def _nats_pid(world):
    def find():
        with contextlib.suppress(psutil.NoSuchProcess):
            return world.next_sidecar().nats_pid

    return await eventually(find)


async def freeze(pid, seconds):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)  # which will not signal another process that has taken the id
        process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            process.send_signal(signal.SIGCONT)


async def _partition(relays, seconds, rng):
    silently = rng.random() < 0.6
    for relay in relays:
        relay.stall() if silently else relay.cut()
    await asyncio.sleep(seconds)
    for relay in relays:
        relay.heal()


def _breaking(how, *tables):
    return InjectedFault(
        partial(break_table, how), tables or tuple(table for table in TABLES if table != FLEETING)
    )


_EITHER = {
    "kill sidecar": InjectedFault(kill_sidecar, SIDECARS),
    "stop sidecar": InjectedFault(stop_sidecar, SIDECARS),
    "freeze sidecar": InjectedFault(freeze_sidecar, SIDECARS),
    "kill worker": InjectedFault(kill_worker, (WITH_WORKER,)),
    "lose reply": InjectedFault(lose_reply, ("replies",), 3),
    "lose reply, kill sidecar": InjectedFault(lose_reply_and_kill, ("replies",)),
    **{
        f"balancer answers {name}": InjectedFault(partial(answer_oddly, reply), ("balancer",))
        for name, reply in ODD_REPLIES.items()
    },
    "shrink and grow a budget": InjectedFault(shrink_budget, tuple(ROOMY), 2),
    "replay": InjectedFault(replay, ("replays",), 2),
    "retire a lane": InjectedFault(retire, (FLEETING,)),
    "pause": InjectedFault(pause, ("orders",)),
}
ONE_SERVER_FAULTS = {
    "kill ClickHouse": InjectedFault(kill_clickhouse, ("clickhouse",)),
    "kill ClickHouse in an insert": InjectedFault(kill_clickhouse_in_an_insert, ("clickhouse",), 6),
    "freeze ClickHouse": InjectedFault(freeze_clickhouse, ("clickhouse",)),
    "table read-only": _breaking("read_only"),
    "too many parts": _breaking("too_many_parts"),
    "table missing": _breaking("missing", "plain", "partitioned", "quiet"),
    "view throws": _breaking("view"),
    "view's target read-only": _breaking("read_only", VIEW_TARGET),
    **{
        f"{change.__name__} a column": InjectedFault(partial(alter, change), (CHANGING,))
        for change in (
            TableLayout.add,
            TableLayout.drop,
            TableLayout.rename,
            TableLayout.reorder,
            TableLayout.widen,
            TableLayout.rescale,
        )
    },
    "exchange tables": InjectedFault(exchange, (CHANGING,)),
    "add a column, and nothing else": InjectedFault(partial(alter, TableLayout.add), (GROWING,)),
}
EMBEDDED_FAULTS = _EITHER | {
    "kill NATS": InjectedFault(kill_nats, ("nats",), 2),
    "freeze NATS": InjectedFault(freeze_nats, ("nats",)),
}
if can_mount():
    EMBEDDED_FAULTS["fill the disk"] = InjectedFault(fill_disk, ("disk",))
    EMBEDDED_FAULTS["cut a write short"] = InjectedFault(cut_a_write_short, ("nats",))
CLUSTER_FAULTS = _EITHER | {
    "kill sidecar": InjectedFault(kill_sidecar, SIDECARS, 2),
    "freeze sidecar": InjectedFault(freeze_sidecar, SIDECARS, 3),
    "partition sidecar": InjectedFault(partition_sidecar, SIDECARS, 4),
    "kill node": InjectedFault(partial(kill_nodes, 1), ("nats",)),
    "kill all nodes": InjectedFault(partial(kill_nodes, 3), ("nats",)),
    "freeze node": InjectedFault(freeze_node, ("nats",)),
    "partition node": InjectedFault(partition_node, ("nats",), 2),
    "change leaders": InjectedFault(change_leaders, ("nats",)),
    "empty disk": InjectedFault(partial(harm_disk, None), ("nats",)),
    "cut block files": InjectedFault(partial(harm_disk, cut_short), ("nats",)),
    "flip bits": InjectedFault(partial(harm_disk, flip_bit), ("nats",)),
}
