"""What a chaos run takes place in: a ClickHouse, some tables, and one sidecar or three on a NATS cluster."""

import asyncio
import collections
import contextlib
import itertools
import os
from datetime import UTC, datetime

import aiohttp
import psutil

from sidecar.embedded import EmbeddedClickHouse
from sidecar.embedded.nats import _safe_binary
from sidecar.testing import Database, eventually, running
from sidecar.testing.ports import Port
from tests.chaos.balancer import Balancer
from tests.chaos.layouts import TableLayout
from tests.chaos.nodes import RelayedCluster
from tests.e2e.process import SidecarProcess

DATABASE = "chaos"
TABLES = {
    "plain": "",
    "partitioned": "PARTITION BY n % 3",
    "viewed": "",
    "quiet": "",
    "fleeting": "",
    "deduped": "",
}
DEDUPED = "deduped"
"""The table whose writers send rows again with no idempotency key, and rely on `dedupe`."""
FLEETING = "fleeting"
"""The table whose lane is retired again and again, while a writer goes on."""
VIEW_TARGET = "viewed_copy"
TRANSFORMED, SECRET = "partitioned", "secret"
"""The table whose rows pass through the transform plugin, and the value that it must hide."""
CHANGING, TWIN, GROWING = "changing", "changing_twin", "growing"
"""The table that gets every kind of ALTER, the one it is exchanged with, and one that only gains columns."""
ROOMY = {"queue": {"max_bytes": "64MiB"}, "dead_letters": {"max_bytes": "64MiB"}}
STALLED_AFTER = 5
WITH_WORKER = "s1"
"""The sidecar that takes inserts in two processes."""

_COLUMNS = "n UInt64, v UInt8, s String, p String, at DateTime64(6)"
# Longer than any run, since the promise of no repeats holds only within these two windows.
_ENGINE = "ENGINE = MergeTree {} ORDER BY n SETTINGS non_replicated_deduplication_window = 100000"
_KEYS_HOLD = "1h"
# The stamp makes each retry of a request differ from the last, which must not defeat its key.
_TRANSFORM = {"tables": {TRANSFORMED: {"mask": ["p"], "stamp": "at"}}}
_SETTINGS = {
    "batch": {"max_wait": "500ms", "stalled_after": f"{STALLED_AFTER}s"},
    "backoff": {"initial": "100ms", "max": "400ms"},
    "plugins": {"parking": {"after": "500ms"}, "alerts": {"window": "5s"}, "transform": _TRANSFORM},
    "tables": {
        TRANSFORMED: {"plugins": ["transform"]},
        DEDUPED: {"dedupe": {"key": "n", "window": _KEYS_HOLD}},
    },
    "queue": ROOMY["queue"] | {"idempotency_window": _KEYS_HOLD},
    "dead_letters": ROOMY["dead_letters"],
}


class World:
    def __init__(self, engine, engine_directory, database, journal):
        self.engine, self.engine_directory = engine, engine_directory
        self.database, self._journal = database, journal
        self.sidecars, self.balancers = {}, {}
        """Both by the sidecar's name."""
        self.cluster = None
        self.layouts = dict.fromkeys((CHANGING, TWIN, GROWING), TableLayout())
        self.numbers = itertools.count()
        """For rows, and for whatever else needs a number that is used once."""
        self.busy = collections.defaultdict(asyncio.Lock)
        """By target: held by the fault that is striking it."""
        self.engine_up = asyncio.Lock()
        """Held while ClickHouse is down, and by our own DDL, which must not be left in doubt."""
        self.layout_holds = collections.defaultdict(asyncio.Lock)
        """By table: held by a request until it is answered, so that no client sends rows of an old layout."""
        self.retirements = 0
        self._turn = itertools.count()

    def note(self, line):
        """For whoever has to explain a failure: requests, inserts and faults, in one order."""
        print(f"{datetime.now(UTC):%H:%M:%S.%f}"[:-3], line, file=self._journal)

    def next_sidecar(self):
        """Each in turn, whether it is up or not."""
        return list(self.sidecars.values())[next(self._turn) % len(self.sidecars)]

    @property
    def worker(self):
        """The second process of `WITH_WORKER`; None while there is none."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.sidecars[WITH_WORKER].pid).children()
            return next((child for child in children if "sidecar.cli.worker" in child.cmdline()), None)
        return None

    async def order(self, route, *, at=None, **params):
        """Gives an order until it is taken, as an operator would."""

        async def taken():
            with contextlib.suppress(aiohttp.ClientError):
                reply = await (at or self.next_sidecar()).ops("POST", route, **params)
                assert reply.status in (200, 202, 422, 503), (route, reply.status, reply.body)
                return reply.status < 300

        await eventually(taken, timeout=180)


@contextlib.asynccontextmanager
async def open_world(directory, launcher, *, cluster=False):
    async with contextlib.AsyncExitStack() as stack:
        stack.callback((port := Port()).release)
        engine = EmbeddedClickHouse(directory / "clickhouse", port=port.number)
        stack.push_async_callback(engine.kill)
        await engine.start()
        database = Database(engine.url, DATABASE)
        stack.push_async_callback(database.close)
        journal = stack.enter_context((directory / "journal.log").open("w", 1))
        world = World(engine, directory / "clickhouse", database, journal)
        await _create_tables(world)
        names = ["s1", "s2", "s3"] if cluster else ["s1"]
        if cluster:
            binary = _safe_binary(os.environ.get("SIDECAR_TEST_NATS_BINARY", ""))
            world.cluster = RelayedCluster(directory, binary, names)
            stack.push_async_callback(world.cluster.stop)
            await world.cluster.start()
        for name in names:
            balancer = await stack.enter_async_context(running(Balancer(engine.url, name, world.note)))
            clickhouse = {"url": balancer.url, "name": "chaos", "database": DATABASE, "timeout": "4s"}
            sidecar = SidecarProcess(
                directory / name, launcher=launcher, server={"name": name}, clickhouse=clickhouse, **_SETTINGS
            )
            if cluster:
                sidecar.configure(
                    nats=world.cluster.settings("chaos") | {"url": world.cluster.urls_from(name)}
                )
            if name == WITH_WORKER:
                sidecar.configure(server={"workers": 2})
            stack.push_async_callback(sidecar.close)
            world.sidecars[name], world.balancers[name] = sidecar, balancer
        await asyncio.gather(*(sidecar.start() for sidecar in world.sidecars.values()))
        yield world


async def _create_tables(world):
    database = world.database
    await database.open()
    for table, partitions in TABLES.items():
        await database.query(
            f"CREATE TABLE {table} ({_COLUMNS}, CONSTRAINT small CHECK v < 200) {_ENGINE.format(partitions)}"
        )
    await database.query(f"CREATE TABLE {VIEW_TARGET} (n UInt64) {_ENGINE.format('')}")
    await database.query(f"CREATE MATERIALIZED VIEW copier TO {VIEW_TARGET} AS SELECT n FROM viewed")
    for table, layout in world.layouts.items():
        await database.query(f"CREATE TABLE {table} ({layout}) {_ENGINE.format('')}")
