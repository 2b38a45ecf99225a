"""Plays a case through a sidecar and directly, and names what differs.

It allows the differences that docs/clients.md lists under "What differs", and no others.
"""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field

import nats

from sidecar.plugin_host import discovery
from sidecar.testing import Database, RunningSidecar
from sidecar.testing.sidecars import QUICK
from tests.differential.tables import Schema
from tests.shards import sharded_database


@dataclass
class Run:
    """What the steps of one case work with, and what they learn."""

    schema: Schema
    sidecar: RunningSidecar
    buffered: Database
    """Written through the sidecar."""
    direct: Database
    scratch: Database
    """Where it is tried out which rows ClickHouse refuses."""
    letters: list[dict] = field(default_factory=list)
    bad_rows: set[str] = field(default_factory=set)
    """The `n` of each; or of the first row, where a whole request is one dead letter."""
    in_order: bool = True
    """Whether the sidecar promises to keep the order of these rows."""
    comparable: bool = True

    @property
    def url(self):
        return self.direct.url


@dataclass
class Outcome:
    differences: list[str]
    counts: Counter
    """How much the case exercised."""


class Rig:
    """`patience` is for how many seconds a table may fail before it counts as stalled."""

    def __init__(self, engines, nats_server, patience=60):
        self._engines = engines
        self._nats = nats_server
        self._patience = patience

    async def play(self, case):
        name = f"case_{secrets.token_hex(4)}"
        async with contextlib.AsyncExitStack() as stack:
            engines = self._engines if case.schema.sharded else self._engines[:1]
            copies = [
                await stack.enter_async_context(sharded_database(engines, f"{name}_{role}"))
                for role in ("buffered", "direct", "scratch")
            ]
            for statement in case.schema.statements():
                await asyncio.gather(*(copy.query(statement) for copy in copies))
            sidecar = await stack.enter_async_context(self._sidecar(copies[0].local))
            run = Run(case.schema, sidecar, *(copy.local for copy in copies))

            answers = [await step.through_sidecar(run) for step in case.steps]
            differences = await self._deliver(sidecar)
            run.schema, run.letters = case.schema, await sidecar.dead_letters()
            for step, answer in zip(case.steps, answers, strict=True):
                differences += await step.directly(run, answer)

            counts = Counter(
                requests=len(answers), buffered=answers.count("buffered"), letters=len(run.letters)
            )
            run.in_order &= (
                len({step.but(rows=(), style=0, wrapping=0).describe(run.schema) for step in case.steps}) == 1
            )
            counts["not compared"] += not run.comparable
            if run.comparable and not differences:
                differences += _unexpected_letters(run)
                differences += await _compare(run, *copies[:2], counts)
            return Outcome(differences, counts)

    @contextlib.asynccontextmanager
    async def _sidecar(self, database):
        """It holds all rows until `_deliver`, so that they merge, and leaves nothing in NATS."""
        login = {"user": self._nats.user, "password": self._nats.password}
        settings = QUICK | {
            "batch": {"max_wait": "1h"},
            "clickhouse": {"url": database.url, "database": database.name},
            "nats": {"url": self._nats.url, "namespace": database.name, **login},
            "plugins": {"disabled": discovery.defaults()},
        }
        sidecar = RunningSidecar(settings, {}, None)
        try:
            await sidecar.start(server={"drain_timeout": "0s"})
            yield sidecar
        finally:
            await sidecar.stop()
            await sidecar.close()
            async with await nats.connect(self._nats.url, **login) as connection:
                for stream in await connection.jsm().streams_info():
                    if database.name in stream.config.name:
                        await connection.jsm().delete_stream(stream.config.name)

    async def _deliver(self, sidecar):
        await sidecar.reload(batch={"max_wait": "1ms"})
        started = time.monotonic()
        while (status := await sidecar.status("t")).get("backlog_rows"):
            patience = self._patience if status["state"] == "backoff" else 120
            if time.monotonic() - started > patience:
                return [f"the table stalled: {status}"]
            await asyncio.sleep(0.02)
        return []


def _unexpected_letters(run):
    """Each bad row has one dead letter, but for a retry's, and there are no others."""
    payloads = {letter.get("payload_base64") or letter["payload"] for letter in run.letters}
    if len(payloads) == len(run.bad_rows):
        return []
    found = [(letter["payload"], letter["error"][:120]) for letter in run.letters]
    return [f"the bad rows are {sorted(run.bad_rows)}, and the dead letters are {found}"]


async def _compare(run, buffered, direct, counts):
    differences = []
    for target in run.schema.targets:
        if target.engine == "Null" or (not run.in_order and target.engine == "Unversioned"):
            continue
        query = target.contents(run.schema.fields)
        got, expected = [
            Counter(row["row"] for row in await copy.query(query)) for copy in (buffered, direct)
        ]
        counts["rows"] += expected.total()
        for word, rows in ("lacks", expected - got), ("has instead", got - expected):
            differences += [f"{target.name} {word} {row}" for row in sorted(rows.elements())]
    return differences
