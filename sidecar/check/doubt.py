"""Which ways a table offers to find out what became of a batch in doubt, and which grants would add one."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from sidecar.check.findings import Finding
from sidecar.clickhouse import codes, query_log
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import Caveat, Definition
from sidecar.clickhouse.pipeline import NULL, SHARDS_GRANT
from sidecar.clickhouse.read_back import why_not_readable
from sidecar.clickhouse.snapshot import PARTS_GRANT
from sidecar.clickhouse.tokens import why_token_fails
from sidecar.model import ClickHouseError
from sidecar.sql.quoting import quote_name, quote_table


async def check_query_log(client: Client, settings: Mapping[str, Any]) -> Finding:
    if await query_log.is_readable(client, settings):
        return Finding(
            "ok", "query log", "can be read, so it tells what became of an insert whose reply was lost"
        )
    return Finding(
        "warning",
        "query log",
        "is off or cannot be read, so more batches whose reply was lost become `in_doubt` letters",
        f"log this user's queries, and GRANT {query_log.LOG_GRANT} TO {quote_name(client.settings.user)}",
    )


async def check_ways(client: Client, definition: Definition, *, has_log: bool) -> list[Finding]:
    """One finding that lists the ways, and a warning for each thing that the operator can mend."""
    pipeline, subject = definition.pipeline, str(definition.pipeline.table)
    missing_grants = [grant async for grant in _grants_for_reading_back(client, definition)]
    caveats = [*definition.caveats(), *_other_caveats(client, definition, missing_grants)]

    no_token = why_token_fails(definition, in_same_hour=True)
    no_read_back = why_not_readable(definition) or ("a grant is missing" if missing_grants else "")
    ways = {"its token": not no_token, "the query log": has_log, "reading its rows back": not no_read_back}
    usable = [way for way, is_usable in ways.items() if is_usable]
    message = f"takes inserts. A batch in doubt is settled by {', '.join(usable) or 'nothing'}"
    if not no_token and all(node.is_replicated for node in pipeline.stores()):
        message += ", also after a crash of ClickHouse, while the table remembers the token"
    elif not no_read_back and pipeline.engine == "MergeTree" and not pipeline.children:
        message += ", also after a crash of ClickHouse"
    else:
        message += ". After a crash of ClickHouse it may become an `in_doubt` letter"
    if no_token:
        message += f". The token is of no use, since {no_token}"
    return [Finding("ok", subject, message), *(Finding("warning", subject, *caveat) for caveat in caveats)]


def _other_caveats(client: Client, definition: Definition, missing_grants: list[str]) -> list[Caveat]:
    pipeline, user = definition.pipeline, quote_name(client.settings.user)
    caveats = [
        Caveat("its rows cannot be read back after a crash of ClickHouse", f"GRANT {grant} TO {user}")
        for grant in missing_grants
    ]
    if pipeline.is_sharded_at_random and not definition.shard_weights:
        message = "is sharded at random, and a batch that only some shards have taken cannot be completed"
        caveats.append(Caveat(message, f"GRANT {SHARDS_GRANT} TO {user}"))
    if pipeline.engine == NULL and not (pipeline.children or definition.has_unseen_tables):
        caveats.append(
            Caveat("stores nothing, and has no view", "create the views that are to take its rows")
        )
    return caveats


async def _grants_for_reading_back(client: Client, definition: Definition) -> AsyncIterator[str]:
    """Those that are missing, where the tables could be read back at all."""
    stores = definition.pipeline.stores()
    if why_not_readable(definition) or not stores:
        return
    if not definition.has_marks:
        yield PARTS_GRANT
    for node in stores:
        try:
            await client.query(f"SELECT * FROM {quote_table(node.table)} LIMIT 0")
        except ClickHouseError as error:
            if error.failure.code in codes.GRANT:
                yield f"SELECT ON {quote_table(node.table)}"
