"""Finds the tenant that a JWT was signed for, and the columns that its claims set."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jwt
from cachetools import FIFOCache

from sidecar.api.context import Context
from sidecar.api.jwks import RemoteKeys
from sidecar.api.refusals import Refusal
from sidecar.intake.claims import Claims
from sidecar.settings.jwt_keys import configured_key
from sidecar.settings.types import JwtSettings, Settings
from sidecar.tasks import Tasks
from sidecar.tenants import Tenant

TRUSTED_SECONDS = 60
"""How long a signature is not verified again. A key that is withdrawn works this much longer."""
_MAX_TOKEN_BYTES = 8000
_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 512
_CLOCK_SKEW_SECONDS = 60
"""For an issuer whose clock is ahead. It lets a token start early, and never end late."""
_OPTIONS: "jwt.types.Options" = {"require": ["exp"], "verify_sub": False, "verify_jti": False}


class Verified(NamedTuple):
    tenant: Tenant
    claims: Claims | None
    trusted_until: float
    size: int


class JwtVerifier:
    def __init__(self, context: Context, tasks: Tasks) -> None:
        self._context = context
        self._verified: FIFOCache[tuple[str, str | None], Verified] = FIFOCache(
            _CACHE_BYTES, lambda verified: verified.size
        )
        self._tasks = tasks
        self._remote: dict[str, tuple[RemoteKeys, asyncio.Task[None]]] = {}
        self._follow(context.tenants.settings)

    async def verify(self, token: str, tenant_name: str | None) -> Verified:
        """Tries the tenants that have `jwt`, or only the named one. Raises `Refusal`."""
        verified = self._verified.get((token, tenant_name))
        is_same_settings = self._settings is self._context.tenants.settings
        if verified and is_same_settings and time.time() < verified.trusted_until:
            return verified

        header = _read_header(token)
        verified = self._verify_with_known_keys(token, header, tenant_name)
        if not verified:
            await self._fetch_unknown_key(header, tenant_name)
            verified = self._verify_with_known_keys(token, header, tenant_name)
        if not verified:
            raise _refusal("its signature or its algorithm is not that of a tenant's `jwt`")
        self._verified[token, tenant_name] = verified
        return verified

    def _verify_with_known_keys(
        self, token: str, header: dict[str, Any], tenant_name: str | None
    ) -> Verified | None:
        """None if no key has signed it. Tenants can share a key, and differ in issuer or audience."""
        refusal = None
        for tenant, settings in self._tenants(tenant_name):
            for key in self._keys_for(settings, header):
                try:
                    return _decode(token, key, tenant, settings)
                except jwt.InvalidSignatureError:
                    continue
                except (jwt.InvalidAudienceError, jwt.InvalidIssuerError):
                    refusal = refusal or _refusal("its `aud` or `iss` is not jwt.audience or jwt.issuer")
                except jwt.PyJWTError as error:
                    refusal = _refusal(str(error))
        if refusal:
            raise refusal
        return None

    async def _fetch_unknown_key(self, header: dict[str, Any], tenant_name: str | None) -> None:
        """The issuer may have begun to sign with a new key."""
        if header["alg"].startswith("HS") or header["alg"].lower() == "none":
            return
        lacking = {
            self._remote[settings.jwks_url][0]
            for _, settings in self._tenants(tenant_name)
            if settings.jwks_url and not ("kid" in header and self._keys_for(settings, header))
        }
        await asyncio.gather(*(remote.refresh() for remote in lacking))
        if not all(remote.keys for remote in lacking):
            raise Refusal(503, "the keys at jwt.jwks_url have not been fetched yet: try again")

    def _tenants(self, name: str | None) -> Iterator[tuple[Tenant, JwtSettings]]:
        tenants = self._context.tenants
        if self._settings is not tenants.settings:
            self._follow(tenants.settings)
        for tenant in tenants.by_name.values():
            if tenant.settings.jwt and name in (None, tenant.name):
                yield tenant, tenant.settings.jwt

    def _keys_for(self, settings: JwtSettings, header: dict[str, Any]) -> list[jwt.PyJWK]:
        if settings.jwks_url:
            remote, _ = self._remote[settings.jwks_url]
            keys = [key for key in remote.keys if header.get("kid") in (None, key.key_id)]
        else:
            keys = [configured_key(settings.secret, settings.public_key, settings.algorithm)]
        return [key for key in keys if key.algorithm_name == header["alg"]]

    def _follow(self, settings: Settings) -> None:
        """Forgets what earlier settings allowed, and keeps fetching only the URLs of these."""
        self._settings = settings
        self._verified.clear()
        urls = {tenant.jwt.jwks_url for tenant in settings.tenants.values() if tenant.jwt} - {""}
        for url in self._remote.keys() - urls:
            _, fetching = self._remote.pop(url)
            fetching.cancel()
        for url in urls - self._remote.keys():
            remote = RemoteKeys(url, self._context.namespace.state, self._context.opening)
            self._remote[url] = remote, self._tasks.spawn(remote.keep_fresh(), "fetch a JWKS")


def _read_header(token: str) -> dict[str, Any]:
    if len(token) > _MAX_TOKEN_BYTES:
        raise _refusal(f"it is over {_MAX_TOKEN_BYTES:,} bytes")
    try:
        header = jwt.get_unverified_header(token)
    except (jwt.PyJWTError, UnicodeError):
        raise _refusal("it cannot be read, and is no tenant's key either") from None
    if not isinstance(header.get("alg"), str):
        raise _refusal("it names no algorithm")
    return header


def _decode(token: str, key: jwt.PyJWK, tenant: Tenant, settings: JwtSettings) -> Verified:
    payload = jwt.decode(
        token,
        key,
        options=_OPTIONS,
        audience=settings.audience or None,
        issuer=settings.issuer or None,
        leeway=_CLOCK_SKEW_SECONDS,
    )
    now, expires = time.time(), int(payload["exp"])
    if expires <= now:
        raise jwt.ExpiredSignatureError("Signature has expired")
    values = {column: _claim(payload, name) for column, name in settings.claims.items()}
    claims = Claims(values) if values else None
    return Verified(tenant, claims, min(expires, now + TRUSTED_SECONDS), _ENTRY_BYTES + 2 * len(token))


def _claim(payload: dict[str, Any], name: str) -> object:
    """A name with dots, such as a URL, is first taken whole, and then as a path into objects."""
    value: Any = payload
    for step in [name] if name in payload else name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    if value is None or value == "":
        raise jwt.MissingRequiredClaimError(name)
    return value


def _refusal(problem: str) -> Refusal:
    return Refusal(401, f"the JWT is refused: {problem}. Get a new one from its issuer")
