"""The Python and Node.js clients and curl need only another port, also to start while ClickHouse is away."""

import asyncio
import json
import uuid
from urllib.parse import urlsplit

import aiochclient
import aiohttp
import clickhouse_connect
import pytest
import sqlalchemy

from tests.api.protocol.support import lands
from tests.clients.programs import PASSWORD, USER, run
from tests.tools import TOOLS, missing, need

NODE = """
const [module, url, database, username, password, first] = process.argv.slice(1);
const rows = (n) => [{ n: +first + n, s: "it's" }];
const options = { url, database, username, password };
const plain = require(module).createClient(options);
const packed = require(module).createClient({ ...options, compression: { request: true } });
(async () => {
  const pings = [await plain.ping(), await plain.ping({ select: true })].map((ping) => ping.success);
  const replies = [
    await plain.insert({ table: "t", values: rows(0), format: "JSONEachRow" }),
    await packed.insert({ table: "t", values: rows(1).map(Object.values) }),
    await plain.insert({ table: "t", values: [[+first + 2]], columns: { except: ["s"] } }),
  ];
  console.log(JSON.stringify([pings, replies.map((reply) => reply.summary.written_rows)]));
  await Promise.all([plain.close(), packed.close()]);
})();
"""


async def connect(url, database, first):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")

    def work():
        login = {"username": USER, "password": PASSWORD, "database": database}
        with clickhouse_connect.get_client(host="127.0.0.1", port=urlsplit(url).port, **login) as client:
            assert client.ping()
            assert client.insert("t", [[first, "it's"]]).written_rows == 1
            client.insert_df("t", pandas.DataFrame({"n": [first + 1], "s": ["df"]}))
            client.insert_arrow("t", pyarrow.table({"n": [first + 2], "s": ["arrow"]}))
            if not first:
                assert client.query("SELECT sum(number) FROM numbers(100000)").result_rows == [(4999950000,)]

    await asyncio.to_thread(work)


async def aioch(url, database, first):
    async with aiohttp.ClientSession() as session:
        client = aiochclient.ChClient(session, url=url, user=USER, password=PASSWORD, database=database)
        assert await client.is_alive()
        await client.execute("INSERT INTO t VALUES", (first, "it's"))
        await client.execute("INSERT INTO t FORMAT JSONEachRow", {"n": first + 1}, {"n": first + 2})


async def node(url, database, first):
    program, module = need("node"), TOOLS / "node_modules/@clickhouse/client"
    if not module.exists():
        missing("@clickhouse/client")
    said = await run(program, "-e", NODE, str(module), url, database, USER, PASSWORD, str(first))
    assert json.loads(said) == [[True, True], ["1", "1", "1"]]


async def curl(url, database, first):
    command = (need("curl"), "-sS", "--fail-with-body", "--noproxy", "*")
    login, root = ("-u", f"{USER}:{PASSWORD}"), f"{url}/?database={database}"
    insert = f"{root}&query=INSERT+INTO+t+FORMAT+CSV"
    assert await run(*command, f"{url}/ping") == await run(*command, url) == b"Ok.\n"
    await run(*command, *login, root, "-d", f"INSERT INTO t VALUES ({first}, 'a&b=c')")
    await run(*command, f"{insert}&user={USER}&password={PASSWORD}", "-d", f"{first + 1},x")
    streamed = ("-X", "POST", "-T", "-", "-H", "Expect: 100-continue")
    await run(*command, *login, insert, *streamed, given=b"%d,%s" % (first + 2, b"x" * 2_000_000))


async def alchemy(url, database, first):
    def work():
        engine = sqlalchemy.create_engine(
            f"clickhousedb://{USER}:{PASSWORD}@{urlsplit(url).netloc}/{database}"
        )
        table = sqlalchemy.Table("t", sqlalchemy.MetaData(), autoload_with=engine)
        with engine.begin() as connection:
            connection.execute(table.insert(), [{"n": first + n, "s": "it's"} for n in range(2)])
            connection.execute(table.insert().values(n=first + 2, s="one"))
        engine.dispose()

    await asyncio.to_thread(work)


def as_read(*requests):
    """A client that is not run here, as the requests that its source makes. The last is sent three times."""

    async def client(url, database, first):
        numbers = iter(range(first, first + 3))
        login = {"X-ClickHouse-User": USER, "X-ClickHouse-Key": PASSWORD}
        async with aiohttp.ClientSession(headers=login) as session:
            for params, body, *rows in [*requests[:-1], *[requests[-1]] * 3]:
                n = next(numbers) if (params, body, *rows) == requests[-1] else 0
                given = {name: value.replace("$n", str(n)) for name, value in params.items()}
                given |= {"database": database, "query_id": str(uuid.uuid4())}
                data = body.replace("$n", str(n)).replace("$db", database).encode() + b"".join(
                    row(n) for row in rows
                )
                async with session.post(url, params=given, data=data) as reply:
                    assert reply.status == 200, await reply.text()

    return client


def row_binary(n):
    return n.to_bytes(8, "little") + b"\x01x"


_NAMES_AND_TYPES = {"default_format": "RowBinaryWithNamesAndTypes"}
READ = {
    ".net": as_read(
        (_NAMES_AND_TYPES, "SELECT `n`,`s` FROM t WHERE 1=0"),
        (_NAMES_AND_TYPES, "INSERT INTO t (`n`, `s`) FORMAT RowBinary\n", row_binary),
    ),
    "vector": as_read(
        ({"query": "SELECT 1"}, ""),
        (
            {},
            "SELECT name, type FROM system.columns WHERE database = '$db' AND table = 't' ORDER BY position",
        ),
        ({"query": "INSERT INTO {table:Identifier} FORMAT JSONEachRow", "param_table": "t"}, '{"n":$n}'),
    ),
}


@pytest.mark.parametrize(
    "client", [connect, alchemy, aioch, node, curl, *(pytest.param(READ[name], id=name) for name in READ)]
)
async def test_a_client_needs_only_the_port(client, sidecar, database, outage):
    """Its inserts are buffered; with ClickHouse stopped and the sidecar restarted, a new client's are too."""
    await database.create("t", "n UInt64, s String")
    await client(sidecar.url, database.name, 0)
    await lands(database, [0, 1, 2])
    assert await sidecar.metric("sidecar_rows_accepted_total") == 3

    async with outage():
        await client(sidecar.url, database.name, 3)
    await lands(database, list(range(6)))
