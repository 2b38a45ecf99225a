"""What the KV bucket remembers of a lane. These are stored formats: see docs/storage.md."""

import sys
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Struct, field

from sidecar import ranges
from sidecar.clickhouse.snapshot import Snapshot
from sidecar.lanes.chunk import Cause
from sidecar.model import Column, Kind, LaneKey, Pairs, Reason, Selection
from sidecar.ranges import Ranges

REPLAYS_REMEMBERED = 10


class _Fields(Struct, frozen=True, omit_defaults=True):
    pass


class Search(_Fields, frozen=True):
    """Progress through a statement that is not inserted whole. `delivery.bisection` changes it."""

    rows: Ranges
    """The rows that are neither inserted nor dead letters yet."""
    cuts: tuple[int, ...] = ()
    """The row numbers at which the next attempts end, in ascending order."""
    start: int = 0
    """The next attempt leaves out the rows before this one, which wait for the table to take any other."""
    refusals: int = 0
    """How many inserts were refused for a row that ClickHouse could not name."""

    @property
    def attempt(self) -> Ranges:
        """The rows of the next insert."""
        return ranges.within(self.rows, self.start, self.cuts[0] if self.cuts else sys.maxsize)

    @property
    def passed_over(self) -> Ranges:
        """The rows that the next insert overtakes."""
        return ranges.within(self.rows, 0, self.start)


NOTHING_LEFT = Search(())


class Verdict(_Fields, frozen=True):
    rows: Ranges
    cause: Cause


class PendingDeadLetters(_Fields, frozen=True):
    """Rows that are being appended to the dead-letter stream, after its sequence `after`."""

    verdicts: tuple[Verdict, ...]
    epoch: str
    after: int
    ordinal: int
    at: float
    whole: bool = False
    """The rows stay together as one letter."""
    doubt: str = ""

    @property
    def parks(self) -> bool:
        return self.verdicts[0].cause.reason == Reason.PARKED


class Conversion(_Fields, frozen=True):
    """Bodies in a binary format that are being sent as single rows. `delivery.binary` reads them."""

    columns: tuple[Column, ...]
    """Those of the table by which they are read."""
    pieces: Ranges
    """Of the open statement."""
    merged: Ranges
    """The later statements whose rows follow, by the `Intent.done` at which each would have its turn."""
    rest: Search
    """What is left of the open statement afterwards."""
    cause: Cause = Cause(Reason.BAD_ROW, 0, "")
    """Why the pieces were refused, if they were."""
    is_part: bool = False
    """The open statement has, or had, other pieces."""
    rows: int = 0


class Sent(_Fields, frozen=True):
    """What it takes to find out later what became of an attempt. `delivery.doubt` does that."""

    query_id: str
    """The same for each try of the attempt."""
    before: Snapshot
    has_token: bool = False
    """It went under a token that all its tables were set up to remember."""
    is_joined: bool = False
    """Its rows went in the text of a query, which made one block of them. A retry must do the same."""


class Doubt(NamedTuple):
    """What a dead letter must remember of an insert that may have been written."""

    token: str
    fingerprint: str
    sent: Sent | None = None

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "Doubt | None":
        return msgspec.json.decode(text, type=cls) if text else None


class Intent(_Fields, frozen=True):
    """The batch being sent, and how far it has got. It alone decides what each token covers."""

    last: int
    """The batch is the chunks after the cursor, through this sequence."""
    digest: str
    size: int
    done: int = 0
    """How many of its statements are finished. The fields below concern the next."""
    search: Search | None = None
    doubt: str | None = None
    """Set while the current attempt may have been written: the table's fingerprint when it was first sent."""
    sent: Sent | None = None
    """Goes with `doubt`. Without it, the attempt is sent again under its token."""
    new_tokens: int = 0
    """How often the statement's tokens were changed, because a crash may have logged one without its rows."""
    pending_letters: PendingDeadLetters | None = field(default=None, name="diversion")
    token: str = ""
    """If set, the attempt in doubt was sent under this token. Only version 2 wrote it."""
    first: int = 0
    """The statement that goes first, so that those before it go last. Only version 2 wrote it."""
    landed: bool = False
    """The table has taken rows of this batch."""
    conversion: Conversion | None = None
    """While it is set, `search`, `doubt`, `pending_letters` and `token` concern its rows."""
    merged: Ranges = ()
    """The statements ahead that are finished already, as in `Conversion.merged`."""
    in_order: Ranges = ()
    """The chunks, counted from 0, that begin a new statement rather than overtake another chunk."""

    @property
    def is_untouched(self) -> bool:
        """Whether no statement is finished, and none can have reached the table."""
        is_begun = self.new_tokens or (self.conversion and self.conversion.is_part)
        return not (self.done or self.landed or is_begun) and self.doubt is None


