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
from sidecar.schema.bodies import Swollen
from sidecar.schema.cells import Cells
from sidecar.schema.names import Names

_JSON = JSONEachRow("JSONEachRow")
_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_MAX_GROWTH = 8 << 20
"""What the claims may add to one piece of a body, which has about 256 KiB."""


class NoClaimedColumn(UserError):
    pass


class Claims:
    """Columns with their values. They become the first keys of each row.

    If a row still names such a column in some way, it names the column twice, and the check refuses it.
    """

    def __init__(self, values: Mapping[str, object]) -> None:
        self.record = dump(values).encode(errors="backslashreplace") + b"\n"
        """A row that holds these columns alone."""
        self._columns = tuple(values)
        self._opening = self.record.removesuffix(b"}\n") + b","
        self._names, self._names_and_parents = _spellings(self._columns)

    def growth(self, rows: int) -> int:
        """The most bytes that they add to this many rows."""
        return rows * len(self._opening)

    def require_columns(self, columns: Sequence[Column]) -> None:
        """Or else `ignore_unknown` would drop a misspelt column, and the row's own value would land."""
        missing = set(self._columns).difference(column.name for column in columns)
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
                raise Swollen("with the token's claims on every row, the body is too large: send fewer rows")
            yield self.set_in(Framed(piece.data, piece.rows), columns)

    def set_in(self, piece: Framed, columns: Sequence[Column]) -> Framed:
        """`columns` are the table's, or empty if it has never been described."""
        if self._only_need_adding(piece):  # a framed row of valid JSON is one line
            data = self._opening + piece.data[1:].replace(b"\n{", b"\n" + self._opening)
        else:
            unclaimed = {column.name for column in columns}.difference(self._columns)
            data = b"".join([self._set_in_record(record, unclaimed) for record in _JSON.split(piece.data)])
        return Framed(data, piece.rows)

    def _only_need_adding(self, piece: Framed) -> bool:
        """Whether the rows are valid JSON, none is empty and none has a key like ours."""
        try:
            rows = _KEYS.decode_lines(piece.data)
        except (ValueError, RecursionError):
            return False
        keys = set().union(*rows)
        return bool(rows) and all(rows) and not any(map(self._names_and_parents.matches, keys))

    def _set_in_record(self, record: bytes, unclaimed: set[str]) -> bytes:
        # A row that cannot be read is left for the check to refuse. Its dead letter will name the writer.
        with contextlib.suppress(ValueError, RecursionError):
            row = load(record.decode())
            assert isinstance(row, Object)
            rest = self._without_claimed(row, unclaimed)
            if not rest:
                return self.record
            record = dump(rest).encode(errors="backslashreplace") + b"\n"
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


@functools.lru_cache(256)
def _spellings(columns: tuple[str, ...]) -> tuple[Names, Names]:
    parents = [column[: dot.start()] for column in columns for dot in re.finditer(r"\.", column)]
    return Names(columns), Names([*columns, *parents])
