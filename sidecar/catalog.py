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

from sidecar.clickhouse.describe import Definition, describe, refuse_older
from sidecar.clickhouse.looks import SharedLooks
from sidecar.clickhouse.pipeline import UNSEEN
from sidecar.clickhouse.snapshot import Snapshot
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
"""How long the server's settings are trusted. The tables of shards are read six times as often."""
CONFIRM_SECONDS = 2
"""A table is described within this time of taking a row. A failed refresh is repeated as soon."""
CURRENT_SECONDS = 3
"""Rows are refused or rewritten only by a definition that was seen this recently."""
MAX_VERSIONS = 16

_SPACING_SECONDS = 0.1
"""The least time between two refreshes of one table, however many requests ask for one."""
_MAX_WITHOUT_LANE = 4096
_TABLES_A_REFRESH = 200
"""With more tables, each is fully described less often, or that alone would keep ClickHouse busy."""


class Version(Struct, frozen=True):
    """A table had these columns from `since` through `until` at least. What it had around that is unknown."""

    columns: tuple[Column, ...]
    since: float
    until: float


class _CatalogRecord(Definition, frozen=True):
    """The `catalog.ID` record. This is a stored format: see docs/storage.md."""

    versions: tuple[Version, ...] = ()


def with_version(versions: tuple[Version, ...], seen: Version) -> tuple[Version, ...]:
    """The history after a refresh that began at `seen.until` and ended at `seen.since`."""
    if not versions:
        return (replace(seen, since=0),)  # rows from before the first refresh can only be read as it is now
    *earlier, last = versions
    if last.columns == seen.columns:
        return (*earlier, replace(last, until=max(last.until, seen.until)))
    return (*versions, seen)[-MAX_VERSIONS:]


@dataclass
class CachedSchema:
    """What ClickHouse last said of a table. The times are by the monotonic clock."""

    definition: Definition | None = None
    """The last that was seen, even if the table has gone since."""
    snapshot: Snapshot | None = None
    """Of the server that answered last."""
    versions: tuple[Version, ...] = ()
    """Oldest first."""
    failure: Failure | None = None
    """Why the last refresh failed, if it did."""
    saved: _CatalogRecord | None = None
    refresh_began_at: float = -math.inf
    """When the last refresh began, finished or not."""
    refreshed_at: float = -math.inf
    """When the last finished refresh began."""
    fully_refreshed_at: float = -math.inf
    refresh_due_at: float = math.inf
    """When the next refresh is to begin."""
    refresh_task: asyncio.Task[None] | None = None
    sooner: asyncio.Event = field(default_factory=asyncio.Event)
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    checker: Callable[[Options], Checker | None] = lambda options: None
    """Gives the checker for the table as last seen. It is safe in any thread."""

    def set_definition(self, definition: Definition) -> None:
        old, self.definition = self.definition, definition
        if not old or (old.columns, old.timezone) != (definition.columns, definition.timezone):
            make = functools.partial(Checker, definition.columns, timezone=definition.timezone)
            self.checker = functools.lru_cache(16)(make)

    @property
    def is_current(self) -> bool:
        return not self.failure and time.monotonic() - self.refreshed_at < CURRENT_SECONDS