class Trouble(_Fields, frozen=True):
    scope: Literal["table", "server"]
    kind: Kind
    code: int
    message: str
    since: float
    attempts: int
    not_before: float = 0
    """Holds across restarts, for a retry that would repeat rows."""
    retry_at: float = 0
    """When the worker means to try next. Only status reads it."""
    needs_room: bool = False
    """The table works, and the lane waits for room among its dead letters."""


class Parking(_Fields, frozen=True):
    active: bool = True
    returns: bool = True
    batch_in_doubt: str = field(default="", name="witness")
    """The id of a parked batch in doubt, whose insert would prove that the table has healed."""


class Outcome(_Fields, frozen=True):
    """Rows of an awaited chunk that became dead letters."""

    seq: int
    rows: Ranges
    cause: Cause
    at: float
    of: int = 0
    """The rows of the chunk, if intake could not count them."""


class Repeats(_Fields, frozen=True):
    """How many rows `dedupe` has dropped of a request in an awaited chunk."""

    seq: int
    row: int
    """One of the request's rows in that chunk."""
    rows: int
    at: float


class Losses(_Fields, frozen=True):
    """What NATS has ever lost of one of a lane's streams."""

    events: int = 0
    rows: int = 0
    """As far as they could be counted."""
    last: str = ""
    """The latest loss in words."""
    at: float = 0

    def plus(self, rows: int, what: str, at: float) -> "Losses":
        return Losses(self.events + 1, self.rows + rows, what, at)


class Retiring(_Fields, frozen=True):
    """One sidecar's claim to delete the lane's sealed stream."""

    at: float
    whole: bool
    """The lane's records go too."""


class Cursor(_Fields, frozen=True):
    """Changed only by the functions of `transitions`, which the lane's `CursorOwner` applies."""

    version: ClassVar[int] = 3

    epoch: str = ""
    seq: int = 0
    """Everything through this sequence is in the table or among the dead letters."""
    mark: int = 0
    intent: Intent | None = None
    trouble: Trouble | None = None
    parking: Parking | None = None
    paused: bool = False
    """The worker has seen the order to pause, and has no insert under way."""
    healed: int = 0
    """Rises whenever parked rows are due to return."""
    replayed: tuple[int, int] = (0, 0)
    bad_shapes: tuple[str, ...] = ()
    """Shapes that failed for longer than `statement_grace`, whose later rows become dead letters at once."""
    outcomes: tuple[Outcome, ...] = ()
    outcomes_expired_through: int = field(default=0, name="forgotten")
    """The outcomes of chunks up to this sequence may have been dropped."""
    dead_epoch: str = ""
    dead_rows: int = 0
    """The rows that the dead-letter lane has ever taken."""
    delivered_total: int = 0
    dead_lettered_total: int = 0
    retries_total: int = 0
    failed_again: dict[str, int] = {}
    """For each of the latest replays, by its id: how many of its rows have become dead letters again."""
    passed: int = 0
    """The rows of all the chunks that the cursor has moved past."""
    gaps: Ranges = ()
    """Sequences ahead that are lost and have been counted."""
    lost: Losses = Losses()
    progressed_at: float = 0
    """When `progress` last changed."""
    retiring: Retiring | None = None
    """Set by `retirement.remove`, the only other writer."""
    deduplicated_total: int = 0
    replays_deduplicated: dict[str, int] = {}
    """Like `failed_again`, for the rows that `dedupe` has dropped."""
    repeats: tuple[Repeats, ...] = ()
    """Apart from `outcomes`, which they would crowd out on a table where repeats are usual."""
    repeats_expired_through: int = 0
    dedupe_warning: str = ""
    """Why repeats may land in spite of the table's `dedupe`. It holds until `dedupe_warning_until`."""
    dedupe_warning_until: float = 0

    @staticmethod
    def migrate(old: dict[str, Any]) -> dict[str, Any]:
        """Turns the fields of version 1 or 2 into those of today. Only their searches differ."""
        intent = old.get("intent") or {}
        if intent.get("search"):
            intent["search"] = _migrated_search(intent["search"])
        if intent.get("conversion"):
            intent["conversion"]["rest"] = _migrated_search(intent["conversion"]["rest"])
        return old

    @property
    def progress(self) -> object:
        """Changes with each commit, insert and stored dead letter, and with a pause or its end."""
        settled = self.delivered_total + self.deduplicated_total
        return self.epoch, self.seq, settled, self.dead_rows, self.paused

    @property
    def place(self) -> str:
        """Names the next batch, whether or not it has been formed."""
        return f"{self.epoch}-{self.seq}"


