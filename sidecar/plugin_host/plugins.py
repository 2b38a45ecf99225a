"""The enabled plugins, as the rest of the sidecar calls them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from sidecar.metrics import Metrics
from sidecar.model import DeadLetter, LetterGroup, Selection, UserError
from sidecar.plugin import (
    Allow,
    BackoffOpen,
    Defer,
    InsertError,
    Keep,
    Park,
    Refuse,
    Resize,
    ResizeVerdict,
    Store,
)
from sidecar.plugin_host import discovery
from sidecar.plugin_host.calls import PluginFailed
from sidecar.plugin_host.discovery import Prepared
from sidecar.plugin_host.running import Running, Services
from sidecar.settings.types import Settings
from sidecar.tasks import Tasks

_STRICTNESS = (Allow, Defer, Keep, Refuse)
_RESIGN_SECONDS = 3
_UNFILTERED_PAGE = 20_000


@dataclass(frozen=True)
class PluginPlan:
    """The plugins that some settings enable, loaded and checked but not started."""

    plugins: dict[str, Prepared]
    files: frozenset[Path]


class GuardedStore:
    """A plugin's store under the timeout. Each method may raise `PluginFailed`."""

    def __init__(self, plugin: Running, store: Store) -> None:
        self.plugin = plugin
        self._store = store

    async def letters(self, selection: Selection, limit: int, max_bytes: int) -> AsyncIterator[DeadLetter]:
        """One table's matching letters in order, read in pages that begin at this size."""
        while selection.after < selection.before:
            page = list(await self.plugin.caller.call("page", self._store.page, selection, limit, max_bytes))
            if not page or page[-1].position <= selection.after:  # a store that ignores it would never end
                return
            wanted = [letter for letter in page if selection.matches(letter)]
            for letter in wanted:
                yield letter
            if len(wanted) < len(page):  # it ignores the group or the search, so few may match
                limit = max(limit, _UNFILTERED_PAGE)
            selection = structs.replace(selection, after=page[-1].position)

    async def count(self, selection: Selection) -> Mapping[str, int]:
        return dict(await self.plugin.caller.call("count", self._store.count, selection))

    async def groups(self, selection: Selection) -> Sequence[LetterGroup] | None:
        """None unless it is a `GroupingStore`."""
        groups = getattr(self._store, "groups", None)
        return list(await self.plugin.caller.call("groups", groups, selection)) if callable(groups) else None

    async def resolve(self, tenant: str, table: str, positions: Sequence[str]) -> None:
        await self.plugin.caller.call("resolve", self._store.resolve, tenant, table, positions)


