"""Typed settings from TOML and the environment. A `Settings` is an immutable snapshot, swapped whole."""

from sidecar.settings.convert import SettingsError, convert
from sidecar.settings.load import Source
from sidecar.settings.types import (
    DEFAULT_TENANT,
    Address,
    BackoffSettings,
    BatchSettings,
    ClickHouseSettings,
    NatsSettings,
    Settings,
    TableSettings,
    TenantSettings,
)

__all__ = [
    "DEFAULT_TENANT",
    "Address",
    "BackoffSettings",
    "BatchSettings",
    "ClickHouseSettings",
    "NatsSettings",
    "Settings",
    "SettingsError",
    "Source",
    "TableSettings",
    "TenantSettings",
    "convert",
]
