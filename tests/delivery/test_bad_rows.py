"""Bad rows become dead letters and the rest arrive, against the real engine."""

import base64
import random
import struct
import time

import pytest

from sidecar.testing import Proxy
from tests.delivery.support import (
    CHECKED,
    drained,
    lines,
    numbers_in,
    reasons_of,
    replay,
    store,
    stuck,
    without,
)
from tests.servers import own_engine, running

MANY = range(100_000)


@pytest.mark.parametrize(
    ("columns", "how", "code"),
    [
        ("n UInt64", "unparsable", 27),
        (CHECKED, "refused", 469),
        ("n UInt64, ok UInt8 DEFAULT 1, x Int64 MATERIALIZED intDiv(1, ok)", "refused", 153),
    ],
    ids=["unparsable", "constraint", "materialized"],
)
async def test_one_bad_row_in_100_000(start_sidecar, database, columns, how, code):
    """It leaves at most 5 parts, whether or not ClickHouse names the row."""
    await database.create("t", columns)
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(MANY, **{how: {61_803}}))
    await drained(sidecar, "t")
    assert await database.column("t") == without(MANY, {61_803})
    (letter,) = await sidecar.dead_letters()
    assert (numbers_in([letter]), letter["reason"], letter["code"]) == ([61_803], "bad_row", code)
    assert await database.parts_written("t") <= 5


async def test_1000_unparsable_rows_among_100_000(start_sidecar, database, record_property):
    """Each is found, and the rest leave under 100 parts."""
    bad = set(random.Random(1).sample(MANY, 1000))
    await database.create("t")
    sidecar = await start_sidecar()
    started = time.monotonic()
    await store(sidecar, "t", lines(MANY, unparsable=bad))
    await drained(sidecar, "t")
    record_property("seconds", round(time.monotonic() - started, 1))
    assert await database.column("t") == without(MANY, bad)
    letters = await sidecar.dead_letters()
    assert (numbers_in(letters), reasons_of(letters)) == (sorted(bad), {"bad_row": 1000})
    assert await database.parts_written("t") < 100


@pytest.mark.parametrize("format", ["JSONEachRow", "CSV", "TSV"])
async def test_many_bad_rows_of_two_kinds(start_sidecar, database, proxy, format):
    """Of 2,000 rows, a tenth cannot be parsed and a tenth break a constraint. A few queries name them all."""
    unparsable, refused = set(range(3, 2000, 10)), set(range(4, 2000, 10))
    body = lines(range(2000), unparsable=unparsable, refused=refused)
    if format != "JSONEachRow":
        cells = (f"{'x' * (n in unparsable)}{n},{int(n not in refused)}\n" for n in range(2000))
        body = "".join(cells).replace(",", "," if format == "CSV" else "\t").encode()
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await store(sidecar, "t", body, format)
    await drained(sidecar, "t")
    assert len(proxy.requests) <= 40
    assert await database.column("t") == without(range(2000), unparsable | refused)
    assert await database.parts_written("t") == 1
    letters = await sidecar.dead_letters()
    violations = [letter for letter in letters if letter["code"] == 469]
    assert (reasons_of(letters), len(violations)) == ({"bad_row": 400}, 200)
    assert not any("x" in letter["payload"] for letter in violations)


async def test_without_the_grant_for_a_dry_run(start_sidecar, tmp_path):
    """A login that may only read and insert still has its bad rows found, by real inserts."""
    bad = {7, 500, 998}
    async with own_engine(tmp_path, "default") as (engine, database), running(Proxy(engine.url)) as proxy:
        await database.create("t")
        await engine.regrant("GRANT SELECT, INSERT ON default.*")
        sidecar = await start_sidecar(clickhouse={"url": proxy.url, "database": "default"})
        await store(sidecar, "t", lines(range(1000), unparsable=bad))
        await drained(sidecar, "t")
        assert {sent.status for sent in proxy.requests if "FUNCTION null" in sent.query} in ({403}, {500})
        assert await database.column("t") == without(range(1000), bad)
        assert numbers_in(await sidecar.dead_letters()) == sorted(bad)
        await sidecar.stop()


