"""Decides whether a request is an insert that can be buffered, and whether it is allowed at all."""

import structlog

from sidecar.api import access
from sidecar.api.protocol.calls import Call, CallCache, Exchange
from sidecar.api.protocol.handshakes import DefaultDatabases
from sidecar.api.protocol.parameters import read_options, reading_settings
from sidecar.api.protocol.plan import InsertPlan, PassThrough, passing_on_failure
from sidecar.api.protocol.sessions import AlteredSessions
from sidecar.api.refusals import Refusal
from sidecar.intake.intake import Intake
from sidecar.logs import Throttle
from sidecar.model import MAX_NAME_BYTES, LaneKey, Table
from sidecar.sql.insert import Incomplete, Insert, NotInsert, Parsed, PassReason, Unbufferable, parse_insert
from sidecar.sql.reader import MAX_STATEMENT_BYTES
from sidecar.tenants import Tenants

log = structlog.get_logger()


class Planner:
    def __init__(
        self,
        tenants: Tenants,
        calls: CallCache,
        sessions: AlteredSessions,
        databases: DefaultDatabases,
        intake: Intake,
    ) -> None:
        self._intake = intake
        self._tenants = tenants
        self._calls = calls
        self._sessions = sessions
        self._databases = databases
        self._warnings = Throttle()

    async def read(self, exchange: Exchange) -> InsertPlan:
        """Reads the whole body, unless its start is enough to raise `PassThrough`."""
        call, session, body = exchange.call, exchange.session, exchange.body
        if exchange.request.headers.get("Content-Type", "").startswith("multipart/form-data"):
            # The body holds parameters and external tables, and is no part of the statement.
            if not isinstance(parse_insert(call.lead, complete=False), NotInsert):
                self._refuse_if_confined(call, "a multipart form")
            raise PassThrough("form")
        whole, plan = False, None
        parsed: Parsed = Incomplete()
        try:
            with passing_on_failure():
                body.start(in_blocks=call.in_blocks, keep_raw=True)
                while isinstance(parsed, Incomplete) and not plan:
                    whole = await body.read(2 * len(body.text) + 1)
                    if self._sessions.is_altered(session) or not (plan := call.plan_for(body.text)):
                        parsed = parse_insert(call.lead + body.text, call.arguments, complete=whole)
        except PassThrough:
            parsed = parse_insert(call.lead + body.text, call.arguments, complete=False)
            if isinstance(parsed, Incomplete):
                self._refuse_if_confined(call, "a statement that cannot be read")
            elif not isinstance(parsed, NotInsert):
                await self._lane(call, session, parsed)
            raise
        plan = plan or await self.plan(exchange, parsed)
        if not whole:
            if self._intake.knows(plan.key):
                body.assign(plan.key)
            with passing_on_failure():
                await body.read()
        return plan

    async def plan(self, exchange: Exchange, parsed: Parsed | None = None) -> InsertPlan:
        """`parsed` is what the statement is; without it, the body is whole."""
        call, session, body = exchange.call, exchange.session, exchange.body.text
        parsed = parsed or parse_insert(call.lead + body, call.arguments)
        if call.repeats:
            self._refuse_if_confined(call, "a URL that gives a parameter twice")
        if not isinstance(parsed, Insert | Unbufferable):
            raise PassThrough("query")
        key, tenant = await self._lane(call, session, parsed), call.identity.tenant
        if isinstance(parsed, Unbufferable):
            raise PassThrough(parsed.reason.value)
        if not call.identity.known:
            if self._warnings.allows(tenant.name):  # without the user: people type passwords there
                log.warning(
                    "an insert is not buffered, as its login is no tenant's: add it to clickhouse.logins",
                    tenant=tenant.name,
                )
            raise PassThrough("login")
        if exchange.request.path not in ("/", "/query"):
            raise PassThrough("path")
        if self._sessions.is_altered(session):
            raise PassThrough("session")
        options = read_options(call.params | dict(parsed.settings))
        if not (key and options and call.is_text):
            raise PassThrough("settings")
        if not (table := self._tenants.table(key)).buffer:
            raise PassThrough("unbuffered")
        configured = reading_settings(tenant.settings.clickhouse.settings | table.settings)
        options = options._replace(settings=configured | options.settings)
        at_once = table.wait or call.identity.waits
        plan = InsertPlan(key, parsed, call.lead, options, call.arguments, at_once=at_once)
        self._calls.keep(call, body, parsed, plan)
        return plan

    async def inserted(self, exchange: Exchange) -> LaneKey | None:
        """The table of an insert that is passed through, as far as the start of its statement says."""
        call, identity = exchange.call, exchange.call.identity
        text = call.lead + exchange.body.text[:MAX_STATEMENT_BYTES]
        parsed = parse_insert(text, call.arguments)
        if not isinstance(parsed, Insert | Unbufferable):
            return None
        database = parsed.database or call.database
        if not (call.is_text and _is_nameable(database, parsed.table)):
            return None
        if not database and identity.known:
            database = await self._databases.of(identity)
        return LaneKey(
            identity.tenant.name,
            Table(database or identity.tenant.settings.clickhouse.database, parsed.table),
        )

    async def described(self, call: Call, names: tuple[str, str]) -> LaneKey | None:
        """The lane of the table with this database and name, if inserts into it are buffered."""
        database, tenant = names[0] or call.database, call.identity.tenant.name
        if not _is_nameable(database, names[1]):
            return None
        key = LaneKey(tenant, Table(database or await self._databases.of(call.identity), names[1]))
        settings = self._tenants.settings
        allowed = tenant in settings.tenants and settings.may_write(tenant, key.table)
        return key if allowed and self._tenants.table(key).buffer else None

    async def _lane(self, call: Call, session: str, insert: Insert | Unbufferable) -> LaneKey | None:
        """Refuses a table that the tenant may not write to. None if it is not certain which is meant."""
        identity = call.identity
        if not identity.has_tenants_rights:
            return None
        reason = insert.reason if isinstance(insert, Unbufferable) else None
        if reason is PassReason.FUNCTION:
            return None
        database = insert.database or call.database
        moved = not database and self._sessions.has_moved(session)
        # A SETTINGS clause that was not understood may name a database.
        overridden = not insert.database and reason is PassReason.SETTINGS
        if moved or overridden or call.repeats or not _is_nameable(database, insert.table):
            self._refuse_if_confined(call, "an insert whose table is not certain")
            return None
        table = Table(database or await self._databases.of(identity), insert.table)
        return access.lane_key(self._tenants.settings, identity.tenant, table)

    def _refuse_if_confined(self, call: Call, what: str) -> None:
        tenant = call.identity.tenant
        limited = tenant.settings.allow_tables is not None or tenant.settings.databases is not None
        if call.identity.has_tenants_rights and (limited or len(self._tenants.by_name) > 1):
            raise Refusal(
                403,
                f"tenant {tenant.name} may write only to some tables, so {what} is not passed on: "
                "put the statement in the URL, and name tables as database.table",
            )


def _is_nameable(database: str, table: str) -> bool:
    names = (database + table).encode(errors="replace")
    return bool(table) and len(names) <= MAX_NAME_BYTES and b"\0" not in names
