"""Sets the columns that a writer's JWT decides, in place of whatever its rows say. Pure."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from sidecar.formats.base import Framed
from sidecar.formats.json_rows import JSONEachRow
from sidecar.formats.json_values import Object, dump, load
from sidecar.model import Column, UserError
from sidecar.schema.bodies import GrowsTooLarge
from sidecar.schema.cells import Cells
from sidecar.schema.names import Names

_JSON = JSONEachRow("JSONEachRow")
_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENCODER = msgspec.json.Encoder()
_MAX_GROWTH = 8 << 20
"""What the claims may add to one piece of a body, which has about 256 KiB."""


class NoClaimedColumn(UserError):
    pass


class Claims:
    """Columns with their values, which every row gets under the columns' exact names.

    So a row that still gives such a column in some other way names it twice, and the check refuses the row.
    """

    def __init__(self, values: Mapping[str, object]) -> None:
        self.record = _as_json(values) + b"\n"
        """A row that holds these columns alone."""
        self._values = {column: msgspec.Raw(_as_json(value)) for column, value in values.items()}
        self._opening = self.record.removesuffix(b"}\n") + b","
        self._names, self._names_and_parents = _spellings(tuple(values))

    def growth(self, rows: int) -> int:
        """The most bytes that they add to this many rows."""
        return rows * len(self._opening)

    def require_columns(self, columns: Sequence[Column]) -> None:
        """Or else `ignore_unknown` would drop a misspelt column, and the row's own value would land."""
        missing = set(self._values).difference(column.name for column in columns)
        if missing:
            raise NoClaimedColumn(
                f"the table has no column {min(missing)}, which jwt.claims sets: add it, or correct its name"
            )

    def set_in_pieces(
        self, pieces: Iterable[Framed | Cells], columns: Sequence[Column], max_growth: int
    ) -> Iterator[Framed]:
        rows = 0
        for piece in pieces:
            rows += piece.rows
            if self.growth(rows) > max_growth or self.growth(piece.rows) > _MAX_GROWTH:
                raise GrowsTooLarge(
                    "with the token's claims on every row, the body is too large: send fewer rows"
                )
            yield self.set_in(Framed(piece.data, piece.rows), columns)

    def set_in(self, piece: Framed, columns: Sequence[Column]) -> Framed:
        """`columns` are the table's, or empty if it has never been described."""
        data = self._set_quickly(piece.data)
        if not data:
            unclaimed = {column.name for column in columns}.difference(self._values)
            data = b"".join([self._set_in_record(record, unclaimed) for record in _JSON.split(piece.data)])
        return Framed(data, piece.rows)

    def _set_quickly(self, data: bytes) -> bytes | None:
        """Leaves the rows' values unread. None if a row is not valid, repeats a key or respells a column."""
        try:
            rows = _DECODER.decode_lines(data)
        except (ValueError, RecursionError):
            return None
        other_keys = set().union(*rows).difference(self._values)
        if any(map(self._names_and_parents.matches, other_keys)):
            return None
        # The decoder keeps only the last of two equal keys, which shows as missing quotes.
        as_read = _ENCODER.encode_lines(rows)
        if as_read != data and as_read.count(b'"') != data.count(b'"'):
            return None
        for row in rows:
            row.update(self._values)
        return _ENCODER.encode_lines(rows)

    def _set_in_record(self, record: bytes, unclaimed: set[str]) -> bytes:
        # A row that cannot be read is left for the check to refuse. Its dead letter will name the writer.
        with contextlib.suppress(ValueError, RecursionError):
            row = load(record.decode())
            assert isinstance(row, Object)
            rest = self._without_claimed(row, unclaimed)
            if not rest:
                return self.record
            record = _as_json(rest) + b"\n"
        return self._opening + record[1:]

    def _without_claimed(self, row: Object, unclaimed: set[str], parent: str = "") -> Object:
        """`{"user": {"id": 1}}` is one way to give the column `user.id`."""
        kept = []
        for key, value in row:
            name = parent + key
            if name not in unclaimed and self._names.matches(name):
                continue
            if name not in unclaimed and self._names_and_parents.matches(name) and isinstance(value, Object):
                value = self._without_claimed(value, unclaimed, f"{name}.")
            kept.append((key, value))
        return Object(kept)


def _as_json(value: object) -> bytes:
    """Half of a surrogate pair stays the escape that it came as, and the check names it."""
    return dump(value).encode(errors="backslashreplace")


@functools.lru_cache(256)
def _spellings(columns: tuple[str, ...]) -> tuple[Names, Names]:
    parents = [column[: dot.start()] for column in columns for dot in re.finditer(r"\.", column)]
    return Names(columns), Names([*columns, *parents])
