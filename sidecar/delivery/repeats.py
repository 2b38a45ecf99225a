"""Finds the requests that repeat an earlier one: by their idempotency key, or by their content.

They are left out before a statement's first attempt. The intent then records which rows remain, so the choice
is never made twice for rows that may have been sent.
"""

import bisect
import functools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple

from sidecar import ranges
from sidecar.clickhouse.conversion import with_failing_default
from sidecar.clickhouse.inserts import filled_columns, source_of
from sidecar.delivery.batch import Batch, Statement
from sidecar.delivery.errors import Stuck
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.rows import Rows, Target
from sidecar.jetstream.errors import Refused
from sidecar.lanes.chunk import Request
from sidecar.lanes.ids import IdKind, IdLog, IdLogs, TableState, body_id, id_of
from sidecar.model import ClickHouseError, Column, Kind
from sidecar.ranges import Ranges
from sidecar.settings.types import DedupeSettings, drops_retries
from sidecar.units import Duration

MAX_KEYS = 2_000_000
"""Of one table. Each takes about 35 bytes of memory."""
MAX_RETRY_WINDOW = 100_000

_MAX_BYTES_READ = 16 << 20
"""A larger body is not put into a query's text."""
_WARNING_SECONDS = 3600
_BEGUN = b"begun"

Unpack = Callable[[], Awaitable[Pieces]]


class Limits(NamedTuple):
    """For how long the ids of one kind hold."""

    kind: IdKind
    seconds: float
    most: int
    """How many ids are kept."""
    remedy: str = ""
    """For when that is too few for `seconds`. Empty if it is meant to be."""
    inserts: float = math.inf
    """An id lapses once this many more have been added, or the table has taken this many more blocks."""


def dedupe_limits(settings: DedupeSettings) -> Limits:
    return Limits(IdKind.DEDUPE, settings.window, settings.max_ids, "raise dedupe.max_ids")


def _key_limits(window: float) -> Limits:
    return Limits(IdKind.KEYS, window, MAX_KEYS, "shorten queue.idempotency_window")


def _content_limits(target: Target) -> Limits | None:
    """None if the table keeps a request that is equal to an earlier one."""
    dedupe, rules = target.settings.dedupe, target.definition.retries
    if dedupe and dedupe.body:
        return dedupe_limits(dedupe)
    if not (rules and drops_retries(dedupe)):
        return None
    inserts = min(rules.inserts, MAX_RETRY_WINDOW)
    seconds = math.inf if rules.seconds is None else rules.seconds
    # Ids are forgotten a whole insert's at a time, so twice as many are kept.
    return Limits(IdKind.RETRIES, seconds, 2 * inserts, inserts=inserts)


class _Seen:
    """The ids that hold, from the log and from the requests that are chosen so far."""

    def __init__(self, log: IdLog, limits: Limits, now: TableState) -> None:
        self.chosen: dict[bytes, float] = {}
        self._log = log
        self._limits = limits
        self._times: deque[float] = deque()
        self._lapsed_through = -math.inf
        for at, then in log.history():
            self._count(at)
            if now.server == then.server and now.blocks - then.blocks > limits.inserts:
                self._lapsed_through = max(self._lapsed_through, at)

    def has(self, some_id: bytes, at: float) -> bool:
        seen = self.chosen.get(some_id)
        if seen is None:
            seen = self._log.last_seen(some_id)
            if seen == at:  # this very request added it, before a crash kept the cursor from moving
                return False
        return seen is not None and seen > self._lapsed_through and abs(at - seen) < self._limits.seconds

    def add(self, some_id: bytes, at: float) -> None:
        self.chosen[some_id] = at
        self._count(at)

    def _count(self, at: float) -> None:
        self._times.append(at)
        if len(self._times) > self._limits.inserts:
            self._lapsed_through = max(self._lapsed_through, self._times.popleft())


