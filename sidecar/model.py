"""The words that every layer shares: table, shape, column, failure and dead letter."""

import re
from enum import StrEnum
from typing import Self

from msgspec import Struct

from sidecar.causes import blame, group_id

MAX_NAME_BYTES = 1024

_QUOTED = r"`(?:[^`]|``)+`"
_TABLE = re.compile(rf"(?:({_QUOTED}|[^`.][^.]*)\.)?({_QUOTED}|[^`].*)", re.DOTALL)


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


def own_fault(error: Exception) -> str:
    """Describes a bug of ours for status, without the error's own text, which may hold a row."""
    return f"the sidecar met a fault of its own ({type(error).__name__}): see its log"


class Table(Struct, frozen=True, order=True, array_like=True, cache_hash=True):
    """A table's name. Both parts are plain text: quoting is the job of whoever writes SQL."""

    database: str
    name: str

    @classmethod
    def parse(cls, text: str, default_database: str) -> Self:
        """Reads `name` or `db.name`. The first dot divides; backticks protect a part that holds one."""
        match = _TABLE.fullmatch(text)
        if not match or not 0 < len(text.encode(errors="replace")) <= MAX_NAME_BYTES or _is_broken(text):
            raise UserError(
                f"{text[:80]!r} is not a table name: write name or database.name in UTF-8, at most "
                f"{MAX_NAME_BYTES} bytes, with backticks around a part that holds a dot"
            )
        database, name = match.groups()
        return cls(_unquote(database) if database else default_database, _unquote(name))

    def __str__(self) -> str:
        """`db.name`, in the form that `parse` reads back."""
        database = (
            _quote(self.database) if "." in self.database or self.database[:1] == "`" else self.database
        )
        return f"{database}.{_quote(self.name) if self.name[:1] == '`' else self.name}"


def _is_broken(text: str) -> bool:
    return (
        text[0] == "."
        or (text[-1] == "." and text.count(".") == 1)
        or bool(re.search("[\0\ud800-\udfff]", text))
    )


def _quote(part: str) -> str:
    return "`" + part.replace("`", "``") + "`"


def _unquote(part: str) -> str:
    return part[1:-1].replace("``", "`") if part[0] == "`" else part


Pairs = tuple[tuple[str, str], ...]


