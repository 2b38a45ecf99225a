"""A schema and the steps to take on it: drawn from a seed, and cut down when they fail."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise

from sidecar.model import ClickHouseError
from tests.differential.changes import Alter, Look, draw_alter
from tests.differential.dice import FEATURES, Dice
from tests.differential.inserts import FIRST_NUMBER, FillLookup, draw_inserts, draw_many_inserts
from tests.differential.tables import Schema, draw_changeable_schema, draw_schema


@dataclass(frozen=True)
class Case:
    schema: Schema
    steps: tuple

    def __str__(self):
        steps = (step.describe(schema) for step, schema in self.timeline())
        return "\n\n".join(["\n".join(self.schema.statements()), *steps])

    def timeline(self):
        """Each step, with the schema that it meets."""
        schemas = accumulate(self.steps, lambda schema, step: step.after(schema), initial=self.schema)
        return zip(self.steps, schemas, strict=False)

    @property
    def last_schema(self):
        return reduce(lambda schema, step: step.after(schema), self.steps, self.schema)

    @property
    def is_fair(self):
        """Whether the sidecar looks between any two changes. Else docs/migrations.md counts them as one."""
        kinds = [type(step) for step in self.steps if isinstance(step, Alter | Look)]
        return (Alter, Alter) not in pairwise(kinds)

    def simpler(self):
        """Cases that each lack one thing of this one, the larger things first."""
        for steps in without_runs(self.steps):
            yield replace(self, steps=steps)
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


def without_runs(steps):
    """The steps without each half, then without each quarter, and so on down to single ones."""
    size = len(steps) // 2
    while size:
        for start in range(0, len(steps), size):
            yield steps[:start] + steps[start + size :]
        size //= 2


def draw_case(seed, features=FEATURES):
    """Odd seeds change their table between requests."""
    rng = Dice(seed, features)
    if seed % 2:
        return _draw_migration(rng)
    schema = draw_schema(rng)
    if rng.uses("fine_views", 0) and rng.random() < 0.4:
        return Case(schema, tuple(draw_many_inserts(rng, schema)))
    lookups = [FillLookup()] if schema.has_joining_view else []
    return Case(schema, (*lookups, *draw_inserts(rng, schema, rng.randint(3, 11))))


def _draw_migration(rng):
    case = Case(draw_changeable_schema(rng), ())
    untouched = {field.name for field in case.schema.fields[2:]}
    changes = rng.choice([1, 1, 2, 3])
    for number in range(changes + 1):
        steps = draw_inserts(rng, case.last_schema, rng.randint(2, 5), FIRST_NUMBER + 100 * number)
        if 0 < number < changes or rng.random() < 0.6:
            steps.insert(rng.choice([0, len(steps), rng.randrange(len(steps))]), Look())
        if number < changes:
            steps.append(alter := draw_alter(rng, case.last_schema, untouched, number))
            untouched.discard(alter.name)
        case = replace(case, steps=(*case.steps, *steps))
    return case


async def shrink(case, outcome, play, tries=150):
    """A smaller case that still fails, and its outcome. One pass goes on from each cut that it keeps."""
    position, changed = 0, False
    for _ in range(tries):
        candidates = [other for other in case.simpler() if other.is_fair]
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
