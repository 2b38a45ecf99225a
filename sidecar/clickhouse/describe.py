"""What ClickHouse says of a table. A login that may only INSERT into it can ask all of this."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.clock import late_clocks, reads_fractions
from sidecar.clickhouse.ddl import declared_columns
from sidecar.clickhouse.functions import LOGIN, REQUEST, called_functions
from sidecar.clickhouse.looks import SharedLooks
from sidecar.clickhouse.order import order_sensitive_tables
from sidecar.clickhouse.pipeline import (
    DISTRIBUTED,
    NULL,
    PLAIN_WINDOW,
    REPLICATED_WINDOW,
    REPLICATED_WINDOW_SECONDS,
    UNSEEN,
    Node,
    has_hidden_views,
    read_default_windows,
    read_shard_weights,
    table_facts,
    trace,
)
from sidecar.clickhouse.retries import DEDUPLICATION_SETTINGS, RetryRules, judging_table, unsteady_columns
from sidecar.clickhouse.revision import Revision, read_revision
from sidecar.clickhouse.snapshot import Snapshot, is_current, read_snapshot, snapshot_of
from sidecar.clickhouse.type_names import uses_type
from sidecar.formats.binary import BINARY
from sidecar.formats.registry import setting
from sidecar.model import ClickHouseError, Column, Failure, Kind, Shape, Table
from sidecar.sql.quoting import quote_string, quote_table

DEDUPLICATE = "deduplicate_insert"
JSON_SUBCOLUMNS = "max_dynamic_subcolumns_in_json_type_parsing"
JSON_AS_STRING = ("input_format_binary_read_json_as_string", "output_format_binary_write_json_as_string")
NEWER_SETTINGS = frozenset({DEDUPLICATE, JSON_SUBCOLUMNS, *JSON_AS_STRING})
"""Settings that only newer servers have, and that older ones would refuse."""

_TYPE_SWITCHES = {
    "allow_experimental_bfloat16_type": ["BFloat16"],
    "allow_experimental_dynamic_type": ["Dynamic"],
    "allow_experimental_json_type": ["JSON"],
    "allow_experimental_object_type": ["Object"],
    "allow_experimental_qbit_type": ["QBit"],
    "allow_experimental_time_time64_type": ["Time", "Time64"],
    "allow_experimental_variant_type": ["Variant"],
    "allow_suspicious_fixed_string_types": ["FixedString"],
    "allow_suspicious_low_cardinality_types": ["LowCardinality"],
    "allow_suspicious_variant_types": ["Variant"],
}
"""A table that was created under one of these takes inserts without it. A query that names the type fails."""

_SMALLEST_DEFAULTS = {PLAIN_WINDOW: 0, REPLICATED_WINDOW: 1000, REPLICATED_WINDOW_SECONDS: 3600}
"""Of all supported releases, for a login that may not read the server's own."""
_ACROSS_ROWS = re.compile(r" LIMIT \d|SELECT DISTINCT |\) OVER ")


class Isolation(StrEnum):
    """What keeps rows from changing each other's values.

    ClickHouse reads a value of a JSON or Dynamic column as a type that its block holds already, if it can.
    So after a timestamp, the text "12" becomes a date.
    """

    NONE = auto()
    BLOCKS = auto()
    """Each row is parsed in a block of its own."""
    INSERTS = auto()
    """Requests share no insert. For values that a view, a shard or a default parses from joined blocks."""


class Caveat(NamedTuple):
    """A way in which a table weakens a promise or slows delivery."""

    message: str
    remedy: str


