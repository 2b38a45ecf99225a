"""Counts, lists, purges and replays dead letters. One place answers for each: NATS or the store."""

import contextlib
import functools
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from sidecar.deadletters import counts
from sidecar.deadletters.groups import By, Grouping, groups_of
from sidecar.deadletters.positions import end_of, start_of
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

T = TypeVar("T")

PAGE_LETTERS = 20_000
PAGE_BYTES = 4 << 20
_MAX_REPLAYS = 20
STORE_IS_OFF = "these dead letters are in a store whose plugin is now off: enable it"


class Listing(NamedTuple):
    letters: list[DeadLetter]
    next: str | None
    warning: str


class Counts(NamedTuple):
    tables: dict[str, int]
    warning: str = ""
    """Set if the store did not answer, so that these are only the letters in NATS."""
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
        """Rows by table."""
        if selection.group or selection.search:  # a store may ignore these
            return await self.group(selection, "cause")
        rows: Counter[str] = Counter()
        states: dict[str, Letters] = {}
        for table, stream in await self._streams(selection):
            if selection == Selection(tenant=selection.tenant, table=selection.table):
                states[table] = await stream.state()
                rows[table] = stream.count(states[table])
            else:
                states[table], rows[table] = await stream.read(selection, _sum_rows)
        stored, warning = await self._if_it_answers(functools.partial(count_stored, selection, states))
        return Counts(dict(sorted((rows + stored).items())), warning)

    async def group(self, selection: Selection, by: By) -> Counts:
        """Like `count`, with `groups`."""
        grouping, states = Grouping(selection, by), dict[str, Letters]()
        for table, stream in await self._streams(selection):
            states[table], groups = await stream.read(selection, functools.partial(groups_of, selection, by))
            grouping.add(groups)
        stored, warning = await self._if_it_answers(functools.partial(_group_stored, selection, states, by))
        grouping.add(stored)
        return Counts(dict(sorted(grouping.tables.items())), warning, groups=grouping.largest_first())

    async def page(self, lane: Lane, selection: Selection, limit: int, max_bytes: int) -> list[DeadLetter]:
        """One table's first letters, by position. Raises `PluginFailed` if the store may have some."""
        return await _page(lane, selection, limit, max_bytes, self.plugins.store)

    async def browse(self, selection: Selection, start: str, limit: int, max_bytes: int) -> Listing:
        """A page across tables."""
        if start and not re.fullmatch(r"[0-9a-f]{12}(-[0-9a-f]{12}){2}:.+", start, re.DOTALL):
            raise UserError("`next` must be given back as it came in the page before")
        after, _, first = start.partition(":")

        async def letters(store: GuardedStore | None) -> AsyncIterator[DeadLetter]:
            for table in await self._tables(selection, store):
                if table >= first:
                    within = replace(selection, after=after if table == first else "")
                    with self._lane(selection, table) as lane:
                        page = await _page(lane, within, limit + 1, max_bytes, store)
                    for letter in page:
                        yield letter

        found, warning = await self._if_it_answers(lambda store: _first(limit + 1, max_bytes, letters(store)))
        more = len(found) > limit or sum(len(letter.payload) for letter in found) >= max_bytes
        found = found[:limit]
        return Listing(found, f"{found[-1].position}:{found[-1].table}" if more else None, warning)

    async def remove(self, lane: Lane, letters: Sequence[DeadLetter]) -> None:
        """Removes these letters from wherever they are. It is safe to repeat. Raises `PluginFailed`."""
        stream = DeadLetterStream(lane)
        stored = await stream.mark_gone(letters) if await lane.dead.refresh() else letters
        if len(stored) < len(letters) and await stream.tidy(self.plugins.observers):
            self.namespace.signal(lane, Signal.ROOM)
        if stored:
            if not self.plugins.store:
                raise PluginFailed(STORE_IS_OFF)
            await self.plugins.store.resolve(*lane.labels, [letter.position for letter in stored])
            if lane.exists:
                await stream.change(lambda now: counts.with_stored(now, (), removed=stored))

    async def purge(self, selection: Selection) -> Counts:
        selection, purged = _until_now(selection), Counter[str]()

        async def purge(store: GuardedStore | None) -> None:
            for table in await self._tables(selection, store):
                within = selection
                with self._lane(selection, table) as lane:
                    while letters := await _page(lane, within, PAGE_LETTERS, PAGE_BYTES, store):
                        await self.remove(lane, letters)
                        purged[table] += sum(letter.rows for letter in letters)
                        within = replace(within, after=letters[-1].position)

        _, warning = await self._if_it_answers(purge)
        return Counts(dict(purged), warning)

    async def replay(self, selection: Selection, settings: QueueSettings, renames: Pairs = ()) -> Counts:
        """Records the order. Whoever works each lane carries it out, through any crash."""
        selection = _until_now(selection)  # otherwise a row that fails again is replayed for ever
        found = (await self.count(selection))._replace(replay=secrets.token_hex(6))
        if found.warning:
            # The replay waits for the store, so it also covers the tables that have letters there.
            for lane in self.namespace.existing(selection.tenant):
                if lane.letters.value.stored.rows and selection.table in (None, str(lane.key.table)):
                    found.tables.setdefault(str(lane.key.table), 0)
        for table, total in found.tables.items():
            lane = await self.namespace.ensure(_key(selection, table), settings)
            job = Replay(replace(selection, table=table), total, id=found.replay, renames=renames)

            def add(state: Letters, job: Replay = job) -> Letters:
                if len(state.replays) >= _MAX_REPLAYS:
                    raise UserError(
                        f"{job.selection.table} has {_MAX_REPLAYS} replays waiting: see `sidecar status`"
                    )
                return replace(state, replays=(*state.replays, job))

            await DeadLetterStream(lane).change(add)
            self.namespace.signal(lane, Signal.LETTERS)
        return found

    async def _streams(self, selection: Selection) -> list[tuple[str, DeadLetterStream]]:
        await self.namespace.refresh_lanes()
        held = (lane for lane in self.namespace.existing(selection.tenant) if lane.dead.held)
        streams = ((str(lane.key.table), DeadLetterStream(lane)) for lane in held)
        return [(table, stream) for table, stream in streams if selection.table in (None, table)]

    async def _if_it_answers(self, work: Callable[[GuardedStore | None], Awaitable[T]]) -> tuple[T, str]:
        """Does the work with the store, or else without it and with a warning."""
        try:
            return await work(self.plugins.store), ""
        except PluginFailed as error:
            warning = f"only the dead letters in NATS are included, since the store did not answer: {error}"
            return await work(None), warning

    async def _tables(self, selection: Selection, store: GuardedStore | None) -> list[str]:
        if selection.table:
            return [selection.table]
        in_nats = [table for table, _ in await self._streams(selection)]
        return sorted({*in_nats, *await count_stored(Selection(tenant=selection.tenant), {}, store)})

    @contextlib.contextmanager
    def _lane(self, selection: Selection, table: str) -> Iterator[Lane]:
        """The store may hold letters of a lane that was retired, which must not come back into memory."""
        lane = self.namespace.lane(_key(selection, table))
        try:
            yield lane
        finally:
            self.namespace.discard(lane)


