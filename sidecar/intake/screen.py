"""Checks the bodies of /v1/ingest against what is known of their tables."""

import contextlib
import difflib
import functools
import time
from typing import NamedTuple

from sidecar.catalog import Catalog, Known
from sidecar.clickhouse.classify import MISSING_CODES
from sidecar.clickhouse.describe import table_names
from sidecar.formats import Framed
from sidecar.intake.intake import Intake, Invalid
from sidecar.model import ClickHouseError, LaneKey, Shape, Table, UserError
from sidecar.schema import Options, insert_settings, read_rows
from sidecar.schema.bodies import may_be_clean
from sidecar.tasks import THREAD_BYTES, crunch
from sidecar.tenants import Tenants

_PATIENCE_SECONDS = 2
"""How long a request waits for ClickHouse to describe its table."""
_NAMES_SECONDS = 2


class UnknownTable(UserError):
    pass


class Screened(NamedTuple):
    shape: Shape
    good: Framed
    invalid: Invalid | None = None


class Screen:
    def __init__(self, catalog: Catalog, tenants: Tenants, intake: Intake) -> None:
        self._catalog = catalog
        self._tenants = tenants
        self._intake = intake
        self._names: dict[tuple[str, str], tuple[float, list[str]]] = {}

    async def check(self, key: LaneKey, body: bytes, content_type: str, options: Options) -> Screened:
        """If the table has never been seen, all rows pass, marked to be checked before delivery."""
        known = self._catalog.peek(key)
        if known.failure or not known.definition:
            await self._look_for(key, known)
        if may_be_clean(content_type, options) and (checker := known.checker(options)):
            clean = (
                checker.clean(body)
                if len(body) < THREAD_BYTES
                else await crunch(len(body), checker.clean, body)
            )
            if clean:
                return Screened(_shape(options, checked=True), clean)
        definition = known.definition
        try:
            screened = await crunch(16 * len(body), _check, known, body, content_type, options)
            if not screened.invalid:
                return screened
        except UserError:
            if await self._is_unchanged(key, known, definition):
                raise
        else:
            if await self._is_unchanged(key, known, definition):
                return screened
        return await crunch(16 * len(body), _check, known, body, content_type, options)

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
            raise UnknownTable(f"there is no table {key.table}{await self._nearest(key)}")

    async def _nearest(self, key: LaneKey) -> str:
        place = (key.tenant, key.table.database)
        if time.monotonic() > self._names.get(place, (0, []))[0]:
            self._names = {place: (time.monotonic() + _NAMES_SECONDS, [])}
            with contextlib.suppress(ClickHouseError, KeyError):
                names = await table_names(self._tenants.by_name[key.tenant].client, key.table.database)
                tables = (Table(key.table.database, name) for name in names)
                self._names[place][1].extend(
                    t.name for t in tables if self._tenants.settings.may_write(key.tenant, t)
                )
        spellings = {name.lower(): name for name in self._names.get(place, (0, []))[1]}
        near = difflib.get_close_matches(key.table.name.lower(), spellings, n=1)
        return (
            f": did you mean {Table(key.table.database, spellings[near[0]])}?"
            if near
            else ": create it first"
        )


def _is_missing(known: Known) -> bool:
    return known.failure is not None and known.failure.code in MISSING_CODES


def _check(known: Known, body: bytes, content_type: str, options: Options) -> Screened:
    framed, options = read_rows(
        body, content_type, options, known.definition.columns if known.definition else None
    )
    if not (checker := known.checker(options)):
        return Screened(_shape(options, checked=False), framed)
    checked = checker.check(framed)
    invalid = Invalid(_shape(options, checked=False), checked.rejects) if checked.rejects else None
    return Screened(_shape(options, checked=True), Framed(checked.data, checked.rows), invalid)


@functools.lru_cache(256)
def _shape(options: Options, *, checked: bool) -> Shape:
    return Shape(settings=insert_settings(options), check=None if checked else options.pairs())