@pytest.mark.parametrize(
    ("how", "good", "untried"), [("unparsable", 0, 9984), ("refused", 0, 0), ("unparsable", 5000, 0)]
)
async def test_a_bad_deploy(start_sidecar, database, proxy, how, good, untried):
    """All rows from some point on are bad. Where none can be parsed, only a sample is tried alone."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await store(sidecar, "t", lines(range(10_000), **{how: range(good, 10_000)}))
    await drained(sidecar, "t")
    letters = await sidecar.dead_letters()
    assert await database.column("t") == list(range(good))
    assert numbers_in(letters) == list(range(good, 10_000))
    assert reasons_of(letters)["mostly_bad"] == untried
    assert len(proxy.requests) <= 40


@pytest.mark.parametrize("how", ["unparsable", "refused"])
async def test_a_run_of_bad_rows_before_many_good_ones(start_sidecar, database, how):
    """The run does not condemn what follows it."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(range(3000), **{how: range(40)}))
    await drained(sidecar, "t")
    assert await database.column("t") == list(range(40, 3000))
    assert reasons_of(await sidecar.dead_letters()) == {"bad_row": 40}


@pytest.mark.parametrize(
    ("format", "before", "bad", "after"),
    [
        ("CSV", b'1,"a\nb"\n', b'x,"c\n""d"\r\n', b"3,e\n"),
        ("TSV", b"1\ta\\\nb\n", b"x\t\xff\x00\n", b"3\te\n"),
        ("CSVWithNames", b"s,n\na,1\n", b"b,x\n", b"c,3\n"),
        ("TSVWithNamesAndTypes", b"s\tn\nString\tUInt64\na\t1\n", b"b\tx\n", b"c\t3\n"),
        ("JSONCompactEachRow", b'[1,"a"]\n', b'[ "x" , "]" ]\n', b'[3,"e"]\n'),
        ("Values", b"(1,'a'),", b"('x',')('), ", b"(3,'e')"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_formats(start_sidecar, database, format, before, bad, after):
    """The letter has the exact bytes of the bad record, and a replay leaves it the same letter."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_sidecar()
    await store(sidecar, "t", before + bad + after, format)
    await drained(sidecar, "t")
    (first,) = await sidecar.dead_letters()
    assert await replay(sidecar, "t") == 1
    (letter,) = await sidecar.dead_letters()
    exact = letter.get("payload_base64")
    assert (base64.b64decode(exact) if exact else letter["payload"].encode()) == bad
    assert (letter["id"], letter["format"], letter["rows"]) == (first["id"], format, 1)
    assert before.startswith(letter["header"].encode())
    assert bool(letter["header"]) == ("WithNames" in format)
    assert await database.column("t") == [1, 3]


async def test_a_format_without_separators(start_sidecar, database):
    """The bad row of a binary body is one letter, harms no neighbour, and can be replayed."""
    await database.create("t", "n UInt64, CONSTRAINT small CHECK n < 100")
    sidecar = await start_sidecar()
    for numbers in ((1, 2), (3, 100), (4, 5)):
        await store(sidecar, "t", struct.pack("<2Q", *numbers), "RowBinary")
    await drained(sidecar, "t")
    assert await database.column("t") == [1, 2, 3, 4, 5]
    (letter,) = await sidecar.dead_letters()
    assert letter["payload"] == '{"n":100}\n'
    await database.query("ALTER TABLE t DROP CONSTRAINT small")
    await replay(sidecar, "t")
    assert await database.column("t") == [1, 2, 3, 4, 5, 100]


async def test_values_that_imitate_an_error(start_sidecar, database):
    """A value that poses as a view's failure or names another row costs only its own row."""
    await database.create("t", "n UInt64, s String, CONSTRAINT empty CHECK s = ''")
    sidecar = await start_sidecar()
    poses = {2: "(at row 1)", 5: ": while pushing to view a.b. (X) (version 1", 7: "is violated at row 99"}
    await sidecar.ingest("t", [{"n": n, "s": poses.get(n, "")} for n in range(10)], wait=True)
    assert await database.column("t") == without(range(10), poses)
    assert numbers_in(await sidecar.dead_letters()) == list(poses)


async def test_dead_letters_off(start_sidecar, database):
    """A bad row then holds its own lane alone, status says why, and nothing is lost."""
    table = await database.create("t", CHECKED)
    await database.create("other")
    sidecar = await start_sidecar(tables={table: {"dead_letters": {"enabled": False}}})
    await store(sidecar, "t", lines(range(5), refused={2}))
    await stuck(sidecar, "t", attempts=2)
    assert "dead letters are off" in await sidecar.field("t", "last_error")
    assert (await sidecar.ingest("other", [{"n": 1}], wait=True))["accepted"] == 1
    assert (await database.count("t"), await sidecar.dead_letters()) == (0, [])
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")
    await drained(sidecar, "t")
    assert await database.column("t") == list(range(5))
