import contextlib
import re

import pytest

from sidecar.check import check_source
from sidecar.embedded.data_dir import lock_data_dir
from sidecar.settings.load import Source
from sidecar.testing.ports import Port
from tests.lanes.support import OwnNats
from tests.servers import Login, closed_port, own_engine
from tests.tools import need


@pytest.fixture
def check(database, tmp_path):
    """The findings that are not ok, as lines."""

    async def run(*tables, monitor="", **sections):
        settings = {
            "server": {"data_dir": str(tmp_path / "data")},
            "clickhouse": {"url": database.url, "database": database.name},
            "queue": {"max_bytes": "8MiB"},
            "dead_letters": {"max_bytes": "1MiB"},
        }
        report = await check_source(Source(None, {}, settings | sections), "default", tables, monitor)
        found = [f for f in report.findings if f.severity != "ok"]
        assert report.ok == all(f.severity == "warning" for f in found)
        return [
            f"{f.severity} {f.subject}: {f.message} -> {f.remedy}".replace(f"{database.name}.", "")
            for f in found
        ]

    return run


def match(lines, *patterns):
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.search(pattern, line, re.DOTALL), line


async def test_a_sound_setup_passes_and_nothing_is_touched(check, database, tmp_path):
    """No row is written, not even through a view, and a running sidecar's folder is left alone."""
    for table in ("t", "counts"):
        await database.create(table)
    await database.query("CREATE MATERIALIZED VIEW v TO counts AS SELECT count() AS n FROM t")
    with lock_data_dir(tmp_path / "data"):
        before = {path: path.read_bytes() for path in (tmp_path / "data").iterdir()}
        assert await check() == []
        assert {path: path.read_bytes() for path in (tmp_path / "data").iterdir()} == before
    assert [await database.count("t"), await database.count("counts")] == [0, 0]


async def test_each_part_that_is_wrong_is_named(check, database, tmp_path):
    """One fault does not hide the next."""
    match(await check(batch={"max_rowz": 1}), "error settings: .*max_rowz")
    (tmp_path / "file").touch()
    with closed_port() as nowhere:
        found = await check(
            plugins={"enabled": ["absent"]},
            nats={"binary": str(tmp_path / "none")},
            server={"data_dir": str(tmp_path / "file/data")},
            clickhouse={"url": f"http://{nowhere}"},
        )
    match(found, "error plugins", "error NATS: nats.binary", "error disk", "error ClickHouse.*clickhouse.url")


async def test_a_table_matters_as_much_as_it_is_meant(check, database):
    """A fault is an error in a table that the settings name, and a warning in one that is merely there."""
    await database.create("frozen")
    await database.break_table("frozen", "too_many_parts")
    found = await check(tables={"absent": {}}, queue={"max_bytes": "900TiB"})
    match(
        found,
        "warning disk.*lower queue.max_bytes",
        "error absent.*create",
        "warning frozen.*merges are behind",
    )


async def test_a_tenant_is_not_blamed_for_the_table_settings_that_it_inherits(check, database):
    """Where they name another tenant's table. One that no tenant may write to is still an error."""
    await database.create("t")
    tenants = {"other": {"clickhouse": {"database": f"{database.name}_other"}}}
    found = await check(tables={f"{database.name}.t": {}, "system.one": {}}, tenants=tenants)
    match(found, "error system.one", "error other: system.one")


PLAIN = "ENGINE = MergeTree ORDER BY n"
WINDOW = "SETTINGS non_replicated_deduplication_window = 1000"
WAYS = {
    PLAIN: "by the query log, reading its rows back, also after a crash .* no deduplication window",
    f"{PLAIN} {WINDOW}": "by its token, the query log, reading .* after a crash of ClickHouse$",
    f"{PLAIN} PARTITION BY at {WINDOW}": r"by the query log, reading .* partitioned by now\(\)",
    "ENGINE = SummingMergeTree ORDER BY n": "reading its rows back. After a crash .* `in_doubt` letter",
    "ENGINE = Memory": "by the query log. After a crash",
}


async def ways_of(database):
    clickhouse = {"url": database.url, "database": database.name}
    report = await check_source(Source(None, {}, {"clickhouse": clickhouse}), "default", ["t"])
    return [f.message for f in report.findings if f.subject == f"{database.name}.t"]


