"""The servers of a benchmark run, and one measurement against each kind."""

import asyncio
import contextlib
import itertools
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

from sidecar.embedded import EmbeddedClickHouse
from sidecar.testing import Database, SidecarClient, eventually
from sidecar.testing.ports import Port
from tests.bench import rows
from tests.e2e.process import SidecarProcess
from tests.servers import Process
from tests.tools import ROOT

PROTOCOL = "/?query=INSERT%20INTO%20{}%20FORMAT%20JSONEachRow"
INGEST = "/v1/ingest?table={}"


class Load(NamedTuple):
    rows_each: int
    connections: int


SINGLE, BULK = Load(1, 64), Load(1000, 8)


class Rig:
    def __init__(self, directory, seconds, sink_port):
        self.seconds = seconds
        self.peak_rss = 0
        self._directory = directory
        self._numbers = itertools.count()
        self._sink_port = sink_port
        self._ports = Port(), Port(), Port(), Port()
        self._exit = contextlib.AsyncExitStack()

    async def __aenter__(self):
        engine = EmbeddedClickHouse(self._directory / "clickhouse")
        await engine.start()
        self._exit.push_async_callback(engine.stop)
        self.engine, self.http = Database(engine.url, "default"), SidecarClient()
        self._exit.push_async_callback(self.engine.close)
        self._exit.push_async_callback(self.http.close)
        await self.new_table("events")
        self.bare_url = await self._standin("bare", self._ports[0].number)
        self.least_url = await self._standin("least", self._ports[2].number)
        self.sink_url = await self._standin("sink", self._sink_port or self._ports[1].number, engine.url)
        self.void_url = await self._standin("void", self._ports[3].number, engine.url)
        for load, count in ((SINGLE, 20_000), (BULK, 64)):
            self._file(load).write_bytes(
                b"".join(body + b"\n" for body in rows.bodies(count, load.rows_each))
            )
        return self

    async def __aexit__(self, *exception):
        await self._exit.aclose()

    async def new_table(self, name):
        """Afresh, so that no measurement pays for the merges of the one before."""
        await self.engine.query(f"DROP TABLE IF EXISTS {name} SYNC")
        await self.engine.create(name, rows.COLUMNS, clauses=rows.CLAUSES)

    @contextlib.asynccontextmanager
    async def sidecar(self, url, **sections):
        """With default settings and plugins, on embedded NATS."""
        directory = self._directory / f"sidecar-{next(self._numbers)}"
        async with SidecarProcess(directory, base={}, clickhouse={"url": url}, **sections) as sidecar:
            yield sidecar
            self.peak_rss = max(self.peak_rss, sidecar.peak_rss)
        shutil.rmtree(directory)

    async def wrk(self, url, load, seconds=None):
        """The rows that were acknowledged, and the seconds that it took."""
        script = Path(__file__).with_name("load.lua")
        options = [
            "-t1",
            f"-c{load.connections}",
            f"-d{seconds or self.seconds}s",
            "--timeout",
            "30s",
            "-s",
            script,
        ]
        process = await asyncio.create_subprocess_exec(
            "wrk", *options, url, "--", self._file(load), stdout=-1
        )
        answered, microseconds, _ = re.search(
            rb"RESULT (\d+) (\d+) (\d+)", (await process.communicate())[0]
        ).groups()
        return int(answered) * load.rows_each, int(microseconds) / 1e6

    async def rate(self, url, load, delivered=None, flush=None):
        """Rows a second. With `delivered`, only rows that arrived count. The time of `flush` counts too."""
        before = await delivered() if delivered else 0
        count, seconds = await self.wrk(url, load)
        if flush:
            started = time.monotonic()
            await flush()
            seconds += time.monotonic() - started
        if delivered:
            count = min(count, await (delivered() if flush else self._settled(delivered)) - before)
        return count / seconds

    async def warmed(self, sidecar, entrance, load, delivered, flush=None):
        """A function that measures this sidecar once."""
        url = sidecar.url + entrance.format("events")
        await self.wrk(url, load, 1)  # the lane is made, and its table described
        flush = flush or (lambda: drain(sidecar))
        await flush()
        return lambda: self.rate(url, load, delivered, flush)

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

    def _file(self, load):
        return self._directory / f"bodies-{load.rows_each}"

    async def _standin(self, kind, port, *arguments):
        command = [sys.executable, "-m", "tests.bench.standins", kind, port, *arguments]
        process = Process(command, self._directory / f"{kind}.log", os.environ | {"PYTHONPATH": str(ROOT)})
        self._exit.push_async_callback(process.kill)

        async def answers():
            with contextlib.suppress(OSError):
                return await self.http.request("GET", f"http://127.0.0.1:{port}/rows")

        await eventually(answers)
        return f"http://127.0.0.1:{port}"


async def drain(sidecar):
    reply = await sidecar.ops("POST", "drain", timeout=280)
    assert reply.status == 200, reply.body
