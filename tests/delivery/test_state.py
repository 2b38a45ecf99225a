"""A lane's next action and its cursor's transitions, with no server."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse.snapshot import Snapshot
from sidecar.delivery import bisection
from sidecar.delivery.batch import Batch
from sidecar.delivery.state import (
    Deliver,
    Retry,
    SetAside,
    SetParking,
    SetPaused,
    Situation,
    Sleep,
    WorkerState,
    next_action,
)
from sidecar.lanes import transitions as to
from sidecar.lanes.chunk import Cause, Chunk, Header, Stored
from sidecar.lanes.records import (
    Cursor,
    Intent,
    Orders,
    Parking,
    PendingDeadLetters,
    Search,
    Sent,
    Trouble,
    Verdict,
)
from sidecar.model import Kind, Shape
from sidecar.plugin import Park


def failing(kind=Kind.TABLE, parking=None, **more):
    return Cursor(trouble=Trouble("table", kind, 774, "read-only", 0, 1, **more), parking=parking)


NO_TOKEN = Intent(1, "", 1, doubt="", sent=Sent("id", Snapshot()))
MISSING_IN_DOUBT = Cursor(
    trouble=Trouble("table", Kind.TABLE, 60, "missing", 0, 1),
    intent=replace(NO_TOKEN, sent=Sent("id", Snapshot(), has_token=True)),
)
WAITING = {"retry_at": 109}
PARKING = WAITING | {"verdicts": {"quiet": None, "parks": Park()}}
SKIPPING = WAITING | {"orders": Orders(skip="-0")}
CASES = {
    "empty": ({}, Cursor(), None, Sleep(until_rows=True)),
    "filling": ({}, Cursor(), 0.5, Sleep(0.5)),
    "due": ({}, Cursor(), 0, Deliver()),
    "hurried": ({"hurry": True}, Cursor(), 0.5, Deliver()),
    "draining": ({"draining": True}, Cursor(), 0.5, Deliver()),
    "draining and empty": ({"draining": True}, Cursor(), None, Sleep(until_rows=True)),
    "an open batch": ({}, Cursor(intent=Intent(1, "", 1)), 0.5, Deliver()),
    "told to pause": ({"orders": Orders(paused=True)}, failing(), 0, SetPaused(True)),
    "paused": ({"orders": Orders(paused=True)}, Cursor(paused=True), 0, Sleep()),
    "told to resume": ({}, Cursor(paused=True), 0, SetPaused(False)),
    "backing off": (WAITING, failing(), 0, Sleep(9)),
    "retry due": ({}, failing(), None, Retry()),
    "a costly retry": ({}, failing(not_before=1060), 0, Sleep(60)),
    "a forced costly retry": ({"forced": True}, failing(not_before=1060), 0, Retry()),
    "skip": (SKIPPING, failing(), 0, SetAside(Cause("skipped", 774, "read-only"))),
    "skip without room": (SKIPPING | {"no_room": True}, failing(), 0, Sleep(9)),
    "skip of an earlier batch": ({"orders": Orders(skip="-0")}, Cursor(seq=1), 0, Deliver()),
    "told to park": (PARKING, failing(), 0, SetParking(Parking())),
    "parking": (PARKING, failing(parking=Parking()), 0, SetAside(Cause("parked", 774, "read-only"))),
    "parking in batches": (PARKING, failing(parking=Parking()), 0.5, Sleep(0.5)),
    "all parked": (PARKING, failing(parking=Parking()), None, Sleep(9, until_rows=True)),
    "parking without room": (PARKING | {"no_room": True}, failing(parking=Parking()), 0, Sleep(9)),
    "a doubt is not parked while its table is missing": (PARKING, MISSING_IN_DOUBT, 0, Sleep(9)),
    "a doubt without a token is not parked": (PARKING, replace(failing(), intent=NO_TOKEN), 0, Sleep(9)),
    "an outage is not parked": (PARKING, failing(Kind.SERVER), 0, Sleep(9)),
    "parked before a restart": (WAITING, failing(parking=Parking()), 0, Sleep(9)),
    "told to stop parking": (
        WAITING | {"verdicts": {"parks": None}},
        failing(parking=Parking()),
        0,
        SetParking(Parking(active=False)),
    ),
}


@pytest.mark.parametrize(("state", "cursor", "due_in", "action"), CASES.values(), ids=CASES)
def test_the_next_action(state, cursor, due_in, action):
    """Each state has one."""
    assert next_action(WorkerState(**state), cursor, Situation(due_in, True, 1000, 100)) == action


def test_nothing_is_parked_without_dead_letters():
    """Whatever a plugin says."""
    assert next_action(WorkerState(**PARKING), failing(), Situation(0, False, 1000, 100)) == Sleep(9)


class Crash(Exception):
    pass


class Model:
    """A lane of one-row chunks, a table that deduplicates by token, and a worker that dies at random."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.calm = False
        self.bad, self.last = set(), 0
        self.table, self.letters = {}, {}
        self.orders, self.saved = Orders(), Cursor()
        self.restart()

    def restart(self):
        self.cursor, self.state = self.saved, WorkerState()

    def happens(self, chance):
        return not self.calm and self.rng.random() < chance

    def note(self, transition, *args):
        self.cursor = transition(self.cursor, *args)

    def save(self, transition, *args):
        if self.happens(0.05):
            raise Crash
        self.note(transition, *args)
        self.saved = msgspec.json.decode(msgspec.json.encode(self.cursor), type=Cursor)
        if self.happens(0.05):
            raise Crash

    def step(self):
        self.state.take_orders(self.orders)
        due_in = 0 if self.last > self.cursor.seq else None
        match action := next_action(self.state, self.cursor, Situation(due_in, True, 0, 0)):
            case SetPaused(paused):
                self.save(to.pause_changed, paused)
            case SetParking(parking):
                self.save(to.parking_changed, parking)
            case SetAside(cause):
                self.deliver(cause)
            case Retry():
                self.save(to.healed)
            case Deliver():
                assert not self.orders.paused
                self.deliver()
            case Sleep():
                self.state.retry_now()
        return action

    def deliver(self, set_aside=None):
        batch, first = Batch("", (0, 0)), self.cursor.seq + 1
        for seq in range(first, (self.cursor.intent.last if self.cursor.intent else self.last) + 1):
            batch.add(Stored(seq, seq, 0, Chunk(Header(shape=Shape(), rows=1, size=1, at=0), b""), 0, 1))
        self.note(to.batch_opened, batch.new_intent())
        while True:
            self.store_letters()
            if not (search := self.cursor.intent.search or Search(((first, batch.last + 1),))).rows:
                break
            rows = search.attempt
            token = (first, batch.last, rows)
            if set_aside:
                self.reject(
                    rows, set_aside, bisection.without(search, rows), self.cursor.intent.doubt and token
                )
            elif not self.insert(search, rows, token):
                return
        self.note(to.statement_finished)
        self.save(to.batch_committed, batch.end, 0)

    def insert(self, search, rows, token):
        self.save(to.attempt_sent, "the table", None)
        if not (refused := self.bad.intersection(ranges.each(rows))) and not self.happens(0.1):
            self.table.setdefault(token, rows)
        if self.happens(0.1) or not (refused or token in self.table):  # no reply came
            self.state.back_off(1)
            self.save(to.backed_off, Trouble("table", Kind.TABLE, 0, "", 0, 1))
            return False
        if not refused:
            self.note(to.attempt_delivered, ranges.count(rows), bisection.without(search, rows))
        elif ranges.count(rows) == 1:
            self.reject(rows, Cause("bad_row", 0, ""), bisection.without(search, rows), None)
        else:
            self.note(to.doubt_cleared)
            self.note(to.attempt_changed, bisection.halved(search))
        return True

    def reject(self, rows, cause, rest, token):
        doubt = msgspec.json.encode(token).decode() if token else ""
        pending = PendingDeadLetters(
            (Verdict(rows, cause),), "", 0, self.cursor.dead_rows, 0, bool(token), doubt
        )
        self.save(to.letters_recorded, pending, rest)

    def store_letters(self):
        if pending := self.cursor.intent.pending_letters:
            self.letters.setdefault(pending.ordinal, pending)
            self.save(to.letters_stored, ranges.count(pending.verdicts[0].rows), [], "id")


