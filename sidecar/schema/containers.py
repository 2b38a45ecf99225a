"""The rules of types that hold other types: Nullable, Array, Map and Tuple."""

import re
from collections.abc import Callable, Collection, Sequence
from types import GenericAlias
from typing import Annotated, Any

from msgspec import Meta

from sidecar.formats.json_values import Object, Value, quote
from sidecar.schema.names import Names
from sidecar.schema.values import Mismatch, Rule, shorten


def convert_part(convert: Callable[[Value], str], value: Value, place: int | str) -> str:
    """Converts an element, and adds its index or key to the path of a mismatch."""
    try:
        return convert(value)
    except Mismatch as mismatch:
        raise mismatch.under(place) from None


def nullable(rule: Rule) -> Rule:
    def convert(value: Value) -> str:
        if value is None:
            return "null"
        try:
            return rule.convert(value)
        except Mismatch:
            if value in ("NULL", "null"):
                return "null"
            raise

    return Rule(convert, rule.annotation and rule.annotation | None, rule.pattern and f"{rule.pattern}|null")


def array(item: Rule) -> Rule:
    def convert(value: Value) -> str:
        if not isinstance(value, list):
            raise Mismatch(value, "an array")
        return f"[{','.join([convert_part(item.convert, part, n) for n, part in enumerate(value, 1)])}]"

    return Rule(convert, _generic(list, item), item.pattern and _repeated(r"\[", item.pattern, r"\]"))


def vector(item: Rule, length: int) -> Rule:
    """QBit: an array of one length, in which ClickHouse reads nothing in quotes."""
    expected = f"an array of {length} finite numbers"
    convert_all = array(item).convert

    def convert(value: Value) -> str:
        if not isinstance(value, list) or len(value) != length or '"' in (text := convert_all(value)):
            raise Mismatch(value, expected)
        return text

    return Rule(convert, Annotated[_generic(list, item), Meta(min_length=length, max_length=length)])


def mapping(key: Rule, item: Rule) -> Rule:
    """A Map. It may hold a key twice, so a repeated key is stored as it was sent."""

    def entry(name: str, part: Value) -> str:
        text = convert_part(key.convert, name, name)
        return (text if text[0] == '"' else quote(text)) + ":" + convert_part(item.convert, part, name)

    def convert(value: Value) -> str:
        if not isinstance(value, Object):
            raise Mismatch(value, "an object")
        return f"{{{','.join([entry(name, part) for name, part in value])}}}"

    pattern = key.pattern and item.pattern and rf"(?:{key.pattern})\s*:\s*(?:{item.pattern})"
    annotation = _generic(dict, key, item) if key.annotation is str else None
    return Rule(convert, annotation, pattern and _repeated(r"\{", pattern, r"\}"))


def record(names: Sequence[str], rules: Sequence[Rule], required: Collection[str] = ()) -> Rule:
    """A Tuple. ClickHouse wants one with names as an object, and one without as an array."""
    by_name, lookup = dict(zip(names, rules, strict=False)), Names(names)
    expected = f"an object with the keys {', '.join(names)}" if names else f"an array of {len(rules)} values"

    def convert(value: Value) -> str:
        if isinstance(value, list) and len(value) == len(rules):
            if not names:
                parts = enumerate(zip(rules, value, strict=True), 1)
                return f"[{','.join([convert_part(rule.convert, part, n) for n, (rule, part) in parts])}]"
            value = Object(zip(names, value, strict=True))
        if not (names and isinstance(value, Object)):
            raise Mismatch(value, expected)
        done: dict[str, str] = {}
        for key, part in value:
            found = lookup.matches(key)
            if len(found) != 1:
                raise Mismatch(value, expected, f"the key {shorten(quote(key))} is unknown")
            if found[0] in done:
                raise Mismatch(value, expected, f"the key {shorten(quote(key))} is repeated, so give it once")
            done[found[0]] = f"{quote(found[0])}:{convert_part(by_name[found[0]].convert, part, key)}"
        for name in required:
            if name not in done:
                raise Mismatch(value, expected, f"give {quote(name)}, since an Enum has no default here")
        return f"{{{','.join(done.values())}}}"

    labels = [rf"{re.escape(quote(name))}\s*:\s*" for name in names] or [""] * len(rules)
    inside = ",".join(rf"\s*{label}(?:{rule.pattern})\s*" for label, rule in zip(labels, rules, strict=True))
    pattern = rf"(?>\{{{inside}\}})" if names else rf"(?>\[{inside}\])"
    annotation = _generic(tuple, *rules) if rules and not names else None
    return Rule(convert, annotation, pattern if all(rule.pattern for rule in rules) else None)


def _generic(container: type, *rules: Rule) -> Any:
    annotations = tuple(rule.annotation for rule in rules)
    return None if None in annotations else GenericAlias(container, annotations)


def _repeated(opening: str, item: str, closing: str) -> str:
    # Atomic, so that a bad item does not make the search retry the items before it.
    return rf"{opening}(?>\s*(?:{item})\s*(?:,|(?={closing})))*\s*{closing}"
