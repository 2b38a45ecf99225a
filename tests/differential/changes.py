"""Steps that change the table while the sidecar holds rows for it, as docs/migrations.md describes."""

from dataclasses import dataclass, replace

from sidecar.formats.binary import BINARY
from sidecar.model import LaneKey, Table
from sidecar.settings.types import DEFAULT_TENANT
from tests.api.protocol.support import fate
from tests.differential.columns import INTEGER, NESTED, STRING, TYPES, Field, retypings
from tests.differential.steps import Step

_REFUSING = ("drop", "rename", "retype", "constrain")
"""The kinds that may cost a row which is known to have come first."""
_SETTINGS = {"mutations_sync": 1, "insert_allow_materialized_columns": 1}


@dataclass(frozen=True)
class Look(Step):
    """The sidecar looks at the table, so it knows which rows came before a change and which after."""

    async def through_sidecar(self, run):
        await look(run.sidecar, run.buffered)

    def describe(self, schema):
        return "-- The sidecar looks at the table."


async def look(sidecar, database):
    await sidecar.app.context.catalog.refresh(
        LaneKey(DEFAULT_TENANT, Table(database.name, "t")), at_once=True
    )


@dataclass(frozen=True)
class Alter(Step):
    kind: str
    name: str
    """The column as it is called before the change; for a constraint, `k`."""
    new: Field | None = None
    """What that column becomes."""
    first: bool = False
    """Whether it is put before all others."""
    method: str = "alter"
    """Or `proxied`, which is an ALTER sent through the sidecar, or `exchange` or `recreate`."""

    @property
    def names(self):
        """A dead letter's error names this change if it holds one of these."""
        if self.kind == "constrain":
            return ["not_2"]
        return (
            ["another order"] if self.kind == "move" else [f"`{self.name}`", f"`{(self.new or self).name}`"]
        )

    def after(self, schema):
        if self.kind == "constrain":
            return replace(schema, forbidden=(*schema.forbidden, 2))
        fields = [self.new if field.name == self.name else field for field in schema.fields]
        fields = [field for field in fields if field] + [self.new] * (self.kind == "add")
        return replace(schema, fields=tuple(sorted(fields, key=lambda f: not (self.first and f == self.new))))

    async def through_sidecar(self, run):
        return await self._send(run, run.sidecar.url if self.method == "proxied" else run.url, run.buffered)

    async def directly(self, run, refusal):
        await run.scratch.query("TRUNCATE TABLE t")
        await self._send(run, run.url, run.scratch)
        if refusal:  # Rows that were not held are in the way.
            run.comparable = False
        elif refusal := await self._send(run, run.url, run.direct):
            return [f"a row that is no dead letter cannot be changed so: code {refusal}"]
        return []

    def simpler(self):
        if self.method != "alter":
            yield replace(self, method="alter")

    def describe(self, schema):
        note = "-- Through the sidecar:\n" * (self.method == "proxied")
        return note + "\n".join(self._statements(schema))

    async def _send(self, run, url, database):
        """The code of the first error, if there is one."""
        for statement in self._statements(run.schema):
            params = {"database": database.name, **_SETTINGS}
            answer = fate(await run.sidecar.request("POST", url, params=params, data=statement))
            if answer != "passed":
                return answer
        return None

    def _statements(self, schema):
        if self.method in ("alter", "proxied"):
            return [f"ALTER TABLE t {self._clause()}"]
        after = self.after(schema)
        kept = [field.name for field in schema.fields if self.kind != "drop" or field.name != self.name]
        renamed = [self.new.name if self.kind == "rename" and name == self.name else name for name in kept]
        copy = f"INSERT INTO {{}} (`{'`, `'.join(renamed)}`) SELECT `{'`, `'.join(kept)}` FROM {{}}"
        if self.method == "exchange":
            made = replace(after, table=replace(after.table, name="other")).statements()
            return [*made, copy.format("other", "t"), "EXCHANGE TABLES t AND other", "DROP TABLE other"]
        return ["RENAME TABLE t TO other", *after.statements(), copy.format("t", "other"), "DROP TABLE other"]

    def _clause(self):
        match self.kind:
            case "drop":
                return f"DROP COLUMN {self.name}"
            case "rename":
                return f"RENAME COLUMN {self.name} TO {self.new.name}"
            case "constrain":
                return "ADD CONSTRAINT not_2 CHECK k != 2"
        verb = "ADD" if self.kind == "add" else "MODIFY"
        return f"{verb} COLUMN {self.new.declaration}{' FIRST' * self.first}"


def threats(steps, at):
    """The changes for which the rows of `steps[at]` may be dead letters, and whether one of them is so near
    that the sidecar cannot know which came first.
    """
    found, near = [], False
    ignores_defaults = "input_format_defaults_for_omitted_fields" in getattr(steps[at], "settings", ())
    is_binary = getattr(steps[at], "format", "") in BINARY
    for direction, others in (1, steps[at + 1 :]), (-1, reversed(steps[:at])):
        seen = False
        for step in others:
            seen |= isinstance(step, Look)
            if not isinstance(step, Alter):
                continue
            if direction > 0 and step.method == "proxied":
                break  # The sidecar delivers its rows first.
            near |= not seen
            misses_enum = is_binary and step.kind == "add" and "Enum" in step.new.declaration
            matters = step.kind != "add" or misses_enum or (ignores_defaults and step.new.default)
            if matters and (not seen or (direction > 0 and step.kind in _REFUSING)):
                found.append(step)
    return found, near


def draw_alter(rng, schema, untouched, number):
    """A change of one of the `untouched` columns, or a new column."""
    used = " ".join(field.default for field in schema.fields)
    free = [f for f in schema.fields if f.name in untouched and f.name not in used and f not in NESTED]
    kind = rng.choice(["add", "add", "drop", "rename", "retype", "retype", "retype", "move", "default"])
    old, method = rng.choice(free or [None]), rng.choice(["alter"] * 4 + ["proxied", "exchange", "recreate"])
    if rng.random() < 0.05 and 2 not in schema.forbidden:
        return Alter("constrain", "k")
    # docs/migrations.md lists the default that the old type has to round.
    may_round = old and old.default and "Float" in old.type.sql
    if old and kind == "retype" and old.writable and not may_round and (options := retypings(old.type)):
        return Alter(kind, old.name, replace(old, type=rng.choice(options)), method=method)
    if old and kind == "default" and old.type in (INTEGER, STRING):
        new = replace(old, default=f"{'DEFAULT' if old.writable else 'MATERIALIZED'} n + 1")
        return Alter(kind, old.name, new, method=method)
    if old and kind in ("drop", "rename"):
        return Alter(
            kind, old.name, replace(old, name=f"r{number}") if kind == "rename" else None, False, method
        )
    if old and kind != "add":
        return Alter("move", old.name, old, True, method)
    new = rng.choice(
        [Field(f"a{number}", rng.choice(TYPES["plain"])), Field(f"a{number}", INTEGER, "DEFAULT n + 9")]
    )
    return Alter("add", new.name, new, rng.random() < 0.3, method)
