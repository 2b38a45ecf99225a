"""The three bodies that a webhook can take, and posting one. The URL appears in no message."""

import hashlib
import html
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import aiohttp

from sidecar.plugin import Size

from .alert import Alert
from .settings import Settings

BATCH = {"json": 1, "slack": 10, "alertmanager": 200}
"""How many alerts share a request."""

_TIMEOUT = aiohttp.ClientTimeout(total=10)
_BAD_BODY = (400, 413, 422)
_ALERTMANAGER_SECONDS = 600
"""How long Alertmanager believes a firing alert. Each sample renews it; a restart fits in between."""


class Undelivered(Exception):
    def __init__(self, why: str, *, retry: bool = True) -> None:
        super().__init__(why)
        self.retry = retry


async def post(
    session: aiohttp.ClientSession, settings: Settings, namespace: str, alerts: Sequence[Alert]
) -> None:
    body = {"json": as_json, "slack": as_slack, "alertmanager": as_alertmanager}[settings.webhook_format]
    token = settings.webhook_token.value
    try:
        async with session.post(
            settings.webhook_url.value,
            json=body(alerts, namespace),
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=_TIMEOUT,
            allow_redirects=False,
        ) as reply:
            status = reply.status
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Undelivered(type(error).__name__) from None
    if not 200 <= status < 300:
        raise Undelivered(f"HTTP {status}", retry=status not in _BAD_BODY)


def as_json(alerts: Sequence[Alert], namespace: str) -> Any:
    (alert,) = alerts
    key, facts = alert.key, alert.facts
    return {
        "id": hashlib.sha256(repr((namespace, *key, alert.started_at)).encode()).hexdigest()[:16],
        "status": alert.status,
        **key._asdict(),
        "severity": key.severity,
        "namespace": namespace,
        "summary": alert.summary,
        "code": facts.code,
        "error": facts.error,
        "backlog_rows": facts.backlog_rows,
        "backlog_bytes": facts.backlog_bytes,
        "remedy": facts.remedy,
        "started_at": _timestamp(alert.started_at),
        "resolved_at": None if alert.resolved_at is None else _timestamp(alert.resolved_at),
    }


def as_slack(alerts: Sequence[Alert], namespace: str) -> Any:
    def text(alert: Alert) -> str:
        key = alert.key
        where = f"tenant {key.tenant}, namespace {namespace}" if key.tenant else f"namespace {namespace}"
        lines = [f"[{alert.status.upper()}] {key.name}: {key.table or key.server} ({where})"]
        if alert.resolved_at is None:
            # On one line, so that an echoed row cannot pose as another alert.
            lines += (f"{name.title()}: {' '.join(value.split())}" for name, value in _notes(alert).items())
        return "\n".join(lines)

    # Slack takes `<…>` for a mention or a link even where markup is off.
    escaped = html.escape("\n\n".join(map(text, alerts)), quote=False)
    return {"text": escaped, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def as_alertmanager(alerts: Sequence[Alert], namespace: str) -> Any:
    def labels(alert: Alert) -> dict[str, str]:
        name, tenant, table, server = alert.key
        where = {"tenant": tenant, "table": table, "server": server, "nats_namespace": namespace}
        return {"alertname": name, "severity": alert.key.severity} | {k: v for k, v in where.items() if v}

    return [
        {
            "labels": labels(alert),
            "annotations": _notes(alert),
            "startsAt": _timestamp(alert.started_at),
            "endsAt": _timestamp(alert.resolved_at or time.time() + _ALERTMANAGER_SECONDS),
        }
        for alert in alerts
    ]


def _notes(alert: Alert) -> dict[str, str]:
    facts = alert.facts
    backlog = f"{facts.backlog_rows} rows, {Size(facts.backlog_bytes)}" if facts.summary else ""
    notes = {"summary": alert.summary, "error": facts.error, "backlog": backlog, "remedy": facts.remedy}
    return {name: value for name, value in notes.items() if value}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
