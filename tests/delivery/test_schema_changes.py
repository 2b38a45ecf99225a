"""A row ends as it would have when it came, or as a dead letter that names the change."""

import json
import struct
import time

import pytest

from sidecar import catalog
from sidecar.catalog import Version, with_version
from sidecar.model import Column
from sidecar.testing import eventually
from tests.api.protocol.support import fate, send
from tests.delivery.support import NO_RETRY, ParkAtOnce, drained, key_of, order, replay, returned, stuck
from tests.servers import Login, own_engine, users


class HeldTable:
    """The table `t`, paused, whose looks the test decides."""

    def __init__(self, sidecar, database):
        self.sidecar, self.database = sidecar, database

    async def send(self, statement, body):
        body = body.encode() if isinstance(body, str) else body
        if statement == "ingest":
            await self.sidecar.ingest("t", body)
        else:
            assert fate(await send(self.sidecar, f"INSERT INTO t {statement}", body)) == "buffered"

    async def look(self):
        await self.sidecar.app.context.catalog.refresh(key_of(self.sidecar, "t"), at_once=True)

    async def alter(self, *changes):
        for change in changes:
            await self.database.query(change if change.split()[1] == "TABLE" else f"ALTER TABLE t {change}")

    async def outcome(self):
        """The table's rows as text, and the dead letters."""
        await order(self.sidecar, "resume", table="t")
        await drained(self.sidecar, "t")
        return await self.database.column("t", "toString(tuple(*))"), await self.sidecar.dead_letters()


@pytest.fixture
def paused(start_sidecar, database, monkeypatch):
    monkeypatch.setattr(catalog, "CONFIRM_SECONDS", 3600)
    monkeypatch.setattr(catalog, "CURRENT_SECONDS", 3600)

    async def start(columns, database=database, **sections):
        await database.create("t", columns)
        lane = HeldTable(await start_sidecar(**sections), database)
        await order(lane.sidecar, "pause", table="t")
        await lane.look()
        return lane

    return start


