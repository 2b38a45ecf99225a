"""What hooks are told. Each is frozen and built by keyword, so a new field breaks no plugin."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sidecar.model import Column, DeadLetter, Kind, ReplayResult


@dataclass(frozen=True, kw_only=True)
class BeforeStore:
    tenant: str
    table: str
    received_at: float
    """Unix time."""
    columns: tuple[Column, ...]
    """As last seen. Empty if ClickHouse has never described the table."""
    rows: list[dict[str, Any]]
    """One request's rows. A number is an `int` or a `Decimal`, and a cell of CSV or TSV is text."""
    checked: bool = False
    """True on /v1/ingest, where the sidecar's check reads the values next. On `/`, only ClickHouse does."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The request's, credentials included. The case of a name does not count."""
    body: bytes = field(default=b"", repr=False)
    """The request's, byte for byte, so still compressed if it has a Content-Encoding."""


@dataclass(frozen=True, kw_only=True)
class InsertError:
    tenant: str
    table: str
    """`db.name`, as everywhere."""
    code: int
    """ClickHouse's; 0 if it gave none."""
    message: str
    kind: Kind
    attempt: int
    """From 1, since the lane last delivered."""
    rows: int
    """0 for the empty insert that probes a table."""


@dataclass(frozen=True, kw_only=True)
class BackoffOpen:
    tenant: str
    table: str
    scope: Literal["table", "server"]
    kind: Kind
    code: int
    message: str
    open_for: float
    """Seconds since this backoff opened. The clock survives restarts."""
    attempts: int
    other_tables: tuple[str, ...] = ()
    """Those on the same server that are failing with the same code."""
    dead_letters_enabled: bool = True


@dataclass(frozen=True, kw_only=True)
class Resize:
    tenant: str
    budget: Literal["queue", "dead_letters"]
    old: int
    new: int
    held: int
    """In bytes, like `old` and `new`."""
    would_delete: int
    """Exactly how many dead-lettered rows go if this is allowed. Only `drop_oldest` ever deletes."""
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class DeadLetters:
    tenant: str
    table: str
    letters: tuple[DeadLetter, ...]
    token: str
    """The same for each repeat of these letters, and never used for others. Letters, digits and `-`."""


@dataclass(frozen=True, kw_only=True)
class ReplayStatus:
    done: int
    total: int
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class LaneStatus:
    """A lane as the whole namespace sees it, whichever sidecar works it."""

    tenant: str
    table: str
    state: Literal["ok", "backoff", "parked", "paused", "lost"] = "ok"
    backlog_rows: int = 0
    backlog_bytes: int = 0
    oldest_seconds: float = 0
    dead_letters: int = 0
    """Rows not yet replayed or purged, wherever they are kept."""
    last_error: str | None = None
    remedy: str | None = None
    scope: Literal["table", "server"] | None = None
    kind: Kind | None = None
    code: int | None = None
    failing_seconds: float = 0
    failing_since: float | None = None
    """In Unix time, like the next two."""
    next_retry_at: float | None = None
    paused_since: float | None = None
    queue_fill: float = 0
    """What the lane holds over what it may hold. At 1, its inserts get 503."""
    dead_letter_fill: float = 0
    delivered_total: int = 0
    dead_lettered_total: int = 0
    """Parked rows are not counted. The three totals survive restarts."""
    retries_total: int = 0
    replay: ReplayStatus | None = None
    finished_replays: tuple[ReplayResult, ...] = ()
    """The last ten, newest first."""
    server: str = ""
    """Equal for lanes that deliver to the same ClickHouse."""
    worker: str | None = None
    """The name of the sidecar that holds its lease."""
    stuck: Literal["unavailable", "refused", "stalled"] | None = None
    """Set if NATS holds it up, or if rows have waited for long with no progress and no error."""
    loss: str | None = None
    """What NATS last lost of it, until the operator acknowledges that."""
    lost_rows_total: int = 0
    """As far as they could be counted. It survives restarts."""
    full: bool = False
    """Its writers are being refused for lack of room."""
    parked_rows: int = 0
    """The part of `dead_letters` that is only parked."""
    parked_since: float | None = None
    """Unix time."""
    parked_oldest_seconds: float = 0
    """How long ago the first of them came in."""
    parked_rows_return: bool = False
    """They need no replay."""
    dead_letters_stale: bool = False
    """Their store does not answer, so `dead_letters` has its last count, or none of what it holds."""
    dead_letters_counted_at: float | None = None
    """When the store last answered, in Unix time; None if it never has."""
    refused_total: int = 0
    """Requests for it that this sidecar has refused since it started."""
    last_refusal: str | None = None
    """The status and the error of the last of those, for ten minutes."""
    deduplicated_total: int = 0
    """Rows that the table's `dedupe` dropped as repeats. It survives restarts."""
    dedupe_warning: str | None = None
    """Why repeats may have landed all the same, within the last window."""
    waits_for: str | None = None
    """The shared resource that it has been waiting for, such as memory for delivery."""
