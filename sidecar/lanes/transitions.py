"""Every change that a lane's cursor can undergo, as a pure function from the old cursor to the new."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sidecar import ranges
from sidecar.lanes.audit import Damage
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import (
    REPLAYS_REMEMBERED,
    Conversion,
    Cursor,
    Intent,
    Outcome,
    Parking,
    PendingDeadLetters,
    Repeats,
    Search,
    Sent,
    Trouble,
)
from sidecar.model import Reason
from sidecar.ranges import Ranges

OUTCOME_SECONDS = 60
MAX_OUTCOMES = 200
"""A waiting client must hear of its dead letters within these bounds, or it is told that time ran out."""


class BatchEnd(NamedTuple):
    """What the cursor must know of a batch in order to move past it."""

    last: int
    mark: int
    rows: int
    replayed: tuple[int, int]


def open_intent(cursor: Cursor) -> Intent:
    assert cursor.intent, "no batch is open"
    return cursor.intent


# The stream.


def stream_seen(cursor: Cursor, epoch: str, seq: int) -> Cursor:
    """The cursor takes up a stream, which holds what comes after `seq`, with nothing lost on the way."""
    return replace(cursor, epoch=epoch, seq=seq, retiring=None)


def damage_found(cursor: Cursor, damage: Damage, now: float) -> Cursor:
    """A client that waits for rows at or before the damage is not told that they were delivered."""
    if (damage.epoch, damage.seq) != (cursor.epoch, cursor.seq):  # all that it says of positions is void
        cursor = replace(
            cursor, epoch=damage.epoch, seq=damage.seq, outcomes=(), outcomes_expired_through=0, gaps=()
        )
        cursor = replace(cursor, repeats=(), repeats_expired_through=0)
    gaps = ranges.union(cursor.gaps, damage.gaps)
    return replace(
        cursor,
        intent=cursor.intent if damage.keeps_intent else None,
        gaps=gaps,
        outcomes_expired_through=max(cursor.outcomes_expired_through, gaps[-1][1] - 1 if gaps else 0),
        lost=cursor.lost.plus(damage.rows, str(damage), now),
    )


def saved(cursor: Cursor, before: Cursor, now: float) -> Cursor:
    return cursor if cursor.progress == before.progress else replace(cursor, progressed_at=now)


# A batch.


def batch_opened(cursor: Cursor, intent: Intent) -> Cursor:
    """An intent that is there already stays, since it decides what each token covers."""
    return replace(cursor, intent=cursor.intent or intent)


def statement_finished(cursor: Cursor) -> Cursor:
    intent = open_intent(cursor)
    finished = ranges.union(ranges.span(0, intent.done + 1), intent.merged)
    intent = replace(intent, done=finished[0][1], merged=finished[1:], search=None, new_tokens=0)
    return doubt_cleared(replace(cursor, intent=intent))


def conversion_opened(cursor: Cursor, conversion: Conversion) -> Cursor:
    intent = open_intent(cursor)
    assert intent.doubt is None, "an attempt that may have been written must keep its rows"
    return replace(cursor, intent=replace(intent, conversion=conversion, search=None))


def conversion_finished(cursor: Cursor) -> Cursor:
    intent = open_intent(cursor)
    assert intent.conversion
    merged, rest = ranges.union(intent.merged, intent.conversion.merged), intent.conversion.rest
    intent = replace(intent, conversion=None, merged=merged, search=rest)
    return doubt_cleared(replace(cursor, intent=intent))


def batch_withdrawn(cursor: Cursor) -> Cursor:
    """The next try forms the batch afresh, with the rows that have come since."""
    assert open_intent(cursor).is_untouched
    return replace(cursor, intent=None)


def batch_committed(cursor: Cursor, batch: BatchEnd, now: float) -> Cursor:
    old = [o for o in cursor.outcomes if o.at < now - OUTCOME_SECONDS and o.seq <= cursor.seq]
    cursor = _expire_repeats(cursor, sum(each.at < now - OUTCOME_SECONDS for each in cursor.repeats))
    ahead = ranges.minus(cursor.gaps, ranges.span(0, batch.last + 1))
    cursor = replace(_expire_outcomes(cursor, old), passed=cursor.passed + batch.rows, gaps=ahead)
    return replace(cursor, seq=batch.last, mark=batch.mark, intent=None, replayed=batch.replayed)


# An attempt to insert rows of the open statement.


def attempt_sent(cursor: Cursor, fingerprint: str, sent: Sent | None) -> Cursor:
    """The attempt is in doubt until ClickHouse answers. A retry keeps what is known of the first try."""
    intent = open_intent(cursor)
    doubt = fingerprint if intent.doubt is None else intent.doubt
    return replace(cursor, intent=replace(intent, doubt=doubt, sent=intent.sent or sent))


def attempt_sent_elsewhere(cursor: Cursor) -> Cursor:
    """A try goes to another server than the first did, so no one server can tell what has happened."""
    intent = open_intent(cursor)
    assert intent.sent
    sent = replace(intent.sent, before=replace(intent.sent.before, server=""))
    return replace(cursor, intent=replace(intent, sent=sent))


def doubt_cleared(cursor: Cursor) -> Cursor:
    """The attempt is known to have written nothing."""
    return replace(cursor, intent=replace(open_intent(cursor), doubt=None, sent=None, token=""))


def tokens_renewed(cursor: Cursor) -> Cursor:
    intent = open_intent(cursor)
    return replace(cursor, intent=replace(intent, new_tokens=intent.new_tokens + 1))


def attempt_changed(cursor: Cursor, search: Search) -> Cursor:
    intent = open_intent(cursor)
    assert intent.doubt is None, "an attempt that may have been written must keep its rows"
    return replace(cursor, intent=replace(intent, search=search))


def attempt_delivered(cursor: Cursor, rows: int, rest: Search) -> Cursor:
    cursor = attempt_changed(doubt_cleared(cursor), rest)
    intent = open_intent(cursor)
    return rows_delivered(replace(cursor, intent=replace(intent, landed=intent.landed or rows > 0)), rows)


def rows_delivered(cursor: Cursor, rows: int) -> Cursor:
    return replace(cursor, delivered_total=cursor.delivered_total + rows)


def rows_deduplicated(
    cursor: Cursor, rows: int, requests: Sequence[Repeats], replays: Mapping[str, int]
) -> Cursor:
    """Also notes whose rows they were, so that receipts and replays can report those that landed."""
    cursor = replace(
        cursor,
        deduplicated_total=cursor.deduplicated_total + rows,
        replays_deduplicated=_plus(cursor.replays_deduplicated, replays),
        repeats=(*cursor.repeats, *requests),
    )
    return _expire_repeats(cursor, len(cursor.repeats) - MAX_OUTCOMES)


def dedupe_warned(cursor: Cursor, warning: str, until: float) -> Cursor:
    return replace(cursor, dedupe_warning=warning, dedupe_warning_until=until)


def retries_parked(cursor: Cursor, awaited: Mapping[int, Ranges], now: float) -> Cursor:
    """`awaited` has the rows of retries that were dropped, by the first sequence of their chunks."""
    cause = Cause(Reason.PARKED, 0, "")
    outcomes = (*cursor.outcomes, *(Outcome(seq, rows, cause, now) for seq, rows in awaited.items()))
    return _expire_outcomes(replace(cursor, outcomes=outcomes), outcomes[:-MAX_OUTCOMES])


def attempt_failed(cursor: Cursor) -> Cursor:
    return replace(cursor, retries_total=cursor.retries_total + 1)


def bad_shapes_changed(cursor: Cursor, bad_shapes: tuple[str, ...]) -> Cursor:
    return replace(cursor, bad_shapes=bad_shapes)


# Dead letters on their way.


def letters_recorded(cursor: Cursor, pending: PendingDeadLetters, rest: Search) -> Cursor:
    """Rows leave the search in the same write that records them as dead letters to be."""
    intent = open_intent(doubt_cleared(cursor))
    return replace(cursor, intent=replace(intent, pending_letters=pending, search=rest))


def letters_moved(cursor: Cursor, pending: PendingDeadLetters) -> Cursor:
    """The dead-letter stream was lost, so the same letters go to the new one."""
    return replace(cursor, intent=replace(open_intent(cursor), pending_letters=pending))


def letters_stored(
    cursor: Cursor, rows: int, outcomes: Sequence[Outcome], first_id: str, replayed: Mapping[str, int] = {}
) -> Cursor:
    """`first_id` names the first of the letters. `replayed` counts their rows by replay."""
    intent, parking = open_intent(cursor), cursor.parking
    pending = intent.pending_letters
    assert pending
    if pending.parks and pending.doubt and parking and not parking.batch_in_doubt:
        parking = replace(parking, batch_in_doubt=first_id)
    cursor = replace(
        cursor,
        intent=replace(intent, pending_letters=None),
        parking=parking,
        dead_epoch=pending.epoch,
        failed_again=_plus(cursor.failed_again, replayed),
        dead_rows=pending.ordinal + rows,
        dead_lettered_total=cursor.dead_lettered_total + (0 if pending.parks else rows),
        outcomes=(*cursor.outcomes, *outcomes),
    )
    return _expire_outcomes(cursor, cursor.outcomes[:-MAX_OUTCOMES])


# The lane's health.


def backed_off(cursor: Cursor, trouble: Trouble) -> Cursor:
    return replace(cursor, trouble=trouble)


def recovered(cursor: Cursor) -> Cursor:
    return replace(cursor, trouble=None)


def parking_changed(cursor: Cursor, parking: Parking | None) -> Cursor:
    return replace(cursor, parking=parking)


def healed(cursor: Cursor) -> Cursor:
    """Parking ends, and the parked rows are due back if the plugin that parked them asked for that."""
    returns = bool(cursor.parking and cursor.parking.returns)
    return replace(cursor, trouble=None, parking=None, healed=cursor.healed + returns)


def abandoned(cursor: Cursor) -> Cursor:
    """The table is missing and no rows wait for it, so it is no longer failing."""
    return replace(cursor, trouble=None, parking=None)


def pause_changed(cursor: Cursor, paused: bool) -> Cursor:
    """A pause is no part of a failure: the clock that leads to parking starts again after it."""
    return replace(cursor, paused=paused, trouble=None)


def _plus(counts: dict[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """Adds to rows by replay, of which only the latest are kept."""
    counts = counts | {job: counts.get(job, 0) + rows for job, rows in more.items()}
    return dict(list(counts.items())[-3 * REPLAYS_REMEMBERED :])


def _expire_repeats(cursor: Cursor, count: int) -> Cursor:
    """Forgets this many of the oldest."""
    if count <= 0:
        return cursor
    through = max(cursor.repeats_expired_through, *(each.seq for each in cursor.repeats[:count]))
    return replace(cursor, repeats=cursor.repeats[count:], repeats_expired_through=through)


def _expire_outcomes(cursor: Cursor, old: Sequence[Outcome]) -> Cursor:
    return replace(
        cursor,
        outcomes=tuple(outcome for outcome in cursor.outcomes if outcome not in old),
        outcomes_expired_through=max([cursor.outcomes_expired_through, *(outcome.seq for outcome in old)]),
    )
