"""How a lane's record counts its dead letters. Pure."""

from collections.abc import Sequence

from msgspec.structs import replace

from sidecar import ranges
from sidecar.lanes.records import FirstParked, LetterCount, Letters
from sidecar.model import DeadLetter, Reason
from sidecar.ranges import Ranges


def in_nats(state: Letters, rows: Ranges) -> Ranges:
    """Those of `rows` that have neither gone nor moved on to the store."""
    return rows and ranges.minus(ranges.minus(rows, ranges.span(0, state.store.ordinal)), state.gone)


def with_stored(state: Letters, added: Sequence[DeadLetter], removed: Sequence[DeadLetter] = ()) -> Letters:
    """The store may have held letters that were never counted here, so no figure goes below zero."""
    rows, parked = state.stored.rows, state.stored.parked
    for sign, letters in ((1, added), (-1, removed)):
        rows += sign * sum(letter.rows for letter in letters)
        parked += sign * sum(letter.rows for letter in letters if letter.reason == Reason.PARKED)
    return replace(state, stored=LetterCount(max(0, rows, parked), max(0, parked)))


def with_first_parked(state: Letters, letters: Sequence[DeadLetter]) -> Letters:
    parked = (FirstParked(x.received_at, x.failed_at) for x in letters if x.reason == Reason.PARKED)
    return replace(state, first_parked=state.first_parked or next(parked, None))


def without_departed(state: Letters) -> Letters:
    """Forgets the parked rows that have left."""
    state = replace(state, parked=in_nats(state, state.parked))
    return state if state.parked or state.stored.parked else replace(state, first_parked=None)
