"""What an operator would see during the run: each sidecar's status, and each process's memory."""

import asyncio
import contextlib
import re
import time

import aiohttp
import psutil

from tests.chaos.world import STALLED_AFTER
from tests.e2e.process import _peak_rss

MEMORY_LIMIT = 300e6
"""For each process, so that a sidecar and a NATS server together stay within the chart's 600 MB."""
STUCK_SECONDS = 4 * STALLED_AFTER
"""Above the sidecar's own limit, since a search for bad rows makes progress that no total shows."""


class StatusJudge:
    """Judges what one sidecar says of the lanes. No row is destroyed, so any report of a loss is false."""

    def __init__(self, name, count):
        self._name, self._count = name, count
        self._waiting = {}
        """By table: its totals, since when rows have waited at those totals, and since when it is also ok."""

    def see(self, lanes, now):
        """`lanes` is empty if the sidecar gave no status, which is not an `ok`."""
        before, self._waiting = self._waiting, {}
        for lane in lanes:
            table, totals = lane["table"], (lane["delivered_total"], lane["dead_lettered_total"])
            if lane["state"] == "lost" or lane["loss"] or lane["lost_rows_total"]:
                self._count.note("false loss", f"{table}: {lane['loss']}")
            if not lane["backlog_rows"]:
                continue
            old_totals, since, ok_since = before.get(table, (None, now, now))
            since, ok_since = (since, ok_since) if totals == old_totals else (now, now)
            self._waiting[table] = totals, since, ok_since if lane["state"] == "ok" else now
            said = f"{table} at {time.strftime('%X')}: {lane['state']}, {lane['last_error']}"
            self._count.longest_wait = max(self._count.longest_wait, (now - since, said))
            if lane["state"] == "ok" and now - ok_since > STUCK_SECONDS:
                self._count.note("stuck while ok", f"{table} on {self._name}, after {totals[0]} rows")


class StatusWatch:
    def __init__(self, world, count):
        self._world, self._count = world, count
        self._judges = {name: StatusJudge(name, count) for name in world.sidecars}
        self._parked = {}
        """By process: a counter dies with it."""

    async def run(self):
        async def keep_looking(name):
            while True:
                await self.look(name)
                await asyncio.sleep(1)

        await asyncio.gather(*map(keep_looking, self._judges))

    async def look(self, name):
        self._measure_memory(name)
        sidecar, lanes = self._world.sidecars[name], ()
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(5):
                lanes = (await sidecar.ops("GET", "status")).json.get("tables", ())
                if any(lane["state"] == "parked" for lane in lanes):
                    pid, parked = sidecar.pid, await sidecar.metric("sidecar_rows_parked_total")
                    self._parked[pid] = max(int(parked), self._parked.get(pid, 0))
                    self._count.rows["parked on the way, at least"] = sum(self._parked.values())
        self._judges[name].see(lanes, time.monotonic())

    def read_logs(self):
        for name, sidecar in self._world.sidecars.items():
            for line in sidecar.output.splitlines():
                if "Traceback (most recent call last)" in line:
                    self._count.note("traceback", f"{name}: {line[:100]} … {line[-400:]}")
                elif re.search("were lost|have been lost|has lost(?! Keeper)", line):
                    self._count.note("false loss", f"{name}: {line[:400]}")

    def _measure_memory(self, name):
        sidecar, peaks = self._world.sidecars[name], self._count.peak_memory
        with contextlib.suppress(psutil.Error, OSError, TypeError):  # it has just been killed
            servers = self._world.cluster.pids if self._world.cluster else {"NATS": sidecar.nats_pid}
            workers = {"worker": worker.pid} if (worker := self._world.worker) else {}
            for process, pid in {name: sidecar.pid, **servers, **workers}.items():
                # What nats-server makes of its own damaged files is reported, but is not the sidecar's doing.
                is_damaged = self._world.cluster and process == self._world.cluster.damaged
                key = "a damaged node" if is_damaged else process
                peaks[key] = max(peaks.get(key, 0), _peak_rss(pid))
                if peaks[key] > MEMORY_LIMIT and not is_damaged:
                    self._count.note("too much memory", process)
