"""ClickHouse's HTTP interface on top of chdb: the program that `EmbeddedClickHouse` runs."""

import asyncio
import base64
import json
import os
import signal
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import parse_qsl, quote

from aiohttp import web

from sidecar.embedded.engine import Connection, Engine, Query, Result
from sidecar.embedded.errors import EngineError

MAX_BODY_BYTES = 1 << 30
MAX_URL_BYTES = 1 << 20
MAX_CONCURRENT_QUERIES = 100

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


class Sessions:
    """The connections behind `session_id`. Each serves one query at a time and ends when left idle."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle: dict[tuple[str, str], tuple[Connection, asyncio.TimerHandle]] = {}
        self._busy: set[tuple[str, str]] = set()

    @contextmanager
    def use(self, user: str, params: Mapping[str, str]) -> Iterator[Connection | None]:
        if not (name := params.get("session_id")):
            yield None
            return
        key, timeout = (user, name), params.get("session_timeout", "60")
        if not (timeout.isdecimal() and len(timeout) < 5 and int(timeout) <= 3600):
            raise EngineError(374, "session_timeout must be 0 to 3600 seconds", "INVALID_SESSION_TIMEOUT")
        if key in self._busy:
            raise EngineError(373, f"Session {name} is locked by a concurrent client", "SESSION_IS_LOCKED")
        if key in self._idle:
            connection, expiry = self._idle.pop(key)
            expiry.cancel()
        elif params.get("session_check") == "1":
            raise EngineError(372, f"Session {name} not found", "SESSION_NOT_FOUND")
        else:
            connection = self._engine.connect()
        self._busy.add(key)
        try:
            yield connection
        finally:
            self._busy.remove(key)
            self._idle[key] = connection, asyncio.get_running_loop().call_later(int(timeout), self._end, key)
            if params.get("close_session") == "1":
                self._end(key)

    def _end(self, key: tuple[str, str]) -> None:
        connection, expiry = self._idle.pop(key)
        expiry.cancel()
        connection.close()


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
        if result.format.isidentifier():
            headers["X-ClickHouse-Format"] = result.format
            headers["Content-Type"] = next(
                (kind for names, kind in _CONTENT_TYPES.items() if result.format.startswith(names)), _PLAIN
            )
        return web.Response(body=result.body, headers=headers)

    async def _run(self, request: web.Request, params: Mapping[str, str]) -> Result:
        _refuse_web_pages(request.headers)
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


def _refuse_web_pages(headers: Mapping[str, str]) -> None:
    """Any page that the user opens can send to loopback, and SQL can read and write the user's files."""
    if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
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
    body = _decoded(body, request.headers.get("Content-Encoding", ""), params.get("decompress") == "1")
    text = _bytes(params["query"]) + b"\n" + body if params.get("query") else body
    if not text.strip():
        raise EngineError(62, "Empty query", "SYNTAX_ERROR")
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


def _decoded(body: bytes, encoding: str, framed: bool) -> bytes:
    import gzip, io, zlib, lz4.frame, zstandard

    if not body or not encoding:
        return body
    if encoding == "zstd":
        return zstandard.ZstdDecompressor().stream_reader(io.BytesIO(body), read_across_frames=True).read()
    return {
        "gzip": gzip.decompress,
        "deflate": zlib.decompress,
        "lz4": lambda b: lz4.frame.open(io.BytesIO(b)).read(),
    }[encoding](body)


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
    asyncio.run(serve(int(sys.argv[1]), json.loads(os.environ.pop("EMBEDDED_CLICKHOUSE_LOGINS"))))
