"""The values that settings are written in: sizes, durations and secrets."""

import re
from typing import Self

_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d{1,20}(?:\.\d+)?) ?([a-z]+)"


class Size(int):
    """A number of bytes, written as `"64MiB"` or as a bare integer."""

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip().lower()
        match = re.fullmatch(_AMOUNT, text + "b" if text.isdecimal() else text)
        if not match or match[2] not in _BYTES:
            raise ValueError(f'{value!r} is not a size: write it like "512KiB", "64MiB" or "10GiB"')
        return cls(float(match[1]) * _BYTES[match[2]])

    def __str__(self) -> str:
        for unit in ("TiB", "GiB", "MiB", "KiB"):
            if self >= (scale := _BYTES[unit.lower()]):
                return f"{round(self / scale, 1):g}{unit}"
        return f"{int(self)}B"


class Duration(float):
    """A number of seconds, written as `"200ms"`, `"15m"` or `"1h30m"`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip().lower()
        parts = re.findall(_AMOUNT, text)
        if not re.fullmatch(rf"(?:{_AMOUNT} ?)+", text) or any(unit not in _SECONDS for _, unit in parts):
            raise ValueError(f'{value!r} is not a duration: write it like "200ms", "30s", "15m" or "90d"')
        return cls(sum(float(amount) * _SECONDS[unit] for amount, unit in parts))

    def __str__(self) -> str:
        for unit in ("d", "h", "m", "s"):
            if self >= (scale := _SECONDS[unit]):
                return f"{round(self / scale, 1):g}{unit}"
        return f"{round(self * 1000)}ms"


class Secret:
    """Text that prints as stars. A setting of this type can also be given as `NAME_file`."""

    __slots__ = ("value",)

    def __init__(self, value: str = "") -> None:
        self.value = value

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str):
            raise ValueError("a secret must be a string: put it in quotes")
        return cls(value)

    def __repr__(self) -> str:
        return "***"

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other.value == self.value

    def __hash__(self) -> int:
        return hash(self.value)
