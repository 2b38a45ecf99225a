"""A database of the test's own, in the real engine, whose tables can be broken for real."""

from typing import Any, Literal

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.version import parse_version
from sidecar.control.host import PluginClickHouse
from sidecar.model import Table
from sidecar.plugin import ClickHouse
from sidecar.settings.types import ClickHouseSettings
from sidecar.sql.quoting import quote_name, quote_string, quote_table

Fault = Literal["read_only", "too_many_parts", "missing", "view"]


class Database:
    def __init__(self, url: str, name: str) -> None:
        self.url = url
        self.name = name
        self._client = Client(ClickHouseSettings(url))
        self.clickhouse: ClickHouse = PluginClickHouse(self._client, ClickHouseSettings(url, database=name))
        """What `Host.clickhouse` gives a plugin, for testing its parts without a sidecar."""
        self._faults: dict[str, Fault] = {}

    async def open(self) -> None:
        await self._client.query(f"CREATE DATABASE IF NOT EXISTS {quote_name(self.name)}")

    async def close(self) -> None:
        await self._client.close()

    async def query(self, sql: str, **settings: Any) -> list[dict[str, Any]]:
        """Runs any statement in this database. 64-bit integers come back as integers."""
        defaults = {"database": self.name, "enable_named_columns_in_function_tuple": 0}  # it is on in 24.8
        return await self._client.query(sql, defaults | settings)

    async def is_at_least(self, version: str) -> bool:
        """Whether the server is of a version such as "25.3", or a newer one."""
        (server,) = await self.query("SELECT version() AS version")
        return parse_version(server["version"]) >= parse_version(version)

    async def create(
        self,
        table: str,
        columns: str = "n UInt64",
        *,
        clauses: str = "ORDER BY tuple()",
        deduplicates: bool = True,
    ) -> str:
        """Makes a MergeTree table, and returns its name as `db.name`."""
        window = 1000 if deduplicates else 0
        await self.query(
            f"CREATE TABLE {self.quoted(table)} ({columns}) ENGINE = MergeTree {clauses} "
            f"SETTINGS non_replicated_deduplication_window = {window}"
        )
        return str(Table(self.name, table))

    async def count(self, table: str) -> int:
        return int((await self.query(f"SELECT count() AS rows FROM {self.quoted(table)}"))[0]["rows"])

    async def column(self, table: str, expression: str = "n") -> list[Any]:
        """Its values, sorted, so that a lost or repeated row shows in a comparison with a list."""
        values = f"SELECT {expression} AS v FROM {self.quoted(table)} ORDER BY v"
        return list((await self.query(f"SELECT groupArray(v) AS found FROM ({values})"))[0]["found"])

    async def parts_written(self, table: str) -> int:
        """How many parts its inserts have made, merged since or not."""
        where = f"database = {quote_string(self.name)} AND table = {quote_string(table)}"
        return int(
            (await self.query(f"SELECT max(max_block_number) AS n FROM system.parts WHERE {where}"))[0]["n"]
        )

    async def break_table(self, table: str, fault: Fault = "read_only") -> None:
        """Makes inserts fail, with code 774, 252 or 60, or in a materialized view, until `heal`.

        On a server that lacks the setting `table_readonly`, `read_only` is the same as `too_many_parts`.
        """
        has_setting = "SELECT 1 FROM system.merge_tree_settings WHERE name = 'table_readonly'"
        if fault == "read_only" and not await self.query(has_setting):
            fault = "too_many_parts"
        name, view = self.quoted(table), self.quoted(f"{table}_broken_view")
        self._faults[table] = fault
        await self.query(
            {
                "read_only": f"ALTER TABLE {name} MODIFY SETTING table_readonly = 1",
                "too_many_parts": f"ALTER TABLE {name} MODIFY SETTING parts_to_throw_insert = 0",
                "missing": f"RENAME TABLE {name} TO {self.quoted(f'{table}_away')}",
                "view": f"CREATE MATERIALIZED VIEW {view} ENGINE = Null "
                f"AS SELECT throwIf(count() > 0) AS x FROM {name}",
            }[fault]
        )

    async def heal(self, table: str) -> None:
        name = self.quoted(table)
        await self.query(
            {
                "read_only": f"ALTER TABLE {name} MODIFY SETTING table_readonly = 0",
                "too_many_parts": f"ALTER TABLE {name} MODIFY SETTING parts_to_throw_insert = 3000",
                "missing": f"RENAME TABLE {self.quoted(f'{table}_away')} TO {name}",
                "view": f"DROP VIEW {self.quoted(f'{table}_broken_view')}",
            }[self._faults[table]]
        )
        del self._faults[table]

    def quoted(self, table: str) -> str:
        return quote_table(Table(self.name, table))
