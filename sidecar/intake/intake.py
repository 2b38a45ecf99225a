"""Stores requests' rows in their lanes, whichever entrance they came by."""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from sidecar import ranges
from sidecar.formats import Framed
from sidecar.intake.group_commit import GroupCommit, Placement
from sidecar.metrics import Metrics
from sidecar.model import LaneKey, Reason, Shape
from sidecar.queue.chunk import Cause, Entry, Header
from sidecar.queue.errors import NatsAway
from sidecar.queue.namespace import Namespace
from sidecar.schema import Reject
from sidecar.tasks import Tasks
from sidecar.tenants import Tenants


class Invalid(NamedTuple):
    """Rows that failed the check, and the shape under which a replay checks them again."""

    shape: Shape
    rejects: Sequence[Reject]


class Intake:
    def __init__(self, namespace: Namespace, tenants: Tenants, metrics: Metrics) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._metrics = metrics
        self._commits: dict[LaneKey, GroupCommit] = {}
        self._tasks = Tasks()
        self._waits: set[asyncio.Timeout] = set()

    def admit(self, key: LaneKey, size: int) -> None:
        """Raises `Full` if a request of this size has just found no room, to save reading another."""
        if commit := self._commits.get(key):
            commit.admit(size)

    def has_taken_rows(self, key: LaneKey) -> bool:
        lane = self._namespace.lanes.get(key)
        return bool(lane and lane.rows.info and lane.rows.info.state.last_seq + lane.rows.held)

    async def store(
        self,
        key: LaneKey,
        shape: Shape,
        framed: Framed,
        *,
        merges: bool = True,
        idempotency: str = "",
        invalid: Invalid | None = None,
        awaited: bool = False,
    ) -> Placement:
        """Returns once JetStream has every row, or raises `Full`, `TooLarge`, `TooManyTables` or `NatsAway`.

        Only after `NoAnswer` may rows be stored all the same. `idempotency` is from `fingerprint`.
        """
        if (commit := self._commits.get(key)) is None or commit.lane is not self._namespace.lanes.get(key):
            commit = GroupCommit(
                self._namespace, self._tenants, self._metrics, self._tasks, self._namespace.lane(key)
            )
            self._commits[key] = commit
        commit.lane.writers += 1
        try:
            if merges and not (idempotency or invalid or shape.token):
                return await commit.join(shape, framed, awaited)
            header = commit.header(shape, framed.rows, len(framed.data), awaited=awaited)
            header.alone, header.key = not merges or bool(shape.token), idempotency
            parts = [(header, framed.data), *([_rejected(commit, invalid)] if invalid else ())]
            return Placement(await commit.write(parts, len(framed.data), idempotency), 0)
        finally:
            commit.lane.writers -= 1
            if not commit.lane.rows.info and self._namespace.discard(commit.lane):
                self._commits.pop(key, None)

    async def outcome(
        self, key: LaneKey, stored: Placement, rows: int, seconds: float
    ) -> dict[int, Cause] | None:
        """Waits for delivery. Gives the rows, from 0, that became dead letters; None if time ran out."""
        receipt, start = stored
        wait = asyncio.timeout(seconds)
        try:
            async with wait:
                self._waits.add(wait)
                lane = self._namespace.lane(key)
                cursor = await lane.until(
                    lambda cursor: cursor.epoch == receipt.epoch and cursor.seq >= receipt.last
                )
        except (TimeoutError, NatsAway):
            return None
        finally:
            self._waits.discard(wait)
        if 0 < receipt.first <= cursor.forgotten or (receipt.duplicate and cursor.parking):
            return None
        mine = (outcome for outcome in cursor.outcomes if outcome.seq == receipt.first)
        return {
            row - start: outcome.cause
            for outcome in mine
            for row in ranges.each(ranges.within(outcome.rows, start, start + rows))
        }

    def stop_waiting(self) -> None:
        """Ends each `outcome` now, so that its client hears that the rows are stored before we go."""
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def stop(self) -> None:
        await self._tasks.stop()


def fingerprint(idempotency_key: str, body: bytes) -> str:
    """The body counts too: a key used again for other rows must not have them dropped with a 200."""
    digest = hashlib.sha256(idempotency_key.encode(errors="surrogateescape") + b"\0")
    digest.update(body)
    return digest.hexdigest()[:32]


def _rejected(commit: GroupCommit, invalid: Invalid) -> tuple[Header, bytes]:
    data = b"".join(reject.record for reject in invalid.rejects)
    causes = {error: index for index, error in enumerate(dict.fromkeys(r.error for r in invalid.rejects))}
    header = commit.header(invalid.shape, len(invalid.rejects), len(data))
    header.rejected = True
    header.causes = [Cause(Reason.INVALID, 0, error) for error in causes]
    header.entries = [
        Entry("", len(reject.record), 1, 0, "", causes[reject.error]) for reject in invalid.rejects
    ]
    return header, data
