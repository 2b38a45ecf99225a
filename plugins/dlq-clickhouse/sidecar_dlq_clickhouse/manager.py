"""Creates the table, and checks that the login can read and delete letters before it gets any."""

import asyncio
from collections import defaultdict
from typing import NoReturn

import msgspec

from sidecar.plugin import (
    ClickHouse,
    ClickHouseError,
    Host,
    Table,
    UserError,
    codes,
    quote_string,
    quote_table,
)

from . import rows, schema, topology
from .queries import try_query
from .schema import Existing
from .settings import Settings


class TableManager:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._settings: Settings = host.settings
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._approved: dict[str, tuple[str, str]] = {}
        self._warned: set[tuple[str, str]] = set()

    def table(self, clickhouse: ClickHouse) -> Table:
        return Table.parse(self._settings.table, clickhouse.database)

    async def prepare(self, tenant: str, clickhouse: ClickHouse) -> Existing:
        """Returns once the table exists and this login can fill, read and empty it.

        Otherwise it logs the remedy, once, and raises `UserError`.
        """
        table = self.table(clickhouse)
        async with self._locks[tenant]:
            [login] = await clickhouse.query("SELECT currentUser() AS user")
            user, existing = login["user"], await _look_up(clickhouse, table)
            if not existing:
                existing = await self._create(tenant, clickhouse, user)
            if self._approved.get(tenant) != (user, existing.uuid):
                await self._check(tenant, clickhouse, user, existing)
                await self.apply_ttl(tenant, clickhouse)
                self._approved[tenant] = user, existing.uuid
        return existing

    def check_again(self, tenant: str) -> None:
        """Has the next `prepare` check everything again."""
        self._approved.pop(tenant, None)

    async def apply_ttl(self, tenant: str, clickhouse: ClickHouse) -> None:
        table = self.table(clickhouse)
        existing = await _look_up(clickhouse, table)
        alter = existing and schema.alter_ttl(table, existing, self._settings.ttl)
        if alter and await try_query(clickhouse, alter, {"alter_sync": 0}) is None:
            self._warn_once(tenant, f"{table} keeps its old TTL, since this login may not change it", alter)

    async def _create(self, tenant: str, clickhouse: ClickHouse, user: str) -> Existing:
        table = self.table(clickhouse)
        placement, sign = await topology.place(clickhouse, table, self._settings.cluster)
        ddl = schema.create(table, placement, self._settings.ttl)
        if sign:
            problem = (
                f"{table} would be on one server of a cluster ({sign}): "
                "set plugins.dlq-clickhouse.cluster, or create it on every server"
            )
            self._refuse(tenant, problem, ddl)
        try:
            await clickhouse.query(ddl)
        except ClickHouseError as error:
            if error.failure.code == codes.ACCESS_DENIED:
                problem = f"{user} may not create {table}: create it, and grant its use"
                self._refuse(tenant, problem, f"{ddl}; {schema.grant(table, user)}")
            self._warn_once(tenant, f"{table} could not be created", ddl)
            raise
        if not (existing := await _look_up(clickhouse, table)):
            raise UserError(f"{table} is detached, or has not reached this server yet")
        self._host.log.info("created the dead-letter table", tenant=tenant, table=str(table))
        return existing

    async def _check(self, tenant: str, clickhouse: ClickHouse, user: str, existing: Existing) -> None:
        table = self.table(clickhouse)
        name = quote_table(table)
        if existing.format not in (None, schema.FORMAT):
            self._refuse(tenant, f"{table} has format {existing.format}: upgrade this plugin")
        if not existing.keeps_every_letter:
            problem = (
                f"{table} is a {existing.engine} that could lose or keep the wrong letters: "
                "use a MergeTree, or a ReplacingMergeTree with position in its ORDER BY"
            )
            self._refuse(tenant, problem)
        if clickhouse.replicas > 1 and not existing.is_replicated:
            self._refuse(tenant, f"clickhouse.url names several servers, so {table} must be replicated")
        try:
            columns = {row["name"]: row["type"] for row in await clickhouse.query(f"DESCRIBE TABLE {name}")}
            alter = schema.alter_columns(table, columns)
            if schema.alter_columns(table, columns, labels=False):
                self._refuse(tenant, f"{table} lacks columns that a dead letter needs: alter it", alter)
            # These only test the grants. Without DELETE, a return of parked rows could never finish.
            await clickhouse.query(f"SELECT {', '.join(schema.COLUMNS)} FROM {name} LIMIT 0")
            await clickhouse.insert(
                f"INSERT INTO {name} {rows.insert_clauses(False)}", b"", {"async_insert": 0}
            )
            await clickhouse.query(f"DELETE FROM {name} WHERE 0", {"lightweight_deletes_sync": 0})
        except ClickHouseError as error:
            if error.failure.code != codes.ACCESS_DENIED:
                raise
            problem = f"{user} may not read, fill and delete from {table}: grant that"
            self._refuse(tenant, problem, schema.grant(table, user))
        if alter:
            await self._add_labels(tenant, clickhouse, existing, alter)
        if existing.may_expire_parked:
            self._warn_once(
                tenant, f"the TTL of {table} may delete parked rows: add WHERE reason != 'parked' to it"
            )

    async def _add_labels(self, tenant: str, clickhouse: ClickHouse, existing: Existing, alter: str) -> None:
        """Migrates a table of ours. Without the grant it stays in use, so an upgrade stops nothing."""
        table = self.table(clickhouse)
        only_adds = "MODIFY" not in alter.removeprefix(f"ALTER TABLE {quote_table(table)}")
        if existing.format and only_adds and await try_query(clickhouse, alter) is not None:
            self._host.log.info("migrated the dead-letter table", tenant=tenant, sql=alter)
        else:
            problem = f"{table} has no columns for the letters' senders, which are lost: alter it"
            self._warn_once(tenant, problem, alter)

    async def has_labels(self, clickhouse: ClickHouse) -> bool:
        """Asked each time, since the operator or another sidecar may add them at any moment."""
        where = f"{_naming(self.table(clickhouse), 'table')} AND type LIKE '%String%'"
        found = await clickhouse.query(f"SELECT name FROM system.columns WHERE {where}")
        return {row["name"] for row in found}.issuperset(schema.LABELS)

    def _refuse(self, tenant: str, problem: str, sql: str = "") -> NoReturn:
        self._warn_once(tenant, problem, sql)
        raise UserError(f"dead letters stay in NATS, because {problem}")

    def _warn_once(self, tenant: str, problem: str, sql: str = "") -> None:
        if (tenant, problem) not in self._warned:
            self._warned.add((tenant, problem))
            remedy = {"sql": sql} if sql else {}
            self._host.log.warning(
                "the dead-letter table needs attention", tenant=tenant, problem=problem, **remedy
            )


async def is_detached(clickhouse: ClickHouse, table: Table) -> bool:
    sql = f"SELECT 1 FROM system.detached_tables WHERE {_naming(table, 'table')}"
    return bool(await try_query(clickhouse, sql, or_code=codes.UNKNOWN_TABLE))


def _naming(table: Table, column: str) -> str:
    """Picks the table's rows of a system table, in which `column` holds tables' names."""
    return f"database = {quote_string(table.database)} AND {column} = {quote_string(table.name)}"


async def _look_up(clickhouse: ClickHouse, table: Table) -> Existing | None:
    """None also for a table on which this login has no grant at all."""
    fields = ", ".join(Existing.__struct_fields__)
    found = await clickhouse.query(f"SELECT {fields} FROM system.tables WHERE {_naming(table, 'name')}")
    return msgspec.convert(found[0], Existing) if found else None
