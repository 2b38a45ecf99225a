"""Tables and progress bars. The only module that imports rich, which the commands load when they need it."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich import progress
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sidecar.cli.text import COLOURS, age, lane_name, payload_text, plain, rows
from sidecar.units import Size

Json = Mapping[str, Any]

_LEVELS = ("error", "warning", "ok")
_ERROR_CHARACTERS = 400


def console(*, stderr: bool = False) -> Console:
    """Into a pipe nothing is wrapped, so that a line can be searched for."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 100_000
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def show(*views: RenderableType) -> None:
    output = console()
    with output.capture() as captured:
        output.print(Group(*views))
    sys.stdout.writelines(line.rstrip(" ") + "\n" for line in captured.get().splitlines())


def live() -> Live:
    return Live(console=console(), screen=True, auto_refresh=False)


def bar(*, in_bytes: bool) -> progress.Progress:
    """On standard error, and only if that is a terminal. What is printed meanwhile appears above it."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.DownloadColumn(binary_units=True) if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
    )


def cell(value: object, style: str = "") -> Text:
    return Text(plain(value), style)


def table(headings: Sequence[str], lines: Iterable[Iterable[object]]) -> Table:
    """A heading that begins with `>` is of figures, which stand to the right and are never wrapped."""
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for heading in headings:
        figures = heading.startswith(">")
        grid.add_column(
            heading.lstrip(">"), justify="right" if figures else "left", no_wrap=figures, overflow="fold"
        )
    for line in lines:
        grid.add_row(*(value if isinstance(value, Text) else cell(value) for value in line))
    return grid


def notes(title: Text, lines: Iterable[tuple[str, object]]) -> RenderableType:
    return Group(title, Padding(_labelled(lines), (0, 0, 0, 2), expand=False))


def _labelled(lines: Iterable[tuple[str, object]]) -> Table:
    return table(("", ""), ((cell(label, "dim"), text) for label, text in lines if text))


def watched_status(title: str, state: Json) -> RenderableType:
    return Group(cell(title, "dim"), "", status(state))


def status(state: Json) -> RenderableType:
    """The verdict, the servers, a line a table with the troubled ones first, and each distinct trouble."""
    if "error" in state:
        return cell(state["error"], "red")
    lanes = state["tables"] + state["unbuffered_tables"]
    lanes.sort(key=lambda lane: (_LEVELS.index(lane["level"]), not lane["loss"]))
    figures = (">Waiting", ">Parked", ">Size", ">Oldest", ">Dead letters", ">Delivered")
    lines = (_lane(lane, datetime.fromisoformat(state["time"]).timestamp()) for lane in lanes)
    return Group(
        cell(state["health"]["summary"], COLOURS[state["health"]["level"]]),
        "",
        table(("ClickHouse", "State", "For", "Tenants"), (_server(s, state) for s in state["servers"])),
        "",
        table(("Table", "State", *figures, ""), lines) if lanes else cell("No table has taken rows yet."),
        *_troubles(state, lanes),
    )


def _troubles(state: Json, lanes: Sequence[Json]) -> Iterator[RenderableType]:
    """Each set of notes once, under the names of the servers or tables that have it."""
    troubles: defaultdict[tuple[tuple[str, str], ...], list[str]] = defaultdict(list)
    for server in state["servers"]:
        if server["error"]:
            troubles[("error", server["error"]), ("remedy", server["remedy"])].append(server["url"])
    for lane in lanes:
        if lane["notes"]:
            troubles[tuple((note["label"], note["text"]) for note in lane["notes"])].append(lane_name(lane))
    for insert in state.get("unprotected", ()):
        why = f"Inserts pass through ({insert['reason']})."
        troubles[("not buffered", why), ("remedy", insert["remedy"])].append(lane_name(insert))
    for texts, names in troubles.items():
        title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        # The other notes hold commands, which must stay as they are.
        shown = [(label, _shorten(text) if label in ("error", "refused") else text) for label, text in texts]
        yield Group("", notes(cell(title, "bold"), shown))


def _server(server: Json, state: Json) -> Iterable[object]:
    lasted = datetime.fromisoformat(state["time"]) - datetime.fromisoformat(server["since"])
    return (
        server["url"] + (f" from {server['seen_by']}" if server["seen_by"] else ""),
        cell(server["state"], "red" if server["error"] else COLOURS.get(server["state"], "")),
        age(lasted.total_seconds()),
        ", ".join(server["tenants"]),
    )


def _lane(lane: Json, now: float) -> Iterable[object]:
    waiting = lane["backlog_rows"] + lane["parked_rows"]
    oldest = max(lane["oldest_seconds"], lane["parked_oldest_seconds"])
    dead = f"{lane['dead_letters'] - lane['parked_rows']:,}"
    if lane["dead_letters_stale"]:
        dead = f"{dead} (old)" if lane["dead_letters_counted_at"] else "unknown"
    condition = lane["condition"]
    if lane["state"] in ("paused", "parked") and lane["state"] != condition:
        condition += f", {lane['state']}"
    return (
        lane_name(lane),
        cell(condition, COLOURS[lane["level"]]),
        "?" if lane["stuck"] == "unavailable" else f"{waiting:,}",
        f"{lane['parked_rows']:,}" if lane["parked_rows"] else "-",
        cell(
            Size(lane["backlog_bytes"]) if lane["backlog_bytes"] else "-",
            "red" if lane["queue_fill"] >= 0.8 else "",
        ),
        age(oldest) if oldest else "-",
        cell(dead, "" if dead == "0" else "yellow"),
        f"{lane['delivered_total']:,}",
        _timing(lane, now),
    )


def _timing(lane: Json, now: float) -> str:
    """Such as "failing for 4m, retry in 12s"."""
    parts = []
    if lane["paused_since"]:
        parts.append(f"paused for {age(max(0, now - lane['paused_since']))}")
    if lane["failing_since"]:
        parts.append(f"failing for {age(lane['failing_seconds'])}")
    if lane["next_retry_at"]:
        parts.append(f"retry in {age(max(0, lane['next_retry_at'] - now))}")
    return ", ".join(parts)


def _shorten(text: str, most: int = _ERROR_CHARACTERS) -> str:
    text = " ".join(text[: 4 * most].split())
    return text if len(text) <= most else text[: most - 1] + "…"


def letter_summary(letter: Json) -> RenderableType:
    """The id stays whole on its line, so that it can be copied."""
    name, reason = cell(letter["id"], "bold"), cell(letter["reason"], "yellow")
    title = Text("  ").join([name, cell(letter["table"]), reason, cell(_time(letter["failed_at"]), "dim")])
    label = "row" if letter["rows"] == 1 else rows(letter["rows"])
    return notes(
        title, [("error", _shorten(letter["error"], 200)), (label, _shorten(payload_text(letter), 200))]
    )


def letter_facts(letter: Json) -> RenderableType:
    """Every field that has a value, apart from the payload and a binary header."""
    settings = ", ".join(map("=".join, letter["settings"].items()))
    facts = {**letter, "settings": settings, "sender": _sender(letter.get("sender", {}))}
    raw = ("payload", "header") if letter["format"].startswith("RowBinary") else "payload"
    return _labelled((name, value) for name, value in facts.items() if not name.startswith(raw))


def cause_of(group: Json) -> str:
    code = f"code {group['code']}" if group["code"] else ""
    return ", ".join(filter(None, (group["reason"], code, group["problem"], group["column"])))


def letter_group(group: Json) -> RenderableType:
    if "reason" in group:
        what = f"{group['table']}: {cause_of(group)}"
    else:
        what = _sender({name: group[name] for name in ("address", "user_agent", "login")}) or "unknown"
    failed = f"{_time(group['first_failed_at'])} to {_time(group['last_failed_at'])} UTC"
    example = {"error": group["example"]["error"], "row": payload_text(group["example"])}
    shown = [(name, " ".join(text.split())[:200]) for name, text in example.items()]
    return notes(
        cell(f"{group['group']}  {rows(group['rows'])}  {what}", "bold"), [("failed", failed), *shown]
    )


def _sender(sender: Json) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in sender.items() if value)


def _time(iso: str) -> str:
    return iso[:19].replace("T", " ")


def findings(found: Sequence[Json]) -> RenderableType:
    def words(finding: Json) -> Text:
        text = Text.assemble(cell(finding["subject"], "bold"), ": ", cell(_shorten(finding["message"], 1000)))
        return text + Text("\n") + cell(f"→ {finding['remedy']}", "cyan") if finding["remedy"] else text

    return table(("", ""), ((cell(f["severity"], COLOURS[f["severity"]]), words(f)) for f in found))
