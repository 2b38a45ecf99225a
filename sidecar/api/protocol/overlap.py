"""Which of the lanes that hold rows a statement touches."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from sidecar.api.protocol import patience
from sidecar.api.protocol.logins import Identity
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.dependencies import Dependencies, ServerFacts, any_names_table
from sidecar.lanes.lane import Lane
from sidecar.model import ClickHouseError, Kind, Table
from sidecar.sql.references import ANYTHING, Match, Reference
from sidecar.sql.statements import Effect, Statement

_READS, _FEEDS = attrgetter("reads"), attrgetter("feeds")


@dataclass
class Overlap:
    touched: set[Lane] = field(default_factory=set)
    """The lanes to flush before the statement."""
    required: set[Lane] = field(default_factory=set)
    """Those among them whose rows it would copy, delete or overtake."""
    suspected: set[Lane] = field(default_factory=set)
    """Those that are included only because of `doubt`."""
    doubt: str = ""
    """Why the statement's tables are not all known."""
    views_may_be_hidden: bool = False
    """Its tables are known, but a view in a database that our login cannot see could fill them."""
    server_is_down: bool = False


class OverlapFinder:
    def __init__(self, facts: ServerFacts) -> None:
        self._facts = facts

    async def find(self, identity: Identity, statement: Statement, held: Collection[Lane]) -> Overlap:
        """ClickHouse is asked only about the lanes that the statement does not name itself."""
        overlap = Overlap()
        for lane in held:
            if any_names_table(statement.names.tables, lane.key.table):
                overlap.touched.add(lane)
                overlap.required.add(lane)

        others = set(held) - overlap.touched
        try:
            if others:
                async with asyncio.timeout(patience.SECONDS):
                    await self._trace(identity.tenant.client, statement, others, overlap)
        except TimeoutError:
            overlap.doubt = "ClickHouse did not say in time which tables it touches"
        except ClickHouseError as error:
            overlap.doubt = "ClickHouse did not say which tables it touches"
            overlap.server_is_down = error.failure.kind is Kind.SERVER

        own = {lane for lane in others if lane.key.tenant == identity.tenant.name}
        if overlap.doubt:
            overlap.suspected = own - overlap.required
            overlap.required |= own
        if overlap.doubt or overlap.views_may_be_hidden:
            # A login that is no tenant's may be an administrator's, who reads every tenant's tables.
            overlap.touched |= own if identity.known else others
        if statement.effect.is_harmless:
            overlap.required.clear()
        return overlap

    async def _trace(self, client: Client, statement: Statement, lanes: set[Lane], overlap: Overlap) -> None:
        """Adds the lanes whose rows flow into a table that the statement reaches."""
        graph = Dependencies(client, self._facts)
        named = await self._facts.tables_of(client, statement.names)
        if not named:
            return
        sources = {lane: Reference.to(lane.key.table) for lane in lanes}
        await graph.tables([*named, *sources.values()])  # One query, after which most walks need no other.

        references = await _reached_by(statement, named, graph)
        # A table that is missing, or hidden from our login, can have a lane all the same.
        reached = await graph.tables(references) | _as_named(references)
        at_stake = reached
        if statement.effect in (Effect.DROP, Effect.RENAME):
            own = await graph.tables(named) | _as_named(named)
            at_stake = {table for table in own if not graph.links(table).is_view}

        await graph.follow(sources.values(), _FEEDS)  # All at once, so that the lanes share their queries.
        for lane, source in sources.items():
            fed = await graph.follow([source], _FEEDS)
            # With ON CLUSTER, a statement can name a table that only the shards have.
            on_shards = _as_named(each for each in fed if each.match is Match.REMOTE)
            filled = {lane.key.table} | on_shards | await graph.tables(fed)
            if filled & at_stake:
                overlap.required.add(lane)
            if lane in overlap.required or filled & reached or _changes_input(statement, filled, graph):
                overlap.touched.add(lane)

        overlap.doubt = await self._doubt(client, references)
        if await graph.tables(references):
            overlap.views_may_be_hidden = not await self._facts.sees_all_of(client, None)

    async def _doubt(self, client: Client, references: set[Reference]) -> str:
        if ANYTHING in references:
            return "the sidecar cannot tell from its text which tables it touches"
        for database in {reference.database for reference in references}:
            if not await self._facts.sees_all_of(client, database):
                return "the sidecar cannot tell until its own login has GRANT SHOW TABLES ON *.*"
        return ""


def _as_named(references: Iterable[Reference]) -> set[Table]:
    """The tables that they spell out, whether or not this server has them."""
    return {reference.table for reference in references if reference.table}


async def _reached_by(statement: Statement, named: set[Reference], graph: Dependencies) -> set[Reference]:
    """All that it reads or changes. An insert also runs its table's views, and so reads what those join."""
    start = set(named)
    if statement.inserts_into:
        start |= await graph.follow([statement.inserts_into], _FEEDS)
        for table in await graph.tables(start - named):
            start |= graph.links(table).consults
    return await graph.follow(start, _READS)


def _changes_input(statement: Statement, filled: set[Table], graph: Dependencies) -> bool:
    """Whether it may change a table that is looked up when these tables take rows, as in a view's join."""
    if statement.effect is Effect.READ:
        return False
    consulted = {reference.table for table in filled for reference in graph.links(table).consults}
    return any(reference.table in consulted for reference in statement.names.tables if reference.table)
