"""Tries each new shape with an insert of no rows, so that a typo is refused and not queued."""

import asyncio
import time

from cachetools import FIFOCache, TTLCache
from msgspec.structs import replace

from sidecar.api.context import Context
from sidecar.api.protocol import patience
from sidecar.api.protocol.plan import PassThrough
from sidecar.clickhouse import codes
from sidecar.clickhouse.inserts import Inserter
from sidecar.formats import get_format
from sidecar.formats.compression import compress
from sidecar.model import Failure, Kind, LaneKey, Shape
from sidecar.tasks import Tasks
from sidecar.tenants import Tenant

_RETRY_SECONDS = 2
_MAX_SHAPES = 8192
_MAX_UNDER_WAY = 64

_Subject = tuple[LaneKey, Shape]


class ShapeProbe:
    def __init__(self, context: Context, tasks: Tasks) -> None:
        self.passed: FIFOCache[_Subject, bool] = FIFOCache(_MAX_SHAPES)
        self._context = context
        self._tasks = tasks
        self._under_way: dict[_Subject, tuple[asyncio.Task[bool], float]] = {}
        self._undecided: TTLCache[_Subject, bool] = TTLCache(_MAX_SHAPES, _RETRY_SECONDS)
        """Shapes whose probe just met an outage or a failing table. They are buffered until the next."""

    async def require(self, tenant: Tenant, key: LaneKey, shape: Shape) -> None:
        """Raises `PassThrough` if ClickHouse refuses the statement, so that it can tell the client why."""
        subject, now = (key, replace(shape, token="")), time.monotonic()
        if subject in self.passed or subject in self._undecided:
            return
        if subject not in self._under_way:
            if len(self._under_way) >= _MAX_UNDER_WAY and self._is_hung(now):
                return
            self._under_way[subject] = self._tasks.spawn(self._try(tenant, subject), "try a shape"), now
        probe, began = self._under_way[subject]
        if (left := began + patience.SECONDS - now) > 0:
            await asyncio.wait([probe], timeout=left)
        if probe.done() and not probe.result():
            raise PassThrough("refused")

    def _is_hung(self, now: float) -> bool:
        _, oldest = next(iter(self._under_way.values()))
        return now > oldest + patience.SECONDS

    async def _try(self, tenant: Tenant, subject: _Subject) -> bool:
        key, shape = subject
        try:
            failure = await _probe(
                Inserter(tenant.client, key.table, self._context.tenants.table(key).settings), shape
            )
        finally:
            del self._under_way[subject]
        if not failure:
            self.passed[subject] = True
        elif is_typo(failure, has_taken_rows=self._context.intake.has_taken_rows(key)):
            return False
        else:
            self._undecided[subject] = True
        return True


def is_typo(failure: Failure, *, has_taken_rows: bool) -> bool:
    """Whether waiting would not help."""
    if failure.code in codes.MISSING | codes.GRANT:
        return not has_taken_rows
    passing = failure.kind in (Kind.SERVER, Kind.VIEW, Kind.TOO_BIG) or failure.code in codes.UNWRITABLE
    return bool(failure.code) and not passing


async def _probe(inserter: Inserter, shape: Shape) -> Failure | None:
    if shape.header:
        return await inserter.insert(shape, compress(shape.header), "")
    failure = await inserter.probe(shape)
    if failure and failure.code not in codes.NO_SUCH_FORMAT and not get_format(shape.format).merges:
        return await inserter.probe(replace(shape, format="JSONEachRow"))  # Parquet refuses an empty body
    return failure
