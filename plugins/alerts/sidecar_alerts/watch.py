"""The one task of a namespace that samples the lanes and sends the alerts."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Iterable, Sequence

import aiohttp
import msgspec
from msgspec.structs import replace

from sidecar.plugin import Host

from . import webhook
from .alert import Alert, Facts
from .evaluator import Evaluator
from .settings import Settings

_MAX_UNSENT = 2000
_GRACE_SECONDS = 2
_REMEMBERED_IN_FULL = 100
"""Of the rest only the names and times are kept, since `remember` takes about 1 MB."""


class SavedState(msgspec.Struct, frozen=True):
    """What lets a restart or another sidecar go on without firing twice or forgetting to resolve."""

    firing: list[Alert] = []
    unsent: list[Alert] = []
    totals: list[tuple[tuple[str, str], int]] = []


class Watch:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._settings: Settings = host.settings
        self._firing = host.gauge(
            "alert_firing", "1 for each alert that is firing", ("alert", "tenant", "table", "server")
        )
        self._waiting = host.gauge("alerts_unsent", "Firings and resolutions that wait for the webhook")
        self._failures = host.counter("alert_webhook_failures", "Requests that the webhook did not take")
        self._evaluator = Evaluator(self._settings)
        self._unsent: list[Alert] = []
        self._sampled = asyncio.Event()
        self._saving = asyncio.Lock()
        self._saved: object = None

    async def run(self) -> None:
        saved = msgspec.convert(await self._host.recall() or {}, SavedState)
        self._evaluator = Evaluator(self._settings, saved.firing, dict(saved.totals))
        self._unsent = saved.unsent if self._settings.webhook_url else []
        self._saved = self._outline()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_sampling())
                if self._settings.webhook_url:
                    tasks.create_task(self._keep_sending())
        finally:  # another sidecar reports these from now on
            self._firing.clear()
            self._waiting.set(0)

    async def _keep_sampling(self) -> None:
        while True:
            try:
                lanes = await self._host.status()
            except Exception as error:
                self._host.log.warning("cannot see the lanes; alerts stay as they are", error=str(error))
            else:
                self._announce(self._evaluator.sample(lanes, time.time()))
                await _finish(self._save())
                self._sampled.set()
            await asyncio.sleep(self._settings.interval)

    def _announce(self, changes: Sequence[Alert]) -> None:
        self._firing.clear()
        for key in self._evaluator.firing:
            self._firing.labels(*key).set(1)
        for alert in changes:
            self._log(alert)
        if self._settings.webhook_url:
            room = _MAX_UNSENT - len(self._unsent)
            self._unsent += changes[:room]
            if len(changes) > room:
                self._host.log.error("too many alerts wait for the webhook", dropped=len(changes) - room)

    def _log(self, alert: Alert) -> None:
        key, facts = alert.key, alert.facts
        where = {name: value for name, value in key._asdict().items() if value and name != "name"}
        if alert.resolved_at is not None:
            self._host.log.info("an alert has resolved", alert=key.name, **where)
            return
        self._host.log.warning(
            "an alert is firing",
            alert=key.name,
            **where,
            summary=alert.summary,
            code=facts.code,
            error="see `sidecar status`" if facts.may_echo_rows else facts.error,
            backlog_rows=facts.backlog_rows,
            remedy=facts.remedy,
        )

    async def _keep_sending(self) -> None:
        """In order, and again after each sample while the webhook is down."""
        size, complained = webhook.BATCH[self._settings.webhook_format], False
        async with aiohttp.ClientSession() as session:
            while True:
                await self._sampled.wait()
                self._sampled.clear()
                try:
                    while batch := self._unsent[:size]:
                        await _finish(self._send(session, batch))
                    if self._settings.webhook_format == "alertmanager":  # it forgets what is not repeated
                        firing = list(self._evaluator.firing.values())
                        for start in range(0, len(firing), size):
                            await self._post(session, firing[start : start + size])
                    complained = False
                except webhook.Undelivered as error:
                    if not complained:
                        self._host.log.warning("the webhook is down; alerts wait for it", error=str(error))
                    complained = True

    async def _send(self, session: aiohttp.ClientSession, batch: Sequence[Alert]) -> None:
        await self._post(session, batch)
        del self._unsent[: len(batch)]
        await self._save()

    async def _post(self, session: aiohttp.ClientSession, alerts: Sequence[Alert]) -> None:
        try:
            await webhook.post(session, self._settings, self._host.namespace, alerts)
        except webhook.Undelivered as error:
            self._failures.inc()
            if error.retry:
                raise
            self._host.log.error(
                "the webhook refused alerts: check webhook_format", error=str(error), dropped=len(alerts)
            )

    async def _save(self) -> None:
        async with self._saving:
            if (outline := self._outline()) != self._saved:
                firing, totals = self._evaluator.firing.values(), list(self._evaluator.totals.items())
                saved = SavedState(_brief(firing), _brief(self._unsent), totals)
                try:
                    await self._host.remember(msgspec.to_builtins(saved))
                    self._saved = outline
                except Exception as error:  # an alert matters more than the record of it
                    self._host.log.warning("cannot record the alerts; a restart may repeat", error=str(error))
            self._waiting.set(len(self._unsent))

    def _outline(self) -> object:
        """Changes when the state must be written, and not with each new figure in an alert."""
        return set(self._evaluator.firing), list(self._unsent), self._evaluator.totals


async def _finish(step: Coroutine[None, None, None]) -> None:
    """A stop waits a moment for `step`, since a successor repeats what was done but not recorded."""
    task = asyncio.create_task(step)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(TimeoutError, webhook.Undelivered):
            await asyncio.wait_for(task, _GRACE_SECONDS)
        raise


def _brief(alerts: Iterable[Alert]) -> list[Alert]:
    return [
        alert if number < _REMEMBERED_IN_FULL else replace(alert, facts=Facts())
        for number, alert in enumerate(alerts)
    ]