class Definition(Struct, frozen=True):
    columns: tuple[Column, ...]
    timezone: str
    fingerprint: str
    """Changes with whatever decides if a row is accepted; not with the table's settings."""
    engine: str = ""
    pipeline: Node = UNSEEN
    """It is not stored, so it is known only once ClickHouse has answered this process."""
    default_windows: dict[str, int] = {}
    has_unseen_tables: bool = False
    """An insert reaches a view or table of which the login can see nothing."""
    shard_weights: tuple[int, ...] = ()
    """Set for a Distributed table that spreads rows at random. Each insert then goes to one shard."""
    has_marks: bool = False
    """The login may read system.parts, so a snapshot has marks."""
    newer_settings: frozenset[str] = frozenset()
    type_switches: frozenset[str] = frozenset()
    """The settings that a query must turn on in order to name the table's types, as a dry run does."""
    reached_twice: Table | None = None
    isolation: Isolation = Isolation.NONE
    json_isolation: Isolation = Isolation.NONE
    """For rows that come as JSON, from which a Dynamic column takes each value by itself."""
    revision: Revision = Revision()
    retries: RetryRules | None = None
    """None if the table would keep an insert that a client repeats."""
    is_order_sensitive: bool = False
    """The order of inserts can change what it, or a table behind it, ends up with."""
    reads_fractions: bool = False
    """A default reads the clock more finely than in seconds."""
    request_functions: frozenset[str] = frozenset()
    """Those by which its defaults or views read the request itself, such as `getClientHTTPHeader`."""

    def isolation_for(self, format: str, cast: Iterable[Column] = ()) -> Isolation:
        """`cast` has the old and the new columns, for rows that are cast to a table that has changed."""
        if not cast and self.isolation is Isolation.NONE:
            return self.isolation
        is_json = format.startswith("JSON") and "String" not in format
        isolation = self.json_isolation if is_json else self.isolation
        if isolation is Isolation.INSERTS:
            return isolation
        is_parsed = isolation is Isolation.BLOCKS and format not in BINARY
        if not (is_parsed or any(_mixes(self.newer_settings, column.type) for column in cast)):
            return Isolation.NONE
        # The parser of Values carries state from block to block: NULL can become 'NULL'.
        return Isolation.INSERTS if format == "Values" else Isolation.BLOCKS

    @property
    def can_lag(self) -> bool:
        """Whether it is a table that several servers may have, each applying an ALTER in its own time."""
        return bool(self.revision.keeper_path) or self.engine in (DISTRIBUTED, NULL)

    @property
    def takes_token(self) -> bool:
        """False where one insert may reach a shard twice, since a token would have the second dropped."""
        return not (self.reached_twice or self.has_unseen_tables)

    def needs_own_request(self, *, is_our_login: bool) -> bool:
        """Whether a client's rows would get other values in an insert of ours."""
        if not self.request_functions:
            return False
        return any(not (is_our_login and LOGIN.fullmatch(name)) for name in self.request_functions)

    def would_ignore_a_setting(self, shape: Shape) -> bool:
        """With `JSON_SUBCOLUMNS` at 0, as we send it, ClickHouse infers no number from a string in JSON."""
        if setting(dict(shape.settings), "input_format_json_try_infer_numbers_from_strings", "0") != "1":
            return False
        has_json = any(uses_type(node.ddl, "JSON") for node in self.pipeline.walk())
        return has_json and JSON_SUBCOLUMNS in self.newer_settings

    def window(self, node: Node) -> int:
        """How many blocks a table of the pipeline remembers the tokens of."""
        if not node.engine.endswith("MergeTree"):
            return 0
        return self._setting(node, REPLICATED_WINDOW if node.is_replicated else PLAIN_WINDOW)

    def window_seconds(self, node: Node) -> int:
        """For how long a replicated table remembers them."""
        return self._setting(node, REPLICATED_WINDOW_SECONDS)

    def _setting(self, node: Node, name: str) -> int:
        own = node.setting(name)
        if own is not None:
            return own
        return self.default_windows.get(name, _SMALLEST_DEFAULTS[name])

    def caveats(self) -> Iterator[Caveat]:
        if self.has_unseen_tables:
            yield Caveat(
                "an insert reaches a view or table that this login cannot see. So a row that it refuses "
                "stops the table, and a batch in doubt can only be settled by the query log",
                "GRANT SHOW on the table's views and their targets, and REMOTE for tables on other servers",
            )
        for view in self.pipeline.walk():
            if _ACROSS_ROWS.search(view.select):
                yield Caveat(
                    f"the view {view.table} picks among the rows of an insert, and so sees a whole batch "
                    "where it would see one request",
                    "if it must see each request by itself, set `buffer = false` for the table",
                )
        if self.request_functions:
            yield Caveat(
                f"its defaults or views call {', '.join(sorted(self.request_functions))}. So inserts on / "
                "pass through where that would differ, and rows from /v1/ingest get the sidecar's own values",
                "have the writers send those values as columns",
            )
        for table in late_clocks(self.pipeline):
            yield Caveat(
                f"{table} reads the clock, and so gets the time at which a batch is delivered",
                f"give {self.pipeline.table} a column with DEFAULT now(), and have the view pass that on",
            )
        if self.isolation is not Isolation.NONE:
            how = (
                "parsed one by one" if self.isolation is Isolation.BLOCKS else "inserted a request at a time"
            )
            yield Caveat(
                f"rows that are read together can change each other's JSON or Dynamic values, so they "
                f"are {how}, which is slow and makes more parts",
                "give those values fixed types"
                + (
                    ""
                    if JSON_SUBCOLUMNS in self.newer_settings
                    else f", or run a server with {JSON_SUBCOLUMNS}"
                ),
            )


