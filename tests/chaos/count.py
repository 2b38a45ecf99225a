"""The count at the end: what the writers were told, against what is in the tables and the dead letters."""

from collections import Counter
from dataclasses import dataclass, field

PROBLEMS = ("lost", "repeated", "refused but stored", "misplaced", "unmasked")


@dataclass
class Count:
    faults: Counter = field(default_factory=Counter)
    rows: Counter = field(default_factory=Counter)
    problems: dict = field(default_factory=lambda: {name: [] for name in PROBLEMS})
    """By name: the rows, as (table, number)."""
    tracebacks: int = 0

    @property
    def is_exact(self):
        return not any(self.problems.values())

    def add_table(self, table, sent, delivered, dead):
        """Good rows belong in the table and bad ones in the dead letters. Unanswered ones may be nowhere."""
        self.rows.update(
            {
                "acknowledged": len(sent.acknowledged),
                "unanswered": len(sent.unanswered - sent.acknowledged),
                "delivered": len(delivered),
                "dead-lettered": len(dead),
            }
        )
        found = Counter(delivered) + Counter(dead)
        self._compare(table, found, sent.acknowledged, sent.unanswered)
        self._note("misplaced", table, (set(dead) - sent.bad - set(delivered)) | (set(delivered) & sent.bad))

    def add_view(self, target, source_rows, rows):
        self._compare(target, Counter(rows), set(source_rows), set())

    def add_unmasked(self, table, numbers):
        self._note("unmasked", table, numbers)

    def _compare(self, table, found, must, may):
        self._note("lost", table, must - found.keys())
        self._note("repeated", table, {n for n, times in found.items() if times > 1})
        self._note("refused but stored", table, found.keys() - must - may)

    def _note(self, problem, table, numbers):
        self.problems[problem] += [(table, n) for n in sorted(numbers)]

    def __str__(self):
        lines = [
            f"{self.faults.total()} faults",
            *(f"{n:9,}  {name}" for name, n in sorted(self.faults.items())),
        ]
        lines += ["rows", *(f"{n:9,}  {name}" for name, n in self.rows.items())]
        for name, rows in self.problems.items():
            lines.append(f"{len(rows):9,}  {name}" + (f", such as {rows[:3]} and {rows[-1]}" if rows else ""))
        return "\n".join([*lines, f"{self.tracebacks} tracebacks in the sidecar's log"])
