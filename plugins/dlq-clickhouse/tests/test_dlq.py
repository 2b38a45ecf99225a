"""One suite for /v1/ops/dlq, run on NATS alone and on the store."""

import base64
from datetime import datetime, timedelta

import pytest

from sidecar.testing import eventually

SMALL = "n UInt64, CONSTRAINT small CHECK n < 100"
VIOLATED = 469


class DlqClient:
    def __init__(self, sidecar, database, drained):
        self.sidecar = sidecar
        self.database = database
        self._drained = drained

    async def fail(self, table, rows, *, total):
        """Sends rows, and waits until `total` letters are in their home."""
        await self.sidecar.ingest(table, rows)
        await self.settle(total)

    async def settle(self, total):
        await eventually(self.total, total)
        if self._drained:
            await self._drained(self.sidecar, total)

    async def ask(self, method, route, **filters):
        reply = await self.sidecar.ops(method, route, **filters)
        assert reply.status == 200, reply.body
        assert "warning" not in reply.json
        return reply.json

    async def total(self, **filters):
        return (await self.ask("GET", "dlq/stats", **filters))["total"]

    async def payloads(self, **filters):
        return [letter["payload"] for letter in await self.sidecar.dead_letters(**filters)]

    async def replays_end(self, table):
        await eventually(lambda: self.sidecar.field(table, "replay"), None)
        await eventually(lambda: self.sidecar.field(table, "backlog_rows"), 0)


@pytest.fixture(params=["nats", "store"])
async def dlq(request, start, start_sidecar, database, drained):
    await database.create("a", SMALL)
    await database.create("b", SMALL)
    if request.param == "store":
        return DlqClient(await start(), database, drained)
    return DlqClient(await start_sidecar(), database, None)


def rows(*numbers):
    return [{"n": n} for n in numbers]


def lines(*numbers):
    return [f'{{"n":{n}}}\n' for n in numbers]


async def test_nothing_failed(dlq, database):
    """Before the first letter every route answers empty, with no warning, and no table is made."""
    assert await dlq.ask("GET", "dlq/stats") == {"tables": {}, "total": 0}
    assert await dlq.ask("GET", "dlq", table="a") == {"dead_letters": [], "next": None}
    assert (await dlq.ask("POST", "dlq/replay"))["queued"] == 0
    assert (await dlq.ask("POST", "dlq/purge", table="a"))["purged"] == 0
    assert await database.query("SHOW TABLES") == [{"name": "a"}, {"name": "b"}]


async def test_list_pages_and_stats(dlq, database):
    """Pages give each letter once, in order and across tables, and stats agree with them."""
    await dlq.fail("a", rows(1, 100, 101, 102, 2), total=3)
    await dlq.fail("b", rows(3, 200, 201), total=5)

    pages, following = [], {}
    while following is not None:
        page = await dlq.ask("GET", "dlq", limit=2, **following)
        pages.append([letter["payload"] for letter in page["dead_letters"]])
        following = page["next"] and {"next": page["next"]}
    assert pages == [lines(100, 101), lines(102, 200), lines(201)]

    tables = {f"{database.name}.a": 3, f"{database.name}.b": 2}
    assert await dlq.ask("GET", "dlq/stats") == {"tables": tables, "total": 5}
    first = (await dlq.sidecar.dead_letters())[0]
    assert (first["reason"], first["code"], first["format"]) == ("bad_row", VIOLATED, "JSONEachRow")
    assert "small" in first["error"]


async def test_filters(dlq):
    """List and stats select the same letters by table, reason, code, time, id and text."""
    await dlq.fail("a", rows(1, 100), total=1)
    await dlq.fail("a", rows(2, "x"), total=2)
    await dlq.fail("b", rows(3, 200), total=3)
    early, invalid, late = letters = await dlq.sidecar.dead_letters()
    moment = (datetime.fromisoformat(invalid["failed_at"]) - timedelta(microseconds=1)).isoformat()

    for filters, expected in [
        ({"table": "a"}, [early, invalid]),
        ({"reason": "invalid"}, [invalid]),
        ({"code": VIOLATED}, [early, late]),
        ({"since": moment}, [invalid, late]),
        ({"until": moment}, [early]),
        ({"since": "0001-01-02", "until": "9999-01-01"}, letters),
        ({"id": [late["id"], early["id"]]}, [early, late]),
        ({"table": "b", "reason": "invalid"}, []),
        ({"id": "') OR 1 --\\"}, []),
        ({"search": '"N":200'}, [late]),
        ({"search": "constraint `SMALL`"}, [early, late]),
        ({"search": invalid["id"]}, [invalid]),
        ({"search": "%') OR 1 --\\"}, []),
    ]:
        assert await dlq.sidecar.dead_letters(**filters) == expected, filters
        assert await dlq.total(**filters) == len(expected), filters


async def test_replay(dlq, database):
    """A dry run moves nothing, and a replay that is run twice delivers each chosen row once."""
    await dlq.fail("a", rows(1, 100, 101), total=2)
    await dlq.fail("b", rows(2, 200), total=3)
    await database.query("ALTER TABLE a DROP CONSTRAINT small")

    dry = await dlq.ask("POST", "dlq/replay", table="a", dry_run=True)
    assert (dry["would_queue"], dry["queued"]) == (2, 0)
    assert await dlq.total() == 3

    assert (await dlq.ask("POST", "dlq/replay", table="a"))["queued"] == 2
    await dlq.ask("POST", "dlq/replay", table="a")
    await dlq.settle(1)
    await dlq.replays_end("a")
    await eventually(lambda: database.column("a"), [1, 100, 101])
    assert await dlq.payloads() == lines(200)


