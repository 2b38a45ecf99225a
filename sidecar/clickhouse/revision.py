"""Tells a replica that has not applied an ALTER yet from a table that has been changed back.

Behind a load balancer any query can reach either, and their columns look the same.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sidecar.clickhouse.client import Client
from sidecar.model import ClickHouseError, Column, Failure, Kind, Table
from sidecar.sql.calls import split_call
from sidecar.sql.quoting import quote_string

_MAX_UUIDS = 32


class Revision(Struct, frozen=True):
    """Which table was described on which server, and how many changes it had applied by then."""

    server: str = ""
    uuids: tuple[str, ...] = ()
    """All that the table has been seen under. A replica that was not made ON CLUSTER has its own."""
    keeper_path: str = ""
    """Shared by the replicas of a Replicated table, and empty for any other."""
    version: int = 0
    """Counts the ALTERs of a Replicated table, and is 0 for any other."""
    modified_at: int = 0
    """When the server last changed the table's definition."""

    def lags(self, known: "Revision") -> bool:
        """A server that has itself gone back was restored from a backup, and does not lag."""
        is_earlier = (self.version, self.modified_at) < (known.version, known.modified_at)
        return is_earlier and self.server != known.server and self._is_same_table(known)

    def with_uuids_of(self, known: "Revision") -> "Revision":
        if not self._is_same_table(known):
            return self
        uuids = tuple(dict.fromkeys((*known.uuids, *self.uuids)))
        return replace(self, uuids=uuids[-_MAX_UUIDS:])

    def _is_same_table(self, known: "Revision") -> bool:
        if set(self.uuids) & set(known.uuids):
            return True
        was_created_again = self.version < known.version and self.modified_at > known.modified_at
        return bool(self.keeper_path) and self.keeper_path == known.keeper_path and not was_created_again


async def read_revision(client: Client, table: Table, ddl: str, columns: Sequence[Column]) -> Revision:
    """The revision that has this CREATE statement and these columns, which came from separate queries.

    Raises `ClickHouseError` if the server that answers has others.
    """
    database, name = quote_string(table.database), quote_string(table.name)
    found = await client.query(
        "SELECT serverUUID() AS server, uuid, engine_full, create_table_query, metadata_version, "
        "toUInt32(metadata_modification_time) AS modified_at, "
        "(SELECT arraySort(groupArray([name, type])) FROM system.columns "
        f"WHERE database = {database} AND table = {name}) AS columns "
        f"FROM system.tables WHERE database = {database} AND name = {name}"
    )
    described = {column.name: _without_blanks(column.type) for column in columns}
    for row in found:
        listed = {name: _without_blanks(kind) for name, kind in row["columns"]}
        if (_without_engine(row["create_table_query"]), listed) == (_without_engine(ddl), described):
            return _revision_of(row)
    message = f"{table} changed as it was described, or its replicas have different columns"
    raise ClickHouseError(Failure(Kind.SERVER, 0, message))


def _revision_of(row: dict[str, Any]) -> Revision:
    uuids: tuple[str, ...] = ()
    if row["uuid"].strip("0-"):  # it is all zeros in a database of the engine Ordinary
        uuids = (row["uuid"],)
    keeper_path = ""
    if row["engine_full"].startswith(("Replicated", "Shared")):
        arguments = split_call(row["engine_full"])[1]
        keeper_path = "".join(arguments[:1]).replace("{uuid}", row["uuid"])
    return Revision(row["server"], uuids, keeper_path, row["metadata_version"], row["modified_at"])


def _without_engine(ddl: str) -> str:
    """Each replica can have its own name in the engine's arguments, and its own settings."""
    return ddl.partition(" ENGINE = ")[0]


def _without_blanks(kind: str) -> str:
    """DESCRIBE indents the elements of a named tuple, and system.columns does not."""
    return "".join(kind.split())
