"""The tables that an insert reaches, through materialized views and Distributed tables."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from msgspec import Struct

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.ddl import declared_columns
from sidecar.model import ClickHouseError, Kind, Table
from sidecar.sql.calls import split_call, unquote
from sidecar.sql.lexer import TokenKind, tokenize
from sidecar.sql.quoting import quote_string, quote_table

VIEW, DISTRIBUTED, NULL = "MaterializedView", "Distributed", "Null"
PLAIN_WINDOW = "non_replicated_deduplication_window"
REPLICATED_WINDOW = "replicated_deduplication_window"
REPLICATED_WINDOW_SECONDS = "replicated_deduplication_window_seconds"
SHARDS_GRANT = "SELECT(cluster, shard_num, shard_weight) ON system.clusters"

_FACTS = (
    "timezone() AS zone, engine, engine_full, partition_key, create_table_query, as_select, uuid, "
    "dependencies_database, dependencies_table"
)


class Node(Struct, frozen=True):
    """A table or view, with all that it passes rows on to. One that is reached twice is there twice."""

    table: Table
    engine: str = ""
    """Empty if the login cannot see it."""
    engine_full: str = ""
    partition_key: str = ""
    ddl: str = ""
    select: str = ""
    """A view's query."""
    children: tuple["Node", ...] = ()

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def walk_locally(self) -> Iterator["Node"]:
        """Like `walk`, without the shards' tables and all that is behind them."""
        yield self
        for child in self.children:
            if child.engine == VIEW or self.engine != DISTRIBUTED:
                yield from child.walk_locally()

    def stores(self) -> list["Node"]:
        """The tables that keep the rows, each once."""
        return list({node.table: node for node in self.walk() if node.stores_rows}.values())

    @property
    def is_replicated(self) -> bool:
        return self.engine.startswith(("Replicated", "Shared"))

    @property
    def cluster(self) -> str:
        """Empty unless it is a Distributed table."""
        return unquote(split_call(self.engine_full)[1][0]) if self.engine == DISTRIBUTED else ""

    @property
    def sharding_key(self) -> str:
        return "".join(split_call(self.engine_full)[1][3:4]) if self.engine == DISTRIBUTED else ""

    @property
    def is_sharded_at_random(self) -> bool:
        """Whether any shard will do for any row, and no other Distributed table is on the way."""
        is_only_one = sum(node.engine == DISTRIBUTED for node in self.walk()) == 1
        return is_only_one and bool(re.fullmatch(r"rand(32|64)?\(\)", self.sharding_key))

    @property
    def stores_rows(self) -> bool:
        return self.engine not in (VIEW, DISTRIBUTED, NULL)

    @property
    def views(self) -> list["Node"]:
        return [child for child in self.children if child.engine == VIEW]

    @property
    def view_queries(self) -> set[str]:
        """Those of every view that an insert reaches."""
        return {node.select for node in self.walk() if node.engine == VIEW}

    @property
    def has_views(self) -> bool:
        return any(node.engine == VIEW for node in self.walk())

    @property
    def is_all_or_nothing(self) -> bool:
        """Whether no table can have the rows yet when a view refuses them."""
        if self.engine in (VIEW, NULL) and len(self.children) == 1:
            return self.children[0].is_all_or_nothing
        return bool(self.engine) and not self.has_views

    def setting(self, name: str) -> int | None:
        """A number among the table's own settings."""
        own = re.search(rf"\b{name} = '?(\d+)", self.engine_full)
        return int(own[1]) if own else None

    def may_compute(self, is_wanted: Callable[[str], bool], given: Mapping[str, str] = {}) -> bool:
        """Whether a query, a default or a cast from one table to the next may make a value of a wanted type.

        `is_wanted` looks for such a type in SQL. `given` has the types of the columns that arrive here.
        """
        if not any(is_wanted(node.ddl) for node in self.walk()):
            return False
        columns, given = declared_columns(self.ddl), _with_aliases(given, self.select)
        computes = is_wanted(self.select) or any(
            column.default_kind or given.get(column.name, column.type) != column.type
            for column in columns
            if is_wanted(column.type) or is_wanted(column.default_expression)
        )
        own = {column.name: column.type for column in columns}
        passed_on = given | own if self.engine == VIEW else own
        return computes or any(child.may_compute(is_wanted, passed_on) for child in self.children)

    def reached_twice(self) -> Table | None:
        """A table behind a Distributed one at which one insert can arrive more than once.

        Each arrival carries the same token, so the table would drop all but the first.
        """
        arrivals = Counter(self._arrivals(1))
        return next((table for table, count in arrivals.items() if count > 1), None)

    def _arrivals(self, senders: int) -> Iterator[Table]:
        for child in self.children:
            sharded = self.engine == DISTRIBUTED and child.engine != VIEW
            if sharded:
                yield from [child.table] * senders
            yield from child._arrivals(2 if sharded else senders)  # each shard passes rows on by itself


UNSEEN = Node(Table("", ""))


