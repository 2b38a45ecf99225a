"""Which letters are meant, as SQL. Pure."""

import itertools
from collections.abc import Iterable, Iterator

from sidecar.plugin import Selection, quote_string

# With these a statement is under 200 KB, and max_query_size is 256 KiB by default.
_MAX_LISTED = 4000
_MAX_RANGES = 50
# ClickHouse spends far more on planning a range than on an item of a list.
_SHORTEST_RANGE = 100

_LAST_SECOND = 9 * 10**9  # of DateTime64(9), nearly


def matching(selection: Selection, labels: bool = False) -> str:
    """True of the rows whose letters `selection.matches`, and of those whose group is not recorded."""
    code = None if selection.code is None else str(selection.code)
    texts = {
        "tenant =": selection.tenant,
        "target_table =": selection.table,
        "reason =": selection.reason,
        "error_code =": code,
        "position >": selection.after,
        "position <": selection.before,
    }
    times = {"failed_at >=": selection.since, "failed_at <": selection.until}
    terms = [f"{test} {quote_string(text)}" for test, text in texts.items() if text is not None]
    terms += [f"{test} {_moment(time)}" for test, time in times.items() if time is not None]
    if selection.ids is not None:
        terms.append(f"id IN ({_listed(sorted(selection.ids))})" if selection.ids else "0")
    if selection.group and labels:
        group = quote_string(selection.group)
        terms.append(f"(cause IN ({group}, '') OR sender = {group})")
    if selection.search:
        text = quote_string(selection.search)
        places = (f"positionCaseInsensitive({column}, {text})" for column in ("payload", "error", "id"))
        terms.append(f"({' OR '.join(places)})")
    return " AND ".join(terms)


def between(first: str, last: str) -> str:
    return f"position BETWEEN {quote_string(first)} AND {quote_string(last)}"


def naming(positions: Iterable[str]) -> Iterator[str]:
    """Conditions that are together true of these positions and of no other, each fit for one statement."""
    ranges: list[str] = []
    listed: list[str] = []
    for run in _runs(sorted(set(positions))):
        if len(run) >= _SHORTEST_RANGE:
            ranges.append(between(run[0], run[-1]))
        else:
            listed += run
        if len(ranges) >= _MAX_RANGES or len(listed) >= _MAX_LISTED:
            yield _either(ranges, listed)
            ranges, listed = [], []
    if ranges or listed:
        yield _either(ranges, listed)


def _runs(positions: list[str]) -> Iterator[list[str]]:
    """Stretches in which only the last number counts up, by one, so that no position fits in between."""

    def run_of(item: tuple[int, str]) -> tuple[str, int]:
        index, position = item
        head, _, ordinal = position.rpartition("-")
        return head, int(ordinal, 16) - index

    for _, run in itertools.groupby(enumerate(positions), run_of):
        yield [position for _, position in run]


def _either(ranges: list[str], listed: list[str]) -> str:
    terms = [*ranges, f"position IN ({_listed(listed)})"] if listed else ranges
    return f"({' OR '.join(terms)})"


def _listed(texts: Iterable[str]) -> str:
    return ", ".join(map(quote_string, texts))


def _moment(seconds: float) -> str:
    nanoseconds = int(f"{min(max(seconds, 0), _LAST_SECOND):.9f}".replace(".", ""))
    return f"fromUnixTimestamp64Nano(toInt64({nanoseconds}), 'UTC')"
