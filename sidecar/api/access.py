"""Who is calling, and what they may touch."""

import hmac

from aiohttp import web

from sidecar.api.refusals import Refusal
from sidecar.model import LaneKey, Table
from sidecar.settings import DEFAULT_TENANT, Address, Settings
from sidecar.tenants import Tenant, Tenants
from sidecar.units import Secret


def identify(request: web.BaseRequest, tenants: Tenants) -> Tenant:
    """A key picks the tenant. Without one, only a tenant that has no keys can be named."""
    headers = request.headers
    named = headers.get("X-Tenant-ID")
    if (authorization := headers.get("Authorization")) is not None:
        tenant = tenants.by_key(_bearer(authorization))
        if not tenant:
            raise Refusal(
                401, "the key is not known: send `Authorization: Bearer KEY` with one of a tenant's keys"
            )
        if named not in (None, tenant.name):
            raise Refusal(403, "the key belongs to another tenant than X-Tenant-ID names")
        return tenant
    if not (tenant := tenants.by_name.get(named or DEFAULT_TENANT)):
        raise Refusal(
            404, f"there is no tenant {str(named)[:60]!r}: correct X-Tenant-ID, or add it to the settings"
        )
    if tenant.settings.keys:
        raise Refusal(401, "this tenant needs a key: send `Authorization: Bearer KEY`")
    return tenant


def key_label(request: web.BaseRequest, tenant: Tenant) -> str:
    """Which of its keys `identify` has accepted. Even a short digest of one would help to guess it."""
    if not (authorization := request.headers.get("Authorization")):
        return ""
    return f"key {1 + [key.value for key in tenant.settings.keys].index(_bearer(authorization))}"


def lane_key(settings: Settings, tenant: Tenant, table: Table) -> LaneKey:
    if not settings.may_write(tenant.name, table):
        raise Refusal(
            403, f"tenant {tenant.name} may not write to {table}: see its `databases` and `allow_tables`"
        )
    return LaneKey(tenant.name, table)


def refuse_pages(request: web.BaseRequest, listen: Address) -> None:
    """A page in the user's browser can reach a loopback port. No page has business with the ingest port."""
    headers = request.headers
    if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none" or _is_rebound(request, listen):
        raise Refusal(403, "requests from web pages are not served: send rows from your own server")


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
    given = _bearer(headers.get("Authorization", "")).encode(errors="surrogateescape")
    if not (token and hmac.compare_digest(given, token.value.encode())):
        raise Refusal(
            401,
            "send `Authorization: Bearer TOKEN` with server.ops_token or, if that is not set, "
            "with the token in the file ops-token in server.data_dir",
        )


def _bearer(authorization: str) -> str:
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
