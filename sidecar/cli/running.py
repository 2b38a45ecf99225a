"""Runs a sidecar in the foreground until a signal stops it."""

import asyncio
import contextlib
import re
import resource
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

import click
import uvloop

from sidecar import logs
from sidecar.app import Sidecar
from sidecar.cli.remote import page_link
from sidecar.cli.tuning import tune_process
from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.embedded.data_dir import lock_data_dir
from sidecar.model import ClickHouseError, UserError
from sidecar.settings.load import Source
from sidecar.settings.types import DEFAULT_TENANT, Settings
from sidecar.sql.quoting import quote_name
from sidecar.tasks import Tasks

_XML_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)

_EXAMPLE_TABLE = """
CREATE TABLE IF NOT EXISTS events (
    at DateTime64(3) DEFAULT now64(3),
    name LowCardinality(String),
    value Float64 DEFAULT 0
) ENGINE = MergeTree ORDER BY (name, at) SETTINGS non_replicated_deduplication_window = 1000
"""

_WELCOME = """
The sidecar is running, with a ClickHouse of its own. Send a row:

  curl '{url}/v1/ingest?table=events&wait=true' -d '{{"name": "hello", "value": 1}}'

Read it back from ClickHouse:

  curl '{clickhouse}' -d 'SELECT * FROM {table} FORMAT Pretty'

Open the status page:

  {page}

Ctrl-C stops it all.
"""


def serve(config: Path | None, role: str | None) -> None:
    source = Source(config, overrides={"server": {"role": role}} if role else {})
    logs.configure(source.load().log)
    uvloop.run(_run(source))


def dev(config: Path | None, clickhouse_port: int) -> None:
    uvloop.run(_dev(config, clickhouse_port))


async def _dev(config: Path | None, port: int) -> None:
    def source(url: str) -> Source:
        # With a name, the port may change, and a data folder that holds a real server's rows is refused.
        return Source(config, overrides={"clickhouse": {"url": url, "name": "sidecar dev"}})

    settings = source("http://127.0.0.1").load()
    logs.configure(settings.log)
    directory = Path(settings.server.data_dir).absolute()  # noqa: ASYNC240
    engine = EmbeddedClickHouse(directory / "clickhouse", port=port, users=_open_logins(settings))
    with lock_data_dir(directory):
        await engine.start()

    async def welcome(sidecar: Sidecar) -> None:
        tenant = sidecar.context.tenants.by_name[DEFAULT_TENANT]
        database = tenant.settings.clickhouse.database
        try:
            await tenant.client.query(f"CREATE DATABASE IF NOT EXISTS {quote_name(database)}")
            await tenant.client.query(_EXAMPLE_TABLE, {"database": database})
        except ClickHouseError as error:
            raise UserError(f"cannot make the example table: {error}") from None
        table = "events" if database == "default" else f"{quote_name(database)}.events"
        # A token from the settings is the user's own secret, and is not printed.
        token = "" if settings.server.ops_token else sidecar.context.ops_token.value
        page = page_link(sidecar.ops_url, token)
        click.echo(_WELCOME.format(url=sidecar.url, clickhouse=engine.url, table=table, page=page))

    try:
        await _run(source(engine.url), welcome)
    finally:
        await engine.stop()


def _open_logins(settings: Settings) -> str:
    """A users.xml that lets in, with any password, `default` and every user that the settings name."""
    names = {"default"}
    for tenant in settings.tenants.values():
        names |= {tenant.clickhouse.user, *(login.user for login in tenant.clickhouse.logins)}
    # A name that cannot be an XML tag cannot be declared, and gets ClickHouse's own refusal.
    users = "".join(f"<{name}><no_password/></{name}>" for name in names if _XML_NAME.fullmatch(name))
    return f"<clickhouse><users>{users}</users></clickhouse>"


async def _run(source: Source, started: Callable[[Sidecar], Awaitable[None]] | None = None) -> None:
    _allow_many_files()
    loop, stop, hangup, tasks = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event(), Tasks()
    for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, hangup)):
        loop.add_signal_handler(number, event.set)
    async with Sidecar(source, on_settings=lambda settings: logs.configure(settings.log)) as sidecar:

        async def reload_on_hangup() -> None:
            while await hangup.wait():
                hangup.clear()
                if sidecar.context.opened:
                    await sidecar.context.reloader.reload()

        tune_process()
        if started:
            await started(sidecar)
        tasks.spawn(reload_on_hangup(), "reload on SIGHUP")
        failed = asyncio.ensure_future(sidecar.failed())
        await asyncio.wait(
            [failed, tasks.spawn(stop.wait(), "wait for a signal")], return_when="FIRST_COMPLETED"
        )
        await tasks.stop()
        if not failed.cancel():
            failed.result()


def _allow_many_files() -> None:
    """Each connection is a descriptor, and the usual soft limit of 1,024 is below server.max_connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 65536)), hard))
