"""The client, against replies that only a proxy or a server in trouble would give."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import describe
from sidecar.model import ClickHouseError, Table
from sidecar.settings import ClickHouseSettings
from sidecar.units import Duration, Secret

LATE = "Code: 252. DB::Exception: Too many parts. (TOO_MANY_PARTS)"


@pytest.fixture
async def connect():
    clients = []

    def make(*urls, **settings):
        clients.append(Client(ClickHouseSettings(urls, **settings)))
        return clients[-1]

    yield make
    for client in clients:
        await client.close()


@pytest.fixture
async def answering():
    """Starts a server that gives one answer to everything, and returns its URL and the requests it had."""
    servers = []

    async def start(**response):
        seen = []

        async def handle(request):
            await request.read()
            seen.append(request.method)
            return web.Response(**response)

        servers.append(server := RawTestServer(handle))
        await server.start_server()
        return str(server.make_url("")), seen

    yield start
    for server in servers:
        await server.close()


async def failure_of(client, table="t"):
    with pytest.raises(ClickHouseError) as raised:
        await client.insert(f"INSERT INTO {table} FORMAT TSV", b"1\n", {})
    return raised.value.failure


@pytest.mark.parametrize(
    ("response", "code", "refused"),
    [
        ({"text": LATE}, 252, True),
        ({"text": f"\r\n__exception__\r\nabcdefgh\r\n{LATE}\n"}, 252, True),
        ({"headers": {"X-ClickHouse-Exception-Code": "252"}}, 252, True),
        ({"text": "<html>Please log in</html>"}, 0, False),
    ],
)
async def test_a_200_with_an_exception(connect, answering, response, code, refused):
    """It does not pass for delivery."""
    url, _ = await answering(**response)
    failure = await failure_of(connect(url))
    assert (failure.code, failure.refused) == (code, refused)


@pytest.mark.parametrize("status", [301, 302, 307])
async def test_a_redirect(connect, answering, status):
    """It is not followed, and the error names the setting to change."""
    target, seen = await answering()
    url, _ = await answering(status=status, headers={"Location": target})
    failure = await failure_of(connect(url))
    assert (failure.kind, seen) == ("server", [])
    assert "clickhouse.url" in failure.message


async def test_a_server_that_is_not_clickhouse(connect, answering):
    """It fails the ping and a look at a table, even with a 200."""
    for text in ("", "Welcome!"):
        url, _ = await answering(text=text)
        assert "did not answer as ClickHouse does" in (await connect(url).ping()).message
        with pytest.raises(ClickHouseError, match="did not answer as ClickHouse does"):
            await describe(connect(url), Table("d", "t"))


async def test_an_error_page_that_echoes_the_login(connect, answering):
    """The password does not reach the message."""
    url, _ = await answering(status=502, text="Authorization: Basic ZGVmYXVsdDpzZWNyZXQ=")
    assert (await failure_of(connect(url, password=Secret("secret")))).message.endswith(
        "'Authorization: ***'"
    )


async def test_an_unreachable_replica(connect, database, proxy):
    """It is passed over at once; with no other, the insert is known not to have been written."""
    table = await database.create("t")
    await proxy.stop()
    await connect(proxy.url, database.url).insert(f"INSERT INTO {table} FORMAT TSV", b"1\n", {})
    assert await connect(proxy.url, database.url).ping() is None
    failure = await failure_of(connect(proxy.url), table)
    assert (failure.kind, failure.refused, await database.column("t")) == ("server", True, [1])


@pytest.mark.parametrize("fault", ["lose_replies", "hang"])
async def test_no_reply(connect, database, proxy, answering, fault):
    """The insert is in doubt and is not sent again behind the caller's back; the next goes elsewhere."""
    table, (other, seen) = await database.create("t"), await answering()
    client = connect(proxy.url, other, timeout=Duration(0.2 if fault == "hang" else 60))
    getattr(proxy, fault)()
    failure = await failure_of(client, table)
    assert (failure.kind, failure.refused, seen, client.url) == ("server", False, [], other)


@pytest.mark.parametrize(("code", "leaves"), [(242, True), (999, True), (60, False), (27, False)])
async def test_which_errors_change_the_replica(connect, answering, code, leaves):
    """Only those that another replica may not have."""
    first, _ = await answering(status=500, text=f"Code: {code}. DB::Exception: no")
    second, _ = await answering()
    client = connect(first, second)
    await failure_of(client)
    assert client.url == (second if leaves else first)


async def test_the_librarys_own_parser_is_off(connect, database):
    """No quoted name gets an insert refused, and a query has its rows whichever word it begins with."""
    await database.create("a\\")
    client = connect(database.url)
    await client.insert(f"INSERT INTO {database.quoted('a' + chr(92))} (`n`) format TSV", b"1\n", {})
    assert await client.query(f"FROM {database.quoted('a' + chr(92))} SELECT toUInt8(n) AS n") == [{"n": 1}]
