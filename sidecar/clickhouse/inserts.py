"""The statements that delivery sends: the insert, its probe and its dry runs."""

import random
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Self

from msgspec.structs import replace

from sidecar.clickhouse import zones
from sidecar.clickhouse.client import Body, Client
from sidecar.clickhouse.describe import DEDUPLICATE, JSON_SUBCOLUMNS, NEWER_SETTINGS, Definition
from sidecar.clickhouse.functions import default_of, with_defaults_inlined
from sidecar.formats.registry import setting
from sidecar.formats.row_binary import LAYOUT, layout_setting
from sidecar.model import ClickHouseError, Column, Failure, Kind, Shape, Table
from sidecar.settings.types import PINNED
from sidecar.sql.insert import parse_column_list
from sidecar.sql.quoting import quote_name, quote_string, quote_table
from sidecar.sql.reader import MAX_STATEMENT_BYTES

MAX_ROWS_IN_BLOCKS = 5000
"""Of an insert whose rows are each parsed in a block of their own, which costs the server 50 KB a row."""

ANY_PARTITIONS: dict[str, Any] = {"max_partitions_per_insert_block": "0"}
"""A view's target would refuse too many only after other tables have the rows, which is too late to split."""

IN_ORDER: dict[str, Any] = {"max_threads": 1, "input_format_parallel_parsing": 0}
"""For a query whose answers are matched with a body's rows by their number."""

_DEFAULTS = {
    # The default blocks for minutes on a read-only replica; our own backoff does the waiting.
    "insert_keeper_max_retries": "3",
    # Off before 26.1, where a retry would repeat rows in a view's target or leave them out.
    "deduplicate_blocks_in_dependent_materialized_views": "1",
    # Every partition is written before any is committed. Else a want of memory, or a row that breaks the
    # sorting key, leaves the first partitions behind, and splitting the batch would repeat them.
    "max_insert_delayed_streams_for_parallel_write": "1000000",
}
_EVERY_ROW: dict[str, Any] = {
    "insert_allow_materialized_columns": 1,
    "max_threads": 1,
    # A login's profile may limit its SELECTs, which must not cut an INSERT … SELECT short.
    "limit": 0,
    "offset": 0,
    "read_overflow_mode": "throw",
}
_NO_DEDUPLICATION = {
    "insert_deduplicate": "0",
    "insert_deduplication_token": "",
    "deduplicate_blocks_in_dependent_materialized_views": "0",
}


