"""`send` and a replay report the rows that landed, apart from those that `dedupe` dropped."""

import asyncio
import json

import pytest

from sidecar.lanes import transitions
from tests.cli.support import Command, numbered
from tests.delivery.support import drained, order


@pytest.fixture
async def start(start_sidecar, database):
    await database.create("t", "n UInt64, CONSTRAINT small CHECK n < 100")
    return lambda dedupe: start_sidecar(tables={f"{database.name}.t": {"dedupe": dedupe}})


async def test_send_and_replay(start, database, tmp_path):
    """Each is given 16 rows, of which 4 are repeats."""
    command = Command(tmp_path, await start({"key": "n"}))
    numbers = [*range(12), 0, 3, 3, 11]
    rows = json.dumps(numbered(*numbers, *(100 + n for n in numbers))).encode()
    sent = (await command("send", "t", "-", "--piece-size", "100", stdin=rows, status=3)).out
    assert (
        "Sent 12 rows" in sent and "repeats by the table's dedupe: 4 rows" in sent and "not yet" not in sent
    )
    await database.query("ALTER TABLE t DROP CONSTRAINT small")
    replayed = (await command("dlq", "replay", "--strict")).out
    assert "Replayed 16 rows: 12 delivered, 0 failed again, 4 dropped as repeats." in replayed
    assert await database.count("t") == 24


async def test_a_file_that_is_sent_again(start, database, tmp_path):
    """With `body`, the second send lands nothing, and says so."""
    command, rows = Command(tmp_path, await start({"body": True})), json.dumps(numbered(1, 2)).encode()
    assert "Sent 2 rows" in (await command("send", "t", "-", stdin=rows)).out
    again = (await command("send", "t", "-", stdin=rows)).out
    assert "Sent 0 rows" in again and "dedupe: 2 rows" in again


@pytest.mark.parametrize(("remembered", "expected"), [(200, [0, 1, 2, 3]), (0, [0, None, None, None])])
async def test_each_receipt_has_its_own_repeats(start, monkeypatch, remembered, expected):
    """Also where requests share a chunk. A count that was forgotten is not reported as none."""
    monkeypatch.setattr(transitions, "MAX_OUTCOMES", remembered)
    sidecar, headers = await start({"key": "n"}), {"X-Sidecar-Receipt": "true"}
    await sidecar.ingest("t", numbered(1), wait=True)
    await order(sidecar, "pause", table="t")
    replies = await asyncio.gather(
        *(sidecar.post("t", numbered(10 + n, *[1] * n), headers=headers) for n in (1, 2, 3))
    )
    replies.insert(0, await sidecar.post("t", numbered(10), headers=headers))
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    found = []
    for reply in replies:
        query = {"table": "t", "id": reply.json["receipt"]}
        outcome = await sidecar.request("GET", f"{sidecar.url}/v1/receipt", params=query)
        found.append(outcome.json.get("deduplicated", 0))
    assert found == expected
