"""A failing lane: when it tries again, whether its rows are parked, and what proves that it has healed."""

import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from sidecar.clickhouse.classify import MISSING_CODES
from sidecar.delivery import backoff
from sidecar.delivery.batch import Doubt
from sidecar.delivery.context import LaneContext, NoRoom, Stuck
from sidecar.formats import Framed, get_format
from sidecar.formats.compression import compress
from sidecar.logs import Throttle
from sidecar.model import DeadLetter, Failure, Kind, Reason
from sidecar.plugin import BackoffOpen, Park
from sidecar.plugin_host.calls import PluginFailed
from sidecar.queue.chunk import Cause
from sidecar.queue.lane import Signal
from sidecar.queue.records import Parking, Trouble
from sidecar.queue.stream import Pool
from sidecar.schema import Options

_TABLE_FAULTS = (Kind.TABLE, Kind.VIEW, Kind.TOO_BIG)
"""These share one clock, and only these can be parked."""
_MAY_ECHO_ROWS = (Kind.ROW, Kind.VIEW, Kind.STATEMENT)
"""Their messages have no place in a log."""


class Recovery:
    def __init__(self, context: LaneContext, wake: Callable[[], None]) -> None:
        self._context = context
        self._progress = context.progress
        self._wake = wake
        self._retry_at = 0.0
        self._forced = False
        self._verdicts: dict[str, Park | None] = {}
        self._complaints = Throttle(60)

    @property
    def seconds_left(self) -> float:
        trouble = self._progress.cursor.trouble
        spaced = trouble.not_before - time.time() if trouble and not self._forced else 0
        return max(0, self._retry_at - time.monotonic(), spaced)

    def retry_soon(self, *, even_if_costly: bool = False) -> None:
        self._retry_at = 0
        self._forced |= even_if_costly

    async def check_server(self) -> None:
        """Costs nothing while the server is well."""
        context, client = self._context, self._context.tenant.client
        gate = context.shared.gate(client)
        probed = await gate.check(client, context.shared.tenants.settings.backoff)
        if gate.failure:
            if probed:
                context.count_failure(gate.failure, 0)
            raise _ServerDown(gate.failure, probed)

    async def probe(self) -> None:
        """Raises `Stuck` unless the table seems to take inserts again. It reads nothing from the lane."""
        context, cursor = self._context, self._progress.cursor
        self._forced = False
        await self.check_server()
        if failure := await context.inserter.probe():
            if failure.code in MISSING_CODES and await self._is_abandoned():
                await self._stand_down()
                return
            context.count_failure(failure, 0)
            raise Stuck(failure)
        if parking := cursor.parking:
            if parking.witness:
                await self._insert_witness(parking.witness)
            elif cursor.intent and cursor.trouble and cursor.trouble.kind is Kind.VIEW:
                return  # the batch that failed is not parked yet, and its next try is the proof
            self._verdicts = {}
            context.end_trouble()
            await self._progress.save(parking=None, healed=self._progress.cursor.healed + parking.returns)
            context.log.info(
                "the table has healed", parked_rows="return now" if parking.returns else "await a replay"
            )
            context.lane.tell(Signal.LETTERS)

    async def _is_abandoned(self) -> bool:
        """Whether no row waits for the table, in the lane or parked."""
        await self._progress.reconcile()
        if self._context.lane.has_backlog:
            return False
        try:
            return not (self._progress.cursor.parking and await self._context.home.find_parked())
        except PluginFailed:
            return False

    async def _stand_down(self) -> None:
        """A table that is gone for good must not keep its alerts firing, nor `drain` waiting."""
        self._verdicts = {}
        await self._progress.save(trouble=None, parking=None)
        self._context.log.info("the table is missing, and no rows wait for it any more")

    async def back_off(self, stuck: Stuck) -> None:
        context, failure, settings = (
            self._context,
            stuck.failure,
            self._context.shared.tenants.settings.backoff,
        )
        gate = context.shared.gate(context.tenant.client)
        probed = isinstance(stuck, _ServerDown) and stuck.probed
        if failure.kind is Kind.SERVER and not isinstance(stuck, _ServerDown):
            probed = await gate.check(context.tenant.client, settings, suspect=True)
        scope: Literal["table", "server"] = (
            "server" if failure.kind is Kind.SERVER and gate.failure else "table"
        )
        old = self._progress.cursor.trouble
        goes_on = old is not None and (old.scope, _clock(old.kind)) == (scope, _clock(failure.kind))
        since, attempts = (old.since, old.attempts + 1) if old and goes_on else (time.time(), 1)
        trouble = Trouble(
            scope,
            failure.kind,
            failure.code,
            failure.message,
            since,
            attempts,
            needs_room=isinstance(stuck, NoRoom),
        )
        self._retry_at = (
            gate.retry_at if scope == "server" else time.monotonic() + backoff.delay(settings, attempts)
        )
        if scope == "server" and goes_on and not probed and isinstance(stuck, _ServerDown):
            return  # another lane made this window's probe, and nothing is new
        definition = (
            context.shared.catalog.peek(context.lane.key).definition if failure.kind is Kind.VIEW else None
        )
        if definition and not definition.deduplicates:
            trouble = replace(trouble, not_before=time.time() + backoff.costly_delay(settings, attempts))
        if not goes_on:
            self._verdicts = {}
        await self._progress.save(trouble=trouble)
        if not old:
            await context.shared.namespace.budget(context.tenant.name, Pool.QUEUE).trim(
                context.lane.rows, delivering=False
            )
        if scope == "table" or probed:
            self._announce(trouble)

    async def parking_cause(self) -> Cause | None:
        """Set if the lane's rows are to be parked now. Records each change of that."""
        cursor, trouble = self._progress.cursor, self._progress.cursor.trouble
        running = self._context.shared.plugins.running
        answers = [verdict for name, verdict in self._verdicts.items() if name in running]
        verdict = next(filter(None, answers), None)
        allowed = trouble and trouble.kind in _TABLE_FAULTS and self._context.table.dead_letters.enabled
        parking = cursor.parking
        if allowed and verdict:
            parking = replace(parking or Parking(), active=True, returns=verdict.return_when_healed)
        elif parking and (answers or not allowed):
            parking = replace(parking, active=False)
        if parking != cursor.parking:
            if not cursor.parking:
                self._context.log.warning(
                    "parking this table's rows until it heals", code=trouble and trouble.code
                )
            await self._progress.save(parking=parking)
        return (
            Cause(Reason.PARKED, trouble.code, trouble.message) if trouble and allowed and verdict else None
        )

    def _announce(self, trouble: Trouble) -> None:
        context, (tenant, table) = self._context, self._context.lane.labels
        if self._complaints.allows((trouble.scope, trouble.code)):
            what = (
                "ClickHouse is not taking inserts"
                if trouble.scope == "server"
                else "a table is not taking inserts"
            )
            error = "see `sidecar status`" if trouble.kind in _MAY_ECHO_ROWS else trouble.message
            context.log.warning(
                f"{what}; its rows are kept", kind=str(trouble.kind), code=trouble.code, error=error
            )
        event = BackoffOpen(
            tenant=tenant,
            table=table,
            scope=trouble.scope,
            kind=trouble.kind,
            code=trouble.code,
            message=trouble.message,
            open_for=max(0, time.time() - trouble.since),
            attempts=trouble.attempts,
            other_tables=self._others_with(trouble.code),
            dead_letters_enabled=context.table.dead_letters.enabled,
        )

        def heed(plugin: str, verdict: Park | None) -> None:
            now = self._progress.cursor.trouble
            if now and now.since == trouble.since and self._verdicts.get(plugin, ...) != verdict:
                self._verdicts[plugin] = verdict
                self._wake()

        context.shared.plugins.backoff_open(event, heed)

    def _others_with(self, code: int) -> tuple[str, ...]:
        context = self._context
        tenants = {
            name
            for name, other in context.shared.tenants.by_name.items()
            if other.server == context.tenant.server
        }
        failing = {
            key.table
            for key, lane in context.shared.namespace.lanes.items()
            if key.tenant in tenants and (trouble := lane.cursor.value.trouble) and trouble.code == code
        }
        return tuple(sorted(map(str, failing - {context.lane.key.table})))

    async def _insert_witness(self, letter_id: str) -> None:
        """An empty insert runs no view. Only the parked batch itself, under its own token, can tell."""
        context = self._context
        try:
            letter = await context.home.find_parked(letter_id)
        except PluginFailed as error:
            context.log.warning(
                "cannot read the parked batch; trying the table with new rows", error=str(error)
            )
            return
        if not letter or not (doubt := Doubt.decode(letter.doubt)):
            return
        if (body := await self._body(letter)) is None:
            return
        failure = await context.inserter.insert(letter.shape, compress(body), doubt.token)
        if failure:
            context.count_failure(failure, letter.rows)
            if failure.kind in (Kind.SERVER, Kind.TABLE, Kind.VIEW):
                raise Stuck(failure)
            return  # the table works, and the batch is judged when it returns
        context.count_delivery(letter.rows)
        try:
            await context.home.forget(letter)
        except PluginFailed:
            context.log.info(
                "the parked batch stays a dead letter for now; its token keeps it from being repeated"
            )

    async def _body(self, letter: DeadLetter) -> bytes | None:
        shape, data = letter.shape, letter.payload
        if shape.check is not None:
            known = await self._context.shared.catalog.look(self._context.lane.key)
            checker = known.checker(Options.from_pairs(shape.check))
            if not checker or (checked := checker.check(Framed(data, letter.rows))).rejects:
                return None
            data = checked.data
        return get_format(shape.format, dict(shape.settings)).join(shape.header, [data])


class _ServerDown(Stuck):
    def __init__(self, failure: Failure, probed: bool) -> None:
        super().__init__(failure)
        self.probed = probed


def _clock(kind: Kind) -> Kind:
    return Kind.TABLE if kind in _TABLE_FAULTS else kind
