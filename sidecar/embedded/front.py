"""ClickHouse's HTTP interface on top of chdb: the program that `EmbeddedClickHouse` runs."""

import asyncio
import base64
import json
import os
import re
import signal
import socket
import struct
import sys
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, quote

from aiohttp import web
from clickhouse_cityhash.cityhash import CityHash128

from sidecar.embedded.engine import Engine, Query, Result
from sidecar.embedded.errors import EngineError
from sidecar.embedded.sessions import Sessions
from sidecar.formats.compression import CorruptBody, UnknownEncoding, decoder

MAX_BODY_BYTES = 1 << 30
MAX_URL_BYTES = 1 << 20
MAX_CONCURRENT_QUERIES = 100

_BLOCK_BYTES = 1 << 20
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_NOT_SETTINGS = {
    "buffer_size",
    "client_protocol_version",
    "close_session",
    "compress",
    "decompress",
    "default_format",
    "password",
    "query",
    "query_id",
    "quota_key",
    "readonly",
    "session_check",
    "session_id",
    "session_timeout",
    "stacktrace",
    "user",
    "wait_end_of_query",
}
_CONTENT_TYPES = {
    ("JSONEachRow",): "application/x-ndjson; charset=UTF-8",
    ("JSON",): "application/json; charset=UTF-8",
    ("CSV",): "text/csv; charset=UTF-8",
    ("TSV", "TabSeparated"): "text/tab-separated-values; charset=UTF-8",
    ("Native", "RowBinary", "Parquet", "Arrow", "ORC", "Avro"): "application/octet-stream",
}
_PLAIN = "text/plain; charset=UTF-8"


class Front:
    """Answers requests, each query in a thread of its own."""

    def __init__(self, engine: Engine, logins: Mapping[str, str] | None) -> None:
        self._engine = engine
        self._logins = logins
        self._sessions = Sessions(engine)

    async def ping(self, request: web.Request) -> web.Response:
        return web.Response(text="Ok.\n")

    async def query(self, request: web.Request) -> web.Response:
        if request.method != "POST" and not request.query_string:
            return await self.ping(request)
        params = dict(
            parse_qsl(request.rel_url.raw_query_string, keep_blank_values=True, errors="surrogateescape")
        )
        query_id = params.get("query_id") or request.headers.get("X-ClickHouse-Query-Id") or str(uuid.uuid4())
        headers = {
            "Content-Type": _PLAIN,
            "X-ClickHouse-Query-Id": quote(query_id, safe=" !#$%&'()*+,/:;<=>?@[]", errors="surrogateescape"),
            "X-ClickHouse-Server-Display-Name": "embedded",
            "X-ClickHouse-Timezone": self._engine.timezone,
        }
        try:
            result = await self._run(request, params)
        except EngineError as error:
            headers["X-ClickHouse-Exception-Code"] = str(error.code)
            text = f"{error} (version {self._engine.version})\n"
            return web.Response(status=error.status, body=_bytes(text), headers=headers)
        except ConnectionError:
            return web.Response(status=400)  # The upload was cut off, and nobody is left to tell.
        summary = {name: str(count) for name, count in result.summary.items()}
        headers["X-ClickHouse-Summary"] = json.dumps(summary, separators=(",", ":"))
        if result.format.isalnum():
            headers["X-ClickHouse-Format"] = result.format
            headers["Content-Type"] = next(
                (kind for names, kind in _CONTENT_TYPES.items() if result.format.startswith(names)), _PLAIN
            )
        body = b"".join(_blocks(result.body)) if params.get("compress") == "1" else result.body
        return web.Response(body=body, headers=headers)

    async def _run(self, request: web.Request, params: Mapping[str, str]) -> Result:
        _refuse_web_pages(request)
        user, password = _login(request.headers, params)
        if self._logins is not None and self._logins.get(user) != password:
            raise EngineError(
                516,
                f"{user}: Authentication failed: password is incorrect, or there is no user with such name",
                "AUTHENTICATION_FAILED",
            )
        body = await request.read()
        with self._sessions.use(user, params) as session:
            return await asyncio.to_thread(lambda: self._engine.run(_query(request, params, body), session))


