"""Causes and senders. The store plugin's tests run the routes on NATS and on its table."""

import asyncio
from collections import Counter

from msgspec.structs import replace

from sidecar.plugin import hookimpl
from sidecar.testing import eventually


async def insert(sidecar, table, clauses, body, **params):
    query = {"query": f"INSERT INTO {table} {clauses}", **params}
    reply = await sidecar.request("POST", sidecar.url, params=query, data=body)
    assert reply.status == 200, reply.body


async def groups(sidecar, by="cause"):
    return (await sidecar.ops("GET", "dlq/stats", by=by)).json["groups"]


async def test_clickhouses_errors_name_their_column(start_sidecar, database):
    """In each format's own words. Wrong values in one column are one cause, whatever their codes."""
    table, sidecar = (
        await database.create("t", "n UInt8, `a b` FixedString(2), u UUID"),
        await start_sidecar(),
    )
    sent = [
        ("FORMAT JSONEachRow", '{"n":"x"}{"a b":"xxx"}{"u":"zz"}'),
        ("(n, `a b`) FORMAT CSV", "1x,a\n1,xxx\n"),
        ("(`a b`, n) FORMAT TSV", "a\tx\nxxx\t1\n"),
        ("(n, u) FORMAT CSV", "1," + "z" * 36),
        ("SETTINGS input_format_skip_unknown_fields=0 FORMAT JSONEachRow", '{"q: r":1}'),
    ]
    for clauses, body in sent:
        await insert(sidecar, table, clauses, body)
    await eventually(lambda: sidecar.field("t", "dead_letters"), 9)
    assert {(g["problem"], g["column"]): g["rows"] for g in await groups(sidecar)} == {
        ("wrong value", "a b"): 3,
        ("wrong value", "n"): 3,
        ("wrong value", "u"): 2,
        ("unknown field", "q: r"): 1,
    }


async def test_requests_that_share_a_write_keep_their_own_senders(start_sidecar, database):
    """On both entrances. A key is named by its place, and a header that is not text does no harm."""
    table = await database.create("t", "n UInt64, CONSTRAINT small CHECK n < 100")
    sidecar = await start_sidecar(
        tenants={"default": {"keys": ["first-key", "second-key"], "allow_anonymous": True}}
    )
    await insert(sidecar, table, "FORMAT CSV", "0")
    before = await sidecar.metric("sidecar_store_seconds_count")
    await asyncio.gather(
        *(
            insert(sidecar, table, "FORMAT CSV", "1\n" * (n % 3) + f"{n}\n2", query_id=f"q {n}")
            for n in range(100, 120)
        )
    )
    assert await sidecar.metric("sidecar_store_seconds_count") - before < 20
    login = {"Authorization": "Bearer second-key", "User-Agent": "é" * 300}
    await sidecar.ingest("t", [{"n": 1}, {"n": 999}], headers=login)
    await eventually(lambda: sidecar.field("t", "dead_letters"), 21)
    *theirs, ours = await sidecar.dead_letters()
    assert [x["sender"]["request_id"] for x in theirs] == [f"q {x['payload'].strip()}" for x in theirs]
    assert (ours["sender"]["login"], ours["sender"]["user_agent"]) == ("key 2", "é" * 200)
    assert [(g["login"], g["rows"]) for g in await groups(sidecar, "sender")] == [
        ("default", 20),
        ("key 2", 1),
    ]


class ReleasedStore:
    """Written for release 0.1.0: it cannot sum letters up, and takes no notice of a selection's group."""

    def __init__(self):
        self.letters = {}

    @hookimpl
    async def setup(self, host):
        host.add_store(self)

    @hookimpl
    async def on_dead_letter(self, event):
        self.letters |= {letter.position: letter for letter in event.letters}

    async def page(self, selection, limit, max_bytes):
        return list(filter(replace(selection, group=None).matches, self.letters.values()))[: min(limit, 2)]

    async def count(self, selection):
        return Counter(x.table for x in filter(replace(selection, group=None).matches, self.letters.values()))

    async def resolve(self, tenant, table, positions):
        self.letters = {at: letter for at, letter in self.letters.items() if at not in positions}


async def test_a_store_that_knows_no_groups(start_sidecar, database):
    """Its letters are grouped all the same, and a purge of one group takes no other's."""
    await database.create("t")
    sidecar = await start_sidecar(with_plugins={"store": (store := ReleasedStore())})
    await sidecar.ingest("t", [{"n": 1}, *[{"n": "x"}] * 5, {"m": 1}, {"n": "y"}])
    await eventually(lambda: len(store.letters), 7)
    await eventually(lambda: sidecar.metric("sidecar_budget_used_bytes"), 0)
    values, unknown = await groups(sidecar)
    assert (values["rows"], unknown["rows"]) == (6, 1)
    assert (await sidecar.ops("GET", "dlq/stats", group=unknown["group"])).json["total"] == 1
    assert (await sidecar.ops("POST", "dlq/purge", group=unknown["group"])).json["purged"] == 1
    assert len(store.letters) == 6
    assert (await sidecar.ops("POST", "dlq/purge", group="")).status == 400
