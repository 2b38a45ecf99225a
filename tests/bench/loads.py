"""The kinds of traffic that the benchmark sends, as whole HTTP requests."""

import asyncio
import csv
import io
import itertools
import re
import struct
import uuid
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
import msgspec
import pyarrow.parquet
from aiohttp import web

from tests.bench import rows

MARK = "#" * 12
"""load.lua puts a new number in its place in each request."""
INGEST = "/v1/ingest?table={table}"
PROTOCOL = "/?query=" + quote("INSERT INTO {table} FORMAT {form}", safe="{}")
WINDOWED = "windowed"
"""A table that deduplicates, so that each request on `/` gets an id."""


class Load(NamedTuple):
    rows_each: int
    connections: int
    target: str = PROTOCOL
    form: str = "JSONEachRow"
    table: str = "events"
    tables: int = 1
    settings: str = ""
    """What the URL ends with."""
    keyed: bool = False
    """Each request has an Idempotency-Key."""
    new_ids: bool = False
    """No row's `id` is ever sent twice."""
    credentials: tuple[str, ...] = ()
    """The requests take turns to send one as their Bearer."""
    with_user: bool = True
    """False leaves the column `user` out of the rows, for a claim to set."""


SINGLE, BULK = Load(1, 64), Load(1000, 8)


async def requests(load, engine_url):
    """Few enough to be made quickly, and different enough not to flatter compression."""
    bodies = rows.bodies(min(20_000, 64_000 // load.rows_each**2 + 64), load.rows_each)
    headers = {"Idempotency-Key": MARK} if load.keyed else {}
    if load.form == "Native":
        return await _from_clickhouse_connect(bodies, engine_url, load.settings)
    if load.form == "CSV":
        bodies, headers = map(_as_csv, bodies), {"Content-Type": "text/csv"}
    elif load.form == "RowBinary":
        bodies = map(_as_row_binary, bodies)
    elif load.form == "Parquet":
        bodies = map(_as_parquet, bodies)
    elif load.new_ids:
        bodies = (re.sub(rb'-[0-9a-f]{12}"', f'-{MARK}"'.encode(), body) for body in bodies)
    elif not load.with_user:
        bodies = (re.sub(rb'"user":\d+,', b"", body) for body in bodies)
    logins = itertools.cycle([{"Authorization": f"Bearer {each}"} for each in load.credentials] or [{}])
    targets = [load.target.format(table=name, form=load.form) + load.settings for name in table_names(load)]
    return [_post(targets[n % load.tables], headers | next(logins), body) for n, body in enumerate(bodies)]


def table_names(load):
    return [f"{load.table}_{number}" for number in range(load.tables)] if load.tables > 1 else [load.table]


def _post(target, headers, body):
    lines = (f"{name}: {value}\r\n" for name, value in {**headers, "Content-Length": len(body)}.items())
    return f"POST {target} HTTP/1.1\r\nHost: localhost\r\n{''.join(lines)}\r\n".encode() + body


def _time_of(row):
    return datetime.fromisoformat(row["at"] + "Z")


def _as_csv(body):
    text, decoded = io.StringIO(), msgspec.json.Decoder().decode_lines(body)
    csv.writer(text, lineterminator="\n").writerows([decoded[0], *(row.values() for row in decoded)])
    return text.getvalue().encode()


def _as_row_binary(body):
    encoded = []
    for row in msgspec.json.Decoder().decode_lines(body):
        at, high, low = _time_of(row), *divmod(uuid.UUID(row["id"]).int, 1 << 64)
        encoded.append(struct.pack("<qQQQ", round(at.timestamp() * 1000), high, low, row["user"]))
        encoded += (bytes([len(text)]) + text.encode() for text in (row["event"], row["path"]))
        encoded.append(struct.pack("<Hd", row["status"], row["ms"]))
    return b"".join(encoded)


def _as_parquet(body):
    decoded = msgspec.json.Decoder().decode_lines(body)
    table = pyarrow.Table.from_pylist([row | {"at": _time_of(row)} for row in decoded])
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


async def _from_clickhouse_connect(bodies, engine_url, settings):
    """Has that client insert the rows, and records its inserts as it sends them."""
    import clickhouse_connect

    recorded = []

    async def record(request):
        body = await request.read()
        kept = {name: request.headers[name] for name in ("Content-Encoding",) if name in request.headers}
        if request.headers.get("Content-Type") == "application/octet-stream":
            recorded.append(_post(request.raw_path + settings, kept, body))
            return web.Response()
        async with aiohttp.request(request.method, engine_url + request.raw_path, data=body) as reply:
            return web.Response(body=await reply.read())

    def insert(port):
        # Requests of one session could not run at the same time.
        options = {"database": "default", "autogenerate_session_id": False}
        with clickhouse_connect.get_client(host="127.0.0.1", port=port, **options) as client:
            for body in bodies:
                decoded = msgspec.json.Decoder().decode_lines(body)
                values = [list((row | {"at": _time_of(row)}).values()) for row in decoded]
                client.insert("events", values)

    runner = web.ServerRunner(web.Server(record, auto_decompress=False))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        await asyncio.to_thread(insert, runner.addresses[0][1])
    finally:
        await runner.cleanup()
    assert len(recorded) == len(bodies)
    return recorded
