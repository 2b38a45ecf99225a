"""Tries each new shape with an insert of no rows, so that a typo is refused and not queued."""

import asyncio
import time

from cachetools import FIFOCache, TTLCache
from msgspec.structs import replace

from sidecar.api.context import Context
from sidecar.api.protocol import patience
from sidecar.api.protocol.plan import PassThrough
from sidecar.catalog import CachedSchema
from sidecar.clickhouse import codes
from sidecar.clickhouse.inserts import Inserter
from sidecar.formats.compression import compress
from sidecar.formats.registry import get_format
from sidecar.model import Failure, Kind, LaneKey, Shape
from sidecar.tasks import Tasks
from sidecar.tenants import Tenant

_RETRY_SECONDS = 2
_MAX_SHAPES = 8192
_MAX_UNDER_WAY = 64

_Subject = tuple[LaneKey, Shape]


class ShapeProbe:
    def __init__(self, context: Context, tasks: Tasks) -> None:
        self._passed: FIFOCache[_Subject, float] = FIFOCache(_MAX_SHAPES)
        """Each with the version of its table that it passed under."""
        self._context = context
        self._tasks = tasks
        self._missing: FIFOCache[LaneKey, bool] = FIFOCache(_MAX_SHAPES)
        """Tables that the last probe did not find. Their inserts are not buffered while the next is slow."""
        self._under_way: dict[_Subject, tuple[asyncio.Task[bool], float]] = {}
        self._undecided: TTLCache[_Subject, bool] = TTLCache(_MAX_SHAPES, _RETRY_SECONDS)
        """Shapes whose probe just met an outage or a failing table. They are buffered until the next."""

    def has_passed(self, key: LaneKey, shape: Shape, table: CachedSchema) -> bool:
        """False again once the table's columns have changed."""
        try:
            return self._passed[key, shape] == _version(table)
        except KeyError:  # the cache's `get` would take three calls
            return False

    async def require(self, tenant: Tenant, key: LaneKey, shape: Shape, table: CachedSchema) -> None:
        """Raises `PassThrough` if ClickHouse refuses the statement, so that it can tell the client why."""
        subject, now = (key, replace(shape, token="")), time.monotonic()
        if self.has_passed(*subject, table) or subject in self._undecided:
            return
        if subject not in self._under_way:
            if len(self._under_way) >= _MAX_UNDER_WAY and self._is_hung(now):
                return
            trying = self._try(tenant, subject, _version(table))
            self._under_way[subject] = self._tasks.spawn(trying, "try a shape"), now
        probe, began = self._under_way[subject]
        if (left := began + patience.SECONDS - now) > 0:
            await asyncio.wait([probe], timeout=left)
        if not (probe.result() if probe.done() else key not in self._missing):
            raise PassThrough("refused")

    def _is_hung(self, now: float) -> bool:
        _, oldest = next(iter(self._under_way.values()))
        return now > oldest + patience.SECONDS

    async def _try(self, tenant: Tenant, subject: _Subject, version: float) -> bool:
        """Whether inserts of this shape are to be buffered."""
        key, shape = subject
        try:
            failure = await try_shape(
                Inserter(tenant.client, key.table, self._context.tenants.table(key).settings), shape
            )
            absent = bool(failure and failure.code in codes.MISSING | codes.GRANT)
            misspelt = absent and not await self._context.intake.tables.is_in_use(key)
        finally:
            del self._under_way[subject]
        if misspelt:
            self._missing[key] = True
            return False
        self._missing.pop(key, None)
        if not failure:
            self._passed[subject] = version
        elif absent or _may_heal(failure):
            self._undecided[subject] = True
        else:
            return False
        return True


def _version(table: CachedSchema) -> float:
    return table.versions[-1].since if table.versions else 0


def _may_heal(failure: Failure) -> bool:
    return (
        not failure.code
        or failure.kind in (Kind.SERVER, Kind.VIEW, Kind.TOO_BIG)
        or failure.code in codes.UNWRITABLE
    )


async def try_shape(inserter: Inserter, shape: Shape) -> Failure | None:
    if shape.header:
        return await inserter.insert(shape, compress(shape.header), "")
    failure = await inserter.probe(shape)
    if failure and failure.code not in codes.NO_SUCH_FORMAT and not get_format(shape.format).merges:
        return await inserter.probe(replace(shape, format="JSONEachRow"))  # Parquet refuses an empty body
    return failure