JSON, NX = "FORMAT JSONEachRow", "n UInt8, x String"
LETTER = None
# The columns, a request, a change; then the row if it is known to have come first, and if that is not known.
CHANGES = {
    "renamed": (NX, JSON, '{"n":1,"x":"a"}', "RENAME COLUMN x TO y", LETTER, LETTER),
    "renamed, in a header": (NX, "FORMAT CSVWithNames", "x,n\na,1\n", "RENAME COLUMN x TO y", LETTER, LETTER),
    "renamed, in a list": (NX, "(n, x) VALUES", "(1,'a')", "RENAME COLUMN x TO y", LETTER, LETTER),
    "renamed, and checked": (NX, "ingest", '{"n":1,"x":""}', "RENAME COLUMN x TO y", LETTER, LETTER),
    "another renamed": (NX, JSON, '{"n":1}', "RENAME COLUMN x TO y", "(1,'')", "(1,'')"),
    "another dropped": (NX, "FORMAT TSVWithNames", "n\n1\n", "DROP COLUMN x", "(1)", "(1)"),
    "dropped": (NX, "FORMAT CSV", "1,a\n", "DROP COLUMN x", LETTER, LETTER),
    "dropped and added": (NX, "FORMAT CSV", "1,a\n", "DROP COLUMN x, ADD COLUMN y String", LETTER, LETTER),
    "added": (NX, "FORMAT TSV", "1\ta\n", "ADD COLUMN y UInt8 DEFAULT 7 AFTER n", "(1,7,'a')", "(1,7,'a')"),
    "added, and defaults are off": (
        "n UInt8",
        f"SETTINGS input_format_defaults_for_omitted_fields = 0 {JSON}",
        '{"n":1}',
        "ADD COLUMN y UInt8 DEFAULT 7",
        "(1,7)",
        LETTER,
    ),
    "added, binary": (NX, "FORMAT RowBinary", b"\1\1a", "ADD COLUMN y UInt64", "(1,'a',0)", "(1,'a',0)"),
    "added, Values": (NX, "VALUES", "(1,'a')", "ADD COLUMN y UInt8 FIRST", "(0,1,'a')", "(0,1,'a')"),
    "reordered": (
        "a String, b String",
        "FORMAT TSV",
        "1\t2\n",
        "MODIFY COLUMN b String FIRST",
        "('2','1')",
        LETTER,
    ),
    "rescaled": (
        "n UInt32, x Decimal(9,2)",
        "(n, x) FORMAT RowBinary",
        struct.pack("<Ii", 1, 1250),
        "MODIFY COLUMN x Decimal(9,4)",
        "(1,12.5)",
        LETTER,
    ),
    "widened": ("x UInt8", "FORMAT RowBinary", b"\7", "MODIFY COLUMN x UInt64", "(7)", "(7)"),
    "widened, and defaults are off": (
        "n UInt8, x UInt8 DEFAULT 9",
        "SETTINGS input_format_defaults_for_omitted_fields = 0 VALUES",
        "(1,NULL)",
        "MODIFY COLUMN n UInt16",
        "(1,0)",
        "(1,0)",
    ),
    "narrowed": ("x UInt16", JSON, '{"x":300}', "MODIFY COLUMN x UInt8", LETTER, LETTER),
    "narrowed, and it fits": ("x UInt16", JSON, '{"x":30}', "MODIFY COLUMN x UInt8", "(30)", "(30)"),
    "narrowed, and checked": ("x UInt16", "ingest", '{"x":300}', "MODIFY COLUMN x UInt8", LETTER, LETTER),
    "no longer Nullable": (
        "x Nullable(UInt8)",
        JSON,
        '{"x":null}',
        "MODIFY COLUMN x UInt8 DEFAULT 9",
        LETTER,
        LETTER,
    ),
    "in another time zone": (
        "x DateTime('UTC')",
        "FORMAT CSV",
        "2026-01-01 00:00:00\n",
        "MODIFY COLUMN x DateTime('Asia/Tokyo')",
        "('2026-01-01 09:00:00')",
        LETTER,
    ),
    "given a time zone": (
        "x DateTime",
        "FORMAT CSV",
        "2026-01-01 00:00:00\n",
        "MODIFY COLUMN x DateTime64(0, 'Etc/GMT-9')",
        "('2026-01-01 09:00:00')",
        LETTER,
    ),
    "given a time zone, and a default fills it": (
        "n UInt8, x DateTime('UTC') DEFAULT '2026-01-01'",
        JSON,
        '{"n":1}',
        "MODIFY COLUMN x DateTime('Asia/Tokyo') DEFAULT '2026-01-01'",
        "(1,'2026-01-01 09:00:00')",
        LETTER,
    ),
    "an Enum added, Native": (
        "n UInt8",
        "FORMAT Native",
        b"\1\1\1n\5UInt8\1",
        "ADD COLUMN y Enum8('x' = 1)",
        "(1,'x')",
        LETTER,
    ),
    "another default": (
        "n UInt8, x UInt8 DEFAULT 5",
        JSON,
        '{"n":1}',
        "MODIFY COLUMN x DEFAULT 7",
        "(1,5)",
        LETTER,
    ),
    "made again": (
        NX,
        "FORMAT CSV",
        "1,a\n",
        "REPLACE TABLE t (x String, n UInt16) ENGINE = MergeTree ORDER BY n",
        "('a',1)",
        "('a',1)",
    ),
}


async def test_a_value_that_has_no_text_does_not_keep_a_row_from_its_old_columns(paused, database):
    """A null is stored in an Enum as 0, which ClickHouse cannot print. An added column makes no letter."""
    lane = await paused("n UInt8, x Enum8('a' = 1)")
    await lane.send("FORMAT JSONCompactEachRow", "[1,null]")
    await lane.alter("ADD COLUMN y UInt8")
    await order(lane.sidecar, "resume", table="t")
    await drained(lane.sidecar, "t")
    assert (await database.column("t"), await lane.sidecar.dead_letters()) == ([1], [])


@pytest.mark.parametrize("is_certain", [True, False], ids=["seen after", "not seen after"])
@pytest.mark.parametrize("case", CHANGES.values(), ids=CHANGES)
async def test_a_row_that_came_before_a_change(paused, case, is_certain):
    """Whether or not the table was seen between the two."""
    columns, statement, body, change, *outcomes = case
    lane = await paused(columns)
    await lane.send(statement, body)
    if is_certain:
        await lane.look()
    await lane.alter(change)
    rows, letters = await lane.outcome()
    if (expected := outcomes[not is_certain]) is LETTER:
        assert (rows, [letter["reason"] for letter in letters]) == ([], ["schema_changed"])
        assert letters[0]["error"].startswith("its table has changed: ")
    else:
        assert (rows, letters) == ([expected], [])


