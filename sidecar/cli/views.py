"""Tables and progress bars. The only module that imports rich, which the commands load when they need it."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import progress
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sidecar.cli.text import age, lane_name, plain
from sidecar.units import Size

Json = Mapping[str, Any]

_STYLES = {"ok": "green", "backoff": "red", "parked": "magenta", "paused": "yellow", "lost": "red"}
_STYLES |= {"warning": "yellow", "error": "red"}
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


def lanes(found: Sequence[Json]) -> RenderableType:
    """A line a lane, the troubled ones first, and below them a note for each distinct trouble."""
    if not found:
        return cell("No table has taken rows yet.")
    found = sorted(found, key=lambda lane: lane["state"] == "ok")
    headings = ("Table", "State", ">Backlog", ">Size", ">Oldest", ">Dead letters", ">Delivered")
    parts: list[RenderableType] = [table(headings, map(_lane, found))]
    troubles: dict[tuple[str, ...], list[str]] = {}
    for lane in found:
        loss = "" if lane["state"] == "lost" else lane.get("loss") or ""  # else it is the error
        trouble = (_shorten(lane["last_error"] or ""), lane["remedy"] or "", loss, _replay(lane["replay"]))
        if any(trouble):
            troubles.setdefault(trouble, []).append(lane_name(lane))
    for texts, names in troubles.items():
        title = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        parts += [
            "",
            notes(cell(title, "bold"), dict(zip(("error", "remedy", "loss", "replay"), texts, strict=True))),
        ]
    return Group(*parts)


def _lane(lane: Json) -> Iterable[object]:
    waiting = lane["backlog_rows"] or lane["backlog_bytes"]
    return (
        lane_name(lane),
        cell(lane.get("stuck") or lane["state"], _STYLES.get(lane["state"], "")),
        "?" if lane.get("stuck") == "unavailable" else f"{lane['backlog_rows']:,}",
        cell(Size(lane["backlog_bytes"]) if waiting else "-", "red" if lane["queue_fill"] >= 0.8 else ""),
        age(lane["oldest_seconds"]) if waiting else "-",
        cell(f"{lane['dead_letters']:,}", "yellow" if lane["dead_letters"] else ""),
        f"{lane['delivered_total']:,}",
    )


def _replay(replay: Json | None) -> str:
    if not replay:
        return ""
    return f"{replay['done']:,} of {replay['total']:,} rows" + (
        f"; {replay['error']}" if replay["error"] else ""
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
            notes(title, {"error": _shorten(letter["error"], 200), label: _shorten(letter["payload"], 200)})
        )
    return Group(*parts)


def findings(found: Sequence[Json]) -> RenderableType:
    def words(finding: Json) -> Text:
        text = Text.assemble(cell(finding["subject"], "bold"), ": ", cell(_shorten(finding["message"], 1000)))
        return text + Text("\n") + cell(f"→ {finding['remedy']}", "cyan") if finding["remedy"] else text

    return table(("", ""), ((cell(f["severity"], _STYLES[f["severity"]]), words(f)) for f in found))
