"""Sees one statement through, until each of its rows is in the table or among the dead letters."""

import contextlib
import hashlib
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from sidecar import ranges
from sidecar.catalog import Known
from sidecar.clickhouse.classify import row_hint
from sidecar.clickhouse.describe import Definition, deduplication_remedy
from sidecar.delivery import search
from sidecar.delivery.batch import Doubt, Pieces, Statement
from sidecar.delivery.diverter import Diverter
from sidecar.delivery.dry_run import find_unparsable
from sidecar.delivery.shift import Shift, Stuck
from sidecar.formats import Framed
from sidecar.formats.compression import compress
from sidecar.model import Failure, Kind, Reason
from sidecar.queue.chunk import Cause
from sidecar.queue.errors import Full, TooLarge
from sidecar.queue.records import Search, Verdict
from sidecar.ranges import Ranges
from sidecar.schema import Options
from sidecar.tasks import crunch

_REMEMBERED_SHAPES = 32


class Sender:
    """What an attempt covers is in the cursor before it is sent, so whoever comes after a crash sends the same."""

    def __init__(
        self, shift: Shift, diverter: Diverter, statement: Statement, memory: contextlib.AsyncExitStack
    ):
        self._shift = shift
        self._progress = shift.progress
        self._diverter = diverter
        self._statement = statement
        self._memory = memory
        self._unpacked: Pieces | None = None
        self._dry_run_helps = True
        self._last_failure = Failure(Kind.ROW, 0, "a row is not valid")
        self._shape = hashlib.sha256(msgspec.json.encode(replace(statement.shape, token=""))).hexdigest()[:12]

    async def send(self, dump: Cause | None = None) -> None:
        """With `dump`, nothing is inserted: the rows become dead letters for that cause. Raises `Stuck`."""
        intent, statement = self._progress.intent, self._statement
        if statement.doubt and intent.search is None and intent.doubt is None:
            self._progress.note_intent(doubt=statement.doubt.fingerprint)
        try:
            if intent.diversion:
                await self._diverter.finish(await self._pieces())
            if statement.rejected:
                await self._divert_rejected()
            elif dump:
                await self._divert_rest(dump)
            while not self._finished:
                self._shift.checkpoint()
                await self._attempt()
        except (Full, TooLarge) as error:
            if dump:
                raise
            raise Stuck(
                self._last_failure, f"a row must wait, since the dead letters are full: {error}"
            ) from None

    @property
    def _finished(self) -> bool:
        state = self._progress.intent.search
        return state is not None and not state.rows

    async def _attempt(self) -> None:
        shift, statement, intent = self._shift, self._statement, self._progress.intent
        if intent.search and intent.doubt is None and search.is_hopeless(intent.search):
            return await self._give_up(intent.search.rows, intent.search.bad)
        known = await self._known()
        if intent.search is None and statement.shape.check is None:
            frames, token, rows = statement.frames(), statement.token(), statement.rows
        else:
            pieces = await self._pieces()
            which = search.attempt(self._search(pieces))
            if (body := await self._checked(pieces, which)) is None:
                return None
            frames, token, rows = (
                await crunch(len(body), compress, body),
                pieces.token(which),
                pieces.rows(which),
            )

        earlier_doubt = self._progress.intent.doubt
        self._progress.note_intent(
            doubt=self._fingerprint(known.definition) if earlier_doubt is None else earlier_doubt
        )
        await self._progress.save()
        started = time.monotonic()
        failure = await shift.inserter.insert(statement.shape, frames, token)
        shift.shared.metrics.insert_seconds.labels(shift.tenant.name).observe(time.monotonic() - started)

        if not failure:
            self._progress.note_intent(
                search=search.inserted(intent.search) if intent.search else Search(()), doubt=None
            )
            self._progress.note(
                bad_shapes=tuple(s for s in self._progress.cursor.bad_shapes if s != self._shape)
            )
            return shift.count_delivery(rows)
        shift.count_failure(failure, rows)
        if failure.refused and earlier_doubt is None:
            self._progress.note_intent(doubt=None)
        return await self._react(failure)

    async def _react(self, failure: Failure) -> None:
        self._last_failure = failure
        if failure.kind is Kind.STATEMENT:
            return await self._hold_then_divert(failure, Reason.BAD_STATEMENT)
        if failure.kind not in (Kind.ROW, Kind.TOO_BIG):
            raise Stuck(failure)
        if self._progress.intent.doubt is not None:
            if failure.kind is Kind.TOO_BIG and failure.code != 252:
                raise Stuck(failure, "the batch cannot be split, since an earlier try may have been written")
            if not await self._clear_doubt():
                return await self._hold_then_divert(failure, Reason.IN_DOUBT)
        if failure.kind is Kind.TOO_BIG:
            return await self._split(failure)
        self._need_dead_letters(failure)
        return await self._find_bad_rows(failure)

    async def _clear_doubt(self) -> bool:
        """If the table is as it was, the attempt in doubt met the same refusal and wrote nothing."""
        definition = await self._fresh_definition()
        if self._progress.intent.doubt != self._fingerprint(definition):
            return False
        self._progress.note_intent(doubt=None, search=self._search(await self._pieces()))
        return True

    async def _split(self, failure: Failure) -> None:
        state = self._search(await self._pieces())
        if ranges.count(search.attempt(state)) == 1:
            # Size is not the cause, then. Once it has passed, the rows must not go one at a time.
            self._progress.note_intent(search=replace(state, ceiling=0))
            raise Stuck(failure)
        self._progress.note_intent(search=search.too_big(state))

    async def _find_bad_rows(self, failure: Failure) -> None:
        pieces = await self._pieces()
        state = self._search(pieces)
        tried = search.attempt(state)
        if ranges.count(tried) == 1:
            verdict = Verdict(tried, _cause(Reason.BAD_ROW, failure))
            return await self._diverter.divert(pieces, [verdict], lambda state, _: search.found_bad(state))
        if self._dry_run_helps and await self._dry_run(pieces, state.rows):
            return None
        self._dry_run_helps = False
        hint = row_hint(failure) if pieces.format.has_records else None
        return self._progress.note_intent(search=search.refused(state, hint))

    async def _dry_run(self, pieces: Pieces, rows: Ranges) -> bool:
        """Dead-letters the rows that cannot be parsed, and says whether there were any."""
        shift, shape = self._shift, self._statement.shape
        columns = (await self._fresh_definition()).columns
        if shape.check is not None:
            return False  # what is sent is not what is stored, and the check has parsed it already

        async def parse(which: Ranges) -> Failure | None:
            shift.checkpoint()
            return await shift.inserter.dry_run(shape, pieces.body(which), columns)

        found = await find_unparsable(rows, parse)
        if found.unavailable and found.unavailable.kind is Kind.SERVER and not found.bad:
            raise Stuck(found.unavailable)
        verdicts = [
            Verdict(ranges.of([row]), _cause(Reason.BAD_ROW, failure)) for row, failure in found.bad.items()
        ]
        await self._diverter.divert(pieces, verdicts)
        if found.hopeless:
            await self._give_up(found.hopeless, len(found.bad))
        return bool(found.bad)

    async def _give_up(self, rows: Ranges, bad: int) -> None:
        last = self._last_failure
        error = f"not tried alone, after {bad} bad rows in its batch: replay it once the cause is mended. {last.message}"
        await self._diverter.divert(
            await self._pieces(), [Verdict(rows, Cause(Reason.MOSTLY_BAD, last.code, error))]
        )

    async def _hold_then_divert(self, failure: Failure, reason: Reason) -> None:
        """A replica may only be lagging an ALTER, so a shape gets a grace, once."""
        self._need_dead_letters(failure)
        cursor, grace = self._progress.cursor, self._shift.tenant.settings.dead_letters.statement_grace
        self._last_failure = held = replace(failure, kind=Kind.STATEMENT)
        waited = (
            time.time() - cursor.trouble.since if cursor.trouble and cursor.trouble.kind is held.kind else -1
        )
        if reason is Reason.IN_DOUBT:
            if waited < grace:
                raise Stuck(held, "the batch may be in the table already, and the table has changed since")
            return await self._divert_doubt(_cause(reason, failure))
        if self._shape not in cursor.bad_shapes:
            if waited < grace:
                raise Stuck(held)
            self._progress.note(bad_shapes=(*cursor.bad_shapes, self._shape)[-_REMEMBERED_SHAPES:])
        elif refusal := await self._shift.inserter.probe():
            raise Stuck(refusal)  # not this shape's fault: a setting of ours is wrong
        await self._divert_rest(_cause(reason, failure))
        return self._shift.end_trouble()

    async def _divert_doubt(self, cause: Cause) -> None:
        pieces, fingerprint = await self._pieces(), self._progress.intent.doubt
        if fingerprint is not None:
            which = search.attempt(self._search(pieces))
            await self._diverter.divert_whole(
                pieces, Verdict(which, cause), Doubt(pieces.token(which), fingerprint)
            )

    async def _divert_rest(self, cause: Cause) -> None:
        await self._divert_doubt(cause)
        pieces = await self._pieces()
        rows = self._search(pieces).rows
        if self._statement.shape.token and rows == pieces.all:
            await self._diverter.divert_whole(pieces, Verdict(rows, cause), None)
        elif rows:
            await self._diverter.divert(pieces, [Verdict(rows, cause)])
        self._progress.note_intent(search=Search(()))

    async def _divert_rejected(self) -> None:
        pieces, header = await self._pieces(), self._statement.parts[0].chunk.header
        rows = ranges.each(self._search(pieces).rows)
        await self._divert_invalid(pieces, [(row, header.causes[header.entries[row].cause]) for row in rows])

    async def _divert_invalid(self, pieces: Pieces, rows: Sequence[tuple[int, Cause]]) -> None:
        by_cause: dict[Cause, list[int]] = {}
        for row, cause in rows:
            by_cause.setdefault(cause, []).append(row)
        await self._diverter.divert(
            pieces, [Verdict(ranges.of(some), cause) for cause, some in by_cause.items()]
        )

    async def _checked(self, pieces: Pieces, which: Ranges) -> bytes | None:
        """The body to send, after the check that intake could not make. None if it found invalid rows."""
        if (options := self._statement.shape.check) is None:
            return pieces.body(which)
        await self._fresh_definition()
        checker = self._shift.shared.catalog.peek(self._shift.lane.key).checker(Options.from_pairs(options))
        assert checker
        framed = Framed(pieces.data(which), ranges.count(which))
        checked = await crunch(len(framed.data), checker.check, framed)
        if not checked.rejects:
            return checked.data
        self._last_failure = failure = Failure(Kind.ROW, 0, checked.rejects[0].error)
        self._need_dead_letters(failure)
        if self._progress.intent.doubt is not None and not await self._clear_doubt():
            await self._hold_then_divert(failure, Reason.IN_DOUBT)
            return None
        numbers = list(ranges.each(which))
        await self._divert_invalid(
            pieces, [(numbers[r.index], Cause(Reason.INVALID, 0, r.error)) for r in checked.rejects]
        )
        return None

    def _need_dead_letters(self, failure: Failure) -> None:
        if not self._shift.table.dead_letters.enabled:
            raise Stuck(failure, "rows were refused, and dead letters are off for this table")

    async def _pieces(self) -> Pieces:
        if self._unpacked is None:
            size = self._statement.size
            await self._memory.enter_async_context(
                self._shift.shared.unpacked.hold(self._shift.lane.id, size, least=size)
            )
            self._unpacked = await crunch(size, Pieces, self._statement)
        return self._unpacked

    def _search(self, pieces: Pieces) -> Search:
        return self._progress.intent.search or Search(pieces.all)

    async def _known(self) -> Known:
        shift, key = self._shift, self._shift.lane.key
        known = shift.shared.catalog.peek(key)
        if known.failure or not known.definition:
            known = await shift.shared.catalog.look(key)
        definition = known.definition
        if definition and definition.deduplicates is False and not shift.warned_of_repeats:
            shift.warned_of_repeats = True
            shift.log.warning(
                "this table does not deduplicate, so a retry after a crash or a lost reply can repeat rows",
                remedy=deduplication_remedy(key.table, definition.engine),
            )
        return known

    async def _fresh_definition(self) -> Definition:
        known = await self._shift.shared.catalog.look(self._shift.lane.key)
        if known.failure:
            self._shift.count_failure(known.failure, 0)
            raise Stuck(known.failure)
        assert known.definition
        return known.definition

    def _fingerprint(self, definition: Definition | None) -> str:
        """All that decides whether a row is refused. Empty if unknown, which equals no later one."""
        settings = msgspec.json.encode(self._shift.table.settings, order="sorted")
        return definition.fingerprint + hashlib.sha256(settings).hexdigest()[:8] if definition else ""


def _cause(reason: Reason, failure: Failure) -> Cause:
    return Cause(reason, failure.code, failure.message)
