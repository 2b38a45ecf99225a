"""What to do about a failing lane. Pure."""

import shlex

from sidecar.clickhouse import codes
from sidecar.clickhouse.version import OLDEST_VERSION
from sidecar.lanes.records import Trouble
from sidecar.model import Failure, Kind, Table
from sidecar.settings.types import DEFAULT_TENANT
from sidecar.sql.quoting import quote_table

_BY_CODE = {
    codes.TABLE_IS_READ_ONLY: "the replica has lost Keeper, or its metadata: see system.replicas",
    codes.TOO_MANY_PARTS: (
        "merges are behind: see system.merges, and raise batch.max_wait so that fewer parts arrive"
    ),
    codes.TABLE_IS_PERMANENTLY_READ_ONLY: "ALTER TABLE {table} MODIFY SETTING table_readonly = 0",
    codes.UNKNOWN_SETTING: f"upgrade ClickHouse to {OLDEST_VERSION} or newer; rows are kept until then",
    **dict.fromkeys(codes.GRANT, "GRANT INSERT ON {table} to the user that the sidecar logs in as"),
    **dict.fromkeys(codes.MISSING, "create {table} again; its rows are kept until then"),
    **dict.fromkeys(codes.LOGIN, "correct clickhouse.user and clickhouse.password, and reload"),
}
_BY_KIND = {
    Kind.SERVER: "see that ClickHouse is up and can be reached; rows are kept until it is",
    Kind.TABLE: "mend the table, or set the batch aside with {skip}",
    Kind.VIEW: "mend or detach the materialized view, or set the batch aside with {skip}",
    Kind.TOO_BIG: "give the insert more memory, or set the batch aside with {skip}",
    Kind.ROW: "make room with {replay} or a purge, raise dead_letters.max_bytes, or turn them on",
    Kind.STATEMENT: "restore the column or correct the setting; else these rows soon become dead letters",
}


def remedy(trouble: Trouble | Failure, table: Table, tenant: str = DEFAULT_TENANT) -> str:
    own_fault = trouble.kind in (Kind.SERVER, Kind.TABLE) and " of materialized view " not in trouble.message
    text = _BY_CODE.get(trouble.code) if own_fault else None
    return (text or _BY_KIND[trouble.kind]).format(
        table=quote_table(table),
        skip=command("skip", tenant, table),
        replay=command("dlq replay --table", tenant, table),
    )


def command(words: str, tenant: str, table: Table | str) -> str:
    """A command about one table, between backticks, that a shell runs as it stands."""
    option = "" if tenant == DEFAULT_TENANT else f" --tenant {shlex.quote(tenant)}"
    return f"`sidecar {words} {shlex.quote(str(table))}{option}`"
