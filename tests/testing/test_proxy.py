import asyncio
import gzip

import aiohttp
import pytest

from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.formats.compression import zstd
from sidecar.testing import eventually
from sidecar.testing.proxy import Proxy
from tests.embedded.support import ask, sql
from tests.servers import running

INSERT = "INSERT INTO t FORMAT CSV"


@pytest.fixture(scope="module")
def engine_url(tmp_path_factory):
    server = EmbeddedClickHouse(tmp_path_factory.mktemp("engine"))
    asyncio.run(server.start())
    yield server.url
    asyncio.run(server.stop())


@pytest.fixture
async def proxy(engine_url):
    await sql(engine_url, "CREATE OR REPLACE TABLE t (n UInt8) ENGINE Memory")
    async with running(Proxy(engine_url)) as proxy:
        yield proxy


async def test_passes_everything_unchanged(proxy, engine_url):
    """Compressed, chunked and failing requests get what they would get directly, and are recorded."""
    body = gzip.compress(b"1\n\xff\n")

    async def chunks():
        yield body[:5]
        yield body[5:]

    options = {"headers": {"Content-Encoding": "gzip", "Expect": "100-continue"}, "query_id": "a+b%20c"}
    direct, proxied = [await ask(url, INSERT, chunks(), **options) for url in (engine_url, proxy.url)]
    assert (proxied.status, proxied.body) == (400, direct.body)
    varying = dict.fromkeys(("Date", "Connection", "X-ClickHouse-Exception-Tag", "X-ClickHouse-Summary"), "")
    varying |= dict.fromkeys(("Keep-Alive", "Transfer-Encoding", "Content-Length", "Server"), "")
    assert {**proxied.headers, **varying} == {**direct.headers, **varying}
    [seen] = proxy.requests
    assert (seen.query, seen.params["query_id"], seen.body_length, seen.status) == (
        INSERT,
        "a+b%20c",
        len(body),
        400,
    )
    assert seen.headers["content-encoding"] == "gzip"


async def test_loses_replies_to_real_inserts(proxy):
    """The rows land though their sender hears nothing; probes, dry runs and reads use up no loss."""
    proxy.lose_replies(2)
    await sql(proxy.url, INSERT)
    await sql(proxy.url, "INSERT  INTO  FUNCTION null('n UInt8') FORMAT CSV", b"1")
    for _ in range(2):
        with pytest.raises(aiohttp.ClientConnectionError):
            await ask(proxy.url, INSERT, b"1")
    await sql(proxy.url, INSERT, b"1")
    assert (proxy.lost, await sql(proxy.url, "SELECT count() FROM t")) == (2, "3")


async def test_knows_an_insert_whose_statement_is_in_the_body(proxy):
    """The statement may be a compressed frame of its own before the rows; with no rows it is a probe."""
    statement, options = zstd.compress(f"{INSERT}\n".encode()), {"headers": {"Content-Encoding": "zstd"}}
    proxy.lose_replies()
    await sql(proxy.url, None, statement, **options)
    with pytest.raises(aiohttp.ClientConnectionError):
        await ask(proxy.url, None, statement + zstd.compress(b"1\n"), **options)
    assert await sql(proxy.url, "SELECT count() FROM t") == "1"


async def test_passes_thousands_of_headers(proxy):
    """A reply that reports its progress in headers arrives whole."""
    params = {
        "query": "SELECT count() FROM numbers(3000) WHERE NOT sleepEachRow(0.0002)",
        "max_block_size": 1,
        "interactive_delay": 1,
        "send_progress_in_http_headers": 1,
        "http_headers_progress_interval_ms": 0,
    }
    async with aiohttp.ClientSession(max_headers=10_000) as session:
        reply = await session.get(proxy.url, params=params)
        assert await reply.text() == "3000\n"
    assert len(reply.headers.getall("X-ClickHouse-Progress")) > 2000


async def test_loses_chosen_replies(proxy):
    """`when` picks the request."""
    proxy.lose_replies(when=lambda exchange: exchange.query == "SELECT 2")
    await sql(proxy.url, INSERT, b"1")
    with pytest.raises(aiohttp.ClientConnectionError):
        await ask(proxy.url, "SELECT 2")


async def test_hang_and_release(proxy, engine_url):
    """A held request reaches ClickHouse only when released."""
    proxy.hang()
    held = asyncio.create_task(sql(proxy.url, INSERT, b"1"))
    await eventually(lambda: proxy.requests)
    assert await sql(engine_url, "SELECT count() FROM t") == "0"
    proxy.release()
    await held
    assert await sql(engine_url, "SELECT count() FROM t") == "1"


async def test_stop_and_start(proxy):
    """Stopping cuts held requests and kept connections, and starting again gives the same address."""
    url = proxy.url
    async with aiohttp.ClientSession() as session:
        await (await session.get(url)).read()
        proxy.hang()
        held = asyncio.create_task(ask(url, INSERT, b"1"))
        await eventually(lambda: len(proxy.requests) == 2)
        await proxy.stop()
        for request in held, session.get(url):
            with pytest.raises(aiohttp.ClientConnectionError):
                await request
    proxy.release()
    await proxy.start()
    assert await sql(url, "SELECT count() FROM t") == "0"


async def test_upstream_away(proxy):
    """With nobody behind it the proxy hangs up, and invents no status."""
    async with running(Proxy(proxy.url)) as outer:
        await proxy.stop()
        with pytest.raises(aiohttp.ClientConnectionError):
            await ask(outer.url, "SELECT 1")
