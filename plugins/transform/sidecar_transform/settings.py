"""`[plugins.transform]`."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from sidecar.plugin import Secret, Table, UserError, fold_name

_MIN_KEY_LENGTH = 16

Scalar = str | int | float | bool


class Pattern(Struct, frozen=True):
    matches: str

    def __post_init__(self) -> None:
        try:
            re.compile(self.matches)
        except re.error as error:
            raise ValueError(f"matches is not a regular expression: {error}") from None


Condition = dict[str, Scalar | list[Scalar] | Pattern]


class Rules(Struct, frozen=True):
    """One table's rules, in the order in which they apply."""

    rename: dict[str, str] = {}
    drop_rows: tuple[Annotated[Condition, Meta(min_length=1)], ...] = ()
    drop: tuple[str, ...] = ()
    mask: tuple[str, ...] | dict[str, Annotated[int, Meta(ge=0)]] = ()
    hash: tuple[str, ...] = ()
    set: dict[str, Any] = {}
    stamp: str = ""

    def __post_init__(self) -> None:
        changed = [fold_name(name) for name in (*self.drop, *self.mask, *self.hash)]
        if twice := [name for name in changed if changed.count(name) > 1]:
            raise ValueError(f"{twice[0]} stands twice in drop, mask and hash: choose one")
        gone = {fold_name(old): new for old, new in self.rename.items()}
        for new in self.rename.values():
            gone.pop(fold_name(new), None)
        for name in (*changed, *(fold_name(name) for condition in self.drop_rows for name in condition)):
            if new_name := gone.get(name) or gone.get(name.partition(".")[0]):
                raise ValueError(
                    f"rename runs first, so a rule for {name} would find nothing: use {new_name}"
                )


class Settings(Struct, frozen=True):
    hash_key: Secret = Secret()
    tables: dict[str, Rules] = {}

    def __post_init__(self) -> None:
        for name, rules in self.tables.items():
            try:
                Table.parse(name, "")
            except UserError as error:
                raise ValueError(f"tables: {error}") from None
            if rules.hash and len(self.hash_key.value) < _MIN_KEY_LENGTH:
                raise ValueError(
                    f"hash needs hash_key or hash_key_file, of at least {_MIN_KEY_LENGTH} characters: "
                    "make one with `openssl rand -hex 32`"
                )
