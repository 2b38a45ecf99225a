"""Wrote the archives beside it: data folders of release 0.2.0, killed in the middle of its work.

`python -m tests.e2e.stored.interrupted.make PYTHON` takes the Python of an installation of that release. The
archives stay as they are. This file says what is in them, and `launcher.py` where each table was stopped.
"""

import asyncio
import contextlib
import json
import os
import struct
import sys
import tempfile
from pathlib import Path

from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.testing import Database, eventually
from tests.e2e.process import SidecarProcess, is_gone
from tests.e2e.stored.make import pack

HERE = Path(__file__).parent
DATABASE = "interrupted"
PARKED = "sidecar_rows_parked_total"
BAD = 1000
"""The tables refuse a row whose `n` is this or more."""

COLUMNS = "n UInt64, s String"
CONSTRAINED = f"{COLUMNS}, CONSTRAINT small CHECK n < {BAD}"
"""ClickHouse's error names the row."""
THROWING = f"{COLUMNS}, checked UInt8 MATERIALIZED throwIf(n >= {BAD})"
"""ClickHouse's error does not name the row."""
TABLE_SETTINGS = {
    f"{DATABASE}.search_split": {"settings": {"max_partitions_per_insert_block": 3}},
    f"{DATABASE}.search_deduped": {"dedupe": {"key": "n"}},
}


def with_bad(size, *places):
    return [n + BAD if n in places else n for n in range(size)]


def as_json(numbers):
    return "FORMAT JSONEachRow", b"".join(b'{"n":%d,"s":"row %d"}\n' % (n, n) for n in numbers)


def as_csv(numbers):
    return "FORMAT CSV", b"".join(b"%d,row %d\n" % (n, n) for n in numbers)


def as_tsv(numbers):
    return "FORMAT TSV", b"".join(b"%d\trow %d\n" % (n, n) for n in numbers)


def _string(n):
    text = b"row %d" % n
    return bytes([len(text)]) + text


def as_row_binary(numbers, layout="<Q"):
    return "FORMAT RowBinary", b"".join(struct.pack(layout, n) + _string(n) for n in numbers)


def as_native(numbers):
    first = b"\1n\6UInt64" + b"".join(struct.pack("<Q", n) for n in numbers)
    second = b"\1s\6String" + b"".join(map(_string, numbers))
    return "FORMAT Native", bytes([2, len(numbers)]) + first + second


class Scene:
    """The release and its ClickHouse, and where each row must be once the work is finished."""

    def __init__(self, sidecar, database, journal):
        self.sidecar = sidecar
        self.database = database
        self.expected = {}
        self._journal = journal

    def entries(self):
        return [json.loads(line) for line in self._journal.read_text().splitlines()]

    async def run(self, statement):
        await self.database.query(statement)
        with self._journal.open("a") as journal:
            journal.write(json.dumps({"statement": statement, "settings": {"database": DATABASE}}) + "\n")

    async def create(self, table, columns=CONSTRAINED, clauses=""):
        await self.run(
            f"CREATE TABLE {table} ({columns}) ENGINE = MergeTree {clauses} ORDER BY tuple() "
            "SETTINGS non_replicated_deduplication_window = 1000"
        )

    async def send(self, table, *requests):
        for clause, body in requests:
            query = {"query": f"INSERT INTO {DATABASE}.{table} {clause}"}
            reply = await self.sidecar.request("POST", self.sidecar.url, params=query, data=body)
            assert reply.headers.get("X-Sidecar-Buffered") == "1", (table, reply.body)

    @contextlib.asynccontextmanager
    async def paused(self, table):
        assert (await self.sidecar.ops("POST", "pause", table=table)).json["confirmed"]
        yield
        await self.sidecar.ops("POST", "resume", table=table)

    async def stopped(self, table):
        print("waiting for", table)
        await eventually(lambda: any(entry.get("stopped") == table for entry in self.entries()), timeout=30)

    async def interrupt(self, table, numbers, *requests, target=None):
        """Sends these requests as one batch, and waits until the launcher has stopped it."""
        async with self.paused(table):
            await self.send(table, *requests)
        await self.stopped(table)
        self.expect(table, numbers, target=target)

    def expect(self, table, numbers, *, limit=BAD, target=None):
        self.expected[table] = {
            "target": target or table,
            "rows": sorted(n for n in numbers if n < limit),
            "letters": sorted(n for n in numbers if n >= limit),
        }

    async def make_letters(self, table, numbers):
        """As one chunk of the dead-letter stream."""
        rows = [{"n": n, "s": f"row {n}"} for n in numbers]
        await self.sidecar.ingest(table, rows, wait=True)

    async def purge(self, table, numbers):
        letters = await self.sidecar.dead_letters(table=table)
        ids = [letter["id"] for letter in letters if json.loads(letter["payload"])["n"] in numbers]
        assert (await self.sidecar.ops("POST", "dlq/purge", table=table, id=ids)).json["purged"] == len(
            numbers
        )


