import asyncio
import signal
import subprocess
import sys

import aiohttp
import pytest

from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.model import UserError
from sidecar.testing import eventually
from tests.embedded.support import ask, group_members, sql
from tests.servers import KEEPER, Login, OwnEngine, running, users


async def test_survives_kill_and_restart(tmp_path):
    """Tables, views and the deduplication log of `default` come back, on the same port."""
    async with running(EmbeddedClickHouse(tmp_path / "odd?'name*")) as server:
        url = server.url
        window = "ORDER BY n SETTINGS non_replicated_deduplication_window = 10"
        await sql(url, f"CREATE TABLE t (n UInt8) {window}")
        await sql(url, f"CREATE TABLE `copy*.csv` (n UInt8) {window}")
        await sql(url, "CREATE MATERIALIZED VIEW v TO `copy*.csv` AS SELECT n FROM t")
        await sql(url, "INSERT INTO t FORMAT CSV", b"1", insert_deduplication_token="1")
        for n, end in ("2", server.kill), ("3", server.stop):
            pid = server.pid
            await end()
            await eventually(lambda pid=pid: not group_members(pid))
            with pytest.raises(aiohttp.ClientConnectorError):
                await ask(url, "SELECT 1")
            await server.start()
            await sql(url, "INSERT INTO t FORMAT CSV", b"9", insert_deduplication_token="1")
            await sql(url, "INSERT INTO t FORMAT CSV", n, insert_deduplication_token=n)
        for table in "t", "`copy*.csv`":
            assert await sql(url, f"SELECT n FROM {table} ORDER BY n") == "1\n2\n3"
        assert (await ask(url, "DESCRIBE `config.xml`")).code == 60


async def test_grants(tmp_path):
    """`users` takes grants away for real, and a restart with other `users` gives them back."""
    dry_run, insert = "INSERT INTO FUNCTION null('n UInt8') FORMAT CSV", "INSERT INTO t FORMAT CSV"
    all_but_insert = users("GRANT ALL ON *.*", "REVOKE INSERT ON default.t")
    async with running(OwnEngine(tmp_path, users=all_but_insert)) as server:
        await sql(server.url, "CREATE TABLE t (n UInt8) ORDER BY n")
        await sql(server.url, dry_run, b"1")
        reply = await ask(server.url, insert, b"1")
        assert (reply.code, b"grant INSERT(n) ON default.t" in reply.body) == (497, True)
        await server.regrant("GRANT SELECT, INSERT ON default.*")
        await sql(server.url, insert, b"2")
        assert await sql(server.url, "SELECT n FROM t") == "2"
        reply = await ask(server.url, dry_run, b"1")
        assert (reply.code, b"grant CREATE TEMPORARY TABLE" in reply.body) == (497, True)


async def test_replicated_tables_and_logins(tmp_path):
    """With testkeeper a replicated table gives a real 242 until it is converted; all three logins count."""
    logins = users(app=Login("s3:cret"))
    config = f"<clickhouse>{KEEPER}</clickhouse>"
    async with running(EmbeddedClickHouse(tmp_path, config=config, users=logins)) as server:
        url = server.url
        await sql(url, "CREATE TABLE t (n UInt8) ENGINE ReplicatedMergeTree('/t', 'r') ORDER BY n")
        assert (await ask(url, "INSERT INTO t VALUES (1)", insert_keeper_max_retries=0)).code == 242
        for step in "DETACH TABLE t SYNC", "ATTACH TABLE t AS NOT REPLICATED", "INSERT INTO t VALUES (2)":
            await sql(url, step)
        assert await sql(url, "SELECT n FROM t") == "2"

        for user, password, expected in ("app", "s3:cret", 0), ("app", "", 516), ("other", "s3:cret", 516):
            for login in (
                {"headers": {"Authorization": aiohttp.encode_basic_auth(user, password)}},
                {"headers": {"X-ClickHouse-User": user, "X-ClickHouse-Key": password}},
                {"user": user, "password": password},
            ):
                assert (await ask(url, "SELECT 1", **login)).code == expected


OWNER = """
import asyncio, os, pathlib, signal, sys
from sidecar.embedded.clickhouse import EmbeddedClickHouse

server = EmbeddedClickHouse(pathlib.Path(sys.argv[1]))
asyncio.run(server.start())
print(server.pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


async def test_never_left_behind(tmp_path):
    """The engine's process ends when its owner is killed."""
    owner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, tmp_path, stdout=subprocess.PIPE
    )
    pid = int(await owner.stdout.readline())
    assert await owner.wait() == -signal.SIGKILL
    await eventually(lambda: not group_members(pid))


async def test_start_failure_quotes_the_engine(tmp_path):
    """A configuration that the engine refuses gives the engine's reason."""
    config = "<clickhouse><users_config>absent.xml</users_config></clickhouse>"
    with pytest.raises(UserError, match=r"(?s)did not start.*absent\.xml"):
        await EmbeddedClickHouse(tmp_path, config=config).start()


async def test_bad_xml(tmp_path):
    """XML that does not parse is named before anything starts."""
    with pytest.raises(UserError, match="users must be one <clickhouse> element"):
        await EmbeddedClickHouse(tmp_path, users="<a>").start()


async def test_logins_have_their_own_grants_and_profiles(tmp_path):
    """Each login has its password, grants and settings, and `system` needs a grant as on a server."""
    app = Login("p<&>", ["GRANT SELECT ON default.*"], {"max_threads": 7})
    async with running(EmbeddedClickHouse(tmp_path, users=users(app=app))) as server:
        login = {"user": "app", "password": app.password}
        facts = "SELECT currentUser(), currentDatabase(), getSetting('max_threads')"
        assert await sql(server.url, facts, **login) == "app\tdefault\t7"
        assert (await ask(server.url, "SELECT * FROM system.merge_tree_settings", **login)).code == 497
        assert (await ask(server.url, "1 + 1", **login)).code == 62
        assert (await ask(server.url, "SELECT 1", user="app")).code == 516
        await sql(server.url, "SELECT * FROM system.merge_tree_settings")


@pytest.mark.parametrize("user", ["default", "app"])
async def test_logins_shut_everyone_else_out(tmp_path, user):
    """chdb's own login, which is `default` with no password, is not left open to others."""
    only_user = f"<clickhouse><users><{user}><password>secret</password></{user}></users></clickhouse>"
    async with running(EmbeddedClickHouse(tmp_path, users=only_user)) as server:
        for attempt in {}, {"password": "wrong"}, {"user": user}:
            assert (await ask(server.url, "SELECT 1", **attempt)).code in (194, 516)
        await sql(server.url, "CREATE TABLE t (n UInt8) ORDER BY n", user=user, password="secret")


async def test_shards(shards):
    """Rows for the cluster `remote` leave the process, and those for `both` are divided."""
    await shards.query("CREATE TABLE t (n UInt8) ORDER BY n")
    for cluster, rows in ("remote", "(10), (11)"), ("both", "(20), (21)"):
        engine = f"Distributed({cluster}, {shards.local.name}, t, n)"
        await shards.local.query(f"CREATE TABLE {cluster}_t AS t ENGINE = {engine}")
        await shards.local.query(f"INSERT INTO {cluster}_t VALUES {rows}", distributed_foreground_insert=1)
    assert (await shards.local.column("t"), await shards.remote.column("t")) == ([20], [10, 11, 21])
