"""What each table looks like and has looked like: learned from ClickHouse, and kept in NATS."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import asdict, replace

from sidecar.clickhouse.describe import Definition, describe
from sidecar.clickhouse.pipeline import UNSEEN
from sidecar.jetstream.errors import Conflict, NatsAway, TooLarge, UnknownFormat
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.stream import lane_id
from sidecar.model import ClickHouseError, Column, Failure, Kind, LaneKey, own_fault
from sidecar.schema.checker import Checker
from sidecar.schema.options import Options
from sidecar.tasks import Tasks, wait_for_event
from sidecar.tenants import Tenants

log = structlog.get_logger()

REFRESH_SECONDS = 60
"""How long the server's settings are trusted. A table's views are followed again six times as often."""
CONFIRM_SECONDS = 2
"""A table is looked at within this time of taking a row, and a failed look is made again as soon."""
CURRENT_SECONDS = 3
"""Rows are refused or rewritten only by a definition that was seen this recently."""
MAX_VERSIONS = 16

_SPACING_SECONDS = 0.1
"""The least time between two looks at one table, however many requests ask for one."""
_MAX_WITHOUT_LANE = 4096


class Version(Struct, frozen=True):
    """A table had these columns from `since` through `until` at least. What it had around that is unknown."""

    columns: tuple[Column, ...]
    since: float
    until: float


class _CatalogRecord(Definition, frozen=True):
    """The `catalog.ID` record. This is a stored format: see docs/storage.md."""

    versions: tuple[Version, ...] = ()


def observed(versions: tuple[Version, ...], seen: Version) -> tuple[Version, ...]:
    """The history after a look that began at `seen.until` and ended at `seen.since`."""
    if not versions:
        return (replace(seen, since=0),)  # rows from before the first look can only be read as it is now
    *earlier, last = versions
    if last.columns == seen.columns:
        return (*earlier, replace(last, until=max(last.until, seen.until)))
    return (*versions, seen)[-MAX_VERSIONS:]


@dataclass
class Known:
    """What is known of a table. Its times are by the monotonic clock."""

    definition: Definition | None = None
    """The last that was seen, even if the table has gone since."""
    versions: tuple[Version, ...] = ()
    """Oldest first."""
    failure: Failure | None = None
    """Why the last look failed, if it did."""
    saved: _CatalogRecord | None = None
    began: float = -math.inf
    """When the last look began, finished or not."""
    looked: float = -math.inf
    """When the last finished look began."""
    looked_fully: float = -math.inf
    due: float = math.inf
    """When the next look is to begin."""
    looking: asyncio.Task[None] | None = None
    sooner: asyncio.Event = field(default_factory=asyncio.Event)
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    checker: Callable[[Options], Checker | None] = lambda options: None
    """Gives the checker for the table as last seen. It is safe in any thread."""

    def learn(self, definition: Definition) -> None:
        old, self.definition = self.definition, definition
        if not old or (old.columns, old.timezone) != (definition.columns, definition.timezone):
            make = functools.partial(Checker, definition.columns, timezone=definition.timezone)
            self.checker = functools.lru_cache(16)(make)

    @property
    def is_current(self) -> bool:
        return not self.failure and time.monotonic() - self.looked < CURRENT_SECONDS


class Catalog:
    def __init__(self, namespace: Namespace, tenants: Tenants) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._known: dict[LaneKey, Known] = {}
        self._without_lane: LRUCache[LaneKey, Known] = LRUCache(_MAX_WITHOUT_LANE)
        """Kept apart, so that names that were never tables cannot pile up."""
        self._tasks = Tasks()

    def peek(self, key: LaneKey) -> Known:
        """What is known, at once. A look follows within `CONFIRM_SECONDS`, so call it when rows come."""
        if (known := self._known.get(key)) is None:
            known = self._without_lane.pop(key, None) or Known()
            lane = self._namespace.lanes.get(key)
            (self._known if lane and lane.exists else self._without_lane)[key] = known
        if known.due == math.inf:
            self._schedule(key, known, CONFIRM_SECONDS)
        return known

    async def look(self, key: LaneKey, *, patience: float | None = None, at_once: bool = False) -> Known:
        """What is known after a look that began after this call, or once `patience` has run out."""
        asked, known = time.monotonic(), self.peek(key)
        self._schedule(key, known, 0 if at_once else _SPACING_SECONDS)
        await _until_looked(known, asked, patience)
        return known

    async def settle(self, key: LaneKey, patience: float) -> Known:
        """What is known, after waiting for a look if the last is not recent and ClickHouse did answer it.

        All callers share `patience` from the start of that look, so a hung server delays only the first.
        """
        known, now = self.peek(key), time.monotonic()
        if not (known.is_current or known.failure):
            started = known.began if known.began > known.looked else now
            await _until_looked(known, started, started + patience - now)
        return known

    def forget(self, key: LaneKey) -> None:
        self._known.pop(key, None)
        self._without_lane.pop(key, None)

    async def stop(self) -> None:
        await self._tasks.stop()

    def _schedule(self, key: LaneKey, known: Known, spacing: float) -> None:
        """Has a look begin once `spacing` has passed since the last began."""
        known.due = min(known.due, known.began + spacing)
        known.sooner.set()
        if not known.looking or known.looking.done():
            known.looking = self._tasks.spawn(self._look_when_due(key, known), f"describe {key.table}")

    async def _look_when_due(self, key: LaneKey, known: Known) -> None:
        while known.due < math.inf:
            while (left := known.due - time.monotonic()) > 0:
                await wait_for_event(known.sooner, left)
            known.due, known.began = math.inf, time.monotonic()
            try:
                await self._look(key, known)
            except Exception as error:
                log.exception("describing a table met a fault", table=str(key.table))
                known.failure = Failure(Kind.TABLE, 0, own_fault(error))
            known.looked = known.began
            known.finished.set()
            known.finished = asyncio.Event()

    async def _look(self, key: LaneKey, known: Known) -> None:
        name = f"catalog.{lane_id(self._namespace.name, key)}"
        others_may_know_more = len(self._namespace.members.alive) > 1 and known.began - known.looked > 5
        if not known.definition or others_may_know_more:
            await self._load(name, known)
        old, began = known.definition, time.time()
        trusted = REFRESH_SECONDS / (6 if old and old.pipeline.children else 1)
        fully = bool(known.failure) or known.began - known.looked_fully > trusted
        try:
            if not (tenant := self._tenants.by_name.get(key.tenant)):
                raise ClickHouseError(Failure(Kind.TABLE, 0, f"tenant {key.tenant} is no longer configured"))
            definition = await describe(tenant.client, key.table, None if fully else old)
        except ClickHouseError as error:
            # Only ClickHouse's own word can be held against the table.
            known.failure = error.failure if error.failure.code else replace(error.failure, kind=Kind.SERVER)
            return
        seen, lane = Version(definition.columns, time.time(), began), self._namespace.lanes.get(key)
        if definition is not old:
            known.looked_fully = known.began
        # How long a version has lasted matters to others only while rows wait for long.
        is_news = not known.saved or _stored(definition, known.saved.versions) != known.saved
        revision = await self._load(name, known) if is_news or (lane and not lane.delivering) else None
        known.learn(definition)
        known.failure, known.versions = None, observed(known.versions, seen)
        if revision is not None:
            with contextlib.suppress(NatsAway, Conflict, TooLarge):
                await self._namespace.state.put(name, record := _stored(definition, known.versions), revision)
                known.saved = record

    async def _load(self, name: str, known: Known) -> int | None:
        """Takes up what NATS holds, if that knows of a later version. Returns its revision."""
        try:
            record, revision = await self._namespace.state.get(name, _CatalogRecord)
        except (NatsAway, UnknownFormat):
            return None
        if record:
            versions = record.versions or (Version(record.columns, 0, 0),)
            if not known.versions or versions[-1].since > known.versions[-1].since:
                known.versions = versions
            if not known.definition:
                known.learn(record)
                known.saved = record
        return revision


def _stored(definition: Definition, versions: tuple[Version, ...]) -> _CatalogRecord:
    return replace(_CatalogRecord(**asdict(definition)), pipeline=UNSEEN, versions=versions)


async def _until_looked(known: Known, since: float, patience: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience):
            while known.looked < since:
                await known.finished.wait()
