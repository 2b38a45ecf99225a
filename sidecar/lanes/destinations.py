"""A namespace remembers which ClickHouse each tenant's rows are for."""

import contextlib

from msgspec import Struct

from sidecar.jetstream.errors import Conflict
from sidecar.lanes.members import worker_id
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.stream import Pool
from sidecar.model import UserError
from sidecar.settings.types import ClickHouseSettings, Settings


class Destination(Struct, frozen=True):
    name: str
    urls: tuple[str, ...]


def is_same(known: Destination, settings: ClickHouseSettings) -> bool:
    if settings.moved_from and settings.moved_from.rstrip("/") in (known.name, *known.urls):
        return True
    if known.name and settings.name:
        return known.name == settings.name
    return bool(set(known.urls) & set(settings.urls))


async def check(namespace: Namespace, settings: Settings) -> None:
    """Refuses another ClickHouse for a tenant whose rows are held, or whom other sidecars are serving."""
    for name, tenant in settings.tenants.items():
        await _checked(namespace, name, tenant.clickhouse)


async def remember(namespace: Namespace, settings: Settings) -> None:
    """Checks and records in one step, so that of two sidecars that disagree, one is refused."""
    for name, tenant in settings.tenants.items():
        wanted = Destination(tenant.clickhouse.name, tenant.clickhouse.urls)
        while True:
            known, revision = await _checked(namespace, name, tenant.clickhouse)
            with contextlib.suppress(Conflict):
                if known != wanted:
                    await namespace.state.put(f"tenant.{name}", wanted, revision)
                break


async def _checked(
    namespace: Namespace, tenant: str, clickhouse: ClickHouseSettings
) -> tuple[Destination | None, int]:
    known, revision = await namespace.state.get(f"tenant.{tenant}", Destination)
    if known and not is_same(known, clickhouse) and await _is_in_use(namespace, tenant):
        was = known.name or known.urls[0]
        raise UserError(
            f"the rows of tenant {tenant} in namespace {namespace.name} are for ClickHouse {was}, not for "
            f"{clickhouse.name or ', '.join(clickhouse.urls)}. If it has moved there, set "
            f'clickhouse.moved_from = "{was}". If this is another ClickHouse, give this sidecar a '
            "nats.namespace or server.data_dir of its own"
        )
    return known, revision


async def _is_in_use(namespace: Namespace, tenant: str) -> bool:
    members = namespace.members
    await members.look()
    me, workers = members.me.id, worker_id(members.me.id, "")
    others = (m for m in members.alive.values() if m.id != me and not m.id.startswith(workers))
    # A sidecar that lists no tenants is starting or has the role ingest, so it may serve any tenant.
    served = any(tenant in member.tenants or not member.tenants for member in others)
    return served or any(namespace.held(tenant, pool) for pool in Pool)
