"""One stress run: ten tables draw a trouble each, while ten healthy ones are written to and watched."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from dataclasses import dataclass, field

import aiohttp
import psutil

from sidecar.tasks import cancel
from sidecar.testing import eventually, running
from sidecar.testing.proxy import Proxy, writes_rows
from tests.disks import cap_memory
from tests.e2e.process import SidecarProcess
from tests.stress.troubles import COLUMNS, TROUBLES, body
from tests.tools import ROOT

FORMATS = ("JSONEachRow", "CSV", "TSV", "Values", "RowBinary", "Native", "Parquet", "ArrowStream")
HEALTHY = {f"healthy_{name}": name for name in FORMATS} | {"healthy_dedupe": "", "healthy_plugin": ""}
"""Each table's format on `/`. The last two get JSON on /v1/ingest, and the very last gets 2 MB at a time."""
_HEALTHY_SETTINGS = {"healthy_dedupe": {"dedupe": {"key": "n"}}, "healthy_plugin": {"plugins": ["plain"]}}
_ROWS = 2
_PAUSE_SECONDS = 0.5
_SETTLE_SECONDS = 280
_ENTRY_POINTS = "[sidecar.plugins]\nplain = tests.stress.plugins:Plain\nasync = tests.stress.plugins:Async\n"


@dataclass
class Outcome:
    troubles: list[str]
    refusals: list[tuple[str, int, bytes]] = field(default_factory=list)
    """Of requests for healthy tables."""
    delays: list[float] = field(default_factory=list)
    """For each of the others, the seconds from its 200 until its rows were seen in the table."""
    peak_memory: int = 0
    """Of the sidecar's processes and its NATS together."""

    @property
    def p99(self):
        return sorted(self.delays)[math.ceil(0.99 * len(self.delays)) - 1]

    def __str__(self):
        kinds = ", ".join(f"{self.troubles.count(kind)} {kind}" for kind in dict.fromkeys(self.troubles))
        return (
            f"{len(self.refusals)} refused, {len(self.delays)} landed, p99 {self.p99:.1f} s, "
            f"{self.peak_memory / 1e6:.0f} MB, beside {kinds}"
        )


def draw(seed, tables=10):
    """Three kinds or more, since what harms other tables is several of one kind."""
    dice = random.Random(seed)
    kinds = dice.sample(list(TROUBLES), dice.randint(3, 5))
    return sorted([*kinds, *dice.choices(kinds, k=tables - len(kinds))], key=list(TROUBLES).index)


async def run(directory, database, troubles, *, workers=1, requests=6, **sections):
    """Each healthy table gets `requests` after all the troubles have begun, and more until then.

    The troubles never end. Raises `AssertionError` if a healthy table's rows do not land all the same.
    """
    troubled = {f"{kind}_{number}": TROUBLES[kind] for number, kind in enumerate(troubles)}
    for table in (*HEALTHY, *troubled):
        await database.create(table, COLUMNS)
    outcome, to_begin = Outcome(list(troubles)), set(troubled)
    async with contextlib.AsyncExitStack() as stack:
        proxy = await stack.enter_async_context(running(Proxy(database.url)))
        proxy.hang(
            lambda sent: writes_rows(sent) and b"inserts_hang" in sent.query.encode() + sent.text[:200]
        )
        tables = _HEALTHY_SETTINGS | {table: trouble.settings for table, trouble in troubled.items()}
        sidecar = SidecarProcess(
            directory,
            launcher=_launcher_with_plugins(directory),
            base={"clickhouse": {"url": proxy.url, "database": database.name}, "tables": tables},
            server={"workers": workers},
            **sections,
        )
        await stack.enter_async_context(sidecar)
        cap_memory(sidecar.pid)
        await eventually(lambda: len(sidecar.events("a worker is taking inserts")), workers - 1)

        healthy = _HealthyTables(sidecar, database, outcome)
        background = [asyncio.create_task(healthy.watch()), asyncio.create_task(_measure(sidecar, outcome))]
        for table, trouble in troubled.items():
            load = trouble.load(sidecar, table, lambda table=table: to_begin.discard(table))
            background.append(asyncio.create_task(load))
        stack.push_async_callback(cancel, *background)

        def have_begun():
            for task in background:
                assert not task.done() or task.result() is None
            return not to_begin

        async with asyncio.timeout(_SETTLE_SECONDS + 2 * requests):
            await asyncio.gather(*(healthy.write(table, requests, have_begun) for table in HEALTHY))
        await eventually(lambda: have_begun() and healthy.unseen(), {}, timeout=_SETTLE_SECONDS)
        await healthy.check_counts()
        assert "Traceback" not in sidecar.output, sidecar.output
    return outcome


class _HealthyTables:
    def __init__(self, sidecar, database, outcome):
        self._sidecar, self._database, self._outcome = sidecar, database, outcome
        self._answered = {table: {} for table in HEALTHY}
        """By table, for each request that is not seen yet: its highest `n`, and the time of its 200."""
        self._rows = dict.fromkeys(HEALTHY, 0)

    def unseen(self):
        return {table: len(requests) for table, requests in self._answered.items() if requests}

    async def write(self, table, requests, have_begun):
        for number in itertools.count(1):
            requests -= have_begun()
            if requests < 0:
                return
            first = number * 10**6
            reply, rows = await self._send(table, first)
            if reply.status == 200:
                self._answered[table][first + _ROWS - 1] = time.monotonic()
                self._rows[table] += rows
            else:
                self._outcome.refusals.append((table, reply.status, reply.body))
            await asyncio.sleep(_PAUSE_SECONDS)

    async def watch(self):
        newest = "SELECT _table AS name, max(n) AS n FROM merge(currentDatabase(), '^healthy_') GROUP BY name"
        while True:
            for row in await self._database.query(newest):
                answered = self._answered[row["name"]]
                for last in [last for last in answered if last <= row["n"]]:
                    self._outcome.delays.append(time.monotonic() - answered.pop(last))
            await asyncio.sleep(0.2)

    async def check_counts(self):
        assert {table: await self._database.count(table) for table in HEALTHY} == self._rows

    async def _send(self, table, first):
        sidecar, form = self._sidecar, HEALTHY[table]
        if not form:
            data = body(2) if table == "healthy_plugin" else b""
            data += b"".join(b'{"n":%d}\n' % n for n in range(first, first + _ROWS))
            return await sidecar.post(table, data), data.count(b"\n")
        rows = f"SELECT {first} + number AS n, 's' AS s FROM numbers({_ROWS}) FORMAT {form}"
        async with aiohttp.request("POST", self._database.url, data=rows, raise_for_status=True) as written:
            data = await written.read()
        insert = {"query": f"INSERT INTO {self._database.name}.{table} (n, s) FORMAT {form}"}
        return await sidecar.request("POST", sidecar.url, params=insert, data=data), _ROWS


async def _measure(sidecar, outcome):
    main = psutil.Process(sidecar.pid)
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = sum(process.memory_info().rss for process in (main, *main.children()))
            outcome.peak_memory = max(outcome.peak_memory, memory)
        await asyncio.sleep(0.1)


def _launcher_with_plugins(directory):
    """Workers load only installed plugins, so ours get the files of an installation."""
    installed = directory / "site" / "stress_plugins-1.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: stress-plugins\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(_ENTRY_POINTS)
    folders = [str(installed.parent), str(ROOT)]
    return "-c", f"import sys; sys.path += {folders!r}; from sidecar.cli import main; main()"