class Plugins:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.running: dict[str, Running] = {}
        self.changing: set[str] = set()
        """The plugins that a reload is starting or stopping. `switched` is set when it has finished."""
        self.switched = asyncio.Event()
        self._given = given
        self._installed = discovery.discover(given)
        self._broken: dict[str, str] = {}
        self._asking: set[tuple[str, str, str]] = set()
        self._tasks = Tasks()

    def plan(self, settings: Settings) -> PluginPlan:
        """Raises `UserError` for a missing name, a misspelt hook or bad settings. Changes nothing."""
        self._installed = discovery.discover(self._given)
        files: set[Path] = set()
        names = discovery.wanted(settings, self._installed)
        plugins = {name: discovery.prepare(self._installed[name], settings, files) for name in names}
        return PluginPlan(plugins, frozenset(files))

    def changes(self, plan: PluginPlan) -> list[str]:
        """The plugins that switching would start, stop or set up again."""
        names = dict.fromkeys((*self.running, *plan.plugins))
        same = {
            name
            for name, old in self.running.items()
            if (new := plan.plugins.get(name)) and (new.settings, new.tables) == (old.settings, old.tables)
        }
        return [name for name in names if name not in same]

    async def switch(self, plan: PluginPlan, services: Services) -> list[Exception]:
        """Starts and stops plugins to match `plan`. Returns the errors of `setup`, whose plugins stay off."""
        self.changing, self.switched = set(self.changes(plan)), asyncio.Event()
        faults: list[Exception] = []
        self._broken = {}
        try:
            # Plugins that are turned off stop first, so that one store can replace another.
            for name in sorted(self.changes(plan), key=lambda name: name in plan.plugins):
                # It stays in `running` meanwhile, so that NATS keeps the dead letters that it has yet to get.
                if old := self.running.get(name):
                    await old.stop()
                if name not in plan.plugins:
                    del self.running[name]
                elif fault := await self._start(plan.plugins[name], services):
                    faults.append(fault)
        finally:
            self.changing = set()
            self.switched.set()
        return faults

    @contextlib.asynccontextmanager
    async def preview(self, settings: Settings, services: Services) -> AsyncIterator["Plugins"]:
        """The plugins as they would be under `settings`, to be asked about a reload that may not happen.

        A plugin whose settings would change gets a second instance, which runs no tasks. A plugin that is
        a module has only one instance, so the running one answers. Raises `UserError` if a `setup` fails,
        unless that plugin was broken already, since it would then block every reload.
        """
        preview, plan = Plugins(self._given), self.plan(settings)
        changed = self.changes(plan)
        for name, prepared in plan.plugins.items():
            if (old := self.running.get(name)) and (name not in changed or old.instance is prepared.instance):
                preview.running[name] = old
        kept = set(preview.running)
        sandbox = replace(services, metrics=Metrics(), preview=True)
        try:
            for name, prepared in plan.plugins.items():
                fault = name not in kept and await preview._start(prepared, sandbox)
                if fault and (isinstance(fault, UserError) or name not in self._broken):
                    raise UserError(str(fault))
            yield preview
        finally:
            await asyncio.gather(
                *(plugin.stop() for name, plugin in preview.running.items() if name not in kept)
            )

    async def _start(self, prepared: Prepared, services: Services) -> Exception | None:
        plugin = Running(prepared, services)
        try:
            await plugin.start()
            self._check_store(plugin)
        except (PluginFailed, UserError) as error:
            await plugin.stop()
            self.running.pop(plugin.name, None)
            self._broken[plugin.name] = str(error)
            return UserError(str(error)) if isinstance(error.__cause__, UserError) else error
        self.running[plugin.name] = plugin
        return None

    async def resign(self) -> None:
        """Ends the singletons, which others may start as soon as this sidecar leaves the namespace."""
        if ending := [self._tasks.spawn(p.resign(), f"{p.name} resigns") for p in self.running.values()]:
            await asyncio.wait(ending, timeout=_RESIGN_SECONDS)

    async def stop(self) -> None:
        await self._tasks.stop()
        await asyncio.gather(*(plugin.stop() for plugin in self.running.values()))
        self.running = {}

    def describe(self) -> list[dict[str, Any]]:
        described = []
        for name, installed in sorted(self._installed.items()):
            hooks, error = self.running[name].hooks if name in self.running else {}, self._broken.get(name)
            if name not in self.running:
                try:
                    hooks = discovery.load(installed)[1]
                except UserError as problem:
                    error = str(problem)
            facts = {"version": installed.version, "enabled": name in self.running, "hooks": sorted(hooks)}
            described.append({"name": name, **facts, "error": error})
        return described

    @property
    def store(self) -> GuardedStore | None:
        return next((GuardedStore(p, p.store) for p in self.running.values() if p.store), None)

    @property
    def observers(self) -> list[str]:
        """The names of the plugins that are handed dead letters, apart from the store."""
        return [plugin.name for plugin in self._with("on_dead_letter") if not plugin.store]

    def insert_error(self, event: InsertError) -> None:
        for plugin in self._with("on_insert_error"):
            plugin.notify(event)

    def backoff_open(self, event: BackoffOpen, on_answer: Callable[[str, Park | None], None]) -> None:
        """Asks in the background, so that a plugin that hangs delays no retry and no other plugin."""

        async def ask(plugin: Running, key: tuple[str, str, str]) -> None:
            try:
                on_answer(plugin.name, await self._ask(plugin, "on_backoff_open", event, (Park,)))
            except PluginFailed:
                on_answer(plugin.name, None)
            finally:
                self._asking.discard(key)

        for plugin in self._with("on_backoff_open"):
            if (key := (plugin.name, event.tenant, event.table)) not in self._asking:
                self._asking.add(key)
                self._tasks.spawn(ask(plugin, key), f"{plugin.name} on_backoff_open")

    async def before_resize(self, event: Resize) -> ResizeVerdict | None:
        async def ask(plugin: Running) -> ResizeVerdict | None:
            try:
                verdict = await self._ask(plugin, "before_resize", event, _STRICTNESS)
            except PluginFailed as error:
                return Defer(str(error))
            for kind in _STRICTNESS:
                if isinstance(verdict, kind):
                    return kind(f"{plugin.name}: {verdict.reason}" if verdict.reason else plugin.name)
            return None

        verdicts = filter(None, await asyncio.gather(*map(ask, self._with("before_resize"))))
        return max(verdicts, key=lambda verdict: _STRICTNESS.index(type(verdict)), default=None)

    async def _ask(self, plugin: Running, hook: str, event: object, answers: tuple[type, ...]) -> Any:
        answer = await plugin.call(hook, event)
        answer = answer() if answer in answers else answer  # `return Park` means `return Park()`
        if answer is not None and not isinstance(answer, answers):
            expected = ", ".join(kind.__name__ for kind in answers)
            raise plugin.caller.failed(
                hook, UserError(f"it returned {type(answer).__name__}, not {expected} or None")
            )
        return answer

    def _with(self, hook: str) -> list[Running]:
        return [plugin for plugin in self.running.values() if hook in plugin.hooks]

    def _check_store(self, plugin: Running) -> None:
        if not plugin.store:
            return
        if "on_dead_letter" not in plugin.hooks:
            raise UserError(
                f"plugin {plugin.name} adds a store, so it must implement on_dead_letter to fill it"
            )
        for other in self.running.values():
            if other.store and other.name != plugin.name:
                raise UserError(f"plugins {other.name} and {plugin.name} both add a store: disable one")