class Shape(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Everything but the table that decides how rows are read. Only rows of one shape share an insert."""

    format: str = "JSONEachRow"
    columns: str = ""
    """The statement's column list as SQL, with its parentheses; empty for all columns."""
    header: bytes = b""
    """What precedes the rows once in each insert, such as the names of CSVWithNames."""
    settings: Pairs = ()
    """ClickHouse settings and `param_*` values, sorted by name."""
    token: str = ""
    """The client's own `insert_deduplication_token`."""
    check: Pairs | None = None
    """Set on rows that must be checked against the table before delivery: the options of that check."""


class Column(Struct, frozen=True):
    """A line of DESCRIBE TABLE."""

    name: str
    type: str
    default_kind: str = ""
    """Empty, DEFAULT, MATERIALIZED, ALIAS or EPHEMERAL."""
    default_expression: str = ""


class Kind(StrEnum):
    """What a failed insert is blamed on, which decides the reaction."""

    SERVER = "server"
    TABLE = "table"
    VIEW = "view"
    TOO_BIG = "too_big"
    ROW = "row"
    STATEMENT = "statement"


class Failure(Struct, frozen=True):
    """A classified reply of ClickHouse, or the lack of one."""

    kind: Kind
    code: int
    """ClickHouse's error code; 0 when it gave none."""
    message: str
    refused: bool = True
    """False when rows may have been written all the same."""


class ClickHouseError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Reason(StrEnum):
    """Why rows became dead letters."""

    BAD_ROW = "bad_row"
    """ClickHouse refused this row."""
    INVALID = "invalid"
    """Our own check found that the table would not store it as it was sent."""
    BAD_STATEMENT = "bad_statement"
    """A column or setting that its insert names is gone."""
    MOSTLY_BAD = "mostly_bad"
    """So many rows of its batch were bad that the rest were not tried one by one."""
    IN_DOUBT = "in_doubt"
    """Its batch may be in the table already, and is refused now that the table has changed."""
    SCHEMA_CHANGED = "schema_changed"
    """Its table changed after it came, and would now store another value."""
    SKIPPED = "skipped"
    """The operator sent its stuck batch here."""
    PARKED = "parked"
    """Nothing is wrong with it: its table has been failing for long."""


class RowSender(Struct, frozen=True, array_like=True, gc=False):
    """The request that brought a row. All is empty for a row that release 0.1.0 took in."""

    address: str = ""
    user_agent: str = ""
    login: str = ""
    """A ClickHouse user, or `key N` for the tenant's Nth key. Never a secret."""
    request_id: str = ""

    @property
    def group(self) -> str:
        return "s-" + group_id(self.address, self.user_agent, self.login)


class DeadLetter(Struct, frozen=True, kw_only=True, gc=False):
    """One row; or several, where they can only be inserted together."""

    id: str
    """Names these rows for good: a row that is replayed and fails again keeps it."""
    position: str
    """Names this stay among the dead letters, and orders them. Unique, plain ASCII, of fixed width."""
    tenant: str
    table: str
    reason: str
    code: int
    error: str
    received_at: float
    failed_at: float
    sidecar: str
    """The name of the sidecar that took the rows in."""
    shape: Shape
    payload: bytes
    """The rows' exact bytes."""
    rows: int = 1
    doubt: str = ""
    """Opaque, and set if ClickHouse may have the rows already: a replay needs it to repeat none."""
    sender: RowSender = RowSender()

    @property
    def cause_group(self) -> str:
        """Two wrong values in one column are one cause, though ClickHouse may give them different codes."""
        found = blame(self.error)
        return "c-" + group_id(self.table, self.reason, *(found if found.problem else [self.code]))

    def is_in(self, group: str) -> bool:
        return group == (self.cause_group if group[:1] == "c" else self.sender.group)

    def holds(self, text: str) -> bool:
        wanted = text.encode().lower()
        return any(wanted in part.lower() for part in (self.payload, self.error.encode(), self.id.encode()))


class LetterGroup(Struct, gc=False):
    """Dead letters that have the `cause_group` and the `sender.group` of their example."""

    example: DeadLetter
    """Its payload may be cut short."""
    rows: int
    first_failed_at: float
    last_failed_at: float


class ReplayResult(Struct, frozen=True, kw_only=True):
    """How a replay ended for one table, in rows."""

    id: str
    delivered: int
    failed_again: int
    deduplicated: int = 0
    """Dropped by the table's `dedupe`, and so not among `delivered`."""
    finished_at: float
    error: str | None = None


class Selection(Struct, frozen=True, kw_only=True):
    """Which of a tenant's dead letters are meant: those that meet every condition given."""

    tenant: str
    table: str | None = None
    reason: str | None = None
    code: int | None = None
    since: float | None = None
    """`failed_at` is this or later."""
    until: float | None = None
    """`failed_at` is before this."""
    ids: frozenset[str] | None = None
    after: str = ""
    """`position` sorts after this."""
    before: str = "~"
    """`position` sorts before this."""
    group: str | None = None
    """Its `cause_group` or `sender.group`. A store may ignore this: the sidecar filters what it returns."""
    search: str | None = None
    """Its payload, error or id holds this text, in either ASCII case. A store may ignore this too."""

    def matches(self, letter: DeadLetter) -> bool:
        return (
            self.tenant == letter.tenant
            and self.table in (None, letter.table)
            and self.reason in (None, letter.reason)
            and self.code in (None, letter.code)
            and (self.since is None or letter.failed_at >= self.since)
            and (self.until is None or letter.failed_at < self.until)
            and (self.ids is None or letter.id in self.ids)
            and self.after < letter.position < self.before
            and (self.group is None or letter.is_in(self.group))
            and (self.search is None or letter.holds(self.search))
        )


class LaneKey(Struct, frozen=True, order=True, array_like=True, cache_hash=True):
    tenant: str
    table: Table
