"""The verdict: what the writers were told, against what is in the tables and the dead letters."""

import base64
import re
from collections import Counter
from dataclasses import dataclass, field

from tests.chaos.layouts import label

PROBLEMS = (
    "lost",
    "repeated",
    "altered",
    "refused but stored",
    "misplaced",
    "needless doubt",
    "unmasked",
    "wrong answer",
    "false loss",
    "stuck while ok",
    "never healed",
    "never drained",
    "too much memory",
    "traceback",
)


@dataclass
class Count:
    faults: Counter = field(default_factory=Counter)
    rows: Counter = field(default_factory=Counter)
    problems: dict = field(default_factory=lambda: {name: [] for name in PROBLEMS})
    """By name: rows as (table, number), or else descriptions."""
    peak_memory: dict = field(default_factory=dict)
    """In bytes, by process."""
    error_codes: Counter = field(default_factory=Counter)
    """How often ClickHouse has answered a sidecar with each."""
    in_doubt: Counter = field(default_factory=Counter)
    """By table: the batches that ended as `in_doubt` letters."""
    retirements: int = 0
    """The orders to retire a lane that were not refused."""
    replaced_disks: int = 0
    """Of NATS nodes that could not run on their damaged files."""
    longest_wait: tuple = (0, "")
    """For how many seconds a lane with rows delivered none, and what its status said then."""

    @property
    def found(self):
        return {name: cases for name, cases in self.problems.items() if cases}

    def note(self, problem, description):
        if description not in self.problems[problem]:
            self.problems[problem].append(description)

    def add_rows(self, problem, table, numbers):
        self.problems[problem] += [(table, n) for n in sorted(numbers)]

    def add_table(self, table, sent, delivered, letters, *, changes=False, can_be_judged=True):
        """Good rows belong in the table and bad ones in the dead letters. Unanswered ones may be nowhere.

        If the table `changes`, a good row may be a `schema_changed` letter. Unless every batch in doubt
        `can_be_judged`, a row may be in an `in_doubt` letter, and then also in the table.
        """
        dead, excused, stored = [], set(), set(delivered)
        for letter in letters:
            numbers = self._rows_of(table, letter)
            if letter["reason"] == "in_doubt":
                self.in_doubt[table] += 1
                if can_be_judged:
                    self.note("needless doubt", f"{table}: {letter['error']}")
                numbers = [n for n in numbers if n not in stored]
            if letter["reason"] == "in_doubt" or (changes and letter["reason"] == "schema_changed"):
                excused.update(numbers)
            dead += numbers
        self.rows.update(
            {
                "acknowledged": len(sent.acknowledged),
                "unanswered": len(sent.unanswered - sent.acknowledged),
                "delivered": len(delivered),
                "dead letters of a change" if changes else "dead-lettered": len(dead),
            }
        )
        self._compare(table, Counter(delivered) + Counter(dead), sent.acknowledged, sent.unanswered)
        self.add_rows("misplaced", table, (set(dead) - sent.bad - excused - stored) | (stored & sent.bad))

    def add_view(self, target, source_rows, rows, letters):
        """The rows of an `in_doubt` letter of its source may be in either table without the other."""
        in_doubt = {n for x in letters if x["reason"] == "in_doubt" for n in self._rows_of(target, x)}
        self._compare(target, Counter(rows), set(source_rows) - in_doubt, in_doubt)

    def _rows_of(self, table, letter):
        labels = {
            int(match[1]): match[0] for match in re.finditer(r"row-(\d+) [0-9a-f]{,40}", payload(letter))
        }
        self.add_rows("altered", table, [n for n, text in labels.items() if text != label(n)])
        return list(labels)

    def _compare(self, table, found, must, may):
        self.add_rows("lost", table, must - found.keys())
        self.add_rows("repeated", table, {n for n, times in found.items() if times > 1})
        self.add_rows("refused but stored", table, found.keys() - must - may)

    def __str__(self):
        lines = [
            f"{self.faults.total()} faults",
            *(f"{n:9,}  {name}" for name, n in sorted(self.faults.items())),
            "rows",
            *(f"{n:9,}  {name}" for name, n in self.rows.items()),
            "ClickHouse's errors",
            *(f"{n:9,}  code {code}" for code, n in sorted(self.error_codes.items())),
            f"batches that ended as in_doubt: {self.in_doubt.total()}",
            *(f"{n:9,}  {table}" for table, n in sorted(self.in_doubt.items())),
            "peak memory, MB",
            *(f"{n / 1e6:9,.0f}  {name}" for name, n in sorted(self.peak_memory.items())),
            "longest wait of a lane: {:.0f} s, {}".format(*self.longest_wait),
            f"damaged nodes that needed a new disk: {self.replaced_disks}",
            f"lanes retired: {self.retirements}",
            "problems",
        ]
        for name, cases in self.problems.items():
            examples = f", such as {cases[:3]} and {cases[-1]}" if cases else ""
            lines.append(f"{len(cases):9,}  {name}{examples}")
        return "\n".join(lines)


def payload(letter):
    """As text, whatever its format."""
    binary = letter.get("payload_base64")
    return base64.b64decode(binary).decode("latin-1") if binary else letter["payload"]