async def table_facts(client: Client, table: Table, cluster: str = "") -> dict[str, Any] | None:
    """Its line of `system.tables`, here or on some server of `cluster`. None if there is none to see."""
    source = f"cluster({quote_string(cluster)}, system.tables)" if cluster else "system.tables"
    where = f"database = {quote_string(table.database)} AND name = {quote_string(table.name)}"
    return next(iter(await client.query(f"SELECT {_FACTS} FROM {source} WHERE {where} LIMIT 1")), None)


async def trace(
    client: Client, table: Table, facts: dict[str, Any], cluster: str = "", path: tuple[Table, ...] = ()
) -> Node:
    """`facts` are the table's own. `cluster` is where to look for tables that this server lacks."""
    engine, ddl = facts["engine"], facts["create_table_query"]
    following = list(map(Table, facts["dependencies_database"], facts["dependencies_table"]))
    if engine == VIEW:
        following.insert(0, view_target(table, ddl, facts["uuid"]))
    elif engine == DISTRIBUTED:
        cluster, database, name = map(unquote, split_call(facts["engine_full"])[1][:3])
        following.insert(0, Table(database or table.database, name))
    children = []
    for other in following:
        found = None if other in (*path, table) else await _find(client, other, cluster)
        children.append(await trace(client, other, found, cluster, (*path, table)) if found else Node(other))
    return Node(
        table, engine, facts["engine_full"], facts["partition_key"], ddl, facts["as_select"], (*children,)
    )


async def _find(client: Client, table: Table, cluster: str) -> dict[str, Any] | None:
    if (found := await table_facts(client, table)) or not cluster:
        return found
    try:
        return await table_facts(client, table, cluster)
    except ClickHouseError as error:
        if error.failure.kind is Kind.SERVER:  # it may well be seen later, so nothing is decided now
            raise
    return None  # as for want of the REMOTE grant


def view_target(view: Table, statement: str, uuid: str) -> Table:
    """From the statement as ClickHouse prints it: `CREATE MATERIALIZED VIEW db.view … [TO db.table] (…`."""
    head = list(takewhile(lambda token: token.text != b"(", tokenize(statement.encode())))
    for at in range(len(head) - 3):
        keyword, database, dot, name = head[at : at + 4]
        if (keyword.text, dot.text) == (b"TO", b"."):
            return Table(database.value(), name.value())
    return Table(view.database, f".inner_id.{uuid}" if uuid.strip("0-") else f".inner.{view.name}")


def _with_aliases(types: Mapping[str, str], select: str) -> dict[str, str]:
    """Adds the names that a query gives with AS. The type is empty unless a column is only renamed."""
    types, tokens = dict(types), list(tokenize(select.encode()))
    for place, token in enumerate(tokens[2:-1], 2):
        if token.text == b"AS":
            before, source, _, alias = tokens[place - 2 : place + 2]
            is_bare = before.text in (b",", b"SELECT") and source.kind is not TokenKind.STRING
            types[alias.value()] = types.get(source.value(), "") if is_bare else ""
    return types


async def has_hidden_views(client: Client, pipeline: Node) -> bool:
    """Newer servers do not list a view on which the login has no grant, but an insert's plan shows it."""
    shards = [child for node in pipeline.walk() if node.cluster for child in node.children[:1]]
    for node in (pipeline, *shards):
        if not node.engine.endswith(("MergeTree", NULL, DISTRIBUTED)):
            continue  # planning an insert into an engine such as File can write something
        sql = f"EXPLAIN PIPELINE INSERT INTO {quote_table(node.table)} FORMAT TSV"
        try:
            plan = await client.query(sql, {"max_threads": 1, "max_insert_threads": 1, "async_insert": 0})
        except ClickHouseError as error:
            if error.failure.kind is Kind.SERVER:
                raise
            continue  # older servers refuse this without a grant on the views, but they do list them
        planned = sum("ExecutingInnerQueryFromView" in line["explain"] for line in plan)
        if planned > sum(each.engine == VIEW for each in node.walk_locally()):
            return True
    return False


async def read_shard_weights(client: Client, pipeline: Node) -> tuple[int, ...]:
    """For a Distributed table that spreads rows at random: each shard's weight. Empty for any other table."""
    if not pipeline.is_sharded_at_random:
        return ()
    with contextlib.suppress(ClickHouseError):  # as for want of the grant
        shards = await client.query(
            "SELECT DISTINCT shard_num, shard_weight FROM system.clusters "
            f"WHERE cluster = {quote_string(pipeline.cluster)} ORDER BY shard_num"
        )
        return tuple(shard["shard_weight"] for shard in shards)
    return ()


async def read_default_windows(client: Client, pipeline: Node) -> dict[str, int]:
    """The server's own values for the settings of deduplication, as far as the login may read them."""
    found: dict[str, int] = {}
    for is_replicated in {node.is_replicated for node in pipeline.stores()}:
        table = "replicated_merge_tree_settings" if is_replicated else "merge_tree_settings"
        names = (REPLICATED_WINDOW, REPLICATED_WINDOW_SECONDS) if is_replicated else (PLAIN_WINDOW,)
        sql = f"SELECT name, value FROM system.{table} WHERE name IN ({', '.join(map(quote_string, names))})"
        with contextlib.suppress(ClickHouseError):
            found |= {row["name"]: int(row["value"]) for row in await client.query(sql)}
    return found
