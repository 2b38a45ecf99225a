"""Whether NATS can be used, holds the budgets, and syncs what it acknowledges."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import aiohttp
from msgspec.structs import replace

from sidecar.check.findings import Finding
from sidecar.embedded.data_dir import FORMAT_VERSION, stored_format
from sidecar.embedded.nats import EmbeddedNats
from sidecar.jetstream.api import JetStream
from sidecar.jetstream.connection import Connection
from sidecar.jetstream.errors import NatsAway, NoResponder, Refused
from sidecar.model import UserError
from sidecar.settings.types import NatsSettings, Settings
from sidecar.units import Secret, Size

_LOWER = "lower queue.max_bytes and dead_letters.max_bytes"
_SYNC = "set `jetstream { sync_interval: always }` on each server"


async def check_nats(settings: Settings, monitor: str) -> list[Finding]:
    budgets = sum(t.queue.max_bytes + t.dead_letters.max_bytes for t in settings.tenants.values())
    if not settings.nats.urls:
        folder = Path(settings.server.data_dir)
        return [await _embedded(settings.nats.binary), await asyncio.to_thread(_disk, folder, budgets)]
    connection, findings = Connection(settings.nats, "sidecar check"), []
    try:
        await connection.connect()
        findings.append(
            Finding("ok", "NATS", f"logged in to {connection.version} at {', '.join(settings.nats.urls)}")
        )
        findings += await _jetstream(JetStream(connection), settings, budgets)
        findings.append(await _sync(monitor, settings.nats.replicas))
    except UserError as error:
        findings.append(Finding("error", "NATS", str(error)))
    except NoResponder as error:
        findings.append(
            Finding("error", "NATS", str(error), "enable JetStream for the server and this account")
        )
    except NatsAway as error:
        remedy = (
            "allow this login to use $JS.API.> and _INBOX.>" if findings else "start it, or correct nats.url"
        )
        findings.append(Finding("error", "NATS", str(error), remedy))
    finally:
        await connection.close()
    return findings


async def _embedded(binary: str) -> Finding:
    """Tried in a folder of its own, since a sidecar may be running in the real one."""
    with tempfile.TemporaryDirectory(prefix="sidecar-check-") as folder:
        async with contextlib.AsyncExitStack() as stack:
            server = EmbeddedNats(Path(folder), binary=binary)
            stack.push_async_callback(server.stop)
            try:
                await server.start()
                login = NatsSettings(server.url, "check", user=server.user, password=Secret(server.password))
                connection = Connection(login, "sidecar check")
                stack.push_async_callback(connection.close)
                await connection.connect()
            except (UserError, NatsAway) as error:
                return Finding("error", "NATS", str(error))
            return Finding(
                "ok", "NATS", f"embedded nats-server {connection.version} starts, and syncs every write"
            )


def _disk(folder: Path, budgets: int) -> Finding:
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        remedy = "point server.data_dir at a folder that this user can write to"
        return Finding("error", "disk", f"{nearest} is not a writable folder", remedy)
    if (found := stored_format(folder)) not in ("", str(FORMAT_VERSION)):
        remedy = "run the newer sidecar that wrote it, or choose another server.data_dir"
        return Finding("error", "disk", f"{folder} has format {found[:20]!r}", remedy)
    room = shutil.disk_usage(nearest).free
    for file in (folder / "nats").rglob("*.blk"):
        with contextlib.suppress(FileNotFoundError):  # a running sidecar has delivered it
            room += file.stat().st_size
    facts = f"the budgets add up to {Size(budgets)}, and {folder} has room for {Size(room)}"
    if budgets > room:
        message = f"{facts}, so one tenant's backlog can bring 503s to the others"
        return Finding("warning", "disk", message, f"{_LOWER}, or use a larger disk")
    return Finding("ok", "disk", facts)


async def _jetstream(jetstream: JetStream, settings: Settings, budgets: int) -> list[Finding]:
    nats, findings = settings.nats, []
    try:
        max_streams = (await jetstream.account()).max_streams(nats.replicas)
        stream = await jetstream.try_stream(nats.replicas, 1 << 16)
    except Refused as error:
        message = f"cannot make a stream with nats.replicas = {nats.replicas}: {error.description}"
        remedy = (
            "give the account JetStream storage and streams, and set nats.replicas to at most the servers"
        )
        return [Finding("error", "JetStream", message, remedy)]
    if nats.replicas < 3 and stream.cluster.name:
        message = f"this is a cluster, but with nats.replicas = {nats.replicas} a lane stops with one server"
        findings.append(Finding("warning", "JetStream", message, "set nats.replicas = 3"))
    ours = await jetstream.streams(f"sidecar.{nats.namespace}.*.*.*.*")  # the streams of rows
    # A server does not tell an account its limit, so we try to make a stream of the size that is needed.
    wanted = max(1 << 16, budgets - sum(each.max_bytes for each in ours.streams))
    try:
        await jetstream.try_stream(nats.replicas, wanted)
    except Refused as error:
        message = f"there is no room for the budgets, which add up to {Size(budgets)}: {error.description}"
        remedy = f"raise the server's max_file_store and the account's limits, or {_LOWER}"
        findings.append(Finding("warning", "JetStream", message, remedy))
    streams = 1 + 2 * sum(tenant.queue.max_tables for tenant in settings.tenants.values())
    if 0 < max_streams < streams:
        message = f"the account may have {max_streams} streams, and queue.max_tables allows {streams}"
        remedy = "raise max_streams, or lower queue.max_tables: a table takes two, and more for ids"
        findings.append(Finding("warning", "JetStream", message, remedy))
    return findings or [Finding("ok", "JetStream", f"has room for the budgets, {Size(budgets)} in all")]


async def _sync(monitor: str, replicas: int) -> Finding:
    """An ordinary account can learn how a server syncs only from its monitoring port."""
    loss = "a power cut" if replicas == 1 else "a power cut on several servers at once"
    risk = Finding("warning", "NATS", f"{loss} loses rows that were answered with a 200", _SYNC)
    if not monitor:
        message = f"by default it syncs only every 2 minutes, and {risk.message}"
        return replace(risk, message=message, remedy=f"{_SYNC}; --nats-monitor URL confirms it")
    try:
        async with aiohttp.request(
            "GET", f"{monitor.rstrip('/')}/jsz", timeout=aiohttp.ClientTimeout(10)
        ) as reply:
            config = (await reply.json())["config"]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        remedy = "give --nats-monitor the server's http_port, as in http://localhost:8222"
        return Finding("warning", "NATS", "the monitoring port did not say how it syncs", remedy)
    if config.get("sync_always"):
        return Finding("ok", "NATS", "the monitored server syncs every write")
    return replace(risk, message=f"it syncs only every {config['sync_interval'] / 1e9:g}s, so {risk.message}")
