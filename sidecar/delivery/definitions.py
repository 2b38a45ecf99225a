"""What delivery needs to know of its table."""

import hashlib

import msgspec

from sidecar.clickhouse.describe import Definition, deduplication_remedy
from sidecar.delivery.context import LaneContext, Stuck


async def known(context: LaneContext) -> Definition | None:
    """As last seen, which costs a healthy lane nothing. Warns once of a table that does not deduplicate."""
    catalog, key = context.shared.catalog, context.lane.key
    seen = catalog.peek(key)
    if seen.failure or not seen.definition:
        seen = await catalog.look(key)
    definition = seen.definition
    if definition and definition.deduplicates is False and not context.warned_of_repeats:
        context.warned_of_repeats = True
        context.log.warning(
            "this table does not deduplicate, so a retry after a crash or a lost reply can repeat rows",
            remedy=deduplication_remedy(key.table, definition.engine),
        )
    return definition


async def fresh(context: LaneContext) -> Definition:
    """As it is now. Raises `Stuck` if ClickHouse will not say."""
    seen = await context.shared.catalog.look(context.lane.key)
    if seen.failure:
        context.count_failure(seen.failure, 0)
        raise Stuck(seen.failure)
    assert seen.definition
    return seen.definition


def fingerprint(context: LaneContext, definition: Definition | None) -> str:
    """All that decides whether a row is refused. Empty if unknown, which equals no later one."""
    settings = msgspec.json.encode(context.table.settings, order="sorted")
    return definition.fingerprint + hashlib.sha256(settings).hexdigest()[:8] if definition else ""
