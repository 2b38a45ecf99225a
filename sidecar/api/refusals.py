"""Why a request is refused, as a status and a sentence. Each entrance words it in its own form."""

from collections.abc import Sequence
from typing import Any

import msgspec
import structlog
from aiohttp import web

from sidecar.control.orders import NoSuchLane
from sidecar.formats.compression import UnknownEncoding
from sidecar.intake.claims import NoClaimedColumn
from sidecar.intake.tables import MissingGrant, UnknownTable
from sidecar.intake.validator import InvalidRows
from sidecar.jetstream.errors import Conflict, Full, NatsAway, NoAnswer, TooLarge, TooManyTables
from sidecar.model import UserError
from sidecar.plugin import Unauthorized
from sidecar.plugin_host.calls import PluginFailed
from sidecar.schema.bodies import GrowsTooLarge, UnsupportedType
from sidecar.schema.checker import Reject

log = structlog.get_logger()
_STATUSES: dict[type[Exception], int] = {
    UnknownTable: 404,
    NoSuchLane: 404,
    Unauthorized: 401,
    MissingGrant: 403,
    NoClaimedColumn: 403,
    TooManyTables: 403,
    TooLarge: 413,
    GrowsTooLarge: 413,
    UnknownEncoding: 415,
    UnsupportedType: 415,
    UserError: 400,
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, maybe_stored: bool = False, **details: Any) -> None:
        super().__init__(message)
        self.status = status
        self.maybe_stored = maybe_stored
        """False only if it is certain that none of the request's rows was stored."""
        self.details = details

    @property
    def headers(self) -> dict[str, str]:
        return {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status, {})


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        # Kept in a handler's variable, it would form a cycle with its frames, which hold the body.
        return error.with_traceback(None)
    if isinstance(error, Full):
        return Refusal(503, f"the buffer is full: {error}. Nothing was stored; try again")
    if isinstance(error, NoAnswer):
        doubt = "so this may or may not have been stored. Try again with the same Idempotency-Key"
        return Refusal(503, f"{error}, {doubt}", maybe_stored=True)
    if isinstance(error, InvalidRows):
        return Refusal(400, str(error), errors=row_errors(error.rejects))
    if isinstance(error, NatsAway | Conflict | PluginFailed):
        return Refusal(503, f"{error}. Nothing was stored; try again")
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Refusal(status, str(error))
    log.error("a request failed", exc_info=error)
    return Refusal(500, "the sidecar failed; its log has the details", maybe_stored=True)


def row_errors(rejects: Sequence[Reject]) -> list[dict[str, Any]]:
    return [
        {"row": r.index + 1, "error": r.error, "column": r.column, "value": r.value, "expected": r.expected}
        for r in rejects
    ]


def json_reply(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value), status=status, headers=headers, content_type="application/json"
    )


def json_refusal(refusal: Refusal, **more: Any) -> web.Response:
    # A header or a name that is not UTF-8 reaches us with surrogates, which JSON cannot hold.
    message = str(refusal).encode(errors="backslashreplace").decode()
    return json_reply({"error": message, **refusal.details, **more}, refusal.status, refusal.headers)
