"""Status in words, written once for both `sidecar status` and the page."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from sidecar.lanes.members import ServerStatus
from sidecar.plugin import LaneStatus
from sidecar.status.remedies import command
from sidecar.status.unprotected import UnprotectedInserts

Level = Literal["ok", "warning", "error"]

_NEWS_SECONDS = 600
"""How long a replay's result is shown."""
_LEVELS: dict[str, Level] = {
    "ok": "ok",
    "paused": "warning",
    "parked": "warning",
    "queued": "warning",
    "rejecting": "warning",
    "repeating": "warning",
}
"""Every other condition is an error."""
_SUMMARIES = {
    "backoff": "failing",
    "full": "full and refusing writers",
    "lost": "with lost rows",
    "waiting": "waiting for ClickHouse",
    "queued": "waiting for a shared resource",
    "rejecting": "with recent refusals",
    "repeating": "not fully deduplicated",
}


def report(
    lanes: Sequence[LaneStatus],
    servers: Sequence[ServerStatus],
    unbuffered: Sequence[LaneStatus] = (),
    unprotected: UnprotectedInserts | None = None,
    full_disk: str = "",
) -> dict[str, Any]:
    """The reply of `/v1/ops/status`. `unbuffered` are tables that have no lane, but something to tell."""
    own = [server for server in servers if not server.seen_by]
    answering = {tenant for server in own if not server.error for tenant in server.tenants}
    cut_off = {tenant for server in own for tenant in server.tenants} - answering
    tables: list[dict[str, Any]] = []
    for lane in (*lanes, *unbuffered):
        condition = _condition(lane, lane.tenant in cut_off)
        notes = [{"label": label, "text": text} for label, text in _notes(lane)]
        level = _LEVELS.get(condition, "error")
        tables.append(vars(lane) | {"condition": condition, "level": level, "notes": notes})

    # Each problem's words, with its level. Servers that fail in the same way share one.
    problems: dict[str, Level] = {full_disk: "error"} if full_disk else {}
    problems.update(_server_problems(servers, cut_off))
    conditions = Counter(table["condition"] for table in tables)
    conditions["lost"] = sum(bool(lane.loss) for lane in lanes)  # also those that are failing or full
    for state in ("paused", "parked"):
        conditions[state] = sum(lane.state == state for lane in lanes)
    for condition, count in conditions.items():
        if count and condition != "ok":
            text = f"{_counted(count, 'table')} {_SUMMARIES.get(condition, condition)}"
            problems[text] = _LEVELS.get(condition, "error")
    if any(lane.dead_letters_stale for lane in lanes):
        problems["dead letters cannot be counted"] = "warning"
    if unprotected and unprotected.avoidable:
        problems["some inserts are not buffered"] = "warning"
    errors_first = sorted(problems, key=lambda text: problems[text] != "error")
    idle = bool(servers) and all(server.state == "idle" for server in servers)
    health = {
        "level": problems[errors_first[0]] if problems else "ok",
        "summary": "; ".join(errors_first) or ("idle" if idle else "healthy"),
    }
    return {
        "time": datetime.now(UTC),
        "health": health,
        "servers": servers,
        "tables": tables[: len(lanes)],
        "unbuffered_tables": tables[len(lanes) :],
        "unprotected": unprotected.describe() if unprotected else [],
    }


def _server_problems(servers: Sequence[ServerStatus], cut_off: set[str]) -> Iterator[tuple[str, Level]]:
    for server in servers:
        what = "refuses the login" if server.state == "login_refused" else "is down"
        if server.state == "unknown":
            yield "ClickHouse has not answered yet", "warning"
        elif server.seen_by:
            yield f"ClickHouse {what} for another sidecar", "warning"
        elif cut_off.intersection(server.tenants):
            whose = "" if len({s.tenants for s in servers}) == 1 else f" for {', '.join(server.tenants)}"
            yield f"ClickHouse {what}{whose}", "error"
        elif server.error:
            yield f"a replica {what}", "warning"


def _condition(lane: LaneStatus, cut_off: bool) -> str:
    """The word that is shown for a table: the most urgent of those that apply."""
    if lane.full:
        return "full"
    if lane.stuck:
        return lane.stuck
    if lane.state in ("paused", "parked") and lane.loss:
        return "lost"
    if lane.state != "ok":
        return lane.state
    if cut_off and lane.backlog_rows:
        return "waiting"
    if lane.waits_for:
        return "queued"
    return "rejecting" if lane.last_refusal else "repeating" if lane.dedupe_warning else "ok"


def _notes(lane: LaneStatus) -> Iterator[tuple[str, str]]:
    if lane.full:
        yield "full", "Writers are being refused with 503. Restore delivery, or raise queue.max_bytes."
    if lane.last_error and lane.last_error != lane.loss:
        yield "error", lane.last_error
    if lane.loss:
        # In any other state, the remedy is for that state and does not name this command.
        acknowledge = command("acknowledge", lane.tenant, lane.table)
        yield "loss", lane.loss if lane.state == "lost" else f"{lane.loss}. Take note with {acknowledge}"
    if lane.remedy:
        yield "remedy", lane.remedy
    if lane.waits_for:
        yield "waits for", f"{lane.waits_for}, of which slow tables hold their share."
    if lane.parked_rows:
        yield "parked", _parked(lane)
    if lane.dead_letters_stale:
        at = lane.dead_letters_counted_at
        known = f"The count is from {_moment(at)}" if at else "The count is unknown"
        yield "dead letters", f"{known}, because their store does not answer."
    if lane.dedupe_warning:
        yield "dedupe", lane.dedupe_warning
    if lane.last_refusal:
        yield "refused", f"{_counted(lane.refused_total, 'request')}, the last with {lane.last_refusal}"
        if lane.last_refusal.startswith("400") and not lane.remedy:
            yield "remedy", "mend the writer; dead_letters.keep_refused keeps invalid rows meanwhile"
    if replay := lane.replay:
        error = f"; {replay.error}" if replay.error else ""
        yield "replay", f"{replay.done:,} of {_counted(replay.total, 'row')}{error}"
    for ended in lane.finished_replays:
        if time.time() - ended.finished_at < _NEWS_SECONDS:
            error = f"; {ended.error}" if ended.error else ""
            repeats = f", {ended.deduplicated:,} dropped as repeats" if ended.deduplicated else ""
            has_failed = ended.error or (ended.failed_again and not ended.delivered + ended.deduplicated)
            label = "replay failed" if has_failed else "replay"
            yield label, f"{ended.delivered:,} delivered, {ended.failed_again:,} failed again{repeats}{error}"


def _parked(lane: LaneStatus) -> str:
    since = f" since {_moment(lane.parked_since)}" if lane.parked_since else ""
    replay = command("dlq replay --reason parked --table", lane.tenant, lane.table)
    if lane.parked_rows_return:
        future = "They return by themselves once the table takes inserts."
    else:
        future = f"Once the table takes inserts, return them with {replay}"
    return f"{_counted(lane.parked_rows, 'row')}, parked{since}. {future}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
