"""Stores requests' rows in their lanes, whichever entrance they came by."""

import asyncio
import functools
import time
from collections.abc import Sequence

from msgspec import Struct

from sidecar import ranges
from sidecar.catalog import CachedSchema, Catalog
from sidecar.clickhouse.describe import Isolation
from sidecar.formats.base import Framed
from sidecar.formats.compression import compress
from sidecar.formats.registry import get_format
from sidecar.formats.row_binary import as_sent
from sidecar.intake.group_commit import GroupCommit, Placement
from sidecar.intake.keys import RecentKeys, fingerprint
from sidecar.intake.refused import RefusedRequests
from sidecar.intake.rows import Document, Rows, Upload
from sidecar.intake.tables import TableLookup
from sidecar.intake.validator import Validator, read_document
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes.chunk import Cause, Request
from sidecar.lanes.ids import body_id
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.records import Cursor
from sidecar.metrics import Metrics
from sidecar.model import LaneKey, Reason, RowSender, Shape
from sidecar.plugin import BeforeStore
from sidecar.plugin_host.before_store import RowHooks
from sidecar.plugin_host.plugins import Plugins
from sidecar.resources import Resources
from sidecar.schema.checker import Reject
from sidecar.schema.options import Options
from sidecar.schema.pieces import joined
from sidecar.settings.types import DedupeSettings, drops_retries
from sidecar.tasks import Tasks, offload
from sidecar.tenants import Tenants

_UNKNOWN = RowSender()


class Accepted(Struct, gc=False):
    """What became of a request's rows."""

    rows: int = 0
    """Those stored for the table, so without the invalid ones."""
    size: int = 0
    duplicate: bool = False
    """An earlier request with its idempotency key had stored them."""
    truncated: frozenset[str] = frozenset()
    invalid: Sequence[int] = ()
    """The places in the body, from 0, of the rows that failed the check."""
    rejects: Sequence[Reject] = ()
    """Why the first of those failed."""
    refused: dict[int, Cause] | None = None
    """Set if delivery was awaited and seen: which of `rows`, from 0, became dead letters."""
    placement: Placement | None = None
    """Set if the rows are traced."""


