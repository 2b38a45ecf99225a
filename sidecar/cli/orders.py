"""`sidecar pause`, `resume`, `skip`, `acknowledge`, `retire`, `flush` and `drain`."""

import time
from collections.abc import Callable

import click

from sidecar.cli.remote import OpsClient, tenant_option, with_ops
from sidecar.cli.text import lane_name, rows, say
from sidecar.model import UserError
from sidecar.units import Duration

_DRAIN_STEP_SECONDS = 5


def _table_command(function: Callable[..., None]) -> click.Command:
    """A command that takes TABLE, `--tenant` and the options that reach a sidecar."""
    return click.command(click.argument("table")(tenant_option(with_ops(function))))


@_table_command
def pause(ops: OpsClient, table: str, tenant: str) -> None:
    """Stop a table's delivery, while intake goes on.

    It returns once no insert is under way, and lasts through restarts until `sidecar resume`.
    """
    name = _order(ops, "pause", table, tenant, "an insert may still be under way")
    say(f"{name} is paused, and no insert is under way. Its rows are kept until `sidecar resume`.")


@_table_command
def resume(ops: OpsClient, table: str, tenant: str) -> None:
    """End a pause, or make a failing table try again now."""
    say(f"Delivery to {_order(ops, 'resume', table, tenant, 'delivery has not started again')} goes on.")


@_table_command
def skip(ops: OpsClient, table: str, tenant: str) -> None:
    """Send a table's stuck batch to the dead letters."""
    doubt = "the batch is still there, perhaps as the dead letters are full"
    name = _order(ops, "skip", table, tenant, doubt)
    say(f"{name} is past its stuck batch: see `sidecar dlq list --reason skipped`.")


@_table_command
def acknowledge(ops: OpsClient, table: str, tenant: str) -> None:
    """Take note that a table has lost rows, which ends the alert."""
    name = _order(ops, "acknowledge", table, tenant, "the loss may still show")
    say(f"The loss of {name} is acknowledged. Its count is kept, and a new loss will show again.")


@_table_command
def retire(ops: OpsClient, table: str, tenant: str) -> None:
    """Remove a table's empty buffer now.

    Dead letters in a store are kept, and the table's next row makes a new buffer.
    """
    say(f"The buffer of {_order(ops, 'retire', table, tenant, 'its buffer is not gone yet')} is removed.")


def _order(ops: OpsClient, route: str, table: str, tenant: str, doubt: str) -> str:
    """Returns the table's name. `doubt` says what may be the case if the order is not confirmed."""
    reply = ops.call("POST", route, "confirmed", table=table, tenant=tenant)
    if not reply["confirmed"]:
        raise UserError(
            f"the order for {lane_name(reply)} is stored but not confirmed, so {doubt}. "
            "See `sidecar status`, and run this again to wait longer"
        )
    return lane_name(reply)


def _seconds(text: str) -> Duration:
    return Duration(text) if text.replace(".", "", 1).isdecimal() else Duration.parse(text)


@click.command()
@click.argument("table")
@click.option("--timeout", type=_seconds, metavar="DURATION", default="1m", show_default=True)
@tenant_option
@with_ops
def flush(ops: OpsClient, table: str, timeout: Duration, tenant: str) -> None:
    """Wait until the rows that a table has taken so far are delivered.

    Intake goes on meanwhile. Afterwards the sidecar reads the table's columns anew.
    """
    reply = ops.call("POST", "flush", "flushed", table=table, tenant=tenant, timeout=f"{timeout:.3f}")
    if reply["dead_lettered"]:
        say(f"Made dead letters meanwhile: {rows(reply['dead_lettered'])}. See `sidecar dlq list`.")
    if not reply["flushed"]:
        raise UserError(f"{lane_name(reply)} still holds {reply['held']}\nRemedy: {reply['remedy']}")
    say(f"{lane_name(reply)} is flushed.")


@click.command()
@click.option("--timeout", type=_seconds, metavar="DURATION", default="1m", show_default=True)
@with_ops
def drain(ops: OpsClient, timeout: Duration) -> None:
    """Wait until NATS holds no row, so that its store can go.

    Intake is not stopped, so stop the writers first. Fails if anything is still held at the timeout.
    """
    deadline = time.monotonic() + timeout
    while True:
        left = max(0, deadline - time.monotonic())
        reply = ops.call("POST", "drain", "drained", timeout=f"{min(left, _DRAIN_STEP_SECONDS):.3f}")
        if reply["drained"]:
            return say("Nothing is held.")
        if left <= _DRAIN_STEP_SECONDS:
            break
    from sidecar.cli import views

    for lane in reply["tables"]:
        lines = {"held": lane["held"], "error": lane["last_error"], "remedy": lane["remedy"]}
        views.show(views.notes(views.cell(lane_name(lane), "bold"), lines.items()))
    raise UserError(f"rows are still held after {timeout}, and would be lost with the store")
