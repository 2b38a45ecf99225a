"""Tables and progress bars. The only module that imports rich, which the commands load when they need it."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from rich import progress
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sidecar.cli.text import age, lane_name, payload_text, plain
from sidecar.units import Size

Json = Mapping[str, Any]

_STYLES = {"error": "red", "warning": "yellow", "ok": "green"}
_LEVELS = list(_STYLES)
_ERROR_CHARACTERS = 400


def console(*, stderr: bool = False) -> Console:
    """Into a pipe nothing is wrapped, so that a line can be searched for."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 100_000
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def show(view: RenderableType) -> None:
    screen = console()
    with screen.capture() as captured:
        screen.print(view)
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


def stack(*parts: RenderableType) -> RenderableType:
    return Group(*parts)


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


def notes(title: Text, lines: Mapping[str, object]) -> RenderableType:
    labelled = ((cell(label, "dim"), text) for label, text in lines.items() if text)
    return Group(title, Padding(table(("", ""), labelled), (0, 0, 0, 2), expand=False))


def status(state: Json) -> RenderableType:
    """The verdict, the servers, a line a table with the troubled ones first, and each distinct trouble."""
    if "health" not in state:  # from a sidecar of an older release
        from sidecar.control.report import report
        from sidecar.plugin import LaneStatus

        state = report(msgspec.convert(state["tables"], list[LaneStatus]), [])
    found = sorted(
        state["tables"] + state["unbuffered_tables"], key=lambda lane: _LEVELS.index(lane["level"])
    )
    parts: list[RenderableType] = [cell(state["health"]["summary"], _STYLES[state["health"]["level"]]), ""]
    parts += [
        table(("ClickHouse", "State", "For", "Tenants"), (_server(s, state) for s in state["servers"])),
        "",
    ]
    headings = ("Table", "State", ">Backlog", ">Size", ">Oldest", ">Parked", ">Dead letters", ">Delivered")
    parts.append(table(headings, map(_lane, found)) if found else cell("No table has taken rows yet."))
    troubles: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for server in state["servers"]:
        if server["error"]:
            lines = (("error", server["error"]), ("remedy", server["remedy"]))
            troubles.setdefault(lines, []).append(server["url"])
    for lane in found:
        if lane["notes"]:
            troubles.setdefault(tuple((n["label"], n["text"]) for n in lane["notes"]), []).append(
                lane_name(lane)
            )
    for insert in state.get("unprotected", ()):
        lines = (
            ("not buffered", f"Inserts pass through ({insert['reason']})."),
            ("remedy", insert["remedy"]),
        )
        troubles.setdefault(lines, []).append(lane_name(insert))
    for texts, names in troubles.items():
        title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        # The other notes hold commands, which must stay as they are.
        shown = {label: _shorten(text) if label in ("error", "refused") else text for label, text in texts}
        parts += ["", notes(cell(title, "bold"), shown)]
    return Group(*parts)


def _server(server: Json, state: Json) -> Iterable[object]:
    lasted = datetime.fromisoformat(state["time"]) - datetime.fromisoformat(server["since"])
    return (
        server["url"] + (f" from {server['seen_by']}" if server["seen_by"] else ""),
        cell(server["state"], "red" if server["error"] else _STYLES.get(server["state"], "")),
        age(lasted.total_seconds()),
        ", ".join(server["tenants"]),
    )


def _lane(lane: Json) -> Iterable[object]:
    waiting = lane["backlog_rows"] or lane["backlog_bytes"]
    letters = lane["dead_letters"] - lane["parked_rows"]
    dead = f"{letters:,}"
    if lane["dead_letters_stale"]:
        dead = f"{dead} (old)" if lane["dead_letters_counted_at"] else "unknown"
    return (
        lane_name(lane),
        cell(lane["condition"], _STYLES[lane["level"]]),
        "?" if lane["stuck"] == "unavailable" else f"{lane['backlog_rows']:,}",
        cell(Size(lane["backlog_bytes"]) if waiting else "-", "red" if lane["queue_fill"] >= 0.8 else ""),
        age(lane["oldest_seconds"]) if waiting else "-",
        f"{lane['parked_rows']:,}" if lane["parked_rows"] else "-",
        cell(dead, "" if dead == "0" else "yellow"),
        f"{lane['delivered_total']:,}",
    )


def _shorten(text: str, most: int = _ERROR_CHARACTERS) -> str:
    text = " ".join(text[: 4 * most].split())
    return text if len(text) <= most else text[: most - 1] + "…"


def letters(found: Sequence[Json]) -> RenderableType:
    """Each id stays whole on its line, so that it can be copied."""
    parts = []
    for letter in found:
        title = Text("  ").join(
            [
                cell(letter["id"], "bold"),
                cell(letter["table"]),
                cell(letter["reason"], "yellow"),
                cell(letter["failed_at"][:19].replace("T", " "), "dim"),
            ]
        )
        label = "row" if letter["rows"] == 1 else f"{letter['rows']:,} rows"
        parts.append(
            notes(
                title, {"error": _shorten(letter["error"], 200), label: _shorten(payload_text(letter), 200)}
            )
        )
    return Group(*parts)


def findings(found: Sequence[Json]) -> RenderableType:
    def words(finding: Json) -> Text:
        text = Text.assemble(cell(finding["subject"], "bold"), ": ", cell(_shorten(finding["message"], 1000)))
        return text + Text("\n") + cell(f"→ {finding['remedy']}", "cyan") if finding["remedy"] else text

    return table(("", ""), ((cell(f["severity"], _STYLES[f["severity"]]), words(f)) for f in found))
