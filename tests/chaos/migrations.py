"""Changes of a table as faults: through a sidecar or around it, while the sidecars hold its rows or not."""

import asyncio
import contextlib

import aiohttp

from sidecar.model import ClickHouseError
from sidecar.testing import eventually
from tests.chaos.world import CHANGING, DATABASE, TWIN


async def alter(change, world, table, seconds, rng):
    """`change` is a method of `TableLayout`."""
    clause, layout = change(world.layouts[table], rng, next(world.numbers))
    await _migrate(world, table, f"ALTER TABLE {DATABASE}.{table} {clause}", {table: layout}, seconds, rng)


async def exchange(world, table, seconds, rng):
    layouts = {table: world.layouts[TWIN], TWIN: world.layouts[table]}
    statement = f"EXCHANGE TABLES {DATABASE}.{table} AND {DATABASE}.{TWIN}"
    await _migrate(world, table, statement, layouts, seconds, rng)


async def _migrate(world, table, statement, layouts, seconds, rng):
    hold = rng.choice((_flowing, _flowing, _paused, _parked))
    name = rng.choice(list(world.sidecars)) if hold is _flowing and rng.random() < 0.7 else None
    async with hold(world, table):
        await asyncio.sleep(min(seconds, 2))
        async with world.layout_holds[table]:
            if not (name and await _through_sidecar(world, name, table, statement)):
                name = None
                async with world.engine_up, after_a_look(world, table):
                    await world.database.query(statement)
            world.layouts |= layouts
        world.note(f"{statement}, {hold.__name__[1:]}, through {name or 'no sidecar'}")
        await asyncio.sleep(rng.uniform(0, 0.5))
    # Two changes between two looks count as one, which is a documented window. So this one must be seen.
    since = next(world.numbers)
    await eventually(lambda: has_rows_after(world.database, table, since), timeout=300)


async def _through_sidecar(world, name, table, statement):
    """False if the sidecar refused it, or could not pass it on."""
    sidecar = world.sidecars[name]
    async with world.busy[name], world.engine_up:  # so that it is answered, and never made later
        world.balancers[name].around_ddl = lambda: after_a_look(world, table)
        with contextlib.suppress(aiohttp.ClientConnectorError):
            reply = await sidecar.request("POST", sidecar.url, data=statement)
            assert reply.status in (200, 503), (statement, reply.status, reply.body)
            return reply.status == 200
    return False


@contextlib.asynccontextmanager
async def after_a_look(world, table):
    """Has a change come between a sidecar's look at the table and its insert, if one is about to be sent."""
    balancers = world.balancers.values()
    async with contextlib.AsyncExitStack() as stack:
        for balancer in balancers:
            await stack.enter_async_context(balancer.holding_inserts(table))
        with contextlib.suppress(AssertionError):
            await eventually(lambda: any(table in balancer.held for balancer in balancers), timeout=1)
            world.note(f"an insert into {table} is held until its table has changed")
        yield


async def has_rows_after(database, table, number):
    await asyncio.sleep(0.3)  # A query costs more than `eventually` reckons with.
    with contextlib.suppress(ClickHouseError):
        return await database.query(f"SELECT n FROM {table} WHERE n > {number} LIMIT 1")


@contextlib.asynccontextmanager
async def _flowing(world, table):
    yield


@contextlib.asynccontextmanager
async def _paused(world, table):
    await world.order("pause", table=table)
    yield
    await world.order("resume", table=table)


@contextlib.asynccontextmanager
async def _parked(world, table):
    async def allow_parts(most):
        async with world.engine_up:
            for each in (table, TWIN) if table == CHANGING else (table,):
                await world.database.query(
                    f"ALTER TABLE {each} MODIFY SETTING parts_to_throw_insert = {most}"
                )

    await allow_parts(0)
    await asyncio.sleep(1)
    yield
    await allow_parts(3000)
