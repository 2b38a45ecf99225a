"""Data folders that release 0.2.0 left when it was killed in the middle of its work. See `make.py`."""

import base64
import json
import re
import tarfile
from pathlib import Path

import aiohttp
import pytest

from sidecar.testing import Database, eventually


async def restore_clickhouse(url, statements):
    """Sends what the release sent, so that the tables have the same rows under the same tokens."""
    async with aiohttp.ClientSession() as session:
        for sent in statements:
            params = {name: str(value) for name, value in sent["settings"].items()}
            headers = {}
            if body := base64.b64decode(sent.get("body", "")):
                params["query"] = sent["statement"]
            if sent.get("encoding"):
                headers["Content-Encoding"] = sent["encoding"]
            data = body or sent["statement"]
            async with session.post(url, params=params, data=data, headers=headers) as reply:
                assert reply.ok != sent.get("fails", False), await reply.text()


def numbers_in(letters):
    """Each row holds the text "row N", in whatever format it is."""
    return sorted(int(n) for letter in letters for n in re.findall(r"row (\d+)", letter["payload"]))


@pytest.mark.min_clickhouse("26.1", "the settings of the recorded inserts")
@pytest.mark.parametrize(
    ("archive", "last_inserts", "disabled"),
    [
        ("delivery", "landed", []),
        ("delivery", "lost", []),
        ("letters-in-nats", "landed", ["dlq-clickhouse"]),
        ("letters-in-nats", "lost", []),
        ("letters-in-store", "landed", []),
    ],
    ids=str,
)
async def test_interrupted_work_is_finished_whole_and_once(
    archive, last_inserts, disabled, start_process, clickhouse_url, tmp_path
):
    """Each row ends once in its table or among the letters, whether or not the inserts in doubt landed."""
    with tarfile.open(Path(__file__).with_name(f"{archive}.tar.xz")) as files:
        files.extractall(tmp_path, filter="data")
    contents = json.loads((tmp_path / "contents.json").read_text())
    statements, expected = contents["statements"], contents["expected"]
    if last_inserts == "lost":
        statements = [sent for sent in statements if not sent.get("unconfirmed")]
    database = Database(clickhouse_url, contents["clickhouse"]["database"])

    async def is_finished():
        lanes = (await sidecar.ops("GET", "status")).json["tables"]
        return not any(lane["backlog_rows"] or lane["parked_rows"] or lane["replay"] for lane in lanes)

    async def differences():
        found = {}
        for table, wanted in expected.items():
            outcome = {
                "target": wanted["target"],
                "rows": await database.column(wanted["target"], "toUInt64(n)"),
                "letters": numbers_in(await sidecar.dead_letters(table=table)),
            }
            if outcome != wanted:
                found[table] = outcome
        return found

    await database.open()
    try:
        await restore_clickhouse(clickhouse_url, statements)
        sidecar = await start_process(
            server={"data_dir": str(tmp_path / "data")},
            clickhouse=contents["clickhouse"],
            tables=contents["tables"],
            plugins={"dlq-clickhouse": {"ttl": "0s"}, "disabled": disabled},
        )
        await eventually(is_finished)
        await eventually(differences, {})
        await eventually(is_finished)  # parked rows may have begun their return since
        assert await differences() == {}

        letters = sum(len(wanted["letters"]) for wanted in expected.values())
        assert (await sidecar.ops("GET", "dlq/stats")).json["total"] == letters
        if not disabled:
            await eventually(lambda: database.count("sidecar_dead_letters"), letters)
        assert not [lane for lane in (await sidecar.ops("GET", "status")).json["tables"] if lane["loss"]]
    finally:
        await database.query(f"DROP DATABASE {database.name}", database="default")
        await database.close()
