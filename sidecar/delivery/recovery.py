"""A failing lane: how it backs off, what the plugins are told, and what proves that it has healed."""

import contextlib
import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from sidecar import backoff
from sidecar.clickhouse import codes
from sidecar.clickhouse.describe import Definition
from sidecar.clickhouse.read_back import why_not_readable
from sidecar.clickhouse.tokens import why_token_fails
from sidecar.delivery import insert
from sidecar.delivery.batch import Statement
from sidecar.delivery.context import LaneContext
from sidecar.delivery.doubt import Question, Resend, resolve
from sidecar.delivery.errors import NoRoom, Stuck
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.prepare import prepare
from sidecar.delivery.rows import Rows, Target
from sidecar.delivery.schema_changes import ReadingPlanner
from sidecar.delivery.search import check_views
from sidecar.delivery.state import TABLE_FAULTS
from sidecar.lanes import transitions
from sidecar.lanes.lane import Signal
from sidecar.lanes.records import Parking, Trouble
from sidecar.logs import Throttle
from sidecar.model import DeadLetter, Failure, Kind
from sidecar.plugin import BackoffOpen, Park
from sidecar.plugin_host.calls import PluginFailed
from sidecar.tasks import offload

_LETTERS_TRIED = 8
_MAY_ECHO_ROWS = (Kind.ROW, Kind.VIEW, Kind.STATEMENT)
"""Their messages can quote a row, so they are kept out of the log."""


class _ServerDown(Stuck):
    def __init__(self, failure: Failure, probed: bool) -> None:
        super().__init__(failure)
        self.probed = probed


