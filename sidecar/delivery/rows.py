"""What the steps of delivery hand to each other."""

import dataclasses
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from sidecar import ranges
from sidecar.catalog import Version
from sidecar.clickhouse.changes import Change
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.clock import at_moment, clock_columns, moment_of_row
from sidecar.clickhouse.describe import Caveat, Definition
from sidecar.clickhouse.inserts import Inserter, rows_of, with_defaults
from sidecar.clickhouse.snapshot import Snapshot
from sidecar.clickhouse.views import needs_dry_run
from sidecar.delivery.pieces import Pieces
from sidecar.lanes.ids import TableState
from sidecar.lanes.records import Sent, Verdict
from sidecar.model import Column, Shape
from sidecar.ranges import Ranges
from sidecar.schema.checker import Checker
from sidecar.schema.options import Options
from sidecar.settings.types import TableSettings
from sidecar.sql.quoting import quote_name

WINDOW_BYTES = 1 << 20
"""About how much of a statement is in memory at once as it is compressed, or goes into one query's text."""


@dataclass(frozen=True)
class Target:
    """The table as it was last described, and the way to reach it."""

    definition: Definition
    versions: tuple[Version, ...]
    """The history of its columns, oldest first."""
    settings: TableSettings
    snapshot: Snapshot
    client: Client
    """It keeps to the replica that was described, and so does `inserter`."""
    inserter: Inserter
    checker: Callable[[Options], Checker | None]
    fingerprint: str
    """Changes with anything that decides whether the table refuses a row."""
    statement_grace: float
    warn: Callable[[Caveat], None]
    """Logs each caveat once."""

    @property
    def state(self) -> TableState:
        mark = self.snapshot.mark(self.definition.pipeline.table)
        return TableState(self.snapshot.server, mark.blocks if mark else 0)

    @property
    def is_empty(self) -> bool:
        """Whether the tables that keep its rows are known to have none, and no TTL explains that."""
        pipeline = self.definition.pipeline
        stores = [pipeline] if pipeline.stores_rows else pipeline.stores()
        marks = [self.snapshot.mark(node.table) for node in stores]
        has_ttl = any(" TTL " in node.engine_full for node in stores)
        return bool(marks) and all(mark and not mark.rows for mark in marks) and not has_ttl

    @property
    def keeps_order(self) -> bool:
        return self.settings.keeps_order(self.definition.is_order_sensitive)

    def replica_that_got(self, sent: Sent) -> Client:
        """If its URL has left the settings, the same server may now be at the one in use."""
        if sent.before.url in self.client.settings.urls:
            return self.client.replica(sent.before.url)
        return self.client

    @property
    def dry_runs_views(self) -> bool:
        return self.settings.check_views and needs_dry_run(self.definition.pipeline)


class RewrittenRows:
    """New text for some rows of a statement, under the numbers that the rows have there."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._offsets = array("Q", [0])

    def add(self, numbers: Iterable[int], sizes: Iterable[int], data: bytes) -> None:
        offsets = self._offsets
        for size, number in zip(sizes, numbers, strict=False):
            offsets.extend(itertools.repeat(offsets[-1], number + 1 - len(offsets)))
            offsets.append(offsets[-1] + size)
        self._data += data

    def data(self, which: Ranges) -> bytes:
        return b"".join(self._data[self._offsets[start] : self._offsets[stop]] for start, stop in which)

    def records(self, which: Ranges) -> Iterator[bytes]:
        return (self.data(ranges.span(row, row + 1)) for row in ranges.each(which))


@dataclass(frozen=True)
class Rows:
    """The rows of one attempt. Each stage of `prepare` takes one of these and returns another."""

    pieces: Pieces
    attempt: Ranges
    """The rows that the insert's token stands for."""
    rejected: tuple[Verdict, ...] = ()
    """Rows that must become dead letters before anything is sent."""
    is_rejected_whole: bool = False
    """They become one letter, and not one each."""
    change: Change | None = None
    """The change of the table that the rows came before, if it matters to them."""
    rewritten: RewrittenRows | None = None
    """Set once a late check has rewritten the rows."""
    repeats: Ranges = ()
    """The rows that `dedupe` leaves out."""
    ids: Mapping[bytes, float] = field(default_factory=dict)
    """For `dedupe`: the ids of the rows that are sent, each with the time at which its row came."""
    dedupe_warning: str = ""
    """Why repeats may be among the rows that are sent."""
    is_timed: bool = False
    """Defaults get the time at which each row was accepted. The next two fields say how."""
    omissible: tuple[Column, ...] = ()
    """The columns whose default some row may need, although the insert's shape fills them."""
    streams: bool = False
    """The body need not go into the text of the query."""

    @property
    def sent(self) -> Ranges:
        return ranges.minus(self.attempt, self.repeats)

    @property
    def cast(self) -> Change | None:
        """The change, if the rows must be read by the old columns and then cast to the new."""
        if self.change and not self.change.needs_only_a_list:
            return self.change
        return None

    @property
    def shape(self) -> Shape:
        shape = self.pieces.statement.shape
        if self.change and self.change.needs_only_a_list:
            return replace(shape, columns=self.change.column_list())
        return shape

    def data(self, which: Ranges) -> bytes:
        return (self.rewritten or self.pieces).data(which)

    def records(self, which: Ranges) -> list[bytes]:
        return list((self.rewritten or self.pieces).records(which))

    def body(self, which: Ranges) -> bytes:
        if not which:
            return b""
        return self.shape.header + self.data(which)

    def as_subquery(self, which: Ranges, target: Target) -> str:
        """SQL for these rows as the table would store them, with its defaults."""
        if self.cast:
            return with_defaults(*self.old_values(which), target.definition.columns)
        return rows_of(self.shape, self._timed(target.definition.columns, which), self.body(which))

    def old_values(self, which: Ranges) -> tuple[dict[str, str], str]:
        """For rows that are cast: SQL for each column, and the subquery that it reads."""
        assert self.cast
        old, new = self._timed(self.cast.old, which), self._timed(self.cast.new, which)
        values, source = dataclasses.replace(self.cast, old=old, new=new).old_values(self.body(which))
        kept = {column.name for column in new if self.is_timed and column.default_kind != "ALIAS"}
        timed = (column.name for column in clock_columns(self.cast.old) if column.name in kept)
        return {name: quote_name(name) for name in timed} | values, source

    def _timed(self, columns: tuple[Column, ...], which: Ranges) -> tuple[Column, ...]:
        return at_moment(columns, moment_of_row(self.pieces.times(which))) if self.is_timed else columns

    def windows(self, which: Ranges, *, extra_bytes: int = 0) -> Iterator[Ranges]:
        """Divides these rows into runs of about `WINDOW_BYTES`, if each row takes `extra_bytes` more."""
        count = ranges.count(which)
        step = max(1, count * WINDOW_BYTES // max(1, self.pieces.size(which) + count * extra_bytes))
        while which:
            window = ranges.head(which, step)
            yield window
            which = ranges.minus(which, window)
