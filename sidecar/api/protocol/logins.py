"""Which tenant a ClickHouse login belongs to."""

import base64
import hashlib
import hmac
from collections.abc import Mapping
from typing import NamedTuple

from sidecar.api.refusals import Refusal
from sidecar.settings import DEFAULT_TENANT
from sidecar.settings.types import Login
from sidecar.tenants import Tenant, Tenants
from sidecar.units import Secret

_NOBODY = Login("default")
"""What ClickHouse takes a request without a login for."""


class Caller(NamedTuple):
    tenant: Tenant
    """Whose ClickHouse gets the request."""
    login: Login
    known: bool
    """The login is one of the tenant's."""

    @property
    def anonymous(self) -> bool:
        return self.login == _NOBODY

    def require_credential(self) -> None:
        """A tenant that has keys is closed without a password, even if its ClickHouse is not."""
        if not _is_closed(self.tenant) or self.known:
            return
        # ClickHouse lets a user that has no password in with any.
        open_users = {login.user for login in _logins(self.tenant) if not login.password}
        if not self.login.password or self.login.user in open_users:
            raise Refusal(
                401,
                f"tenant {self.tenant.name} has keys, so it needs a ClickHouse user that has a password: "
                "log in as one, and list it in clickhouse.logins to have its inserts buffered",
            )


def identify(headers: Mapping[str, str], params: Mapping[str, str], tenants: Tenants) -> Caller:
    """Takes the same time whichever login matches, and however much of one."""
    login, named = _presented(headers, params), headers.get("X-Tenant-ID")
    given = _digest(login)
    owners = {
        tenant.name: tenant
        for tenant in tenants.by_name.values()
        for known in _logins(tenant)
        if hmac.compare_digest(_digest(known), given) and (known.password or not _is_closed(tenant))
    }
    if named is None and len(owners) > 1 and DEFAULT_TENANT not in owners:
        raise Refusal(403, "several tenants have this login: name one in X-Tenant-ID")
    name = named or (next(iter(owners)) if len(owners) == 1 else DEFAULT_TENANT)
    if not (tenant := tenants.by_name.get(name)):
        raise Refusal(403, f"there is no tenant {name[:60]!r}: correct X-Tenant-ID")
    if owners and name not in owners and login.password:
        raise Refusal(403, "the login belongs to another tenant than X-Tenant-ID names")
    return Caller(tenant, login, name in owners)


def _presented(headers: Mapping[str, str], params: Mapping[str, str]) -> Login:
    found = set()
    if "X-ClickHouse-User" in headers or "X-ClickHouse-Key" in headers:
        found.add((headers.get("X-ClickHouse-User") or "default", headers.get("X-ClickHouse-Key", "")))
    if "user" in params or "password" in params:
        found.add((params.get("user") or "default", params.get("password", "")))
    if authorization := headers.get("Authorization"):
        found.add(_from_authorization(authorization))
    if len(found) > 1:
        raise Refusal(401, "the request holds two logins: use Basic, the X-ClickHouse headers or the URL")
    user, password = found.pop() if found else ("default", "")
    return Login(user, Secret(password))


def _from_authorization(header: str) -> tuple[str, str]:
    scheme, _, encoded = header.partition(" ")
    if scheme.lower() != "basic":
        return "", header  # a token, which only ClickHouse can judge
    try:
        user, _, password = base64.b64decode(encoded).decode(errors="surrogateescape").partition(":")
    except ValueError:
        raise Refusal(401, "the Basic login is not base64") from None
    return user or "default", password


def _logins(tenant: Tenant) -> tuple[Login, ...]:
    own = tenant.settings.clickhouse
    return (Login(own.user, own.password), *own.logins)


def _is_closed(tenant: Tenant) -> bool:
    return bool(tenant.settings.keys) and not tenant.settings.allow_anonymous


def _digest(login: Login) -> bytes:
    return hashlib.sha256(ascii((login.user, login.password.value)).encode()).digest()
