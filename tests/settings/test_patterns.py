import fnmatch
import itertools

import pytest

from sidecar.model import Table
from sidecar.settings.convert import SettingsError
from sidecar.settings.load import Source
from sidecar.settings.patterns import matches, overlap


def load(tables):
    return Source(None, {}, overrides={"clickhouse": {"url": "http://localhost:1"}, "tables": tables}).load()


def words(letters, longest):
    return ["".join(word) for size in range(longest + 1) for word in itertools.product(letters, repeat=size)]


def test_matching_agrees_with_the_standard_library():
    """For every short pattern, and so does the test of whether two overlap."""
    names, patterns = words("ab", 6), [word for word in words("ab*", 4) if "*" in word]
    fitting = {pattern: set(fnmatch.filter(names, pattern)) for pattern in patterns}
    for pattern in patterns:
        assert {name for name in names if matches(pattern, name)} == fitting[pattern]
        assert all(overlap(pattern, other) == bool(fitting[pattern] & fitting[other]) for other in patterns)
    assert not matches("a?[b]*", "axb") and not matches("*a" * 30 + "b", "a" * 200)


def test_the_most_particular_section_is_laid_over_those_that_cover_it():
    """In any order. A table with a section of its own keeps its pattern's plugins."""
    tables = {
        "day_21": {"batch": {"max_rows": 3}},
        "day_22": {"plugins": []},
        "day_2*": {"batch": {"max_rows": 2}},
        "day_*": {"batch": {"max_rows": 1, "max_wait": "5s"}, "plugins": ["mask"]},
    }
    for settings in map(load, (tables, dict(reversed(tables.items())))):
        found = [settings.table("default", Table("default", f"day_{n}")) for n in (1, 20, 21, 22)]
        assert [(t.batch.max_rows, t.batch.max_wait) for t in found] == [(1, 5), (2, 5), (3, 5), (2, 5)]
        assert [t.plugins for t in found] == [("mask",)] * 3 + [()]
        assert not settings.table("default", Table("other", "day_1")).plugins


def test_no_table_can_slip_between_two_patterns_plugins():
    """`day_eu` would get only one of the two lists."""
    with pytest.raises(SettingsError, match="give both the same plugins"):
        load({"day_*": {"buffer": True}, "*_eu": {"plugins": ["mask"]}})
    load({"day_*": {"buffer": True}, "week_*": {"plugins": ["mask"]}})
