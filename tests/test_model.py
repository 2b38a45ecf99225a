import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.model import DeadLetter, Selection, Shape, Table, UserError

parts = st.text("a.` \n\\é", min_size=1, max_size=6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t", ("home", "t")),
        ("db.t", ("db", "t")),
        ("db.a.b", ("db", "a.b")),
        ("`a.b`", ("home", "a.b")),
        ("`d.b`.`t``s`", ("d.b", "t`s")),
    ],
)
def test_table_names(text, expected):
    """The first dot divides, unless backticks protect it."""
    assert Table.parse(text, "home") == Table(*expected)


@pytest.mark.parametrize("text", ["", ".", ".t", "db.", "`open", "``", "a\0b", "a\udc80", "é" * 513])
def test_what_is_no_name(text):
    """The error says how to write one."""
    with pytest.raises(UserError, match=r"write name or database\.name"):
        Table.parse(text, "home")


@settings(derandomize=True, deadline=None, max_examples=500)
@given(parts, parts)
def test_a_printed_name_reads_back(database, name):
    """So a name from the status works in a command, and no two tables print alike."""
    assert Table.parse(str(Table(database, name)), "home") == Table(database, name)


def test_a_selection_needs_every_condition():
    """Each one alone can rule a letter out."""
    facts = {"tenant": "a", "table": "d.t", "reason": "invalid", "code": 0}
    rest = {"error": "", "received_at": 1, "failed_at": 5, "sidecar": "", "shape": Shape(), "payload": b""}
    letter = DeadLetter(id="i", position="m", **facts, **rest)
    meets = facts | {"since": 5, "until": 6, "ids": frozenset("i"), "after": "l", "before": "n"}
    fails = {"tenant": "b", "table": "d.u", "reason": "parked", "code": 1, "since": 6, "until": 5}
    fails |= {"ids": frozenset(), "after": "m", "before": "m"}
    assert Selection(**meets).matches(letter)
    assert not any(Selection(**meets | {name: value}).matches(letter) for name, value in fails.items())