@pytest.mark.parametrize(
    ("columns", "change", "statement", "body", "expected"),
    [
        (NX, "RENAME COLUMN x TO y", JSON, '{"n":1,"y":"a"}', "(1,'a')"),
        (NX, "RENAME COLUMN x TO y", "FORMAT CSVWithNames", "n,y\n1,a\n", "(1,'a')"),
        (NX, "RENAME COLUMN x TO y", "(n, y) VALUES", "(1,'a')", "(1,'a')"),
        (NX, "ADD COLUMN y UInt8 AFTER n", "FORMAT TSV", "1\t2\ta\n", "(1,2,'a')"),
        ("x UInt8", "MODIFY COLUMN x UInt16", JSON, '{"x":300}', "(300)"),
        ("x UInt8", "MODIFY COLUMN x Nullable(UInt8)", JSON, '{"x":null}', "(NULL)"),
        ("x UInt8", "MODIFY COLUMN x String", "FORMAT CSV", "abc\n", "('abc')"),
    ],
)
async def test_a_row_that_came_after_a_change_that_was_not_seen_yet(
    paused, columns, change, statement, body, expected
):
    """It is not read by the definition that the sidecar remembered."""
    lane = await paused(columns)
    await lane.alter(change)
    await lane.send(statement, body)
    assert await lane.outcome() == ([expected], [])


async def test_a_row_that_passed_the_check_of_a_column_since_narrowed(paused):
    """It is checked again, and so is its replay."""
    lane = await paused("x UInt16")
    await lane.alter("MODIFY COLUMN x UInt8")
    catalog_ = lane.sidecar.app.context.catalog
    known = catalog_.get_and_schedule_refresh(key_of(lane.sidecar, "t"))
    known.versions = with_version(known.versions, Version((Column("x", "UInt8"),), time.time(), time.time()))
    await lane.send("ingest", '{"x":300}\n{"x":3}')  # as by a sidecar that has not seen what another has
    rows, letters = await lane.outcome()
    assert (rows, [letter["reason"] for letter in letters]) == (["(3)"], ["invalid"])
    await replay(lane.sidecar, "t")
    assert await lane.database.column("t", "x") == [3]


async def test_adding_a_column_under_traffic(paused):
    """Rows of the old width and then of the new all land, in few parts, and a bad row costs only itself."""
    lane = await paused(NX)
    await lane.send("FORMAT CSV", "".join(f"{n},old\n" for n in range(100)) + "bad,old\n100,old\n")
    await lane.alter("ADD COLUMN y UInt8 AFTER n")
    await lane.send("FORMAT CSV", "".join(f"{n},1,new\n" for n in range(101, 200)))
    rows, letters = await lane.outcome()
    assert set(rows) == {f"({n},0,'old')" if n <= 100 else f"({n},1,'new')" for n in range(200)}
    assert (len(rows), [letter["payload"] for letter in letters]) == (200, ["bad,old\n"])
    assert await lane.database.parts_written("t") <= 4


async def test_rows_across_several_changes_and_a_restart(paused):
    """Each is read by the version that it came under."""
    lane = await paused("a UInt8, b UInt8")
    for body, change in (("1,2\n", "MODIFY COLUMN b UInt8 FIRST"), ("4,3\n", "ADD COLUMN c UInt8 FIRST")):
        await lane.send("FORMAT CSV", body)
        await lane.look()
        await lane.alter(change)
        await lane.look()
    await lane.send("FORMAT CSV", "7,6,5\n")
    await lane.sidecar.restart()
    assert await lane.outcome() == (["(0,2,1)", "(0,4,3)", "(7,6,5)"], [])


async def test_a_dropped_column_holds_up_no_other_rows(paused):
    """A client that still lists it gets letters at once, with no grace for a lagging replica."""
    lane = await paused(NX)
    await lane.send("(n, x) FORMAT CSV", "1,a\n")
    await lane.alter("DROP COLUMN x")
    await lane.send("(n, x) FORMAT CSV", "2,a\n")
    await lane.look()
    await lane.send("(n) FORMAT CSV", "3\n")
    rows, letters = await lane.outcome()
    assert (rows, [letter["reason"] for letter in letters]) == (["(3)"], ["schema_changed"] * 2)


@pytest.mark.parametrize("statement", ["ingest", JSON])
async def test_rows_that_name_a_dropped_column_are_found_in_one_query(paused, proxy, statement):
    """Whatever kind of JSON value they give it. Among 300 of them, the rows that give none all land."""
    values = {"i": 1, "f": 0.5, "b": True, "a": [1], "m": {"k": 1}}
    columns = "n UInt16, i UInt8, f Float32, b Bool, a Array(UInt8), m Map(String, UInt8)"
    lane = await paused(columns, clickhouse={"url": proxy.url})
    rows = [{"n": n} | dict([pair] if pair else []) for n, pair in enumerate([*values.items(), None] * 60)]
    await lane.send(statement, "".join(json.dumps(row) + "\n" for row in rows))
    await lane.look()
    await lane.alter(", ".join(f"DROP COLUMN {name}" for name in values))
    landed, letters = await lane.outcome()
    assert (len(landed), len(letters)) == (60, 300)
    assert sum(b" AS answers" in each.text or " AS answers" in each.query for each in proxy.requests) == 1


