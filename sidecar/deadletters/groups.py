"""Dead letters summed up by cause or by sender. Pure."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable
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

    def add(self, groups: Iterable[LetterGroup]) -> None:
        for part in groups:
            example = part.example
            if self._wanted and not example.is_in(self._wanted):
                continue
            name = example.cause_group if self._by == "cause" else example.sender.group
            if name not in self._groups:
                example = replace(example, payload=example.payload[:EXAMPLE_BYTES])
                self._groups[name] = replace(part, example=example, rows=0)
            group = self._groups[name]
            self.tables[example.table] += part.rows
            group.rows += part.rows
            group.first_failed_at = min(group.first_failed_at, part.first_failed_at)
            group.last_failed_at = max(group.last_failed_at, part.last_failed_at)


async def groups_of(selection: Selection, by: By, letters: AsyncIterator[DeadLetter]) -> list[LetterGroup]:
    grouping = Grouping(selection, by)
    async for letter in letters:
        grouping.add([LetterGroup(letter, letter.rows, letter.failed_at, letter.failed_at)])
    return [group for _, group in grouping.largest_first()]
