"""`sidecar serve` and `sidecar dev`."""

import os
from pathlib import Path

import click

config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="SIDECAR_CONFIG",
    help="A TOML file of settings. SIDECAR_SECTION__KEY in the environment overrides it.",
)


@click.command()
@config_option
@click.option(
    "--role", type=click.Choice(["all", "ingest", "deliver"]), help="Run one half alone, on shared NATS."
)
@click.option(
    "--pid-file", type=click.Path(dir_okay=False, path_type=Path), help="Write the process id here."
)
def serve(config: Path | None, role: str | None, pid_file: Path | None) -> None:
    """Run against the ClickHouse at clickhouse.url."""
    from sidecar.cli import running

    if pid_file:
        pid_file.write_text(f"{os.getpid()}\n")
    running.serve(config, role)


@click.command()
@config_option
@click.option(
    "--clickhouse-port", default=0, help="Where the embedded ClickHouse listens; by default any free port."
)
def dev(config: Path | None, clickhouse_port: int) -> None:
    """Run with an embedded ClickHouse and an example table."""
    from sidecar.cli import running

    running.dev(config, clickhouse_port)
