"""Moves dead letters back into their lane, a page at a time, once each across a crash at any step.

A page is recorded, then staged in the lane, then removed from the dead letters. Staging it twice does no
harm: its chunks are numbered, and delivery skips a number that it has seen.
"""

import time
from collections.abc import Sequence

import structlog
from msgspec.structs import replace

from sidecar.deadletters.positions import Position, end_of, start_of
from sidecar.deadletters.service import PAGE_BYTES, PAGE_LETTERS, STORE_IS_OFF, DeadLetterService
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.formats.compression import compress
from sidecar.formats.registry import get_format
from sidecar.jetstream.errors import Conflict, TooLarge
from sidecar.lanes.chunk import Cause, Chunk, Entry, Header
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.records import REPLAYS_REMEMBERED, Cursor, Doubt, EndedReplay, Letters, Page, Replay
from sidecar.lanes.stream import Pool
from sidecar.lanes.writer import Writer
from sidecar.model import DeadLetter, Reason, ReplayResult, Selection
from sidecar.plugin import ReplayStatus
from sidecar.plugin_host.calls import PluginFailed
from sidecar.tasks import offload

log = structlog.get_logger()

_SEARCHED_FOR = (Reason.BAD_ROW, Reason.MOSTLY_BAD)
_SUSPECTS_A_PAGE = 500
"""The most rows in a page that ClickHouse has refused before. Each that fails again costs a few queries,
during which new rows wait. While at most a tenth have failed again, a page may be as large as all before it.
"""


