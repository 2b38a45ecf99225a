"""`[plugins.dlq-clickhouse]`."""

from msgspec import Struct

from sidecar.plugin import Duration, Table, UserError

_DAY = 86400
# ClickHouse reckons a TTL in 32-bit seconds, and one that overflows has expired already.
_MAX_TTL_DAYS = 10_000


class Settings(Struct, frozen=True):
    table: str = "sidecar_dead_letters"
    """`name`, in each tenant's own database, or `db.name`."""
    ttl: Duration = Duration(90 * _DAY)
    """Zero keeps letters for ever."""
    cluster: str = ""

    def __post_init__(self) -> None:
        try:
            Table.parse(self.table, "default")
        except UserError as error:
            raise ValueError(f"table: {error}") from None
        if self.ttl > _MAX_TTL_DAYS * _DAY:
            raise ValueError(f'ttl is at most "{_MAX_TTL_DAYS}d": write "0s" to keep dead letters for ever')
