"""Which tables lie behind a name, and which a table passes its rows on to, as ClickHouse has them now."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cachetools import LRUCache, TTLCache

from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.ddl import declared_columns
from sidecar.clickhouse.pipeline import NULL, VIEW, Node, view_target
from sidecar.model import ClickHouseError, Table
from sidecar.sql.quoting import quote_string, quote_table
from sidecar.sql.references import ANYTHING, Match, Names, Reference, find_names, read_words

ELSEWHERE = Table("", "")
"""Stands for all the tables that only other servers have, and that may therefore feed each other."""

_VERSION_COLUMNS = "database, name, uuid, toUInt32(metadata_modification_time) AS modified_at"
_NO_UUID = "00000000-0000-0000-0000-000000000000"
_PASSES_ROWS_ON = ("Distributed", "Buffer", "Alias")
_UNUSED_NAME = "ingest-sidecar grant check"
_CACHE_SECONDS = 60


class TableLinks(NamedTuple):
    reads: frozenset[Reference] = frozenset()
    """What a read of it reads: a view's query, a Merge table's members, a dictionary's source."""
    feeds: frozenset[Reference] = frozenset()
    """Where rows that are inserted into it go next."""
    consults: frozenset[Reference] = frozenset()
    """All that its definition names, such as a table that a materialized view joins."""
    is_view: bool = False
    stores_rows: bool = True


class _Version(NamedTuple):
    """Stays the same for as long as a table's definition does."""

    client: Client
    table: Table
    uuid: str
    modified_at: int


class ServerFacts:
    """What is remembered from one statement to the next.

    Grants and the names of ClickHouse's own functions last for a minute, and a definition until it changes.
    """

    def __init__(self) -> None:
        self._visible: TTLCache[tuple[Client, str | None], bool] = TTLCache(4096, _CACHE_SECONDS)
        self._built_in: TTLCache[tuple[Client, str], bool] = TTLCache(4096, _CACHE_SECONDS)
        self._defined: LRUCache[_Version, TableLinks] = LRUCache(20_000)

    async def definitions(self, client: Client, versions: Iterable[_Version]) -> dict[Table, TableLinks]:
        """What the tables' own definitions say. ClickHouse takes far longer to print one than to date it."""
        links, unknown = {}, []
        for version in versions:
            if version in self._defined:
                links[version.table] = self._defined[version]
            else:
                unknown.append(version.table)
        if not unknown:
            return links

        rows = await client.query(
            f"SELECT {_VERSION_COLUMNS}, toUInt32(now()) AS read_at, engine, engine_full, create_table_query "
            f"FROM system.tables WHERE database IN {_as_list({table.database for table in unknown})} "
            f"AND name IN {_as_list({table.name for table in unknown})}"
        )
        for row in rows:
            version = _version(client, row)
            links[version.table] = _read_links(row)
            # The time counts whole seconds, so it would not show another change within the same one.
            if version.uuid != _NO_UUID and 0 < version.modified_at < row["read_at"] - 1:
                self._defined[version] = links[version.table]
        return links

    async def sees_all_of(self, client: Client, database: str | None) -> bool:
        """Whether `system.tables` shows the login every table of this database, or of every database."""
        visible = self._visible.get((client, database))
        if visible is None:
            try:
                # A table that nobody has can be asked about only under a grant on its whole database.
                await table_exists(client, Table(database or _UNUSED_NAME, _UNUSED_NAME))
                visible = True
            except ClickHouseError as error:
                if error.failure.code not in codes.GRANT:
                    raise
                visible = False
            self._visible[client, database] = visible
        return visible

    async def tables_of(self, client: Client, names: Names) -> set[Reference]:
        """The tables that `names` has, and those that its SQL functions read."""
        tables, called = set(names.tables), set(names.functions)
        asked: set[str] = set()
        while unknown := {name for name in called - asked if (client, name) not in self._built_in}:
            asked |= unknown
            rows = await client.query(
                "SELECT name, create_query FROM system.functions "
                f"WHERE origin = 'SQLUserDefined' AND name IN {_as_list(unknown)}"
            )
            for row in rows:
                inner = find_names(read_words(row["create_query"].encode(), {}), names.database)
                tables |= inner.tables
                called |= inner.functions
            for name in unknown - {row["name"] for row in rows}:
                self._built_in[client, name] = True
        return tables


