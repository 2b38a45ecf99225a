"""A table whose columns keep changing, and the value that each row must have in each of them. Pure."""

import hashlib
import json
import struct
from dataclasses import dataclass, field, replace
from decimal import Decimal

_INTEGERS = {"UInt16": "<H", "UInt32": "<I", "UInt64": "<Q"}
_SCALES = {"Decimal(9, 2)": 2, "Decimal(9, 4)": 4}
_FIXED = ("n", "s")


def label(n):
    """Names a row in any format, and shows whether its text has changed."""
    return f"row-{n} {hashlib.sha1(str(n).encode()).hexdigest()}"


@dataclass(frozen=True)
class ChaosColumn:
    """A column. Its `role` decides its values, and stays through every change of its name and type."""

    role: str
    name: str
    type: str

    def value(self, n):
        """Never 0, and unlike that of another role, so that a blank or a swap shows."""
        if self.role in _FIXED:
            return n if self.role == "n" else label(n)
        number = 1 + int(hashlib.sha1(f"{self.role} {n}".encode()).hexdigest(), 16) % 60_000
        return Decimal(number) / 100 if self.type in _SCALES else number

    def binary(self, n):
        value = self.value(n)
        if self.type in _SCALES:
            return struct.pack("<i", int(value.scaleb(_SCALES[self.type])))
        if self.type in _INTEGERS:
            return struct.pack(_INTEGERS[self.type], value)
        return bytes([len(value)]) + value.encode()


_FIRST = (
    ChaosColumn("n", "n", "UInt64"),
    ChaosColumn("s", "s", "String"),
    ChaosColumn("a", "a", "UInt16"),
    ChaosColumn("b", "b", "UInt16"),
    ChaosColumn("d", "d", "Decimal(9, 2)"),
)


@dataclass(frozen=True)
class TableLayout:
    """Each change returns its ALTER clause and the layout after it. `serial` makes new names unique."""

    fields: tuple[ChaosColumn, ...] = _FIRST
    dropped: frozenset[str] = field(default_factory=frozenset)

    def __str__(self):
        return ", ".join(f"{each.name} {each.type}" for each in self.fields)

    @property
    def roles(self):
        return frozenset(each.role for each in self.fields)

    def add(self, rng, serial):
        new, place = ChaosColumn(f"x{serial}", f"x{serial}", "UInt16"), rng.randint(0, len(self.fields))
        return self._put(f"ADD COLUMN {new.name} {new.type}", new, list(self.fields), place)

    def drop(self, rng, serial):
        if not (added := [each for each in self.fields if each.role.startswith("x")]):
            return self.add(rng, serial)
        old = rng.choice(added)
        return f"DROP COLUMN {old.name}", TableLayout(tuple(self._without(old)), self.dropped | {old.role})

    def rename(self, rng, serial):
        old = self._choose(rng, [*_INTEGERS, *_SCALES])
        new = replace(old, name=f"{old.role}_{serial}")
        return f"RENAME COLUMN {old.name} TO {new.name}", self._swap(old, new)

    def reorder(self, rng, serial):
        moved = self._choose(rng, [*_INTEGERS, *_SCALES])
        place = rng.choice([i for i, each in enumerate(self.fields) if each != moved])
        return self._put(f"MODIFY COLUMN {moved.name} {moved.type}", moved, self._without(moved), place)

    def widen(self, rng, serial):
        """Or narrows again: every value fits."""
        return self._retype(rng, _INTEGERS)

    def rescale(self, rng, serial):
        return self._retype(rng, _SCALES)

    def is_right(self, row, sent_roles):
        """Whether a row of this table has each value that it was sent with, and no other."""
        return sent_roles <= self.roles | self.dropped and all(
            (row[each.name] if each.role == "s" else Decimal(str(row[each.name])))
            == (each.value(row["n"]) if each.role in sent_roles else 0)
            for each in self.fields
        )

    def encode(self, format, numbers):
        """A body that names its columns, or one that relies on their order, as the format does."""
        if format == "RowBinary":
            return b"".join(each.binary(n) for n in numbers for each in self.fields)
        if format == "JSONEachRow":
            rows = ({each.name: each.value(n) for each in self.fields} for n in numbers)
            return "".join(json.dumps(row, default=float) + "\n" for row in rows).encode()
        header = [[each.name for each in self.fields]] if format.endswith("WithNames") else []
        lines = header + [[str(each.value(n)) for each in self.fields] for n in numbers]
        return "".join(("," if "CSV" in format else "\t").join(line) + "\n" for line in lines).encode()

    def _retype(self, rng, types):
        old = self._choose(rng, types)
        new = replace(old, type=rng.choice([other for other in types if other != old.type]))
        return f"MODIFY COLUMN {new.name} {new.type}", self._swap(old, new)

    def _choose(self, rng, types):
        return rng.choice([each for each in self.fields if each.role not in _FIXED and each.type in types])

    def _without(self, old):
        return [each for each in self.fields if each != old]

    def _swap(self, old, new):
        return replace(self, fields=tuple(new if each == old else each for each in self.fields))

    def _put(self, clause, new, others, place):
        where = f"AFTER {others[place - 1].name}" if place else "FIRST"
        return f"{clause} {where}", replace(self, fields=(*others[:place], new, *others[place:]))
