"""The servers of a benchmark run, and one measurement against each kind."""

import asyncio
import collections
import contextlib
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from sidecar.embedded import EmbeddedClickHouse, EmbeddedNats
from sidecar.testing import Database, SidecarClient, eventually
from sidecar.testing.ports import Port
from tests.bench import loads, rows
from tests.e2e.process import SidecarProcess
from tests.servers import Process
from tests.tools import ROOT

_FROM_FOLDERS = (
    "import os, runpy, sys; sys.path[:0] = {0!r}; os.environ['PYTHONPATH'] = os.pathsep.join({0!r}); "
    "runpy.run_module('sidecar', run_name='__main__')"
)


class Sample(NamedTuple):
    """One measurement under load."""

    rate: float
    """Rows a second."""
    p50: float
    p99: float
    """In milliseconds."""
    cpu: float | None
    """Microseconds a row, of the sidecar's processes and its NATS."""
    nats_cpu: float | None
    """The part of that which is NATS's."""


async def drain(sidecar):
    reply = await sidecar.ops("POST", "drain", timeout=120)
    assert reply.status == 200, reply.body


def processes(sidecar):
    """Its own, and its embedded NATS."""
    return [main := psutil.Process(sidecar.pid), *main.children(recursive=True)]


def cpu_seconds(sidecar):
    """Of all its processes, and of its NATS."""
    used = {process.pid: sum(process.cpu_times()[:2]) for process in processes(sidecar)}
    return sum(used.values()), used[sidecar.nats_pid]


def peak_memory(process):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


class Rig:
    def __init__(self, directory, options):
        self.peaks = collections.Counter()
        """The most memory that one process of each kind has had under load, in bytes."""
        self._directory = directory
        self._options = options
        self._numbers = itertools.count()
        self._files = {}
        self._ports = Port(), Port()
        self._exit = contextlib.AsyncExitStack()

    async def __aenter__(self):
        engine = EmbeddedClickHouse(self._directory / "clickhouse")
        await engine.start()
        self._exit.push_async_callback(engine.stop)
        self.engine, self.http = Database(engine.url, "default"), SidecarClient()
        self._exit.push_async_callback(self.engine.close)
        self._exit.push_async_callback(self.http.close)
        await self.new_table("events")
        self.sink_url = await self._sink("counts", self._options.sink_port or self._ports[0].number)
        self.void_url = await self._sink("forgets", self._ports[1].number)
        return self

    async def __aexit__(self, *exception):
        await self._exit.aclose()

    async def new_table(self, name):
        """Afresh, so that no measurement pays for the merges of the one before."""
        await self.engine.query(f"DROP TABLE IF EXISTS {name} SYNC")
        await self.engine.create(name, rows.COLUMNS, clauses=rows.CLAUSES)

    @contextlib.asynccontextmanager
    async def sidecar(self, url, *, earlier=False, counted=True, **sections):
        """With default settings and plugins, on embedded NATS. `earlier` runs the commit to compare with."""
        directory = self._directory / f"sidecar-{next(self._numbers)}"
        if earlier:
            sections["launcher"] = ("-c", _FROM_FOLDERS.format(self._earlier_source))
        elif self._options.workers > 1:
            sections["server"] = {"workers": self._options.workers}
        async with SidecarProcess(directory, base={}, clickhouse={"url": url}, **sections) as sidecar:
            yield sidecar
            for process in processes(sidecar) if counted and not earlier else ():
                kind = "NATS" if process.pid == sidecar.nats_pid else "sidecar"
                self.peaks[kind] = max(self.peaks[kind], peak_memory(process))
        shutil.rmtree(directory)

    @contextlib.asynccontextmanager
    async def floor(self, load, *, stores):
        """A function that takes one sample of `floor.py`."""

        async def sample():
            count, seconds, p50, p99 = await self.wrk(url, load, self._options.seconds)
            return Sample(count / seconds, p50, p99, None, None)

        async with contextlib.AsyncExitStack() as stack:
            nats, port = EmbeddedNats(self._directory / f"nats-{next(self._numbers)}"), Port()
            await nats.start()
            stack.push_async_callback(nats.stop)
            login = [nats.url.replace("//", f"//{nats.user}:{nats.password}@")] if stores else []
            url = await self._serve(stack, port.number, "floor", port.number, *login)
            await sample()  # the streams are made
            yield sample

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

    async def sample(self, url, load, delivered, sidecar=None, flush=None):
        """Only rows that were delivered count, and so does the time of the sidecar's `flush`."""
        before, cpu = await delivered(), sidecar and cpu_seconds(sidecar)
        count, seconds, p50, p99 = await self.wrk(url, load, self._options.seconds * load.patience)
        if sidecar:
            started = time.monotonic()
            await flush(sidecar)
            seconds += time.monotonic() - started
            cpu = [after - before for before, after in zip(cpu, cpu_seconds(sidecar), strict=True)]
        count = min(count, await (delivered() if sidecar else self._settled(delivered)) - before)
        assert count, "no row was delivered"
        return Sample(
            count / seconds, p50, p99, *([used / count * 1e6 for used in cpu] if cpu else (None, None))
        )

    async def warmed(self, sidecar, load, delivered, flush=drain):
        """A function that takes one sample of this sidecar."""
        for _ in range(1 + 2 * (load.tables > 1)):  # the lanes are made, and their tables described
            await self.wrk(sidecar.url, load, 1)
            await flush(sidecar)
        return lambda: self.sample(sidecar.url, load, delivered, sidecar, flush)

    async def destination(self, into_sink):
        """A URL to deliver to, and a function that counts the rows that have arrived there."""
        if into_sink:
            return self.sink_url, self.sunk
        await self.new_table("events")
        return self.engine.url, self.inserted

    async def sunk(self):
        return int((await self.http.request("GET", f"{self.sink_url}/rows")).body)

    async def inserted(self):
        return await self.engine.count("events")

    async def _settled(self, delivered):
        """A peer cannot be told to flush, and is not charged for the wait."""
        seen = -1
        while seen != (seen := await delivered()):  # noqa: ASYNC110
            await asyncio.sleep(1.2)
        return seen

    async def _sink(self, kind, port):
        return await self._serve(self._exit, port, "sink", kind, port, self.engine.url)

    async def _serve(self, stack, port, module, *arguments):
        command = [sys.executable, "-m", f"tests.bench.{module}", *arguments]
        process = Process(command, self._directory / f"{port}.log", os.environ | {"PYTHONPATH": str(ROOT)})
        stack.push_async_callback(process.kill)

        async def answers():
            with contextlib.suppress(OSError):
                return await self.http.request("GET", f"http://127.0.0.1:{port}/rows")

        await eventually(answers)
        return f"http://127.0.0.1:{port}"