class Intake:
    def __init__(
        self,
        namespace: Namespace,
        tenants: Tenants,
        catalog: Catalog,
        metrics: Metrics,
        plugins: Plugins,
        resources: Resources,
    ) -> None:
        self.tables = TableLookup(namespace, tenants, catalog)
        self.refused = RefusedRequests(namespace, tenants, catalog, metrics)
        self._validator = Validator(self.tables, tenants)
        self._hooks = RowHooks(plugins, tenants, metrics, resources.plugin_rows)
        self._namespace = namespace
        self._tenants = tenants
        self._metrics = metrics
        self._commits: dict[LaneKey, GroupCommit] = {}
        self._recent = RecentKeys()
        self._tasks = Tasks()
        self._waits: set[asyncio.Timeout] = set()

    def knows(self, key: LaneKey) -> bool:
        """Whether uploads count as the table's as they arrive. A made-up name gets no share of its own."""
        return key in self._namespace.lanes or bool(self._tenants.row_plugins(key))

    def admit(self, key: LaneKey, size: int, idempotency_key: str) -> None:
        """Raises `Full` if a request of this size has just found no room, to save the work on another."""
        # A retry must hear that it was stored, even by a lane that is full.
        if not idempotency_key and (commit := self._commits.get(key)):
            commit.admit(size)

    async def accept(
        self,
        key: LaneKey,
        rows: Rows | Document,
        upload: Upload,
        idempotency_key: str,
        wait: bool,
        traced: bool = False,
        sender: RowSender = _UNKNOWN,
    ) -> Accepted:
        """Returns once JetStream has every row or, with `wait`, once they are delivered or time is up.

        With `traced`, delivery records the rows' outcome as it does for `wait`, to be asked for later.
        Raises `UserError`, `Full` or `NatsAway`. Only after `NoAnswer` may rows be stored all the same.
        """
        upload.assign(key)
        if rows.data:
            self.admit(key, len(rows.data), idempotency_key)
        request = Request(0)
        if idempotency_key:
            request.key = await offload(len(rows.data), fingerprint, idempotency_key, rows)
        # Every buffered row passes this point, as it was sent: it is not checked or written anywhere yet.
        before_plugins = b""  # they can make two requests equal, and neither is then a retry
        if self._tenants.row_plugins(key):
            if isinstance(rows, Rows):
                before_plugins = await offload(rows.size, fingerprint, "", rows)
            rows = await self._through_plugins(key, rows, upload)
        if isinstance(rows, Document):
            rows = await self._validator.check(key, rows, upload)
        if not (rows.count or rows.invalid):
            return Accepted(refused={})
        definition = self.tables.get_and_schedule_refresh(key).definition
        if definition and definition.isolation_for(rows.shape.format) is Isolation.INSERTS:
            rows.merges = False
        rows.senders = [(rows.size, sender)]
        dedupe = self._tenants.dedupe(key)
        if dedupe and dedupe.body:
            request.digest = await offload(rows.size, _body_id, rows)
        elif (not definition or definition.retries) and _may_be_a_retry(rows, request, dedupe):
            request.deduplication = rows.deduplication or ()
            name = f"{request.deduplication} {before_plugins.hex()}"
            request.digest = await offload(rows.size, fingerprint, name, rows)
        if request.key or request.digest:
            request.size, rows.requests = rows.size, [request]
        if rows.invalid:
            rows.invalid.rows.senders = [(rows.invalid.rows.size, sender)]
            rows.invalid.rows.requests = [Request(rows.invalid.rows.size, request.key)]
        placement = await self.write(key, rows, wait or traced)
        if not definition or definition.reads_fractions:
            await _one_millisecond()
        # The refresh tells delivery what the table was when the rows came.
        self.tables.get_and_schedule_refresh(key)
        accepted = Accepted(rows.count, rows.size, placement.receipt.duplicate, rows.truncated)
        if traced:
            accepted.placement = placement
        if rows.invalid:
            accepted.invalid, accepted.rejects = rows.invalid.indexes, rows.invalid.first
        if wait:
            del rows
            upload.release()
            accepted.rows, accepted.refused = await self.outcome(key, placement, accepted.rows)
        return accepted

    async def _through_plugins(self, key: LaneKey, rows: Rows | Document, upload: Upload) -> Rows | Document:
        """What the table's `before_store` hooks make of the rows. A document is still to be checked."""
        known = await self.tables.require(key)
        columns, size = known.definition.columns if known.definition else (), len(rows.data)
        if isinstance(rows, Document):
            max_body = self._tenants.settings.server.max_body
            shape, (framed, options) = Shape(), await offload(16 * size, _read_whole, rows, known, max_body)
        else:
            shape, framed = rows.shape, Framed(rows.data, rows.count)
        if not framed.rows:
            return rows
        event = BeforeStore(
            tenant=key.tenant,
            table=str(key.table),
            received_at=time.time(),
            columns=tuple(columns),
            rows=[],
            checked=isinstance(rows, Document),
            headers=upload.headers,
            body=upload.exact_body(),
        )
        if isinstance(rows, Document) and framed.data is not rows.data:
            size += len(framed.data)
            upload.reserve(size)
        shape, framed = await self._hooks.apply(
            key, shape, framed, event, lambda written: upload.reserve(size + written)
        )
        if isinstance(rows, Document) and framed.rows:
            return Document(framed.data, "application/json; charset=utf-8", options)
        merges = get_format(shape.format, dict(shape.settings)).merges
        deduplication = rows.deduplication if isinstance(rows, Rows) else None
        return Rows(shape, framed.data, framed.rows, len(framed.data), merges, deduplication=deduplication)

    async def write(self, key: LaneKey, rows: Rows, awaited: bool = False) -> Placement:
        """Writes the rows and the invalid ones beside them, all or none."""
        if (commit := self._commits.get(key)) is None or commit.lane is not self._namespace.lanes.get(key):
            commit = GroupCommit(
                self._namespace, self._tenants, self._metrics, self._tasks, self._namespace.lane(key)
            )
            self._commits[key] = commit
        commit.lane.writers += 1
        try:
            if not (rows.requests and rows.requests[0].key):
                return await commit.store(rows, awaited)
            store = functools.partial(commit.store, rows, awaited)
            return await self._recent.store_once(commit.lane, rows.requests[0].key, store)
        finally:
            commit.lane.writers -= 1
            if not commit.lane.rows.info and self._namespace.discard(commit.lane):
                self._commits.pop(key, None)

    async def outcome(
        self, key: LaneKey, placement: Placement, rows: int
    ) -> tuple[int, dict[int, Cause] | None]:
        """Waits for delivery. Gives the true number of rows, and `Accepted.refused`."""
        receipt = placement.receipt
        wait = asyncio.timeout(self._tenants.settings.server.wait_timeout)
        try:
            async with wait:
                self._waits.add(wait)
                lane = self._namespace.lane(key)
                cursor = await lane.until(
                    lambda cursor: cursor.epoch == receipt.epoch and cursor.seq >= receipt.last
                )
        except (TimeoutError, NatsAway):
            return rows, None
        finally:
            self._waits.discard(wait)
        rows = true_rows(cursor, receipt.first, rows)
        refused = refused_rows(cursor, placement, rows)
        return rows, None if refused is None or are_parked(refused) else refused

    def forget(self, key: LaneKey) -> None:
        self._commits.pop(key, None)

    def stop_waiting(self) -> None:
        """Ends each wait for delivery, so that its client hears that the rows are stored before we stop."""
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def stop(self) -> None:
        await self._tasks.stop()


