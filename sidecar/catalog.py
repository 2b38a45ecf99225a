"""What each table looks like: learned from ClickHouse, and remembered across outages and restarts."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from sidecar.clickhouse.describe import Definition, describe, describe_columns
from sidecar.model import ClickHouseError, Failure, Kind, LaneKey
from sidecar.queue.errors import NatsAway, TooLarge, UnknownFormat
from sidecar.queue.namespace import Namespace
from sidecar.queue.stream import lane_id
from sidecar.schema import Checker, Options
from sidecar.tasks import Tasks
from sidecar.tenants import Tenants

REFRESH_SECONDS = 60
_RETRY_SECONDS = 2
_SPACING_SECONDS = 0.1
"""The least time between two looks at one table, however many requests ask for one."""
_MAX_UNKNOWN = 1000
_MAX_CHECKERS = 16


@dataclass
class Known:
    """What is known of a table."""

    definition: Definition | None = None
    """The last that was seen, even if the table has gone since."""
    saved: Definition | None = None
    """The one that NATS holds."""
    failure: Failure | None = None
    """Why the last look failed, if it did."""
    looked: float = float("-inf")
    """When the last finished look began."""
    looked_fully: float = float("-inf")
    first_asked: float = field(default_factory=time.monotonic)
    looking: asyncio.Task[None] | None = None
    checkers: dict[Options, Checker] = field(default_factory=dict)

    def checker(self, options: Options) -> Checker | None:
        if (checker := self.checkers.get(options)) is None and self.definition:
            if len(self.checkers) >= _MAX_CHECKERS:
                self.checkers.clear()
            checker = self.checkers[options] = Checker(
                self.definition.columns, options, self.definition.timezone
            )
        return checker


class Catalog:
    def __init__(self, namespace: Namespace, tenants: Tenants) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._known: dict[LaneKey, Known] = {}
        self._tasks = Tasks()

    def peek(self, key: LaneKey) -> Known:
        """What is known, at once. If that is old, a look begins in the background."""
        if (known := self._known.get(key)) is None:
            self._forget_unknown()
            known = self._known[key] = Known()
        age = time.monotonic() - (known.looked if known.failure else known.looked_fully)
        if age > (_RETRY_SECONDS if known.failure else REFRESH_SECONDS):
            self._begin(key, known, fully=True)
        return known

    async def look(self, key: LaneKey, *, fully: bool = True, patience: float | None = None) -> Known:
        """What is known after a look that began after this call; or before it, once `patience` has run out.

        Unless `fully`, only a change of the columns is noticed.
        """
        asked, known = time.monotonic(), self.peek(key)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while (known.looked_fully if fully else known.looked) < asked:
                    await asyncio.shield(self._begin(key, known, fully))
        return known

    async def settle(self, key: LaneKey, patience: float) -> None:
        """Waits for the look that is under way, if there is one."""
        if patience > 0 and (looking := self.peek(key).looking):
            await asyncio.wait([looking], timeout=patience)

    async def stop(self) -> None:
        await self._tasks.stop()

    def _begin(self, key: LaneKey, known: Known, fully: bool) -> asyncio.Task[None]:
        if not known.looking or known.looking.done():
            known.looking = self._tasks.spawn(self._look(key, known, fully), f"describe {key.table}")
        return known.looking

    async def _look(self, key: LaneKey, known: Known, fully: bool) -> None:
        name = f"catalog.{lane_id(self._namespace.name, key)}"
        if not known.definition:
            with contextlib.suppress(NatsAway, UnknownFormat):
                known.definition, _ = await self._namespace.state.get(name, Definition)
                known.saved = known.definition
        await asyncio.sleep(max(0.0, known.looked + _SPACING_SECONDS - time.monotonic()))
        began, old = time.monotonic(), known.definition
        try:
            if not (tenant := self._tenants.by_name.get(key.tenant)):
                raise ClickHouseError(Failure(Kind.TABLE, 0, f"tenant {key.tenant} is no longer configured"))
            if fully or not old or await describe_columns(tenant.client, key.table) != old.columns:
                known.definition, fully = await describe(tenant.client, key.table), True
            known.failure = None
        except ClickHouseError as error:
            known.failure = error.failure
        if known.definition != old:
            known.checkers = {}
        if known.definition != known.saved:
            with contextlib.suppress(NatsAway, TooLarge):
                await self._namespace.state.put(name, known.definition)
                known.saved = known.definition
        known.looked = began
        if fully:
            known.looked_fully = began

    def _forget_unknown(self) -> None:
        """Names that were never tables must not pile up."""
        if len(self._known) > _MAX_UNKNOWN + len(self._namespace.lanes):
            self._known = {key: known for key, known in self._known.items() if key in self._namespace.lanes}
