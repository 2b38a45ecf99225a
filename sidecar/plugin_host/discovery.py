"""Which plugins are installed, which are wanted, and whether they and their settings are sound."""

import contextlib
import difflib
import importlib.metadata
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pluggy

from sidecar.model import Table, UserError
from sidecar.plugin import hooks
from sidecar.settings.convert import convert
from sidecar.settings.types import Settings

GROUP = "sidecar.plugins"
_DEFAULTS_GROUP = "sidecar.default_plugins"
_OUR_DISTRIBUTION = "ingest-sidecar"
HOOKS = ("setup", "on_insert_error", "on_backoff_open", "before_resize", "on_dead_letter", "before_store")


@dataclass(frozen=True)
class Installed:
    name: str
    version: str
    load: Callable[[], Any]


@dataclass(frozen=True)
class Prepared:
    """A plugin that has been loaded and checked, but not set up."""

    name: str
    instance: Any
    hooks: dict[str, pluggy.HookImpl]
    settings: Any
    tables: tuple[Table, ...]
    """Those whose `plugins` name it."""


def discover(given: Mapping[str, Any]) -> dict[str, Installed]:
    """By rising preference: the copies that our wheel carries, installed distributions, and `given`."""
    found = {}
    for point in sorted(importlib.metadata.entry_points(group=GROUP), key=_is_ours, reverse=True):
        found[point.name] = Installed(point.name, point.dist.version if point.dist else "", point.load)
    for name, plugin in given.items():
        found[name] = Installed(name, "", lambda plugin=plugin: plugin)  # type: ignore[misc]
    return found


def defaults() -> list[str]:
    """The plugins that are on unless disabled. Installing another distribution never adds to them."""
    return [point.name for point in importlib.metadata.entry_points(group=_DEFAULTS_GROUP) if _is_ours(point)]


def _is_ours(point: importlib.metadata.EntryPoint) -> bool:
    return point.dist is not None and point.dist.name == _OUR_DISTRIBUTION


def wanted(settings: Settings, installed: Mapping[str, Installed]) -> list[str]:
    choice = settings.plugins
    spellings = {_dashed(name): name for name in installed}
    configured = [spellings.get(_dashed(table), table) for table in settings.plugin_tables]
    for_tables = {name: key.table for key, names in settings.row_plugins().items() for name in names}
    for name in (*choice.enabled, *for_tables, *choice.disabled, *configured):
        if name not in installed:
            near = difflib.get_close_matches(name, installed, n=1)
            remedy = (
                f"did you mean {near[0]}?" if near else "install its package in the sidecar's environment."
            )
            raise UserError(
                f"plugin {name!r} is not installed: {remedy} Installed: {', '.join(installed) or 'none'}"
            )
    names = dict.fromkeys((*defaults(), *choice.enabled, *for_tables))
    for name in choice.disabled:
        if table := for_tables.get(name):
            raise UserError(f'plugin {name} is disabled, but tables."{table}".plugins names it: remove one')
    for name in set(configured).difference(names, choice.disabled):
        if _has_row_hook(installed[name]):
            raise UserError(
                f"plugin {name} has settings, but would see no rows: "
                f'add plugins = ["{name}"] under [tables."db.name"], or list it in plugins.disabled'
            )
    return [name for name in names if name not in choice.disabled]


def _has_row_hook(installed: Installed) -> bool:
    with contextlib.suppress(UserError):  # a plugin that is off may be broken
        return "before_store" in load(installed)[1]
    return False


def _dashed(name: str) -> str:
    """The environment cannot spell `-`, so it and `_` are one in a settings table's name."""
    return name.replace("_", "-")


def prepare(installed: Installed, settings: Settings, files: set[Path]) -> Prepared:
    name = installed.name
    plugin, implementations = load(installed)
    tables = tuple(sorted({key.table for key, names in settings.row_plugins().items() if name in names}))
    if tables and "before_store" not in implementations:
        raise UserError(
            f'plugin {name} has no before_store hook: remove it from tables."{tables[0]}".plugins'
        )
    raw: dict[str, Any] = {}
    for table, values in settings.plugin_tables.items():
        if _dashed(table) == _dashed(name):
            raw |= values
    own = None
    if kind := getattr(plugin, "Settings", None):
        try:
            own = convert(raw, kind, f"plugins.{name}", files)
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"plugin {name} cannot read its settings: {error!r}. "
                "Its Settings must be a msgspec Struct or a dataclass, whose checks raise ValueError"
            ) from error
    elif raw:
        raise UserError(f"unknown setting plugins.{name}.{next(iter(raw))}: that plugin takes no settings")
    return Prepared(name, plugin, implementations, own, tables)


def load(installed: Installed) -> tuple[Any, dict[str, pluggy.HookImpl]]:
    """The plugin and its hooks. A class is instantiated, so that each start begins afresh."""
    name = installed.name
    try:
        plugin = installed.load()
        plugin = plugin() if inspect.isclass(plugin) else plugin
    except (Exception, SystemExit) as error:
        raise UserError(f"plugin {name} cannot be loaded: {error!r}. Mend it, or disable it") from error
    manager = pluggy.PluginManager("sidecar")
    manager.add_hookspecs(hooks)
    try:
        manager.register(plugin, name)
    except pluggy.PluginValidationError as error:
        raise UserError(f"plugin {name} has a hook with the wrong arguments: {error}") from None
    found = {}
    for caller in manager.get_hookcallers(plugin) or ():
        implementation, *repeats = caller.get_hookimpls()
        if caller.name in HOOKS:
            found[caller.name] = implementation
        elif not implementation.optionalhook:
            near = difflib.get_close_matches(caller.name, HOOKS, n=1)
            remedy = f"did you mean {near[0]}?" if near else f"the hooks are {', '.join(HOOKS)}"
            raise UserError(f"plugin {name} implements {caller.name}, which is not a hook: {remedy}")
        if implementation.wrapper or implementation.hookwrapper or repeats:
            raise UserError(f"plugin {name} must implement {caller.name} once, and not as a wrapper")
    if not found:
        raise UserError(f"plugin {name} has no hooks: mark them with sidecar.plugin.hookimpl")
    return plugin, found
