"""Whether settings, NATS and ClickHouse let the sidecar keep its promises. The check writes no row."""

import asyncio
from collections.abc import Sequence

from sidecar.check.clickhouse import check_tenant
from sidecar.check.findings import Finding, Report
from sidecar.check.nats import check_nats
from sidecar.model import Table, UserError
from sidecar.plugin_host.plugins import Plugins
from sidecar.settings.load import Source
from sidecar.settings.types import Settings

__all__ = ["Finding", "Report", "check", "check_source"]


async def check_source(source: Source, tenant: str, tables: Sequence[str], nats_monitor: str = "") -> Report:
    """For a sidecar that would start from `source`."""
    try:
        settings = source.load()
    except UserError as error:
        return Report.of([Finding("error", "settings", str(error))])
    try:
        names = ", ".join(Plugins({}).plan(settings).plugins)
        plugins = Finding("ok", "plugins", names or "none is on")
    except UserError as error:
        plugins = Finding("error", "plugins", str(error))
    read = Finding("ok", "settings", f"read from {source.path or 'the environment'}")
    return Report.of([read, plugins, *(await check(settings, tenant, tables, nats_monitor)).findings])


async def check(settings: Settings, tenant: str, tables: Sequence[str], nats_monitor: str = "") -> Report:
    """Of `tenant`'s `tables`; without any, of each tenant's configured tables and its database."""
    if tenant not in settings.tenants:
        raise UserError(f"there is no tenant {tenant[:60]!r}: there are {', '.join(settings.tenants)}")
    named = [Table.parse(table, settings.tenants[tenant].clickhouse.database) for table in tables]
    tenants = [tenant] if named else list(settings.tenants)
    parts = await asyncio.gather(
        check_nats(settings, nats_monitor), *(check_tenant(settings, name, named) for name in tenants)
    )
    return Report.of([finding for part in parts for finding in part])
