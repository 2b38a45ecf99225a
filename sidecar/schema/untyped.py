"""JSON and Dynamic, in which ClickHouse chooses each value's type.

The insert's settings stop it from taking text for a time, or a boolean for a number. What it would still
change is refused here.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Annotated, Any

from msgspec import Meta

from sidecar.formats.brackets import MAX_DEPTH, is_too_deep
from sidecar.formats.json_values import Number, Object, Value, dump, quote
from sidecar.schema.cells import parse_cell
from sidecar.schema.columns import Proof
from sidecar.schema.containers import convert_part
from sidecar.schema.shortcut import Shortcut
from sidecar.schema.values import Mismatch, Rule

# Every digit becomes 0, and whatever can stand before a number becomes a space.
_OUTLINE = bytes.maketrans(b"123456789E:,[-\t\r\n", b"000000000e       ")
# JSON whose numbers are short, or are whole, have up to 19 digits and stand outside arrays.
_PLAIN_NUMBERS = re.compile(
    rb'(?s)(?:[^"0-9]++|"(?:[^"\\]++|\\.)*+"|(?:(?<=:)|(?<=: ))\d{1,19}(?![\d.eE])'
    rb"|\d{1,15}+(?:\.\d++)?+(?:[eE][-+]?+\d\d?+)?+(?![\d.eE]))*+"
)
_INNER_ARRAY = re.compile(rb"[\[,]\s*+\[")
_TYPED_CELL = re.compile(r"(?sa)true|false|-?\d[-+.\deE]*|\[.*\]")
_MIXED = "mixed"


def dynamic() -> Rule:
    def convert(value: Value) -> str:
        if value is None:
            remedy = "ClickHouse cannot read a null for Dynamic here, so give a value or leave it out"
            raise Mismatch(value, "a value", remedy)
        _form(value)
        return dump(value)

    whole = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
    return Rule(convert, str | bool | whole | Annotated[float, Meta(ge=-1e308, le=1e308)])


def dynamic_cell(delimiter: str) -> Rule:
    """A cell is a number, a Bool or an array if it is spelt as one and can be stored so. Else it is text."""
    rule = dynamic()

    def convert(value: Value) -> str:
        if isinstance(value, str) and _TYPED_CELL.fullmatch(value):
            with suppress(Mismatch):
                return rule.convert(parse_cell(value, delimiter))
        return rule.convert(value)

    return Rule(convert)


def _form(value: Value, *, among_floats: bool = False) -> Any:
    """The outline of the type that a Dynamic value gets: a scalar's class, a list of one form, or a dict."""
    if isinstance(value, Number):
        _check_number(value, among_floats=among_floats)
    if isinstance(value, Object):
        forms = {}
        for key, part in value:
            if key in forms:
                raise _repeated(part).under(key)
            if key in ("", "null"):
                remedy = "Dynamic stores an object as a Tuple, which cannot have this key, so use JSON"
                raise Mismatch(part, "another key", remedy).under(key)
            forms[key] = _form_of_part(part, key, among_floats)
        return forms
    if isinstance(value, list):
        among_floats = among_floats or _has_float(value)
        form = None
        for place, part in enumerate(value, 1):
            its = _form_of_part(part, place, among_floats)
            form = its if place == 1 else _common(form, its)
        if form == _MIXED and any(part is None or isinstance(part, Object) for part in _within(value)):
            remedy = "Dynamic would make up or refuse what differs, so use a JSON column or send it as text"
            raise Mismatch(value, "elements with the same keys and types", remedy)
        return [form] if value else []
    return None if value is None else type(value)


def _form_of_part(part: Value, place: int | str, among_floats: bool) -> Any:
    try:
        return _form(part, among_floats=among_floats)
    except Mismatch as mismatch:
        raise mismatch.under(place) from None


def _common(one: Any, other: Any) -> Any:
    """The form that two elements of an array share. A null fits any scalar, and [] any array."""
    if isinstance(one, list) and isinstance(other, list):
        inner = [_common(one[0], other[0])] if one and other else one or other
        return _MIXED if _MIXED in inner else inner
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        forms = {key: _common(one[key], other[key]) for key in one}
        return _MIXED if _MIXED in forms.values() else forms
    scalars = {form for form in (one, other) if isinstance(form, type)}
    if len(scalars) > 1 or not all(form is None or isinstance(form, type) for form in (one, other)):
        return _MIXED
    return scalars.pop() if scalars else None


def _within(value: Value) -> Iterator[Value]:
    """The value, and all that it holds at any depth."""
    yield value
    if isinstance(value, list | Object):
        for part in value if isinstance(value, list) else [part for _, part in value]:
            yield from _within(part)


def json_value(value: Value, *, among_floats: bool = True) -> str:
    """Converts a value in a JSON column that has no declared type, or the type Dynamic.

    ClickHouse reads a whole number in a Dynamic path as a float if it has just read a float there.
    """
    if isinstance(value, Number):
        _check_number(value, among_floats=among_floats)
    elif isinstance(value, Object):
        return _ANY_OBJECT(value)
    elif isinstance(value, list):
        level = value
        while arrays := [part for part in level if isinstance(part, list)]:
            if None in level:
                raise Mismatch(value, "no null beside arrays", "an array cannot be null, so write []")
            level = list(chain.from_iterable(arrays))
        convert = partial(json_value, among_floats=among_floats)
        parts = [convert_part(convert, part, place) for place, part in enumerate(value, 1)]
        return f"[{','.join(parts)}]"
    return dump(value)


