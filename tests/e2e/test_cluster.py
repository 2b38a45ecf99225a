"""Three sidecar processes on a three-node NATS cluster, some of them killed."""

import asyncio
import contextlib
import itertools

import aiohttp
import psutil
import pytest

from sidecar.lanes.members import choose
from sidecar.lanes.stream import lane_id
from sidecar.model import LaneKey, Table
from sidecar.testing import eventually
from sidecar.testing.proxy import writes_rows
from tests.e2e.cluster import Cluster


@pytest.fixture
async def cluster(nats_server, tmp_path):
    made = Cluster(tmp_path, psutil.Process(nats_server.pid).exe())
    try:
        await made.start()
        yield made
    finally:
        await made.stop()


@pytest.fixture
async def sidecars(cluster, start_process, database, proxy):
    """By name."""
    settings = {"nats": cluster.settings(database.name), "clickhouse": {"url": proxy.url}}
    started = await asyncio.gather(*(start_process(**settings) for _ in range(3)))
    return {sidecar.settings["server"]["name"]: sidecar for sidecar in started}


class ClusterLoad:
    """Numbered rows. A request is repeated under its key, at each sidecar in turn, until it gets a 200."""

    def __init__(self, sidecars, tables):
        self.sent = dict.fromkeys(tables, 0)
        self._sidecars = itertools.cycle(sidecars)
        self._stopping = False
        self._writers = [asyncio.create_task(self._write(table)) for table in tables]

    async def flows(self):
        """Returns once every table has had some more requests answered."""
        before = dict(self.sent)
        await eventually(lambda: all(self.sent[table] >= rows + 100 for table, rows in before.items()))

    async def stop(self):
        self._stopping = True
        await asyncio.wait_for(asyncio.gather(*self._writers), 60)

    async def _write(self, table):
        while not self._stopping:
            rows = [{"n": self.sent[table] + n} for n in range(10)]
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(20):
                    reply = await next(self._sidecars).post(table, rows, headers={"Idempotency-Key": "rows"})
                assert reply.status in (200, 503), reply.body
                self.sent[table] += 10 * (reply.status == 200)
            await asyncio.sleep(0.02)


async def workers(sidecar):
    lanes = (await sidecar.ops("GET", "status")).json.get("tables", ())
    return {lane["table"].partition(".")[2]: lane["worker"] for lane in lanes}


async def worker_of(sidecar, table, *, among):
    async def settled():
        return name if (name := (await workers(sidecar)).get(table)) in among else None

    return await eventually(settled)


async def test_leader_and_sidecar_killed_under_load(cluster, sidecars, database, proxy):
    """With a stream's leader and its lane's sidecar both killed under load, no row is lost or repeated."""
    tables = ["a", "b", "c", "d"]
    for table in tables:
        await database.create(table)
    load = ClusterLoad(sidecars.values(), tables)
    await load.flows()
    streams = await cluster.streams(database.name)
    assert {stream["config"]["num_replicas"] for stream in streams} == {3}
    (leader,) = (
        stream["cluster"]["leader"]
        for stream in streams
        if {"table": "a", "pool": "queue"}.items() <= stream["config"]["metadata"].items()
    )
    victim = sidecars.pop(await worker_of(sidecars["sidecar-1"], "a", among=sidecars))

    proxy.lose_replies(8)
    await eventually(lambda: proxy.lost)
    await asyncio.gather(cluster.kill(leader), victim.kill())
    await load.flows()
    await asyncio.gather(cluster.start(), victim.start())
    await load.flows()
    await load.stop()

    for table in tables:
        await eventually(lambda table=table: victim.field(table, "backlog_rows"), 0)
        assert await database.column(table) == list(range(load.sent[table]))


async def test_frozen_and_killed_sidecars_are_taken_over(cluster, sidecars, database, proxy):
    """A lane is taken over with no new request, also in mid-insert. A sidecar that thaws repeats nothing."""
    await database.create("t")
    await sidecars["sidecar-1"].ingest("t", [{"n": 0}], wait=True)
    # Just after the start, a sidecar that has not seen the others yet may hold the lane for a moment.
    lane = lane_id(database.name, LaneKey("default", Table(database.name, "t")))
    name = choose(await cluster.members(database.name), lane).name

    async def strand(n):
        """Returns the sidecar that is in the middle of inserting row `n`, and the others."""
        await worker_of(sidecars[name], "t", among=[name])
        proxy.hang(writes_rows)
        seen = len(proxy.requests)
        await sidecars[name].ingest("t", [{"n": n}])
        await eventually(lambda: any(map(writes_rows, proxy.requests[seen:])))
        return sidecars[name], {other: sidecars[other] for other in sidecars if other != name}

    frozen, others = await strand(1)
    frozen.freeze()
    proxy.release()
    witness = next(iter(others.values()))
    await worker_of(witness, "t", among=others)
    await witness.ingest("t", [{"n": 2}], wait=True)
    frozen.thaw()
    await eventually(frozen.probe, 200)
    await frozen.ingest("t", [{"n": 3}], wait=True)
    assert await database.column("t") == [0, 1, 2, 3]

    killed, _ = await strand(4)  # once its lane has returned to it
    await killed.kill()
    await proxy.stop()  # that insert never reaches ClickHouse
    proxy.release()
    await proxy.start()
    await eventually(lambda: database.column("t"), [0, 1, 2, 3, 4])
