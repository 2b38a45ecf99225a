"""Plays a case through a sidecar and directly, and names what differs.

It allows the differences that docs/clients.md lists under "What differs", the dead letters and windows of
docs/migrations.md, and no others.
"""

import asyncio
import contextlib
import secrets
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

import nats

from sidecar.plugin_host import discovery
from sidecar.settings.load import merge
from sidecar.testing import RunningSidecar
from sidecar.testing.sidecars import QUICK
from tests.differential.changes import Alter, look, threats
from tests.differential.inserts import InsertRequest
from tests.differential.run import Run
from tests.shards import sharded_database


@dataclass
class Comparison:
    differences: list[str]
    counts: Counter
    """How much the case exercised."""


class DifferentialRig:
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
            sidecar = await stack.enter_async_context(holding_sidecar(copies[0].local, self._nats))
            run = Run(sidecar, *(copy.local for copy in copies))
            await look(sidecar, run.buffered)

            answers = []
            for step, run.schema in case.timeline():
                answers.append(await step.through_sidecar(run))
            differences = await self._deliver(sidecar)
            run.letters = await sidecar.dead_letters()
            for at, (step, run.schema) in enumerate(case.timeline()):
                run.threats, run.near_change = threats(case.steps, at)
                differences += await step.directly(run, answers[at])

            counts = _counts(case, run, answers)
            if not run.comparable:
                return Comparison([], counts)
            differences = differences or run.letter_differences() + await _compare(
                case, run, *copies[:2], counts
            )
            return Comparison(differences, counts)

    async def _deliver(self, sidecar):
        await sidecar.reload(batch={"max_wait": "1ms"}, tables={"allowed": {"batch": {"max_wait": "1h"}}})
        started = time.monotonic()
        while (status := await sidecar.status("t")).get("backlog_rows"):
            patience = self._patience if status["state"] == "backoff" else 120
            if time.monotonic() - started > patience:
                return [f"the table stalled: {status}"]
            await asyncio.sleep(0.02)
        return []


@contextlib.asynccontextmanager
async def holding_sidecar(database, nats_server, **sections):
    """It holds its rows until they are asked for, so that they merge, and leaves nothing behind.

    Without `nats_server`, it runs its own.
    """
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sidecar-differential-"))
        settings = {
            "server": {"drain_timeout": "0s", "data_dir": folder},
            "batch": {"max_wait": "1h"},
            "clickhouse": {"url": database.url, "database": database.name},
            "plugins": {"disabled": discovery.defaults()},
        }
        if nats_server:
            login = {"user": nats_server.user, "password": nats_server.password}
            settings["nats"] = {"url": nats_server.url, "namespace": database.name, **login}
            stack.push_async_callback(_delete_streams, nats_server.url, login, database.name)
        sidecar = RunningSidecar(merge(merge(QUICK, settings), sections), {}, None)
        stack.push_async_callback(sidecar.close)
        stack.push_async_callback(sidecar.stop)
        await sidecar.start()
        yield sidecar


async def _delete_streams(url, login, namespace):
    async with await nats.connect(url, **login) as connection:
        for stream in await connection.jsm().streams_info():
            if namespace in stream.config.name:
                await connection.jsm().delete_stream(stream.config.name)


def _counts(case, run, answers):
    return Counter(
        {
            "requests": sum(isinstance(step, InsertRequest) for step in case.steps),
            "buffered": answers.count("buffered"),
            "changes": sum(isinstance(step, Alter) for step in case.steps),
            "letters": len(run.letters),
            "schema_changed": sum(letter["reason"] == "schema_changed" for letter in run.letters),
            "not compared": int(not run.comparable),
        }
    )


async def _compare(case, run, buffered, direct, counts):
    differences, schema = [], case.last_schema
    for target in schema.targets:
        if target.engine == "Null":
            continue
        query = target.contents(schema.fields, without=run.either_way)
        got, expected = [
            Counter(row["row"] for row in await copy.query(query)) for copy in (buffered, direct)
        ]
        counts["rows"] += expected.total()
        for word, rows in ("lacks", expected - got), ("has instead", got - expected):
            differences += [f"{target.name} {word} {row}" for row in sorted(rows.elements())]
    return differences
