"""Who has sent a request under /v1/ of the ingest port: by a key, a JWT or a tenant's name."""

import base64
from typing import NamedTuple

from aiohttp import web

from sidecar.api.access import bearer
from sidecar.api.context import Context
from sidecar.api.jwts import JwtVerifier
from sidecar.api.refusals import Refusal
from sidecar.intake.claims import Claims
from sidecar.settings.types import DEFAULT_TENANT
from sidecar.tasks import Tasks
from sidecar.tenants import Tenant

_HOW = "as `Authorization: Bearer KEY`, as a Basic password, or in the URL as token=KEY"


class Caller(NamedTuple):
    tenant: Tenant
    label: str = ""
    """What a dead letter says of the credential. Even a short digest of a key would help to guess it."""
    has_jwt: bool = False
    """Such a caller is one of the tenant's many users, and is trusted only to add its own rows."""
    claims: Claims | None = None


class Callers:
    def __init__(self, context: Context, tasks: Tasks) -> None:
        self._tenants = context.tenants
        self._jwts = JwtVerifier(context, tasks)

    async def identify(self, request: web.BaseRequest, url_token: str) -> Caller:
        """The URL's token comes first, since a webhook's sender may use `Authorization` for its own ends."""
        named, authorization = request.headers.get("X-Tenant-ID"), request.headers.get("Authorization")
        if not url_token and authorization is None:
            return Caller(self._open_tenant(named))

        credential = url_token or _credential_in(authorization or "")
        if tenant := self._tenants.by_key(credential):
            if named not in (None, tenant.name):
                raise Refusal(403, "the key belongs to another tenant than X-Tenant-ID names")
            keys = [key.value for key in tenant.settings.keys]
            return Caller(tenant, f"key {1 + keys.index(credential)}")
        if credential.count(".") == 2:
            verified = await self._jwts.verify(credential, named)
            return Caller(verified.tenant, "jwt", True, verified.claims)
        raise Refusal(401, f"the key is not known: send one of a tenant's keys {_HOW}")

    def _open_tenant(self, name: str | None) -> Tenant:
        tenant = self._tenants.by_name.get(name or DEFAULT_TENANT)
        if not tenant:
            raise Refusal(
                404, f"there is no tenant {str(name)[:60]!r}: correct X-Tenant-ID, or add it to the settings"
            )
        if tenant.settings.has_credentials:
            raise Refusal(401, f"this tenant needs a key or a JWT: send it {_HOW}")
        return tenant


def _credential_in(authorization: str) -> str:
    """Basic has it as the password or, if that is empty, as the user."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return bearer(authorization)
    try:
        user, _, password = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        return ""
    return password or user
