"""The quick ways from JSON and back give what the exact ways give."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from sidecar.formats.json_values import dump
from sidecar.plugin_host.values import from_json, from_json_quickly, to_json_lines


@pytest.mark.parametrize(
    "value",
    [
        "1.10",
        "-1E+3",
        "-0.0",
        "1E400",
        str(2**64),
        str(-(2**255)),
        r'"\u00e9\n\"\/-"',
        '[{"a": [null, true]}]',
    ],
)
def test_what_is_read_quickly(value):
    line = f'{{"v": {value}}}'
    rows = from_json_quickly(line.encode())
    assert repr(rows) == repr([from_json(line)])
    assert to_json_lines(rows).decode() == dump(from_json(line)) + "\n"


@pytest.mark.parametrize(
    "value",
    ["-0", r'[-0, "\u002D"]', '{"a": 1, "a": 2}', r'{"a": 1, "a": "\u0022\u0022"}', "NaN", r'"\ud800"'],
)
def test_what_is_left_to_the_exact_reader(value):
    assert from_json_quickly(f'{{"v": {value}}}'.encode()) is None


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (float("nan"), "NaN"),
        (Decimal("1.50"), "1.50"),
        (datetime(2026, 1, 2, tzinfo=UTC), '"2026-01-02T00:00:00+00:00"'),
        ("\ud800", r'"\ud800"'),
    ],
)
def test_a_plugins_own_values(value, text):
    assert to_json_lines([{"a": [{"v": value}]}]).decode() == f'{{"a":[{{"v":{text}}}]}}\n'


@pytest.mark.parametrize("value", [b"bytes", {1}, {1: 2}, object()], ids=["bytes", "set", "key", "object"])
def test_what_json_cannot_hold(value):
    with pytest.raises(TypeError):
        to_json_lines([{"a": [value]}])
