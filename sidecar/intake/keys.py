"""Idempotency keys at intake. It only answers the retries that it recognises: delivery drops all others."""

import functools
import hashlib
import time
from asyncio import Event
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from sidecar.formats.row_binary import as_sent
from sidecar.intake.group_commit import Placement
from sidecar.intake.rows import Document, Rows
from sidecar.lanes.lane import Lane
from sidecar.model import Shape

MAX_RECENT_KEYS = 20_000


def fingerprint(idempotency_key: str, rows: Rows | Document) -> bytes:
    """The rows count too: a key used again for other rows must not have them dropped with a 200.

    Fingerprints are stored, so a request must keep its own from one release to the next.
    """
    if isinstance(rows, Document):
        # Two users may send the same key and body.
        before_rows = rows.claims.record if rows.claims else b""
    else:
        before_rows = _spelled(rows.shape)
    digest = hashlib.sha256(idempotency_key.encode(errors="surrogateescape") + b"\0" + before_rows)
    digest.update(rows.data)
    return digest.digest()[:16]


@functools.lru_cache(64)
def _spelled(shape: Shape) -> bytes:
    sent, header = as_sent(shape)
    return repr(sent).encode(errors="surrogateescape") + b"\0" + header


class RecentKeys:
    """Where this process has stored its latest requests that had a key."""

    def __init__(self) -> None:
        self._stored: OrderedDict[bytes, tuple[float, Placement]] = OrderedDict()
        self._under_way: dict[bytes, Event] = {}

    async def store_once(
        self, lane: Lane, key: bytes, store: Callable[[], Awaitable[Placement]]
    ) -> Placement:
        """Calls `store`, unless a request with this fingerprint was stored within the window."""
        name = lane.id.encode() + key
        while name in self._under_way:
            await self._under_way[name].wait()
        if name in self._stored:
            at, first = self._stored[name]
            has_lapsed = time.monotonic() - at >= lane.rows.idempotency_window
            if first.receipt.epoch == lane.rows.epoch and not has_lapsed:
                return replace(first, receipt=first.receipt._replace(duplicate=True))
            del self._stored[name]

        self._under_way[name], began = Event(), time.monotonic()
        try:
            placement = await store()
        finally:
            self._under_way.pop(name).set()
        self._stored[name] = began, placement
        if len(self._stored) > MAX_RECENT_KEYS:
            self._stored.popitem(last=False)
        return placement
