"""The client, against replies that only a proxy or a server in trouble would give."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import describe
from sidecar.model import ClickHouseError, Kind, Table
from sidecar.settings.types import ClickHouseSettings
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


def error(code):
    return {"status": 500, "text": f"Code: {code}. DB::Exception: no"}


ACKNOWLEDGED = {"headers": {"X-ClickHouse-Summary": "{}"}}


@pytest.mark.parametrize(("code", "leaves"), [(242, True), (999, True), (252, False), (27, False)])
async def test_which_errors_change_the_replica(connect, answering, code, leaves):
    """Only those that another replica may not have. The insert itself is not sent there."""
    first, _ = await answering(**error(code))
    second, seen = await answering(**ACKNOWLEDGED)
    client = connect(first, second)
    await failure_of(client)
    assert (client.url, seen) == (second if leaves else first, [])


@pytest.mark.parametrize("code", [60, 81, 202, 516])
async def test_a_replica_that_refuses_outright_is_passed_over(connect, answering, code):
    """It lacks the table or the login, or is too busy. Later requests go straight to the next one."""
    first, refused = await answering(**error(code))
    second, taken = await answering(**ACKNOWLEDGED)
    client = connect(first, second)
    for _ in range(2):
        await client.insert("INSERT INTO t FORMAT TSV", b"1\n", {})
    assert (len(refused), len(taken)) == (1, 2)


async def test_a_table_that_no_replica_has(connect, answering, proxy):
    """Each is asked once, and ClickHouse's word is reported rather than a refused connection."""
    (first, asked_first), (second, asked_second) = [await answering(**error(60)) for _ in range(2)]
    await proxy.stop()
    failure = await failure_of(connect(proxy.url, first, second))
    assert (failure.code, len(asked_first), len(asked_second)) == (60, 1, 1)


async def test_an_attempt_knows_its_replica_and_can_ask_it_again(connect, database, proxy):
    """A client for one replica does not leave it, nor move the client that it came from."""
    client, tried = connect(proxy.url, database.url), []

    async def attempt(replica):
        tried.append(replica.url)
        return await replica.query("SELECT queryID() AS id", {"query_id": database.name})

    await proxy.stop()
    assert await client.failover(attempt) == [{"id": database.name}]
    assert tried == [proxy.url, database.url]
    assert "cannot connect" in (await client.replica(proxy.url).ping()).message
    assert client.url == database.url


async def test_the_librarys_own_parser_is_off(connect, database):
    """No quoted name gets an insert refused, and a query has its rows whichever word it begins with."""
    await database.create("a\\")
    client = connect(database.url)
    await client.insert(f"INSERT INTO {database.quoted('a' + chr(92))} (`n`) format TSV", b"1\n", {})
    assert await client.query(f"FROM {database.quoted('a' + chr(92))} SELECT toUInt8(n) AS n") == [{"n": 1}]


async def test_a_large_body_goes_in_pieces(connect, database):
    """Its pieces arrive whole and in order, and an error in the first is still heard."""
    await database.create("t")
    client, statement = connect(database.url), f"INSERT INTO {database.name}.t FORMAT CSV"
    pieces = [b"%d\n" % n * 10_000 for n in range(10_000, 10_030)]
    await client.insert(statement, pieces, {"async_insert": 0})
    assert await database.column("t", "sum(n)") == [10_000 * sum(range(10_000, 10_030))]
    with pytest.raises(ClickHouseError) as refused:
        await client.insert(statement, [b"1\nx\n", *pieces], {"async_insert": 0})
    assert (refused.value.failure.kind, refused.value.failure.refused) == (Kind.ROW, True)
