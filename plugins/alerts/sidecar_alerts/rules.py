"""The rules that turn one sample of the lanes into evidence for alerts. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sidecar.plugin import Duration, Kind, LaneStatus

from .alert import Facts, Key, Name
from .settings import Settings
from .trend import Trend

_MAX_ERROR = 600
_NAMED_TABLES = 5
_STILL_NEAR_FULL = 0.85
"""The part of `near_full` that a lane must fall below, so that one hovering at the mark stays firing."""


class Sign(NamedTuple):
    """Evidence for an alert. Any sign keeps it firing, but only a strong one makes it start."""

    key: Key
    strong: bool
    facts: Facts


def signs(trends: Iterable[Trend], settings: Settings) -> Iterator[Sign]:
    by_server: dict[str, list[Trend]] = defaultdict(list)
    waiting: dict[str, list[Trend]] = defaultdict(list)
    failing: list[Trend] = []
    for trend in trends:
        yield from _of_lane(trend, settings)
        if trend.lane.scope == "server":
            by_server[trend.lane.server].append(trend)
        elif trend.lane.scope:
            failing.append(trend)
        elif trend.waiting:
            waiting[trend.lane.tenant].append(trend)

    for server, down in by_server.items():
        lanes = [trend.lane for trend in down]
        facts = _facts(lanes, f"ClickHouse at {server} is not taking inserts for {_names(lanes)}")
        yield Sign(Key("ServerFailing", server=server), any(trend.failing_steadily for trend in down), facts)

    for trend in failing:
        if others := waiting.get(trend.lane.tenant):
            flat = [other.lane for other in others if other.flat]
            stalled = flat or [other.lane for other in others]
            facts = _facts(
                [trend.lane, *stalled],
                f"{trend.lane.table} is failing, and rows are not moving for {_names(stalled)} either",
                "`sidecar pause` the failing table to free the others, then look for inserts that hang "
                "in system.processes",
            )
            yield Sign(_key("TenantStalled", trend.lane), trend.failing_steadily and bool(flat), facts)


def _of_lane(trend: Trend, settings: Settings) -> Iterator[Sign]:
    lane, table = trend.lane, trend.lane.table

    def sign(name: Name, strong: bool, summary: str, remedy: str = "") -> Sign:
        return Sign(_key(name, lane), strong, _facts([lane], summary, remedy))

    # Neither a pause nor an outage on top of its own fault shows that a table has healed.
    if trend.retrying or lane.state not in ("ok", "lost"):
        strong = lane.scope == "table" and trend.failing_steadily
        yield sign("TableFailing", strong, f"{table} is not taking inserts")
    if lane.loss:
        remedy = "check NATS's disks, send the rows again if you can, and run `sidecar acknowledge`"
        yield sign("RowsLost", True, f"{table}: {lane.loss}", remedy)
    if lane.stuck:  # a stream is also unavailable during any election, so that must last
        strong = lane.stuck != "unavailable" or trend.stuck_steadily
        yield sign("TableStuck", strong, f"{table} is stuck ({lane.stuck})")
    if lane.state == "parked":
        summary = f"{table} is parked: {lane.parked_rows} of its rows wait among the dead letters"
        yield sign("TableParked", True, summary)
    if trend.new_dead_letters:
        rows = trend.recent_dead_letters
        yield sign(
            "DeadLettersRising",
            rows >= settings.min_dead_letters,
            f"{rows} rows of {table} became dead letters within {Duration(settings.window)}",
            "`sidecar dlq list` says why; mend the producer or the table, then `sidecar dlq replay`",
        )
    if lane.queue_fill >= settings.near_full * _STILL_NEAR_FULL:
        yield sign(
            "BufferNearFull",
            lane.queue_fill >= settings.near_full,
            f"the buffer of {table} is {lane.queue_fill:.0%} full; when it is full, inserts get 503",
            f"{lane.remedy or 'see why delivery is behind in `sidecar status`'}; or raise queue.max_bytes",
        )
    if lane.dead_letter_fill >= settings.near_full * _STILL_NEAR_FULL:
        yield sign(
            "DeadLettersNearFull",
            lane.dead_letter_fill >= settings.near_full,
            f"the dead letters of {table} fill {lane.dead_letter_fill:.0%} of their room in NATS",
            "`sidecar dlq replay` or `purge` them, check their store, or raise dead_letters.max_bytes",
        )


def _key(name: Name, lane: LaneStatus) -> Key:
    return Key(name, lane.tenant, lane.table)


def _facts(lanes: Sequence[LaneStatus], summary: str, remedy: str = "") -> Facts:
    """The error of the first lane, and the backlog of them all."""
    first, error = lanes[0], lanes[0].last_error or ""
    if len(error) > _MAX_ERROR:  # ClickHouse names the view and the error at the end
        error = f"{error[: _MAX_ERROR - 203]} … {error[-200:]}"
    return Facts(
        summary=summary,
        remedy=remedy or first.remedy or "see `sidecar status`",
        code=first.code or 0,
        error=error,
        may_echo_rows=first.kind in (Kind.ROW, Kind.VIEW),
        backlog_rows=sum(lane.backlog_rows for lane in lanes),
        backlog_bytes=sum(lane.backlog_bytes for lane in lanes),
    )


def _names(lanes: Sequence[LaneStatus]) -> str:
    named = ", ".join(lane.table for lane in lanes[:_NAMED_TABLES])
    return f"{named} and {len(lanes) - _NAMED_TABLES} more" if len(lanes) > _NAMED_TABLES else named
