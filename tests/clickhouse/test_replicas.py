"""Tables that really replicate, on two whole servers."""

from sidecar.testing import Proxy, running


async def test_a_batch_whose_reply_was_lost_is_not_repeated_on_the_next_replica(start_sidecar, replicas):
    await replicas.create("t")
    async with running(Proxy(replicas.first.url)) as proxy:
        urls = [proxy.url, replicas.second.url]
        sidecar = await start_sidecar(clickhouse={"url": urls, "database": replicas.name})
        proxy.lose_replies()
        await sidecar.ingest("t", [{"n": 1}, {"n": 2}], wait=True)
    assert proxy.lost == 1
    assert await replicas.column("t") == [1, 2]