@pytest.mark.parametrize("seed", range(40))
def test_every_row_ends_in_one_place(seed):
    """Through crashes, lost replies, pauses, skips and parking; and in calm the lane then comes to rest."""
    lane = Model(seed)
    for _ in range(300):
        for _ in range(lane.rng.choice([0, 0, 1, 6])):
            lane.last += 1
            lane.bad |= {lane.last} if lane.happens(0.1) else set()
        if lane.happens(0.2):
            lane.orders = Orders(lane.happens(0.2), lane.cursor.place if lane.happens(0.3) else "")
        if lane.happens(0.3):
            lane.state.verdicts = {"plugin": Park() if lane.happens(0.7) else None}
        try:
            lane.step()
        except Crash:
            lane.restart()
    lane.calm, lane.orders = True, Orders()
    assert [lane.step() for _ in range(10)][-1] == Sleep(until_rows=True)

    inserted = {msgspec.json.encode(token).decode(): rows for token, rows in lane.table.items()}
    aside = [d.verdicts[0].rows for d in lane.letters.values() if d.doubt not in inserted]
    found = [row for rows in (*inserted.values(), *aside) for row in ranges.each(rows)]
    assert sorted(found) == list(range(1, lane.last + 1))
    assert lane.saved.delivered_total + lane.saved.dead_rows == lane.last
