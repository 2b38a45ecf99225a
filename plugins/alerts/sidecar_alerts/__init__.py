"""Watches every lane, and tells the log, a metric and a webhook when one needs a person."""

from sidecar.plugin import Host, hookimpl

from .settings import Settings
from .watch import Watch


class Plugin:
    Settings = Settings

    @hookimpl
    async def setup(self, host: Host) -> None:
        host.spawn(Watch(host).run, singleton=True)
