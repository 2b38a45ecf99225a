"""What a request or a table can choose about how its rows are read."""

from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict

from sidecar.model import Pairs, UserError

_FLAG = {"true": True, "false": False, "1": True, "0": False}
_CHOICES: Mapping[str, Mapping[str, object]] = {
    "ignore_unknown": _FLAG,
    "truncate_times": _FLAG,
    "date_order": {"dmy": "dmy", "mdy": "mdy"},
    "epoch": {"s": "s", "ms": "ms", "us": "us", "ns": "ns", "days": "days"},
    "decimal": {"point": ".", "comma": ",", ".": ".", ",": ","},
    "delimiter": {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
    | {mark: mark for mark in ",;\t|"},
    "backslash": {"text": "text", "escape": "escape"},
}


class Options(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Where a choice is left empty, a value that depends on it is refused rather than guessed."""

    ignore_unknown: bool = False
    """Leave out keys that name no column."""
    truncate_times: bool | None = None
    """Drop the part of a time that is finer than its column. Unset, a second's digits go with a warning."""
    date_order: str = ""
    """`dmy` or `mdy`: how to read 03/04/2026."""
    epoch: str = ""
    """`s`, `ms`, `us`, `ns` or `days`: the unit of a time that is a number."""
    decimal: str = ""
    """`.` or `,`: the decimal mark of numbers that come as text."""
    delimiter: str = ""
    """What divides the cells of CSV or TSV."""
    backslash: str = ""
    """`text` or `escape`: what a backslash is in TSV."""
    charset: str = ""
    """The body's encoding, before that of its content type."""
    text: bool = False
    """Whether the values were cells of CSV or TSV. Set by `read_in_pieces`, never by a request."""

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> Self:
        """Reads a request's parameters, passing over those that are not options."""
        chosen: dict[str, Any] = {name: _choose(name, query[name]) for name in _CHOICES if name in query}
        return cls(**chosen, charset=query.get("charset", ""))

    @classmethod
    def from_pairs(cls, pairs: Pairs) -> Self:
        """The options that gave these `pairs()`."""
        return cls(**{name: _stored(name, word) for name, word in pairs})

    def pairs(self) -> Pairs:
        """The choices that were made, sorted by name and spelt as query parameters."""
        unset = asdict(Options())
        chosen = [(name, word) for name, word in sorted(asdict(self).items()) if word != unset[name]]
        return tuple((name, word if isinstance(word, str) else str(word).lower()) for name, word in chosen)


def _stored(name: str, word: str) -> Any:
    return word == "true" if name == "text" or _CHOICES.get(name) is _FLAG else word


def _choose(name: str, word: str) -> object:
    try:
        return _CHOICES[name][word.lower()]
    except KeyError:
        words = " or ".join(filter(str.isalpha, _CHOICES[name]))
        raise UserError(f"the parameter {name} cannot be {word[:40]!r}: write {words}") from None
