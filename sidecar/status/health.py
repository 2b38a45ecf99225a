"""Why a lane is not healthy, and what to do about it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from sidecar.lanes.lane import Fault, Lane
from sidecar.lanes.members import Member
from sidecar.plugin import LaneStatus
from sidecar.settings.types import BatchSettings
from sidecar.status.remedies import remedy

_NEWER_RELEASE = "run the newer release that wrote it"
_SERVER_DOWN = "start the NATS server that is down; with nats.replicas = 3, a lane outlasts one server"


class Problem(NamedTuple):
    error: str | None = None
    remedy: str | None = None
    stuck: Literal["unavailable", "refused", "stalled"] | None = None


def problem(lane: Lane, members: Mapping[str, Member], batch: BatchSettings | None) -> Problem:
    """By what was last seen. `batch` is None if this sidecar does not have the lane's tenant."""
    cursor, holder = lane.cursor.value, members.get(lane.lease.value.holder)
    stalled = lane.stalled_seconds()
    fault = lane.fault or next((m.faults[lane.id] for m in members.values() if lane.id in m.faults), None)
    if lane.unavailable:
        error = "its stream in NATS is unavailable, so what it holds is not known"
        return Problem(error, _SERVER_DOWN, "unavailable")
    if lane.unreadable:
        return Problem(lane.unreadable, _NEWER_RELEASE)
    if not holder and any(lane.id in member.unable for member in members.values()):
        error = "the sidecars that deliver it cannot read its format version. Nothing is lost"
        return Problem(error, _NEWER_RELEASE)
    if lane.has_backlog and not batch and not any(lane.key.tenant in m.tenants for m in members.values()):
        error = f"tenant {lane.key.tenant} is not configured"
        return Problem(error, "add the tenant again; its rows are kept")
    if fault and fault.remedy:
        return Problem(fault.message, fault.remedy, "refused")
    if cursor.trouble:
        return Problem(cursor.trouble.message, remedy(cursor.trouble, lane.key.table, lane.key.tenant))
    batch = batch or BatchSettings()
    if stalled > batch.max_wait + batch.stalled_after and not lane.orders.value.paused:
        why, advice = _stall(lane, holder, fault)
        return Problem(f"rows are waiting, and delivery has made no progress: {why}", advice, "stalled")
    return Problem()


def _stall(lane: Lane, holder: Member | None, fault: Fault | None) -> tuple[str, str]:
    if not holder:
        return "no sidecar works it", "run a sidecar with this tenant under the role all or deliver"
    if fault:
        return f"it last met: {fault.message}", f"see NATS's log, and that of {holder.name}"
    if resource := holder.waits.get(lane.id):
        return f"it waits for {resource}", "mend the tables that are slow, or raise that limit"
    if lane.cursor.value.intent:
        return "an insert is under way", "look for an insert that hangs in system.processes"
    return "its worker has met no error", f"keep the log of {holder.name}, and restart it"


def unidentified(stream: str) -> LaneStatus:
    return LaneStatus(
        tenant="",
        table=stream,
        state="backoff",
        stuck="unavailable",
        last_error="this stream in NATS may hold rows, and does not say which table they are for",
        remedy="start the NATS server that is down; or, after a repair, send a row to its table",
    )