async def describe_columns(client: Client, table: Table) -> tuple[Column, ...]:
    lines = await client.query(f"DESCRIBE TABLE {quote_table(table)}", {"describe_include_subcolumns": 0})
    return tuple(Column(c["name"], c["type"], c["default_type"], c["default_expression"]) for c in lines)


async def describe(
    client: Client, table: Table, known: Definition | None = None, looks: SharedLooks | None = None
) -> tuple[Definition, Snapshot]:
    """The table on the first replica that has it, and does not lag behind `known`.

    With `looks`, `known` is returned after one light query if the table and its views are the same.
    """
    return await client.failover(lambda replica: _describe(replica, table, known, looks))


def refuse_older(table: Table, seen: Definition, known: Definition) -> None:
    """Raises `ClickHouseError` if `seen` has the columns from before an ALTER that `known` has applied."""
    if seen.columns != known.columns and seen.revision.lags(known.revision):
        message = (
            f"a replica has not applied the last ALTER of {table} yet: see its system.replication_queue. "
            "If the table was restored from a backup, apply its later ALTERs again"
        )
        raise ClickHouseError(Failure(Kind.SERVER, 0, message))


async def _describe(
    client: Client, table: Table, known: Definition | None, looks: SharedLooks | None
) -> tuple[Definition, Snapshot]:
    if looks and known and known.pipeline.engine:  # what NATS has kept lacks the pipeline
        look = await looks.take(client, known.pipeline, known.has_marks)
        if is_current(known.pipeline, look):
            return known, snapshot_of(client, known.pipeline, look)
    facts = await table_facts(client, table)
    columns = await describe_columns(client, table)  # for a table that is not there, this raises why
    if not facts:
        raise ClickHouseError(Failure(Kind.TABLE, 0, f"{table} was being replaced as it was described"))
    revision = await read_revision(client, table, facts["create_table_query"], columns)
    node = await trace(client, table, facts)
    is_unseen = any(not each.engine for each in node.walk()) or await has_hidden_views(client, node)
    snapshot = await read_snapshot(client, node)
    newer, type_switches, deduplication = await _read_settings(client, node, known)
    rules = [_without_settings(each) for each in (node.walk() if node.engine == NULL else [node])]
    isolation, json_isolation = _isolations(columns, node, newer)
    definition = Definition(
        columns=columns,
        timezone=facts["zone"],
        fingerprint=hashlib.blake2b(repr((columns, "\n".join(rules))).encode(), digest_size=8).hexdigest(),
        engine=node.engine,
        pipeline=node,
        default_windows=await read_default_windows(client, node),
        has_unseen_tables=is_unseen,
        shard_weights=await read_shard_weights(client, node),
        has_marks=bool(snapshot.marks),
        newer_settings=newer,
        type_switches=type_switches,
        reached_twice=node.reached_twice(),
        is_order_sensitive=is_unseen or bool(order_sensitive_tables(node)),
        reads_fractions=reads_fractions(columns),
        request_functions=_request_functions(node),
        isolation=isolation,
        json_isolation=json_isolation,
        revision=revision.with_uuids_of(known.revision) if known else revision,
    )
    if known:
        refuse_older(table, definition, known)
    return replace(definition, retries=_retry_rules(definition, deduplication)), snapshot


