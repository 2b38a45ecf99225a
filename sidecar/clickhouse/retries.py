"""Whether ClickHouse would drop an insert that a client sent to it twice. Pure.

It hashes each insert's rows, and drops one whose hash is in the table's deduplication window. Merged into
other batches, the same rows get other hashes, so the sidecar has to do that in its place.
"""

from collections.abc import Sequence

from msgspec import Struct

from sidecar.clickhouse.ddl import declared_columns
from sidecar.clickhouse.functions import is_steady
from sidecar.clickhouse.pipeline import DISTRIBUTED, Node
from sidecar.formats.registry import setting
from sidecar.model import Column, Pairs

DEDUPLICATION_SETTINGS = frozenset(
    {"async_insert", "async_insert_deduplicate", "deduplicate_insert", "insert_deduplicate"}
)


class RetryRules(Struct, frozen=True):
    """For a table that drops a repeated insert."""

    inserts: int
    """How many it remembers."""
    seconds: int | None
    """For how long, if there is a limit."""
    settings: dict[str, str]
    """The login's own values of `DEDUPLICATION_SETTINGS`."""
    is_replicated: bool
    unsteady: tuple[str, ...]
    """The columns with a default such as now(). An insert that leaves one out has other rows each time."""

    def drops(self, asked: Pairs) -> bool:
        """Whether it does so for a request that gave these of `DEDUPLICATION_SETTINGS`."""
        settings = self.settings | dict(asked)
        if setting(settings, "insert_deduplicate", "1") == "0":
            return False
        if settings.get("deduplicate_insert") in ("enable", "disable"):
            return settings["deduplicate_insert"] == "enable"
        if setting(settings, "async_insert", "0") == "0":
            return True
        return self.is_replicated and setting(settings, "async_insert_deduplicate", "0") == "1"


def judging_table(pipeline: Node, columns: Sequence[Column]) -> Node | None:
    """The table whose window decides. None if equal inserts never give it equal rows."""
    if any(column.default_kind == "MATERIALIZED" for column in unsteady_columns(columns)):
        return None
    if pipeline.engine != DISTRIBUTED:
        return pipeline
    shard, sent = pipeline.children[0], {c.name for c in columns if c.default_kind in ("", "DEFAULT")}
    fills_its_own = any(column.name not in sent for column in unsteady_columns(declared_columns(shard.ddl)))
    if fills_its_own or not is_steady(pipeline.sharding_key, ()):
        return None
    return shard


def unsteady_columns(columns: Sequence[Column]) -> list[Column]:
    """The stored ones whose own default can give the same row another value at another time."""
    unstored = [column for column in columns if column.default_kind in ("ALIAS", "EPHEMERAL")]
    return [c for c in columns if c not in unstored and not is_steady(c.default_expression, unstored)]