class Catalog:
    def __init__(self, namespace: Namespace, tenants: Tenants) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._with_lane: dict[LaneKey, CachedSchema] = {}
        self._without_lane: LRUCache[LaneKey, CachedSchema] = LRUCache(_MAX_WITHOUT_LANE)
        """Kept apart, so that names that were never tables cannot pile up."""
        self._tasks = Tasks()
        self._looks = SharedLooks(self._tasks)

    def get_and_schedule_refresh(self, key: LaneKey) -> CachedSchema:
        """Returns at once. A refresh follows within `CONFIRM_SECONDS`, so call this when rows come."""
        if (cached := self._with_lane.get(key)) is None:
            cached = self._without_lane.pop(key, None) or CachedSchema()
            lane = self._namespace.lanes.get(key)
            (self._with_lane if lane and lane.exists else self._without_lane)[key] = cached
        if cached.refresh_due_at == math.inf:
            self._schedule(key, cached, CONFIRM_SECONDS)
        return cached

    async def refresh(
        self, key: LaneKey, *, patience: float | None = None, at_once: bool = False
    ) -> CachedSchema:
        """Waits for a refresh that begins after this call, for at most `patience` seconds."""
        asked, cached = time.monotonic(), self.get_and_schedule_refresh(key)
        self._schedule(key, cached, 0 if at_once else _SPACING_SECONDS)
        await _wait_for_refresh(cached, asked, patience)
        return cached

    async def refresh_if_stale(self, key: LaneKey, patience: float) -> CachedSchema:
        """Waits for a refresh, unless the last one is recent or has failed.

        All callers share `patience` from the start of that refresh, so a hung server delays only the first.
        """
        cached, now = self.get_and_schedule_refresh(key), time.monotonic()
        if not (cached.is_current or cached.failure):
            started = cached.refresh_began_at if cached.refresh_began_at > cached.refreshed_at else now
            await _wait_for_refresh(cached, started, started + patience - now)
        return cached

    async def has_described(self, key: LaneKey) -> bool:
        """Whether any process has begun a history of the table's columns, even if it has taken no row."""
        if key in self._with_lane or key in self._without_lane:
            return True
        stored = CachedSchema()
        await self._load(f"catalog.{lane_id(self._namespace.name, key)}", stored)
        return bool(stored.versions)

    def forget(self, key: LaneKey) -> None:
        self._with_lane.pop(key, None)
        self._without_lane.pop(key, None)

    async def stop(self) -> None:
        await self._tasks.stop()

    def _schedule(self, key: LaneKey, cached: CachedSchema, spacing: float) -> None:
        """Has a refresh begin once `spacing` has passed since the last began."""
        cached.refresh_due_at = min(cached.refresh_due_at, cached.refresh_began_at + spacing)
        cached.sooner.set()
        if not cached.refresh_task or cached.refresh_task.done():
            cached.refresh_task = self._tasks.spawn(
                self._refresh_when_due(key, cached), f"describe {key.table}"
            )

    async def _refresh_when_due(self, key: LaneKey, cached: CachedSchema) -> None:
        while cached.refresh_due_at < math.inf:
            while (left := cached.refresh_due_at - time.monotonic()) > 0:
                await wait_for_event(cached.sooner, left)
            cached.refresh_due_at, cached.refresh_began_at = math.inf, time.monotonic()
            try:
                await self._refresh(key, cached)
            except ClickHouseError as error:
                cached.failure = error.failure
                if not error.failure.code:  # only ClickHouse's own word can be held against the table
                    cached.failure = replace(error.failure, kind=Kind.SERVER)
            except Exception as error:
                log.exception("describing a table met a fault", table=str(key.table))
                cached.failure = Failure(Kind.TABLE, 0, own_fault(error))
            cached.refreshed_at = cached.refresh_began_at
            cached.finished.set()
            cached.finished = asyncio.Event()

    async def _refresh(self, key: LaneKey, cached: CachedSchema) -> None:
        """Raises `ClickHouseError`."""
        name = f"catalog.{lane_id(self._namespace.name, key)}"
        if self._others_may_know_more(cached):
            await self._load(name, cached)

        tenant = self._tenants.by_name.get(key.tenant)
        if not tenant:
            raise ClickHouseError(Failure(Kind.TABLE, 0, f"tenant {key.tenant} is no longer configured"))
        old, began = cached.definition, time.time()
        trusted = self._trusted_seconds(old)
        fully = bool(cached.failure) or cached.refresh_began_at - cached.fully_refreshed_at > trusted
        looks = None if fully else self._looks
        definition, cached.snapshot = await describe(tenant.client, key.table, old, looks)
        seen, lane = Version(definition.columns, time.time(), began), self._namespace.lanes.get(key)
        if definition is not old:
            cached.fully_refreshed_at = cached.refresh_began_at

        # How long a version has lasted matters to others only while rows wait for long.
        is_news = not cached.saved or _stored(definition, cached.saved.versions) != cached.saved
        revision = await self._load(name, cached) if is_news or (lane and not lane.delivering) else None
        if cached.definition:  # it may just have come from a sidecar that has reached a newer replica
            refuse_older(key.table, definition, cached.definition)
        cached.set_definition(definition)
        cached.failure, cached.versions = None, with_version(cached.versions, seen)
        if revision is not None:
            record = _stored(definition, cached.versions)
            with contextlib.suppress(NatsAway, Conflict, TooLarge):
                await self._namespace.state.put(name, record, revision)
                cached.saved = record

    def _trusted_seconds(self, definition: Definition | None) -> float:
        """How long one light query can stand for a full description, which takes six."""
        if definition and any(node.cluster for node in definition.pipeline.walk()):
            return REFRESH_SECONDS / 6
        return REFRESH_SECONDS * max(1, len(self._with_lane) / _TABLES_A_REFRESH)

    def _others_may_know_more(self, cached: CachedSchema) -> bool:
        """Where a replica can lag, another process may at any time have reached one that is further on."""
        if not cached.definition or cached.definition.can_lag:
            return True
        return len(self._namespace.members.alive) > 1 and cached.refresh_began_at - cached.refreshed_at > 5

    async def _load(self, name: str, cached: CachedSchema) -> int | None:
        """Takes up what NATS holds, if that knows of a later version. Returns its revision."""
        try:
            record, revision = await self._namespace.state.get(name, _CatalogRecord)
        except (NatsAway, UnknownFormat):
            return None
        if record:
            versions = record.versions or (Version(record.columns, 0, 0),)
            is_later = not cached.versions or versions[-1].since > cached.versions[-1].since
            if is_later:
                cached.versions = versions
            if not cached.definition or (is_later and record.columns != cached.definition.columns):
                cached.set_definition(record)
                cached.saved = record
        return revision


def _stored(definition: Definition, versions: tuple[Version, ...]) -> _CatalogRecord:
    return replace(_CatalogRecord(**asdict(definition)), pipeline=UNSEEN, versions=versions)


async def _wait_for_refresh(cached: CachedSchema, since: float, patience: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience):
            while cached.refreshed_at < since:
                await cached.finished.wait()