def _retry_rules(definition: Definition, settings: dict[str, str]) -> RetryRules | None:
    node = judging_table(definition.pipeline, definition.columns)
    if not (node and definition.window(node)):
        return None
    return RetryRules(
        inserts=definition.window(node),
        seconds=definition.window_seconds(node) if node.is_replicated else None,
        settings=settings,
        is_replicated=node.is_replicated,
        unsteady=tuple(column.name for column in unsteady_columns(definition.columns)),
    )


async def _read_settings(
    client: Client, pipeline: Node, known: Definition | None
) -> tuple[frozenset[str], frozenset[str], dict[str, str]]:
    """Which of `NEWER_SETTINGS` the server has, and which switches the table needs and the login may set.

    The third has the login's values of `DEDUPLICATION_SETTINGS`.
    """
    statements = "\n".join(node.ddl for node in pipeline.walk())
    needed = {name for name, types in _TYPE_SWITCHES.items() if any(uses_type(statements, t) for t in types)}
    if known:  # rows that wait may still be read by the table's old types
        needed |= known.type_switches
    asked = ", ".join(map(quote_string, sorted(NEWER_SETTINGS | DEDUPLICATION_SETTINGS | needed)))
    rows = await client.query(f"SELECT name, value, readonly FROM system.settings WHERE name IN ({asked})")
    turned_off = frozenset(row["name"] for row in rows if row["value"] == "0" and not row["readonly"])
    deduplication = {row["name"]: row["value"] for row in rows if row["name"] in DEDUPLICATION_SETTINGS}
    return NEWER_SETTINGS & {row["name"] for row in rows}, turned_off & needed, deduplication


def _request_functions(pipeline: Node) -> frozenset[str]:
    queries = [node.select for node in pipeline.walk()]
    defaults = [
        column.default_expression
        for node in pipeline.walk()
        for column in declared_columns(node.ddl)
        if column.default_kind != "ALIAS"
    ]
    called = (name for sql in queries + defaults for name in called_functions(sql, ()))
    return frozenset(filter(REQUEST.fullmatch, called))


def _without_settings(node: Node) -> str:
    return node.ddl.rpartition(" SETTINGS ")[0] if " SETTINGS " in node.engine_full else node.ddl


def _mixes(newer_settings: frozenset[str], sql: str) -> bool:
    """Whether it names a type whose values the server cannot be told to infer one by one."""
    return uses_type(sql, "Dynamic") or (JSON_SUBCOLUMNS not in newer_settings and uses_type(sql, "JSON"))


def _isolations(columns: Iterable[Column], node: Node, newer: frozenset[str]) -> tuple[Isolation, Isolation]:
    """For rows in any format, and for rows in JSON."""
    mixes = functools.partial(_mixes, newer)
    if node.may_compute(mixes):
        return Isolation.INSERTS, Isolation.INSERTS
    parsed = " ".join(column.type for column in columns if mixes(column.type))
    return (
        Isolation.BLOCKS if parsed else Isolation.NONE,
        Isolation.BLOCKS if uses_type(parsed, "JSON") else Isolation.NONE,
    )


async def table_names(client: Client, database: str) -> list[str]:
    rows = await client.query(
        f"SELECT name FROM system.tables WHERE database = {quote_string(database)} LIMIT 10000"
    )
    return [row["name"] for row in rows]
