"""`GET /v1/receipt`: what became of a request's rows, for a client that did not wait for them."""

import re

from aiohttp import web

from sidecar.api import access
from sidecar.api.callers import Caller
from sidecar.api.context import Context
from sidecar.api.query import parameters
from sidecar.api.refusals import Refusal, json_reply
from sidecar.intake.group_commit import Placement
from sidecar.intake.intake import are_parked, refused_rows, true_rows
from sidecar.intake.rows import MAX_ERRORS
from sidecar.lanes.writer import Receipt
from sidecar.model import Table

_RECEIPT = re.compile(r"(.+)" + r"\.([0-9]{1,19})" * 4)


def receipt_for(placement: Placement, rows: int) -> str:
    """Says where the rows lie in their lane, so any sidecar of the namespace can answer for it."""
    receipt = placement.receipt
    return f"{receipt.epoch}.{receipt.first}.{receipt.last}.{placement.offset}.{rows}"


def refuse_jwt(caller: Caller) -> None:
    """A receipt is no secret: whoever may ask about one can ask about any rows of the table."""
    if caller.has_jwt:
        raise Refusal(403, "a JWT may not use receipts: send the rows with wait=true instead")


async def look_up(context: Context, caller: Caller, request: web.BaseRequest) -> web.Response:
    """Answers at once: 200 with the outcome, 202 while the rows wait, or 410 if it is not known."""
    refuse_jwt(caller)
    tenant, query = caller.tenant, request.query
    parameters(request, "id", "table")
    if not (found := _RECEIPT.fullmatch(query.get("id", ""))):
        raise Refusal(400, "id must be the receipt in a reply of /v1/ingest")
    first, last, offset, rows = map(int, found.groups()[1:])
    table = Table.parse(query.get("table", ""), tenant.settings.clickhouse.database)
    if not context.opened:
        await context.wait_for_opening()
    lane = context.namespace.lanes.get(access.lane_key(context.tenants.settings, tenant, table))
    cursor = await lane.cursor.load() if lane else None
    if not cursor or cursor.epoch != found[1] or cursor.seq < last:
        return json_reply({"delivered": False}, 202)
    rows = true_rows(cursor, first, rows)
    refused = refused_rows(cursor, Placement(Receipt(found[1], first, last), offset), rows)
    if refused is None or not first:
        raise Refusal(410, "the outcome of these rows is no longer known: look among the dead letters")
    if are_parked(refused):
        return json_reply({"delivered": False, "parked": True}, 202)
    errors = [{"row": row + 1, "error": refused[row].error} for row in sorted(refused)[:MAX_ERRORS]]
    accepted = rows - len(refused)
    outcome: dict[str, object] = {"accepted": accepted, "dead_lettered": len(refused), "errors": errors}
    repeats = sum(x.rows for x in cursor.repeats if x.seq == first and offset <= x.row < offset + rows)
    if first <= cursor.repeats_expired_through:
        outcome["deduplicated"] = None
    elif repeats:
        outcome["deduplicated"] = min(repeats, accepted)  # a binary body may count as one row
    return json_reply(outcome)