async def searches(scene):
    for table, columns, numbers in (
        ("search_stride", THROWING, with_bad(300, 137, 250)),
        ("search_suspects", THROWING, with_bad(100, 20, 21, 70, 99)),
        ("search_hint", CONSTRAINED, with_bad(200, *range(5, 37), 150)),
        ("search_sample", THROWING, with_bad(160, *range(3, 35), 100)),
        ("search_letter_recorded", THROWING, with_bad(60, 17, 40)),
        ("search_letter_appended", THROWING, with_bad(60, 17, 40)),
    ):
        await scene.create(table, columns)
        later = list(range(500, 505))
        await scene.interrupt(table, numbers + later, as_json(numbers), as_csv(later))

    await scene.create("search_split", clauses="PARTITION BY n")
    await scene.interrupt("search_split", with_bad(12, 10), as_json(with_bad(12, 10)))

    await scene.create("search_deduped", THROWING)
    numbers = with_bad(40, 17)
    await scene.interrupt("search_deduped", numbers, as_json([*numbers[:5], *numbers, *numbers[30:]]))

    refusing = f"SELECT n, s FROM {{}} WHERE NOT throwIf(n >= {BAD})"
    await behind_views(scene, "search_postponed", refusing)
    requests = as_json([BAD]), as_csv([1, 2]), as_tsv([3, 4]), as_row_binary([5])
    await scene.interrupt("search_postponed", [BAD, 1, 2, 3, 4, 5], *requests, target="search_postponed_0")

    await behind_views(scene, "search_views", "SELECT n, s FROM {}", refusing)
    numbers = with_bad(20, 3, 11)
    await scene.interrupt("search_views", numbers, as_json(numbers), target="search_views_1")


async def behind_views(scene, table, *selects):
    await scene.run(f"CREATE TABLE {table} ({COLUMNS}) ENGINE = Null")
    for number, select in enumerate(selects):
        target = f"{table}_{number}"
        await scene.create(target, COLUMNS)
        await scene.run(f"CREATE MATERIALIZED VIEW {target}_view TO {target} AS {select.format(table)}")


async def conversions(scene):
    for table, numbers in (
        ("merged_whole", with_bad(40)),
        ("merged_ahead", with_bad(40)),
        ("merged_search", with_bad(40, 13, 35)),
        ("merged_letter_recorded", with_bad(40, 13, 35)),
    ):
        await scene.create(table, THROWING)
        first, *others = (as_row_binary(numbers[start : start + 10]) for start in range(0, 40, 10))
        await scene.interrupt(table, [*numbers, 500], first, as_json([500]), *others)

    numbers = with_bad(40, 13, 35)
    await scene.create("body_split", THROWING)
    await scene.interrupt("body_split", numbers, as_row_binary(numbers))
    await scene.create("blocks_split", THROWING)
    await scene.interrupt(
        "blocks_split", numbers, *(as_native(numbers[n : n + 10]) for n in range(0, 40, 10))
    )

    # A number that was sent for a DateTime column would be read as milliseconds by a DateTime64(3).
    seconds = f"n DateTime('UTC'), s String, checked UInt8 MATERIALIZED throwIf(toUInt64(n) >= {BAD})"
    casts = {
        "cast_text": (with_bad(40), [as_json(range(40))]),
        "cast_search": (numbers, [as_json(numbers)]),
        "cast_binary": (numbers, [as_row_binary(numbers[:20], "<I"), as_row_binary(numbers[20:], "<I")]),
    }
    async with contextlib.AsyncExitStack() as pauses:
        for table, (_, requests) in casts.items():
            await scene.create(table, seconds)
            await pauses.enter_async_context(scene.paused(table))
            await scene.send(table, *requests)
        await asyncio.sleep(6)  # for the look that confirms which columns the rows were written for
        for table in casts:
            await scene.run(f"ALTER TABLE {table} MODIFY COLUMN n DateTime64(3, 'UTC')")
    for table, (sent, _) in casts.items():
        await scene.stopped(table)
        scene.expect(table, sent)


