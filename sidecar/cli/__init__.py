"""The `sidecar` command. Each file holds a group of commands, which defer their slow imports."""

import sys
from typing import Any

import click

from sidecar.cli import check, dlq, orders, send, serve, status
from sidecar.cli.text import plain
from sidecar.model import UserError

_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A user's mistake gets its message and no traceback."""
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except UserError as error:
            raise click.ClickException(plain(error, keep="\n")) from None
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            if not error.strerror:
                raise
            raise click.ClickException(
                plain(f"{error.filename or 'cannot go on'}: {error.strerror}")
            ) from None


@click.group(
    cls=_Commands,
    commands=[
        *(serve.serve, serve.dev, check.check, send.send, dlq.dlq),
        *(status.status, status.page, status.plugins, status.reload),
        *(orders.pause, orders.resume, orders.skip, orders.acknowledge),
        *(orders.retire, orders.flush, orders.drain),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="ingest-sidecar", prog_name="sidecar")
def main() -> None:
    """Takes ClickHouse inserts over HTTP, holds them in NATS JetStream and delivers them in batches."""
