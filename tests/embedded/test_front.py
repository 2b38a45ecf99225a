import asyncio
import gzip
import io
import json
import uuid
import zlib

import aiochclient
import aiohttp
import clickhouse_connect
import lz4.frame
import pytest
from yarl import URL

from sidecar.embedded import EmbeddedClickHouse
from sidecar.formats.compression import compress
from sidecar.testing import eventually
from tests.embedded.support import ask, sql


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = EmbeddedClickHouse(tmp_path_factory.mktemp("engine"))
    asyncio.run(server.start())
    yield server.url
    asyncio.run(server.stop())


@pytest.fixture
async def table(url):
    name = f"t_{uuid.uuid4().hex}"
    await sql(url, f"CREATE TABLE {name} (n UInt64, s String DEFAULT 'none') ORDER BY n")
    return name


async def rows(url, table):
    return json.loads(await sql(url, f"SELECT * FROM {table} ORDER BY n FORMAT JSONCompact"))["data"]


async def test_ping_and_get(url, table):
    """GET answers pings and queries, and changes nothing."""
    for path in "/", "/ping":
        assert await sql(url + path, None, method="GET") == "Ok."
    assert await sql(url, "SELECT 1", method="GET") == "1"
    for query in f"INSERT INTO {table} VALUES (1, '')", f"DROP TABLE {table}":
        assert (await ask(url, query, method="GET")).code == 164
        assert (await ask(url, query, readonly=1)).code == 164
    assert await rows(url, table) == []


@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("INSERT INTO $ FORMAT CSV", b'1,"a\n\nb"'),
        (None, b'INSERT INTO $ FORMAT CSV\n1,"a\n\nb"'),
        ("INSERT INTO $", b"FORMAT TSV\n1\ta\\n\\nb\n"),
        ("INSERT INTO $ VALUES (1, 'a\n\nb');", None),
        ("INSERT INTO $ VALUES", b"\n\n(2 - 1, concat('a\n', '\nb'))"),
        (
            "/* FORMAT X */ insert into table `$` (s, n) -- VALUES\n format RowBinary",
            b"\4a\n\nb\1" + bytes(7),
        ),
        ("INSERT INTO {t:Identifier} FORMAT JSONEachRow", b'\n\n{"n":1,"s":"a\\n\\nb"}'),
        ("INSERT INTO $ SETTINGS format_csv_delimiter = ';' FORMAT CSV", b'1;"a\n\nb"'),
        ("INSERT INTO $ SELECT 1, 'a\n\nb'", None),
        ("INSERT INTO $ SELECT x - 1, 'a\n\nb' FROM input('x UInt8') FORMAT CSV", b"2"),
    ],
)
async def test_insert_forms(url, table, query, body):
    """The statement and its data may each be in the URL or the body."""
    await sql(
        url, query and query.replace("$", table), body and body.replace(b"$", table.encode()), param_t=table
    )
    assert await rows(url, table) == [[1, "a\n\nb"]]


async def test_data_is_never_sql(url, table):
    """Text after a blank line is data, and a second statement is refused before the first runs."""
    await ask(url, f"INSERT INTO {table} FORMAT TSV", f"1\ta\n\nDROP TABLE {table}")
    assert (await ask(url, f"DROP TABLE {table}; SELECT 1")).code == 62
    assert (await ask(url, f"DROP TABLE {table}; nonsense")).code == 62
    assert await rows(url, table) == []


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", lambda a, b: gzip.compress(a) + gzip.compress(b)),
        ("deflate", lambda a, b: zlib.compress(a + b)),
        ("zstd", lambda a, b: compress(a) + compress(b)),
        ("lz4", lambda a, b: lz4.frame.compress(a) + lz4.frame.compress(b)),
    ],
)
async def test_encodings(url, table, encoding, compress):
    """Every frame is read, a cut frame inserts nothing, and an empty body is still a probe."""
    query, headers = f"INSERT INTO {table} (n) FORMAT CSV", {"Content-Encoding": encoding}
    body = compress(b"1\n", b"2\n")
    assert (await ask(url, query, body[:-3], headers=headers)).code
    await sql(url, query, b"", headers=headers)
    await sql(url, query, body, headers=headers)
    assert await rows(url, table) == [[1, "none"], [2, "none"]]


async def test_clickhouse_framing(url, table):
    """What `compress=1` gives, `decompress=1` takes, and a changed byte is noticed."""
    insert = f"INSERT INTO {table} SELECT a, b FROM input('a UInt8, b String') FORMAT RowBinary"
    framed = (await ask(url, "SELECT 1, repeat('ab', 700000) FORMAT RowBinary", compress=1)).body
    assert (await ask(url, insert, io.BytesIO(framed[:-1] + b"x"), decompress=1)).code == 271
    await sql(url, insert, io.BytesIO(framed), decompress=1)
    assert await rows(url, table) == [[1, "ab" * 700000]]