def _refuse_web_pages(request: web.Request) -> None:
    """Any page that the user opens can send to loopback, and SQL can read and write the user's files."""
    # A page whose own name was made to resolve to loopback sends neither header with a GET.
    rebound = request.method != "POST" and not _LOOPBACK.fullmatch(request.host)
    if rebound or "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
        raise EngineError(
            497,
            "The embedded ClickHouse takes no requests from web pages. Use curl or a client",
            "ACCESS_DENIED",
        )


def _login(headers: Mapping[str, str], params: Mapping[str, str]) -> tuple[str, str]:
    scheme, _, encoded = headers.get("Authorization", "").partition(" ")
    if "X-ClickHouse-User" in headers or "X-ClickHouse-Key" in headers:
        user, password = headers.get("X-ClickHouse-User", ""), headers.get("X-ClickHouse-Key", "")
    elif scheme.lower() == "basic":
        try:
            user, _, password = base64.b64decode(encoded).decode().partition(":")
        except ValueError:
            raise EngineError(
                516, "Invalid authentication: malformed Basic login", "AUTHENTICATION_FAILED"
            ) from None
    else:
        user, password = params.get("user", ""), params.get("password", "")
    return user or "default", password


def _query(request: web.Request, params: Mapping[str, str], body: bytes) -> Query:
    body = _decoded(body, request.headers.get("Content-Encoding", ""))
    if params.get("decompress") == "1":
        body = _decoded(body, "clickhouse")
    text = _bytes(params["query"]) + b"\n" + body if params.get("query") else body
    settings = {
        n: v for n, v in params.items() if n and n not in _NOT_SETTINGS and not n.startswith("param_")
    }
    if database := request.headers.get("X-ClickHouse-Database") or settings.pop("database", ""):
        settings["database"] = database
    return Query(
        text,
        settings,
        parameters={n.removeprefix("param_"): v for n, v in params.items() if n.startswith("param_")},
        default_format=request.headers.get("X-ClickHouse-Format")
        or params.get("default_format")
        or "TabSeparated",
        read_only=request.method != "POST" or params.get("readonly", "0") != "0",
    )


def _decoded(body: bytes, encoding: str) -> bytes:
    decoded = bytearray()
    try:
        stream = decoder(encoding)
        for piece in stream.feed(body):
            decoded += piece
            if len(decoded) > MAX_BODY_BYTES:
                raise CorruptBody(f"the body inflates to over {MAX_BODY_BYTES >> 30} GiB: send it in parts")
        stream.finish()
    except UnknownEncoding as error:
        raise EngineError(48, str(error), "NOT_IMPLEMENTED") from None
    except CorruptBody as error:
        raise EngineError(271, str(error), "CANNOT_DECOMPRESS") from None
    return bytes(decoded)


def _blocks(body: bytes) -> Iterator[bytes]:
    """The framing that `compress=1` asks for, with the method NONE: on loopback, packing gains nothing."""
    for start in range(0, len(body), _BLOCK_BYTES):
        data = body[start : start + _BLOCK_BYTES]
        block = struct.pack("<BII", 0x02, 9 + len(data), len(data)) + data
        yield struct.pack("<QQ", *divmod(CityHash128(block), 1 << 64)) + block


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


async def serve(port: int, logins: Mapping[str, str] | None) -> None:
    """Serves until SIGTERM."""
    engine = Engine()
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(MAX_CONCURRENT_QUERIES))
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    front = Front(engine, logins)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/ping", front.ping), web.get("/", front.query), web.post("/", front.query)])
    runner = web.AppRunner(
        app, access_log=None, auto_decompress=False, max_line_size=MAX_URL_BYTES, shutdown_timeout=1
    )
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", port))
    await web.SockSite(runner, listener).start()
    print(f"listening on port {listener.getsockname()[1]}", flush=True)
    await stopping.wait()
    await runner.cleanup()
    engine.close()
    # A query cannot be interrupted, and an ordinary exit would wait for its thread.
    os._exit(0)


if __name__ == "__main__":
    try:
        asyncio.run(serve(int(sys.argv[1]), json.loads(os.environ.pop("EMBEDDED_CLICKHOUSE_LOGINS"))))
    except (EngineError, OSError) as failure:
        sys.exit(str(failure))
