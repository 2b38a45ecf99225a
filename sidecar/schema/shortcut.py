"""Proves quickly that rows are good as they stand. A row that fails here may still be good."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import msgspec

from sidecar.schema.values import Rule

_MANY = 32
"""For fewer rows than this, a proof costs more than it saves."""
_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])
_Lengths = Callable[[list[Any]], list[int]]


class Shortcut:
    """msgspec checks what it can while it decodes; each other column is then searched once, for all rows.

    The arrays of each of `groups` must be equally long. With `other_keys`, keys without a rule pass unread.
    """

    def __init__(
        self, rules: Mapping[str, Rule], groups: Sequence[Sequence[str]] = (), *, other_keys: bool = False
    ) -> None:
        fields: list[tuple[str, Any, Any]] = []
        keys: dict[str, str] = {}
        lengths: dict[str, _Lengths] = {}
        self._searches = []
        self._is_usable = True
        for number, (name, rule) in enumerate(rules.items()):
            # msgspec cannot match these names. Rows with such a column are then checked one by one.
            if re.search(r'["\\\x00-\x1f]', name):
                self._is_usable &= not other_keys
                continue
            field = f"f{number}"
            keys[field], get = name, attrgetter(field)
            if rule.annotation is not None and not rule.proof:
                fields.append((field, rule.annotation, ()))
                lengths[name] = partial(_lengths_of_lists, get)
            else:
                fields.append((field, msgspec.Raw, b""))
                bad_value = re.compile(rf"\x00(?!(?:{rule.pattern or ''}|)(?![^\x00]))".encode())
                self._searches.append((get, bad_value.search, rule.proof, _MANY if rule.pattern else 1))
                lengths[name] = partial(_lengths_of_json, get)
        self._groups = [
            [lengths.get(name, lambda rows: [0] * len(rows)) for name in group] for group in groups
        ]
        row = msgspec.defstruct("Row", fields, rename=keys, forbid_unknown_fields=not other_keys, gc=False)
        self._decode = msgspec.json.Decoder(row).decode_lines

    def count(self, data: bytes) -> int:
        """The number of objects, if the data is good objects with only white space between them; else 0."""
        try:
            rows = self._decode(data)
        except (ValueError, RecursionError):
            return 0
        count = len(rows)
        for get, find_bad_value, proof, least in self._searches:
            column = b"\0" + (get(rows[0]) if count == 1 else b"\0".join(map(get, rows)))
            if not (count >= least and proof and proof(column, count)) and find_bad_value(column):
                return 0
        for first, *others in self._groups:
            lengths = first(rows)
            if any(other(rows) != lengths for other in others):
                return 0
        return count if self._is_usable else 0


def _lengths_of_lists(get: Callable[[Any], Any], rows: list[Any]) -> list[int]:
    return list(map(len, map(get, rows)))


def _lengths_of_json(get: Callable[[Any], Any], rows: list[Any]) -> list[int]:
    return [len(_ARRAY.decode(text)) if text else 0 for text in map(get, rows)]
