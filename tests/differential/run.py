"""What the steps of one case work with, and what they learn about which rows may be dead letters."""

import base64
from dataclasses import dataclass, field

from sidecar.testing import Database, RunningSidecar
from tests.differential.tables import Schema


@dataclass
class Run:
    sidecar: RunningSidecar
    buffered: Database
    """Written through the sidecar."""
    direct: Database
    scratch: Database
    """Where it is tried out which rows ClickHouse refuses."""
    letters: list[dict] = field(default_factory=list)

    # These three are about the step in hand.
    schema: Schema | None = None
    threats: list = field(default_factory=list)
    """The changes for which its rows may be dead letters."""
    near_change: bool = False
    """Whether the sidecar cannot know if it came before or after a change."""

    comparable: bool = True
    either_way: set[int] = field(default_factory=set)
    """Bad rows from about the time of a change. The table on its other side may read them."""
    _bad: set[int] = field(default_factory=set)
    _allowed: set[int] = field(default_factory=set)

    @property
    def url(self):
        return self.direct.url

    def letters_of(self, number):
        return [letter for letter in self.letters if _holds(letter, number)]

    def expect_letters(self, numbers):
        (self.either_way if self.near_change else self._bad).update(numbers)

    def allow_letters(self, numbers):
        self._allowed.update(numbers)

    def is_excused(self, number):
        """Whether the row is a dead letter that names a change which may have cost it."""
        names = [name for change in self.threats for name in change.names]
        excused = any(name in letter["error"] for letter in self.letters_of(number) for name in names)
        if excused:
            self._allowed.add(number)
        return excused

    def letter_differences(self):
        known = self._bad | self._allowed | self.either_way
        lost = [f"the bad row {n} has no dead letter" for n in sorted(self._bad) if not self.letters_of(n)]
        return lost + [
            f"the dead letter {letter['payload']!r} is not called for: {letter['reason']}, {letter['error']}"
            for letter in self.letters
            if not any(_holds(letter, number) for number in known)
        ]


def _holds(letter, number):
    exact = letter.get("payload_base64")
    payload = base64.b64decode(exact) if exact else letter["payload"].encode()
    return b"%d" % number in payload or number.to_bytes(8, "little") in payload
