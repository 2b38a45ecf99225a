import gzip
import re
from urllib.parse import quote

import lz4.frame
from yarl import URL

from sidecar.formats.compression import compress
from sidecar.model import Table
from sidecar.testing import eventually
from tests.intake.support import patient  # noqa: F401
from tests.tools import ROOT

NAMES = [
    "Ünï 表",
    "a.b",
    "x'; DROP TABLE t; --",
    "`tick`",
    "back\\slash",
    "a/b?c#d%41",
    "*",
    ">",
    "line\nbreak",
]
NAMES += ["{p:String}", "FORMAT CSV", "dot.", "T", "t", "x" * 150]


async def test_bodies_as_people_send_them(start_sidecar, database):
    """Each gives the same rows as the clean one."""
    await database.create("t", "n UInt8, s String")
    sidecar, lines = await start_sidecar(), '{"n":1,"s":"é"}\n{"n":2,"s":"b"}\n'.encode()
    bodies = [
        (lines, {"Content-Type": "application/json"}),
        (lines, {"Content-Type": "application/x-www-form-urlencoded"}),
        (b"[" + lines.replace(b"\n", b",", 1) + b"]", {}),
        (b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n"), {}),
        (lines.replace(b",", b",\n  "), {}),
        (gzip.compress(lines), {"Content-Encoding": "gzip"}),
        (compress(lines), {"Content-Encoding": "zstd"}),
        (lz4.frame.compress(lines), {"Content-Encoding": "lz4"}),
        ("N; S\r\n1;é\r\n2;b".encode("cp1252"), {"Content-Type": "text/csv; charset=windows-1252"}),
        ("n\ts\n1\té\n2\tb\n".encode("utf-16"), {}),
    ]
    for body, headers in bodies:
        assert await sidecar.ingest("t", body, headers=headers) == {
            "accepted": 2,
            "dead_lettered": 0,
            "errors": [],
        }
    await eventually(
        lambda: database.column("t", "(n, s)"), [[1, "é"]] * len(bodies) + [[2, "b"]] * len(bodies)
    )


async def test_identical_requests_both_land(start_sidecar, database):
    """Also as batches of their own, which ClickHouse would take for repeats."""
    await database.create("t")
    sidecar = await start_sidecar()
    for _ in range(2):
        await sidecar.ingest("t", b'{"n":1}', wait=True)
    assert await database.column("t") == [1, 1]


async def test_digits_and_defaults(start_sidecar, database):
    """Large numbers keep every digit, and an absent key takes its DEFAULT, also in a rewritten row."""
    await database.create("t", "n UInt64, d Decimal(38, 10), s String DEFAULT 'absent'")
    sidecar, n, d = await start_sidecar(), "18446744073709551615", "12345678901234567890.1234567891"
    for body in (f'{{"n":{n},"d":{d}}}', f'{{"N":"{n}","D":{d}}}', f"n,d\n{n},{d}\n"):
        await sidecar.ingest("t", body.encode(), wait=True)
    assert await database.column("t", "(toString(n), toString(d), s)") == [[n, d, "absent"]] * 3


async def test_any_legal_table_name(start_sidecar, database):
    """A name stays a name in the URL, in NATS, in SQL and in the status, also after a restart."""
    sidecar = await start_sidecar()
    for n, name in enumerate(NAMES):
        await database.create(name)
        written = str(Table(database.name, name))
        await sidecar.ingest(written, [{"n": n}])
        url = URL(f"{sidecar.url}/v1/ingest/{quote(written, safe='')}", encoded=True)
        assert (await sidecar.request("POST", url, json={"n": n})).status == 200, name
    await sidecar.restart()
    for n, name in enumerate(NAMES):
        await eventually(lambda name=name: database.column(name), [n, n])
    listed = (await sidecar.ops("GET", "status")).json["tables"]
    assert sorted(Table.parse(lane["table"], "").name for lane in listed) == sorted(NAMES)


async def test_a_bad_url_names_its_mistake(start_sidecar, database):
    """Nothing is guessed, and nothing is stored."""
    await database.create("t")
    sidecar = await start_sidecar()
    for tail, says in {
        "": "name one table",
        "/t?table=u": "name one table",
        "?table=": "is not a table name",
        "?table=a%00b": "is not a table name",
        f"?table={'x' * 2000}": "at most 1024 bytes",
        "/t?wait=maybe": "true or false",
        "/t?wiat=true": "unknown parameter 'wiat'",
        "/t?date_order=ymd": "dmy or mdy",
    }.items():
        reply = await sidecar.request(
            "POST", URL(f"{sidecar.url}/v1/ingest{tail}", encoded=True), json={"n": 1}
        )
        assert reply.status == 400 and says in reply.json["error"], tail
    assert not sidecar.app.context.namespace.lanes


async def test_limits_of_the_queue(start_sidecar, database):
    """What no retry would mend is a 4xx that names the setting."""
    for table in "tu":
        await database.create(table, "s String")
    sidecar = await start_sidecar(queue={"max_tables": 1, "max_bytes": "4KiB"})
    await sidecar.ingest("t", [{"s": ""}])
    reply = await sidecar.post("u", [{"s": ""}])
    assert reply.status == 403 and "queue.max_tables" in reply.json["error"]
    reply = await sidecar.post("t", [{"s": str(7**n)} for n in range(300)])
    assert reply.status == 413 and "queue.max_bytes" in reply.json["error"]


async def test_a_request_that_misses_the_route_is_told_the_way(start_sidecar, database):
    """In JSON, like any refusal. A slash before the parameters is no miss."""
    await database.create("t")
    sidecar = await start_sidecar()
    for path, status in (("/v1/ingest/t", 405), ("/v1/ops/status", 404)):
        reply = await sidecar.request("GET", sidecar.url + path)
        assert reply.status == status and "POST rows to /v1/ingest/TABLE" in reply.json["error"]
    reply = await sidecar.request("POST", f"{sidecar.url}/v1/ingest/?table=t", data=b'{"n":1}')
    assert reply.json["accepted"] == 1


async def test_the_manuals_null_table_routes_rows(start_sidecar, database):
    statements = re.search(r"```sql\n(.*?);\n```", (ROOT / "docs/http-api.md").read_text(), re.DOTALL)[1]
    for statement in statements.split(";"):
        await database.query(statement)
    sidecar = await start_sidecar()
    rows = [{"kind": kind, "name": kind[0], "amount": 5} for kind in ("click", "order", "other")]
    await sidecar.ingest("incoming", rows, wait=True)
    assert await database.column("clicks", "name") == ["c"]
    assert await database.column("orders", "amount") == [5]
