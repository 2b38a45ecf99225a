"""How the bodies that follow one INSERT statement are buffered, or why a request is not."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sidecar.api.bodies import BodyTimeout, BodyTooLarge
from sidecar.api.protocol import patience
from sidecar.api.protocol.parameters import InsertOptions
from sidecar.catalog import CachedSchema, Catalog
from sidecar.clickhouse.inserts import filled_columns, layout_for
from sidecar.formats.base import BOM, Format, FramingError, NotBufferable
from sidecar.formats.compression import CorruptBody, UnknownEncoding
from sidecar.formats.delimited import Delimited
from sidecar.formats.registry import get_format, has_usual_framing
from sidecar.formats.request import MAX_HEADER_BYTES, frame_request
from sidecar.formats.row_binary import ROW_BINARY
from sidecar.intake.rows import Rows
from sidecar.model import Column, LaneKey, Shape
from sidecar.sql.insert import Insert
from sidecar.tasks import THREAD_BYTES, offload

_ONE_SHAPE = ("JSONEachRow", "JSONCompactEachRow")
"""These have no header, so every body can be merged with others under the same shape."""
_NAME = re.compile(r"[A-Za-z_\x80-\U0010ffff][\w .\x80-\U0010ffff-]*")
_ROW_BINARY_COST = 4
"""How long a byte takes to frame, beside one of JSON."""


class PassThrough(Exception):
    """The request is not buffered, but sent on to ClickHouse."""

    def __init__(self, reason: str, fault: str = "") -> None:
        self.reason = reason
        """One of a few fixed words, fit for a metric's label."""
        self.fault = fault
        """What is wrong with the request, for when ClickHouse is not there to say."""


@contextlib.contextmanager
def passing_on_failure() -> Iterator[None]:
    """A body that cannot be read here is not refused: ClickHouse gets it as it was sent."""
    try:
        yield
    except CorruptBody as error:
        raise PassThrough("malformed", str(error)) from None
    except (UnknownEncoding, BodyTooLarge, BodyTimeout) as error:
        reasons = {UnknownEncoding: "encoding", BodyTooLarge: "too_big", BodyTimeout: "slow"}
        raise PassThrough(reasons[type(error)]) from None


class _KnownShape(NamedTuple):
    """What holds for every body that begins with the shape's header, while the table has these columns."""

    format: Format
    shape: Shape
    columns: tuple[Column, ...]


class InsertPlan:
    def __init__(
        self,
        key: LaneKey,
        insert: Insert,
        lead: bytes,
        options: InsertOptions,
        arguments: Mapping[str, str],
        *,
        at_once: bool = False,
    ) -> None:
        """`lead` is the text that comes before the body, and `arguments` are the query's parameters."""
        self.key = key
        self.wait = options.wait
        """The client has asked for its reply to wait for delivery."""
        self.deduplication = options.deduplication
        self.at_once = at_once
        """The table or the login has `wait = true`."""
        self.skip = max(0, insert.data_offset - len(lead))
        """How much of the body is the statement."""
        self._is_row_binary = insert.format in ROW_BINARY and has_usual_framing(
            insert.format, options.settings
        )
        if self._is_row_binary:
            self._needs_columns = not insert.format.endswith("AndTypes")
        else:
            self._needs_columns = insert.format in ("CSV", "TSV") and not insert.names
        self._insert = insert
        self._in_url = lead[insert.data_offset :]
        self._options = options
        self._arguments = arguments
        self._known: _KnownShape | None = None

    async def rows(self, body: bytes, table: CachedSchema, catalog: Catalog) -> Rows:
        """The body's rows, ready to be stored. `table` is the catalog's entry. Raises `PassThrough`."""
        if self._needs_columns and not table.is_current:
            await catalog.refresh_if_stale(self.key, patience.SECONDS)
        data = self._in_url + body[self.skip :]
        cost = len(data) * (_ROW_BINARY_COST if self._is_row_binary else 1)
        try:
            try:
                if cost < THREAD_BYTES:
                    return self._frame(data, table)
                return await offload(cost, self._frame, data, table)
            except FramingError:
                if not (self._is_row_binary and self._needs_columns):
                    raise
            # The body is cut short, or else it is meant for columns that we have not seen yet.
            if table.is_current:
                asked = time.monotonic()
                await catalog.refresh(self.key, patience=patience.SECONDS)
                if table.refreshed_at >= asked and not table.failure:
                    return await offload(cost, self._frame, data, table)
            return self._frame(data, CachedSchema())
        except NotBufferable as error:
            raise PassThrough(error.reason) from None
        except FramingError as error:
            raise PassThrough("malformed", str(error)) from None

    def _frame(self, data: bytes, table: CachedSchema) -> Rows:
        insert, options, known = self._insert, self._options, self._known
        columns = table.definition.columns if table.definition else ()
        if known and known.columns is columns and data.startswith(known.shape.header):
            framed = known.format.frame(data)
            return Rows(known.shape, framed.data, framed.rows, len(framed.data))
        settings = options.settings
        if self._is_row_binary:
            settings = settings | layout_for(Shape(insert.format, insert.columns, data), columns)
        names = self._columns(data, table) if self._needs_columns else None
        name, stored, framed = frame_request(
            insert.format, settings, data, insert.names or names, self._arguments
        )
        form = get_format(name, stored)
        shape = Shape(name, insert.columns, framed.header, tuple(sorted(stored.items())), options.token)
        if form.merges and (name in _ONE_SHAPE or self._is_row_binary):
            self._known = _KnownShape(form, shape, columns)
        return Rows(shape, framed.data, framed.rows, len(framed.data), form.merges)

    def _columns(self, data: bytes, table: CachedSchema) -> list[str] | None:
        """Those that an insert that lists no names fills, by which a header is told from a row.

        None if the first line may be a header of columns that we have not seen yet. The request then gets
        an insert of its own, in which ClickHouse decides.
        """
        form = get_format(self._insert.format, self._options.settings)
        if not (table.definition and isinstance(form, Delimited)):
            return None
        shape = Shape(columns=self._insert.columns)
        names = [column.name for column in filled_columns(shape, table.definition.columns)]
        known = set(names)
        first = set(form.fields(form.head(data[:MAX_HEADER_BYTES].removeprefix(BOM) + b"\n", 1)[0]))
        if first <= known or known <= first:
            return names
        return None if first & known or (not table.is_current and all(map(_NAME.fullmatch, first))) else names
