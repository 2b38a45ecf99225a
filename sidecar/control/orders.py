"""The operator's orders to a lane. They are stored in NATS, so they reach any sidecar and survive it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.catalog import Catalog
from sidecar.clickhouse import codes
from sidecar.clickhouse.describe import describe_columns
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.records import Cursor
from sidecar.model import ClickHouseError, LaneKey, UserError
from sidecar.status.remedies import command, remedy
from sidecar.tenants import Tenants

_CONFIRM_SECONDS = 30
_DESCRIBE_SECONDS = 5
_POLL_SECONDS = 0.2


class NoSuchLane(UserError):
    pass


class Holding(NamedTuple):
    """What keeps a lane from being drained or flushed."""

    what: str
    remedy: str


NOT_YET_DELIVERED = Holding("rows that are not delivered yet", "wait longer")


class Flushed(NamedTuple):
    held: Holding | None = None
    """Set if rows are not delivered."""
    dead_lettered: int = 0
    """The table's rows that became dead letters during the wait."""


class LaneControl:
    def __init__(self, namespace: Namespace, tenants: Tenants, catalog: Catalog) -> None:
        self._catalog = catalog
        self._namespace = namespace
        self._tenants = tenants

    async def pause(self, key: LaneKey) -> bool:
        """Says whether the worker has confirmed, which it does once no insert is under way."""
        if not await self._find(key):
            await self._require_table(key)
        lane = await self._namespace.ensure(key, self._tenants.by_name[key.tenant].settings.queue)
        # Right after a resume the cursor still says `paused`, which must not count as confirming this pause.
        resuming = not (await lane.orders.load()).paused and (await lane.cursor.load()).paused
        certain = not resuming or await self._confirmed(lane, lambda cursor: not cursor.paused)
        await lane.orders.update(lambda orders: replace(orders, paused=True))
        return certain and await self._confirmed(lane, lambda cursor: cursor.paused)

    async def resume(self, key: LaneKey) -> bool:
        """Also makes a lane that is backing off try again now."""
        lane = await self._existing(key)
        await lane.orders.update(lambda orders: replace(orders, paused=False, nudges=orders.nudges + 1))
        return await self._confirmed(lane, lambda cursor: not cursor.paused)

    async def skip(self, key: LaneKey) -> bool:
        """Sends the batch that the lane is stuck on to the dead letters."""
        lane = await self._existing(key)
        cursor = await lane.cursor.load()
        if not self._tenants.table(key).dead_letters.enabled:
            raise UserError(
                f"dead letters are off for {key.table}, so its batch has nowhere to go: turn them on"
            )
        if lane.orders.value.paused:
            resume = command("resume", key.tenant, key.table)
            raise UserError(f"{key.table} is paused, and so not stuck: first run {resume}")
        if not (cursor.trouble and lane.has_backlog):
            raise UserError(f"{key.table} is not stuck on a batch: see `sidecar status`")
        await lane.orders.update(lambda orders: replace(orders, skip=cursor.place))
        return await self._confirmed(lane, lambda now: now.place != cursor.place)

    async def acknowledge(self, key: LaneKey) -> bool:
        """Takes note of the losses so far, so that only a new one shows again. Their count stays."""
        await self._namespace.refresh_lanes()
        if not (lane := self._namespace.lanes.get(key)) or not any(lost.events for lost in lane.losses):
            raise UserError(f"{key.table} has lost nothing: see `sidecar status`")
        seen = (lane.cursor.value.lost.at, lane.letters.value.lost.at)
        await lane.orders.update(lambda orders: replace(orders, acknowledged=seen))
        return True

    async def flush(self, key: LaneKey, seconds: float) -> Flushed:
        """Waits for the rows acknowledged so far, by any sidecar. Then looks at the table's columns anew."""
        if lane := await self._find(key):
            flushed = await self.wait_for_rows(lane, seconds, patiently=True)
        else:
            await self._require_table(key)
            flushed = Flushed()
        await self.refresh(key)
        return flushed

    async def wait_for_rows(self, lane: Lane, seconds: float, *, patiently: bool) -> Flushed:
        """Rows that come meanwhile are not waited for, and neither is a paused lane.

        With `patiently`, a lane that is failing or parked is waited for too, and so is a replay.
        """
        deadline, before = time.monotonic() + seconds, (await lane.cursor.load()).dead_lettered_total
        ends: dict[tuple[str, int], int] = {}
        while True:
            held = await _held_through(lane, ends, with_replays=patiently)
            cursor, left = lane.cursor.value, deadline - time.monotonic()
            is_failing = bool(cursor.parking or cursor.trouble)
            gives_up = lane.orders.value.paused or (is_failing and not patiently)
            if not held or gives_up or left <= 0:
                return Flushed(held, max(0, cursor.dead_lettered_total - before))

            self._namespace.signal(lane, Signal.HURRY)
            await _until_changed(lane, cursor, min(left, _POLL_SECONDS))

    async def retry(self, lane: Lane, seconds: float) -> bool:
        """Has a failing lane tried now, unless that would repeat rows. Says whether it has recovered."""
        cursor = await lane.cursor.load()
        if not cursor.trouble or cursor.paused or cursor.trouble.not_before > time.time():
            return False
        self._namespace.signal(lane, Signal.RETRY)
        await _until_changed(lane, cursor, seconds)
        return not lane.cursor.value.trouble

    async def refresh(self, key: LaneKey) -> None:
        """Reads the table's columns anew, if ClickHouse answers, so that new rows are checked by them."""
        await self._catalog.refresh(key, patience=_DESCRIBE_SECONDS, at_once=True)

    async def drain(self, seconds: float) -> dict[Lane, Holding]:
        """Waits until NATS holds no row or dead letter. Returns the lanes that still do in the end."""
        deadline = time.monotonic() + seconds
        while True:
            await self._namespace.refresh_lanes()
            waiting = {lane: held for lane in self._namespace.existing() if (held := holding(lane))}
            if not waiting and (names := self._namespace.unidentified):
                raise NatsAway(f"stream {names[0]} may hold rows, and cannot be read: see `sidecar status`")
            if not waiting or time.monotonic() >= deadline:
                return waiting
            for lane in waiting:
                self._namespace.signal(lane, Signal.HURRY)
            # Asking NATS about many lanes is slow, so in between we watch those that this process delivers.
            again = min(deadline, time.monotonic() + 0.2 + len(waiting) / 500)
            for lane in waiting:
                while time.monotonic() < again and holding(lane):  # noqa: ASYNC110
                    await asyncio.sleep(0.005)

    async def _require_table(self, key: LaneKey) -> None:
        """Raises `NoSuchLane` for a misspelt name. If ClickHouse does not answer, the name is accepted."""
        if not self._tenants.settings.may_write(key.tenant, key.table):
            raise NoSuchLane(f"tenant {key.tenant} may not write to {key.table}")
        try:
            async with asyncio.timeout(_DESCRIBE_SECONDS):
                await describe_columns(self._tenants.by_name[key.tenant].client, key.table)
        except TimeoutError:
            pass
        except ClickHouseError as error:
            if error.failure.code in codes.MISSING:
                raise NoSuchLane(
                    f"there is no table {key.table}: `sidecar status` lists the tables"
                ) from None

    async def _find(self, key: LaneKey) -> Lane | None:
        await self._namespace.refresh_lanes()
        lane = self._namespace.lanes.get(key)
        return lane if lane and lane.exists else None

    async def _existing(self, key: LaneKey) -> Lane:
        if not (lane := await self._find(key)) or not lane.rows.info:
            raise NoSuchLane(
                f"tenant {key.tenant} has sent nothing to {key.table}: `sidecar status` lists the tables"
            )
        return lane

    async def _confirmed(self, lane: Lane, done: Callable[[Cursor], bool]) -> bool:
        self._namespace.signal(lane, Signal.ORDERS)
        await lane.cursor.load()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                return done(await lane.until(done))
        return False


