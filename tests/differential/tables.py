"""The table `t` that requests write to, and all that lies behind it."""

from dataclasses import dataclass, replace

from tests.differential.columns import KEY, NUMBER, RETYPABLE, Field, draw_fields

BREAKS_CONSTRAINT, BREAKS_VIEW = 100, 101
"""Values of `k` that make a row bad."""

_WINDOW = "SETTINGS non_replicated_deduplication_window = 1000"
_ENGINES = {
    "MergeTree": "MergeTree {partition} ORDER BY n",
    "Replacing": "ReplacingMergeTree(n) {partition} ORDER BY k",
    "Unversioned": "ReplacingMergeTree {partition} ORDER BY k",
    "Summing": "SummingMergeTree(n) {partition} ORDER BY k",
}
_PARTITIONS = ["", "", "PARTITION BY k", "PARTITION BY n % 4"]
_BY_ROW = [
    "SELECT {all} FROM {source}",
    "SELECT {all} FROM {source} WHERE k != 1",
    "SELECT {all} FROM {source} ARRAY JOIN range(k % 3) AS copy",
]
_BY_BLOCK = [
    "SELECT {all} FROM {source} LIMIT 1",
    "SELECT {all} FROM {source} ORDER BY n LIMIT 1 BY k",
    "SELECT {all} FROM {source} QUALIFY row_number() OVER (ORDER BY n) = 1",
    "SELECT {all} FROM {source} WHERE n = (SELECT max(n) FROM {source})",
    "SELECT DISTINCT k FROM {source}",
    "SELECT k, count() AS n FROM {source} GROUP BY k",
]
_JOINING = [
    "SELECT {all} FROM {source} INNER JOIN allowed USING k",
    "SELECT {all} FROM {source} WHERE k NOT IN (SELECT k FROM allowed)",
]
_KEEPS_ONE_ROW = ("Summing", "Unversioned")
"""Of rows with one key, these engines keep the values of the first and of the last."""
_TOTALS = "SELECT k, sum(n) AS n FROM {source} GROUP BY k"
_REFUSING = f"SELECT {{all}} FROM {{source}} WHERE NOT throwIf(k = {BREAKS_VIEW})"


@dataclass(frozen=True)
class Target:
    """A table that takes rows. With a `cluster` it is Distributed, and `NAME_shard` holds them."""

    name: str
    engine: str = "MergeTree"
    partition: str = ""
    cluster: str = ""

    @property
    def local_name(self):
        return f"{self.name}_shard" if self.cluster else self.name

    def statements(self, columns):
        engine = "Null"
        if self.engine != "Null":
            engine = f"{_ENGINES[self.engine].format(partition=self.partition)} {_WINDOW}"
        yield f"CREATE TABLE {self.local_name} ({columns}) ENGINE = {engine}"
        if self.cluster:
            engine = f"Distributed({self.cluster}, currentDatabase(), {self.local_name}, k)"
            yield f"CREATE TABLE {self.name} AS {self.local_name} ENGINE = {engine}"

    def contents(self, fields, without=()):
        """A query for its rows as text, as they will be once its parts have merged."""
        shown = ", ".join(field.type.shown.format(f"`{field.name}`") for field in fields)
        final = "" if self.engine == "MergeTree" else "FINAL"
        where = f"WHERE n NOT IN {sorted(without)}" if without else ""
        return f"SELECT toString(tuple({shown})) AS row FROM {self.local_name} {final} {where}"


@dataclass(frozen=True)
class View:
    source: Target
    select: str
    target: Target


@dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]
    table: Target
    forbidden: tuple[int, ...] = ()
    """The values of `k` that its constraints refuse."""
    views: tuple[View, ...] = ()

    @property
    def targets(self):
        return list(dict.fromkeys([self.table, *(view.target for view in self.views)]))

    @property
    def sharded(self):
        return any(target.cluster for target in self.targets)

    @property
    def has_refusing_view(self):
        return any(view.select == _REFUSING for view in self.views)

    @property
    def has_joining_view(self):
        return any(view.select in _JOINING for view in self.views)

    def statements(self):
        """What makes it, on each server."""
        if self.has_joining_view:
            yield "CREATE TABLE allowed (k UInt8) ENGINE = MergeTree ORDER BY k"
        own = ", ".join(field.declaration for field in self.fields)
        own += "".join(f", CONSTRAINT not_{k} CHECK k != {k}" for k in self.forbidden)
        yield from self.table.statements(own)
        for target in self.targets[1:]:
            yield from target.statements(", ".join(f"`{f.name}` {f.type.sql}" for f in self.fields))
        names = ", ".join(f"`{field.name}`" for field in self.fields)
        for number, view in enumerate(self.views):
            select = view.select.format(all=names, source=view.source.local_name)
            yield f"CREATE MATERIALIZED VIEW v{number} TO {view.target.name} AS {select}"

    def simpler(self):
        """Schemas that each lack one thing of this one."""
        for view in self.views:
            if all(other.source != view.target for other in self.views):
                yield replace(self, views=tuple(other for other in self.views if other is not view))
        for field in self.fields:
            if field not in (NUMBER, KEY):
                yield replace(self, fields=tuple(other for other in self.fields if other != field))
        if self.forbidden:
            yield replace(self, forbidden=())
        for target in self.targets:
            for plain in {"engine": "MergeTree"}, {"partition": ""}, {"cluster": ""}:
                if (new := replace(target, **plain)) != target:
                    yield self._with(target, new)

    def _with(self, old, new):
        def swap(target):
            return new if target == old else target

        views = tuple(View(swap(view.source), view.select, swap(view.target)) for view in self.views)
        return replace(self, table=swap(self.table), views=views)


def draw_schema(rng):
    def cluster(feature):
        return rng.choice(["remote", "both"]) if rng.uses(feature, 0.07) else ""

    engine = rng.choice(["MergeTree", "MergeTree", "Null", *_ENGINES])
    if rng.uses("order", 0):
        engine = rng.choice(["Null", *_KEEPS_ONE_ROW, *_KEEPS_ONE_ROW])
    if refusing := rng.uses("refusing_views", 0.05):
        engine = "Null"
    # A key must stay within one partition for its rows to be summed, or replaced in order.
    partitions = _PARTITIONS[:-1] if engine in _KEEPS_ONE_ROW else _PARTITIONS
    table = Target(
        "t", engine, rng.choice(partitions), cluster("distributed") or cluster("distributed_views")
    )
    views, sources = [], [table]
    has_views = engine == "Null" or "views" in (rng.focus or "") or rng.random() < 0.5
    for number in range(rng.randint(1, 3) * has_views):
        source, select = rng.choice(sources), rng.choice(_BY_ROW)
        partition = "PARTITION BY n" if rng.uses("fine_views", 0.1) else rng.choice(_PARTITIONS)
        engine = rng.choice(["MergeTree", "MergeTree", "Replacing"])
        target = Target(f"t{number}", engine, partition, cluster("distributed_views"))
        if refusing and number == 0:
            select = _REFUSING
        elif rng.uses("joining_views", 0.05):
            select = rng.choice(_JOINING)
        elif source == table and rng.uses("order", 0.1):
            # It is no source and no second view's target, since a batch goes through one view after another.
            views.append(View(source, select, Target(target.name, rng.choice(_KEEPS_ONE_ROW))))
            continue
        elif rng.uses("block_views", 0.05):
            select = rng.choice(_BY_BLOCK)
        elif rng.random() < 0.15:
            select, target = _TOTALS, Target(target.name, "Summing")
        elif rng.random() < 0.6 and sources[-1] not in (table, source):
            target = sources[-1]  # Two views write into one table.
        views.append(View(source, select, target))
        if select != _TOTALS and target not in sources:
            sources.append(target)
    return Schema(draw_fields(rng), table, _draw_forbidden(rng), tuple(views))


def draw_changeable_schema(rng):
    """One table by itself, since views are used as they are at delivery."""
    table = Target("t", partition=rng.choice(_PARTITIONS))
    return Schema(draw_fields(rng, RETYPABLE), table, _draw_forbidden(rng))


def _draw_forbidden(rng):
    return (BREAKS_CONSTRAINT,) if rng.random() < 0.4 else ()
