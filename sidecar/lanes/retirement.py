"""Removes an empty lane, safely against writers on any sidecar and a crash at any step.

1. The stream of rows is sealed. NATS then refuses every write, and no resize can undo that.
2. Rows that came just before the seal are delivered.
3. One sidecar claims the lane in its cursor, since NATS cannot make the deletion of a stream conditional.
4. It deletes the sealed stream last. Only then can a waiting writer make a new one.
"""

import contextlib
import time
from collections.abc import Callable

from msgspec.structs import replace

from sidecar.jetstream.errors import Conflict
from sidecar.lanes import ids
from sidecar.lanes.lane import Lane
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.records import BacklogCheckpoint, Cursor, Retiring

CLAIM_SECONDS = 60
"""After this long, the sidecar that claimed a lane is taken for dead, and its deletion for lost."""
_DELETE_SECONDS = 15
"""The claimant sends no deletion later than this."""


async def remove(namespace: Namespace, lane: Lane, is_unused: Callable[[Lane], bool]) -> bool:
    """Says whether the lane is gone. If it has come into use, only its sealed stream is removed.

    Raises `Conflict` while rows wait in the sealed stream or another sidecar has claimed it. Call it again.
    """
    await lane.rows.seal()
    await namespace.reload(lane)
    cursor, claim, epoch = lane.cursor.value, lane.cursor.value.retiring, lane.rows.epoch
    revision, others = lane.cursor.revision, [(kept, kept.revision) for kept in (lane.letters, lane.orders)]
    if not (info := lane.rows.info) or not info.is_sealed:
        return not info
    if claim and cursor.epoch == epoch and abs(time.time() - claim.at) < CLAIM_SECONDS:
        raise Conflict("another sidecar is retiring the table")
    whole, done = is_unused(lane), cursor.seq if cursor.epoch == epoch else 0
    async with contextlib.aclosing(lane.rows.read(done, info.state.last_seq)) as waiting:
        undelivered = await anext(waiting, None)
        if undelivered or cursor.intent or lane.has_uncounted_loss(cursor):
            raise Conflict("rows came as the table was being retired, and are not delivered yet")

    claimed, kept = time.monotonic(), Cursor() if whole else cursor
    claim = Retiring(time.time(), whole)
    await lane.cursor.write(replace(kept, epoch=epoch, seq=info.state.last_seq, retiring=claim), revision)
    # By its checkpoint, what a crash leaves of the lane is found again.
    await lane.checkpoint.update(lambda _: BacklogCheckpoint(lane.key))

    def require_claim() -> None:
        if time.monotonic() - claimed > _DELETE_SECONDS:
            raise Conflict("the retirement took too long, and another sidecar may take it over")

    if whole:
        require_claim()
        await lane.dead.destroy()
        await ids.destroy(namespace, lane)
        for record, seen in others:
            await record.delete(seen)
    require_claim()
    await lane.rows.destroy()
    return whole
