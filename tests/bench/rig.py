"""The servers of a benchmark run, and one measurement against them."""

import asyncio
import collections
import contextlib
import functools
import itertools
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from sidecar.testing import Database, OwnEngine, SidecarClient
from tests.bench import loads, rows
from tests.e2e.process import SidecarProcess
from tests.tools import ROOT

_FROM_FOLDERS = (
    "import os, runpy, sys; sys.path[:0] = {0!r}; os.environ['PYTHONPATH'] = os.pathsep.join({0!r}); "
    "runpy.run_module('sidecar', run_name='__main__')"
)
_WRITTEN = (
    "SELECT (SELECT toInt32(sum(total_rows)) FROM system.tables "
    "WHERE database = 'default' AND match(name, '^(events|windowed)')) AS rows, "
    "toInt32(sum(value)) AS parts FROM system.events WHERE event = 'MergeTreeDataWriterBlocks'"
)


class Sample(NamedTuple):
    """One measurement under load."""

    rate: float
    """Rows a second."""
    p50: float
    p99: float
    """In milliseconds."""
    parts: float
    """How many ClickHouse has made a second."""
    clickhouse_cpu: float
    cpu: float
    nats_cpu: float
    """In microseconds a request. `cpu` is that of the sidecar's processes and its NATS together."""


async def drain(sidecar):
    reply = await sidecar.ops("POST", "drain", timeout=120)
    assert reply.status == 200, reply.body


def processes(sidecar):
    """Its own, and its embedded NATS."""
    return [main := psutil.Process(sidecar.pid), *main.children(recursive=True)]


def peak_memory(process):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


def _cpu_seconds(*pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


class Rig:
    def __init__(self, directory, options):
        self.peaks = collections.Counter()
        """The most memory that one process of each kind has had under load, in bytes."""
        self.ways = collections.defaultdict(list)
        """The samples of each load and way to insert."""
        self._directory = directory
        self._options = options
        self._numbers = itertools.count()
        self._files = {}
        self._exit = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self._server = OwnEngine(self._directory / "clickhouse", binary=self._options.clickhouse)
        await self._server.start()
        self._exit.push_async_callback(self._server.stop)
        self.engine, self.http = Database(self._server.url, "default"), SidecarClient()
        self._exit.push_async_callback(self.engine.close)
        self._exit.push_async_callback(self.http.close)
        self.version = (await self.engine.query("SELECT version() AS version"))[0]["version"]
        await self.new_table("events")
        await self.new_table(loads.WINDOWED, deduplicates=True)
        await self.engine.query(f"CREATE TABLE discarded ({rows.COLUMNS}) ENGINE = Null")
        return self

    async def __aexit__(self, *exception):
        await self._exit.aclose()

    async def new_table(self, name, *, deduplicates=False):
        await self.engine.query(f"DROP TABLE IF EXISTS {name} SYNC")
        await self.engine.create(name, rows.COLUMNS, clauses=rows.CLAUSES, deduplicates=deduplicates)

    @contextlib.asynccontextmanager
    async def sidecar(self, url="", *, earlier=False, counted=True, **sections):
        """With default settings and plugins, on embedded NATS. `earlier` runs the commit to compare with."""
        directory = self._directory / f"sidecar-{next(self._numbers)}"
        server = {"ops_token": "bench", "workers": 1 if earlier else self._options.workers}
        sections["server"] = server | sections.get("server", {})
        if earlier:
            sections["launcher"] = ("-c", _FROM_FOLDERS.format(self._earlier_source))
        clickhouse = {"url": url or self.engine.url}
        async with SidecarProcess(directory, base={}, clickhouse=clickhouse, **sections) as sidecar:
            yield sidecar
            for process in processes(sidecar) if counted and not earlier else ():
                kind = "NATS" if process.pid == sidecar.nats_pid else "sidecar"
                self.peaks[kind] = max(self.peaks[kind], peak_memory(process))
        shutil.rmtree(directory)

    @functools.cached_property
    def _earlier_source(self):
        folder = self._directory / "earlier"
        folder.mkdir()
        archive = subprocess.check_output(["git", "archive", self._options.against], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return [str(path) for path in (folder, *folder.glob("plugins/*"))]

    async def wrk(self, url, load, seconds):
        """The rows that were acknowledged, the seconds that it took, and the p50 and p99 in milliseconds."""
        if load not in self._files:
            self._files[load] = self._directory / f"requests-{next(self._numbers)}"
            requests = await loads.requests(load, self.engine.url)
            self._files[load].write_bytes(b"".join(b"%d\n%s" % (len(each), each) for each in requests))
        options = f"-t1 -c{load.connections} -d{seconds}s --timeout 30s".split()
        script, first_number = Path(__file__).with_name("load.lua"), str(next(self._numbers) * 10**7)
        process = await asyncio.create_subprocess_exec(
            "wrk", *options, "-s", script, url, "--", self._files[load], first_number, stdout=subprocess.PIPE
        )
        result = re.search(rb"RESULT (.*)", (await process.communicate())[0])
        answered, refused, microseconds, p50, p99 = map(int, result[1].split())
        if refused:
            print(f"{refused} of {answered} requests were refused, and do not count", file=sys.stderr)
        return (answered - refused) * load.rows_each, microseconds / 1e6, p50 / 1e3, p99 / 1e3

    async def sample(self, load, sidecar=None, flush=drain):
        """Through the sidecar, or else directly. Only rows in parts count, and so does the last flush."""
        before, cpu_before = await self.written(), self.cpu_used(sidecar)
        url = sidecar.url if sidecar else self.engine.url
        count, seconds, p50, p99 = await self.wrk(url, load, self._options.seconds)
        started = time.monotonic()
        await (flush(sidecar) if sidecar else self.engine.query("SYSTEM FLUSH ASYNC INSERT QUEUE"))
        seconds += time.monotonic() - started
        cpu = [after - before for before, after in zip(cpu_before, self.cpu_used(sidecar), strict=True)]
        after = await self.written()
        count = min(count, after["rows"] - before["rows"])
        assert count, "no row was delivered"
        await self._empty(load)
        parts, requests = after["parts"] - before["parts"], count / load.rows_each
        return Sample(count / seconds, p50, p99, parts / seconds, *(used / requests * 1e6 for used in cpu))

    async def warmed(self, sidecar, load, flush=drain):
        """A function that takes one sample of this sidecar, whose lanes have been made and have grown."""
        for _ in range(1 + (load.tables > 1)):
            await self.wrk(sidecar.url, load, 1)
            await flush(sidecar)
        await self._empty(load)
        return lambda: self.sample(load, sidecar, flush)

    async def written(self):
        """The rows in the tables, and the parts that all inserts have made."""
        return (await self.engine.query(_WRITTEN))[0]

    async def _empty(self, load):
        """So that no measurement pays for the merges of the one before."""
        for table in loads.table_names(load):
            await self.engine.query(f"TRUNCATE TABLE {table}")

    def cpu_used(self, sidecar):
        """Seconds so far: of ClickHouse, of the sidecar with its NATS, and of that NATS alone."""
        if not sidecar:
            return _cpu_seconds(self._server.pid), 0, 0
        own = [process.pid for process in processes(sidecar)]
        return _cpu_seconds(self._server.pid), _cpu_seconds(*own), _cpu_seconds(sidecar.nats_pid)