async def replays(scene):
    """Each replay has four pages, and some rows of each fail again."""
    numbers = [n + BAD if n % 7 == 3 else n for n in range(BAD, BAD + 35)]
    for table in ("replay_recorded", "replay_appended", "replay_staged", "replay_inserted"):
        await scene.create(table)
        await scene.send(table, as_json(numbers))
        await eventually(lambda table=table: scene.sidecar.field(table, "dead_letters"), len(numbers))
        await scene.run(
            f"ALTER TABLE {table} DROP CONSTRAINT small, ADD CONSTRAINT larger CHECK n < {2 * BAD}"
        )
        assert (await scene.sidecar.ops("POST", "dlq/replay", table=table)).json["queued"] == len(numbers)
        await scene.stopped(table)
        scene.expect(table, numbers, limit=2 * BAD)


async def park(scene, table, *lots):
    """The table is read-only only here, so it has healed when a test opens the folder."""
    await scene.create(table)
    await scene.database.break_table(table)
    parked = []
    for numbers in lots:
        await scene.send(table, as_json(numbers))
        parked += numbers
        await eventually(lambda: scene.sidecar.metric(PARKED, {"table": f"{DATABASE}.{table}"}), len(parked))
    scene.expect(table, parked)


async def parked_rows(scene):
    await park(scene, "parked", [1, 2, 3], [4, BAD, 6])

    await park(scene, "parked_returning", range(15), range(15, 35))
    await scene.database.heal("parked_returning")
    await scene.stopped("parked_returning")

    # The table has the first batch, since only its view failed. The batch is parked whole, with its token.
    await scene.create("parked_in_doubt")
    failing = "SELECT throwIf(count() > 0) AS x FROM parked_in_doubt"
    await scene.run(f"CREATE MATERIALIZED VIEW failing ENGINE = Null AS {failing}")
    for numbers in ([1, 2, 3], [4, 5]):
        await scene.send("parked_in_doubt", as_json(numbers))
        await eventually(lambda: scene.sidecar.field("parked_in_doubt", "dead_letters"), numbers[-1])
    scene.expect("parked_in_doubt", [1, 2, 3, 4, 5])


def lots_of_five(count):
    return [list(range(BAD + 5 * lot, BAD + 5 * lot + 5)) for lot in range(count)]


async def holes(scene):
    """Purges take the first letter, a whole chunk, a part of one, and the last chunk."""
    await scene.create("holes", "n UInt8, s String")
    lots = lots_of_five(5)
    for numbers in lots:
        await scene.make_letters("holes", numbers)
    purged = [lots[0][0], *lots[1], *lots[2][1:3], *lots[4]]
    await scene.purge("holes", purged)
    scene.expect("holes", [n for numbers in lots for n in numbers if n not in purged])


