"""Runs a program through sidecars and directly, and names each reply and table that differs."""

import contextlib
import secrets
from collections import Counter

from tests.api.protocol.support import fate
from tests.differential.rig import Comparison, holding_sidecar
from tests.shards import sharded_database

_SETTINGS = {"distributed_foreground_insert": 1}
_STATEMENT_SETTINGS = _SETTINGS | {"final": 1, "mutations_sync": 2, "max_threads": 1}
_TABLES = (
    "SELECT name FROM system.tables WHERE database = currentDatabase() AND name NOT LIKE '.%' "
    "AND (engine LIKE '%MergeTree' OR engine = 'MaterializedView') ORDER BY name"
)


class ProgramRig:
    """`sections` are laid over the sidecars' settings."""

    def __init__(self, engine, nats_server, **sections):
        self._engine = engine
        self._nats = nats_server
        self._sections = sections

    async def play(self, program):
        name = f"program_{secrets.token_hex(4)}"
        async with contextlib.AsyncExitStack() as stack:
            buffered, direct = [
                (await stack.enter_async_context(sharded_database([self._engine], f"{name}_{role}"))).local
                for role in ("buffered", "direct")
            ]
            nats = None if program.sidecars == "embedded" else self._nats
            sections = {"batch": {"max_wait": program.max_wait}} | self._sections
            sidecars = [
                await stack.enter_async_context(holding_sidecar(buffered, nats, **sections))
                for _ in range(2 if program.sidecars == "two" else 1)
            ]
            return await _compare(program, sidecars, buffered, direct)


async def _compare(program, sidecars, buffered, direct):
    counts = Counter()
    for at, request in enumerate(program.requests):
        sidecar = sidecars[at % len(sidecars)]
        expected = _outcome(await _send(sidecar, direct.url, direct, request))
        if request.kind == "insert" and isinstance(expected, int):
            # Through the sidecar its rows would be held for the table's repair, as docs/clients.md says.
            return Comparison([], counts + Counter({"programs cut short": 1}))

        if request.ingests_into:
            reply = await sidecar.post(request.ingests_into, request.rows)
            got = b"" if reply.status == 200 else reply.body
        else:
            reply = await _send(sidecar, sidecar.url, buffered, request)
            got = _outcome(reply)
        if got != expected:
            problem = f"{request}\n  gave {got!r} through the sidecar, and {expected!r} directly"
            return Comparison([problem, reply.body.decode()[:500]], counts)
        counts["refused both ways" if isinstance(got, int) else request.kind] += 1

    for sidecar in sidecars:
        counts["met held rows"] += int(await sidecar.metric("sidecar_statement_flushes_total"))
    return Comparison(await _differences_at_end(sidecars[0], buffered, direct), counts)


async def _differences_at_end(sidecar, buffered, direct):
    """The tables are read around the sidecar, once it has delivered all that it holds."""
    drain = await sidecar.ops("POST", "drain", timeout=60)
    if not drain.json["drained"]:
        return [f"rows are left: {drain.json['tables']}"]
    got, expected = await _contents(buffered), await _contents(direct)
    return [f"{table} lacks {row}" for table, row in (expected - got).elements()] + [
        f"{table} has instead {row}" for table, row in (got - expected).elements()
    ]


async def _contents(database):
    names = [row["name"] for row in await database.query(_TABLES)]
    selects = [f"SELECT '{name}' AS name, toString((n, k, v)) AS row FROM {name}" for name in names]
    rows = await database.query(" UNION ALL ".join(selects), final=1) if names else []
    return Counter((row["name"], row["row"]) for row in rows)


async def _send(client, url, database, request):
    settings = _SETTINGS if request.kind == "insert" else _STATEMENT_SETTINGS
    return await client.request("POST", url, params=settings | {"database": database.name}, data=request.sql)


def _outcome(reply):
    """The code of its error, or else its body."""
    code = fate(reply)
    return code if isinstance(code, int) else reply.body
