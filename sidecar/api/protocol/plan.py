"""How the bodies that follow one INSERT statement are buffered, or why a request is not."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from sidecar.api.bodies import BodyTimeout, BodyTooLarge
from sidecar.api.protocol.parameters import InsertOptions
from sidecar.catalog import CachedSchema
from sidecar.clickhouse.inserts import filled_columns
from sidecar.formats.base import BOM, Format, FramingError, NotBufferable
from sidecar.formats.binary import Binary
from sidecar.formats.compression import CorruptBody, UnknownEncoding
from sidecar.formats.delimited import Delimited
from sidecar.formats.registry import get_format
from sidecar.formats.request import MAX_HEADER_BYTES, frame_request
from sidecar.intake.rows import Rows
from sidecar.model import LaneKey, Shape
from sidecar.sql import Insert

_ONE_SHAPE = ("JSONEachRow", "JSONCompactEachRow")
"""These have no header, so every body can be merged with others under the same shape."""
_NAME = re.compile(r"[A-Za-z_\x80-\U0010ffff][\w .\x80-\U0010ffff-]*")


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
        self.at_once = at_once
        """The table or the login has `wait = true`."""
        self.skip = max(0, insert.data_offset - len(lead))
        """How much of the body is the statement."""
        is_walked = insert.format.startswith("RowBinary")
        self.needs_columns = is_walked or (insert.format in ("CSV", "TSV") and not insert.columns)
        self.cost = 16 if is_walked else 1
        """How long a byte takes to frame, beside one of JSON."""
        self._insert = insert
        self._in_url = lead[insert.data_offset :]
        self._options = options
        self._arguments = arguments
        self._settled: tuple[Format, Shape] | None = None
        """Set once it is known that no body can change the shape."""

    def frame(self, body: bytes, table: CachedSchema) -> Rows:
        insert, options, data = self._insert, self._options, self._in_url + body[self.skip :]
        try:
            if settled := self._settled:
                framed = settled[0].frame_as_clickhouse(data)
                return Rows(settled[1], framed.data, framed.rows, len(framed.data))
            columns = self._columns(data, table) if self.needs_columns else None
            name, settings, framed = frame_request(
                insert.format, options.settings, data, insert.names or columns, self._arguments
            )
        except NotBufferable as error:
            raise PassThrough(error.reason) from None
        except FramingError as error:
            raise PassThrough("malformed", str(error)) from None
        form = get_format(name, settings)
        shape = Shape(name, insert.columns, framed.header, tuple(sorted(settings.items())), options.token)
        if form.merges and name in _ONE_SHAPE:
            self._settled = form, shape
        if isinstance(form, Binary):
            filled = filled_columns(shape, table.definition.columns if table.definition else ())
            framed = framed._replace(rows=form.count_rows(data, [(c.name, c.type) for c in filled]))
        return Rows(shape, framed.data, framed.rows, len(framed.data), form.merges)

    def _columns(self, data: bytes, table: CachedSchema) -> list[str] | None:
        """Those that an insert without a column list fills, by which a header is told from a row.

        None if the first line may be a header of columns that we have not seen yet. The request then gets
        an insert of its own, in which ClickHouse decides.
        """
        form = get_format(self._insert.format, self._options.settings)
        if not (table.definition and isinstance(form, Delimited)):
            return None
        names = [column.name for column in table.definition.columns if column.default_kind in ("", "DEFAULT")]
        known = set(names)
        first = set(form.fields(form.head(data[:MAX_HEADER_BYTES].removeprefix(BOM) + b"\n", 1)[0]))
        if first <= known or known <= first:
            return names
        return None if first & known or (not table.is_current and all(map(_NAME.fullmatch, first))) else names
