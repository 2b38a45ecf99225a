"""The sidecar's own replies, worded as ClickHouse words its replies."""

import functools
import itertools
import uuid
from urllib.parse import quote, unquote_to_bytes

from aiohttp import web

from sidecar.api.connection import Acknowledgement
from sidecar.api.refusals import refusal_for
from sidecar.api.waiters import NotDelivered
from sidecar.clickhouse import codes
from sidecar.clickhouse.passthrough import NoReply, NotSent
from sidecar.intake.intake import Accepted
from sidecar.jetstream.errors import NoAnswer
from sidecar.lanes.chunk import Cause

_TEXT = "text/plain; charset=UTF-8"
_ERROR_NAMES = {
    400: "BAD_ARGUMENTS",
    401: "AUTHENTICATION_FAILED",
    403: "ACCESS_DENIED",
    503: "TOO_MANY_SIMULTANEOUS_QUERIES",  # the error after which clients try again
}


class QueryIds:
    """Ids that look like ClickHouse's, at a tenth of the cost of a UUID each."""

    def __init__(self) -> None:
        self._prefix = str(uuid.uuid4())[:24]
        self._count = itertools.count()

    def of(self, request: web.BaseRequest, in_url: str) -> str:
        """The client's own, if it gave one. `in_url` is still encoded."""
        given = in_url or request.headers.get("X-ClickHouse-Query-Id")
        if not given:
            return f"{self._prefix}{next(self._count):012x}"
        if given.isascii() and given.isprintable() and "%" not in given and "+" not in given:
            return given
        raw = given.encode(errors="surrogateescape")
        return quote(unquote_to_bytes(raw.replace(b"+", b" ")) if in_url else raw, " !#$%&'()*+,/:;<=>?@[]")


def accepted(result: Accepted, waited: bool) -> web.StreamResponse:
    rows, size = result.rows, result.size
    reply = _awaited(rows, size, result.refused) if waited and rows else _buffered(rows, size)
    if result.duplicate:
        reply.headers["Idempotent-Replayed"] = "true"
    return reply


def _buffered(rows: int, size: int) -> web.StreamResponse:
    return Acknowledgement({"X-ClickHouse-Summary": _summary(rows, size), "X-Sidecar-Buffered": "1"})


@functools.lru_cache(1024)
def _summary(rows: int, size: int) -> str:
    return f'{{"read_rows":"{rows}","read_bytes":"{size}","written_rows":"{rows}","written_bytes":"{size}"}}'


def _awaited(rows: int, size: int, refused: dict[int, Cause] | None) -> web.StreamResponse:
    """An error only if no row landed or ever will: a client that hears one may send them all again."""
    if refused is None:
        reply = _buffered(0, 0)
        reply.headers["X-Sidecar-Delivered"] = "0"
        return reply
    if refused and len(refused) >= rows:
        cause = refused[min(refused)]
        own = cause.error if cause.code and cause.error.startswith("Code: ") else ""
        reply = _error(400, cause.code or codes.INCORRECT_DATA, own or _worded("INCORRECT_DATA", cause.error))
    else:
        reply = _buffered(rows - len(refused), size)
    reply.headers.update(
        {"X-Sidecar-Buffered": "1", "X-Sidecar-Delivered": "1", "X-Sidecar-Dead-Lettered": str(len(refused))}
    )
    return reply


def pong() -> web.Response:
    return web.Response(body=b"Ok.\n", headers={"Content-Type": _TEXT, "X-Sidecar-Remembered": "1"})


def failed(error: Exception) -> web.Response:
    if isinstance(error, NoReply):
        status = 503 if isinstance(error, NotSent) else 502
        return _error(status, codes.NETWORK_ERROR, _worded("NETWORK_ERROR", error))
    refusal = refusal_for(error)
    name = _ERROR_NAMES.get(refusal.status, "UNKNOWN_EXCEPTION")
    if isinstance(error, NoAnswer | NotDelivered):
        name = "UNKNOWN_STATUS_OF_INSERT"
    # ClickHouse too answers a refused login with 403.
    status = 403 if refusal.status == 401 else refusal.status
    return _error(status, getattr(codes, name), _worded(name, refusal))


def _worded(name: str, problem: object) -> str:
    return f"Code: {getattr(codes, name)}. DB::Exception: ingest-sidecar: {problem}. ({name})"


def _error(status: int, code: int, text: str) -> web.Response:
    headers = {"Content-Type": _TEXT, "X-ClickHouse-Exception-Code": str(code)}
    if status == 503:
        headers["Retry-After"] = "1"
    return web.Response(status=status, body=f"{text}\n".encode(errors="backslashreplace"), headers=headers)
