"""The `sidecar` command. A file a group of commands."""

from typing import Any

import click

from sidecar.cli.serve import dev, serve
from sidecar.model import UserError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A user's mistake gets its message and no traceback."""
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ingest-sidecar", prog_name="sidecar")
def main() -> None:
    """Takes ClickHouse inserts over HTTP, holds them in NATS JetStream and delivers them in batches."""


for command in (serve, dev):
    main.add_command(command)