async def count_stored(
    selection: Selection, states: Mapping[str, Letters], store: GuardedStore | None
) -> Counter[str]:
    """Rows by table, without those that NATS answers for by `states`."""
    if not store:
        return Counter()
    rows = Counter(await store.count(selection))
    for table in rows.keys() & states.keys():
        rows[table] = 0
        for part in _in_store(replace(selection, table=table), states[table]):
            rows.update(await store.count(part))
    return rows


async def _group_stored(
    selection: Selection, states: Mapping[str, Letters], by: By, store: GuardedStore | None
) -> list[LetterGroup]:
    if not store:
        return []
    found: list[LetterGroup] = []
    for table in await store.count(replace(selection, group=None, search=None)):
        for part in _in_store(replace(selection, table=table), states.get(table, Letters())):
            groups = None if part.search else await store.groups(part)
            if groups is None:
                groups = await groups_of(part, by, store.letters(part, PAGE_LETTERS, PAGE_BYTES))
            found += groups
    return found


async def _page(
    lane: Lane, selection: Selection, limit: int, max_bytes: int, store: GuardedStore | None
) -> list[DeadLetter]:
    selection = replace(selection, table=str(lane.key.table))
    first = functools.partial(_first, limit, max_bytes)
    state, in_nats = await DeadLetterStream(lane).read(selection, first)

    async def in_order(store: GuardedStore) -> AsyncIterator[DeadLetter]:
        async for letter in store.letters(_earlier(selection, state), limit, max_bytes):
            yield letter
        for letter in in_nats:
            yield letter
        async for letter in store.letters(_later(selection, state), limit, max_bytes):
            yield letter

    return await first(in_order(store)) if store else in_nats


def _in_store(selection: Selection, state: Letters) -> list[Selection]:
    """Positions begin with their stream's random epoch, so the store's lie on both sides of NATS's."""
    return [_earlier(selection, state), _later(selection, state)] if state.epoch else [selection]


def _earlier(selection: Selection, state: Letters) -> Selection:
    start = end_of(state.epoch, state.store.seq) if state.store.seq else start_of(state.epoch)
    return replace(selection, before=min(selection.before, start if state.epoch else ""))


def _later(selection: Selection, state: Letters) -> Selection:
    return replace(selection, after=max(selection.after, end_of(state.epoch)))


async def _first(limit: int, max_bytes: int, letters: AsyncIterator[DeadLetter]) -> list[DeadLetter]:
    found: list[DeadLetter] = []
    async for letter in letters:
        found.append(letter)
        max_bytes -= len(letter.payload)
        if len(found) >= limit or max_bytes <= 0:
            break
    return found


async def _sum_rows(letters: AsyncIterator[DeadLetter]) -> int:
    return sum([letter.rows async for letter in letters])


def _key(selection: Selection, table: str) -> LaneKey:
    return LaneKey(selection.tenant, Table.parse(table, ""))


def _until_now(selection: Selection) -> Selection:
    now = time.time()
    return replace(selection, until=now if selection.until is None else min(now, selection.until))