class Inserter:
    """Inserts into one table. Each method returns the failure, or None."""

    def __init__(
        self, client: Client, table: Table, settings: Mapping[str, Any], definition: Definition | None = None
    ) -> None:
        self._client = client
        self._table = table
        self._settings = settings
        self._definition = definition

    def on(self, client: Client) -> Self:
        """The same, by another client."""
        return type(self)(client, self._table, self._settings, self._definition)

    def under(self, settings: Mapping[str, Any], table: Table | None = None) -> Self:
        """The same with further settings, and perhaps for a table that is behind a view of this one."""
        return type(self)(
            self._client, table or self._table, {**self._settings, **settings}, self._definition
        )

    async def insert(
        self, shape: Shape, frames: Body, token: str, *, rows_apart: bool = False
    ) -> Failure | None:
        """`frames` is the body as zstd frames. `rows_apart` has each row parsed in a block of its own."""
        settings = self.settings_for(shape, token) | ({"max_insert_block_size": 1} if rows_apart else {})
        return await self._post(quote_table(self._table), shape, frames, settings, "zstd")

    async def probe(self, shape: Shape | None = None) -> Failure | None:
        """An insert of no rows: it meets an unwritable table or a bad setting, but runs no view."""
        shape = shape or Shape()
        return await self._post(quote_table(self._table), shape, b"", self.settings_for(shape))

    async def dry_run(self, shape: Shape, body: bytes, columns: Sequence[Column] = ()) -> Failure | None:
        """Parses `body` and computes its defaults as the table would. No constraint or view is run."""
        columns = self._definition.columns if self._definition else columns
        settings = self.settings_for(shape) | self._type_switches
        failure = await self._post(f"FUNCTION null({structure_of(columns)})", shape, body, settings)
        if not (failure and failure.kind is not Kind.SERVER and _computes_from_defaults(shape, columns)):
            return failure
        # Up to 25.8 at least, `null` gives a field that a row omits 0 instead of its default.
        try:
            await self.query(
                f"SELECT count() FROM {rows_of(shape, columns, body)} WHERE NOT ignore(*)", shape
            )
        except ClickHouseError as error:
            return error.failure if error.failure.kind is Kind.SERVER else failure
        return None

    async def insert_select(
        self, shape: Shape, values: Mapping[str, str], source: str, token: str, *, rows_apart: bool
    ) -> Failure | None:
        """`values` has an expression for each column, over the subquery `source`, which holds the rows."""
        names = ", ".join(map(quote_name, values))
        select = f"SELECT {', '.join(values.values())} FROM {source}"
        settings = _EVERY_ROW | IN_ORDER | {"max_block_size": PINNED["max_insert_block_size"]}
        if rows_apart:  # `format` joins the blocks that it has read, and ARRAY JOIN cuts them before any cast
            settings |= {"max_block_size": 1, "query_plan_lift_up_array_join": 0}
            select += " ARRAY JOIN [1] AS ` one`"
        try:
            await self.query(
                f"INSERT INTO {quote_table(self._table)} ({names}) {select}", shape, token, settings
            )
        except ClickHouseError as error:
            return error.failure
        return None

    async def insert_streamed(
        self,
        shape: Shape,
        values: Mapping[str, str],
        source: str,
        frames: Body,
        token: str,
        *,
        rows_apart: bool,
    ) -> Failure | None:
        """Like `insert_select`, for a `source` that reads the body `frames` with `input`."""
        names = ", ".join(map(quote_name, values))
        target = f"{quote_table(self._table)} ({names}) SELECT {', '.join(values.values())} FROM {source}"
        settings = self.settings_for(shape, token) | self._type_switches | _EVERY_ROW
        settings["max_query_size"] = len(target.encode()) + MAX_STATEMENT_BYTES
        if rows_apart:
            settings["max_insert_block_size"] = 1
        return await self._post(target, replace(shape, columns=""), frames, settings, "zstd")

    async def query(
        self, sql: str, shape: Shape, token: str = "", more: Mapping[str, Any] = {}
    ) -> list[dict[str, Any]]:
        """Runs a statement that holds rows of `shape`, under their settings. Raises `ClickHouseError`."""
        size = {"max_query_size": len(sql.encode()) + 1024}
        settings = {**self.settings_for(shape, token), **self._type_switches, **size, **more}
        return await self._client.query(sql, self._without_unknown(settings))

    def settings_for(self, shape: Shape, token: str = "") -> dict[str, Any]:
        defaults, pinned = dict(_DEFAULTS), PINNED | ({"insert_deduplication_token": token} if token else {})
        if table := self._definition:
            if table.pipeline.has_views:
                defaults |= ANY_PARTITIONS
            pinned[JSON_SUBCOLUMNS] = "0"  # each value of a JSON column is then inferred by itself
            if not (table.takes_token or shape.token):
                pinned |= _NO_DEDUPLICATION
            if token and any(table.shard_weights):  # a retry then meets the shard that has the token
                shards = range(1, len(table.shard_weights) + 1)
                (shard,) = random.Random(token).choices(shards, table.shard_weights)
                defaults["insert_shard_id"] = str(shard)
            # This one overrides insert_deduplicate.
            pinned[DEDUPLICATE] = "enable" if pinned["insert_deduplicate"] == "1" else "disable"
        own = {name: value for name, value in shape.settings if name != LAYOUT}
        return self._without_unknown({**defaults, **self._settings, **own, **pinned})

    @property
    def _type_switches(self) -> dict[str, Any]:
        return dict.fromkeys(self._definition.type_switches, 1) if self._definition else {}

    def _without_unknown(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A server that lacks one of the newer settings would refuse the whole statement for it."""
        unknown = NEWER_SETTINGS - self._definition.newer_settings if self._definition else ()
        return {name: value for name, value in settings.items() if name not in unknown}

    async def _post(
        self, target: str, shape: Shape, body: Body, settings: Mapping[str, Any], encoding: str = ""
    ) -> Failure | None:
        statement = " ".join(filter(None, ("INSERT INTO", target, shape.columns, "FORMAT", shape.format)))
        try:
            await self._client.insert(statement, body, settings, encoding)
        except ClickHouseError as error:
            return error.failure
        return None


def listed_names(shape: Shape) -> list[str]:
    return list(parse_column_list(shape.columns).names)


def ignores_defaults(shape: Shape) -> bool:
    return setting(dict(shape.settings), "input_format_defaults_for_omitted_fields", "1") == "0"


def filled_columns(shape: Shape, columns: Sequence[Column]) -> list[Column]:
    """Those that an insert of this shape fills, in its order. A listed one that is not there is left out."""
    listed = parse_column_list(shape.columns)
    if not listed.names:
        return [c for c in columns if c.default_kind in ("", "DEFAULT") and c.name not in listed.excluded]
    by_name = {column.name: column for column in columns}
    return [by_name[name] for name in listed.names if name in by_name]


def column_list(columns: Iterable[Column]) -> str:
    return f"({', '.join(quote_name(column.name) for column in columns)})"


def layout_for(shape: Shape, columns: Sequence[Column]) -> dict[str, str]:
    """The setting by which RowBinary of this shape is walked, if the table has these columns."""
    filled = filled_columns(shape, columns)
    if len(filled) < len(listed_names(shape)):
        filled = []
    return layout_setting(shape.format, shape.header, filled)


def rows_of(shape: Shape, columns: Sequence[Column], body: bytes) -> str:
    """A subquery for the rows that a table of these columns would make of `body`, defaults and all.

    The table function `input` would spare putting the rows in the statement, but it ignores defaults.
    """
    given = filled_columns(shape, columns)
    values = {column.name: quote_name(column.name) for column in given}
    unsent = [column for column in columns if column.name not in values]
    given = [
        replace(c, default_expression=with_defaults_inlined(c.default_expression, unsent)) for c in given
    ]
    return with_defaults(values, source_of(shape, given, body), columns)


def with_defaults(values: Mapping[str, str], source: str, columns: Sequence[Column]) -> str:
    """A subquery with an expression over `source` for each name in `values`, and defaults for the rest."""
    given = (f"{value} AS {quote_name(name)}" for name, value in values.items())
    computed = (
        f"{_omitted_value(column, values, columns)} AS {quote_name(column.name)}"
        for column in columns
        if column.name not in values
    )
    return f"(SELECT {', '.join(['*', *computed])} FROM (SELECT {', '.join(given)} FROM {source}))"


def _omitted_value(column: Column, given: Container[str], columns: Sequence[Column]) -> str:
    """An insert makes an omitted array of a Nested column as long as those that are given."""
    parent, dot, _ = column.name.partition(".")
    if dot and column.type.startswith("Array(") and not column.default_expression:
        for other in columns:
            if (
                other.name in given
                and other.name.startswith(f"{parent}.")
                and other.type.startswith("Array(")
            ):
                return f"arrayResize({default_of(column)}, length({quote_name(other.name)}))"
    return default_of(column)


def source_of(shape: Shape, given: Sequence[Column], body: bytes) -> str:
    """A table function for the rows of `body`, which fills these columns."""
    # Only a DEFAULT can be computed in `format`, which would do so whatever the request's settings say.
    keeps_defaults = not ignores_defaults(shape)
    given = [
        Column(column.name, column.type, "DEFAULT", column.default_expression if keeps_defaults else "")
        for column in given
    ]
    if not body:  # `format` fails on no data in older servers
        return f"null({structure_of(given)})"
    return f"format({quote_string(shape.format)}, {_structure_in_zone(shape, given)}, unhex('{body.hex()}'))"


def _structure_in_zone(shape: Shape, given: Sequence[Column]) -> str:
    """The structure with which a table function reads these columns as a plain insert of `shape` does."""
    # A header of types must match to the letter.
    if not zones.has_session_zone(shape) or shape.format.endswith("AndTypes"):
        return structure_of(given)
    marked = [
        Column(
            c.name,
            zones.marked_type(c.type),
            c.default_kind,
            zones.in_server_zone(c.default_expression, given),
        )
        for c in given
    ]
    return zones.with_zone(structure_of(marked), shape)


def _computes_from_defaults(shape: Shape, columns: Sequence[Column]) -> bool:
    """Whether a column that the rows do not fill may be computed from the default of one that they do."""
    filled = filled_columns(shape, columns)
    computed = [column for column in columns if column.default_expression and column not in filled]
    return bool(computed) and any(column.default_expression for column in filled)


def structure_of(columns: Iterable[Column]) -> str:
    declared = (
        f"{quote_name(c.name)} {c.type}"
        + (f" {c.default_kind} {c.default_expression}" if c.default_expression else "")
        for c in columns
    )
    return quote_string(", ".join(declared))
