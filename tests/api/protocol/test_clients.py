"""Real clients work with nothing changed but the port, also when started while ClickHouse is away."""

import asyncio
import json
from urllib.parse import urlsplit

import aiochclient
import aiohttp
import clickhouse_connect
import pytest

from tests.api.protocol.support import lands
from tests.servers import OwnEngine
from tests.tools import TOOLS, missing, need

USER, PASSWORD = "app", "s3cret"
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


async def run(*command, given=None):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
    out, errors = await process.communicate(given)
    assert process.returncode == 0, (out, errors)
    return out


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


@pytest.fixture(scope="module")
def engine(background, tmp_path_factory):
    """One that checks passwords, and may be stopped."""
    server = OwnEngine(tmp_path_factory.mktemp("clients"), logins={"default": "", USER: PASSWORD})
    background(server.start())
    yield server
    background(server.stop())


@pytest.fixture
def clickhouse_url(engine, background):
    background(engine.start())
    return engine.url


@pytest.mark.parametrize("client", [connect, aioch, node, curl])
async def test_a_client_needs_only_the_port(client, engine, background, start_sidecar, database):
    """Its inserts are buffered; with ClickHouse stopped and the sidecar restarted, a new client's are too."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_sidecar(clickhouse={"user": USER, "password": PASSWORD})
    await client(sidecar.url, database.name, 0)
    await lands(database, [0, 1, 2])
    assert await sidecar.metric("sidecar_rows_accepted_total") == 3

    await asyncio.to_thread(background, engine.stop())
    await sidecar.restart()
    await client(sidecar.url, database.name, 3)
    await asyncio.to_thread(background, engine.start())
    await lands(database, list(range(6)))
