"""Plugins whose `before_store` hangs or is slow for the tables that say so in their names."""

import asyncio
import time

from sidecar.plugin import hookimpl


def _seconds(table):
    if "hook_hangs" in table:
        return 3600
    return 2 if "hook_is_slow" in table else 0


class Plain:
    @hookimpl
    def before_store(self, event):
        time.sleep(_seconds(event.table))


class Async:
    @hookimpl
    async def before_store(self, event):
        await asyncio.sleep(_seconds(event.table))
