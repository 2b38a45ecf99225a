"""The look that comes before each insert. All the tables that are due share one query."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.pipeline import Node
from sidecar.clickhouse.snapshot import Look, take_look
from sidecar.model import ClickHouseError
from sidecar.tasks import Tasks

MAX_TABLES = 200

_SECONDS_A_TABLE = 0.005
_LONGEST_WAIT_SECONDS = 0.05
"""After a query for several tables, more are likely to be due, so the next waits a little for them."""
_SLOW_SECONDS = 3
"""One table may be what holds up a query, so each asks by itself after this long."""


@dataclass
class _Query:
    pipelines: list[Node] = field(default_factory=list)
    has_begun: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)
    result: Look | ClickHouseError | None = None
    """None if each table must ask by itself."""
    next_may_begin: float = 0


class SharedLooks:
    """Each caller gets the answer to a query that began after it asked."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._latest: dict[object, _Query] = {}

    async def take(self, client: Client, pipeline: Node, with_marks: bool) -> Look:
        """`client` must keep to one replica. Raises `ClickHouseError`."""
        server = (client.url, client.settings.user, client.settings.password, with_marks)
        query = self._latest.get(server)
        if not query or query.has_begun or len(query.pipelines) == MAX_TABLES:
            earlier, query = query, _Query()
            self._latest[server] = query
            self._tasks.spawn(self._run(query, earlier, client, with_marks), "look at tables")
        query.pipelines.append(pipeline)
        await query.done.wait()
        if isinstance(query.result, ClickHouseError):
            raise ClickHouseError(query.result.failure)
        return query.result or await take_look(client, [pipeline], with_marks)

    async def _run(self, query: _Query, earlier: _Query | None, client: Client, with_marks: bool) -> None:
        try:
            if earlier:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                        await earlier.done.wait()
                        await asyncio.sleep(earlier.next_may_begin - time.monotonic())
            query.has_begun = True
            query.next_may_begin = time.monotonic() + _SECONDS_A_TABLE * (len(query.pipelines) - 1)
            query.result = await _ask(client, query.pipelines, with_marks)
        finally:
            query.done.set()


async def _ask(client: Client, pipelines: Sequence[Node], with_marks: bool) -> Look | ClickHouseError | None:
    is_shared = len(pipelines) > 1
    try:
        async with asyncio.timeout(_SLOW_SECONDS if is_shared else None):
            return await take_look(client, pipelines, with_marks)
    except TimeoutError:
        return None
    except ClickHouseError as error:
        if is_shared and error.failure.code:  # it may be the fault of one table
            return None
        return error
