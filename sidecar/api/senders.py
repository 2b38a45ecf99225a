"""What a dead letter will say of the request that brought its row."""

from aiohttp import web

from sidecar.model import RowSender

_MAX_TEXT = 200


def sender_of(request: web.BaseRequest, login: str, query_id: str = "") -> RowSender:
    """`login` must be no secret."""
    header = request.headers.get
    request_id = header("X-Request-Id") or query_id or header("X-ClickHouse-Query-Id", "")
    return RowSender(request.remote or "", _text(header("User-Agent", "")), login, _text(request_id))


def _text(value: str) -> str:
    """A header that is not UTF-8 reaches us with surrogates, which cannot be stored."""
    return value[:_MAX_TEXT] if value.isascii() else value[:_MAX_TEXT].encode(errors="replace").decode()
