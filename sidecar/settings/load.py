"""Layers the file, the environment and the flags, and fills in what tenants and tables inherit."""

import functools
import itertools
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import structs

from sidecar.model import Table, UserError
from sidecar.settings import patterns, types
from sidecar.settings.convert import FromEnvironment, SettingsError, convert, read_file, unknown_key
from sidecar.settings.types import DEFAULT_TENANT, Settings, TableSettings, TenantSettings

Raw = dict[str, Any]

_PREFIX = "SIDECAR_"
_SECTIONS: dict[str, type] = {
    "server": types.ServerSettings,
    "log": types.LogSettings,
    "nats": types.NatsSettings,
    "batch": types.BatchSettings,
    "backoff": types.BackoffSettings,
}
_INHERITED = ("clickhouse", "queue", "dead_letters", "tables")


@dataclass(frozen=True)
class Source:
    """Where settings come from. `load` reads them afresh each time, which is what a reload does."""

    path: Path | None = None
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    overrides: Raw = field(default_factory=dict, repr=False)
    """Wins over the file and the environment, as a flag does."""

    def load(self) -> Settings:
        files: set[Path] = set()
        raw = self._merged(files)
        known = [*_SECTIONS, *_INHERITED, "tenants", "plugins"]
        for key, value in raw.items():
            if key not in known:
                raise unknown_key("", key, known)
            _section(value, key)
        sections: Raw = {
            name: convert(raw.get(name, {}), kind, name, files) for name, kind in _SECTIONS.items()
        }
        plugins = raw.get("plugins", {})
        own = {key: value for key, value in plugins.items() if not isinstance(value, dict)}
        # The top level first, so that its mistakes are reported there and not under a tenant.
        _tenant(raw, {}, "", files)
        tenants = {DEFAULT_TENANT: {}} | raw.get("tenants", {})
        settings = Settings(
            tenants={
                name: _tenant(raw, section, f"tenants.{name}", files) for name, section in tenants.items()
            },
            plugins=convert(own, types.PluginSettings, "plugins"),
            plugin_tables={key: value for key, value in plugins.items() if key not in own},
            files=frozenset(files),
            **sections,
        )
        check_tenants(settings)
        return settings

    def load_server(self) -> types.ServerSettings:
        """`[server]` alone, for the commands, which must work while another section has a mistake."""
        section = _section(self._merged(set()).get("server", {}), "server")
        return convert(section, types.ServerSettings, "server")

    def _merged(self, files: set[Path]) -> Raw:
        written = self._read(files)
        return merge(merge(written, _respell(_from_environment(self.environment), written)), self.overrides)

    def _read(self, files: set[Path]) -> Raw:
        try:
            return tomllib.loads(read_file(self.path, "settings", files)) if self.path else {}
        except tomllib.TOMLDecodeError as error:
            raise SettingsError(f"{self.path} is not valid TOML: {error}") from None


def merge(base: Raw, over: Raw) -> Raw:
    """`over` laid on `base`, table by table. A secret replaces its `_file` twin, and the other way round."""
    twins = {twin for key in over for twin in (f"{key}_file", key.removesuffix("_file"))} - over.keys()
    merged = {key: value for key, value in base.items() if key not in twins or isinstance(value, dict)}
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def _from_environment(environment: Mapping[str, str]) -> Raw:
    raw: Raw = {}
    for name, text in sorted(environment.items()):
        # Without `__` it is someone else's, such as the SIDECAR_PORT that Kubernetes sets for a Service.
        if name.startswith(_PREFIX) and "__" in name:
            keys = name.removeprefix(_PREFIX).lower().split("__")
            if keys[0] == "plugins" and len(keys) > 2:
                keys[1] = keys[1].replace("_", "-")
            section = raw
            for key in keys[:-1]:
                if not isinstance(section.get(key), dict):
                    section[key] = {}
                section = section[key]
            section[keys[-1]] = FromEnvironment(text)
    return raw


def _respell(variables: Raw, written: Raw) -> Raw:
    """A variable's name has neither case nor hyphens, so ACME_EU also means the file's `acme-eu`."""
    spellings = {key.lower().replace("-", "_"): key for key in written}
    respelt = {}
    for key, value in variables.items():
        name = key if key in written else spellings.get(key, key)
        nested = isinstance(value, dict) and isinstance(written.get(name), dict)
        respelt[name] = _respell(value, written[name]) if nested else value
    return respelt


def _section(value: Any, path: str) -> Raw:
    if not isinstance(value, dict):
        raise SettingsError(f"{path} must be a table: write [{path}] and its keys below it")
    return value


