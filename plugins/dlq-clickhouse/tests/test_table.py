"""Making the table, or using the operator's: grants, clusters and unfit definitions."""

import itertools

import pytest
from sidecar_dlq_clickhouse import schema

from sidecar.plugin import ClickHouseError, RowSender, Selection, UserError
from sidecar.testing import KEEPER, Database, OwnEngine, eventually

ALL = Selection(tenant="default", table="db.t")
COLUMNS = ", ".join(
    f"{name} {kind}" for name, kind in (schema.COLUMNS | dict.fromkeys(schema.LABELS, "String")).items()
)


@pytest.fixture
async def engine(tmp_path):
    """An engine of the test's own, not yet started."""
    server = OwnEngine(tmp_path)
    yield server
    await server.stop()


async def refused(store, letter, words):
    """Twice, so that advice which is repeated would show."""
    for _ in range(2):
        with pytest.raises(UserError, match=f"stay in NATS.*{words}"):
            await store.add("default", "db.t", [letter(0)])


async def definition(database, table="sidecar_dead_letters"):
    return (await database.query(f"SHOW CREATE TABLE {table}"))[0]["statement"]


async def test_the_table(open_store, letter, database):
    """It is named as the setting says, holds strings and times only, and says which format it has."""
    await open_store(table=f"{database.name}.dead 'ones'").add("default", "db.t", [letter(0)])
    columns = {row["name"]: row["type"] for row in await database.query("DESCRIBE `dead 'ones'`")}
    assert {name for name, kind in columns.items() if kind != "String"} == {"failed_at", "received_at"}
    assert await database.query(
        "SELECT id, target_table, error_code, format, payload FROM `dead 'ones'`"
    ) == [
        {
            "id": "id-0",
            "target_table": "db.t",
            "error_code": "27",
            "format": "JSONEachRow",
            "payload": '{"n":"x"}\n',
        }
    ]
    assert "format 1" in await definition(database, "`dead 'ones'`")


@pytest.mark.parametrize(
    ("settings", "words"), [({"table": ".x"}, "not a table name"), ({"ttl": "36500d"}, "at most")]
)
async def test_bad_settings_stop_the_start(settings, words, start):
    """A TTL that would overflow, and so delete at once, among them."""
    with pytest.raises(UserError, match=f"plugins.dlq-clickhouse.*{words}"):
        await start(settings=settings)


async def test_a_changed_ttl_reaches_the_table(start, database, drained):
    """By reload, with no new letter, and it still spares parked rows."""
    await database.create("t")
    sidecar = await start()
    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}])
    await drained(sidecar, 1)

    async def ttl():
        return [line for line in (await definition(database)).splitlines() if line.startswith("TTL")]

    def lasting(seconds):
        return [f"TTL toDateTime(failed_at) + toIntervalSecond({seconds}) WHERE reason != 'parked'"]

    assert await ttl() == lasting(90 * 86400)
    for setting, expected in [("0s", []), ("1h", lasting(3600))]:
        assert (await sidecar.reload(plugins={"dlq-clickhouse": {"ttl": setting}})).status == 200
        await eventually(ttl, expected)


async def test_an_operators_table_is_left_as_it_is(open_store, letter, database, advice):
    """With a warning if its TTL would take parked rows."""
    await database.create("mine", COLUMNS, clauses="ORDER BY position TTL toDate(failed_at) + 7")
    before = await definition(database, "mine")
    await open_store(table="mine").add("default", "db.t", [letter(0)])
    assert (await database.count("mine"), await definition(database, "mine")) == (1, before)
    assert ["may delete parked rows" in line["problem"] for line in advice()] == [True]


@pytest.mark.parametrize(
    ("clauses", "words"),
    [
        ("ENGINE = Null", "could lose"),
        ("ENGINE = ReplacingMergeTree ORDER BY tenant", "could lose"),
        ("ENGINE = MergeTree ORDER BY position COMMENT 'ingest-sidecar dead letters, format 2'", "upgrade"),
    ],
)
async def test_an_unfit_table_gets_no_letters(clauses, words, open_store, letter, database, stored):
    """One that could lose them, or has a later format."""
    await database.query(f"CREATE TABLE sidecar_dead_letters ({COLUMNS}) {clauses}")
    await refused(open_store(), letter, words)
    assert await stored() == 0


