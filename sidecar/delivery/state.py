"""What a lane's worker keeps in memory beside the cursor, and what it should do next. Pure."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from sidecar.clickhouse import codes
from sidecar.lanes.chunk import Cause
from sidecar.lanes.lane import Signal
from sidecar.lanes.records import Cursor, Orders, Parking
from sidecar.model import Kind, Reason
from sidecar.plugin import Park

TABLE_FAULTS = (Kind.TABLE, Kind.VIEW, Kind.TOO_BIG)
"""Only these can be parked. A lane that goes from one of them to another counts as failing all along."""


@dataclass
class WorkerState:
    """None of this is stored. A worker that starts afresh only tries sooner and asks the plugins again."""

    orders: Orders | None = None
    """As last read."""
    orders_changed: bool = True
    retry_at: float = 0
    """By the monotonic clock."""
    forced: bool = False
    """The operator has asked for the next retry, so it is made even if it repeats rows."""
    verdicts: dict[str, Park | None] = field(default_factory=dict)
    """What each plugin has said about the current failure."""
    no_room: bool = False
    """The dead letters were full when rows were last to be parked or skipped."""
    hurry: bool = False
    """The next batch does not wait to fill."""
    draining: bool = False
    """No batch waits to fill any more."""
    retiring: bool = False

    def hear(self, signal: Signal, cursor: Cursor) -> None:
        self.hurry |= signal in (Signal.HURRY, Signal.CRAMPED)
        self.orders_changed |= signal is Signal.ORDERS
        if signal is Signal.ROOM:
            self.no_room = False
            if cursor.trouble and cursor.trouble.needs_room:
                self.retry_now()

    def take_orders(self, orders: Orders) -> None:
        if self.orders and self.orders.nudges != orders.nudges:
            self.retry_now(forced=True)
        self.orders = orders

    def retry_now(self, *, forced: bool = False) -> None:
        self.retry_at = 0
        self.forced |= forced

    def back_off(self, until: float) -> None:
        self.retry_at, self.forced, self.no_room = until, False, False


@dataclass(frozen=True)
class Situation:
    """What the worker has just seen of the world outside its own state."""

    due_in: float | None
    """Seconds until the waiting rows make a batch; None if no rows wait."""
    keeps_dead_letters: bool
    time: float
    monotonic: float
    dedupes: bool = False
    keeps_order: bool = False


@dataclass(frozen=True)
class Deliver:
    pass


@dataclass(frozen=True)
class Retry:
    """Probe the failing table, and deliver what waits if it answers."""


@dataclass(frozen=True)
class SetAside:
    """Make dead letters of the next batch without trying it."""

    cause: Cause


@dataclass(frozen=True)
class SetPaused:
    paused: bool


@dataclass(frozen=True)
class SetParking:
    parking: Parking | None


@dataclass(frozen=True)
class Sleep:
    seconds: float | None = None
    until_rows: bool = False
    """Whether any new row ends it. Otherwise only a full batch does, and only in a healthy lane."""


Action = Deliver | Retry | SetAside | SetPaused | SetParking | Sleep


def next_action(state: WorkerState, cursor: Cursor, now: Situation) -> Action:
    orders, trouble, due = state.orders or Orders(), cursor.trouble, now.due_in
    if due is not None and (cursor.intent or state.hurry or state.draining):
        due = 0
    if orders.paused != cursor.paused:
        return SetPaused(orders.paused)
    if cursor.paused:
        return Sleep()
    code, error = (trouble.code, trouble.message) if trouble else (0, "")
    if cursor.place == orders.skip and due is not None and not state.no_room:
        return SetAside(Cause(Reason.SKIPPED, code, error))
    if not (trouble or cursor.parking):
        return Deliver() if due == 0 else Sleep(due, until_rows=due is None)

    spaced = trouble.not_before - now.time if trouble and not state.forced else 0
    if (left := max(state.retry_at - now.monotonic, spaced)) <= 0:
        return Retry()
    may_park = trouble and trouble.kind in TABLE_FAULTS and now.keeps_dead_letters
    may_park = may_park and not _must_stay_first(cursor, now)
    may_park = may_park and not now.keeps_order  # parked rows return behind those that have come since
    verdict = next(filter(None, state.verdicts.values()), None) if may_park else None
    parking = cursor.parking
    if verdict:
        parking = replace(parking or Parking(), active=True, returns=verdict.return_when_healed)
    elif parking and (state.verdicts or not may_park):  # after a restart, it holds until a plugin answers
        parking = replace(parking, active=False)
    if parking != cursor.parking:
        return SetParking(parking)
    if not verdict or state.no_room:
        return Sleep(left)
    if due == 0:
        return SetAside(Cause(Reason.PARKED, code, error))
    return Sleep(min(left, due or left), until_rows=due is None)


def _must_stay_first(cursor: Cursor, now: Situation) -> bool:
    """Whether no later row may overtake a batch in doubt.

    The ids of its rows are not stored yet, and without a token, later rows could hide whether it has landed.
    While its table is missing, nobody can say whether the token still holds.
    """
    intent, trouble = cursor.intent, cursor.trouble
    if not intent or intent.doubt is None:
        return False
    is_missing = trouble is not None and trouble.kind is Kind.TABLE and trouble.code in codes.MISSING
    return now.dedupes or is_missing or bool(intent.sent and not intent.sent.has_token)
