"""A tenant's byte budget, shared out among its streams through one compare-and-set ledger."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from sidecar.jetstream.api import STORE_FULL
from sidecar.jetstream.disk import FOR_DELIVERY, FOR_HEALTHY_TABLES, Disk
from sidecar.jetstream.errors import Full, NoStorage, Refused, TooLarge, TooManyTables
from sidecar.jetstream.state import BusyRecord, State
from sidecar.lanes.stream import Pool, Stream
from sidecar.limiter import share
from sidecar.settings.types import QueueSettings
from sidecar.units import Size

_IDLE_SECONDS = 10


class Ledger(Struct, frozen=True, omit_defaults=True):
    budget: int = 0
    """The budget in force, for every sidecar of the namespace. It changes only through `before_resize`."""
    wanted: int = 0
    """What the settings last asked for, if that was deferred."""
    grants: dict[str, int] = {}
    """By lane: the larger of what its stream reserves and holds."""


def floor(budget: int) -> int:
    """What a lane starts with: 64 KiB, or less under a budget so small that idle lanes would use it up."""
    return max(512, min(64 << 10, budget // 256))


def limit(ledger: Ledger, lane: str, *, delivering: bool, granted: int | None = None) -> int:
    """A lane's share. A tenth of the budget is kept for lanes that are delivering.

    `granted` is the sum of the grants, for a caller that asks about every lane.
    """
    others = (sum(ledger.grants.values()) if granted is None else granted) - ledger.grants.get(lane, 0)
    return share(ledger.budget if delivering else ledger.budget * 9 // 10, others)


def allowed(ledger: Ledger, lane: str, *, delivering: bool, granted: int | None = None) -> int:
    """The most that a lane may reserve: its share, but never less than the floor."""
    return max(floor(ledger.budget), limit(ledger, lane, delivering=delivering, granted=granted))


class Budget:
    def __init__(self, state: State, tenant: str, pool: Pool, disk: Disk | None) -> None:
        self.ledger = BusyRecord(state, f"ledger.{tenant}.{pool}", Ledger())
        self._pool = pool
        self._disk = disk

    async def grow(self, stream: Stream, size: int, settings: QueueSettings, *, delivering: bool) -> None:
        """Makes room for `size` more bytes in `stream`, creating it if need be, or raises `Full`."""
        async with stream.resizing:
            info = await stream.refresh()
            need = stream.held + size
            if info and need <= info.max_bytes:
                return
            ceiling = self._disk_limit(stream, need, delivering=delivering)

            def grant(ledger: Ledger) -> Ledger:
                if stream.id not in ledger.grants and self._pool is Pool.QUEUE:
                    _check_table_count(ledger, settings)
                if need > allowed(ledger, stream.id, delivering=delivering):
                    raise self._refusal(ledger, stream, size)
                # Doubling keeps resizes rare. From the reserved tenth a lane gets only what it needs.
                generous = min(2 * need, ceiling, limit(ledger, stream.id, delivering=False))
                return _with(ledger, stream.id, max(need, generous, floor(ledger.budget)))

            await self._reserve(stream, (await self.ledger.update(grant)).grants[stream.id], settings)

    async def lend(self, stream: Stream, size: int, settings: QueueSettings) -> None:
        """Raises a delivering lane's limit towards `size`, out of the tenth that is kept for such lanes."""

        def loan(ledger: Ledger) -> int:
            # The table may fail with its loan full. So loans are small, and use only half of that tenth.
            lendable = replace(ledger, budget=ledger.budget * 19 // 20)
            return min(size, limit(lendable, stream.id, delivering=True) // 3)

        def grant(ledger: Ledger) -> Ledger:
            return _with(ledger, stream.id, max(loan(ledger), ledger.grants.get(stream.id, 0)))

        async with stream.resizing:
            if (info := await stream.refresh()) and loan(self.ledger.value) > info.max_bytes:
                self._disk_limit(stream, size, delivering=True)  # raises `Full` if the disk is
                if (granted := loan(await self.ledger.update(grant))) > info.max_bytes:
                    await self._reserve(stream, granted, settings)

    async def overdraw(self, stream: Stream, size: int, settings: QueueSettings) -> None:
        """Makes room whatever the budget, for a write that was recorded before the room shrank."""
        async with stream.resizing:
            info = await stream.refresh()
            if not info or stream.held + size > info.max_bytes:
                await self.ledger.update(lambda ledger: _with(ledger, stream.id, stream.held + size))
                await self._reserve(stream, stream.held + size, settings)

    async def trim(self, stream: Stream, *, delivering: bool, now: bool = False) -> None:
        """Gives back what the stream should no longer reserve. Lowering its limit deletes nothing."""
        async with stream.resizing:
            ledger = await self.ledger.load()
            if await stream.refresh():
                if size := self._smaller(ledger, stream, delivering, now):
                    await stream.configure(max_bytes=size)
                await self.ledger.update(lambda ledger: _with(ledger, stream.id, _counted(stream)))

    def needs_trim(self, stream: Stream, *, delivering: bool) -> bool:
        """Whether `trim` would change anything, by what was last seen. It sends no request."""
        ledger = self.ledger.value
        smaller = self._smaller(ledger, stream, delivering, now=False)
        return bool(stream.info) and (bool(smaller) or ledger.grants.get(stream.id) != _counted(stream))

    async def forget(self, lanes: Collection[str]) -> None:
        """Takes back the grants of lanes that have no stream."""
        await self.ledger.update(
            lambda ledger: replace(ledger, grants={k: v for k, v in ledger.grants.items() if k not in lanes})
        )

    def _smaller(self, ledger: Ledger, stream: Stream, delivering: bool, now: bool) -> int:
        if not (info := stream.info) or not ledger.budget or info.max_bytes <= floor(ledger.budget):
            return 0
        held, least = info.state.bytes, floor(ledger.budget)
        size = limit(ledger, stream.id, delivering=delivering)
        if sum(ledger.grants.values()) <= ledger.budget and held <= share(ledger.budget, 0):
            size = max(size, held)  # its share fell only because others grew, so it keeps what it holds
        if now or info.idle_seconds > _IDLE_SECONDS:
            size = min(size, 2 * held)
        return max(size, least) if max(size, least) < info.max_bytes else 0

    def _disk_limit(self, stream: Stream, need: int, *, delivering: bool) -> int:
        """The most that the stream may reserve on embedded NATS's disk. Raises `Full` if `need` is more."""
        if not self._disk:
            return 2 * need
        keep = FOR_DELIVERY if delivering else FOR_HEALTHY_TABLES
        shortage = self._disk.shortage(2 * (need - stream.held), keep)
        if shortage and need > 64 << 10:
            raise Full(str(shortage))
        return stream.held + max(0, self._disk.free() - FOR_HEALTHY_TABLES) // 2

    def _refusal(self, ledger: Ledger, stream: Stream, size: int) -> Exception:
        budget = f"{self._pool}.max_bytes ({Size(ledger.budget)})"
        if size > share(ledger.budget, 0):
            return TooLarge(f"{Size(size)} compressed is more than a table's share of {budget}: raise it")
        return Full(f"{stream.key.table} holds {Size(stream.held)}, all of its share of {budget}")

    async def _reserve(self, stream: Stream, size: int, settings: QueueSettings) -> None:
        try:
            if stream.info:
                await stream.configure(max_bytes=size)
            else:
                await stream.create(size, settings.idempotency_window)
        except Refused as error:
            if stream.info:
                await self.ledger.update(lambda ledger: _with(ledger, stream.id, _counted(stream)))
            else:
                await self.forget([stream.id])
            if error.code not in STORE_FULL:
                raise
            raise NoStorage(
                f"NATS has no room for {Size(size)} more: raise its JetStream storage limit, "
                "which is the server's max_file_store or the account's max_file"
            ) from None


def _counted(stream: Stream) -> int:
    return max(stream.info.max_bytes, stream.info.state.bytes) if stream.info else 0


def _with(ledger: Ledger, lane: str, size: int) -> Ledger:
    return replace(ledger, grants=ledger.grants | {lane: size})


def _check_table_count(ledger: Ledger, settings: QueueSettings) -> None:
    if len(ledger.grants) >= settings.max_tables:
        raise TooManyTables(f"this tenant already has {len(ledger.grants)} tables: raise queue.max_tables")
