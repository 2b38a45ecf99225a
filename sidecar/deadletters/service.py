"""Dead letters wherever they are kept: NATS and the store as one."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters.groups import By, Grouping
from sidecar.deadletters.positions import Position, end_of, start_of
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.records import Letters, Replay
from sidecar.metrics import Metrics
from sidecar.model import DeadLetter, LaneKey, LetterGroup, Pairs, Selection, Table, UserError
from sidecar.plugin_host.calls import PluginFailed
from sidecar.plugin_host.plugins import GuardedStore, Plugins
from sidecar.settings.types import QueueSettings
from sidecar.tenants import Tenants

PAGE_LETTERS = 20_000
PAGE_BYTES = 4 << 20
_MAX_REPLAYS = 20


class Found(NamedTuple):
    letters: list[DeadLetter]
    warning: str = ""
    """Set if the store did not answer, so that these are only the letters in NATS."""


class Counts(NamedTuple):
    tables: dict[str, int]
    warning: str = ""
    stored: Mapping[str, int] = {}
    """The part of `tables` that is in the store."""
    groups: Sequence[tuple[str, LetterGroup]] = ()
    """From `group`: each with its id, the largest first."""
    replay: str = ""
    """From `replay`: its id."""


class DeadLetterService:
    def __init__(self, namespace: Namespace, tenants: Tenants, plugins: Plugins, metrics: Metrics) -> None:
        self.namespace = namespace
        self.tenants = tenants
        self.plugins = plugins
        self.metrics = metrics

    async def count(self, selection: Selection) -> Counts:
        """Rows by table. A letter on its way from NATS to the store counts once."""
        if selection.group:
            return await self.group(selection, "cause")
        here: Counter[str] = Counter()
        states: dict[str, Letters] = {}
        for table, stream in await self._streams(selection):
            states[table] = state = await stream.state()
            if selection == Selection(tenant=selection.tenant, table=selection.table):
                here[table] = stream.count(state)
            else:
                async for letter in stream.scan(selection, state):
                    here[table] += letter.rows
        try:
            stored = await self._count_stored(selection, states)
        except PluginFailed as error:
            return Counts(dict(sorted((+here).items())), _incomplete(error))
        return Counts(dict(sorted((here + stored).items())), stored=stored)

    async def group(self, selection: Selection, by: By) -> Counts:
        """Like `count`, with `groups`."""
        grouping, states, warning = Grouping(selection, by), dict[str, Letters](), ""
        for table, stream in await self._streams(selection):
            states[table] = await stream.state()
            async for letter in stream.scan(selection, states[table]):
                grouping.add(letter, letter.rows, letter.failed_at, letter.failed_at)
        try:
            if store := self.plugins.store:
                for table in await store.count(replace(selection, group=None)):
                    for part in _not_in_nats(replace(selection, table=table), states.get(table)):
                        await _group_stored(store, part, grouping)
        except PluginFailed as error:
            warning = _incomplete(error)
        return Counts(dict(sorted(grouping.tables.items())), warning, groups=grouping.largest_first())

    async def page(self, lane: Lane, selection: Selection, limit: int, max_bytes: int) -> Found:
        """One table's first letters, by position."""
        stream, store, warning = DeadLetterStream(lane), self.plugins.store, ""
        selection = replace(selection, table=str(lane.key.table))
        found: list[DeadLetter] = []
        while len(found) < limit and max_bytes > 0:
            # NATS first: letters move from there to the store, so none can slip between the two reads.
            state = await stream.state()
            here, there = await stream.page(selection, state, limit - len(found), max_bytes), []
            if store and not warning and (state.store.seq or not _only_own(selection, state)):
                try:
                    # A store may ignore the group, and then few of the letters that it gives may be in it.
                    most = PAGE_LETTERS if selection.group else limit - len(found)
                    there = list(await store.page(selection, most, max_bytes))
                except PluginFailed as error:
                    warning = _incomplete(error)
            if not here and not there:
                break
            end = min(letters[-1].position for letters in (here, there) if letters)
            both = {
                letter.position: letter
                for letter in (*_settled(there, state), *here)
                if letter.position <= end and (not selection.group or letter.is_in(selection.group))
            }
            for position in sorted(both):
                if len(found) < limit and max_bytes > 0:
                    found.append(both[position])
                    max_bytes -= len(both[position].payload)
            if end <= selection.after:
                break  # with a store that ignores `after`, this would never end
            selection = replace(selection, after=end)
        return Found(found, warning)

    async def browse(
        self, selection: Selection, start: str, limit: int, max_bytes: int
    ) -> tuple[Found, str | None]:
        """A page across tables, and where the next one starts."""
        if start and not re.fullmatch(r"[0-9a-f]{12}(-[0-9a-f]{12}){2}:.+", start, re.DOTALL):
            raise UserError("`next` must be given back as it came in the page before")
        after, _, first = start.partition(":")
        tables, warning = await self._tables(selection)
        found: list[DeadLetter] = []
        for table in tables:
            if table >= first and len(found) <= limit and max_bytes > 0:
                within = replace(selection, after=after if table == first else "")
                letters, trouble = await self._page_of(table, within, limit + 1 - len(found), max_bytes)
                found, warning = found + letters, warning or trouble
                max_bytes -= sum(len(letter.payload) for letter in letters)
        more, found = len(found) > limit or max_bytes <= 0, found[:limit]
        return Found(found, warning), f"{found[-1].position}:{found[-1].table}" if more else None

    async def resolve(self, lane: Lane, positions: Sequence[str], rows: Sequence[int]) -> None:
        """Removes these letters from wherever they are. It is safe to repeat."""
        stream = DeadLetterStream(lane)
        has_stream = lane.dead.info or await lane.dead.refresh()
        elsewhere = await stream.mark_gone(positions, rows) if has_stream else positions
        if elsewhere:
            if not (store := self.plugins.store):
                raise PluginFailed("these dead letters are in a store whose plugin is now off: enable it")
            await store.resolve(*lane.labels, elsewhere)
        if len(elsewhere) < len(positions) and await stream.tidy(self.plugins.observers):
            self.namespace.signal(lane, Signal.ROOM)

    async def purge(self, selection: Selection) -> Counts:
        selection = _until_now(selection)
        tables, warning = await self._tables(selection)
        purged: Counter[str] = Counter()
        for table in tables:
            lane, within = self.namespace.lane(_key(selection, table)), selection
            try:
                while (found := await self.page(lane, within, PAGE_LETTERS, PAGE_BYTES)).letters:
                    rows = [letter.rows for letter in found.letters]
                    await self.resolve(lane, [letter.position for letter in found.letters], rows)
                    purged[table] += sum(rows)
                    within = replace(within, after=found.letters[-1].position)
                    warning = warning or found.warning
                warning = warning or found.warning
            except PluginFailed as error:
                warning = _incomplete(error)
            finally:
                self.namespace.discard(lane)
        return Counts(dict(purged), warning)

    async def replay(self, selection: Selection, settings: QueueSettings, renames: Pairs = ()) -> Counts:
        """Records the order. Whoever works each lane carries it out, through any crash."""
        selection = _until_now(selection)  # otherwise a row that fails again is replayed for ever
        counts = (await self.count(selection))._replace(replay=secrets.token_hex(6))
        for table, total in counts.tables.items():
            lane = await self.namespace.ensure(_key(selection, table), settings)
            job = Replay(replace(selection, table=table), total, id=counts.replay, renames=renames)

            def add(state: Letters, job: Replay = job) -> Letters:
                if len(state.replays) >= _MAX_REPLAYS:
                    raise UserError(
                        f"{job.selection.table} has {_MAX_REPLAYS} replays waiting: see `sidecar status`"
                    )
                return replace(state, replays=(*state.replays, job))

            await DeadLetterStream(lane).change(add)
            self.namespace.signal(lane, Signal.LETTERS)
        return counts

    async def _streams(self, selection: Selection) -> list[tuple[str, DeadLetterStream]]:
        await self.namespace.survey()
        held = (lane for lane in self.namespace.existing(selection.tenant) if lane.dead.held)
        streams = ((str(lane.key.table), DeadLetterStream(lane)) for lane in held)
        return [(table, stream) for table, stream in streams if selection.table in (None, table)]

    async def _count_stored(self, selection: Selection, states: dict[str, Letters]) -> Counter[str]:
        if not (store := self.plugins.store):
            return Counter()
        counts = Counter(await store.count(selection))
        for table, state in states.items():
            if counts[table]:
                parts = _not_in_nats(replace(selection, table=table), state)
                counts[table] = sum([sum((await store.count(part)).values()) for part in parts])
        return counts

    async def _tables(self, selection: Selection) -> tuple[list[str], str]:
        if selection.table:
            return [selection.table], ""
        counts = await self.count(Selection(tenant=selection.tenant))
        return list(counts.tables), counts.warning

    async def _page_of(self, table: str, selection: Selection, limit: int, max_bytes: int) -> Found:
        lane = self.namespace.lane(_key(selection, table))
        try:
            return await self.page(lane, selection, limit, max_bytes)
        finally:
            self.namespace.discard(lane)


