"""`sidecar status`, `plugins` and `reload`."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from sidecar.cli.remote import Away, OpsClient, json_option, page_link, with_ops
from sidecar.cli.text import print_json, report, say

_WATCH_SECONDS = 1


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@json_option
@with_ops
def status(ops: OpsClient, watch: bool, as_json: bool) -> None:
    """Show whether ClickHouse answers, and each table's state, backlog and dead letters."""
    first = ops.call("GET", "status", "tables")
    states = _watch(ops, first) if watch else [first]
    if as_json:
        for state in states:
            print_json(state, indent=None if watch else 2)
        return
    from sidecar.cli import views

    if watch and sys.stdout.isatty():
        with views.live() as live:
            for state in states:
                live.update(views.watched_status(f"{ops.url} at {time.strftime('%X')}", state), refresh=True)
    for state in states:
        views.show(views.status(state))
        sys.stdout.flush()


def _watch(ops: OpsClient, state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Never ends: a sidecar that is away is one more state to show."""
    while True:
        yield state
        time.sleep(_WATCH_SECONDS)
        try:
            # A watch that is left open lets ClickHouse sleep.
            state = ops.call("GET", "status", "tables", recount=False)
        except Away as error:
            state = {"error": str(error)}


@click.command()
@json_option
@with_ops
def plugins(ops: OpsClient, as_json: bool) -> None:
    """Show the plugins that are installed, and which are on."""
    reply = ops.call("GET", "plugins", "plugins")
    if as_json:
        return print_json(reply)
    if not reply["plugins"]:
        return say("No plugin is installed.")
    from sidecar.cli import views

    lines = (
        (p["name"], p["version"], views.cell("on", "green") if p["enabled"] else "off", ", ".join(p["hooks"]))
        for p in reply["plugins"]
    )
    views.show(views.table(("Plugin", "Version", "State", "Hooks"), lines))
    for plugin in reply["plugins"]:
        if plugin.get("error"):
            report("error", f"{plugin['name']}: {plugin['error']}")
    return None


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
@json_option
@with_ops
def reload(ops: OpsClient, dry_run: bool, as_json: bool) -> None:
    """Make a running sidecar read its settings again."""
    reply = ops.call("POST", "reload", "adopted", dry_run=dry_run)
    if as_json:
        print_json(reply)
    else:
        for finding in reply["findings"]:
            report(finding["severity"], finding["message"])
        outcome = "adopted" if reply["valid"] else "refused"
        say(f"The settings would be {outcome}." if dry_run else f"The settings were {outcome}.")
    if not reply["valid"]:
        sys.exit(1)


@click.command()
@with_ops
def page(ops: OpsClient) -> None:
    """Print a link that opens the status page. The link holds the ops token."""
    click.echo(page_link(ops.url, ops.secret))
