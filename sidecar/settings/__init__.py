"""Typed settings from TOML and the environment. A `Settings` is an immutable snapshot, swapped whole."""
