"""Which tenant a ClickHouse login belongs to."""

import base64
import hashlib
import hmac
from collections.abc import Mapping
from typing import NamedTuple

from sidecar.api.refusals import Refusal
from sidecar.settings.types import DEFAULT_TENANT, Login
from sidecar.tenants import Tenant, Tenants
from sidecar.units import Secret

_NOBODY = Login("default")
"""What ClickHouse takes a request without a login for."""


class Identity(NamedTuple):
    tenant: Tenant
    """The tenant whose ClickHouse gets the request."""
    login: Login
    known: bool = False
    """The login is one of the tenant's."""
    refusal: tuple[int, str] | None = None
    """The status and the reason with which all but a ping is refused."""

    @property
    def anonymous(self) -> bool:
        return self.login == _NOBODY

    @property
    def delivers(self) -> bool:
        """Whether the tenant's rows are inserted under this login's user, and so with its grants."""
        return self.known and self.login.user == self.tenant.settings.clickhouse.user

    @property
    def waits(self) -> bool:
        """Whether its entry in `logins` has `wait = true`."""
        entry = Login(self.login.user, self.login.password, wait=True)
        return self.known and entry in self.tenant.settings.clickhouse.logins

    @property
    def has_tenants_rights(self) -> bool:
        return self.known or _needs_no_password(self.tenant, self.login.user)


def identify(headers: Mapping[str, str], params: Mapping[str, str], tenants: Tenants) -> Identity:
    """Takes the same time whichever login matches, and however much of one."""
    login, named = _presented(headers, params), headers.get("X-Tenant-ID")
    given = _digest(login)
    owners = {
        tenant.name
        for tenant in tenants.by_name.values()
        for known in _logins(tenant)
        if hmac.compare_digest(_digest(known), given) and (known.password or not _is_closed(tenant))
    }
    name = named or (min(owners) if len(owners) == 1 else DEFAULT_TENANT)
    if not (tenant := tenants.by_name.get(name)):
        raise Refusal(403, f"there is no tenant {name[:60]!r}: correct X-Tenant-ID")
    if name in owners:
        return Identity(tenant, login, known=True)
    if owners:
        return Identity(tenant, login, refusal=(403, "name one of this login's tenants in X-Tenant-ID"))
    if any(_is_exposed(other, tenant, login) for other in tenants.by_name.values()):
        problem = (
            "a tenant on this server has keys or JWTs, so log in as a ClickHouse user that has a password, "
            "and list it in clickhouse.logins to have its inserts buffered"
        )
        return Identity(tenant, login, refusal=(401, problem))
    return Identity(tenant, login)


def _is_exposed(tenant: Tenant, destination: Tenant, login: Login) -> bool:
    """Whether passing this login on could open a tenant that has keys to someone who knows no secret."""
    same_server = set(tenant.settings.clickhouse.urls) & set(destination.settings.clickhouse.urls)
    no_secret = not login.password or _needs_no_password(tenant, login.user)
    return _is_closed(tenant) and bool(same_server) and no_secret


def _needs_no_password(tenant: Tenant, user: str) -> bool:
    """ClickHouse may let such a user in with any password at all."""
    return any(login.user == user and not login.password for login in _logins(tenant))


def _presented(headers: Mapping[str, str], params: Mapping[str, str]) -> Login:
    found = set()
    if "X-ClickHouse-User" in headers or "X-ClickHouse-Key" in headers:
        found.add((headers.get("X-ClickHouse-User") or "default", headers.get("X-ClickHouse-Key", "")))
    if "user" in params or "password" in params:
        found.add((params.get("user") or "default", params.get("password", "")))
    authorization = headers.get("Authorization", "").strip()
    if authorization not in ("", "never"):  # newer servers take "never" for no header at all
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
    return tenant.settings.has_credentials and not tenant.settings.allow_anonymous


def _digest(login: Login) -> bytes:
    return hashlib.sha256(ascii((login.user, login.password.value)).encode()).digest()
