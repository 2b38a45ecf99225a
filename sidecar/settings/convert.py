"""From a TOML table to a typed section, for our settings and for plugins' alike."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from sidecar.model import UserError
from sidecar.units import Secret

T = TypeVar("T")


class SettingsError(UserError):
    pass


class FromEnvironment(str):
    """A value that came as text, and is read as TOML where its setting is a list or a table."""


def convert(raw: dict[str, Any], kind: type[T], where: str, files: set[Path] | None = None) -> T:
    """Checks `raw` against `kind`. Errors name the key; secrets' files are read and added to `files`."""
    prepared = _prepare(raw, inspect.type_info(kind), where, set() if files is None else files)
    try:
        return msgspec.convert(
            prepared, kind, strict=False, dec_hook=lambda custom, value: custom.parse(value)
        )
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        if choices := _choices(kind, path.rstrip("`")):
            problem += f": use one of {choices}"
        raise SettingsError(f"{(where + path.rstrip('`')).lstrip('.')}: {problem}") from None


def unknown_key(path: str, key: str, known: list[str]) -> SettingsError:
    near = difflib.get_close_matches(key, known, n=1)
    remedy = f"did you mean {near[0]}?" if near else f"known here: {', '.join(known)}"
    return SettingsError(f"unknown setting {f'{path}.{key}'.lstrip('.')}; {remedy}")


def _prepare(raw: Any, kind: inspect.Type, path: str, files: set[Path]) -> Any:
    if isinstance(raw, FromEnvironment):
        raw = _from_environment(raw, kind, path)
    for member in _members(kind):
        if isinstance(raw, dict) and isinstance(member, inspect.StructType | inspect.DataclassType):
            return _prepare_section(
                raw, {field.encode_name: field.type for field in member.fields}, path, files
            )
        if isinstance(raw, dict) and isinstance(member, inspect.DictType):
            return {
                key: _prepare(item, member.value_type, f"{path}.{key}", files) for key, item in raw.items()
            }
        if isinstance(raw, list) and isinstance(member, inspect.CollectionType):
            return [_prepare(item, member.item_type, path, files) for item in raw]
    return raw


def _prepare_section(
    raw: dict[str, Any], fields: dict[str, inspect.Type], path: str, files: set[Path]
) -> Any:
    section = {}
    for key, value in raw.items():
        twin = key.removesuffix("_file")
        if key in fields:
            section[key] = _prepare(value, fields[key], f"{path}.{key}", files)
        elif twin not in fields or not _is_secret(fields[twin]):
            raise unknown_key(path, key, list(fields))
        elif raw.get(twin):
            raise SettingsError(f"{path}: give {twin} or {key}, not both")
    for key, value in raw.items():
        if key not in fields and value:
            twin = key.removesuffix("_file")
            text = read_file(Path(str(value)), f"{path}.{key}", files)
            listed = isinstance(fields[twin], inspect.CollectionType)
            section[twin] = text.split() if listed else text.rstrip("\r\n")
            if listed and not section[twin]:
                raise SettingsError(f"{path}.{key}: {value} is empty: write one {twin.rstrip('s')} a line")
    return section


def read_file(path: Path, purpose: str, files: set[Path]) -> str:
    files.add(path.absolute())
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{purpose}: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"{purpose}: {path} is not UTF-8: save it as UTF-8") from None


def _from_environment(text: str, kind: inspect.Type, path: str) -> Any:
    members = _members(kind)
    nested = (inspect.CollectionType, inspect.DictType, inspect.StructType)
    if not any(isinstance(member, nested) for member in members):
        return str(text)
    if re.match(r"[\[{]", text):
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            raise SettingsError(f'{path}: write a list in the environment as a,b or as ["a", "b"]') from None
    if "," not in text and any(isinstance(member, inspect.StrType) for member in members):
        return str(text)
    return [item.strip() for item in text.split(",") if item.strip()]


def _members(kind: inspect.Type) -> tuple[inspect.Type, ...]:
    return kind.types if isinstance(kind, inspect.UnionType) else (kind,)


def _is_secret(kind: inspect.Type) -> bool:
    if isinstance(kind, inspect.CollectionType):
        return _is_secret(kind.item_type)
    return any(isinstance(member, inspect.CustomType) and member.cls is Secret for member in _members(kind))


def _choices(kind: type, path: str) -> str:
    info: inspect.Type | None = inspect.type_info(kind)
    for name in path.split(".")[1:]:
        fields = info.fields if isinstance(info, inspect.StructType | inspect.DataclassType) else ()
        info = next((field.type for field in fields if field.encode_name == name), None)
    return ", ".join(map(str, info.values)) if isinstance(info, inspect.LiteralType) else ""
