"""Random programs: inserts, reads, copies, deletes, swaps and new views, on a few tables of one structure.

Each has one right result whenever parts merge: reads use FINAL, and rows are picked by their key alone.
"""

import json
import random
from dataclasses import dataclass, replace
from itertools import count

from tests.differential.cases import without_runs

_COLUMNS = "n UInt64, k UInt8, v UInt8 DEFAULT 1"
_ENGINES = [
    *["MergeTree PARTITION BY k % 2 ORDER BY n"] * 3,
    "ReplacingMergeTree(n) PARTITION BY k % 2 ORDER BY (k, v)",
    "SummingMergeTree(n) PARTITION BY k % 2 ORDER BY (k, v)",
]
_LATEST = "latest"
"""A ReplacingMergeTree without a version, which shows the order of its inserts."""
_KEYS = range(4)


@dataclass(frozen=True)
class Request:
    kind: str
    sql: str
    ingests_into: str = ""
    """If set, the sidecar gets the rows on /v1/ingest."""

    @property
    def rows(self):
        return self.sql.partition("\n")[2].encode()

    def __str__(self):
        return self.sql.replace("\n", " ") + "  -- on /v1/ingest" * bool(self.ingests_into)


@dataclass(frozen=True)
class Program:
    requests: tuple[Request, ...]
    sidecars: str = "one"
    """`one` on shared NATS, `two` that take turns, or one with `embedded` NATS."""
    max_wait: str = "1h"

    is_fair = True

    def __str__(self):
        heading = f"-- Sidecars: {self.sidecars}; batch.max_wait: {self.max_wait}"
        return "\n".join([heading, *map(str, self.requests)])

    def simpler(self):
        for requests in without_runs(self.requests):
            yield replace(self, requests=requests)


def draw_program(seed):
    rng = random.Random(seed)
    author = _Author(rng)
    actions = {
        author.insert: 30,
        author.read: 12,
        author.copy: 7,
        author.delete: 7,
        author.swap: 6,
        author.maintain: 4,
        author.add_view: 7,
        author.add_route: 6,
    }
    for action in rng.choices(list(actions), list(actions.values()), k=rng.randint(12, 30)):
        action()
    sidecars = rng.choice(["one", "one", "two", "embedded"])
    # With a short wait, a statement meets batches that are under way.
    return Program(tuple(author.requests), sidecars, rng.choice(["1h", "1h", "5ms"]))


