"""Moves a running sidecar to new settings, or leaves it as it is, and says which."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from sidecar.check.findings import Finding, Report, Severity
from sidecar.clickhouse.client import tls_context
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes import destinations
from sidecar.lanes.stream import Pool
from sidecar.model import UserError
from sidecar.plugin import Allow, Defer, Refuse
from sidecar.plugin_host.plugins import PluginPlan, Plugins
from sidecar.plugin_host.running import Services
from sidecar.reload import changes
from sidecar.reload.resize import Decision, Resizer
from sidecar.settings.load import Source, check_tenants
from sidecar.settings.types import Settings
from sidecar.units import Size

log = structlog.get_logger()

_WATCH_SECONDS = 0.5
_ASK_AGAIN_SECONDS = 2


def _finding(severity: Severity, message: str) -> Finding:
    return Finding(severity, "settings", message)


class Reloader:
    def __init__(
        self,
        source: Source,
        plugins: Plugins,
        services: Services,
        adopted: Callable[[Settings], Awaitable[None]],
    ) -> None:
        self._source = source
        self._namespace = services.namespace
        self._tenants = services.tenants
        self._plugins = plugins
        self._services = services
        self._adopted = adopted
        self._resizer = Resizer(services.namespace, services.metrics)
        self._lock = asyncio.Lock()
        self._plugin_files: frozenset[Path] = frozenset()
        self._read = self._contents()
        self._nats_was_away = False

    async def start(self, plan: PluginPlan) -> None:
        """Takes the steps of a reload, except that a refused budget does not stop the start."""
        settings = self._tenants.settings
        await destinations.check(self._namespace, settings)
        await destinations.remember(self._namespace, settings)
        for fault in await self._plugins.switch(plan, self._services):
            if isinstance(fault, UserError):
                raise fault
        self._plugin_files = plan.files
        self._read = self._contents() | self._read
        for decision in await self._resizer.decide(settings, self._plugins):
            self._log(await self._resize(decision))

    async def reload(self, *, dry_run: bool = False) -> Report:
        """The report is `ok` if the settings were adopted or, in a dry run, would be."""
        async with self._lock:
            if not dry_run:
                self._read = self._contents()
            try:
                report = await self._reload(dry_run)
            except (UserError, NatsAway) as error:
                report = Report(False, [_finding("error", f"{error}. Nothing was changed")])
                self._nats_was_away = isinstance(error, NatsAway)
        if not dry_run:
            self._services.metrics.reloads.labels("adopted" if report.ok else "rejected").inc()
            self._services.metrics.settings_rejected.set(not report.ok)
            self._log(report.findings)
        return report

    async def follow(self, new: Settings) -> None:
        """In a worker: takes up settings that the main process has judged and adopted."""
        async with self._lock:
            plan = self._plugins.plan(new)
            for name in new.tenants:
                with contextlib.suppress(NatsAway):
                    await self._namespace.budget(name, Pool.QUEUE).ledger.load()
            self._tenants.swap(new)
            faults = await self._plugins.switch(plan, self._services)
            self._log([_finding("error", f"in a worker, {fault}: it is off") for fault in faults])
            await self._adopted(new)

    async def watch(self) -> None:
        """Reloads when a file's contents change, whether by an edit, a rename or a swapped link."""
        before, unreadable = self._read, False
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            now = self._contents()
            # Two reads in a row must agree, so that a file is not loaded while it is half written.
            if now == before and (now != self._read or (unreadable and self._is_readable())):
                report = await self.reload()
                # The new settings may name a secret's file that is yet to come, and so is not watched.
                unreadable = not report.ok and not self._is_readable()
                if not report.ok and self._nats_was_away:
                    self._read = {}
                    await asyncio.sleep(_ASK_AGAIN_SECONDS)
            before = now

    async def keep_asking(self) -> None:
        """Proposes each deferred budget again, until it is allowed or other settings replace it."""
        took = 0.0
        while True:
            await asyncio.sleep(max(_ASK_AGAIN_SECONDS, 20 * took))  # judging may read many dead letters
            async with self._lock:
                started = time.monotonic()
                with contextlib.suppress(NatsAway, UserError):
                    for decision in await self._resizer.decide(
                        self._tenants.settings, self._plugins, only_deferred=True
                    ):
                        if not isinstance(decision.verdict, Defer):
                            self._log(await self._resize(decision))
                took = min(time.monotonic() - started, 3)

    async def _reload(self, dry_run: bool) -> Report:
        old = self._tenants.settings
        new, fixed = changes.keep_fixed(old, self._source.load())
        check_tenants(new)  # against the address that we really listen on
        for tenant in new.tenants.values():
            tls_context(tenant.clickhouse)
        plan = self._plugins.plan(new)
        await self._namespace.refresh_lanes()
        await destinations.check(self._namespace, new)
        async with self._plugins.preview(new, self._services) as plugins:
            decisions = await self._resizer.decide(new, plugins, dry_run=dry_run)
            would_run = set(plugins.running)
        if refused := [decision for decision in decisions if isinstance(decision.verdict, Refuse)]:
            raise UserError("; ".join(f"refused: {d.subject} ({d.verdict.reason})" for d in refused))

        did = "would adopt" if dry_run else "adopted"
        findings = [_finding("warning", f"{name} needs a restart: the running value stays") for name in fixed]
        if names := changes.differences(old, new):
            findings.append(_finding("info", f"{did}: {', '.join(names)}"))
        for name in old.tenants.keys() - new.tenants.keys():
            if any(lane.has_backlog for lane in self._namespace.existing(name)):
                message = f"tenant {name} has rows waiting: they are kept until it is added again"
                findings.append(_finding("warning", message))
        changed = self._plugins.changes(plan)
        if dry_run:
            findings += (finding for decision in decisions for finding in _describe_resize(decision, None))
        else:
            findings += await self._adopt(new, plan, decisions)
        for name in changed:
            if name not in plan.plugins:
                findings.append(_finding("info", f"{did}: plugin {name} is off"))
            elif name in (would_run if dry_run else self._plugins.running):
                findings.append(_finding("info", f"{did}: plugin {name} is on, with its new settings"))
        return Report(True, findings or [_finding("info", "nothing has changed")])

    async def _adopt(self, new: Settings, plan: PluginPlan, decisions: list[Decision]) -> list[Finding]:
        await destinations.remember(self._namespace, new)
        for decision in decisions:
            if not decision.event.old:  # a new tenant needs its budget before its first request
                await self._resizer.apply(decision, self._plugins)
        self._tenants.swap(new)
        self._plugin_files = plan.files
        # Files that were already watched are not read again, so an edit during this reload causes another.
        seen = {path: data for path, data in self._read.items() if path in new.files | plan.files}
        self._read = self._contents() | seen
        faults = await self._plugins.switch(plan, self._services)
        findings = [_finding("error", f"{fault}: it is off") for fault in faults]
        await self._adopted(new)
        for decision in decisions:
            try:
                findings += await self._resize(decision)
            except (NatsAway, UserError) as error:
                message = f"may not be applied: {decision.subject}. Reload again ({error})"
                findings.append(_finding("error", message))
        return findings

    async def _resize(self, decision: Decision) -> list[Finding]:
        return _describe_resize(decision, await self._resizer.apply(decision, self._plugins))

    def _is_readable(self) -> bool:
        try:
            self._plugins.plan(self._source.load())
        except UserError:
            return False
        return True

    def _contents(self) -> dict[Path, bytes | None]:
        contents: dict[Path, bytes | None] = dict.fromkeys(self._tenants.settings.files | self._plugin_files)
        for path in contents:
            with contextlib.suppress(OSError):
                contents[path] = path.read_bytes()
        return contents

    def _log(self, findings: list[Finding]) -> None:
        for finding in findings:
            getattr(log, finding.severity)("settings", finding=finding.message)


def _describe_resize(decision: Decision, deleted: int | None) -> list[Finding]:
    """`deleted` is None in a dry run."""
    event, verdict, dry_run = decision.event, decision.verdict, deleted is None
    if event.old in (0, event.new):
        return []
    if not isinstance(verdict, Allow):
        verb, past = ("defer", "deferred") if isinstance(verdict, Defer) else ("ignore", "ignored")
        did = f"would {verb}" if dry_run else past
        return [_finding("warning", f"{did}: {decision.subject} ({verdict.reason})")]
    message = f"{'would adopt' if dry_run else 'adopted'}: {decision.subject}"
    if rows := event.would_delete if dry_run else deleted:
        deletes = "would delete" if dry_run else "deleted"
        return [_finding("warning", f"{message}, which {deletes} {rows} dead letters")]
    if event.held > event.new:
        waits = (
            "inserts get 503 until delivery has made room"
            if event.budget == "queue"
            else "no more fit for now"
        )
        return [_finding("warning", f"{message}. The {Size(event.held)} held are kept, and {waits}")]
    return [_finding("info", message)]
