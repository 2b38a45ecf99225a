"""The queue on three nodes of the oldest server, which hides a damaged replica the least well."""

import asyncio
import contextlib
import itertools
import os
import secrets
import signal
from functools import partial

import psutil
import pytest

from sidecar.jetstream.errors import NatsAway, NoAnswer
from sidecar.lanes import stream as streams
from sidecar.lanes.writer import Writer
from sidecar.testing import eventually
from tests.delivery.support import lane_of, order
from tests.e2e.cluster import Cluster
from tests.lanes.support import NO_LOGIN, SETTINGS, KiB, chunk, joined_to, key, noise
from tests.tools import need

WRITES = [noise(KiB, seed) for seed in range(60)]


async def patiently(action):
    """Elections make any request fail now and then."""

    async def attempt():
        with contextlib.suppress(NatsAway):
            return [await action()]

    return (await eventually(attempt))[0]


async def read_all(rows):
    """As delivery does: at a gap, the other replicas are asked."""
    info = await rows.refresh()
    return [found.chunk.data() async for found in rows.read(0, info.state.last_seq, on_gap=rows.find_replica)]


async def test_a_retry_is_in_doubt_while_its_first_try_is_being_replicated(tmp_path, monkeypatch):
    """It must not be told that nothing was stored."""
    cluster = Cluster(tmp_path, need("nats-server-oldest"))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(cluster.stop)
        await cluster.start()
        namespace = await stack.enter_async_context(joined_to(cluster.settings("n")))
        lane = namespace.lane(key())
        writer = Writer(namespace, lane)
        await writer.append([chunk(b"before")], SETTINGS)

        # The refusal lasts only until the followers answer, so a real one is recorded, and then repeated.
        subject, request = f"{lane.rows._base}.{lane.rows.epoch}.1", namespace.connection.request
        refusal = await refusal_in_progress(request, subject, lane.rows.encode(chunk(b"rows")))
        refusals = itertools.repeat(refusal)

        async def refuse(to, *arguments, **options):
            if to == subject and (reply := next(refusals, None)):
                return reply
            return await request(to, *arguments, **options)

        monkeypatch.setattr(namespace.connection, "request", refuse)
        with monkeypatch.context() as patch, pytest.raises(NoAnswer):
            patch.setattr("sidecar.lanes.writer._DOUBT_SECONDS", 0)
            await writer.append([chunk(b"before")], SETTINGS)

        refusals = iter([refusal])
        await writer.append([chunk(b"after")], SETTINGS)
        assert (await read_all(lane.rows)).count(b"after") == 1


async def refusal_in_progress(request, subject, write):
    """Sends each write twice at once, until the second arrives before the first is replicated."""

    async def send_twice():
        headers = {"Nats-Msg-Id": secrets.token_hex(8)}
        replies = await asyncio.gather(*(request(subject, write.messages[0], headers) for _ in range(2)))
        return next((reply for reply in replies if b'"err_code":10158' in reply[0].data), None)

    return await patiently(lambda: eventually(send_twice))


