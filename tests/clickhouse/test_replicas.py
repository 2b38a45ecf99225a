"""Tables that really replicate, on two whole servers."""

import pytest
from sidecar_dlq_clickhouse import schema

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import describe
from sidecar.model import ClickHouseError, Table
from sidecar.settings.types import ClickHouseSettings
from sidecar.testing import Proxy, eventually, running
from tests.replicas import replicated_engine


class Balancer(Proxy):
    """Sends a request to the first replica, unless `goes_to_second` accepts it."""

    def __init__(self, first, second):
        super().__init__(first)
        self.goes_to_second = lambda request: False
        self._other = Proxy(second)

    async def start(self):
        await self._other.start()
        await super().start()

    async def stop(self):
        await super().stop()
        await self._other.stop()

    async def _forward(self, request):
        if self.goes_to_second(request):
            return await self._other._forward(request)
        return await super()._forward(request)


async def test_a_batch_whose_reply_was_lost_is_not_repeated_on_the_next_replica(start_sidecar, replicas):
    await replicas.create("t")
    async with running(Proxy(replicas.first.url)) as proxy:
        urls = [proxy.url, replicas.second.url]
        sidecar = await start_sidecar(clickhouse={"url": urls, "database": replicas.name})
        proxy.lose_replies()
        await sidecar.ingest("t", [{"n": 1}, {"n": 2}], wait=True)
    assert proxy.lost == 1
    assert await replicas.column("t") == [1, 2]


async def test_a_listed_replica_that_lacks_the_table_is_passed_over(start_sidecar, replicas):
    """At both entrances, as while a new replica is being set up. A typo is still refused."""
    await replicas.second.create("t")
    urls = [replica.url for replica in replicas]
    sidecar = await start_sidecar(clickhouse={"url": urls, "database": replicas.name})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    await sidecar.restart()
    reply = await sidecar.request("POST", sidecar.url, data=f"INSERT INTO {replicas.name}.t VALUES (2)")
    assert reply.status == 200
    await eventually(lambda: replicas.second.column("t"), [1, 2])
    assert (await sidecar.post("typo", [{"n": 3}])).status == 404


@pytest.fixture
async def look(replicas):
    """Describes the table t on these replicas, given what is known of it."""

    async def describe_on(*servers, known=None):
        client = Client(ClickHouseSettings(tuple(server.url for server in servers)))
        try:
            definition, _ = await describe(client, Table(replicas.name, "t"), known)
            return definition
        finally:
            await client.close()

    return describe_on


def names(definition):
    return [column.name for column in definition.columns]


@pytest.mark.parametrize("change", ["ADD COLUMN x UInt8", "DROP COLUMN s", "RENAME COLUMN s TO x"])
async def test_a_replica_that_lags_an_alter_is_not_believed(replicas, look, change):
    """A listed one is passed over, and it is believed again once it has caught up."""
    first, second = replicas
    await replicas.create("t", "n UInt64, s Tuple(a UInt8, b Enum('x y' = 1))")
    await second.query("SYSTEM STOP REPLICATION QUEUES t")
    await first.query(f"ALTER TABLE t {change}", alter_sync=1)
    newer = await look(first)
    with pytest.raises(ClickHouseError, match="has not applied the last ALTER"):
        await look(second, known=newer)
    assert (await look(second, first, known=newer)).columns == newer.columns
    await second.query("SYSTEM START REPLICATION QUEUES t")
    await second.query("SYSTEM SYNC REPLICA t")
    assert (await look(second, known=newer)).columns == newer.columns


async def test_rows_wait_for_a_replica_that_has_their_new_column(start_sidecar, replicas):
    """Behind a balancer, the look and the insert can each reach the replica that lags. No row is blamed."""
    first, second = replicas
    await replicas.create("t")
    await second.query("SYSTEM STOP REPLICATION QUEUES t")
    await first.query("ALTER TABLE t ADD COLUMN x UInt8", alter_sync=1)
    async with running(Balancer(first.url, second.url)) as balancer:
        sidecar = await start_sidecar(
            clickhouse={"url": balancer.url, "database": replicas.name},
            dead_letters={"statement_grace": "0s"},
        )
        await sidecar.ingest("t", [{"n": 0, "x": 7}], wait=True)
        for n, misleads in enumerate((lambda request: True, lambda request: "query" in request.query), 1):
            balancer.goes_to_second = misleads
            await sidecar.ingest("t", [{"n": n, "x": 7}])
            await eventually(lambda: sidecar.field("t", "state"), "backoff")
            assert "has not applied the last ALTER" in await sidecar.field("t", "last_error")
            balancer.goes_to_second = lambda request: False
            await eventually(lambda: sidecar.field("t", "delivered_total"), n + 1)
            await eventually(lambda: sidecar.field("t", "state"), "ok")
        assert await sidecar.dead_letters() == []
    assert await first.column("t", "(n, x)") == [[0, 7], [1, 7], [2, 7]]


async def test_a_change_that_is_undone_is_believed_on_any_replica(replicas, look):
    await replicas.create("t")
    await replicas.first.query("ALTER TABLE t ADD COLUMN x UInt8", alter_sync=2)
    known = await look(replicas.first)
    await replicas.first.query("ALTER TABLE t DROP COLUMN x", alter_sync=2)
    assert names(await look(replicas.second, known=known)) == ["n"]


async def test_a_table_that_is_created_again_is_believed(replicas, look):
    """It has the same path in Keeper, where its ALTERs are counted from 0 again."""
    await replicas.create("t")
    await replicas.first.query("ALTER TABLE t ADD COLUMN x UInt8", alter_sync=2)
    known = await look(replicas.first)
    for replica in replicas:
        await replica.query("DROP TABLE t SYNC")
    await replicas.create("t")
    assert names(await look(replicas.second, replicas.first, known=known)) == ["n"]


@pytest.mark.parametrize("copies", [1, 2])
async def test_dead_letters_reach_a_replicated_table(start_sidecar, replicas, copies):
    """Each is on every replica before it leaves NATS, and a table with one replica waits for no other."""
    await replicas.create("t")
    holders, table = list(replicas)[:copies], "sidecar_dead_letters"
    columns = ", ".join(f"{name} {kind}" for name, kind in schema.COLUMNS.items())
    for replica in holders:
        engine = replicated_engine(replicas.name, table)
        await replica.query(f"CREATE TABLE {table} ({columns}) ENGINE = {engine} ORDER BY position")
    sidecar = await start_sidecar(
        clickhouse={"url": replicas.first.url, "database": replicas.name},
        plugins={"enabled": ["dlq-clickhouse"]},
    )
    for sent, bad in enumerate("xy", 1):
        await sidecar.ingest("t", [{"n": sent}, {"n": bad}], wait=True)
        for replica in holders:
            await eventually(lambda replica=replica: replica.count(table), sent)
    await eventually(lambda: sidecar.metric("sidecar_budget_used_bytes"), 0)
    assert (await sidecar.ops("POST", "dlq/purge", all=True)).json["purged"] == 2