class BacklogCheckpoint(_Fields, frozen=True):
    """What a lane held at one moment, from which a later loss is noticed and counted."""

    key: LaneKey | None = None
    """So that the lane is still found when its streams are gone."""
    epoch: str = ""
    losses: int = 0
    """The cursor's `lost.events` at that moment. A loss uses the checkpoint up."""
    through: int = 0
    mark: int = 0
    total: int = 0
    """What the cursor's `passed` will be at `through`."""
    at: float = 0

    def covers(self, cursor: Cursor) -> bool:
        """Whether some of the rows that it counts should still be waiting."""
        return (self.epoch, self.losses) == (cursor.epoch, cursor.lost.events) and self.through > cursor.seq


class Orders(_Fields, frozen=True):
    """What the operator wants of the worker."""

    paused: bool = False
    skip: str = ""
    """The `Cursor.place` of a batch to be sent to the dead letters."""
    nudges: int = 0
    """Rises to ask for a retry now."""
    acknowledged: tuple[float, float] = (0, 0)
    """The `Losses.at` of the rows and of the dead letters that the operator has taken note of."""


class HandoverCursor(_Fields, frozen=True):
    """A plugin's cursor on the dead-letter lane, and its intent."""

    seq: int = 0
    ordinal: int = 0
    through: int = 0
    """If above `seq`: the letters being handed over end here."""
    skip: Ranges = ()
    """Rows that the hand-over leaves out: they had gone when it began, or their room was needed since."""


class LetterCount(_Fields, frozen=True):
    rows: int = 0
    parked: int = 0
    """The part of `rows` that is parked."""


class FirstParked(_Fields, frozen=True):
    received_at: float
    parked_at: float


class Page(_Fields, frozen=True):
    """Dead letters being moved back into their lane."""

    number: int
    positions: tuple[str, ...]
    rows: tuple[int, ...]
    staged: bool = False


class Replay(_Fields, frozen=True):
    selection: Selection
    total: int
    done: int = 0
    page: Page | None = None
    error: str = ""
    id: str = ""
    """Empty for the return of parked rows, which nobody ordered."""
    renames: Pairs = ()
    last_page: int = 0


class EndedReplay(_Fields, frozen=True):
    """A replay that has put all its rows back. All have been tried once the cursor is past `last_page`."""

    id: str
    rows: int
    last_page: int
    at: float
    error: str = ""


class Letters(_Fields, frozen=True):
    """The state of a lane's dead letters. Rows are named by their ordinal in the dead-letter lane."""

    epoch: str = ""
    gone: Ranges = ()
    """Replayed, purged or dropped, whether or not their messages are deleted yet."""
    untidy: Ranges = ()
    """The sequences at which gone rows may still take up room."""
    store: HandoverCursor = HandoverCursor()
    """Letters behind this cursor live in the store, no longer here."""
    observers: dict[str, HandoverCursor] = {}
    replays: tuple[Replay, ...] = ()
    ended: tuple[EndedReplay, ...] = ()
    """The latest, newest first."""
    pages: int = 0
    returned: int = 0
    """The `Cursor.healed` for which a return of parked rows was last ordered."""
    lost: Losses = Losses()
    stored: LetterCount = LetterCount()
    """What the store holds. It rises in the same write that moves `store`, so each letter counts once."""
    counted_at: float = 0
    """When `stored` was last known to be right. The store's TTL deletes letters without telling us."""
    parked: Ranges = ()
    """The parked rows that are still in NATS."""
    first_parked: FirstParked | None = None
    """Set while there are parked rows, in NATS or in the store."""


class Lease(_Fields, frozen=True):
    holder: str = ""
    """A member's id. The lease lasts as long as that member's heartbeat."""


def _migrated_search(old: dict[str, Any]) -> dict[str, Any]:
    """Keeps the rows of the next attempt exactly, since that attempt may be in the table already."""
    rows = tuple((start, stop) for start, stop in old["rows"])
    if old.get("singles"):
        attempt = ranges.of(old["singles"][:1])
    elif old.get("suspects"):
        attempt = ranges.head(rows, max(1, old["suspects"] - old.get("stride", 0)))
    else:
        limits = [old[name] for name in ("window", "ceiling") if old.get(name)]
        attempt = ranges.head(rows, min(limits, default=ranges.count(rows)))
    if not attempt:
        return {"rows": rows}
    return {"rows": rows, "start": attempt[0][0], "cuts": [attempt[-1][1]]}
