"""All that a plugin may import. docs/plugins/hooks.md is the reference."""

from sidecar.clickhouse import codes
from sidecar.model import (
    ClickHouseError,
    DeadLetter,
    Failure,
    Kind,
    Reason,
    Selection,
    Shape,
    Table,
    UserError,
)
from sidecar.plugin.events import BackoffOpen, DeadLetters, InsertError, LaneStatus, ReplayStatus, Resize
from sidecar.plugin.hooks import hookimpl
from sidecar.plugin.host import ClickHouse, Host, Store
from sidecar.plugin.verdicts import Allow, Defer, Keep, Park, Refuse, ResizeVerdict
from sidecar.sql import quote_name, quote_string, quote_table
from sidecar.units import Duration, Secret, Size

__all__ = [
    "Allow",
    "BackoffOpen",
    "ClickHouse",
    "ClickHouseError",
    "DeadLetter",
    "DeadLetters",
    "Defer",
    "Duration",
    "Failure",
    "Host",
    "InsertError",
    "Keep",
    "Kind",
    "LaneStatus",
    "Park",
    "Reason",
    "Refuse",
    "ReplayStatus",
    "Resize",
    "ResizeVerdict",
    "Secret",
    "Selection",
    "Shape",
    "Size",
    "Store",
    "Table",
    "UserError",
    "codes",
    "hookimpl",
    "quote_name",
    "quote_string",
    "quote_table",
]