@pytest.mark.parametrize("name", ["format", "settings", "values", "default.format"])
async def test_keywords_as_table_names(url, name):
    """A table's name is not taken for a clause."""
    await sql(url, f"CREATE OR REPLACE TABLE {name} (n UInt8) ENGINE Memory")
    for clause in "VALUES (1)", "FORMAT Values (2)", "SETTINGS max_threads = 1 FORMAT CSV 4":
        await sql(url, f"INSERT INTO {name} {clause}")
    assert await sql(url, f"SELECT sum(n) FROM `{name.removeprefix('default.')}`") == "7"


@pytest.mark.parametrize(
    "field", ["query", "param_a", "default_format", "database", "query_id", "session_id", "user", "%FF", ""]
)
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_odd_bytes_in_the_url(url, method, field):
    """Whatever a URL holds, the answer is a result or an error in ClickHouse's form."""
    address = URL(f"{url}/?query=SELECT+1&{field}=%FF%0D%0A%00'", encoded=True)
    reply = await ask(address, method=method)
    assert reply.body == b"1\n" or reply.body.startswith(b"Code: %d. " % reply.code)


async def test_cut_off_upload(url, table):
    """An upload that ends early inserts nothing."""
    address = URL(url).with_query(query=f"INSERT INTO {table} (n) FORMAT CSV")
    for framing, body in ("Content-Length: 9", "1\n"), ("Transfer-Encoding: chunked", "2\r\n1\n\r\n"):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(
            f"POST {address.raw_path_qs} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n{body}".encode()
        )
        writer.write_eof()
        assert b"200 OK" not in await reader.read()
        writer.close()
    assert await rows(url, table) == []


@pytest.mark.parametrize(
    ("query", "params", "status", "code"),
    [
        ("INSERT INTO absent FORMAT CSV", {}, 404, 60),
        ("INSERT INTO absent.t FORMAT CSV", {}, 404, 81),
        ("INSERT INTO $ (absent) FORMAT CSV", {}, 500, 16),
        ("INSERT INTO $ FORMAT Absent", {}, 404, 73),
        ("INSERT INTO $ FORMAT CSV", {"absent": "1"}, 404, 115),
        ("INSERT INTO $ FORMAT CSV", {"a` = 1, `b": "1"}, 404, 115),
        ("INSERT INTO $ (n FORMAT CSV", {}, 400, 62),
        ("SELECT 1", {"database": "absent"}, 404, 81),
        ("SELECT 1", {"default_format": "Absent"}, 404, 73),
        ("INSERT INTO $ FROM INFILE 'rows.csv'", {}, 404, 78),
        ("SELECT 1 INTO OUTFILE 'rows.csv'", {}, 500, 358),
        ("SELECT 1", {"session_id": "new", "session_check": "1"}, 500, 372),
        ("SELECT 1", {"session_id": "new", "session_timeout": "x"}, 500, 374),
        ("1", {}, 400, 62),
        ("'", {}, 400, 62),
        ("SELECT toUInt8(char(0))", {}, 400, 6),
        ("SELECT 1\0", {}, 400, 62),
        ("", {}, 400, 62),
    ],
)
async def test_errors(url, table, query, params, status, code):
    """Mistakes, empty probes among them, get a server's status and code, once."""
    reply = await ask(url, query.replace("$", table), **params)
    assert (reply.status, reply.code) == (status, code)
    assert reply.body.startswith(b"Code: %d. DB::Exception: " % code)
    assert reply.body.count(b"Code: ") == 1
    assert b"uploads" not in reply.body


async def test_error_text(url):
    """A dry run's error quotes the row's own bytes, and shows nothing of the file that held them."""
    dry_run = "INSERT INTO FUNCTION null('n UInt8, s String') (n) FORMAT JSONEachRow"
    await sql(url, dry_run, b'{"n":1}')
    reply = await ask(url, dry_run, b'{"n":1}\n{"n":"\xff"}')
    version = (await sql(url, "SELECT version()")).encode()
    assert reply.body == (
        b"Code: 27. DB::Exception: Cannot parse input: expected '\"' before: '\xff\"}': "
        b"(while reading the value of key n): (at row 2)\n: While executing ParallelParsingBlockInputFormat. "
        b"(CANNOT_PARSE_INPUT_ASSERTION_FAILED) (version %s)\n" % version
    )