async def test_a_damaged_replica_costs_nothing(tmp_path, monkeypatch):
    """Not as a follower, nor as a leader that takes new writes. No gap is confirmed while a node is away."""
    cluster = Cluster(tmp_path, need("nats-server-oldest"))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(cluster.stop)
        await cluster.start()
        namespace = await stack.enter_async_context(joined_to(cluster.settings("n")))
        lane = namespace.lane(key())
        rows, writer = lane.rows, Writer(namespace, lane)
        for data in WRITES:
            await writer.append([chunk(data)], SETTINGS)
        await patiently(lambda: rows._elect("n2"))

        async def search():
            with pytest.raises(NatsAway) as failure:
                await rows.find_replica(10**6, 10**6 + 1)
            return "bring n1 back" in str(failure.value)

        await cluster.kill("n1")
        with monkeypatch.context() as patch:
            patch.setattr(streams, "_ELECTION_SECONDS", 1)
            await eventually(search)
        for block in tmp_path.glob("n1/jetstream/$G/streams/*/msgs/*.blk"):
            os.truncate(block, block.stat().st_size // 2)
        await cluster.start()

        for _ in range(10):
            assert await patiently(lambda: read_all(rows)) == WRITES
        await patiently(lambda: rows._elect("n1"))
        assert rows.info.state.messages < len(WRITES)
        await writer.append([chunk(b"new")], SETTINGS)
        for _ in range(10):
            assert await patiently(lambda: read_all(rows)) == [*WRITES, b"new"]


async def test_a_lane_whose_only_server_is_down(start_sidecar, database, tmp_path):
    """It is shown as unavailable and holds up a drain, also on a sidecar that starts meanwhile."""
    cluster = Cluster(tmp_path, need("nats-server-oldest"))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(cluster.stop)
        await cluster.start()
        settings = NO_LOGIN | cluster.settings("n") | {"replicas": 1}
        first = await start_sidecar(nats=settings)
        stack.push_async_callback(first.stop)
        jetstream = first.app.context.namespace.jetstream
        bucket = (await jetstream.info("KV_sidecar_n")).cluster.leader
        for table in (f"t{number}" for number in range(100)):  # until one is placed apart from the bucket
            await database.create(table)
            await order(first, "pause", table=table)
            if (server := (await lane_of(first, table).rows.refresh()).cluster.leader) != bucket:
                break
        await first.ingest(table, [{"n": 1}])
        await cluster.kill(server)
        stack.push_async_callback((second := await start_sidecar(nats=settings)).stop)

        async def holding(sidecar):
            reply = await sidecar.ops("POST", "drain", timeout=0)
            assert reply.status != 200
            return [(lane["table"], lane["stuck"]) for lane in reply.json.get("tables", ())]

        for sidecar in (first, second):
            await eventually(partial(holding, sidecar), [(f"{database.name}.{table}", "unavailable")])


@pytest.mark.parametrize("oldest", [True, False], ids=["it takes the copy", "it is replaced"])
async def test_a_damaged_leader_of_the_bucket_loses_no_record(nats_server, tmp_path, oldest):
    """Neither for a sidecar that knew the records nor for one that starts later. A deleted one stays so."""
    cluster = Cluster(
        tmp_path, need("nats-server-oldest") if oldest else psutil.Process(nats_server.pid).exe()
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(cluster.stop)
        await cluster.start()
        first = await stack.enter_async_context(joined_to(cluster.settings("n")))
        keys, jetstream = [f"lane.{number}.test" for number in range(4)], first.jetstream
        for value in ("old", "new"):
            for name in keys:
                await first.state.put(name, f"{value} {name}")
                await first.state.get(name, str)
        folder = tmp_path / "n1/jetstream/$G/streams/KV_sidecar_n/msgs"
        while not (folder / "2.blk").exists():  # NATS itself makes up for a cut in the last block
            await first.state.put(f"lane.{(filler := os.urandom(400 * KiB).hex())[:8]}.filler", filler)

        async def leads(server):
            group = (await jetstream.info("KV_sidecar_n")).cluster
            if group.leader == server:
                return True
            if any(peer.name == server and peer.current for peer in group.replicas):
                await jetstream.elect("KV_sidecar_n", server)
            raise NatsAway("it is being elected")

        await patiently(lambda: leads("n2"))
        if not oldest:  # After a kill, a newer server fills the hole from its Raft log.
            cluster._nodes["n1"].signal(signal.SIGTERM)
            await cluster._nodes["n1"].wait()
        await cluster.kill("n1")
        os.truncate(folder / "1.blk", (folder / "1.blk").read_bytes().index(b"old lane.2"))
        await cluster.start()
        await patiently(lambda: leads("n1"))
        at_leader = [await patiently(partial(first.state._get, name)) for name in keys]
        assert not any(found and b"new" in found.data for found in at_leader)

        second = await stack.enter_async_context(joined_to(cluster.settings("n")))
        for name, namespace in zip(keys, (first, second) * 2, strict=True):
            value, revision = await patiently(partial(namespace.state.get, name, str))
            assert value == f"new {name}"
            await patiently(partial(namespace.state.put, name, "newer", revision))
        await patiently(lambda: leads("n2"))
        await first.state.delete(keys[0])
        assert [(await second.state.get(name, str))[0] for name in keys] == [None, *["newer"] * 3]