class RepeatedRequests:
    """For one lane. `warn` is told why repeats may land all the same, and for how many seconds."""

    def __init__(self, logs: IdLogs, warn: Callable[[str, float], None]) -> None:
        self._logs = logs
        self._warn = warn
        self._has_migrated = False

    async def mark_retries(self, batch: Batch, window: float) -> None:
        """Fills in each statement's `retries`, and the batch's new `keys`."""
        if not batch.keyed:
            return
        log = await self._logs.get(IdKind.KEYS, MAX_KEYS)
        if not self._has_migrated:
            await self._logs.migrate_keys(log, window)
            self._has_migrated = True
        seen, is_retry = _Seen(log, _key_limits(window), TableState()), False
        for statement, place in batch.keyed:
            at, request = statement.requests[place]
            if not (statement.rejected and statement.parts[0].number):  # else they go as the valid rows did
                is_retry = seen.has(request.key, at)
            if is_retry:
                statement.retries.add(place)
            else:
                seen.add(request.key, at)
        batch.keys = seen.chosen

    async def remember_keys(self, batch: Batch, window: float) -> None:
        """Once each row of the batch is in the table or among the dead letters."""
        await self._store(batch.keys, _key_limits(window), TableState())

    async def find(self, statement: Statement, unpack: Unpack, target: Target | None) -> Ranges:
        """The pieces to leave out. Without a `target` they are to be dead letters, and only keys count."""
        repeats: Ranges = ()
        if statement.retries:
            spans = (await unpack()).requests
            repeats = ranges.union(spans[place] for place in statement.retries)
        if target:
            await self._follow_table(target)
            repeats = ranges.union(repeats, await self._equal_requests(statement, unpack, target))
        return repeats

    async def remember(self, statement: Statement, unpack: Unpack, target: Target, landed: Ranges) -> None:
        """`landed` names the pieces that the table has taken, and is empty if it took them all."""
        limits = _content_limits(target)
        if not limits:
            return
        digests = _digests(statement, target)
        if landed and digests:
            ids = list(_landed_ids(await unpack(), landed, digests))
        else:
            ids = [(digest, statement.requests[place][0]) for place, digest in digests.items()]
        if len(ids) > limits.inserts:
            del ids[: -int(limits.inserts)]
        await self._store(dict(ids), limits, target.state)

    async def _follow_table(self, target: Target) -> None:
        dedupe = target.settings.dedupe
        for limits in filter(None, {_content_limits(target), dedupe_limits(dedupe) if dedupe else None}):
            log = await self._logs.get(limits.kind, limits.most)
            await log.follow(target.state, is_empty=target.is_empty)

    async def _equal_requests(self, statement: Statement, unpack: Unpack, target: Target) -> Ranges:
        limits = _content_limits(target)
        if not limits:
            return ()
        log, digests = await self._logs.get(limits.kind, limits.most), _digests(statement, target)
        if not _has_suspects(log, digests):
            return ()
        await log.catch_up()
        pieces = await unpack()
        equal = ranges.union(_choose(_Seen(log, limits, target.state), log, pieces, digests))
        if equal and limits.kind is IdKind.RETRIES and await _may_use_unsteady_default(pieces, equal, target):
            return ()
        return equal

    async def _store(self, ids: Mapping[bytes, float], limits: Limits, table: TableState) -> None:
        if ids:
            warning = await store_ids(await self._logs.get(limits.kind, limits.most), ids, limits, table)
            if warning:
                self._warn(warning, min(limits.seconds, _WARNING_SECONDS))


async def store_ids(
    log: IdLog, ids: Mapping[bytes, float], limits: Limits, table: TableState, token: str = ""
) -> str:
    """Adds ids and forgets old ones. Returns why repeats may land all the same, if they may."""
    newest = max(ids.values())
    try:
        await log.add(ids, table, token)
        cut_at = await log.forget(newest - limits.seconds, limits.most)
    except Refused as error:
        return f"ids cannot be stored, so later rows may repeat them: {error}"
    if cut_at is None or not limits.remedy:
        return ""
    return f"the window has shortened to {Duration(max(0, newest - cut_at))}: {limits.remedy}"