async def test_parameters_and_headers(url, table):
    """Settings and parameters stay text, and replies carry the headers that clients read."""
    text = "it's \\ é"
    assert await sql(url, "SELECT getSetting('log_comment') FORMAT TSVRaw", log_comment=text) == text
    assert await sql(url, "SELECT {a:Array(String)}[2]", param_a="['x','y']") == "y"
    assert await sql(url, "SELECT currentDatabase()", headers={"X-ClickHouse-Database": "system"}) == "system"
    for query, options in (
        ("SELECT 'a'", {"default_format": "CSV"}),
        ("SELECT 'a'", {"headers": {"X-ClickHouse-Format": "CSV"}}),
        ("SELECT 'a' FORMAT CSV SETTINGS max_threads = 1; -- FORMAT JSON", {"default_format": "JSON"}),
        ("SELECT format FROM (SELECT 'a' AS format) ORDER BY format DESC", {"default_format": "CSV"}),
    ):
        reply = await ask(url, query, query_id="mine", **options)
        assert (reply.body, reply.headers["X-ClickHouse-Format"]) == (b'"a"\n', "CSV")
    assert reply.headers["X-ClickHouse-Query-Id"] == "mine"
    assert reply.headers["X-ClickHouse-Timezone"] == await sql(url, "SELECT timezone()")
    reply = await ask(url, f"INSERT INTO {table} (n) VALUES (1), (2)")
    assert json.loads(reply.headers["X-ClickHouse-Summary"])["written_rows"] == "2"


async def test_sessions(url):
    """A session keeps its temporary tables and SETs, but not a request's own settings."""
    await sql(url, "CREATE TEMPORARY TABLE scratch (n UInt8)", session_id="a", log_comment="once")
    await sql(url, "SET max_block_size = 7", session_id="a")
    await sql(url, "INSERT INTO scratch FORMAT CSV", b"5", session_id="a", max_block_size=8)
    query = "SELECT n, getSetting('max_block_size'), getSetting('log_comment') FROM scratch"
    assert (await ask(url, query, session_id="b")).code == 60
    assert await sql(url, query, session_id="a", close_session=1) == "5\t7\t"
    assert (await ask(url, query, session_id="a")).code == 60


async def test_slow_query_blocks_only_its_session(url):
    """While one query runs, others are answered, so it can be seen and killed."""
    slow = asyncio.create_task(
        ask(url, "SELECT sum(sleep(0.01)) AS slow FROM system.numbers", max_block_size=1, session_id="slow")
    )
    where = "WHERE startsWith(query, 'SELECT sum(sleep')"
    await eventually(lambda: sql(url, f"SELECT 1 FROM system.processes {where}"))
    assert (await ask(url, "SELECT 1", session_id="slow")).code == 373
    await sql(url, f"KILL QUERY {where}")
    assert (await slow).code == 394


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.test"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-origin"},
    ],
)
async def test_web_pages_are_refused(url, table, headers):
    """A page cannot run SQL, though an address that the user typed can."""
    assert (await ask(url, f"EXISTS {table}", method="GET", headers=headers)).status == 403
    assert await sql(url, f"EXISTS {table}", method="GET", headers={"Sec-Fetch-Site": "none"}) == "1"


async def test_clickhouse_connect(url, table):
    """The official Python client works with its defaults."""
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    client = clickhouse_connect.get_client(dsn=url)
    client.insert(table, [[1, "a"]])
    client.insert_df(table, pandas.DataFrame({"n": [2], "s": ["b"]}))
    client.insert_arrow(table, pyarrow.table({"n": [3], "s": ["c"]}))
    query = f"SELECT * FROM {table} WHERE n > {{least:UInt8}} ORDER BY n"
    assert client.query(query, {"least": 0}).result_rows == [(1, "a"), (2, "b"), (3, "c")]
    assert client.query(query, {"least": 9}).result_rows == []
    assert client.command(f"SELECT count() FROM {table}") == 3
    with pytest.raises(clickhouse_connect.driver.exceptions.DatabaseError, match="UNKNOWN_TABLE"):
        client.query("SELECT * FROM absent")
    client.close()


async def test_aiochclient(url, table):
    """aiochclient's Values and JSON inserts work, and so do its reads."""
    async with aiohttp.ClientSession() as session:
        client = aiochclient.ChClient(session, url)
        assert await client.is_alive()
        await client.execute(f"INSERT INTO {table} VALUES", (1, "it's"))
        await client.execute(f"INSERT INTO {table} FORMAT JSONEachRow", {"n": 2}, {"n": 3})
        found = await client.fetch(f"SELECT * FROM {table} ORDER BY n")
    assert [row[:] for row in found] == [(1, "it's"), (2, "none"), (3, "none")]
