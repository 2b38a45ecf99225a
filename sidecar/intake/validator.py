"""Checks the bodies of /v1/ingest against what is known of their tables."""

import asyncio
import contextlib
import difflib
import functools
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sidecar.catalog import Catalog, Known
from sidecar.clickhouse import codes
from sidecar.clickhouse.describe import table_names
from sidecar.formats import Framed
from sidecar.intake.intake import Intake, Invalid
from sidecar.model import ClickHouseError, LaneKey, Shape, Table, UserError
from sidecar.schema import Options, insert_settings, read_rows
from sidecar.schema.bodies import may_be_clean
from sidecar.tasks import THREAD_BYTES, offload
from sidecar.tenants import Tenants

MAX_REJECTS = 200_000
"""Of one request. Each takes some hundred bytes of memory, however short its row."""

_PATIENCE_SECONDS = 2
"""How long a request waits for ClickHouse to describe its table."""
_NAMES_SECONDS = 2
_HEAVY_AT_ONCE = 2
"""Large bodies checked row by row. Each takes many times its size, and a thread that other tables need."""


class UnknownTable(UserError):
    pass


class Validated(NamedTuple):
    shape: Shape
    good: Framed
    invalid: Invalid | None = None
    truncated: frozenset[str] = frozenset()


@dataclass
class _Listing:
    """The tables of the database in which a tenant last misspelt a name."""

    database: str = ""
    names: list[str] = field(default_factory=list)
    until: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Validator:
    def __init__(self, catalog: Catalog, tenants: Tenants, intake: Intake) -> None:
        self._catalog = catalog
        self._tenants = tenants
        self._intake = intake
        self._listings: defaultdict[str, _Listing] = defaultdict(_Listing)
        self._heavy = asyncio.Semaphore(_HEAVY_AT_ONCE)

    async def check(self, key: LaneKey, body: bytes, content_type: str, options: Options) -> Validated:
        """If the table has never been seen, all rows pass, marked to be checked before delivery."""
        known = self._catalog.peek(key)
        if known.failure or not known.definition:
            await self._look_for(key, known)
        if may_be_clean(content_type, options) and (checker := known.checker(options)):
            clean = (
                checker.clean(body)
                if len(body) < THREAD_BYTES
                else await offload(len(body), checker.clean, body)
            )
            if clean:
                return Validated(_shape(options, checked=True), clean)
        definition = known.definition
        try:
            validated = await self._check(known, body, content_type, options)
            if not validated.invalid:
                return validated
        except UserError:
            if await self._is_unchanged(key, known, definition):
                raise
        else:
            if await self._is_unchanged(key, known, definition):
                return validated
        return await self._check(known, body, content_type, options)

    async def _check(self, known: Known, body: bytes, content_type: str, options: Options) -> Validated:
        async with self._heavy if len(body) >= THREAD_BYTES else contextlib.nullcontext():
            most = min(64 * len(body) + (8 << 20), 4 * self._tenants.settings.server.max_body)
            return await offload(16 * len(body), _check, known, body, content_type, options, most)

    async def _is_unchanged(self, key: LaneKey, known: Known, definition: object) -> bool:
        """Looks again before anything is rejected, so that an ALTER works at once."""
        if definition and not known.failure:
            await self._catalog.look(key, fully=False, patience=_PATIENCE_SECONDS)
        return known.definition == definition

    async def _look_for(self, key: LaneKey, known: Known) -> None:
        if not known.failure:
            await self._catalog.settle(key, known.first_asked + _PATIENCE_SECONDS - time.monotonic())
        elif _is_missing(known) and not self._intake.has_taken_rows(key):
            await self._catalog.look(key, patience=_PATIENCE_SECONDS)
        # A table that has taken rows and is now missing is a table failure, not a typo.
        if _is_missing(known) and not self._intake.has_taken_rows(key):
            unseen = known.failure and known.failure.code in codes.GRANT
            which = " on which clickhouse.user has a grant" if unseen else ""
            raise UnknownTable(f"there is no table {key.table}{which}: {await self._nearest(key)}")

    async def _nearest(self, key: LaneKey) -> str:
        database = key.table.database
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                names = await self._table_names(key.tenant, database)
        except (TimeoutError, ClickHouseError):
            names = []
        spellings = {name.lower(): name for name in names}
        near = difflib.get_close_matches(key.table.name.lower(), spellings, n=1)
        return f"did you mean {Table(database, spellings[near[0]])}?" if near else "create it first"

    async def _table_names(self, tenant: str, database: str) -> list[str]:
        """Those that the tenant may write to. A stream of typos costs one query in a while."""
        listing = self._listings[tenant]
        async with listing.lock:
            owner = self._tenants.by_name.get(tenant)
            if owner and (listing.database != database or time.monotonic() > listing.until):
                listing.names = await table_names(owner.client, database)
                listing.database, listing.until = database, time.monotonic() + _NAMES_SECONDS
        if tenant not in (settings := self._tenants.settings).tenants:
            return []
        return [name for name in listing.names if settings.may_write(tenant, Table(database, name))]


def _is_missing(known: Known) -> bool:
    """A login with grants on some tables only is told of a misspelt name that it lacks a grant."""
    code = known.failure.code if known.failure else 0
    return code in codes.MISSING or (code in codes.GRANT and not known.definition)


def _check(known: Known, body: bytes, content_type: str, options: Options, max_bytes: int) -> Validated:
    columns = known.definition.columns if known.definition else None
    framed, options = read_rows(body, content_type, options, columns, max_bytes)
    if not (checker := known.checker(options)):
        return Validated(_shape(options, checked=False), framed)
    checked = checker.check(framed, MAX_REJECTS)
    invalid = Invalid(_shape(options, checked=False), checked.rejects) if checked.rejects else None
    good = Framed(checked.data, checked.rows)
    return Validated(_shape(options, checked=True), good, invalid, checked.truncated)


@functools.lru_cache(256)
def _shape(options: Options, *, checked: bool) -> Shape:
    return Shape(settings=insert_settings(options), check=None if checked else options.pairs())
