"""Keeps inserts from being passed through to a table whose plugins must see every row."""

from sidecar.api.protocol.calls import Call
from sidecar.api.refusals import Refusal
from sidecar.plugin_host.rows import FORMATS
from sidecar.settings.patterns import matches
from sidecar.sql.insert import Incomplete, NotInsert, PassReason, Unbufferable, parse_insert
from sidecar.tenants import Tenants

_PARTLY_READ = ("form", "encoding", "malformed", "too_big", "slow")
_USUAL_REMEDY = f"send INSERT INTO database.table with its rows as {FORMATS}"
_REMEDIES = {
    "login": "use a login that is listed in clickhouse.logins",
    "session": "send it outside a session that has run SET, USE or CREATE TEMPORARY",
    "settings": "leave out the settings that only ClickHouse can honour",
    "refused": "ClickHouse does not take this statement, so check its table, columns and settings",
    "too_big": "send fewer rows at once",
    "slow": "send the body faster, or raise server.body_timeout",
    "too_many_tables": "raise queue.max_tables",
}


def refuse_if_unseen(tenants: Tenants, call: Call, text: bytes, reason: str, fault: str) -> None:
    """For a request that is about to be passed through. If its table is not certain, it is refused."""
    insert = parse_insert(call.lead + text, call.arguments, complete=reason not in _PARTLY_READ)
    database, name = None, ""
    if not (call.repeats or isinstance(insert, Incomplete)):
        if isinstance(insert, NotInsert) or (
            isinstance(insert, Unbufferable) and insert.reason is PassReason.FUNCTION
        ):
            return
        database = insert.database or (None if reason == "settings" else call.database)
        name = insert.table
    for key in tenants.with_plugins:
        meant = (not name or matches(key.table.name, name)) and (
            not database or matches(key.table.database, database)
        )
        if meant and tenants.by_name[key.tenant].server == call.identity.tenant.server:
            which = key.table if name else "some tables"
            raise Refusal(
                400,
                f"plugins must see every row of {which}, so this request cannot be passed on to ClickHouse "
                f"({reason}): {fault or _REMEDIES.get(reason, _USUAL_REMEDY)}",
            )
