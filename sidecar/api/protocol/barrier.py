"""The rule that a statement sees every insert that was acknowledged before it.

Every statement that passes through asks three things in turn, and most stop at the first:

1. Which lanes hold rows?
2. Which of those does it touch? `overlap.py` says.
3. Can they be flushed? If not, it goes ahead only if it neither copies nor deletes their rows.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import structlog
from aiohttp import web

from sidecar.api.context import Context
from sidecar.api.protocol import patience
from sidecar.api.protocol.calls import Exchange
from sidecar.api.protocol.logins import Identity
from sidecar.api.protocol.overlap import Overlap, OverlapFinder
from sidecar.api.protocol.relay import Relay
from sidecar.api.protocol.table_changes import TableChanges
from sidecar.api.refusals import Refusal
from sidecar.clickhouse.dependencies import ServerFacts, any_names_table, table_exists
from sidecar.clickhouse.passthrough import NotSent
from sidecar.control.orders import NOT_YET_DELIVERED, Holding
from sidecar.jetstream.errors import NatsAway, UnknownFormat
from sidecar.lanes.lane import Lane
from sidecar.logs import Throttle
from sidecar.model import ClickHouseError, LaneKey
from sidecar.sql.statements import Effect, Statement
from sidecar.tasks import SharedCall

log = structlog.get_logger()


class _Flush(NamedTuple):
    is_complete: bool
    """Whether the statement is known to see every row."""
    left_behind: tuple[Lane, ...] = ()
    """The lanes whose rows it is known to miss."""

    @property
    def headers(self) -> dict[str, str]:
        return {"X-Sidecar-Flushed": str(int(self.is_complete))}


class FlushBarrier:
    def __init__(self, context: Context, relay: Relay) -> None:
        self._context = context
        self._relay = relay
        facts = ServerFacts()
        self._finder = OverlapFinder(facts)
        self._changes = TableChanges(context, facts)
        self._listing = SharedCall[set[Lane]]()
        self._flushes: WeakKeyDictionary[Lane, SharedCall[Holding | None]] = WeakKeyDictionary()
        self._timed_out_at: WeakKeyDictionary[Lane, object] = WeakKeyDictionary()
        """For a lane that a flush has waited for in vain: its cursor's progress at that time."""
        self._warnings = Throttle()

    async def forward(self, exchange: Exchange, statement: Statement) -> web.StreamResponse:
        """Delivers the held rows that the statement touches, and then passes it on. Raises `Refusal`."""
        identity = exchange.call.identity
        flush = _Flush(is_complete=True)
        if statement.touches_rows:
            held = await self._held_lanes(identity, statement)
            flush = await self._flush_for(exchange, statement, held)

        async def catch_up() -> None:
            await self._changes.follow(identity, statement, flush.left_behind)

        changes_tables = statement.redefines or statement.deletes_in
        return await self._relay.forward(exchange, flush.headers, catch_up if changes_tables else None)

    async def forward_query(
        self, exchange: Exchange, analyze: Callable[[], Awaitable[Statement]]
    ) -> web.StreamResponse:
        """As `forward`, for a plain read. A long one takes milliseconds to analyze, so that is put off."""
        statement = Statement(Effect.READ)
        held = await self._held_lanes(exchange.call.identity, statement)
        if held:
            statement = await analyze()
        flush = await self._flush_for(exchange, statement, held)
        return await self._relay.forward(exchange, flush.headers)

    async def flush_table(self, key: LaneKey) -> bool:
        """Has the table's rows delivered now, and says whether they were. A failing one is not waited for."""
        return not await self._flush(self._context.namespace.lane(key), retries=False)

    async def _held_lanes(self, identity: Identity, statement: Statement) -> list[Lane] | None:
        """Those that hold rows for this ClickHouse. None if the statement is to go ahead without knowing."""
        if statement.effect is Effect.READ and not self._context.tenants.settings.server.flush_before_reads:
            return None
        try:
            lanes = await self._lanes_holding_rows()
        except NatsAway as error:
            if statement.effect.is_harmless or self._is_unbuffered_insert(identity, statement):
                return None
            problem = f"{error}, so the statement could miss rows that are held there, and was not run"
            raise Refusal(503, f"{problem}: try again, or send it to ClickHouse directly") from None
        tenants = self._context.tenants.on_server_of(identity.tenant)
        return [lane for lane in lanes if lane.key.tenant in tenants]

    async def _lanes_holding_rows(self) -> set[Lane]:
        self._context.require_open()
        try:
            async with asyncio.timeout(patience.SECONDS):
                return await self._listing.run(self._context.namespace.lanes_holding_rows)
        except TimeoutError:
            raise NatsAway("NATS did not answer in time") from None

    async def _flush_for(self, exchange: Exchange, statement: Statement, held: list[Lane] | None) -> _Flush:
        identity = exchange.call.identity
        if held is None:
            return _Flush(is_complete=False)
        if not (held and statement.touches_rows):
            return _Flush(is_complete=True)
        if not identity.known and await self._relay.refuses_login(exchange):
            return _Flush(is_complete=False)  # A stranger must not be able to cut every batch short.

        overlap = await self._finder.find(identity, statement, held)
        lanes = list(overlap.touched)
        flushes = (self._flush(lane, retries=_deserves_retry(lane, overlap)) for lane in lanes)
        stuck = {lane: why for lane, why in zip(lanes, await asyncio.gather(*flushes), strict=True) if why}
        if lanes:
            await self._refuse_or_count(identity, statement, overlap, stuck)
        return _Flush(is_complete=not stuck, left_behind=tuple(stuck))

    def _is_unbuffered_insert(self, identity: Identity, statement: Statement) -> bool:
        """Whether it only adds rows to a table with `buffer = false`, which does not depend on NATS."""
        target = statement.inserts_into
        if not target or statement.names.tables != {target} or not target.table:
            return False
        return not self._context.tenants.table(LaneKey(identity.tenant.name, target.table)).buffer

    async def _flush(self, lane: Lane, *, retries: bool) -> Holding | None:
        """What keeps the lane's rows from being delivered, if anything does."""
        flushes = self._flushes.setdefault(lane, SharedCall())
        # A statement that comes during another's flush would otherwise wait for that one and then its own.
        seconds = self._context.tenants.settings.server.wait_timeout + patience.SECONDS
        try:
            async with asyncio.timeout(seconds):
                holding = await flushes.run(lambda: self._wait_for_rows(lane))
                if holding and retries and await self._context.orders.retry(lane, patience.SECONDS):
                    holding = await flushes.run(lambda: self._wait_for_rows(lane))
        except TimeoutError:
            return NOT_YET_DELIVERED
        except (NatsAway, UnknownFormat) as error:
            return Holding(f"rows that cannot be read now ({error})", "see `sidecar status`")
        return holding

    async def _wait_for_rows(self, lane: Lane) -> Holding | None:
        """A lane that has kept one statement waiting in vain delays no other until it makes progress."""
        before = (await lane.cursor.load()).progress
        seconds: float = self._context.tenants.settings.server.wait_timeout
        if self._timed_out_at.get(lane) == before:
            seconds = 0
        deadline = time.monotonic() + seconds
        held, _ = await self._context.orders.wait_for_rows(lane, seconds, patiently=False)
        if held and time.monotonic() >= deadline:
            self._timed_out_at[lane] = before
        return held

    async def _refuse_or_count(
        self, identity: Identity, statement: Statement, overlap: Overlap, stuck: dict[Lane, Holding]
    ) -> None:
        """Raises if the statement must not run ahead of these lanes' rows."""
        counter, tenant = self._context.metrics.statement_flushes, identity.tenant.name
        for lane, holding in stuck.items():
            if lane in overlap.required and not await self._may_overtake(statement, lane):
                counter.labels(tenant, "refused").inc()
                raise _refusal(identity, lane, holding, overlap)

        counter.labels(tenant, "ahead" if stuck else "flushed").inc()
        for lane in stuck:
            if self._warnings.allows(lane.id):
                tenant, table = lane.labels
                log.warning("a statement runs ahead of its table's rows", tenant=tenant, table=table)

    async def _may_overtake(self, statement: Statement, lane: Lane) -> bool:
        """A pause keeps rows for whichever table gets the name, and a missing table may be put back."""
        if statement.effect is Effect.RENAME and lane.orders.value.paused:
            return True
        if statement.effect is Effect.DROP or not any_names_table(statement.redefines, lane.key.table):
            return False
        client = self._context.tenants.by_name[lane.key.tenant].client
        try:
            async with asyncio.timeout(patience.SECONDS):
                return not await table_exists(client, lane.key.table)
        except (ClickHouseError, TimeoutError):
            return False


def _deserves_retry(lane: Lane, overlap: Overlap) -> bool:
    """Whether a failing lane is tried once more, since its table or server may have recovered."""
    if overlap.server_is_down:
        return False
    trouble = lane.cursor.value.trouble
    return lane in overlap.required or bool(trouble and trouble.scope == "server")


def _refusal(identity: Identity, lane: Lane, holding: Holding, overlap: Overlap) -> Exception:
    trouble = lane.cursor.value.trouble
    if trouble and trouble.scope == "server" and not trouble.code:
        return NotSent(f"ClickHouse cannot be reached to take the rows that are held for {lane.key.table}")

    what = holding.what
    if not identity.known or lane.key.tenant != identity.tenant.name:
        what = what.partition(":")[0]  # ClickHouse's own message can quote a row.
    problem = f"the statement was not run, because {lane.key.table} has {what.rstrip('. ')}"
    if lane in overlap.suspected:
        problem += f". The statement may not touch that table, but {overlap.doubt}"
    return Refusal(
        503,
        f"{problem}. To go on, {holding.remedy}. Then try again. "
        "To run it without those rows, which then land later, send it to ClickHouse directly",
    )
