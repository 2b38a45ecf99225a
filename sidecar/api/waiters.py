"""Stores a body once, although its client gives up waiting for delivery and sends it again."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from cachetools import LRUCache
from msgspec.structs import replace

from sidecar.api.refusals import Refusal
from sidecar.intake.intake import Accepted, Intake
from sidecar.intake.keys import fingerprint
from sidecar.intake.rows import Document, Rows, Upload
from sidecar.model import LaneKey, RowSender
from sidecar.tasks import offload
from sidecar.tenants import Tenants

_MAX_BODIES = 20_000
_HALF_CLOSE_SECONDS = 0.25
"""A client that closes its side this soon has only finished sending, as `nc` does, and still listens."""


class NotDelivered(Refusal):
    def __init__(self, key: LaneKey) -> None:
        problem = f"the rows are stored, and have not reached {key.table} yet (see `sidecar status`)"
        super().__init__(503, f"{problem}: send the same request again to go on waiting", maybe_stored=True)


class _Waiter:
    def __init__(self, request: web.BaseRequest) -> None:
        self.stored: asyncio.Future[Accepted | None] = asyncio.get_running_loop().create_future()
        """None if its rows were not stored."""
        self.ended: float | None = None
        self.was_told_to_retry = False
        self._connection = request.protocol
        self._began = time.monotonic()

    @property
    def will_retry(self) -> bool:
        return self.was_told_to_retry or self._has_hung_up

    @property
    def _has_hung_up(self) -> bool:
        closed: float | None = getattr(self._connection, "closed_at", None)  # only on our own port
        return (
            not self._connection.transport if closed is None else closed > self._began + _HALF_CLOSE_SECONDS
        )


class Waiters:
    """The requests that wait for delivery, and those whose client hung up unanswered, by their bodies."""

    def __init__(self, intake: Intake, tenants: Tenants) -> None:
        self._intake = intake
        self._tenants = tenants
        self._waiters: LRUCache[tuple[LaneKey, bytes], list[_Waiter]] = LRUCache(_MAX_BODIES)

    async def accept(
        self,
        request: web.BaseRequest,
        key: LaneKey,
        rows: Rows | Document,
        memory: Upload,
        sender: RowSender,
        idempotency_key: str = "",
        flush: Callable[[], Awaitable[bool]] | None = None,
    ) -> Accepted:
        """As `Intake.accept` with `wait`. After a client hangs up, the next equal body is its retry.

        With `flush`, the rows do not wait for their batch, and late ones raise `NotDelivered`.
        """
        options = repr(rows.options) if isinstance(rows, Document) else idempotency_key
        name = key, await offload(len(rows.data), fingerprint, options, rows)
        waiter, accepted = _Waiter(request), None
        oldest = time.monotonic() - self._tenants.by_name[key.tenant].settings.queue.idempotency_window
        equals = self._waiters.setdefault(name, [])
        equals[:] = [other for other in equals if other.ended is None or other.ended > oldest]
        if earlier := next((other for other in equals if other.will_retry), None):
            equals.remove(earlier)
        equals.append(waiter)
        try:
            if earlier and (accepted := await asyncio.shield(earlier.stored)):
                accepted = replace(accepted, duplicate=True)
            accepted = accepted or await self._intake.accept(
                key, rows, memory, idempotency_key, wait=False, traced=True, sender=sender
            )
            waiter.stored.set_result(accepted)
            del rows
            memory.release()
            if not accepted.placement:
                return accepted
            is_flushed = await flush() if flush else False
            count, refused = await self._intake.outcome(key, accepted.placement, accepted.rows)
            if is_flushed and refused is None:
                refused = {}  # They were parked, and have returned since.
            if flush and refused is None:
                waiter.was_told_to_retry = True
                raise NotDelivered(key)
            return replace(accepted, rows=count, refused=refused, placement=None)
        finally:
            waiter.ended = time.monotonic()
            if not waiter.stored.done():
                waiter.stored.set_result(None)
            if waiter in equals and not (accepted and waiter.will_retry):
                equals.remove(waiter)
            if not equals and self._waiters.get(name) is equals:
                del self._waiters[name]
