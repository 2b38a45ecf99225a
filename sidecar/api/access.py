"""What a caller may touch."""

import hmac

from aiohttp import web

from sidecar.api.refusals import Refusal
from sidecar.model import LaneKey, Table
from sidecar.settings.origins import origin_pattern
from sidecar.settings.types import Address, Settings
from sidecar.tenants import Tenant
from sidecar.units import Secret


def lane_key(settings: Settings, tenant: Tenant, table: Table) -> LaneKey:
    if not settings.may_write(tenant.name, table):
        raise Refusal(
            403, f"tenant {tenant.name} may not write to {table}: see its `databases` and `allow_tables`"
        )
    return LaneKey(tenant.name, table)


def require_origin(tenant: Tenant, origin: str) -> None:
    if not origin_pattern(tenant.settings.origins).fullmatch(origin):
        raise Refusal(403, f"tenant {tenant.name} does not list {origin} in its `origins`")


def refuse_pages(request: web.BaseRequest, listen: Address) -> None:
    """A page in the user's browser can reach a loopback port, and ClickHouse through it."""
    headers = request.headers
    if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none" or _is_rebound(request, listen):
        raise Refusal(
            403, "web pages may only write to /v1/ingest, and only those that a tenant lists in `origins`"
        )


def guard_ops(request: web.BaseRequest, settings: Settings, token: Secret, *, needs_token: bool) -> None:
    """Lets through programs, and our own status page; with the token, where one is needed."""
    headers = request.headers
    if not needs_token:
        if _is_rebound(request, settings.server.ops_listen):
            raise Refusal(403, "open this page as localhost or 127.0.0.1")
        return
    foreign = "Origin" in headers and headers["Origin"].partition("://")[2] != request.host
    if foreign or headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        raise Refusal(403, "requests from other sites' pages are not served")
    given = bearer(headers.get("Authorization", "")).encode(errors="surrogateescape")
    if not (token and hmac.compare_digest(given, token.value.encode())):
        raise Refusal(
            401,
            "send `Authorization: Bearer TOKEN` with server.ops_token or, if that is not set, "
            "with the token in the file ops-token in server.data_dir",
        )


def bearer(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _is_rebound(request: web.BaseRequest, listen: Address) -> bool:
    """A site can point its own name at 127.0.0.1, and is then the same origin. The name gives it away."""
    headers = request.headers
    if (
        not ("Origin" in headers or headers.get("User-Agent", "").startswith("Mozilla/"))
        or not listen.is_loopback
    ):
        return False
    host = (
        request.host.rpartition(":")[0] if request.host.rfind(":") > request.host.rfind("]") else request.host
    )
    return not Address(host.strip("[]"), 0).is_loopback