def json_object(typed: Mapping[str, Rule], skipped: Sequence[str], *, few_types: bool) -> Rule:
    """JSON with these typed paths and SKIP paths. The table asks for the latter to be dropped.

    With `few_types`, max_dynamic_types is set, so that any whole number may have to share a float's type.
    """
    convert = _object_converter(typed, tuple(path + "." for path in skipped), few_types)
    typed_are_good = _typed_proof(typed) if typed else None

    def proof(column: bytes, count: int) -> bool:
        values = column.split(b"\0")
        return (
            column.count(b"\0{") == count - values.count(b"") + 1
            and _is_utf8(column)
            and (_has_short_numbers(column) or (not few_types and bool(_PLAIN_NUMBERS.fullmatch(column))))
            and not (b"null" in column and _INNER_ARRAY.search(column))
            and not any(is_too_deep(value, MAX_DEPTH - 1) for value in values if len(value) > MAX_DEPTH)
            and (not typed_are_good or typed_are_good(column, count))
        )

    return Rule(convert, proof=proof)


def _object_converter(
    typed: Mapping[str, Rule], skipped: tuple[str, ...], few_types: bool
) -> Callable[[Value], str]:
    def members(pairs: tuple[tuple[str, Value], ...], prefix: str, seen: set[str]) -> str:
        done: dict[str, str] = {}
        for key, part in pairs:
            path = prefix + key
            try:
                if key in done or (path in seen and (path in typed or not isinstance(part, Object))):
                    raise _repeated(part)
                if (path + ".").startswith(skipped):
                    continue
                if isinstance(part, Object) and path not in typed:
                    text = members(part, path + ".", seen)
                else:
                    seen.add(path)
                    for inner in () if path in typed else _may_become_floats(part, few_types):
                        if isinstance(inner, Number):
                            _check_number(inner, among_floats=True)
                    text = (
                        typed[path].convert(part) if path in typed else json_value(part, among_floats=False)
                    )
            except Mismatch as mismatch:
                raise mismatch.under(key) from None
            done[key] = f"{quote(key)}:{text}"
        return f"{{{','.join(done.values())}}}"

    def convert(value: Value) -> str:
        if not isinstance(value, Object):
            raise Mismatch(value, "an object")
        return members(value, "", set())

    return convert


_ANY_OBJECT = _object_converter({}, (), few_types=False)


def _may_become_floats(value: Value, few_types: bool) -> Iterable[Value]:
    """One float in an array can make floats of the elements of every array within it."""
    if few_types:
        return _within(value)
    arrays = _within(value) if isinstance(value, list) and _has_float(value) else ()
    return (element for array in arrays if isinstance(array, list) for element in array)


def _has_float(value: Value) -> bool:
    return any(isinstance(part, Number) and not _is_whole(part) for part in _within(value))


def _typed_proof(typed: Mapping[str, Rule]) -> Proof:
    """The path `a.b` may be written as one key or as two, so each of its prefixes is searched too."""
    below: defaultdict[str, dict[str, Rule]] = defaultdict(dict)
    for path, rule in typed.items():
        for dot in re.finditer(r"\.", path):
            below[path[: dot.start()]][path[dot.end() :]] = rule
    prefixes = {prefix: Rule(dump, proof=_typed_proof(rules)) for prefix, rules in below.items()}
    count_good = Shortcut(prefixes | dict(typed), other_keys=True).count

    def proof(column: bytes, count: int) -> bool:
        return not column.strip(b"\0") or count_good(column.replace(b"\0", b"\n")) > 0

    return proof


def _has_short_numbers(column: bytes) -> bool:
    """True only if each number has at most 15 digits before its point, and 2 in its exponent."""
    outline = column.translate(_OUTLINE, b"+")
    return b" " + b"0" * 16 not in outline and b"0e000" not in outline


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data


def _is_whole(number: Number) -> bool:
    return number.lstrip("-").isdigit()


def _check_number(number: Number, *, among_floats: bool) -> None:
    if not _is_whole(number):
        if not math.isfinite(float(number)):
            raise Mismatch(number, "a finite number that fits Float64", "put it in quotes to keep it as text")
    elif len(number) > 15:
        remedy = "put it in quotes to keep it as text, or declare its type"
        if len(number) > 20 or not -(2**63) <= int(number) < 2**64:
            raise Mismatch(number, "a whole number that fits Int64 or UInt64", remedy)
        if among_floats and abs(int(number)) > 2**53:
            cause = "ClickHouse would round it beside a float"
            raise Mismatch(number, "a whole number that fits Float64", f"{cause}: {remedy}")


def _repeated(value: Value) -> Mismatch:
    return Mismatch(value, "one value", "this key is repeated, so give it once")
