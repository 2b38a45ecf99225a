"""What a chaos run takes place in: a ClickHouse, a proxy before it, a sidecar process and some tables."""

import asyncio
import contextlib

import aiohttp

from sidecar.embedded import EmbeddedClickHouse
from sidecar.testing import Database, Proxy
from sidecar.testing.ports import Port
from tests.e2e.process import SidecarProcess

DATABASE = "chaos"
TABLES = {"plain": "", "partitioned": "PARTITION BY n % 3", "viewed": "", "quiet": ""}
VIEW_TARGET = "viewed_copy"
TRANSFORMED, SECRET = "partitioned", "secret"
"""The table whose rows pass through the transform plugin, and the value that it must hide."""
ROOMY = {"queue": {"max_bytes": "64MiB"}, "dead_letters": {"max_bytes": "64MiB"}}

_COLUMNS = "n UInt64, v UInt8, s String, p String, at DateTime64(6)"
# Longer than any run, since the promise of no repeats holds only within these two windows.
_ENGINE = "ENGINE = MergeTree {} ORDER BY n SETTINGS non_replicated_deduplication_window = 100000"
_KEYS_HOLD = "1h"
# The stamp makes each retry of a request differ from the last, which must not defeat its key.
_TRANSFORM = {"tables": {TRANSFORMED: {"mask": ["p"], "stamp": "at"}}}


class World:
    def __init__(self, engine, proxy, database, sidecar):
        self.engine, self.proxy, self.database, self.sidecar = engine, proxy, database, sidecar
        self.engine_up = asyncio.Lock()
        """Held while ClickHouse is down, and by our own DDL, which must not be left in doubt."""
        self._parked = {}

    @property
    def rows_parked(self):
        """At least: a counter dies with its process, so this is the sum of what each was last seen at."""
        return int(sum(self._parked.values()))

    async def watch_parking(self):
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                pid = self.sidecar.pid
                parked = await self.sidecar.metric("sidecar_rows_parked_total")
                self._parked[pid] = max(parked, self._parked.get(pid, 0))
            await asyncio.sleep(0.5)


@contextlib.asynccontextmanager
async def open_world(directory, launcher):
    async with contextlib.AsyncExitStack() as stack:
        stack.callback((port := Port()).release)
        engine = EmbeddedClickHouse(directory / "clickhouse", port=port.number)
        stack.push_async_callback(engine.kill)
        await engine.start()
        proxy, database = Proxy(engine.url), Database(engine.url, DATABASE)
        stack.push_async_callback(database.close)
        stack.push_async_callback(proxy.stop)
        await proxy.start()
        await _create_tables(database)
        sidecar = SidecarProcess(
            directory / "sidecar",
            launcher=launcher,
            clickhouse={"url": proxy.url, "database": database.name, "timeout": "4s"},
            batch={"max_wait": "200ms"},
            backoff={"initial": "100ms", "max": "400ms"},
            plugins={"parking": {"after": "500ms"}, "alerts": {"window": "5s"}, "transform": _TRANSFORM},
            tables={TRANSFORMED: {"plugins": ["transform"]}},
            queue=ROOMY["queue"] | {"idempotency_window": _KEYS_HOLD},
            dead_letters=ROOMY["dead_letters"],
        )
        yield World(engine, proxy, database, await stack.enter_async_context(sidecar))


async def _create_tables(database):
    await database.open()
    for table, partitions in TABLES.items():
        await database.query(
            f"CREATE TABLE {table} ({_COLUMNS}, CONSTRAINT small CHECK v < 200) {_ENGINE.format(partitions)}"
        )
    await database.query(f"CREATE TABLE {VIEW_TARGET} (n UInt64) {_ENGINE.format('')}")
    await database.query(f"CREATE MATERIALIZED VIEW copier TO {VIEW_TARGET} AS SELECT n FROM viewed")
