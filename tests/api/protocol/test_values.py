"""Values with conversions and parameters, from the request to the table."""

from sidecar.testing import eventually
from tests.api.protocol.support import fate, lands, send
from tests.servers import needs_json


async def test_fixed_values_are_buffered_and_a_bad_one_is_one_readable_letter(start_sidecar, database):
    """Whatever is wrong with a conversion, its row alone becomes a dead letter, with its values in it."""
    await database.create("t", "n UInt8, at DateTime('UTC')")
    sidecar = await start_sidecar()
    await sidecar.ops("POST", "pause", table="t")
    good = [
        "toDateTime('1767225600')",
        "fromUnixTimestamp64Nano(1767225600000000000)",
        "{at:DateTime('UTC')}",
    ]
    bad = [
        "CAST('x', 'DateTime')",
        "toDateTime(1, 'Mars')",
        "toDate()",
        "CAST('1' AS Nonsense)",
        "toDateTime64(1, 3, 4)",
    ]
    for n, value in enumerate(good * 2 + bad):
        statement = f"INSERT INTO t VALUES ({{n:UInt8}}, {value})"
        reply = await send(sidecar, "", statement.encode(), param_n=n, param_at="2026-01-01 00:00:00")
        assert fate(reply) == "buffered"
    await sidecar.ops("POST", "resume", table="t")
    await lands(database, list(range(6)))
    assert set(await database.column("t", "toString(at)")) == {"2026-01-01 00:00:00"}

    async def payloads():
        return sorted(letter["payload"] for letter in await sidecar.dead_letters())

    expected = [f"(CAST('{n}', 'UInt8'), {value})\n" for n, value in enumerate(bad, 6)]
    await eventually(payloads, sorted(expected))


@needs_json
async def test_an_expression_does_not_change_a_later_requests_dynamic_value(start_sidecar, database):
    """In one insert, ClickHouse would read a NULL that follows an expression as text."""
    await database.create("t", "n UInt8, v Dynamic")
    sidecar = await start_sidecar()
    await sidecar.ops("POST", "pause", table="t")
    for n, value in enumerate(["toDateTime(5)", "NULL"]):
        assert fate(await send(sidecar, f"INSERT INTO t VALUES ({n}, {value})")) == "buffered"
    await sidecar.ops("POST", "resume", table="t")
    await lands(database, ["DateTime", "None"], expression="toString(dynamicType(v))")