def _not_in_nats(selection: Selection, state: Letters | None) -> list[Selection]:
    """Leaves out the letters that NATS was read for, some of which the store may have by now."""
    if not state:
        return [selection]
    return [
        replace(selection, before=min(selection.before, end_of(state.epoch, state.store.seq))),
        replace(selection, after=max(selection.after, end_of(state.epoch))),
    ]


async def _group_stored(store: GuardedStore, selection: Selection, grouping: Grouping) -> None:
    if (groups := await store.groups(selection)) is not None:
        for group in groups:
            grouping.add(group.example, group.rows, group.first_failed_at, group.last_failed_at)
        return
    async for page in store.pages(selection, PAGE_LETTERS, PAGE_BYTES):
        for letter in page:
            grouping.add(letter, letter.rows, letter.failed_at, letter.failed_at)


def _key(selection: Selection, table: str) -> LaneKey:
    return LaneKey(selection.tenant, Table.parse(table, ""))


def _until_now(selection: Selection) -> Selection:
    now = time.time()
    return replace(selection, until=now if selection.until is None else min(now, selection.until))


def _only_own(selection: Selection, state: Letters) -> bool:
    """Whether it can only match letters that have passed through this lane's present stream."""
    return selection.after >= start_of(state.epoch) and selection.before <= end_of(state.epoch)


def _settled(letters: Sequence[DeadLetter], state: Letters) -> list[DeadLetter]:
    """Without those that a hand-over in doubt left in the store, and that have since gone from NATS."""
    edge, end = end_of(state.epoch, state.store.seq), end_of(state.epoch)
    gone = ranges.within(state.gone, state.store.ordinal, 16**12)

    def has_gone(position: str) -> bool:
        ordinal = Position.parse(position).ordinal
        return bool(ranges.within(gone, ordinal, ordinal + 1))

    return [
        letter
        for letter in letters
        if not (gone and edge < letter.position < end and has_gone(letter.position))
    ]


def _incomplete(error: PluginFailed) -> str:
    return f"only the dead letters in NATS are included, since the store did not answer: {error}"
