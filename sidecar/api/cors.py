"""The headers that let a listed web page write to /v1/ingest, and read the reply."""

from aiohttp import web

from sidecar.settings.origins import origin_pattern
from sidecar.settings.types import Settings


def is_listed(origin: str, settings: Settings) -> bool:
    """By any tenant, since a preflight carries no credential."""
    return any(origin_pattern(tenant.origins).fullmatch(origin) for tenant in settings.tenants.values())


def reply_headers(origin: str) -> dict[str, str]:
    return {
        "Access-Control-Allow-Origin": origin,
        # `sendBeacon` always asks to send cookies. They are never read.
        "Access-Control-Allow-Credentials": "true",
        "Access-Control-Expose-Headers": "Retry-After, Idempotent-Replayed",
    }


def preflight(request: web.BaseRequest) -> web.Response:
    """Allows any header that the page asks for, since tracing libraries add their own."""
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "POST",
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": "7200",
    }
    return web.Response(status=204, headers=headers)
