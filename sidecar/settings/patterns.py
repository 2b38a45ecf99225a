"""Table names in settings, in which `*` stands for any text."""

import functools
import re
from collections.abc import Iterable


def matches(pattern: str, name: str) -> bool:
    return bool(_compiled(pattern).fullmatch(name)) if "*" in pattern else pattern == name


def best_match(patterns: Iterable[str], name: str) -> str | None:
    """`name` itself if it is among them, and else the pattern with the most text besides its `*`."""
    fitting = (pattern for pattern in patterns if matches(pattern, name))
    return min(fitting, key=lambda found: (found != name, rank(found)), default=None)


def rank(pattern: str) -> tuple[int, int, str]:
    """Sorts the patterns that are most particular first."""
    stars = pattern.count("*")
    return stars - len(pattern), stars, pattern


def overlap(one: str, other: str) -> bool:
    """Whether some name fits both of two patterns."""
    (start, *_, end), (other_start, *_, other_end) = one.split("*"), other.split("*")
    starts_agree = start.startswith(other_start) or other_start.startswith(start)
    return starts_agree and (end.endswith(other_end) or other_end.endswith(end))


@functools.lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    """An atomic group for each part, so that a client's name cannot make it backtrack."""
    first, *middle, last = map(re.escape, pattern.split("*"))
    return re.compile(first + "".join(f"(?>.*?{part})" for part in middle) + f".*{last}", re.DOTALL)