async def test_missing_columns(open_store, letter, database, advice):
    """The ALTER is logged once, reads are empty meanwhile, and after it the table works."""
    await database.create("sidecar_dead_letters", "id String, failed_at DateTime, payload String")
    await refused(store := open_store(), letter, "lacks columns")
    assert (await store.page(ALL, 1, 1), await store.count(ALL)) == ([], {})
    [line] = advice()
    await database.query(line["sql"])
    await store.add("default", "db.t", [letter(0)])
    assert await store.page(ALL, 1, 1) == [letter(0)]


async def test_grants(engine, open_store, letter, advice, start):
    """From a login that may only insert rows to one with the logged grant, and back."""
    await engine.start()
    admin = Database(engine.url, "d")
    try:
        await admin.open()
        await admin.create("t", "n UInt64, CONSTRAINT small CHECK n < 100")

        # It may not create the table: letters stay in NATS, where they can be listed and replayed.
        await engine.regrant("GRANT INSERT, SELECT, ALTER ON d.t")
        sidecar = await start(clickhouse={"url": engine.url, "database": "d"})
        await sidecar.ingest("t", [{"n": 1}, {"n": 100}])
        await eventually(lambda: sidecar.metric("sidecar_plugin_failures_total"))
        page = (await sidecar.ops("GET", "dlq")).json
        assert (len(page["dead_letters"]), page.get("warning")) == (1, None)
        await admin.query("ALTER TABLE t DROP CONSTRAINT small")
        assert (await sidecar.ops("POST", "dlq/replay")).json["tables"] == {"d.t": 1}
        await eventually(lambda: admin.column("t"), [1, 100])
        await sidecar.stop()
        [line] = advice()
        ddl, grant = line["sql"].split("; ")

        # It may fill the table but not empty it, which would strand parked rows.
        await engine.regrant(
            "GRANT CREATE TABLE, SELECT, INSERT ON d.*", "GRANT TABLE ENGINE ON ReplacingMergeTree"
        )
        await admin.query(ddl)
        await refused(store := open_store(engine.url, "d"), letter, "may not read, fill and delete")
        assert [line["sql"] for line in advice()[1:]] == [grant]
        assert await admin.count("sidecar_dead_letters") == 0

        await engine.regrant(grant.removesuffix(" TO `default`"))
        await store.add("default", "db.t", [letter(0), letter(1)])
        await store.resolve("default", "db.t", [letter(0).position])
        assert await store.page(ALL, 5, 1000) == [letter(1)]

        # Now a letter is there, so an empty answer would be a lie.
        await engine.regrant("GRANT INSERT ON d.t")
        with pytest.raises(ClickHouseError, match="Not enough privileges"):
            await store.count(ALL)
    finally:
        await admin.close()


async def test_several_urls(start, open_store, letter, database, proxy, advice, stored):
    """No table is made on one of them, and one that is not replicated gets no letters."""
    await database.create("t")
    sidecar = await start(clickhouse={"url": [database.url, proxy.url]})
    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}])
    [line] = await eventually(advice)
    assert "several servers" in line["problem"]
    assert "ON CLUSTER `{cluster}`" in line["sql"]
    assert await database.query("SHOW TABLES") == [{"name": "t"}]
    assert len(await sidecar.dead_letters()) == 1
    await sidecar.stop()

    await database.create("sidecar_dead_letters", COLUMNS)
    store = open_store()
    store.host.client.replicas = 2
    await refused(store, letter, "must be replicated")
    assert await stored() == 0


def pretend(store, marker, answers):
    """Answers the queries that hold `marker` as servers that the engine cannot be. Returns all SQL."""
    real, answers, seen = store.host.client.query, itertools.cycle(answers), []

    async def query(sql, settings=None):
        seen.append(sql)
        return [next(answers)] if marker in sql else await real(sql, settings)

    store.host.client.query = query
    return seen