async def test_a_replay_reads_an_unclear_row_as_before(paused):
    """That is what its letter says."""
    columns, statement, body, change, expected, _ = CHANGES["rescaled"]
    lane = await paused(columns)
    await lane.send(statement, body)
    await lane.alter(change)
    await lane.outcome()
    await replay(lane.sidecar, "t")
    assert await lane.outcome() == ([expected], [])


async def test_parked_rows_return_as_they_came(paused):
    """Though the table was changed while they were parked."""
    lane = await paused("a UInt8, b UInt8", with_plugins={"park": ParkAtOnce})
    await lane.send("FORMAT CSV", "1,2\n")
    await lane.database.break_table("t", "too_many_parts")
    await lane.outcome()
    await lane.alter("MODIFY COLUMN b UInt8 FIRST")
    await lane.database.heal("t")
    await returned(lane.sidecar, "t")
    assert await lane.outcome() == (["(2,1)"], [])


@pytest.mark.parametrize(
    ("change", "expected", "reasons"),
    [("ADD COLUMN y UInt8", "(1,'a',0)", []), ("RENAME COLUMN x TO y", "(1,'a')", ["in_doubt"])],
)
async def test_a_change_after_a_lost_reply(paused, proxy, change, expected, reasons):
    """The batch is not repeated: it keeps its token, in the table or as one letter."""
    lane = await paused(NX, clickhouse={"url": proxy.url}, backoff=NO_RETRY)
    await lane.send("FORMAT CSV", "1,a\n")
    proxy.lose_replies()
    await order(lane.sidecar, "resume", table="t")
    await stuck(lane.sidecar, "t", kind="server")
    await lane.alter(change)
    rows, letters = await lane.outcome()
    assert rows == [expected]
    assert [letter["reason"] for letter in letters] in ([], reasons)  # a server's query log spares the letter


async def test_row_binary_that_may_have_been_cut_wrongly_stays_whole(paused):
    """The old columns cut each of these rows in two, and neither half is a row that was sent."""
    lane = await paused("n UInt32")
    await lane.alter("MODIFY COLUMN n UInt64")
    bodies = [struct.pack("<QQ", 1, 2), struct.pack("<Q", 3)]
    for body in bodies:
        await lane.send("FORMAT RowBinary", body)
    rows, letters = await lane.outcome()
    assert (rows, [letter["payload"].encode() for letter in letters]) == ([], bodies)


async def test_without_the_grant_to_compare(paused, tmp_path):
    """A row that cannot be read both ways, or cast, is a letter."""
    async with own_engine(tmp_path, "d", users=users(app=Login("pw", ["GRANT INSERT ON d.*"]))) as (
        engine,
        database,
    ):
        login = {
            "url": engine.url,
            "database": "d",
            "user": "app",
            "password": "pw",
            "logins": [{"user": "default"}],
        }
        lane = await paused("x UInt16", database, clickhouse=login)
        await lane.send(JSON, '{"x":300}')
        await lane.look()
        await lane.send(JSON, '{"x":301}')
        await lane.alter("MODIFY COLUMN x UInt8")
        rows, letters = await lane.outcome()
        assert (rows, [letter["reason"] for letter in letters]) == ([], ["schema_changed"] * 2)
        await lane.sidecar.stop()


async def test_rows_older_than_the_history(paused, monkeypatch):
    """They are letters, since nobody knows any more what they were meant for."""
    monkeypatch.setattr(catalog, "MAX_VERSIONS", 2)
    lane = await paused(NX)
    await lane.send("FORMAT CSV", "1,a\n")
    for name in "yz":
        await lane.alter(f"ADD COLUMN {name} UInt8")
        await lane.look()
    rows, (letter,) = await lane.outcome()
    assert rows == [] and "changed too often" in letter["error"]


async def test_a_held_row_is_confirmed_unasked(start_sidecar, database):
    """The table is looked at soon after a row comes, so a later change leaves no doubt about that row."""
    await database.create("t", "a String, b String")
    lane = HeldTable(await start_sidecar(), database)
    await order(lane.sidecar, "pause", table="t")
    await lane.send("FORMAT TSV", "1\t2\n")
    sent, known = time.time(), lane.sidecar.app.context.catalog._with_lane[key_of(lane.sidecar, "t")]
    await eventually(lambda: known.refresh_task.done() and known.versions[-1].until > sent - 0.05)
    await lane.alter("MODIFY COLUMN b String FIRST")
    assert await lane.outcome() == (["('2','1')"], [])
