"""What a chaos run takes place in: one ClickHouse or two replicas, some tables, and one sidecar or three."""

import asyncio
import collections
import contextlib
import itertools
import os
from datetime import UTC, datetime

import aiohttp
import psutil

from sidecar.embedded.nats import _safe_binary
from sidecar.testing import Database, OwnEngine, eventually, running
from tests.chaos.balancer import Balancer
from tests.chaos.disk import own_disk
from tests.chaos.layouts import TableLayout
from tests.chaos.nodes import RelayedCluster
from tests.chaos.replica_set import CLUSTER, REPLICAS, ReplicaSet
from tests.e2e.process import SidecarProcess
from tests.replicas import replicated_engine

DATABASE = "chaos"
TABLES = {
    "plain": "",
    "partitioned": "PARTITION BY n % 3",
    "viewed": "",
    "quiet": "",
    "fleeting": "",
    "deduped": "",
    "summed": "",
}
SUMMED = "summed"
"""A SummingMergeTree, in which a repeat shows as a sum of 2."""
WITH_WINDOW = ("quiet", "fleeting", "deduped")
"""On one server, the other tables are as ClickHouse makes them, and ignore a token."""
DEDUPED = "deduped"
"""The table whose writers send rows again with no idempotency key, and rely on `dedupe`."""
FLEETING = "fleeting"
"""The table whose lane is retired again and again, while a writer goes on."""
VIEW_TARGET = "viewed_copy"
TRANSFORMED, SECRET = "partitioned", "secret"
"""The table whose rows pass through the transform plugin, and the value that it must hide."""
CHANGING, TWIN, GROWING = "changing", "changing_twin", "growing"
"""The table that gets every kind of ALTER, the one it is exchanged with, and one that only gains columns."""
EVERY_TABLE = (*TABLES, VIEW_TARGET, CHANGING, TWIN, GROWING)
ROOMY = {"queue": {"max_bytes": "64MiB"}, "dead_letters": {"max_bytes": "64MiB"}}
STALLED_AFTER = 5
WITH_WORKER = "s1"
"""The sidecar that takes inserts in two processes."""

_COLUMNS = "n UInt64, v UInt8, s String, p String, at DateTime64(6), one UInt64 MATERIALIZED 1"
_VIEW_UUID = "00000000-0000-4000-8000-000000000001"
"""The same on both replicas, as ON CLUSTER makes it. On 24.8 it is part of the token that the target gets."""
_KEYS_HOLD = "2h"
"""Longer than any run."""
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
    def __init__(self, journal):
        self._journal = journal
        self.engine = None
        self.replicas = None
        """They take the engine's place."""
        self.database = None
        """On the engine, or on the first replica."""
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
async def open_world(directory, launcher, *, cluster=False, replicas=False):
    async with contextlib.AsyncExitStack() as stack:
        world = World(stack.enter_context((directory / "journal.log").open("w", 1)))
        url = await (_start_replicas if replicas else _start_engine)(world, directory / "clickhouse", stack)
        names = ["s1", "s2", "s3"] if cluster else ["s1"]
        if cluster:
            binary = _safe_binary(os.environ.get("SIDECAR_TEST_NATS_BINARY", ""))
            world.cluster = RelayedCluster(directory, binary, names)
            stack.push_async_callback(world.cluster.stop)
            await world.cluster.start()
        for name in names:
            balancer = await stack.enter_async_context(running(Balancer(url, name, world.note)))
            clickhouse = {"url": balancer.url, "name": "chaos", "database": DATABASE, "timeout": "4s"}
            sidecar = SidecarProcess(
                directory / name, launcher=launcher, server={"name": name}, clickhouse=clickhouse, **_SETTINGS
            )
            if cluster:
                sidecar.configure(
                    nats=world.cluster.settings("chaos") | {"url": world.cluster.urls_from(name)}
                )
            else:
                sidecar.configure(server={"data_dir": str(stack.enter_context(own_disk(directory / name)))})
            if replicas:
                sidecar.configure(plugins={"dlq-clickhouse": {"cluster": CLUSTER}})
            if name == WITH_WORKER:
                sidecar.configure(server={"workers": 2})
            stack.push_async_callback(sidecar.close)
            world.sidecars[name], world.balancers[name] = sidecar, balancer
        await asyncio.gather(*(sidecar.start() for sidecar in world.sidecars.values()))
        yield world


async def _start_engine(world, directory, stack):
    """Returns its URL."""
    world.engine = OwnEngine(directory)
    stack.push_async_callback(world.engine.kill)
    await world.engine.start()
    world.database = Database(world.engine.url, DATABASE)
    stack.push_async_callback(world.database.close)
    await _create_tables(world, world.database, _engine_of)
    return world.engine.url


def _engine_of(table, partitions):
    engine = "SummingMergeTree(one)" if table == SUMMED else "MergeTree"
    window = "SETTINGS non_replicated_deduplication_window = 1000" if table in WITH_WINDOW else ""
    return f"ENGINE = {engine} {partitions} ORDER BY n {window}"


async def _start_replicas(world, directory, stack):
    """Returns the balancer's URL. The tables have the default window."""
    world.replicas = ReplicaSet(directory, DATABASE)
    stack.push_async_callback(world.replicas.stop)
    await world.replicas.start()
    world.database = world.replicas.databases[REPLICAS[0]]

    def engine_of(table, partitions):
        return f"ENGINE = {replicated_engine(DATABASE, table)} {partitions} ORDER BY n"

    for database in world.replicas.databases.values():
        await _create_tables(world, database, engine_of)
    return world.replicas.url


async def _create_tables(world, database, engine_of):
    async def create(table, columns, partitions=""):
        await database.query(f"CREATE TABLE {table} ({columns}) {engine_of(table, partitions)}")

    await database.open()
    for table, partitions in TABLES.items():
        await create(table, f"{_COLUMNS}, CONSTRAINT small CHECK v < 200", partitions)
    await create(VIEW_TARGET, "n UInt64")
    await database.query(
        f"CREATE MATERIALIZED VIEW copier UUID '{_VIEW_UUID}' TO {VIEW_TARGET} AS SELECT n FROM viewed"
    )
    for table, layout in world.layouts.items():
        await create(table, layout)
