"""Proves quickly that rows are good as they stand. A row that it cannot vouch for may still be good."""

import re
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import msgspec

from sidecar.schema.values import Rule

_MANY = 32
"""For fewer rows than this, a proof costs more than it saves."""


class Shortcut:
    """msgspec checks what it can while it decodes; each other column is then searched once, for all rows."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        fields: list[tuple[str, Any, Any]] = []
        keys: dict[str, str] = {}
        self._searches = []
        for number, (name, rule) in enumerate(rules.items()):
            # msgspec cannot match these names. Leaving a column out only makes its rows take the long way.
            if re.search(r'["\\\x00-\x1f]', name) or (rule.annotation is None and rule.pattern is None):
                continue
            field = f"f{number}"
            keys[field] = name
            if rule.annotation is not None and not rule.proof:
                fields.append((field, rule.annotation, None))
            else:
                fields.append((field, msgspec.Raw, b""))
                bad_value = re.compile(rf"\x00(?!(?:{rule.pattern}|)(?![^\x00]))".encode())
                self._searches.append((attrgetter(field), bad_value.search, rule.proof))
        row = msgspec.defstruct("Row", fields, rename=keys, forbid_unknown_fields=True, gc=False)
        self._decode = msgspec.json.Decoder(row).decode_lines

    def count(self, data: bytes) -> int:
        """The number of objects, if the data is good objects with only white space between them; else 0."""
        try:
            rows = self._decode(data)
        except (ValueError, RecursionError):
            return 0
        count = len(rows)
        for get, find_bad_value, proof in self._searches:
            column = b"\0" + (get(rows[0]) if count == 1 else b"\0".join(map(get, rows)))
            if not (count >= _MANY and proof and proof(column, count)) and find_bad_value(column):
                return 0
        return count
