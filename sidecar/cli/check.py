"""`sidecar check`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

from sidecar.cli.remote import connect, json_option, tenant_option, token_option
from sidecar.cli.serve import config_option
from sidecar.cli.text import print_json, say


@click.command()
@click.argument("tables", nargs=-1)
@config_option
@tenant_option
@click.option(
    "--nats-monitor", default="", metavar="URL", help="External NATS's monitoring port, to see how it syncs."
)
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@json_option
@click.option("--ops", "url", metavar="URL", help="Have this running sidecar check its own settings instead.")
@token_option
def check(
    tables: tuple[str, ...],
    config: Path | None,
    tenant: str,
    nats_monitor: str,
    strict: bool,
    as_json: bool,
    url: str | None,
    token_file: Path | None,
) -> None:
    """Check settings, NATS, ClickHouse, grants and deduplication.

    It looks at the TABLES of one tenant; by default, at the tables that each tenant's settings name and
    those in its database. It writes no row, and can run beside a sidecar with the same settings.
    """
    if url:
        reply = connect(url, token_file, config).call("GET", "check", "findings", tenant=tenant, table=tables)
    else:
        reply = _check_here(config, tenant, tables, nats_monitor)
    counts = Counter(finding["severity"] for finding in reply["findings"])
    if as_json:
        print_json(reply)
    else:
        from sidecar.cli import views

        views.show(views.findings(reply["findings"]))
        click.echo()
        say(", ".join(f"{counts[s]} {s}{'s' * (counts[s] != 1)}" for s in ("error", "warning")) + ".")
    if counts["error"] or (strict and counts["warning"]):
        sys.exit(1)


def _check_here(config: Path | None, tenant: str, tables: tuple[str, ...], monitor: str) -> dict[str, Any]:
    import asyncio

    import msgspec

    from sidecar import logs
    from sidecar.check import check_source
    from sidecar.settings.load import Source
    from sidecar.settings.types import LogSettings

    logs.configure(LogSettings(level="error"))
    return dict(msgspec.to_builtins(asyncio.run(check_source(Source(config), tenant, tables, monitor))))
