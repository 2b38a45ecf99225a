"""Dead letters summed up by cause or by sender. Pure."""

from collections import Counter
from typing import Literal

from msgspec.structs import replace

from sidecar.model import DeadLetter, LetterGroup, Selection

By = Literal["cause", "sender"]

EXAMPLE_BYTES = 500


class Grouping:
    def __init__(self, selection: Selection, by: By) -> None:
        self.tables: Counter[str] = Counter()
        self._wanted = selection.group
        self._by = by
        self._groups: dict[str, LetterGroup] = {}

    def largest_first(self) -> list[tuple[str, LetterGroup]]:
        return sorted(self._groups.items(), key=lambda item: (-item[1].rows, item[0]))

    def add(self, example: DeadLetter, rows: int, first: float, last: float) -> None:
        if self._wanted and not example.is_in(self._wanted):
            return
        name = example.cause_group if self._by == "cause" else example.sender.group
        if not (group := self._groups.get(name)):
            example = replace(example, payload=example.payload[:EXAMPLE_BYTES])
            group = self._groups[name] = LetterGroup(example, 0, first, last)
        self.tables[example.table] += rows
        group.rows += rows
        group.first_failed_at = min(group.first_failed_at, first)
        group.last_failed_at = max(group.last_failed_at, last)
