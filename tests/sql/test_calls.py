import pytest

from sidecar.sql.calls import split_call, split_label


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        ("UInt8", "UInt8", []),
        ("Tuple()", "Tuple", []),
        ("Map(String, Array(UInt8))", "Map", ["String", "Array(UInt8)"]),
        (r"Enum8('a\', (' = 1, ')' = 2)", "Enum8", [r"'a\', (' = 1", "')' = 2"]),
        ("Tuple(\n    `é,` UInt8,\n    b Point)", "Tuple", ["`é,` UInt8", "b Point"]),
        ("Distributed('c', [1, 2][x]) SETTINGS a = f(1, 2)", "Distributed", ["'c'", "[1, 2][x]"]),
    ],
)
def test_arguments_end_only_at_their_own_commas(text, name, arguments):
    """Commas and brackets inside quotes, inner calls or later clauses divide nothing."""
    assert split_call(text) == (name, arguments)


@pytest.mark.parametrize(
    ("argument", "label", "rest"),
    [
        ("UInt8", None, "UInt8"),
        ("Array(UInt8)", None, "Array(UInt8)"),
        ("`a b` Array(UInt8)", "a b", "Array(UInt8)"),
        ("'x = y' = -1", "x = y", "-1"),
        ("a.`b c`.d UInt8", "a.b c.d", "UInt8"),
        ("max_dynamic_paths=8", "max_dynamic_paths", "8"),
    ],
)
def test_a_label_is_told_from_a_type(argument, label, rest):
    """A name comes back as plain text, and the rest as it was written."""
    assert split_label(argument) == (label, rest)