class _Author:
    """Writes a program, and knows which names it has made so far."""

    def __init__(self, rng):
        self.requests = []
        self._rng = rng
        self._numbers = count(1)
        self._tables = ["a", "b", "c"]
        """A materialized view leads only to a later one, so that views make no cycle."""
        self._views = []
        self._readable = list(self._tables)
        self._writable = list(self._tables)
        for table in self._tables:
            self._create(table)
        if rng.random() < 0.3:
            self._add("create", f"CREATE TABLE {_LATEST} ({_COLUMNS}) ENGINE = ReplacingMergeTree ORDER BY k")
            self._readable.append(_LATEST)
            self._writable += [_LATEST] * 2

    def insert(self):
        rng = self._rng
        table = rng.choice(self._writable)
        rows = [(next(self._numbers), rng.choice(_KEYS)) for _ in range(rng.randint(1, 3))]
        head = f"INSERT INTO {table} (n, k)"
        form = "Values" if table == _LATEST else rng.choice(["Values", "CSV", "JSONEachRow", "ingest"])
        if rng.random() < 0.15:  # An operator makes it pass through.
            self._add("insert", f"{head} VALUES " + ", ".join(f"({n} + 0, {k})" for n, k in rows))
        elif form == "Values":
            self._add("insert", f"{head} VALUES " + ", ".join(map(str, rows)))
        elif form == "CSV":
            self._add("insert", f"{head} FORMAT CSV\n" + "".join(f"{n},{k}\n" for n, k in rows))
        else:
            lines = "\n".join(json.dumps({"n": n, "k": k}) for n, k in rows)
            sql = f"INSERT INTO {table} FORMAT JSONEachRow\n{lines}"
            self.requests.append(Request("insert", sql, table if form == "ingest" else ""))

    def read(self):
        first, second = self._source(), self._source()
        queries = [
            f"SELECT n, k, v FROM {first} ORDER BY ALL",
            f"SELECT count(), sum(n) FROM {first}",
            f"SELECT x.n, y.n FROM {first} AS x JOIN {second} AS y ON x.k = y.k ORDER BY ALL LIMIT 50",
            f"SELECT sum(n) FROM {first} WHERE k IN (SELECT k FROM {second})",
            f"WITH w AS (SELECT n FROM {first} UNION ALL SELECT n FROM {second}) SELECT sum(n) FROM w",
            "SELECT n, k, v FROM merge('^[ab]$') ORDER BY ALL",
        ]
        self._add("read", self._rng.choice(queries))

    def copy(self):
        rng, source = self._rng, self._source()
        first, second = rng.sample(self._tables, 2)
        select = f"SELECT n, k, v FROM {source} WHERE k != {rng.choice(_KEYS)} ORDER BY ALL"
        way = rng.randrange(6)
        if way < 3:
            self._add("copy", f"INSERT INTO {rng.choice(self._writable)} {select}")
        elif way == 3:
            name = self._new_name("copy")
            self._add("copy", f"CREATE TABLE {name} ENGINE = {_ENGINES[0]} AS {select}")
            self._readable.append(name)
        else:
            clauses = [f"{verb} PARTITION 0 FROM {second}" for verb in ("ATTACH", "REPLACE")]
            clause = rng.choice([*clauses, f"MOVE PARTITION 1 TO TABLE {second}"])
            self._add("copy", f"ALTER TABLE {first} {clause}")

    def delete(self):
        rng = self._rng
        table = rng.choice([name for name in self._writable if name in (*self._tables, _LATEST)])
        where = rng.choice([f"k = {rng.choice(_KEYS)}", "k < 2"])
        statements = [
            *[f"TRUNCATE TABLE {table}"] * 2,
            f"DELETE FROM {table} WHERE {where}",
            f"ALTER TABLE {table} DELETE WHERE {where}",
            f"ALTER TABLE {table} UPDATE v = v + 1 WHERE {where}",
            f"ALTER TABLE {table} DROP PARTITION {rng.randrange(2)}",
        ]
        self._add("delete", rng.choice(statements))

    def swap(self):
        first, second = self._rng.sample(self._tables, 2)
        way = self._rng.randrange(5)
        if way == 0:
            self._add("swap", f"EXCHANGE TABLES {first} AND {second}")
        elif way == 1:
            self._add("swap", f"DROP TABLE {first}")
            self._create(first)
        elif way == 2:
            self._create(first, "CREATE OR REPLACE")
        elif way == 3:
            old = self._new_name("old")
            self._add("swap", f"RENAME TABLE {first} TO {old}")
            self._create(first)
            self._readable.append(old)
        else:
            self._create("rebuilt")
            self._add("copy", f"INSERT INTO rebuilt SELECT * FROM {first}")
            self._add("swap", f"EXCHANGE TABLES {first} AND rebuilt")
            self._add("swap", "DROP TABLE rebuilt")

    def maintain(self):
        table = self._rng.choice(self._tables)
        statements = [
            f"OPTIMIZE TABLE {table} FINAL",
            f"OPTIMIZE TABLE {table} FINAL DEDUPLICATE BY k, v, n",
            f"ALTER TABLE {table} MODIFY COLUMN v DEFAULT {self._rng.randint(2, 9)}",
        ]
        self._add("maintain", self._rng.choice(statements))

    def add_view(self):
        """A materialized one, perhaps with a backfill. Or it drops, changes or detaches one."""
        rng = self._rng
        source, target = sorted(rng.sample(self._tables, 2))
        if self._views and rng.random() < 0.15:
            name, _ = rng.choice(self._views)
            self._add("view", f"DETACH TABLE {name}")
            self.insert()
            self._add("view", f"ATTACH TABLE {name}")
            return
        if self._views and rng.random() < 0.3:
            name, source = self._views.pop(rng.randrange(len(self._views)))
            changed = f"ALTER TABLE {name} MODIFY QUERY SELECT n + 1000 AS n, k, v FROM {source}"
            self._add("view", rng.choice([f"DROP VIEW {name}", changed]))
            return

        name, select = self._new_name("mv"), f"SELECT n, k, v FROM {source} WHERE k != {rng.choice(_KEYS)}"
        if rng.random() < 0.25:
            self._add("view", f"CREATE MATERIALIZED VIEW {name} ENGINE = {_ENGINES[0]} POPULATE AS {select}")
            self._readable.append(name)
            return
        self._add("view", f"CREATE MATERIALIZED VIEW {name} TO {target} AS {select}")
        self._views.append((name, source))
        if rng.random() < 0.4:
            self._add("copy", f"INSERT INTO {target} {select}")

    def add_route(self):
        """Another name under which rows can be read, and perhaps written."""
        rng, name = self._rng, self._new_name("via")
        table = rng.choice(self._tables)
        engines = {
            "Merge": f"Merge(currentDatabase(), '^({table}|{rng.choice(self._tables)})$')",
            "Distributed": f"Distributed(local, currentDatabase(), {table})",
            "Buffer": f"Buffer(currentDatabase(), {table}, 1, 0, 0, 0, 0, 0, 0)",  # It holds nothing back.
        }
        way = rng.choice([*engines, "View", "View"])
        if way == "View":
            self._add("route", f"CREATE VIEW {name} AS SELECT n, k, v FROM {self._source()}")
        else:
            self._add("route", f"CREATE TABLE {name} ({_COLUMNS}) ENGINE = {engines[way]}")
        self._readable += [name] * 2
        if way in ("Distributed", "Buffer"):
            self._writable.append(name)

    def _create(self, table, verb="CREATE"):
        self._add("create", f"{verb} TABLE {table} ({_COLUMNS}) ENGINE = {self._rng.choice(_ENGINES)}")

    def _source(self):
        return self._rng.choice(self._readable)

    def _new_name(self, prefix):
        return f"{prefix}_{len(self.requests)}"

    def _add(self, kind, sql):
        self.requests.append(Request(kind, sql))
