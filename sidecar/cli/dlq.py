"""`sidecar dlq`: dead letters, wherever they are kept."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from sidecar.cli.remote import Away, OpsClient, json_option, tenant_option, with_ops
from sidecar.cli.text import payload_text, plain, print_json, report, rows, say
from sidecar.model import Reason, UserError
from sidecar.units import Duration

Json = dict[str, Any]

_NONE = "No dead letter matches."
_PAGE = 5000
_CAUSES_NAMED = 20
_FAILED_AGAIN = 3
"""The exit status of `replay --strict` when a row is not delivered."""
_POLL_SECONDS = 0.2


def _moment(text: str) -> datetime:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.now(UTC) - timedelta(seconds=Duration.parse(text))
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    raise ValueError(f"{text!r} is neither a time like 2026-12-31T23:00:00Z nor an age like 2h")


def _with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that choose letters, and passes the command an `OpsClient` and those `filters`."""

    @with_ops
    @tenant_option
    @click.option("--table", metavar="TABLE")
    @click.option("--reason", type=click.Choice([str(reason) for reason in Reason]))
    @click.option("--code", type=click.IntRange(0), metavar="N", help="ClickHouse's error code.")
    @click.option(
        "--since", type=_moment, metavar="TIME", help="Failed then or later: a time, or an age like 2h."
    )
    @click.option(
        "--until", type=_moment, metavar="TIME", help="Failed before then. Times are UTC by default."
    )
    @click.option("--id", multiple=True, metavar="ID", help="May be repeated.")
    @click.option("--group", metavar="ID", help="A cause or a sender, from `stats --by`.")
    @click.option("--search", metavar="TEXT", help="Text in the row, the error or the id.")
    @functools.wraps(command)
    def filtered(ops: OpsClient, **options: Any) -> None:
        names = ("tenant", "table", "reason", "code", "since", "until", "id", "group", "search")
        filters = {name: options.pop(name) for name in names}
        command(ops, filters, **options)

    return filtered


@click.group()
def dlq() -> None:
    """Read, replay and purge dead letters."""