async def partly_taken(scene):
    """The store has the first lot of letters. It has the second too, unrecorded. The third is in NATS."""
    lots = lots_of_five(3)
    everything = [n for numbers in lots for n in numbers]
    for table in ("taken_kept", "taken_purged", "taken_emptied", "taken_replayed"):
        await scene.create(table, "n UInt8, s String")
        await scene.make_letters(table, lots[0])
        stored = f"SELECT count() AS n FROM sidecar_dead_letters WHERE target_table = '{DATABASE}.{table}'"
        await eventually(lambda: any("INTO `interrupted`.`sidecar_dead" in str(e) for e in scene.entries()))
        await eventually(lambda stored=stored: scene.database.query(stored), [{"n": 5}])
        await scene.make_letters(table, lots[1])
        await scene.stopped(table)
        await scene.make_letters(table, lots[2])
    scene.expect("taken_kept", everything)

    for table, purged in (("taken_purged", everything[1::3]), ("taken_emptied", lots[1] + lots[2])):
        await scene.purge(table, purged)
        scene.expect(table, [n for n in everything if n not in purged])

    await scene.run("ALTER TABLE taken_replayed MODIFY COLUMN n UInt64")
    await scene.sidecar.ops("POST", "dlq/replay", table="taken_replayed")
    await eventually(lambda: scene.sidecar.field("taken_replayed", "finished_replays"))
    scene.expect("taken_replayed", everything, limit=2 * BAD)

    await park(scene, "taken_parked", [1, 2, 3], [4, 5], [6, 7])
    await scene.stopped("taken_parked")


ARCHIVES = {
    "delivery": ([searches, conversions], {"disabled": ["dlq-clickhouse", "parking"]}),
    "letters-in-nats": ([replays, parked_rows, holes], {"disabled": ["dlq-clickhouse"]}),
    "letters-in-store": ([replays, parked_rows, holes, partly_taken], {}),
}


async def make(python, directory, parts, plugins):
    journal = directory / "journal.ndjson"
    os.environ["JOURNAL"] = str(journal)
    # With a TTL, the letters in the archive would expire.
    plugins = {"dlq-clickhouse": {"ttl": "0s"}, "parking": {"after": "100ms"}, **plugins}
    async with contextlib.AsyncExitStack() as stack:
        engine = EmbeddedClickHouse(directory / "clickhouse")
        stack.push_async_callback(engine.stop)
        await engine.start()
        database = Database(engine.url, DATABASE)
        stack.push_async_callback(database.close)
        await database.open()
        sidecar = SidecarProcess(
            directory,
            python=python,
            launcher=[str(HERE / "launcher.py")],
            server={"name": "stored"},
            clickhouse={"url": engine.url, "name": "stored", "database": DATABASE},
            dead_letters={"keep_refused": True},
            tables=TABLE_SETTINGS,
            plugins=plugins,
        )
        await stack.enter_async_context(sidecar)
        scene = Scene(sidecar, database, journal)
        for part in parts:
            await part(scene)
        nats = sidecar.nats_pid
        await sidecar.kill()
        await eventually(lambda: is_gone(nats))
        if parked_rows in parts:
            await scene.run("DROP VIEW failing")
    contents = {
        "clickhouse": {"name": "stored", "database": DATABASE},
        "tables": TABLE_SETTINGS,
        "statements": statements(scene.entries()),
        "expected": scene.expected,
    }
    (directory / "contents.json").write_text(json.dumps(contents))


def statements(entries):
    """Marks the inserts that the sidecar cannot know to have reached ClickHouse."""
    sent = []
    for entry in entries:
        if "statement" in entry:
            sent.append(entry)
        elif entry["unconfirmed"]:
            into = f"INSERT INTO `{DATABASE}`.`{entry['stopped']}` "
            inserts = [earlier for earlier in sent if earlier["statement"].startswith(into)]
            inserts[-1]["unconfirmed"] = True
    return sent


if __name__ == "__main__":
    for name, (parts, plugins) in ARCHIVES.items():
        target = HERE / f"{name}.tar.xz"
        if not target.exists():
            with tempfile.TemporaryDirectory() as folder:
                asyncio.run(make(sys.argv[1], Path(folder), parts, plugins))
                pack(Path(folder), target)
            print(f"{target.name}: {target.stat().st_size:,} bytes")