async def _held_through(
    lane: Lane, ends: dict[tuple[str, int], int], *, with_replays: bool
) -> Holding | None:
    """What is left of the rows that the lane had at the first call with these `ends`."""
    # The cursor is read twice, since rows can be parked or put back while the stream is looked at.
    await asyncio.gather(lane.cursor.load(), lane.letters.load(), lane.orders.load())
    set_aside = _set_aside(lane, with_replays)
    info = await lane.rows.refresh()
    cursor = await lane.cursor.load()
    held = _unaccounted(lane) or _set_aside(lane, with_replays) or set_aside
    if held or not (info and info.state.messages):
        return held

    # Parked rows return at the end of the stream, so each return moves the end to wait for.
    epoch = info.config["metadata"]["epoch"]
    end = ends.setdefault((epoch, cursor.healed), info.state.last_seq)
    return _waiting(lane) if cursor.epoch != epoch or cursor.seq < end else None


async def _until_changed(lane: Lane, seen: Cursor, seconds: float) -> None:
    """Waits until the lane has delivered a batch, or failed to, or the time is up."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await lane.until(lambda now: (now.place, now.trouble) != (seen.place, seen.trouble))


def holding(lane: Lane) -> Holding | None:
    if held := _unaccounted(lane):
        return held
    if lane.has_backlog:
        return Holding("rows that are not delivered yet", "stop the writers, or wait longer")
    if held := _set_aside(lane, with_replays=True):
        return held
    if DeadLetterStream(lane).count():
        advice = "let a store such as dlq-clickhouse take them; or `sidecar dlq export`, then `purge`"
        return Holding("dead letters that are only in NATS", advice)
    return None


def _unaccounted(lane: Lane) -> Holding | None:
    if lane.unavailable:
        return Holding("a stream that cannot be reached, and may hold rows", "bring its NATS server back")
    if lane.checkpoint.value.covers(lane.cursor.value) and lane.has_uncounted_loss(lane.cursor.value):
        return Holding("missing rows that are being looked for", "wait longer")
    return None


def _set_aside(lane: Lane, with_replays: bool) -> Holding | None:
    # Parked rows count even if a store has them, since without this lane they would need a replay.
    if lane.has_parked_rows:
        return Holding("parked rows that have not returned", "mend the table, and wait for them")
    if with_replays and lane.letters.value.replays:
        return Holding("a replay that has not finished", "wait longer")
    return None


def _waiting(lane: Lane) -> Holding:
    if lane.orders.value.paused:
        return Holding("rows that wait while it is paused", f"run {command('resume', *lane.labels)}")
    if trouble := lane.cursor.value.trouble:
        return Holding(
            f"rows that ClickHouse is not taking: {trouble.message}",
            remedy(trouble, lane.key.table, lane.key.tenant),
        )
    return NOT_YET_DELIVERED