async def test_a_load_balancer(open_store, letter, database):
    """No table is made when different servers answer."""
    pretend(store := open_store(), "hostName()", [{"host": "one"}, {"host": "two"}])
    await refused(store, letter, "several servers answer")
    assert await database.query("SHOW TABLES") == []


@pytest.mark.parametrize("kind", ["Replicated", "Shared"])
async def test_a_database_that_spreads_its_tables(kind, open_store, letter):
    """It is asked for the engine that spreads the rows too, and there is no falling back to a local one."""
    seen = pretend(store := open_store(), "system.databases", [{"database": kind, "shared": 0}])
    with pytest.raises(ClickHouseError):
        await store.add("default", "db.t", [letter(0)])
    [ddl] = [sql for sql in seen if sql.startswith("CREATE")]
    assert f"ENGINE = {kind}ReplacingMergeTree PARTITION" in ddl
    assert "ON CLUSTER" not in ddl


async def test_a_replicated_server(engine, open_store, letter, advice):
    """Its macros or tables give it away, and the table it is offered has every server as a replica."""
    engine.config = (
        f"<clickhouse>{KEEPER}<macros><shard>s1</shard><replica>r1</replica></macros></clickhouse>"
    )
    await engine.start()
    query = (store := open_store(engine.url, "default")).host.client.query
    await refused(store, letter, "replica} macro")
    await query("CREATE TABLE r (n UInt8) ENGINE = ReplicatedMergeTree('/r', 'r1') ORDER BY n")
    await refused(store, letter, "replicated tables")
    assert await query("SHOW TABLES FROM default") == [{"name": "r"}]

    # The engine runs no distributed DDL, but it can run what each server would.
    seen = pretend(named := open_store(engine.url, "default", cluster="main"), "no such query", [])
    with pytest.raises(ClickHouseError):
        await named.add("default", "db.t", [letter(0)])
    [ddl] = [sql for sql in seen if sql.startswith("CREATE")]
    assert ddl == advice()[0]["sql"].replace("{cluster}", "main")
    await query(ddl.replace(" ON CLUSTER `main`", ""))
    assert await query("SELECT zookeeper_path, replica_name FROM system.replicas WHERE table != 'r'") == [
        {"zookeeper_path": "/clickhouse/sidecar/main/default/sidecar_dead_letters", "replica_name": "s1-r1"}
    ]


RELEASED = (
    "CREATE TABLE sidecar_dead_letters (id String, position String, received_at DateTime64(9, 'UTC'), "
    "rows String, payload String, failed_at DateTime64(9, 'UTC'), tenant String, target_table String, "
    "reason String, error_code String, error String, format String, shape String, doubt String, "
    "sidecar String, namespace String) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(failed_at) "
    "ORDER BY (tenant, target_table, position) COMMENT 'ingest-sidecar dead letters, format 1'"
)
"""As release 0.1.0 made it, with `ttl = "0s"`."""


async def test_the_table_of_the_first_release_is_migrated(engine, open_store, letter, advice):
    """Without the grant for that it stays in use. Its older letters are still grouped and selected."""
    await engine.start()
    admin = open_store(engine.url, "default").host.database
    await admin.query(RELEASED)
    await engine.regrant("GRANT SELECT, INSERT, ALTER DELETE, ALTER UPDATE ON default.*")
    sender = RowSender("10.0.0.1", "app", "key 1", "r")
    store = open_store(engine.url, "default", ttl="0s")
    await store.add("default", "db.t", [letter(0, sender=sender), letter(1, code=6)])
    assert ["no columns for the letters' senders" in line["problem"] for line in advice()] == [True]
    assert len(await store.groups(ALL)) == 2

    await engine.regrant()
    await open_store(engine.url, "default", ttl="0s").add(
        "default", "db.t", [letter(2, sender=sender), letter(3, code=6)]
    )
    wanted = Selection(tenant="default", table="db.t", group=letter(0).cause_group)
    assert await store.page(wanted, 9, 1000) == [letter(0), letter(1, code=6), letter(2, sender=sender)]
    assert sorted(group.example.id for group in await store.groups(ALL)) == [f"id-{n}" for n in range(4)]
