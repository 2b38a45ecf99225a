"""How two snapshots of the settings differ, and which differences need a restart. Pure."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from sidecar.settings.types import DEFAULT_TENANT, Settings

_TLS = ("cert_file", "key_file", "ops_tls")
_AT_START = {
    "server": ("listen", "ops_listen", "data_dir", "name", "role", "workers", *_TLS),
    "nats": ("url", "namespace", "replicas", "creds_file", "ca_file", "cert_file", "key_file", "binary"),
}
_BUDGETS = (("queue", "max_bytes"), ("dead_letters", "max_bytes"))
_WRITTEN_AT_TOP = ("clickhouse", "queue", "dead_letters", "tables")


def keep_fixed(old: Settings, new: Settings) -> tuple[Settings, list[str]]:
    """`new`, but with the running value of each setting that is read only at start; and their names."""
    names = []
    for title, keys in _AT_START.items():
        before, after = getattr(old, title), getattr(new, title)
        changed = [key for key in keys if getattr(before, key) != getattr(after, key)]
        if changed and title == "nats":  # another NATS has another login, which must not be tried on this one
            changed = [key for (key,) in _walk(before, after, ())]
        names += [f"{title}.{key}" for key in changed]
        new = replace(new, **{title: replace(after, **{key: getattr(before, key) for key in changed})})
    return new, names


def differences(old: Settings, new: Settings) -> list[str]:
    """Names only, since a value may be a secret. Budgets and plugins have their own reports."""
    found = []
    for path in _walk(old, new, ()):
        if path[0] in ("files", "plugin_tables") or (path[0] == "tenants" and path[2:] in _BUDGETS):
            continue
        at_top = path[:2] == ("tenants", DEFAULT_TENANT) and path[2] in _WRITTEN_AT_TOP
        found.append(".".join(path[2:] if at_top else path))
    return found


def _walk(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(old, Struct) and isinstance(new, Struct):
        old, new = asdict(old), asdict(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _walk(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield path