class Recovery:
    def __init__(self, context: LaneContext, wake: Callable[[], None]) -> None:
        self._context = context
        self._cursor, self._state = context.cursor, context.state
        self._wake = wake
        self._complaints = Throttle(60)
        self._parked_tried = ""
        """The position of the last parked letter that a probe has tried."""

    async def check_server(self) -> None:
        """Raises `Stuck` while the server is known to be down. It costs nothing while the server is well."""
        context, health = self._context, self._context.tenant.health
        probed = await health.check(context.shared.tenants.settings.backoff)
        if health.failure:
            if probed:
                context.count_failure(health.failure, 0)
            raise _ServerDown(health.failure, probed)

    async def probe(self) -> None:
        """Raises `Stuck` unless the table seems to take inserts again. It reads nothing from the lane."""
        context, cursor = self._context, self._cursor.value
        await self.check_server()
        if cursor.intent and cursor.intent.sent:
            return  # what became of that batch is found out first, while the traces are fresh
        if failure := await context.inserter.probe():
            if await context.table_never_existed(failure) and context.lane.has_backlog:
                return  # the sender makes dead letters of its rows
            if failure.code not in codes.MISSING or not await self._is_abandoned():
                context.count_failure(failure, 0)
                raise Stuck(failure)
            # A table that is gone for good must not keep its alerts firing, nor `drain` waiting.
            await self._cursor.save(transitions.abandoned)
            context.log.info("the table is missing, and no rows wait for it any more")
        elif parking := cursor.parking:
            view_failed = cursor.trouble and cursor.trouble.kind is Kind.VIEW
            if view_failed and context.lane.has_backlog and not parking.batch_in_doubt:
                return  # the rows that are not parked yet are tried next, which is the proof
            if view_failed or parking.batch_in_doubt:
                await self._try_parked_rows(parking.batch_in_doubt)
            context.end_trouble()
            await self._cursor.save(transitions.healed)
            rows = "return now" if parking.returns else "await a replay"
            context.log.info("the table has healed", parked_rows=rows)
            context.lane.tell(Signal.LETTERS)

    async def end(self) -> None:
        """For a lane whose probe has passed, and that has no rows to prove it with."""
        if self._cursor.value.trouble:
            self._context.end_trouble()
            await self._cursor.flush()

    async def back_off(self, stuck: Stuck) -> None:
        context, failure, health = self._context, stuck.failure, self._context.tenant.health
        settings, old = context.shared.tenants.settings.backoff, self._cursor.value.trouble
        if isinstance(stuck, _ServerDown):
            probed = stuck.probed
        else:
            suspect = failure.kind is Kind.SERVER
            probed = suspect and await health.check(settings, suspect=True)
        scope: Literal["table", "server"] = (
            "server" if failure.kind is Kind.SERVER and health.failure else "table"
        )
        goes_on = old is not None and (old.scope, _family(old.kind)) == (scope, _family(failure.kind))
        since, attempts = (old.since, old.attempts + 1) if old and goes_on else (time.time(), 1)
        self._state.back_off(
            health.retry_at if scope == "server" else time.monotonic() + backoff.delay(settings, attempts)
        )
        if goes_on and isinstance(stuck, _ServerDown) and not probed:
            return  # another lane made this window's probe, and nothing is new
        if not goes_on:
            self._state.verdicts = {}
        retry_at = time.time() + self._state.retry_at - time.monotonic()
        trouble = Trouble(
            scope, failure.kind, failure.code, failure.message, since, attempts, retry_at=retry_at
        )
        if isinstance(stuck, NoRoom):
            trouble = replace(trouble, needs_room=True)
        is_half_written = failure.kind is Kind.VIEW and not failure.refused
        if is_half_written and context.definition and _cannot_be_completed(context.definition):
            trouble = replace(trouble, not_before=time.time() + backoff.costly_delay(settings, attempts))
        await self._cursor.save(transitions.backed_off, trouble)
        if not old:
            await context.budget.trim(context.lane.rows, delivering=False)
        if scope == "table" or probed:
            self._announce(trouble)

    async def set_parking(self, parking: Parking | None) -> None:
        cursor = self._cursor.value
        if not cursor.parking:
            code = cursor.trouble and cursor.trouble.code
            self._context.log.warning("parking this table's rows until it heals", code=code)
        await self._cursor.save(transitions.parking_changed, parking)

    async def _is_abandoned(self) -> bool:
        """Whether no row waits for the table, in the lane or parked."""
        await self._cursor.reconcile()
        if self._context.lane.has_backlog:
            return False
        try:
            return not (self._cursor.value.parking and await self._context.letters.find_parked())
        except PluginFailed:
            return False

    def _announce(self, trouble: Trouble) -> None:
        context, (tenant, table) = self._context, self._context.lane.labels
        if self._complaints.allows((trouble.scope, trouble.code)):
            what = "ClickHouse" if trouble.scope == "server" else "a table"
            error = "see `sidecar status`" if trouble.kind in _MAY_ECHO_ROWS else trouble.message
            context.log.warning(
                f"{what} is not taking inserts; its rows are kept",
                kind=str(trouble.kind),
                code=trouble.code,
                error=error,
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

        def take_verdict(plugin: str, verdict: Park | None) -> None:
            now = self._cursor.value.trouble
            if now and now.since == trouble.since and self._state.verdicts.get(plugin, ...) != verdict:
                self._state.verdicts[plugin] = verdict
                self._wake()

        context.shared.plugins.backoff_open(event, take_verdict)

    def _others_with(self, code: int) -> tuple[str, ...]:
        """The other tables on this server that are failing with this code."""
        shared, server = self._context.shared, self._context.tenant.server
        tenants = {name for name, other in shared.tenants.by_name.items() if other.server == server}
        failing = {
            key.table
            for key, lane in shared.namespace.lanes.items()
            if key.tenant in tenants and (trouble := lane.cursor.value.trouble) and trouble.code == code
        }
        return tuple(sorted(map(str, failing - {self._context.lane.key.table})))

    async def _try_parked_rows(self, letter_id: str) -> None:
        """Raises `Stuck` while a view refuses parked rows. The probe cannot tell, since it runs no view.

        A batch in doubt, which `letter_id` names, is inserted again if its token makes that safe.
        Of other letters a few get a dry run, and the next probe takes the next few.
        """
        context = self._context
        try:
            letters = await context.letters.find_parked(letter_id, self._parked_tried, _LETTERS_TRIED)
        except PluginFailed as error:
            context.log.warning("cannot read the parked rows, so new rows try the table", error=str(error))
            return
        self._parked_tried = letters[-1].position if letters else ""
        target, failure = await context.describe(), None
        for letter in letters:
            failure = await self._try_letter(letter, target)
            if not failure or failure.kind not in (Kind.SERVER, Kind.TABLE, Kind.VIEW):
                return  # the table works, and whatever else is wrong is judged when the rows return
        if failure:
            context.count_failure(failure, 0)
            raise Stuck(failure)

    async def _try_letter(self, letter: DeadLetter, target: Target) -> Failure | None:
        context, statement = self._context, Statement.of_letter(letter)
        pieces = await offload(statement.size, Pieces, statement)
        planner = ReadingPlanner(context.checkpoint)
        sent = statement.doubt.sent if statement.doubt else None
        rows, prepared = await prepare(
            Rows(pieces, pieces.all), target, planner, context.ids, in_doubt=True, sent=sent
        )
        if not prepared or rows.attempt != pieces.all:
            return None
        if (
            not sent
            or target.settings.dedupe
            or await resolve(Question(sent, rows.shape, None), target) != Resend()
        ):
            return await check_views(rows, target, rows.attempt)
        if failure := await insert.send(prepared, target, sent.query_id):
            return failure
        self._cursor.note(transitions.rows_delivered, letter.rows)
        context.count_delivery(letter.rows)
        with contextlib.suppress(PluginFailed):  # it then returns with the others, and its token drops it
            await context.shared.dead_letters.remove(context.lane, [letter])
        return None


def _cannot_be_completed(definition: Definition) -> bool:
    """Whether a batch that a view has failed on must become an `in_doubt` letter, and so is costly to try."""
    can_be_read_back = definition.has_marks and not why_not_readable(definition)
    return bool(why_token_fails(definition)) and not can_be_read_back


def _family(kind: Kind) -> Kind:
    return Kind.TABLE if kind in TABLE_FAULTS else kind