@pytest.mark.parametrize(("engine", "ways"), WAYS.items())
async def test_the_ways_to_settle_a_doubt(database, engine, ways):
    """A table as ClickHouse makes it gets no warning, and nothing more is claimed for it than is true."""
    await database.query(f"CREATE TABLE t (n UInt64, at DateTime DEFAULT now()) {engine}")
    match(await ways_of(database), ways)


async def test_a_replicated_table_is_safe_in_a_crash(replicas):
    await replicas.create("t")
    match(await ways_of(replicas.first), "by its token.* also after a crash .* while the table remembers")


SHARD = "<shard><replica><host>127.0.0.1</host><port>{}</port></replica></shard>"


async def test_clusters_logins_and_grants(check, tmp_path):
    """The table behind a Distributed one, and what a login lacks."""
    with closed_port() as one, closed_port() as two:
        shards = "".join(SHARD.format(address.partition(":")[2]) for address in (one, two))
        config = f"<clickhouse><remote_servers><two>{shards}</two></remote_servers></clickhouse>"
        async with own_engine(tmp_path / "engine", "d", config=config) as (engine, database):
            clickhouse = {"url": engine.url, "database": "d"}
            await database.query("SYSTEM FLUSH LOGS")  # a new server has no query log before this
            await database.create("open")
            await database.create("local", deduplicates=False)
            for name, engine_clause in {
                "random": "Distributed(two, d, open, rand())",
                "hashed": "Distributed(two, d, local, cityHash64(n, 'rand()'))",
                "far": "Distributed(two, d, elsewhere, n)",
            }.items():
                await database.query(f"CREATE TABLE {name} (n UInt64) ENGINE = {engine_clause}")
            found = await check("random", "hashed", "far", clickhouse=clickhouse)
            match(found, "far: an insert reaches a view or table that this login cannot see")
            await engine.regrant(default=Login("secret", ["GRANT SHOW ON *.*", "GRANT INSERT ON d.open"]))
            match(await check(clickhouse=clickhouse), "error ClickHouse.*clickhouse.password")
            found = await check("open", "local", clickhouse=clickhouse | {"password": "secret"})
            found = [line for line in found if "query log" not in line]  # only older servers need a grant
            match(
                found,
                "warning dry runs.*CREATE TEMPORARY TABLE",
                "warning d.open.*read back.*GRANT SELECT.* ON system.parts",
                "warning d.open.*read back.*GRANT SELECT ON `d`.`open`",
                "error d.local.*GRANT INSERT ON `d`.`local`",
            )

            await engine.regrant(default=Login("secret", ["GRANT ALL ON d.*"]))
            found = await check("open", clickhouse=clickhouse | {"password": "secret"})
            match([line for line in found if "views" in line], r"warning views.*GRANT SHOW TABLES ON \*\.\*")


@contextlib.asynccontextmanager
async def external_nats(folder, config):
    """Gives its settings and its monitoring URL."""
    monitor = Port()
    async with OwnNats(folder, f'http: "{monitor.address}"\n{config}', jetstream=None) as server:
        yield {"url": server.url, "namespace": "n"}, f"http://{monitor.address}"


async def test_external_nats_is_asked_for_what_the_settings_need(check, database, tmp_path):
    """Room, replicas, streams and syncing; and no stream is left behind."""
    await database.create("t")
    account = "accounts { A { jetstream { max_streams: 10 }, users: [{user: u, password: p}] } }"
    async with external_nats(
        tmp_path, f"jetstream {{ store_dir: a, max_file_store: 2MB }}\n{account}"
    ) as found:
        nats, monitor = found[0] | {"user": "u", "password": "p"}, found[1]
        match(await check(nats=nats, monitor=monitor), "max_file_store", "10 streams", "every 120s.*always")
        match(await check(nats=nats | {"replicas": 3}), "error JetStream.*replicas", "--nats-monitor")
        match(await check(nats=nats | {"password": "x"}), "error NATS.*refused our login")
        assert not list(tmp_path.glob("a/**/sidecar-check-*"))
    async with external_nats(tmp_path, "jetstream { store_dir: b, sync_interval: always }") as (
        nats,
        monitor,
    ):
        assert await check(nats=nats, monitor=monitor) == []
    async with external_nats(tmp_path, "") as (nats, _):
        match(await check(nats=nats), "error .*JetStream")


async def test_an_old_embedded_server_is_refused(check, database):
    """With the reason."""
    await database.create("t")
    match(await check(nats={"binary": need("nats-server-debian")}), "error NATS.*too old")
