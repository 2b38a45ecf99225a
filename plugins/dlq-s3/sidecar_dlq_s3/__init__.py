"""Archives dead letters in S3, whatever the state of ClickHouse."""

import asyncio

from sidecar.plugin import DeadLetters, Host, hookimpl

from . import objects
from .bucket import Bucket
from .settings import Settings

__all__ = ["Plugin", "Settings"]


class Plugin:
    Settings = Settings

    @hookimpl
    def setup(self, host: Host) -> None:
        self._host = host
        self._bucket = Bucket(host.settings)
        self._archived = host.counter(
            "dlq_s3_archived_rows", "Dead-lettered rows that S3 has acknowledged.", ("tenant", "table")
        )

    @hookimpl
    async def on_dead_letter(self, event: DeadLetters) -> None:
        """A repeat writes the same bytes under the same key, so it leaves one copy."""
        body = await asyncio.to_thread(objects.body, event, self._host.namespace)
        await self._bucket.put(objects.key(self._host.settings.prefix, event), body)
        self._archived.labels(event.tenant, event.table).inc(sum(letter.rows for letter in event.letters))
