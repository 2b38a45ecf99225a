"""A namespace remembers which ClickHouse each tenant's rows are for."""

from msgspec import Struct

from sidecar.model import UserError
from sidecar.queue.namespace import Namespace
from sidecar.queue.stream import Pool
from sidecar.settings import ClickHouseSettings, Settings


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
    others = [member for member in namespace.members.alive.values() if member.id != namespace.members.me.id]
    for name, tenant in settings.tenants.items():
        known, _ = await namespace.state.get(f"tenant.{name}", Destination)
        if not known or is_same(known, tenant.clickhouse):
            continue
        if any(namespace.held(name, pool) for pool in Pool) or any(
            name in member.tenants for member in others
        ):
            was = known.name or known.urls[0]
            raise UserError(
                f"the rows of tenant {name} in namespace {namespace.name} are for ClickHouse {was}, not for "
                f'{", ".join(tenant.clickhouse.urls)}. If it has moved there, set clickhouse.moved_from = "{was}". '
                "If this is another ClickHouse, give this sidecar a nats.namespace or server.data_dir of its own"
            )


async def remember(namespace: Namespace, settings: Settings) -> None:
    for name, tenant in settings.tenants.items():
        destination = Destination(tenant.clickhouse.name, tenant.clickhouse.urls)
        if (await namespace.state.get(f"tenant.{name}", Destination))[0] != destination:
            await namespace.state.put(f"tenant.{name}", destination)
