"""Finds the requests that repeat an earlier one: by their idempotency key, or by their content.

They are left out before a statement's first attempt. The intent then records which rows remain, so the choice
is never made twice for rows that may have been sent.
"""

import bisect
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from operator import itemgetter

from sidecar import ranges
from sidecar.delivery.batch import Batch, Statement
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.rows import Target
from sidecar.jetstream.errors import Refused
from sidecar.lanes.ids import IdKind, IdLog, IdLogs, body_id, id_of
from sidecar.ranges import Ranges
from sidecar.units import Duration

MAX_KEYS = 2_000_000
"""Of one table. Each takes about 35 bytes of memory."""
RAISE_MAX_IDS = "raise dedupe.max_ids"

_BEGUN = b"begun"

Unpack = Callable[[], Awaitable[Pieces]]
_Span = tuple[int, int]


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
        is_retry = False
        for statement, place in batch.keyed:
            at, request = statement.requests[place]
            if not (statement.rejected and statement.parts[0].number):  # else they go as the valid rows did
                is_retry = _is_repeat(request.key, at, batch.keys, log, window)
            if is_retry:
                statement.retries.add(place)
            else:
                batch.keys[request.key] = at

    async def remember_keys(self, batch: Batch, window: float) -> None:
        """Once each row of the batch is in the table or among the dead letters."""
        if batch.keys:
            log = await self._logs.get(IdKind.KEYS, MAX_KEYS)
            await self._add(log, batch.keys, window, "shorten queue.idempotency_window")

    async def find(self, statement: Statement, unpack: Unpack, target: Target | None) -> Ranges:
        """The pieces to leave out. Without a `target` they are to be dead letters, and only keys count."""
        repeats: Ranges = ()
        if statement.retries:
            spans = (await unpack()).requests
            repeats = ranges.union(spans[place] for place in statement.retries)
        dedupe = target.settings.dedupe if target else None
        if not (dedupe and dedupe.body):
            return repeats
        digests = _digests(statement)
        log = await self._logs.get(IdKind.DEDUPE, dedupe.max_ids)
        if not _has_suspects(log, digests):
            return repeats
        await log.catch_up()
        return ranges.union(repeats, _choose(log, await unpack(), digests, dedupe.window))

    async def remember(self, statement: Statement, unpack: Unpack, target: Target, landed: Ranges) -> None:
        """`landed` names the pieces that the table has taken, and is empty if it took them all."""
        dedupe = target.settings.dedupe
        if not (dedupe and dedupe.body):
            return
        digests = _digests(statement)
        if landed and digests:
            ids = dict(_landed_ids(await unpack(), landed, digests))
        else:
            ids = {digest: statement.requests[place][0] for place, digest in digests.items()}
        if ids:
            log = await self._logs.get(IdKind.DEDUPE, dedupe.max_ids)
            await self._add(log, ids, dedupe.window, RAISE_MAX_IDS, dedupe.max_ids)

    async def _add(
        self, log: IdLog, ids: dict[bytes, float], window: float, remedy: str, most: int = MAX_KEYS
    ) -> None:
        if warning := await store_ids(log, ids, window, most, remedy):
            self._warn(warning, window)


async def store_ids(
    log: IdLog, ids: Mapping[bytes, float], window: float, most: int, remedy: str, token: str = ""
) -> str:
    """Adds ids and forgets old ones. Returns why repeats may land all the same, if they may."""
    newest = max(ids.values())
    try:
        await log.add(ids, token)
        oldest_kept = await log.forget(newest - window, most)
    except Refused as error:
        return f"ids cannot be stored, so later rows may repeat them: {error}"
    if oldest_kept is None:
        return ""
    return f"the window has shortened to {Duration(max(0, newest - oldest_kept))}: {remedy}"


def _is_repeat(some_id: bytes, at: float, chosen: Mapping[bytes, float], log: IdLog, window: float) -> bool:
    """`chosen` has the ids that this batch is to add. One in the log with the very same time is its own."""
    if some_id in chosen:
        return abs(at - chosen[some_id]) < window
    seen = log.last_seen(some_id)
    return seen is not None and 0 < abs(at - seen) < window


def _digests(statement: Statement) -> dict[int, bytes]:
    """By their places, the requests that are known by their content. Their keys have not dropped them."""
    digests, place = {}, 0
    for part in statement.parts:
        header = part.chunk.header
        if not (header.requests or header.replay or header.rejected or statement.row_sizes):
            digests[place] = body_id(header.shape, part.chunk.frame)  # a release up to 0.2.0 stored it
        digests.update((n, each.digest) for n, each in enumerate(header.requests, place) if each.digest)
        place += len(header.requests) or 1
    return {place: digest for place, digest in digests.items() if place not in statement.retries}


def _has_suspects(log: IdLog, digests: dict[int, bytes]) -> bool:
    """Mostly False, which spares decompressing the statement."""
    distinct = set(digests.values())
    return len(distinct) < len(digests) or any(log.last_seen(x) or _is_begun(log, x) for x in distinct)


def _choose(log: IdLog, pieces: Pieces, digests: dict[int, bytes], window: float) -> Iterator[_Span]:
    chosen: dict[bytes, float] = {}
    is_repeat = functools.partial(_is_repeat, chosen=chosen, log=log, window=window)
    for place, digest in digests.items():
        at, (start, stop) = pieces.statement.requests[place][0], pieces.requests[place]
        if is_repeat(digest, at):
            yield start, stop
            continue
        chosen[digest] = at
        if _is_begun(log, digest):
            landed = (n for n in range(start, stop) if is_repeat(_piece_id(pieces, digest, n - start), at))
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


def digest_of_piece(pieces: Pieces, piece: int) -> bytes:
    """For a body or a block that is taken apart: its rows then count as a request with this digest."""
    place = bisect.bisect_right(pieces.requests, piece, key=itemgetter(0)) - 1
    (start, stop), digest = pieces.requests[place], pieces.statement.requests[place][1].digest
    if digest and stop - start > 1:
        return _piece_id(pieces, digest, piece - start)
    return digest


def _piece_id(pieces: Pieces, digest: bytes, number: int) -> bytes:
    """A binary body is one piece at first, and its rows are the pieces once it has been taken apart."""
    label = b"row " if pieces.format.is_binary and pieces.are_rows else b""
    return id_of(b"%s%s%d" % (digest, label, number))
