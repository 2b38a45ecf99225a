"""Whether a tenant's ClickHouse answers, and its login may do what delivery does."""

from collections.abc import Sequence

from msgspec.structs import replace

from sidecar.check.doubt import check_query_log, check_ways
from sidecar.check.findings import Finding
from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.dependencies import ServerFacts
from sidecar.clickhouse.describe import describe
from sidecar.clickhouse.inserts import Inserter
from sidecar.model import ClickHouseError, Column, Failure, Kind, Shape, Table, UserError
from sidecar.settings.types import DEFAULT_TENANT, Settings
from sidecar.sql.quoting import quote_name, quote_string, quote_table
from sidecar.status.remedies import remedy

MAX_FOUND = 200
_CORRECT_THE_URL = (
    "start it, or correct clickhouse.url: it names the HTTP port, usually 8123 or with https 8443, and has "
    "a path only behind a proxy"
)
# Into another engine, such as File or S3, even an insert of no rows may write something.
_PROBED = (
    "engine LIKE '%MergeTree' OR engine IN ('Distributed', 'Null', 'Buffer', 'Memory', 'Log', 'TinyLog')"
)


async def check_tenant(settings: Settings, tenant: str, named: Sequence[Table]) -> list[Finding]:
    own, findings = settings.tenants[tenant].clickhouse, []
    try:
        client = Client(own)
        try:
            findings = [await _replica(client.replica(url)) for url in own.urls]
            # The ping leaves the client on a replica that answers.
            if any(finding.severity == "ok" for finding in findings) and not await client.ping():
                findings += await _TableCheck(settings, tenant, client).run(named)
        finally:
            await client.close()
    except (UserError, ClickHouseError) as error:
        findings.append(Finding("error", "ClickHouse", str(error)))
    prefix = "" if tenant == DEFAULT_TENANT else f"{tenant}: "
    return [replace(finding, subject=prefix + finding.subject) for finding in findings]


async def _replica(client: Client) -> Finding:
    if failure := await client.ping():
        advice = remedy(failure, Table("", "")) if failure.code else _CORRECT_THE_URL
        return Finding("error", "ClickHouse", failure.message, advice)
    (facts,) = await client.query("SELECT version() AS version")
    message = f"logged in to {facts['version']} at {client.url} as {client.settings.user}"
    return Finding("ok", "ClickHouse", message)


class _TableCheck:
    def __init__(self, settings: Settings, tenant: str, client: Client) -> None:
        self._settings = settings
        self._tenant = tenant
        self._client = client
        self._user = quote_name(client.settings.user)
        self._has_log = False

    async def run(self, named: Sequence[Table]) -> list[Finding]:
        """A table that is neither named nor configured may never get rows, so its faults are warnings."""
        database, findings = self._client.settings.database, [await self._dry_run()]
        if findings[0].severity != "error":  # else our own settings are wrong, and every query would fail
            findings.append(await check_query_log(self._client, self._client.settings.settings))
            self._has_log = findings[-1].severity == "ok"
        findings += await self._hidden_views()
        meant = named or self._configured()
        for table in meant:
            findings += await self._table(table)
        if named:
            return findings
        where = f"database = {quote_string(database)} AND ({_PROBED}) AND name NOT LIKE '.inner%'"
        listed = await self._client.query(f"SELECT name FROM system.tables WHERE {where} ORDER BY name")
        found = [Table(database, row["name"]) for row in listed]
        found = [t for t in found if t not in meant and self._settings.may_write(self._tenant, t)]
        for table in found[:MAX_FOUND]:
            for finding in await self._table(table):
                findings.append(
                    replace(finding, severity="warning") if finding.severity == "error" else finding
                )
        if len(found) > MAX_FOUND:
            message = f"has {len(found)} tables, and only the first {MAX_FOUND} were checked"
            findings.append(Finding("warning", database, message, "name the others: sidecar check TABLE"))
        if not (meant or found):
            advice = f"correct clickhouse.database, create a table, or GRANT INSERT on one TO {self._user}"
            findings.append(Finding("warning", database, "holds no table that this login can see", advice))
        return findings

    def _configured(self) -> list[Table]:
        """The tables that its settings name. Patterns, and other tenants' tables, are left out."""
        settings = self._settings
        return [
            table
            for name in settings.tenants[self._tenant].tables
            if "*" not in name
            for table in [Table.parse(name, self._client.settings.database)]
            if settings.may_write(self._tenant, table)
            or not any(name in t.tables and settings.may_write(n, table) for n, t in settings.tenants.items())
        ]

    async def _dry_run(self) -> Finding:
        inserter = Inserter(self._client, Table("", ""), self._client.settings.settings)
        if not (failure := await inserter.dry_run(Shape(), b'{"n":1}\n', [Column("n", "UInt8")])):
            return Finding("ok", "dry runs", "are allowed, so bad rows are found quickly")
        if failure.code in codes.GRANT:
            message = (
                "are not allowed, so bad rows are found by halving, which makes many small parts. "
                "A row that a view refuses stops its table, and no batch in doubt can be read back. "
                "Bodies in binary formats are not merged, and one bad row costs its whole body. "
                "Defaults that read the clock may get the time of delivery"
            )
            return Finding(
                "warning", "dry runs", message, f"GRANT CREATE TEMPORARY TABLE ON *.* TO {self._user}"
            )
        return Finding(
            "error", "dry runs", failure.message, "correct clickhouse.settings, or this user's profile"
        )

    async def _hidden_views(self) -> list[Finding]:
        if await ServerFacts().sees_all_of(self._client, None):
            return []
        message = (
            "can be hidden from this login, so a read through the sidecar flushes all the tenant's tables"
        )
        return [Finding("warning", "views", message, f"GRANT SHOW TABLES ON *.* TO {self._user}")]

    async def _table(self, table: Table) -> list[Finding]:
        if not self._settings.may_write(self._tenant, table):
            advice = "add it to the tenant's `databases` or `allow_tables`"
            return [Finding("error", str(table), f"tenant {self._tenant} may not write to it", advice)]
        where = f"database = {quote_string(table.database)} AND name = {quote_string(table.name)}"
        try:
            unsafe = await self._client.query(
                f"SELECT 1 FROM system.tables WHERE {where} AND NOT ({_PROBED})"
            )
            inserter = Inserter(self._client, table, self._settings.table(self._tenant, table).settings)
            if not unsafe and (failure := await inserter.probe()):
                raise ClickHouseError(failure)
            definition, _ = await describe(self._client, table)
            return await check_ways(self._client, definition, has_log=self._has_log)
        except ClickHouseError as error:
            return [Finding("error", str(table), error.failure.message, self._remedy(error.failure, table))]

    def _remedy(self, failure: Failure, table: Table) -> str:
        if failure.code in codes.MISSING:
            return "create the table that is named, or correct the name"
        if failure.code in codes.GRANT:
            return f"GRANT INSERT ON {quote_table(table)} TO {self._user}, and whatever else the error names"
        if failure.kind is Kind.STATEMENT:
            return "correct clickhouse.settings, or the table's own `settings`"
        return remedy(failure, table).partition(", or set the batch")[0]