class Replayer:
    def __init__(self, service: DeadLetterService, stream: DeadLetterStream) -> None:
        self._service = service
        self._stream = stream
        self._lane = stream.lane
        self._writer = Writer(service.namespace, stream.lane)

    async def step(self) -> bool:
        """Moves one page, and says whether there was anything to do."""
        state = await self._order_return(await self._stream.state())
        if not state.replays:
            return False
        job = state.replays[0]
        if not (job.page and job.page.staged):
            # A page goes only into a lane that is delivering, so that a replay cannot crowd out new rows.
            await self._lane.until(lambda cursor: _is_moving(cursor) or _needs_room(cursor))
        try:
            await self._move(job, state)
        except TooLarge as error:
            log.error("a replay was given up; its letters stay", table=job.selection.table, error=str(error))
            why = f"it was given up, and the rest of its letters stay: {error}"
            await self._stream.change(lambda now: _ended(now, why))
        return True

    async def note_error(self, error: str) -> None:
        """Shows it in status, and lets other replays go first where that is safe."""

        def note(state: Letters) -> Letters:
            if not state.replays:
                return state
            job, rest = replace(state.replays[0], error=error[:500]), state.replays[1:]
            return replace(state, replays=(job, *rest) if job.page else (*rest, job))

        await self._stream.change(note)

    async def _move(self, job: Replay, state: Letters) -> None:
        lane, page, staged_through = self._lane, job.page, 0
        was_interrupted = page is not None
        letters = await self._recorded_letters(job, page) if page else await self._next_letters(job)
        if not (page and page.staged):
            if not letters:
                await self._advance(job, None)
                return
            number = page.number if page else max(state.pages, lane.cursor.value.replayed[0]) + 1
            page = Page(number, tuple(x.position for x in letters), tuple(x.rows for x in letters))
            job = await self._advance(job, replace(job, page=page))
            chunks = await offload(sum(len(x.payload) for x in letters), replay_chunks, letters, number, job)
            settings = self._service.tenants.by_name[lane.key.tenant].settings.queue
            staged_through = (await self._writer.append(chunks, settings)).last
            self._service.namespace.signal(lane, Signal.HURRY)
            self._service.metrics.rows_replayed.labels(*lane.labels).inc(sum(page.rows))
            job = await self._advance(job, replace(job, page=replace(page, staged=True), last_page=number))
        await self._service.remove(lane, letters)
        epoch = lane.rows.epoch
        await lane.until(
            lambda cursor: (
                cursor.seq >= staged_through or cursor.epoch not in ("", epoch) or _needs_room(cursor)
            )
        )
        # Release 0.2.0 could record a page while a store that was down held earlier letters.
        after = job.selection.after if was_interrupted else page.positions[-1]
        done = replace(job, selection=replace(job.selection, after=after), done=job.done + sum(page.rows))
        await self._advance(job, replace(done, page=None, error=""))

    async def _next_letters(self, job: Replay) -> list[DeadLetter]:
        budget = self._service.namespace.budget(self._lane.key.tenant, Pool.QUEUE).ledger.value.budget
        size = min(PAGE_BYTES, max(1, budget // 16))
        letters = await self._service.page(self._lane, job.selection, min(PAGE_LETTERS, 1 + size // 64), size)
        failed = self._lane.cursor.value.failed_again.get(job.id, 0)
        most = _SUSPECTS_A_PAGE if 10 * failed > job.done else max(_SUSPECTS_A_PAGE, job.done)
        suspects = [n for n, letter in enumerate(letters) if letter.reason in _SEARCHED_FOR]
        return letters[: suspects[most]] if len(suspects) > most else letters

    async def _recorded_letters(self, job: Replay, page: Page) -> list[DeadLetter]:
        """What is left of an interrupted page. It may be in the lane, so it takes no other letters."""
        first, state = Position.parse(page.positions[0]), self._lane.letters.value
        if first.epoch == state.epoch and first.seq <= state.store.seq and not self._service.plugins.store:
            raise PluginFailed(STORE_IS_OFF)
        within = replace(job.selection, after=_just_before(first), before=f"{page.positions[-1]}~")
        letters = await self._service.page(self._lane, within, 2 * PAGE_LETTERS, 2 * PAGE_BYTES)
        wanted = set(page.positions)
        return [letter for letter in letters if letter.position in wanted]

    async def _advance(self, old: Replay, new: Replay | None) -> Replay:
        """Replaces the first job; with None, ends it, or only its page if that turned out empty."""
        if new is None and old.page:
            new = replace(old, page=None)

        def advance(state: Letters) -> Letters:
            if state.replays[:1] != (old,):
                raise Conflict("another sidecar has moved this replay")
            if not new:
                return _ended(state)
            pages = max(state.pages, new.page.number) if new.page else state.pages
            return replace(state, replays=(new, *state.replays[1:]), pages=pages)

        await self._stream.change(advance)
        if new is None:
            log.info(
                "a replay has finished", tenant=old.selection.tenant, table=old.selection.table, rows=old.done
            )
        return new or old

    async def _order_return(self, state: Letters) -> Letters:
        """Adds a replay of the parked rows, if the table has healed since they last returned."""
        healed = self._lane.cursor.value.healed
        if healed == state.returned:
            return state
        selection = parked_by(self._lane, state)
        total = self._stream.total(with_store=True).parked

        def order(now: Letters) -> Letters:
            if not now.epoch or any(job.selection.before == selection.before for job in now.replays):
                return replace(now, returned=healed)
            return replace(now, replays=(*now.replays, Replay(selection, total)), returned=healed)

        return await self._stream.change(order)


def progress(lane: Lane) -> tuple[ReplayStatus | None, tuple[ReplayResult, ...]]:
    """The replays under way as one, and the results of the latest whose rows have all had their try."""
    letters, cursor = lane.letters.value, lane.cursor.value
    waiting = [job for job in letters.ended if lane.has_backlog and job.last_page > cursor.replayed[0]]
    results = tuple(_result(job, cursor) for job in letters.ended if job not in waiting)
    if not (letters.replays or waiting):
        return None, results
    staged = sum(job.rows for job in waiting)
    status = ReplayStatus(
        done=staged + sum(job.done for job in letters.replays),
        total=staged + sum(max(job.total, job.done) for job in letters.replays),
        error=letters.replays[0].error or None if letters.replays else None,
    )
    return status, results


def _result(job: EndedReplay, cursor: Cursor) -> ReplayResult:
    failed, repeats = cursor.failed_again.get(job.id, 0), cursor.replays_deduplicated.get(job.id, 0)
    return ReplayResult(
        id=job.id,
        delivered=max(0, job.rows - failed - repeats),  # a binary body may count as one row, and fail as many
        failed_again=failed,
        deduplicated=repeats,
        finished_at=job.at,
        error=job.error or None,
    )


def _ended(state: Letters, error: str = "") -> Letters:
    """Removes the first replay, and keeps its result unless it was a return of parked rows."""
    now = time.time()
    ended = [EndedReplay(job.id, job.done, job.last_page, now, error) for job in state.replays[:1] if job.id]
    return replace(state, replays=state.replays[1:], ended=(*ended, *state.ended)[:REPLAYS_REMEMBERED])


def parked_by(lane: Lane, state: Letters) -> Selection:
    """What this lane parked. A store may also hold what other namespaces parked: they return that."""
    tenant, table = lane.labels
    after, before = start_of(state.epoch), end_of(state.epoch)
    return Selection(tenant=tenant, table=table, reason=Reason.PARKED.value, after=after, before=before)


def _is_moving(cursor: Cursor) -> bool:
    return not (cursor.trouble or cursor.parking or cursor.paused)


def _needs_room(cursor: Cursor) -> bool:
    """Whether it is stuck on full dead letters. A replay frees room there, so it must not wait for it."""
    return bool(cursor.trouble and cursor.trouble.needs_room)


def _just_before(position: Position) -> str:
    epoch, seq, ordinal = position
    return str(Position(epoch, seq, ordinal - 1)) if ordinal else start_of(epoch)


def _doubt_to_keep(letter: DeadLetter, selection: Selection) -> str:
    """An `in_doubt` letter is sent without further questions only if the operator has singled it out."""
    is_singled_out = selection.ids is not None or selection.reason == Reason.IN_DOUBT
    doubt = Doubt.decode(letter.doubt)
    if doubt and letter.reason == Reason.IN_DOUBT and is_singled_out:
        return doubt._replace(sent=None).encode()
    return letter.doubt


def replay_chunks(letters: Sequence[DeadLetter], number: int, job: Replay) -> list[Chunk]:
    """A chunk a shape; and one of its own for a letter with a token, or in a format that cannot merge."""
    groups: dict[object, list[DeadLetter]] = {}
    merges = {
        shape: get_format(shape.format, dict(shape.settings)).merges for shape in {x.shape for x in letters}
    }
    for letter in letters:
        alone = letter.doubt or letter.shape.token or not merges[letter.shape]
        groups.setdefault(letter.position if alone else letter.shape, []).append(letter)
    chunks = []
    for index, (group, members) in enumerate(groups.items()):
        data = b"".join(letter.payload for letter in members)
        reasons = sorted({letter.reason for letter in members})
        header = Header(
            shape=members[0].shape,
            rows=sum(letter.rows for letter in members),
            size=len(data),
            at=time.time(),
            alone=isinstance(group, str),
            replay=(number, index),
            job=job.id,
            renames=job.renames,
            doubt=_doubt_to_keep(members[0], job.selection),
            entries=[
                Entry(
                    x.id, len(x.payload), x.rows, x.received_at, x.sidecar, reasons.index(x.reason), x.sender
                )
                for x in members
            ],
            causes=[Cause(reason, 0, "") for reason in reasons],
        )
        chunks.append(Chunk(header, compress(data)))
    return chunks
