"""The faults of two replicas behind a balancer. They take the place of those that strike one ClickHouse."""

import asyncio
import contextlib
from functools import partial

from sidecar.model import ClickHouseError
from sidecar.testing import eventually
from tests.chaos.faults import InjectedFault, freeze
from tests.chaos.layouts import TableLayout
from tests.chaos.migrations import after_a_look, has_rows_after
from tests.chaos.replica_set import REPLICAS
from tests.chaos.world import CHANGING, GROWING, VIEW_TARGET

_ZOOKEEPER = "zookeeper"
_BUSY_TABLES = ("plain", "partitioned", "viewed")


async def kill_replica(world, name, seconds, rng):
    await world.replicas.servers[name].kill()
    await asyncio.sleep(seconds)
    async with world.busy[_ZOOKEEPER]:  # a server may not start without it
        await world.replicas.servers[name].start()


async def freeze_replica(world, name, seconds, rng):
    await freeze(world.replicas.servers[name].pid, seconds)


async def lag_in_rows(world, name, seconds, rng):
    database = world.replicas.databases[name]
    await database.query("SYSTEM STOP FETCHES")
    await asyncio.sleep(1 + seconds)
    await database.query("SYSTEM START FETCHES")


async def make_read_only(world, name, seconds, rng):
    """It loses ZooKeeper and goes on answering, so the balancer goes on sending it inserts."""
    link = world.replicas.keeper_links[name]
    link.cut()
    await eventually(lambda: world.replicas.is_read_only(name))
    await asyncio.sleep(2 + seconds)
    link.heal()


async def freeze_zookeeper(world, target, seconds, rng):
    """For up to twice the usual time, so that sessions often end and commits are left in doubt."""
    await freeze(world.replicas.zookeeper.process.pid, seconds * rng.choice((1, 2)))


async def kill_zookeeper(world, target, seconds, rng):
    await world.replicas.zookeeper.stop()
    await asyncio.sleep(seconds)
    await world.replicas.zookeeper.start()


async def break_table_on_one(how, tables, world, name, seconds, rng):
    database, table = world.replicas.databases[name], rng.choice(tables)
    await _once_writable(partial(database.break_table, table, how))
    await asyncio.sleep(1 + seconds)
    await _once_writable(partial(database.heal, table))


async def lag_an_alter(change, world, table, seconds, rng):
    """Writers use the new columns, while half of the looks and inserts reach a replica that lacks them."""
    replicas = world.replicas
    leading, lagging = rng.sample(REPLICAS, 2)
    clause, layout = change(world.layouts[table], rng, next(world.numbers))
    async with contextlib.AsyncExitStack() as stack:
        for target in (*REPLICAS, _ZOOKEEPER):  # so that the ALTER is not left in doubt
            await stack.enter_async_context(world.busy[target])
        await replicas.in_step(table)
        await replicas.databases[lagging].query(f"SYSTEM STOP REPLICATION QUEUES {table}")
        # No sidecar can know of a change that no replica has shown it.
        with replicas.leading_to(leading):
            async with world.layout_holds[table], after_a_look(world, table):
                await replicas.databases[leading].query(f"ALTER TABLE {table} {clause}", alter_sync=1)
                world.layouts[table] = layout
            world.note(f"ALTER TABLE {table} {clause}, which {lagging} lags")
            since = next(world.numbers)
            await eventually(lambda: has_rows_after(replicas.databases[leading], table, since), timeout=300)
        await asyncio.sleep(3 + seconds)
        await replicas.databases[lagging].query(f"SYSTEM START REPLICATION QUEUES {table}")
        await replicas.in_step(table)


async def _once_writable(change):
    """A replica that has lost ZooKeeper refuses even a change of its own settings."""

    async def refusal():
        try:
            await change()
        except ClickHouseError as error:
            await asyncio.sleep(0.5)
            return str(error)
        return ""

    await eventually(refusal, "", timeout=180)


def _breaking(how, *tables):
    return InjectedFault(partial(break_table_on_one, how, tables), REPLICAS)


REPLICA_FAULTS = {
    "kill a replica": InjectedFault(kill_replica, REPLICAS, 2),
    "freeze a replica": InjectedFault(freeze_replica, REPLICAS),
    "a replica lags in rows": InjectedFault(lag_in_rows, REPLICAS),
    "a replica is read-only": InjectedFault(make_read_only, REPLICAS, 2),
    "freeze ZooKeeper": InjectedFault(freeze_zookeeper, (_ZOOKEEPER,), 2),
    "kill ZooKeeper": InjectedFault(kill_zookeeper, (_ZOOKEEPER,)),
    "too many parts on a replica": _breaking("too_many_parts", *_BUSY_TABLES, VIEW_TARGET),
    "a replica lacks a table": _breaking("missing", "plain", "partitioned"),
    "a view throws on a replica": _breaking("view", *_BUSY_TABLES),
    "a replica lags an added column": InjectedFault(partial(lag_an_alter, TableLayout.add), (GROWING,)),
    "a replica lags a renamed column": InjectedFault(partial(lag_an_alter, TableLayout.rename), (CHANGING,)),
}
