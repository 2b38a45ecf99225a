"""`sidecar send`."""

import sys
from pathlib import Path
from typing import Any

import click

from sidecar.cli.remote import connect_ingest, read_secret
from sidecar.cli.serve import config_option
from sidecar.units import Duration, Size

INVALID_ROWS = 3
"""The exit status of a send that reached the end of the file, but left some rows out of the table."""


@click.command()
@click.argument("table")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option(
    "--url",
    metavar="URL",
    envvar="SIDECAR_URL",
    show_envvar=True,
    help="The sidecar's ingest port; by default, the local sidecar's.",
)
@config_option
@click.option(
    "--key-file",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="SIDECAR_KEY_FILE",
    help="Holds a tenant's key. Or set SIDECAR_KEY.",
)
@click.option("--tenant", default="", metavar="NAME", help="A tenant that has no keys.")
@click.option("--restart", is_flag=True, help="Forget an interrupted send, and begin at the first row.")
@click.option("--new-key", is_flag=True, help="Resume although the tenant's key has changed.")
@click.option(
    "--set-aside",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a piece that is refused for its rows into this folder, and go on.",
)
@click.option("--piece-size", type=Size.parse, metavar="SIZE", default="1MiB", show_default=True)
@click.option(
    "--patience",
    type=Duration.parse,
    metavar="DURATION",
    default="1h",
    show_default=True,
    help="How long to wait for a sidecar that is full or away.",
)
@click.option(
    "--wait",
    type=Duration.parse,
    metavar="DURATION",
    default="30s",
    show_default=True,
    help="At the end, how long to wait for ClickHouse to take more of the rows.",
)
@click.option(
    "--read-as",
    default="",
    metavar="TEXT",
    help="Have ClickHouse read the file, unchecked: 'FORMAT Native', or '(a, b) FORMAT CSV'.",
)
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 03/04/2026.")
@click.option(
    "--epoch", type=click.Choice(["s", "ms", "us", "ns", "days"]), help="The unit of times that are numbers."
)
@click.option(
    "--truncate-times/--no-truncate-times",
    default=None,
    help="Drop what is finer than a time's column, or refuse the row.",
)
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark.")
@click.option("--delimiter", type=click.Choice(["comma", "semicolon", "tab", "pipe"]))
@click.option("--backslash", type=click.Choice(["text", "escape"]), help="What a backslash is in TSV.")
@click.option("--charset", metavar="NAME", help="The file's encoding, such as windows-1252.")
@click.option("--ignore-unknown", flag_value="true", help="Leave out keys that name no column.")
def send(
    table: str,
    file: Path,
    url: str | None,
    config: Path | None,
    key_file: Path | None,
    tenant: str,
    restart: bool,
    new_key: bool,
    set_aside: Path | None,
    piece_size: Size,
    patience: Duration,
    wait: Duration,
    read_as: str,
    **reading: Any,
) -> None:
    """Send a JSON, CSV or TSV file of any size, a Parquet or Arrow file, or an export of dead letters.

    FILE may end in .gz, .zst, .lz4, .bz2 or .xz, or be - for standard input. If a send is interrupted, the
    same command resumes it.
    """
    from sidecar.cli.bookmark import bookmark_for
    from sidecar.cli.read_as import noted
    from sidecar.cli.upload import FileSender

    options = {name: str(value).lower() for name, value in reading.items() if value is not None}
    if read_as := read_as or noted(file):
        options["read_as"] = read_as
    key = read_secret(key_file, "SIDECAR_KEY")
    endpoint = connect_ingest(url, key, config)
    with bookmark_for(file, (endpoint.url, tenant, table), piece_size, restart=restart) as bookmark:
        bookmark.use_key(key, rotated=new_key)
        FileSender(endpoint, table, tenant, options, bookmark, patience, set_aside).run(file, wait)
    progress = bookmark.progress
    if progress.invalid or progress.set_aside or progress.refused or progress.unknown:
        sys.exit(INVALID_ROWS)
