"""A login picks a tenant, and passing through is no way round what that tenant may do."""

import gzip

from structlog.testing import capture_logs

from tests.api.protocol.support import JSON, basic, fate, insert, lands, send
from tests.servers import Login, engine_with

clickhouse_url = engine_with(app=Login("new"), a=Login("y"), shared=Login("x"), z=Login("z"))


async def accepted(sidecar, tenant):
    return await sidecar.metric("sidecar_rows_accepted_total", {"tenant": tenant})


async def test_only_a_tenants_login_is_buffered(start_sidecar, database, proxy):
    """In any of the three places. Any other goes on as it came, with a warning that holds no password."""
    await database.create("t", deduplicates=False)
    logins = [{"user": "app", "password": "old:é"}]
    sidecar = await start_sidecar(
        clickhouse={"url": proxy.url, "user": "app", "password": "new", "logins": logins}
    )
    for options in (
        {"headers": basic("app", "new")},
        {"headers": basic("app", "old:é")},
        {"headers": {"X-ClickHouse-User": "app", "X-ClickHouse-Key": "new"}},
        {"user": "app", "password": "old:é"},
    ):
        assert await insert(sidecar, 1, **options) == "buffered"
    await lands(database, [1] * 4)
    assert not any("password" in exchange.params for exchange in proxy.requests)

    with capture_logs() as logs:
        for headers, outcome in (
            (basic("app", "hunter2"), 516),
            ({"Authorization": "Bearer hunter2"}, 516),
            ({}, "passed"),
        ):
            assert await insert(sidecar, 2, headers=headers, query_id="mine") == outcome
            [*_, mine] = (exchange for exchange in proxy.requests if "query_id" in exchange.params)
            assert mine.headers.get("Authorization") == headers.get("Authorization")
    assert "clickhouse.logins" in str(logs) and "hunter2" not in str(logs)
    assert await insert(sidecar, 3, headers=basic("app", "new"), user="other") == 516
    await sidecar.reload(clickhouse={"logins": []})
    assert await insert(sidecar, 2, headers=basic("app", "old:é")) == 516


async def test_the_login_picks_the_tenant(start_sidecar, database, proxy):
    """X-Tenant-ID settles a shared login, and says whose ClickHouse gets an unknown one."""
    await database.create("t")
    shared = {"user": "shared", "password": "x"}
    tenants = {"a": {"user": "a", "password": "y"}, "b": shared, "c": shared | {"url": proxy.url}}
    sidecar = await start_sidecar(tenants={name: {"clickhouse": own} for name, own in tenants.items()})
    assert await insert(sidecar, 1, headers=basic("a", "y")) == "buffered"
    assert await insert(sidecar, 2, headers=basic("shared", "x") | {"X-Tenant-ID": "b"}) == "buffered"
    assert [await accepted(sidecar, name) for name in ("default", "a", "b", "c")] == [0, 1, 1, 0]
    for named in ({}, {"X-Tenant-ID": "a"}, {"X-Tenant-ID": "nobody"}):
        assert await insert(sidecar, 3, headers=basic("shared", "x") | named) == 497
    for named, seen in (({}, 0), ({"X-Tenant-ID": "c"}, 1)):
        assert fate(await send(sidecar, "SELECT 2", headers=basic("z", "z") | named)) == "passed"
        assert sum(exchange.query == "SELECT 2" for exchange in proxy.requests) == seen


async def test_keys_are_not_undone_by_a_login_without_a_password(start_sidecar, database):
    """Neither by buffering nor by passing through, nor by way of another tenant on the same server."""
    await database.create("t")
    sidecar = await start_sidecar(
        clickhouse={"logins": [{"user": "app", "password": "new"}]},
        tenants={
            "default": {"keys": ["k"]},
            "open": {"clickhouse": {"user": "o", "password": "o", "database": "o", "logins": []}},
        },
    )
    without_login = ({}, {"Authorization": "never"}, {"X-Tenant-ID": "open"})
    for headers in (*without_login, basic("default"), basic("default", "any"), basic("app")):
        for query in ("INSERT INTO t VALUES (1)", "INSERT INTO t SELECT 1", "DROP TABLE t"):
            assert fate(await send(sidecar, query, headers=headers)) == 516
        assert fate(await send(sidecar, "SELECT 1", method="GET", headers=headers)) == 516
    assert (await sidecar.request("GET", f"{sidecar.url}/ping")).body == b"Ok.\n"
    assert await insert(sidecar, 2, headers=basic("app", "new")) == "buffered"
    await lands(database, [2])


async def test_a_client_cannot_ask_to_log_in_by_our_certificate(start_sidecar, proxy):
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    headers = {"X-ClickHouse-User": "by_certificate", "X-ClickHouse-SSL-Certificate-Auth": "on"}
    await send(sidecar, "SELECT 1", headers=headers)
    (passed,) = (sent for sent in proxy.requests if "X-ClickHouse-User" in sent.headers)
    assert "X-ClickHouse-SSL-Certificate-Auth" not in passed.headers


async def test_passing_through_is_no_way_round_allow_tables(start_sidecar, database):
    """Whatever keeps an insert from being buffered, its table is still checked, or it is refused."""
    for table in ("t", "allowed"):
        await database.create(table)
    sidecar = await start_sidecar(
        server={"max_body": "1KiB"}, tenants={"default": {"allow_tables": ["allowed"]}}
    )
    row, session = b'{"n":1}', {"session_id": database.name, "database": None}
    await send(sidecar, f"USE {database.name}", **session)
    packed = {"headers": {"Content-Encoding": "gzip"}}
    for query, body, options in [
        (JSON, row, {}),
        (JSON, row, {"role": "r"}),
        (JSON, row, {"headers": basic("default", "any")}),
        (JSON, row + b" " * 5000, {}),
        ("", gzip.compress(JSON.encode() + b" " + row + b" " * 5000), packed),
        ("", b" " * 300_000 + b"INSERT INTO t VALUES (1)", {}),
        ("", b"INSERT INTO t VALUES (1)", {"headers": {"Content-Encoding": "xz"}}),
        ("INSERT INTO t VALUES (1 + 1)", b"", {}),
        ("INSERT INTO t SETTINGS max_threads = DEFAULT VALUES (1)", b"", {}),
        ("INSERT INTO t SELECT 1", b"", {}),
        (JSON, row, {"headers": {"Content-Type": "multipart/form-data; boundary=x"}}),
        ("", b"--x", {"headers": {"Content-Type": "multipart/form-data; boundary=x"}}),
        ("INSERT INTO allowed VALUES (1)", b"", session),
    ]:
        assert fate(await send(sidecar, query, body, **options)) == 497, (query, options)
    queries = "query=SELECT+1&query=INSERT+INTO+t+VALUES(1)"
    twice = f"{sidecar.url}/?database={database.name}&{queries}"
    assert fate(await sidecar.request("POST", twice)) == 497
    assert fate(await send(sidecar, "INSERT INTO allowed SELECT 1")) == "passed"
    assert await database.count("t") == 0


async def test_a_web_page_is_refused(start_sidecar):
    """A page in a browser on this machine gets no ClickHouse through us."""
    sidecar = await start_sidecar()
    reply = await send(sidecar, "SELECT 1", headers={"Origin": "http://example.org"})
    assert fate(reply) == 497 and b"ingest-sidecar" in reply.body