@dlq.command()
@_with_filters
@click.option("--by", type=click.Choice(["table", "cause", "sender"]), help="By default, by table.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="The most groups; by default 100.")
@json_option
def stats(ops: OpsClient, filters: Json, by: str | None, limit: int | None, as_json: bool) -> None:
    """Count their rows, by table, cause or sender."""
    reply = ops.call("GET", "dlq/stats", "total", **filters, by=by, limit=limit)
    if as_json:
        print_json(reply)
    elif reply.get("groups"):
        from sidecar.cli import views

        views.show(*map(views.letter_group, reply["groups"]))
        if reply["more_groups"]:
            say(f"There are {reply['more_groups']:,} smaller groups: raise --limit.", err=True)
    else:
        _show_counts(reply["tables"])
    _require_whole(reply)


@dlq.command("list")
@_with_filters
@click.option(
    "--limit", type=click.IntRange(0), default=20, show_default=True, metavar="N", help="0 for all."
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object a line.")
def list_(ops: OpsClient, filters: Json, limit: int, as_json: bool) -> None:
    """List them, by table and then from the oldest."""
    from sidecar.cli import views

    letters, shown = _letters(ops, filters, min(limit + 1, _PAGE) if limit else _PAGE), 0
    for letter in itertools.islice(letters, limit or None):
        shown += 1
        if as_json:
            print_json(letter, indent=None)
        else:
            views.show(views.letter_summary(letter))
    if next(letters, None):
        say("There are more: raise --limit, or give 0 for all.", err=True)
    elif not shown:
        say(_NONE, err=True)


@dlq.command()
@click.argument("letter_id", metavar="ID")
@tenant_option
@json_option
@with_ops
def show(ops: OpsClient, letter_id: str, tenant: str, as_json: bool) -> None:
    """Show one in full."""
    if not (letter := next(_letters(ops, {"tenant": tenant, "id": letter_id}, 1), None)):
        raise UserError(f"tenant {tenant} has no dead letter {letter_id}: `sidecar dlq list` gives the ids")
    if as_json:
        print_json(letter)
    else:
        from sidecar.cli import views

        views.show(views.letter_facts(letter))
        click.echo("\n" + plain(payload_text(letter), keep="\n\t").removesuffix("\n"))


@dlq.command()
@_with_filters
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Else standard output.")
@click.option(
    "--split",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a file for each table and shape into this new or empty folder.",
)
def export(ops: OpsClient, filters: Json, output: Path | None, split: Path | None) -> None:
    """Write their rows' exact bytes, to mend and send again.

    The letters stay until `sidecar dlq purge`.
    """
    from sidecar.cli import export

    if output and split:
        raise click.UsageError("give --output or --split, not both")
    letters = _letters(ops, filters, _PAGE)
    if not (first := next(letters, None)):
        raise UserError("no dead letter matches, so nothing was written")
    letters = itertools.chain([first], letters)
    if split:
        export.to_folder(letters, split)
    else:
        export.to_file(letters, output)


@dlq.command()
@_with_filters
@click.option("--dry-run", is_flag=True, help="Count them, and replay none.")
@click.option("--wait/--no-wait", default=True, help="Follow the replay, which goes on either way.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Put a column's values in another.")
@click.option("--drop", multiple=True, metavar="COLUMN", help="Leave a column's values out, for good.")
@click.option("--strict", is_flag=True, help="Exit with 3 unless every row is delivered.")
def replay(ops: OpsClient, filters: Json, dry_run: bool, wait: bool, strict: bool, **changes: Any) -> None:
    """Send them to their tables again, and say how many were delivered."""
    if strict and not wait:
        raise click.UsageError("--strict must wait for the result: leave out --no-wait")
    reply = ops.call("POST", "dlq/replay", "queued", **filters, **changes, dry_run=dry_run)
    _show_counts(reply["tables"])
    if dry_run:
        say(f"{rows(reply['would_queue'])} would be replayed.")
    if not reply.get("replay"):
        _require_whole(reply)
        return
    if "warning" in reply:
        report("warning", f"the replay covers more than this count: {reply['warning']}", err=True)
    if not wait:
        say(f"The replay of {rows(reply['queued'])} has begun: see `sidecar status`.")
        return
    results = _follow(ops, filters["tenant"], reply["tables"], reply["replay"])
    if not _report(results, reply) and strict:
        sys.exit(_FAILED_AGAIN)


@dlq.command()
@_with_filters
@click.option("--dry-run", is_flag=True, help="Count them, and delete none.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def purge(ops: OpsClient, filters: Json, dry_run: bool, yes: bool) -> None:
    """Delete them for good."""
    agreed = None
    if dry_run or not yes:
        # Letters that arrive while the question is open were not asked about.
        filters["until"] = min(filter(None, (filters["until"], datetime.now(UTC))))
        found = ops.call("GET", "dlq/stats", "total", **filters, by="cause", limit=_CAUSES_NAMED)
        _show_causes(found)
        if dry_run or not found["total"]:
            _require_whole(found)
            return
        if "warning" in found:
            report("warning", found["warning"], err=True)
        agreed, tables = found["total"], list(found["tables"])
        where = plain(tables[0]) if len(tables) == 1 else f"{len(tables):,} tables"
        try:
            click.confirm(f"Delete {rows(agreed)} of {where} for good?", abort=True)
        except click.Abort:
            raise UserError("nothing was deleted. Answer y, or give --yes") from None
    reply = ops.call("POST", "dlq/purge", "purged", **filters, all=True, at_most=agreed)
    say(f"Deleted {rows(reply['purged'])}.")
    _require_whole(reply)


def _letters(ops: OpsClient, filters: Json, page: int) -> Iterator[Json]:
    """Yields every page's letters, and raises at the end if the store could not be read."""
    following, trouble = None, Json()
    while True:
        reply = ops.call("GET", "dlq", "dead_letters", **filters, limit=page, next=following)
        yield from reply["dead_letters"]
        trouble = reply if "warning" in reply else trouble
        if not (following := reply["next"]):
            return _require_whole(trouble)


def _require_whole(reply: Json) -> None:
    """A reply has a warning if the store did not answer, so that it covers only the letters in NATS."""
    if "warning" in reply:
        raise UserError(reply["warning"])


def _show_counts(tables: dict[str, int]) -> None:
    from sidecar.cli import views

    lines = [(table, f"{count:,}") for table, count in tables.items()]
    if len(lines) > 1:
        lines.append(("Total", f"{sum(tables.values()):,}"))
    views.show(views.table(("Table", ">Rows"), lines) if lines else _NONE)


def _show_causes(found: Json) -> None:
    from sidecar.cli import views

    lines = [(group["table"], views.cause_of(group), f"{group['rows']:,}") for group in found["groups"]]
    if found["more_groups"]:
        rest = found["total"] - sum(group["rows"] for group in found["groups"])
        lines.append(("", f"{found['more_groups']:,} smaller causes", f"{rest:,}"))
    views.show(views.table(("Table", "Cause", ">Rows"), lines) if lines else _NONE)


def _report(results: list[Json], order: Json) -> bool:
    """Says how a replay ended, and returns whether every row is known to be delivered."""
    if len(results) < len(order["tables"]):  # later replays have pushed it out
        say(f"Replayed {rows(order['queued'])}, with an unknown result: see `sidecar dlq stats`.")
        return False
    delivered, failed = (sum(result[name] for result in results) for name in ("delivered", "failed_again"))
    errors = [result["error"] for result in results if result["error"]]
    for error in errors:
        report("error", error, err=True)
    advice = " `sidecar dlq stats --by cause` says why." if failed else ""
    repeats = sum(result["deduplicated"] for result in results)
    outcome = f"{delivered:,} delivered, {failed:,} failed again"
    if repeats:
        outcome += f", {repeats:,} dropped as repeats"
    say(f"Replayed {rows(delivered + failed + repeats)}: {outcome}.{advice}")
    return not (failed or errors)


def _follow(ops: OpsClient, tenant: str, tables: dict[str, int], name: str | None) -> list[Json]:
    """Returns the replay's results, by table, when it has ended. Says once what holds it up."""
    from sidecar.cli import views

    total, said = sum(tables.values()), set[str]()
    with views.bar(in_bytes=False) as bar:
        task = bar.add_task("Replaying", total=total)
        while True:
            try:
                lanes = ops.call("GET", "status", "tables")["tables"]
                mine = [lane for lane in lanes if lane["tenant"] == tenant and lane["table"] in tables]
                ended = (result for lane in mine for result in lane.get("finished_replays", ()))
                results = [result for result in ended if result["id"] == name]
                jobs = [lane["replay"] for lane in mine if lane["replay"]]
                if not jobs or len(results) == len(tables):
                    return results
                bar.update(task, completed=max(0, total - sum(job["total"] - job["done"] for job in jobs)))
                troubles = {job["error"] for job in jobs if job["error"]}
            except Away as error:
                troubles = {str(error)}
            for trouble in troubles - said:
                report("warning", f"{trouble}. The replay goes on when it can, even after Ctrl-C", err=True)
            said |= troubles
            time.sleep(_POLL_SECONDS)