def _tenant(top: Raw, own: Any, path: str, files: set[Path]) -> TenantSettings:
    raw = {key: top.get(key, {}) for key in _INHERITED}
    server = _section(_section(own, path).get("clickhouse", {}), f"{path}.clickhouse")
    if server.get("url") not in (None, raw["clickhouse"].get("url")):  # these two describe the top level's
        raw["clickhouse"] = {k: v for k, v in raw["clickhouse"].items() if k not in ("name", "moved_from")}
    raw = merge(raw, own)
    raw_tables = _section(raw.pop("tables"), f"{path}.tables")
    tenant = convert(raw, TenantSettings, path, files)
    for name, file in tenant.clickhouse.tls_files.items():
        read_file(file, f"{path}.clickhouse.{name}".lstrip("."), files)
    letters = structs.asdict(tenant.dead_letters)
    inherited = {
        "batch": top.get("batch", {}),
        "dead_letters": {key: letters[key] for key in types.TableDeadLetterSettings.__struct_fields__},
        "settings": tenant.clickhouse.settings,
    }
    written: dict[str, tuple[Raw, str]] = {}
    for name, section in raw_tables.items():
        where = f'{path}.tables."{name}"'.lstrip(".")
        table = _table(name, tenant, where)
        for key, value in _section(section, where).items():
            # TOML reads [tables.db.name] as a table `db` that holds a table `name`.
            if isinstance(value, dict) and "." not in name and key not in TableSettings.__struct_fields__:
                known = ", ".join(TableSettings.__struct_fields__)
                raise SettingsError(
                    f'unknown setting {where}.{key}; use one of {known}, or write [tables."{name}.{key}"]'
                )
        written[str(table)] = (section, where)
    tables = _layered(written, inherited)
    for pattern in tenant.allow_tables or ():
        _table(pattern, tenant, f"{path}.allow_tables")
    if tenant.jwt:
        for pattern in tenant.jwt.tables or ():
            _table(pattern, tenant, f"{path}.jwt.tables")
    return structs.replace(tenant, tables=tables)


def _layered(written: dict[str, tuple[Raw, str]], inherited: Raw) -> dict[str, TableSettings]:
    """Lays each section over the patterns that cover its name, so that it need not repeat their `plugins`."""
    general = sorted((name for name in written if "*" in name), key=patterns.rank, reverse=True)
    tables = {}
    for name in dict.fromkeys([*general, *written]):  # a mistake is reported in the section that has it
        below = [written[other][0] for other in general if other != name and patterns.matches(other, name)]
        section, where = written[name]
        tables[name] = convert(functools.reduce(merge, [*below, section], inherited), TableSettings, where)
    for one, other in itertools.combinations(general, 2):
        crossing = patterns.overlap(one, other) and not patterns.matches(one, other)
        if crossing and tables[one].plugins != tables[other].plugins:
            raise SettingsError(
                f"a table can fit both {written[one][1]} and {written[other][1]}, and would get the plugins "
                "of only one: give both the same plugins, or make their names start or end differently"
            )
    return tables


def _table(name: str, tenant: TenantSettings, where: str) -> Table:
    try:
        return Table.parse(name, tenant.clickhouse.database)
    except UserError as error:
        raise SettingsError(f"{where}: {error}") from None


def check_tenants(settings: Settings) -> None:
    owners: dict[str, str] = {}
    for name, tenant in settings.tenants.items():
        if not types.NAME.fullmatch(name):
            raise SettingsError(
                f"tenants.{name}: a tenant's name may hold letters, digits, - and _, at most 48"
            )
        if not tenant.clickhouse.urls:
            raise SettingsError(
                "clickhouse.url is required: set it in the settings file or as SIDECAR_CLICKHOUSE__URL, "
                "or try `sidecar dev`, which brings its own ClickHouse"
            )
        if any(map(settings.server.listen.answers, tenant.clickhouse.urls)):
            raise SettingsError(
                f"clickhouse.url is this sidecar's own server.listen ({settings.server.listen}), so rows "
                "would go round in a circle: give ClickHouse's port, and point only clients at the sidecar's"
            )
        for key in tenant.keys:
            if owners.setdefault(key.value, name) != name:
                raise SettingsError(f"tenants {owners[key.value]} and {name} share a key: give each its own")
        exposed = not settings.server.listen.is_loopback and settings.server.role != "deliver"
        if exposed and not (tenant.has_credentials or tenant.allow_anonymous):
            raise SettingsError(
                f"server.listen is {settings.server.listen}, so anyone on the network could write as tenant "
                f"{name}: set tenants.{name}.keys, or tenants.{name}.allow_anonymous = true if that is meant"
            )
    jwts = [(name, tenant.jwt) for name, tenant in settings.tenants.items() if tenant.jwt]
    for (name, jwt), (other_name, other_jwt) in itertools.combinations(jwts, 2):
        if jwt.overlaps(other_jwt):
            raise SettingsError(
                f"tenants {name} and {other_name} would take the same JWTs: give each its own key, "
                "jwt.issuer or jwt.audience"
            )