class Dependencies:
    """Serves one statement, so it knows of a view that was made a moment ago, by anyone.

    Its methods raise `ClickHouseError`.
    """

    def __init__(self, client: Client, facts: ServerFacts) -> None:
        self._client = client
        self._facts = facts
        self._links: dict[Table, TableLinks] = {}
        self._found: dict[Reference, set[Table]] = {ANYTHING: set()}

    def links(self, table: Table) -> TableLinks:
        return self._links.get(table, TableLinks())

    async def follow(
        self, start: Iterable[Reference], step: Callable[[TableLinks], Iterable[Reference]]
    ) -> set[Reference]:
        """`start`, and every reference that is reached from it by any number of steps."""
        reached: set[Reference] = set()
        pending = set(start)
        while pending:
            reached |= pending
            tables = await self.tables(pending)
            pending = {following for table in tables for following in step(self.links(table))} - reached
        return reached

    async def tables(self, references: Iterable[Reference]) -> set[Table]:
        """Those that exist, and that the login sees."""
        references = set(references)
        new = references - self._found.keys()
        patterns = {reference for reference in new if reference.match is Match.PATTERN}
        for pattern in patterns:
            condition = f"match(name, {_as_text(pattern.name)})"
            self._found[pattern] = await self._load({pattern.database}, condition)

        if exact := new - patterns:
            databases = {reference.database for reference in exact}
            names = {reference.name for reference in exact}
            loaded = await self._load(databases, f"name IN {_as_list(names)}")
            for reference in exact:
                self._found[reference] = _matching(reference, loaded)
        return {table for reference in references for table in self._found[reference]}

    async def _load(self, databases: set[str | None], condition: str) -> set[Table]:
        if None not in databases:
            condition += f" AND database IN {_as_list(filter(None, databases))}"
        rows = await self._client.query(
            f"SELECT {_VERSION_COLUMNS}, dependencies_database, dependencies_table "
            f"FROM system.tables WHERE {condition}"
        )
        versions = [_version(self._client, row) for row in rows]
        defined = await self._facts.definitions(self._client, versions)
        for version, row in zip(versions, rows, strict=True):
            links = defined.get(version.table, TableLinks())
            views = map(Reference, row["dependencies_database"], row["dependencies_table"])
            self._links[version.table] = links._replace(feeds=links.feeds.union(views))
        return {version.table for version in versions}


def any_names_table(references: Iterable[Reference], table: Table) -> bool:
    """Whether one of them means this table, as far as that shows without asking ClickHouse."""
    for reference in references:
        if reference == ANYTHING or reference.database not in (None, table.database):
            continue
        if reference.name == ("" if reference.match is Match.PATTERN else table.name):
            return True
    return False


@functools.lru_cache(1024)
def looked_up_by(pipeline: Node) -> frozenset[Reference]:
    """What an insert's views and defaults read beside its own rows, as by a join or `dictGet`."""
    found: set[Reference] = set()
    for node in pipeline.walk():
        for column in declared_columns(node.ddl):
            found |= _tables_in(column.default_expression, node.table.database)
        for view in node.views:
            source = Reference(node.table.database, node.table.name)
            found |= _tables_in(view.select, view.table.database) - {source}
    return frozenset(found)


async def table_exists(client: Client, table: Table) -> bool:
    rows = await client.query(f"EXISTS TABLE {_encodable(quote_table(table))}")
    return any(row["result"] for row in rows)


def _matching(reference: Reference, tables: set[Table]) -> set[Table]:
    if reference.database is None:
        found = {table for table in tables if table.name == reference.name}
    else:
        found = tables & {Table(reference.database, reference.name)}
    if not found and reference.match is Match.REMOTE:
        return {ELSEWHERE}
    return found


def _version(client: Client, row: dict[str, Any]) -> _Version:
    return _Version(client, Table(row["database"], row["name"]), row["uuid"], row["modified_at"])


def _read_links(row: dict[str, Any]) -> TableLinks:
    """All but the materialized views on the table, which its definition does not name."""
    table, engine, definition = Table(row["database"], row["name"]), row["engine"], row["create_table_query"]
    named = _tables_in(definition, table.database)
    reads = named
    feeds: frozenset[Reference] = frozenset()
    if engine == VIEW:
        target = view_target(table, definition, row["uuid"])
        reads = frozenset({Reference.to(target)})
        feeds |= reads
        if " REFRESH " in definition:
            reads |= named
    elif engine in _PASSES_ROWS_ON:
        feeds |= _tables_in(f"ENGINE = {row['engine_full']}", table.database)
    elif not row["engine_full"] and definition.startswith("CREATE TABLE"):  # It is `AS` a table function.
        feeds |= named
    is_view = engine.endswith("View") or engine == "Dictionary"
    return TableLinks(reads, feeds, named, is_view, stores_rows=not (feeds or is_view or engine == NULL))


def _tables_in(sql: str, database: str) -> frozenset[Reference]:
    return frozenset(find_names(read_words(sql.encode(), {}), database).tables)


def _as_list(names: Iterable[str]) -> str:
    return f"({', '.join(map(_as_text, sorted(names)))})"


def _as_text(name: str) -> str:
    return _encodable(quote_string(name))


def _encodable(sql: str) -> str:
    """A name from a URL need not be UTF-8."""
    return sql.encode(errors="replace").decode()
