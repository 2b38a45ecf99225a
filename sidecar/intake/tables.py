"""Tells a misspelt table name, which is refused, from a table that has gone, whose rows are buffered."""

import asyncio
import contextlib
import difflib
import time
from collections import defaultdict

from cachetools import TTLCache

from sidecar.catalog import CachedSchema, Catalog
from sidecar.clickhouse import codes
from sidecar.clickhouse.describe import table_names
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes.namespace import Namespace
from sidecar.model import ClickHouseError, Failure, LaneKey, Table, UserError
from sidecar.tenants import Tenants

_PATIENCE_SECONDS = 2
"""How long a request waits for ClickHouse to describe its table."""
_NAMES_SECONDS = 2


class UnknownTable(UserError):
    pass


class MissingGrant(UserError):
    pass


class TableLookup:
    def __init__(self, namespace: Namespace, tenants: Tenants, catalog: Catalog) -> None:
        self.get_and_schedule_refresh = catalog.get_and_schedule_refresh
        self._namespace = namespace
        self._tenants = tenants
        self._catalog = catalog
        self._names: TTLCache[tuple[str, str], list[str]] = TTLCache(16, _NAMES_SECONDS)
        self._listing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def require(self, key: LaneKey) -> CachedSchema:
        """What is known of the table, made current if ClickHouse answers in time.

        Raises if ClickHouse says that there is no such table, unless it `is_in_use`.
        """
        if _missing(known := self._catalog.get_and_schedule_refresh(key)) and not await self.is_in_use(key):
            await self._catalog.refresh(key, patience=_PATIENCE_SECONDS)  # it may have been created since
        else:
            await self._catalog.refresh_if_stale(key, _PATIENCE_SECONDS)
        if (failure := _missing(known)) and not await self.is_in_use(key):
            raise await self._refusal(key, failure)
        return known

    async def is_in_use(self, key: LaneKey) -> bool:
        """Whether its lane has taken rows and the table has existed. A 200 in an outage proves neither."""
        lane = self._namespace.lanes.get(key)
        if not (lane and lane.rows.has_taken_rows):
            return False
        known = self._catalog.get_and_schedule_refresh(key)
        if not (known.definition or lane.cursor.value.delivered_total):
            # Another sidecar, or this one before a restart, may know more.
            await self._catalog.refresh_if_stale(key, _PATIENCE_SECONDS)
            with contextlib.suppress(NatsAway):
                await lane.cursor.load()
        return bool(known.definition or lane.cursor.value.delivered_total)

    async def confirm(self, key: LaneKey, *, anew: bool) -> bool:
        """Whether ClickHouse has described the table recently or, with `anew`, since this call."""
        if not anew:
            return (await self._catalog.refresh_if_stale(key, _PATIENCE_SECONDS)).is_current
        asked = time.monotonic()
        known = await self._catalog.refresh(key, patience=_PATIENCE_SECONDS)
        return known.refreshed_at >= asked and not known.failure

    async def _refusal(self, key: LaneKey, failure: Failure) -> UserError:
        table, names = key.table, await self._table_names(key.tenant, key.table.database)
        # A login with grants on some tables only is told of a misspelt name that it lacks a grant.
        denied = failure.code in codes.GRANT
        if denied and (names is None or table.name in names):
            return MissingGrant(
                f"clickhouse.user lacks a grant that is needed to describe {table}: {failure.message}"
            )
        spellings = {name.lower(): name for name in names or () if name != table.name}
        near = difflib.get_close_matches(table.name.lower(), spellings, n=1)
        remedy = f"did you mean {Table(table.database, spellings[near[0]])}?" if near else "create it first"
        which = " on which clickhouse.user has a grant" if denied else ""
        return UnknownTable(f"there is no table {table}{which}: {remedy}")

    async def _table_names(self, tenant: str, database: str) -> list[str] | None:
        """Those that the tenant may write to, or None if ClickHouse does not say."""
        with contextlib.suppress(TimeoutError, ClickHouseError):
            # The lock and the cache make a stream of typos cost one query in a while.
            async with asyncio.timeout(_PATIENCE_SECONDS), self._listing[tenant]:
                names = self._names.get((tenant, database))
                if names is None and (owner := self._tenants.by_name.get(tenant)):
                    names = self._names[tenant, database] = await table_names(owner.client, database)
            if tenant in (settings := self._tenants.settings).tenants:
                return [name for name in names or () if settings.may_write(tenant, Table(database, name))]
        return None


def _missing(known: CachedSchema) -> Failure | None:
    """The last refresh's failure, if it can mean that there is no such table."""
    code = known.failure.code if known.failure else 0
    return known.failure if code in codes.MISSING or (code in codes.GRANT and not known.definition) else None
