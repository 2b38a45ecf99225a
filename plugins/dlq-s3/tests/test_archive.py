"""The plugin in a real sidecar, against a real S3 server."""

import asyncio
import base64
import hashlib
import random
import re
import shlex
from pathlib import Path

import pytest
import structlog

from sidecar.testing import OwnEngine, eventually, need, running

README = (Path(__file__).parent.parent / "README.md").read_text()


@pytest.fixture(autouse=True)
async def table(database):
    return await database.create("t", "n UInt64, s String DEFAULT '', CONSTRAINT small CHECK n < 100")


async def failures(sidecar):
    return await sidecar.metric("sidecar_plugin_failures_total", {"plugin": "dlq-s3"})


async def archived(sidecar):
    return await sidecar.metric("sidecar_dlq_s3_archived_rows_total")


async def test_letters_are_archived(start, archive, table):
    """With their cause, under their tenant, table and day; and they can still be listed."""
    sidecar = await start()
    await sidecar.ingest("t", [{"n": 1}, {"n": 100}])
    await eventually(lambda: archived(sidecar), 1)
    [line], [letter], [key] = await archive.lines(), await sidecar.dead_letters(), await archive.keys()
    assert (line["target_table"], line["reason"], line["error_code"]) == (table, "bad_row", 469)
    assert all(line[name] == letter[name] for name in ("id", "payload", "error", "format", "sidecar"))
    assert re.fullmatch(rf"dead-letters/default/{table}/{line['failed_at'][:10]}/[\w-]+\.ndjson\.gz", key)


async def test_an_object_carries_its_checksum(start, archive, s3_proxy):
    """AWS requires one in a bucket with Object Lock."""
    sidecar = await start({"endpoint": s3_proxy.url})
    await sidecar.ingest("t", [{"n": 100}])
    await eventually(lambda: archived(sidecar), 1)
    [body] = await archive.bodies()
    checksum = s3_proxy.requests[-1].headers["x-amz-checksum-sha256"]
    assert base64.b64decode(checksum) == hashlib.sha256(body).digest()


async def test_one_copy_across_retries_and_a_restart(start, archive, s3_proxy):
    """S3 takes the object again and again while its replies are lost, and more letters come meanwhile."""
    s3_proxy.lose_replies(10_000, lambda exchange: exchange.method == "PUT")
    sidecar = await start({"endpoint": s3_proxy.url})
    await sidecar.ingest("t", [{"n": 1}, {"n": 100}])
    await eventually(lambda: s3_proxy.lost >= 2)
    assert s3_proxy.requests[0].status == 200
    await sidecar.ingest("t", [{"n": 2}, {"n": 101}], wait=True)
    await sidecar.stop()
    s3_proxy.lose_replies(0)
    await sidecar.start()
    await eventually(lambda: archived(sidecar), 2)
    assert await archive.payloads() == ['{"n":100}', '{"n":101}']


@pytest.mark.parametrize("outage", ["refuses", "hangs"])
async def test_s3_is_down(outage, start, archive, s3_proxy, database):
    """Rows are delivered and dead-lettered meanwhile, and the archive catches up."""
    sidecar = await start({"endpoint": s3_proxy.url}, also=["dlq-clickhouse"])
    await s3_proxy.stop() if outage == "refuses" else s3_proxy.hang()
    await sidecar.ingest("t", [{"n": 1}, {"n": 100}])
    await eventually(lambda: failures(sidecar) if outage == "refuses" else s3_proxy.requests)
    await sidecar.ingest("t", [{"n": 2}, {"n": 101}])
    await eventually(lambda: database.column("t"), [1, 2])
    await eventually(lambda: database.query("SHOW TABLES LIKE 'sidecar_dead_letters'"))
    await eventually(lambda: database.count("sidecar_dead_letters"), 2)
    assert await archive.keys() == []

    await s3_proxy.start()
    s3_proxy.release()
    await eventually(archive.payloads, ['{"n":100}', '{"n":101}'])


