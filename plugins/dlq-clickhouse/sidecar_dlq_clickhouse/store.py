"""The `Store` that keeps dead letters in the table."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sidecar.plugin import (
    ClickHouse,
    ClickHouseError,
    DeadLetter,
    Host,
    LetterGroup,
    Selection,
    UserError,
    codes,
    quote_table,
)

from . import rows
from .conditions import between, matching, naming
from .manager import TableManager, is_detached

# These override the login's profile. A write is acknowledged only once two replicas have all of it. A read
# is never cut short, and fails on a replica that lags. Tables that are not replicated ignore the quorum.
_WRITE = {
    "async_insert": 0,
    "insert_deduplicate": 1,
    "insert_quorum": 2,
    "insert_quorum_parallel": 0,
    "insert_keeper_max_retries": 3,  # by default an insert goes on for minutes after it has timed out
    "input_format_allow_errors_num": 0,
    "input_format_allow_errors_ratio": 0,
    "date_time_input_format": "basic",
}
_READ = {
    "select_sequential_consistency": 1,
    "use_query_cache": 0,
    "output_format_json_named_tuples_as_objects": 0,
    "apply_deleted_mask": 1,
    "read_overflow_mode": "throw",
    "result_overflow_mode": "throw",
    "timeout_overflow_mode": "throw",
    "group_by_overflow_mode": "throw",
}
_DELETE = {"lightweight_deletes_sync": 2}

_UNUSABLE = (codes.ACCESS_DENIED, codes.UNKNOWN_IDENTIFIER)

_TTL_RETRY_SECONDS = 30
_TTL_TRIES = 10


class TableStore:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._manager = TableManager(host)
        self._insert_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._state_lock = asyncio.Lock()
        self._in_doubt: defaultdict[tuple[str, str], dict[str, list[DeadLetter]]] = defaultdict(dict)
        """By tenant and table, and then by token: the letters of inserts that may yet be carried out."""

    async def add(self, tenant: str, table: str, letters: Sequence[DeadLetter]) -> None:
        """Returns once ClickHouse has acknowledged one copy of each.

        Letters that the table has are left out, so that nothing depends on its deduplication log. The token
        is for an earlier attempt that is still running.
        """
        clickhouse = self._host.clickhouse(tenant)
        existing = await self._manager.prepare(tenant, clickhouse)
        await self._note_filled(tenant)
        name, positions = self._name(tenant), [letter.position for letter in letters]
        where = (
            f"{matching(Selection(tenant=tenant, table=table))} AND {between(min(positions), max(positions))}"
        )
        with self._watching_grants(tenant):
            # ClickHouse refuses a quorum insert while another is under way.
            async with self._insert_locks[tenant] if existing.is_replicated else contextlib.nullcontext():
                found = await clickhouse.query(f"SELECT position FROM {name} WHERE {where}", _READ)
                held = {row["position"] for row in found}
                self._forget_landed(tenant, table, held)
                labels = await self._manager.has_labels(clickhouse)
                bodies = rows.encode(
                    (x for x in letters if x.position not in held), self._host.namespace, labels
                )
                while body := await asyncio.to_thread(lambda: next(bodies, None)):
                    await self._insert(tenant, table, body, labels)

    async def page(self, selection: Selection, limit: int, max_bytes: int) -> Sequence[DeadLetter]:
        source, labels = await self._source(selection)
        # The page's end is found first, so that no more payloads than fit are ever sorted or sent.
        sizes = f"SELECT position, length(payload) AS size FROM {source} ORDER BY position LIMIT {limit}"
        totals = f"SELECT position, sum(size) OVER (ORDER BY position) AS total FROM ({sizes})"
        ends = f"SELECT min(position) AS first, maxIf(position, total <= {max_bytes}) AS last FROM ({totals})"
        while True:
            found = await self._read(selection.tenant, ends)
            if not found or not (first := found[0]["first"]):
                return []
            stretch = between(first, found[0]["last"] or first)
            groups = await self._read(selection.tenant, rows.select(f"{source} AND {stretch}", labels))
            if groups:  # or they were resolved in between
                return rows.decode(groups)[:limit]

    async def count(self, selection: Selection) -> Mapping[str, int]:
        letters = (
            "SELECT DISTINCT tenant, target_table, position, rows "
            f"FROM {self._name(selection.tenant)} WHERE {matching(selection)}"
        )
        found = await self._read(
            selection.tenant,
            f"SELECT target_table, sum(toUInt64(rows)) AS total FROM ({letters}) GROUP BY target_table",
        )
        return {row["target_table"]: int(row["total"]) for row in found}

    async def groups(self, selection: Selection) -> Sequence[LetterGroup]:
        found = await self._read(selection.tenant, rows.select_groups(*await self._source(selection)))
        return await asyncio.to_thread(rows.decode_groups, found)

    async def resolve(self, tenant: str, table: str, positions: Sequence[str]) -> None:
        await self._cancel_late_inserts(tenant, table, set(positions))
        for named in naming(positions):
            source = (
                f"{self._name(tenant)} WHERE {matching(Selection(tenant=tenant, table=table))} AND {named}"
            )
            # Each DELETE is a mutation, which retries should not pile up.
            if await self._read(tenant, f"SELECT 1 FROM {source} LIMIT 1"):
                with self._watching_grants(tenant):
                    await self._host.clickhouse(tenant).query(f"DELETE FROM {source}", _DELETE)

    async def apply_ttl(self) -> None:
        """Brings the setting to the tables that have been filled, without waiting for their next letter.

        It gives up after a few tries, so that it cannot keep ClickHouse awake. The next letter then does it.
        """
        waiting = set(await self._filled())
        for _ in range(_TTL_TRIES):
            for tenant in sorted(waiting):
                # A server that is away is delivery's to report, and a tenant that is gone needs nothing.
                with contextlib.suppress(ClickHouseError):
                    with contextlib.suppress(UserError):
                        await self._manager.apply_ttl(tenant, self._host.clickhouse(tenant))
                    waiting.remove(tenant)
            if not waiting:
                return
            await asyncio.sleep(_TTL_RETRY_SECONDS)

    async def _insert(self, tenant: str, table: str, body: rows.InsertBody, labels: bool) -> None:
        in_doubt = self._in_doubt[tenant, table]
        was_in_doubt = body.token in in_doubt
        in_doubt.setdefault(body.token, body.letters)
        statement = f"INSERT INTO {self._name(tenant)} {rows.insert_clauses(labels)}"
        try:
            await _insert_with_quorum(self._host.clickhouse(tenant), statement, body)
        except ClickHouseError as error:
            if error.failure.code in (*_UNUSABLE, *codes.MISSING) or (
                error.failure.refused and not was_in_doubt
            ):
                in_doubt.pop(body.token, None)
            raise
        in_doubt.pop(body.token, None)

    async def _cancel_late_inserts(self, tenant: str, table: str, positions: set[str]) -> None:
        """An insert that has timed out could bring a letter back after its replay, to be replayed again.

        So its token is used up first, on one letter that is about to be deleted.
        """
        for token, letters in list(self._in_doubt[tenant, table].items()):
            doomed = [letter for letter in letters if letter.position in positions]
            if doomed:
                (body,) = rows.encode(doomed[:1], self._host.namespace, labels=False)
                await self._insert(tenant, table, body._replace(token=token), labels=False)

    def _forget_landed(self, tenant: str, table: str, held: set[str]) -> None:
        in_doubt = self._in_doubt[tenant, table]
        for token, letters in list(in_doubt.items()):
            if all(letter.position in held for letter in letters):
                del in_doubt[token]

    async def _source(self, selection: Selection) -> tuple[str, bool]:
        """The table with its WHERE, and whether it has the optional columns."""
        labels = await self._manager.has_labels(self._host.clickhouse(selection.tenant))
        return f"{self._name(selection.tenant)} WHERE {matching(selection, labels)}", labels

    async def _read(self, tenant: str, sql: str) -> list[dict[str, Any]]:
        """A failed query counts as empty only if the table cannot hold letters of ours; else it raises."""
        try:
            return await self._host.clickhouse(tenant).query(sql, _READ)
        except ClickHouseError as error:
            if await self._may_hide_letters(tenant, error.failure.code):
                raise
            return []

    async def _may_hide_letters(self, tenant: str, code: int) -> bool:
        if code not in (*_UNUSABLE, *codes.MISSING):
            return True
        if (await self._filled()).get(tenant) != self._name(tenant):
            return False
        clickhouse = self._host.clickhouse(tenant)
        # A table that one server lacks may be on the others.
        return (
            code in _UNUSABLE
            or clickhouse.replicas > 1
            or await is_detached(clickhouse, self._manager.table(clickhouse))
        )

    async def _filled(self) -> dict[str, str]:
        """By tenant, the table that this namespace has put letters in."""
        return dict(await self._host.recall() or {})

    async def _note_filled(self, tenant: str) -> None:
        async with self._state_lock:
            if (filled := await self._filled()).get(tenant) != self._name(tenant):
                await self._host.remember(filled | {tenant: self._name(tenant)})

    @contextlib.contextmanager
    def _watching_grants(self, tenant: str) -> Iterator[None]:
        """After a write is denied, the next hand-over checks the grants again and logs the remedy."""
        try:
            yield
        except ClickHouseError as error:
            if error.failure.code == codes.ACCESS_DENIED:
                self._manager.check_again(tenant)
            raise

    def _name(self, tenant: str) -> str:
        return quote_table(self._manager.table(self._host.clickhouse(tenant)))


async def _insert_with_quorum(clickhouse: ClickHouse, statement: str, body: rows.InsertBody) -> None:
    """With one replica, `insert_quorum = 'auto'` would wait for ever, and block all later inserts."""
    settings = _WRITE | {"insert_deduplication_token": body.token}
    try:
        await clickhouse.insert(statement, body.gzipped, settings, "gzip")
    except ClickHouseError as error:
        has_one_replica = "less than requested quorum (2/1)" in error.failure.message
        if not (error.failure.code == codes.TOO_FEW_LIVE_REPLICAS and has_one_replica):
            raise
        await clickhouse.insert(statement, body.gzipped, settings | {"insert_quorum": 0}, "gzip")