def _read_whole(document: Document, known: CachedSchema, max_body: int) -> tuple[Framed, Options]:
    pieces, options = read_document(document, known, max_body, is_current=known.is_current)
    return joined(pieces), options


def _may_be_a_retry(rows: Rows, request: Request, dedupe: DedupeSettings | None) -> bool:
    """Whether delivery is to judge it by its content. A key or a token is judged by itself."""
    return rows.deduplication is not None and not (request.key or rows.shape.token) and drops_retries(dedupe)


def _body_id(rows: Rows) -> bytes:
    shape, header = as_sent(rows.shape)
    return body_id(shape, rows.data if rows.compressed else compress(header + rows.data))


def true_rows(cursor: Cursor, first: int, counted: int) -> int:
    """The rows of a delivered request, where delivery has found a bad one among more than were `counted`."""
    return next((outcome.of for outcome in cursor.outcomes if outcome.seq == first and outcome.of), counted)


def refused_rows(cursor: Cursor, placement: Placement, rows: int) -> dict[int, Cause] | None:
    """Which of these delivered rows became dead letters, from 0. None if that is not known."""
    receipt, start = placement.receipt, placement.offset
    if 0 < receipt.first <= cursor.outcomes_expired_through or (receipt.duplicate and cursor.parking):
        return None
    return {
        row - start: outcome.cause
        for outcome in cursor.outcomes
        if outcome.seq == receipt.first
        for row in ranges.each(ranges.within(outcome.rows, start, start + rows))
    }


def are_parked(refused: dict[int, Cause]) -> bool:
    return any(cause.reason == Reason.PARKED for cause in refused.values())


async def _one_millisecond() -> None:
    """Delays a reply, so that its client's next request gets a later time even from `now64(3)`."""
    until = time.monotonic() + 0.001
    while time.monotonic() < until:  # noqa: ASYNC110 (the event loop's own clock is too coarse)
        await asyncio.sleep(0.001)
