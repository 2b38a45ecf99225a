"""The faults. Each makes its trouble, lets it last for `seconds`, and heals it."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import psutil

from sidecar.testing import eventually
from tests.chaos.world import ROOMY, TABLES, VIEW_TARGET


class Fault(NamedTuple):
    happen: Callable
    targets: tuple[str, ...]
    """It strikes one of these. Faults overlap, but no two on one target."""
    weight: int = 1


async def kill_sidecar(world, target, seconds):
    await world.sidecar.kill()
    await _start_again(world.sidecar)


async def stop_sidecar(world, target, seconds):
    assert await world.sidecar.terminate() == 0
    await _start_again(world.sidecar)


async def freeze_sidecar(world, target, seconds):
    await _freeze(world.sidecar.pid, seconds)


async def kill_nats(world, target, seconds):
    with contextlib.suppress(psutil.NoSuchProcess):  # it went with its sidecar
        psutil.Process(await _nats_pid(world)).kill()


async def freeze_nats(world, target, seconds):
    await _freeze(await _nats_pid(world), seconds)


async def kill_clickhouse(world, target, seconds):
    async with world.engine_up:
        await world.engine.kill()
        await world.engine.start()


async def freeze_clickhouse(world, target, seconds):
    async with world.engine_up:
        await _freeze(world.engine.pid, seconds)


async def lose_reply(world, target, seconds):
    """Lasts until ClickHouse has committed an insert and its reply has gone missing."""
    lost = world.proxy.lost
    world.proxy.lose_replies(1, lambda exchange: exchange.status == 200 and _writes_rows(exchange))
    await eventually(lambda: world.proxy.lost > lost, timeout=120)


async def lose_reply_and_kill(world, target, seconds):
    """The worst moment for a crash: the rows are in the table, and only the intent says so."""
    await lose_reply(world, target, seconds)
    await kill_sidecar(world, target, seconds)


async def break_table(how, world, table, seconds):
    async with world.engine_up:
        await world.database.break_table(table, how)
    await asyncio.sleep(1 + seconds)  # long enough to be parked
    async with world.engine_up:
        await world.database.heal(table)


async def shrink_budget(world, budget, seconds):
    world.sidecar.configure(**{budget: {"max_bytes": "96KiB"}})
    await _order(world, "reload")
    await asyncio.sleep(1 + seconds)
    world.sidecar.configure(**{budget: ROOMY[budget]})
    await _order(world, "reload")


async def replay(world, target, seconds):
    await _order(world, "dlq/replay")


async def pause(world, target, seconds):
    await _order(world, "pause", table="plain")
    await asyncio.sleep(seconds)
    await _order(world, "resume", table="plain")


async def _start_again(sidecar):
    """As a supervisor would. A start may fail, but only because its NATS was killed in the middle of it."""
    while True:
        seen = len(sidecar.output)
        try:
            return await sidecar.start(ready=False)
        except AssertionError:
            if "nats-server did not start (exit status -9)" not in sidecar.output[seen:]:
                raise
        await sidecar.process.wait()


def _writes_rows(exchange):
    """Of the tables or of the dead letters."""
    return exchange.body_length > 0 and "insert_deduplication_token" in exchange.params


async def _nats_pid(world):
    def find():
        with contextlib.suppress(psutil.NoSuchProcess):
            return world.sidecar.nats_pid

    return await eventually(find)


async def _freeze(pid, seconds):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)  # which will not signal another process that has taken the id
        process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            process.send_signal(signal.SIGCONT)


async def _order(world, route, **params):
    """Gives an order until it is taken, as an operator would."""

    async def taken():
        with contextlib.suppress(aiohttp.ClientError):
            reply = await world.sidecar.ops("POST", route, **params)
            assert reply.status in (200, 202, 422, 503), (route, reply.status, reply.body)
            return reply.status < 300

    await eventually(taken, timeout=120)


def _breaking(how, *tables):
    return Fault(functools.partial(break_table, how), tables or tuple(TABLES))


FAULTS = {
    "kill sidecar": Fault(kill_sidecar, ("sidecar",)),
    "stop sidecar": Fault(stop_sidecar, ("sidecar",)),
    "freeze sidecar": Fault(freeze_sidecar, ("sidecar",)),
    "kill NATS": Fault(kill_nats, ("nats",), 2),
    "freeze NATS": Fault(freeze_nats, ("nats",)),
    "kill ClickHouse": Fault(kill_clickhouse, ("clickhouse",)),
    "freeze ClickHouse": Fault(freeze_clickhouse, ("clickhouse",)),
    "lose reply": Fault(lose_reply, ("proxy",), 3),
    "lose reply, kill sidecar": Fault(lose_reply_and_kill, ("sidecar",)),
    "table read-only": _breaking("read_only"),
    "too many parts": _breaking("too_many_parts"),
    "table missing": _breaking("missing", "plain", "partitioned", "quiet"),
    "view throws": _breaking("view"),
    "view's target read-only": _breaking("read_only", VIEW_TARGET),
    "shrink and grow a budget": Fault(shrink_budget, tuple(ROOMY), 2),
    "replay": Fault(replay, ("replays",), 2),
    "pause": Fault(pause, ("orders",)),
}
