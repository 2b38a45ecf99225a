"""What delivery needs to know of its table."""

import hashlib

import msgspec

from sidecar.clickhouse.describe import Definition, deduplication_remedy
from sidecar.delivery.shift import Shift, Stuck


async def known(shift: Shift) -> Definition | None:
    """As last seen, which costs a healthy lane nothing. Warns once of a table that does not deduplicate."""
    catalog, key = shift.shared.catalog, shift.lane.key
    seen = catalog.peek(key)
    if seen.failure or not seen.definition:
        seen = await catalog.look(key)
    definition = seen.definition
    if definition and definition.deduplicates is False and not shift.warned_of_repeats:
        shift.warned_of_repeats = True
        shift.log.warning(
            "this table does not deduplicate, so a retry after a crash or a lost reply can repeat rows",
            remedy=deduplication_remedy(key.table, definition.engine),
        )
    return definition


async def fresh(shift: Shift) -> Definition:
    """As it is now. Raises `Stuck` if ClickHouse will not say."""
    seen = await shift.shared.catalog.look(shift.lane.key)
    if seen.failure:
        shift.count_failure(seen.failure, 0)
        raise Stuck(seen.failure)
    assert seen.definition
    return seen.definition


def fingerprint(shift: Shift, definition: Definition | None) -> str:
    """All that decides whether a row is refused. Empty if unknown, which equals no later one."""
    settings = msgspec.json.encode(shift.table.settings, order="sorted")
    return definition.fingerprint + hashlib.sha256(settings).hexdigest()[:8] if definition else ""
