"""All that a plugin may import. docs/plugins/hooks.md is the reference."""

from sidecar.clickhouse import codes
from sidecar.model import (
    ClickHouseError,
    Column,
    DeadLetter,
    Failure,
    Kind,
    LetterGroup,
    Reason,
    ReplayResult,
    RowSender,
    Selection,
    Shape,
    Table,
    UserError,
)
from sidecar.plugin.events import (
    BackoffOpen,
    BeforeStore,
    DeadLetters,
    InsertError,
    LaneStatus,
    ReplayStatus,
    Resize,
)
from sidecar.plugin.hooks import hookimpl
from sidecar.plugin.host import ClickHouse, GroupingStore, Host, Store
from sidecar.plugin.verdicts import Allow, Defer, Keep, Park, Refuse, ResizeVerdict, RowsRefused, Unauthorized
from sidecar.schema.names import fold_name
from sidecar.settings.patterns import best_match
from sidecar.sql.quoting import quote_name, quote_string, quote_table
from sidecar.units import Duration, Secret, Size

__all__ = [
    "Allow",
    "BackoffOpen",
    "BeforeStore",
    "ClickHouse",
    "ClickHouseError",
    "Column",
    "DeadLetter",
    "DeadLetters",
    "Defer",
    "Duration",
    "Failure",
    "GroupingStore",
    "Host",
    "InsertError",
    "Keep",
    "Kind",
    "LaneStatus",
    "LetterGroup",
    "Park",
    "Reason",
    "Refuse",
    "ReplayResult",
    "ReplayStatus",
    "Resize",
    "ResizeVerdict",
    "RowSender",
    "RowsRefused",
    "Secret",
    "Selection",
    "Shape",
    "Size",
    "Store",
    "Table",
    "Unauthorized",
    "UserError",
    "best_match",
    "codes",
    "fold_name",
    "hookimpl",
    "quote_name",
    "quote_string",
    "quote_table",
]
