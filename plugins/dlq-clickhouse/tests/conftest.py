import pytest
from sidecar_dlq_clickhouse import Plugin

from sidecar.testing import eventually


@pytest.fixture
def start(start_sidecar):
    """Starts a sidecar with the store on, and `settings` as its own."""

    async def start(*, settings=None, also=None, **sections):
        plugins = {"dlq-clickhouse": settings or {}}
        return await start_sidecar(
            with_plugins={"dlq-clickhouse": Plugin, **(also or {})}, plugins=plugins, **sections
        )

    return start


@pytest.fixture
def stored(database):
    """What an operator's plain count sees; 0 before there is a table."""

    async def stored(table="sidecar_dead_letters"):
        [row] = await database.query(f"EXISTS TABLE {table}")
        return await database.count(table) if row["result"] else 0

    return stored


@pytest.fixture
def in_nats():
    """The bytes of dead letters that NATS holds."""

    async def in_nats(sidecar):
        await sidecar.app.context.namespace.survey()
        return sum(lane.dead.held for lane in sidecar.app.context.namespace.existing("default"))

    return in_nats


@pytest.fixture
def drained(stored, in_nats):
    """Waits until the table has this many letters and NATS has none."""

    async def drained(sidecar, letters):
        await eventually(stored, letters)
        await eventually(lambda: in_nats(sidecar), 0)

    return drained
