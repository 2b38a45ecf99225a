"""A body of /v1/ingest that is left for ClickHouse to read, in any of its formats, and so is not checked."""

import asyncio
import contextlib
import re

from sidecar.api.context import Context
from sidecar.api.protocol import patience
from sidecar.api.protocol.parameters import read_options, reading_settings
from sidecar.api.protocol.plan import InsertPlan, PassThrough
from sidecar.api.protocol.probes import try_shape
from sidecar.api.refusals import Refusal
from sidecar.clickhouse.inserts import Inserter
from sidecar.formats.registry import READING_SETTING
from sidecar.intake.rows import Rows
from sidecar.model import Kind, LaneKey
from sidecar.sql.insert import Insert, parse_insert
from sidecar.tenants import Tenant


async def frame(context: Context, tenant: Tenant, key: LaneKey, read_as: str, body: bytes) -> Rows:
    """`read_as` is what follows the table in an INSERT. Raises `Refusal` if it or the body will not do."""
    statement = f"INSERT INTO t {read_as.strip()}\n".encode(errors="surrogateescape")
    insert = parse_insert(statement)
    if not isinstance(insert, Insert) or statement[insert.data_offset :].strip():
        raise Refusal(400, "read_as must look like `FORMAT Parquet` or `(a, b) SETTINGS x = 1 FORMAT CSV`")
    # A key lets its holder add rows, and not run an insert under whatever settings.
    others = [name for name, _ in insert.settings if not re.match(READING_SETTING, name)]
    if others or not (options := read_options(dict(insert.settings))):
        name = others[0][:60] if others else "input_format_allow_errors_*"
        raise Refusal(
            400, f"read_as takes only settings on how rows are read, and none is dropped: not {name}"
        )
    known, settings = await context.intake.tables.require(key), context.tenants.table(key).settings
    configured = reading_settings(tenant.settings.clickhouse.settings | settings)
    plan = InsertPlan(key, insert, statement, options._replace(settings=configured | options.settings), {})
    try:
        rows = await plan.rows(body, known, context.catalog)
    except PassThrough as error:
        problem = error.fault or f"it cannot be buffered ({error.reason}): insert it with a ClickHouse client"
        raise Refusal(400, f"the body is not taken as {insert.format}: {problem}") from None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(patience.SECONDS):
            failure = await try_shape(Inserter(tenant.client, key.table, settings), rows.shape)
        if failure and failure.kind in (Kind.STATEMENT, Kind.ROW):
            raise Refusal(400, f"ClickHouse refuses read_as, or the body's header: {failure.message}")
    return rows