async def _may_use_unsteady_default(pieces: Pieces, which: Ranges, target: Target) -> bool:
    """ClickHouse reads the rows with such defaults made to fail."""
    rules, shape = target.definition.retries, pieces.statement.shape
    if not (rules and rules.unsteady):
        return False
    filled = filled_columns(shape, target.definition.columns)
    if not {column.name for column in filled}.issuperset(rules.unsteady) or pieces.statement.row_sizes:
        return True
    columns = [
        with_failing_default(c) if c.name in rules.unsteady else Column(c.name, c.type) for c in filled
    ]
    rows = Rows(pieces, which)
    for window in rows.windows(which):
        if pieces.size(window) > _MAX_BYTES_READ:
            return True
        source = source_of(shape, columns, rows.body(window))
        try:
            await target.inserter.query(f"SELECT count() FROM {source} WHERE NOT ignore(*)", shape)
        except ClickHouseError as error:
            if error.failure.kind is Kind.SERVER:
                raise Stuck(error.failure) from None
            return True
    return False


def _digests(statement: Statement, target: Target) -> dict[int, bytes]:
    """By their places, the requests that are known by their content. Their keys have not dropped them."""
    dedupe, rules = target.settings.dedupe, target.definition.retries
    digests = {place: each.digest for place, (_, each) in enumerate(statement.requests) if each.digest}
    if dedupe and dedupe.body:
        place = 0
        for header, frame in (part.chunk for part in statement.parts):
            if not (header.requests or header.replay or header.rejected):  # a release up to 0.2.0 stored it
                digests[place] = body_id(header.shape, frame)
            place += len(header.all_requests)
    elif rules:
        drops = functools.cache(rules.drops)
        digests = {
            n: digest for n, digest in digests.items() if drops(statement.requests[n][1].deduplication)
        }
    return {place: digests[place] for place in sorted(digests.keys() - statement.retries)}


def _has_suspects(log: IdLog, digests: dict[int, bytes]) -> bool:
    """Mostly False, which spares decompressing the statement."""
    distinct = set(digests.values())
    return len(distinct) < len(digests) or any(log.last_seen(x) or _is_begun(log, x) for x in distinct)


def _choose(seen: _Seen, log: IdLog, pieces: Pieces, digests: dict[int, bytes]) -> Iterator[tuple[int, int]]:
    for place, digest in digests.items():
        at, (start, stop) = pieces.statement.requests[place][0], pieces.requests[place]
        if seen.has(digest, at):
            yield start, stop
            continue
        seen.add(digest, at)
        if _is_begun(log, digest):
            landed = (n for n in range(start, stop) if seen.has(_piece_id(pieces, digest, n - start), at))
            yield from ranges.of(landed)


def _landed_ids(pieces: Pieces, landed: Ranges, digests: dict[int, bytes]) -> Iterator[tuple[bytes, float]]:
    """A request that has landed whole has one id. Else each piece has one, so a retry adds the rest."""
    left_out = ranges.minus(pieces.all, landed)
    is_landed = bytearray(b"\1" * ranges.count(pieces.all))
    for start, stop in left_out:
        is_landed[start:stop] = bytes(stop - start)
    for place, digest in digests.items():
        at, (start, stop) = pieces.statement.requests[place][0], pieces.requests[place]
        flags = is_landed[start:stop]
        if 0 not in flags:
            yield digest, at
        elif 1 in flags:
            yield id_of(digest + _BEGUN), at
            yield from ((_piece_id(pieces, digest, n), at) for n, flag in enumerate(flags) if flag)


def _is_begun(log: IdLog, digest: bytes) -> bool:
    """Whether some of the request's pieces have landed. Release 0.2.0 kept only their own ids."""
    return bool(log.last_seen(id_of(digest + _BEGUN)) or log.last_seen(id_of(digest + b"0")))


def as_request(pieces: Pieces, piece: int, size: int) -> Request:
    """For a body or a block that is taken apart: the request that its rows, of this size, then count as."""
    place = bisect.bisect_right(pieces.requests, piece, key=itemgetter(0)) - 1
    (start, stop), (_, whole) = pieces.requests[place], pieces.statement.requests[place]
    digest = whole.digest
    if digest and stop - start > 1:
        digest = _piece_id(pieces, digest, piece - start)
    return Request(size, digest=digest, deduplication=whole.deduplication)


def _piece_id(pieces: Pieces, digest: bytes, number: int) -> bytes:
    """A binary body is one piece at first, and its rows are the pieces once it has been taken apart."""
    label = b"row " if pieces.format.is_binary and pieces.are_rows else b""
    return id_of(b"%s%s%d" % (digest, label, number))