async def test_s3_is_down_for_longer_than_nats_has_room(start, s3_proxy, database):
    """The table still does not stop, the store has every letter, and what the archive missed is counted."""
    sidecar = await start(
        {"endpoint": s3_proxy.url}, also=["dlq-clickhouse"], dead_letters={"max_bytes": "1MiB"}
    )
    await s3_proxy.stop()
    dice = random.Random(1)
    for n in range(12):
        await sidecar.ingest("t", [{"n": n}, {"n": "x", "s": dice.randbytes(100_000).hex()}], wait=True)
    assert await database.column("t") == list(range(12))
    await eventually(lambda: database.count("sidecar_dead_letters"), 12)
    assert await sidecar.metric("sidecar_plugin_letters_missed_total", {"plugin": "dlq-s3"}) > 0


async def test_it_does_not_depend_on_the_dead_letter_table(start, archive, database):
    """Letters that the store cannot take are archived all the same."""
    await database.query("CREATE TABLE sidecar_dead_letters (id String) ENGINE = Null")
    sidecar = await start(also=["dlq-clickhouse"])
    await sidecar.ingest("t", [{"n": 1}, {"n": 100}])
    await eventually(archive.payloads, ['{"n":100}'])
    await eventually(lambda: sidecar.metric("sidecar_plugin_failures_total", {"plugin": "dlq-clickhouse"}))


async def test_credentials_rotate_and_reach_no_log(start, archive, tmp_path):
    """A letter that was refused under the old ones is archived after a reload."""
    (file := tmp_path / "secret").write_text("revoked-secret\n")
    old = {"access_key_id": "second-key-id", "secret_access_key": "", "secret_access_key_file": str(file)}
    with structlog.testing.capture_logs() as lines:
        sidecar = await start(old)
        await sidecar.ingest("t", [{"n": 1}, {"n": 100}])
        await eventually(lambda: failures(sidecar))
        file.write_text("second-secret\n")
        reply = await sidecar.reload()
        await eventually(archive.payloads, ['{"n":100}'])
    said = repr([lines, reply.body, (await sidecar.ops("GET", "plugins")).body])
    assert "SignatureDoesNotMatch" in said
    assert not re.search("revoked-secret|second-secret|second-key-id", said)


@pytest.mark.min_clickhouse("26.1", "s3(), which the older builds that the tests use lack")
async def test_the_readmes_recipe(start, archive, database, table, tmp_path):
    """The engine's s3() reads the archive, and each purged row gets back to its table once, byte for byte."""
    sidecar = await start()
    bad = b'{"n":100,"s":"\xff\\t\x80"}\n{"n": 101, "s": "\xc3\xa9"}\n'
    insert = {"query": f"INSERT INTO {table} FORMAT JSONEachRow"}
    reply = await sidecar.request("POST", sidecar.url, params=insert, data=b'{"n":1}\n' + bad)
    assert reply.headers.get("X-Sidecar-Buffered") == "1", reply.body
    await eventually(lambda: archived(sidecar), 2)
    await sidecar.ops("POST", "dlq/replay")
    await eventually(lambda: archived(sidecar), 4)
    await sidecar.ops("POST", "dlq/purge", all=True)

    def example(language, start):
        return re.search(rf"```{language}\n({start}.*?)```", README, re.DOTALL)[1].replace(
            "shop.orders", table
        )

    sql = (
        example("sql", "SELECT")
        .replace("https://my-archive.s3.amazonaws.com", f"{archive.url}/{archive.name}")
        .replace("SECRET_ACCESS_KEY", archive.secret)
        .replace("ACCESS_KEY_ID", archive.key)
    )
    curl = example("sh", "curl").replace("http://127.0.0.1:8124", sidecar.url)
    assert re.findall(r"://([^:/]+)", sql + curl) == ["127.0.0.1"] * 2

    config = "<clickhouse><s3><use_environment_credentials>0</use_environment_credentials></s3></clickhouse>"
    async with running(OwnEngine(tmp_path / "engine", config=config)) as engine:
        exported = await sidecar.request("POST", engine.url, data=sql)
    assert exported.body == bad

    await database.query("ALTER TABLE t DROP CONSTRAINT small")
    (tmp_path / "rows.ndjson").write_bytes(exported.body)
    sending = await asyncio.create_subprocess_exec(need("curl"), *shlex.split(curl)[1:], cwd=tmp_path)
    assert await sending.wait() == 0
    await eventually(lambda: database.column("t", "hex(s)"), ["", "C3A9", "FF0980"])
