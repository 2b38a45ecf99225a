"""`python -m tests.e2e.stored.make NAME` writes a data folder with today's code, as `format-NAME.tar.xz`.

Once released, an archive stays as it is: every later release must deliver it. A new format gets a new one.
"""

import asyncio
import contextlib
import json
import random
import socket
import struct
import sys
import tarfile
import tempfile
from pathlib import Path

from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.testing import Database, Proxy, eventually
from sidecar.testing.proxy import writes_rows
from tests.e2e.process import SidecarProcess

COLUMNS = "n UInt64, s String, CONSTRAINT small CHECK n < 1000"
TABLES = ("backlog", "changed", "deduped", "intent", "letters", "parked", "paused")
SETTINGS = {"stored.deduped": {"dedupe": {"key": "n"}}}

# With messages of 4 KiB, a write of several of them still fits in a small archive.
_SMALL_MESSAGES = """
from unittest import mock
from sidecar.cli import main
with mock.patch("sidecar.lanes.stream._MESSAGE_BYTES", 4096):
    main()
"""


def rows(*numbers):
    return [{"n": n, "s": f"row {n}"} for n in numbers]


async def insert(sidecar, statement, body):
    query = {"query": f"INSERT INTO stored.{statement}"}
    reply = await sidecar.request("POST", sidecar.url, params=query, data=body)
    assert reply.headers.get("X-Sidecar-Buffered") == "1", (statement, reply.body)


async def write(sidecar, database, proxy):
    """Leaves something of each kind in the sidecar. Returns what a test needs to know of it."""
    await sidecar.ingest("letters", [*rows(1, 1000), {"n": "two", "s": "row two"}], wait=True)
    letters = await sidecar.dead_letters()
    assert len(letters) == 2

    await database.break_table("parked")
    await sidecar.ingest("parked", rows(1, 2, 3))
    await eventually(lambda: sidecar.field("parked", "dead_letters"), 3)

    assert (await sidecar.ops("POST", "pause", table="paused")).json["confirmed"]
    await sidecar.ingest("paused", rows(1, 2))

    assert (await sidecar.ops("POST", "pause", table="changed")).json["confirmed"]
    for first, line in (("s String", b"row 1,1\n"), ("n UInt64", b"2,row 2\n")):
        await database.query(f"ALTER TABLE changed MODIFY COLUMN {first} FIRST")
        await insert(sidecar, "changed FORMAT CSV", line)
        await asyncio.sleep(5)  # for the look that confirms which columns the row was written for

    await sidecar.ingest("deduped", rows(1), headers={"Idempotency-Key": "one"}, wait=True)
    await sidecar.ingest("backlog", rows(1), wait=True)
    await database.break_table("backlog")
    long = {"n": 8, "s": random.Random(1).randbytes(10_000).hex()}
    await sidecar.ingest("backlog", rows(2), headers={"Idempotency-Key": "two"})
    await sidecar.ingest("backlog", b"n,s\n3,row 3\n", headers={"Content-Type": "text/csv"})
    for statement, body in {
        "FORMAT TSVWithNames": b"s\tn\nrow 4\t4\n",
        "(s, n) VALUES": b"('row 5', 5)",
        "FORMAT RowBinary": struct.pack("<Q6p", 6, b"row 6"),
        "FORMAT Native": b"\2\1\1n\6UInt64" + struct.pack("<Q", 7) + b"\1s\6String\5row 7",
    }.items():
        await insert(sidecar, f"backlog {statement}", body)
    await sidecar.ingest("backlog", [long])

    committed = []

    def then_hang(exchange):
        if writes_rows(exchange) and "intent" in exchange.query:
            committed.append(exchange.params)
            proxy.hang()
        return bool(committed)

    proxy.lose_replies(1, then_hang)
    await sidecar.ops("POST", "pause", table="intent")
    for n in (1, 2):
        await insert(sidecar, "intent FORMAT RowBinary", struct.pack("<Q6p", n, b"row %d" % n))
    await sidecar.ops("POST", "resume", table="intent")
    await eventually(lambda: proxy.lost)
    await sidecar.ingest("intent", rows(3))
    await sidecar.ingest("deduped", rows(1, 2))
    (shown,) = await database.query(
        "SHOW CREATE TABLE deduped", show_table_uuid_in_table_create_query_if_not_nil=1
    )
    return {
        "clickhouse": {name: sidecar.settings["clickhouse"][name] for name in ("name", "database")},
        "columns": COLUMNS,
        "tables": SETTINGS,
        "committed": {
            "table": "intent",
            "token": committed[0]["insert_deduplication_token"],
            "query_id": committed[0]["query_id"],
            "rows": rows(1, 2),
        },
        # Ids count only for the very table that took their rows, and while it is not empty.
        "existing": {"deduped": [shown["statement"], "INSERT INTO deduped VALUES (1, 'row 1')"]},
        "delivers": {
            "backlog": [*rows(2, 3, 4, 5, 6, 7), long],
            "deduped": rows(1, 2),
            "intent": rows(1, 2, 3),
            "parked": rows(1, 2, 3),
        },
        "paused": {"paused": rows(1, 2), "changed": rows(1, 2)},
        "dead_letters": {"letters": letters},
    }


async def make(directory):
    async with contextlib.AsyncExitStack() as stack:
        engine = EmbeddedClickHouse(directory / "clickhouse")
        stack.push_async_callback(engine.stop)
        await engine.start()
        database, proxy = Database(engine.url, "stored"), Proxy(engine.url)
        stack.push_async_callback(database.close)
        stack.push_async_callback(proxy.stop)
        await proxy.start()
        await database.open()
        for table in TABLES:
            await database.create(table, COLUMNS)
        sidecar = SidecarProcess(
            directory,
            launcher=["-c", _SMALL_MESSAGES],
            server={"name": "stored"},
            clickhouse={"url": proxy.url, "name": "stored", "database": database.name},
            tables=SETTINGS,
            # Without a store, dead letters and parked rows stay in the folder.
            plugins={"disabled": ["dlq-clickhouse"], "parking": {"tables": {"parked": {"after": "100ms"}}}},
        )
        await stack.enter_async_context(sidecar)
        contents = await write(sidecar, database, proxy)
        assert await sidecar.terminate() == 0
    (directory / "contents.json").write_text(json.dumps(contents))


def pack(directory, target):
    data = [path for path in (directory / "data").rglob("*") if path.is_file() and "lock" not in path.name]
    files = [directory / "contents.json", *sorted(data)]
    names = (tempfile.gettempdir() + "/", socket.gethostname(), str(Path.cwd()))
    for path in files:
        for private in (name for name in names if len(name) > 4):  # a shorter one turns up by chance
            assert private.encode() not in path.read_bytes(), f"{path} holds {private}"
    with tarfile.open(target, "x:xz") as archive:
        for path in files:
            entry = tarfile.TarInfo(str(path.relative_to(directory)))
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format-{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(make(Path(folder)))
        pack(Path(folder), target)
    print(f"{target.name}: {target.stat().st_size:,} bytes")