async def test_replay_of_a_row_that_is_still_bad(dlq):
    """It stays one letter, with its id."""
    await dlq.fail("a", rows(1, 100), total=1)
    [before] = await dlq.sidecar.dead_letters()
    await dlq.ask("POST", "dlq/replay")

    async def failed_again():
        return [letter["failed_at"] != before["failed_at"] for letter in await dlq.sidecar.dead_letters()]

    await eventually(failed_again, [True])
    await dlq.settle(1)
    [after] = await dlq.sidecar.dead_letters()
    assert after | {"failed_at": before["failed_at"], "error": before["error"]} == before


async def test_purge(dlq):
    """It takes the chosen letters and no others, and all of them only when told so."""
    await dlq.fail("a", rows(1, 100, 101, 102), total=3)
    await dlq.fail("b", rows(2, 200), total=4)
    middle = (await dlq.sidecar.dead_letters())[1]

    assert (await dlq.ask("POST", "dlq/purge", table="a", dry_run=True))["would_purge"] == 3
    assert (await dlq.sidecar.ops("POST", "dlq/purge")).status == 400
    assert (await dlq.ask("POST", "dlq/purge", id=middle["id"]))["purged"] == 1
    assert await dlq.payloads() == lines(100, 102, 200)
    await dlq.settle(3)

    assert (await dlq.ask("POST", "dlq/purge", all=True))["purged"] == 3
    await dlq.settle(0)


async def test_bytes_that_are_not_utf8(dlq, database):
    """They are listed, and replayed under their header, as they were sent."""
    await database.create("c", "n UInt64, s String, CONSTRAINT small CHECK n < 100")
    row = b'"\xff\xfe\\\t\n\x80",100\n'
    insert = {"query": f"INSERT INTO {database.name}.c FORMAT CSVWithNames"}
    reply = await dlq.sidecar.request("POST", dlq.sidecar.url, params=insert, data=b"s,n\nfine,1\n" + row)
    assert reply.status == 200, reply.body
    await dlq.settle(1)
    [letter] = await dlq.sidecar.dead_letters()
    assert base64.b64decode(letter["payload_base64"]) == row

    await database.query("ALTER TABLE c DROP CONSTRAINT small")
    await dlq.ask("POST", "dlq/replay")
    await eventually(lambda: database.column("c", "hex(s)"), ["66696E65", "FFFE5C090A80"])


async def groups(dlq, by="cause", **filters):
    return (await dlq.ask("GET", "dlq/stats", by=by, **filters))["groups"]


async def test_causes(dlq, database):
    """Largest first, with an example. Each group can be listed, replayed and purged alone."""
    await dlq.fail("a", [*rows(1, "x", -1, 1.5, 100, 101), {"m": 1}], total=6)
    await dlq.fail("b", rows(1, "x"), total=7)
    found = await groups(dlq, table="a")
    assert [(g["rows"], g["reason"], g["code"], g["problem"], g["column"]) for g in found] == [
        (3, "invalid", 0, "wrong value", "n"),
        (2, "bad_row", VIOLATED, "constraint small", ""),
        (1, "invalid", 0, "unknown field", "m"),
    ]
    values, constraint, _ = found
    [first, *_] = await dlq.sidecar.dead_letters(group=values["group"])
    assert values["example"] == {name: first[name] for name in ("id", "table", "error", "format", "payload")}
    assert values["first_failed_at"] == first["failed_at"] <= values["last_failed_at"]
    assert await dlq.payloads(group=values["group"], limit=1) == lines('"x"', -1, 1.5)
    assert (await dlq.ask("GET", "dlq/stats", by="cause", limit=1))["more_groups"] == 3

    assert (await dlq.ask("POST", "dlq/purge", group=values["group"]))["purged"] == 3
    await database.query("ALTER TABLE a DROP CONSTRAINT small")
    assert (await dlq.ask("POST", "dlq/replay", group=constraint["group"]))["queued"] == 2
    await eventually(lambda: database.column("a"), [1, 100, 101])
    await eventually(dlq.payloads, ['{"m":1}\n', *lines('"x"')])


async def test_senders(dlq):
    """A letter keeps its sender, also through a replay, and a cause can be broken down by sender."""
    for agent, numbers in (("old\t'app'", (100, "x")), ("new", (101,))):
        await dlq.sidecar.ingest("a", rows(1, *numbers), headers={"User-Agent": agent, "X-Request-Id": "r"})
    await dlq.settle(3)
    await dlq.ask("POST", "dlq/replay")
    await dlq.replays_end("a")
    await dlq.settle(3)
    old, new = await groups(dlq, "sender")
    assert [(g["rows"], g["address"], g["user_agent"]) for g in (old, new)] == [
        (2, "127.0.0.1", "old\t'app'"),
        (1, "127.0.0.1", "new"),
    ]
    [letter] = await dlq.sidecar.dead_letters(group=new["group"])
    assert letter["sender"] == {"address": "127.0.0.1", "user_agent": "new", "login": "", "request_id": "r"}
    assert [group["rows"] for group in await groups(dlq, "sender", group=letter["cause"])] == [1, 1]
