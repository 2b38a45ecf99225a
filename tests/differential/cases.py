"""A schema and the steps to take on it: drawn from a seed, and cut down when they fail."""

from dataclasses import dataclass, replace

from sidecar.model import ClickHouseError
from tests.differential.dice import FEATURES, Dice
from tests.differential.steps import draw_inserts
from tests.differential.tables import Schema, draw_schema


@dataclass(frozen=True)
class Case:
    schema: Schema
    steps: tuple

    def __str__(self):
        steps = (step.describe(self.schema) for step in self.steps)
        return "\n\n".join(["\n".join(self.schema.statements()), *steps])

    def simpler(self):
        """Cases that each lack one thing of this one, the larger things first."""
        size = len(self.steps) // 2
        while size:
            for start in range(0, len(self.steps), size):
                yield replace(self, steps=self.steps[:start] + self.steps[start + size :])
            size //= 2
        for schema in self.schema.simpler():
            yield replace(self, schema=schema)
        # Requests merge only while they have one shape, so that is changed in all of them at once.
        for change in {"wrapping": None}, {"settings": {}}, {"names": ()}, {"format": "JSONEachRow"}:
            steps = tuple(step.but(**change) for step in self.steps)
            if steps != self.steps:
                yield replace(self, steps=steps)
        for at, step in enumerate(self.steps):
            for other in step.simpler():
                yield replace(self, steps=(*self.steps[:at], other, *self.steps[at + 1 :]))


def draw_case(seed, features=FEATURES):
    rng = Dice(seed, features)
    schema = draw_schema(rng)
    return Case(schema, tuple(draw_inserts(rng, schema)))


async def shrink(case, outcome, play, tries=150):
    """A smaller case that still fails, and its outcome. One pass goes on from each cut that it keeps."""
    position, changed = 0, False
    for _ in range(tries):
        candidates = list(case.simpler())
        if position >= len(candidates):
            if not changed or not candidates:
                break
            position, changed = 0, False
        try:
            result = await play(candidates[position])
        except ClickHouseError:  # The cut took away a column that another needs.
            result = None
        if result and result.differences:
            case, outcome, changed = candidates[position], result, True
        else:
            position += 1
    return case, outcome
