"""An alert: what identifies it, and what is reported with it."""

from typing import Literal, NamedTuple

from msgspec import Struct

Name = Literal[
    "TableFailing",
    "ServerFailing",
    "TenantStalled",
    "DeadLettersRising",
    "BufferNearFull",
    "DeadLettersNearFull",
    "TableParked",
    "TableStuck",
    "RowsLost",
]

_CRITICAL = ("ServerFailing", "TenantStalled", "BufferNearFull", "TableStuck", "RowsLost")


class Key(NamedTuple):
    """What makes two alerts the same one. `ServerFailing` has a server; the others a tenant and a table."""

    name: Name
    tenant: str = ""
    table: str = ""
    server: str = ""

    @property
    def severity(self) -> str:
        return "critical" if self.name in _CRITICAL else "warning"


class Facts(Struct, frozen=True, omit_defaults=True):
    summary: str = ""
    remedy: str = ""
    code: int = 0
    error: str = ""
    may_echo_rows: bool = False
    backlog_rows: int = 0
    backlog_bytes: int = 0


class Alert(Struct, frozen=True, array_like=True):
    key: Key
    started_at: float
    resolved_at: float | None = None
    facts: Facts = Facts()

    @property
    def status(self) -> str:
        return "firing" if self.resolved_at is None else "resolved"

    @property
    def summary(self) -> str:
        return self.facts.summary or f"{self.key.name} on {self.key.table or self.key.server}"
