"""Adds a column when a row is refused for an unknown key, and replays the row."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from cachetools import FIFOCache

from sidecar.plugin import ClickHouse, DeadLetter, DeadLetters, Host, Selection, Table, hookimpl, quote_string

from . import plan
from .settings import Settings

__all__ = ["Plugin", "Settings"]

_MAX_REPLAYS = 3
"""Of one letter. A replica that lags the ALTER can refuse it again, but that must not go on for ever."""
_RETRY_SECONDS = 2
_MAX_IDS = 500
"""An order to replay is stored, so it names more letters than this by their range."""


class Plugin:
    Settings = Settings

    @hookimpl
    async def setup(self, host: Host) -> None:
        self._host = host
        self._settings: Settings = host.settings
        self._added = host.counter("columns_added", "Columns that add-columns has added", ("table",))
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._replays: FIFOCache[str, int] = FIFOCache(50_000)
        self._logged: FIFOCache[tuple[str, ...], bool] = FIFOCache(1000)

    @hookimpl
    async def on_dead_letter(self, event: DeadLetters) -> None:
        """Safe to repeat: after a crash between the two steps, it finds the columns there and replays."""
        clickhouse, table = self._host.clickhouse(event.tenant), Table.parse(event.table, "")
        if table not in (Table.parse(name, clickhouse.database) for name in self._settings.tables):
            return
        if letters := list(filter(plan.may_lack_a_column, event.letters)):
            async with self._locks[event.table]:  # tenants can share a table, and so its limit
                mended = await self._add_columns(event.tenant, clickhouse, table, letters)
            await self._replay(event, mended)

    async def _add_columns(
        self, tenant: str, clickhouse: ClickHouse, table: Table, letters: Sequence[DeadLetter]
    ) -> Sequence[DeadLetter]:
        """Returns the letters that now have a column for each key."""
        settings, database, name = self._settings, quote_string(table.database), quote_string(table.name)
        existing = [column.name for column in await self._host.columns(tenant, str(table))]
        [facts] = await clickhouse.query(
            f"SELECT (SELECT any(engine) FROM system.tables WHERE database = {database} AND name = {name}) "
            f"AS engine, groupArrayIf(name, comment = {quote_string(plan.COMMENT)}) AS added "
            f"FROM system.columns WHERE database = {database} AND table = {name}"
        )
        additions = await asyncio.to_thread(plan.plan, letters, existing, facts["added"], settings)
        for problem in list(additions.problems)[:10]:
            self._warn_once("no column is added", table, problem=problem)
        if additions.columns:
            sql = plan.statement(table, additions.columns, settings.cluster)
            if problem := plan.obstacle(facts["engine"], clickhouse.replicas, settings.cluster):
                self._warn_once("no column is added", table, problem=problem, sql=sql)
                return ()
            if settings.dry_run:
                self._warn_once("would add columns, but this is a dry run", table, sql=sql)
            else:
                self._host.log.info("adding columns", tenant=tenant, table=str(table), sql=sql)
                await clickhouse.query(sql)
                self._added.labels(str(table)).inc(len(additions.columns))
        return () if settings.dry_run else additions.letters

    async def _replay(self, event: DeadLetters, letters: Sequence[DeadLetter]) -> None:
        fresh = [letter for letter in letters if self._replays.get(letter.id, 0) < _MAX_REPLAYS]
        if len(fresh) < len(letters):
            problem = "rows are still refused for a key that has a column: see `sidecar dlq list`"
            self._warn_once("no longer replaying", Table.parse(event.table, ""), problem=problem)
        if any(letter.id in self._replays for letter in fresh):
            await asyncio.sleep(_RETRY_SECONDS)
        for reason in {letter.reason for letter in fresh}:
            chosen = [letter for letter in fresh if letter.reason == reason]
            await self._host.replay(
                Selection(
                    tenant=event.tenant,
                    table=event.table,
                    reason=reason,
                    ids=frozenset(letter.id for letter in chosen) if len(chosen) <= _MAX_IDS else None,
                    after=chosen[0].position[:-1],
                    before=chosen[-1].position + "~",
                )
            )
        for letter in fresh:
            self._replays[letter.id] = self._replays.get(letter.id, 0) + 1

    def _warn_once(self, message: str, table: Table, **facts: str) -> None:
        if (key := (str(table), message, facts.get("problem") or facts["sql"])) not in self._logged:
            self._logged[key] = True
            self._host.log.warning(message, table=str(table), **facts)
