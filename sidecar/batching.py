"""Divides a stream of items into groups by their size. Pure."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_groups(
    items: Iterable[T], size_of: Callable[[T], int], full_at: int, max_items: float = math.inf
) -> Iterator[list[T]]:
    """Consecutive items. A group ends with the item that brings its size to `full_at`, or at `max_items`."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= full_at or len(group) >= max_items:
            yield group
            group, size = [], 0
    if group:
        yield group
