"""Finds the column that a key or a header cell means."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

_LONGEST = 256


class Names:
    """A table's column names. An exact match wins; otherwise case, spaces and hyphens do not count."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = dict.fromkeys(names)
        self._folded: dict[str, list[str]] = defaultdict(list)
        for name in self._exact:
            self._folded[fold_name(name)].append(name)
        # The same few keys come back in every row of a file.
        self._similar = lru_cache(1024)(self._find_similar)
        self._nearest = lru_cache(128)(self._find_nearest)

    def matches(self, key: str) -> list[str]:
        """The names that the key may mean: none, one, or several that differ only in their spelling."""
        if key in self._exact:
            return [key]
        return self._similar(key) if len(key) <= _LONGEST else []

    def nearest(self, key: str) -> str | None:
        """The name that a key without a match is most likely a misspelling of."""
        return self._nearest(key[:_LONGEST])

    def _find_similar(self, key: str) -> list[str]:
        return self._folded.get(fold_name(key), [])

    def _find_nearest(self, key: str) -> str | None:
        close = difflib.get_close_matches(fold_name(key), self._folded, n=1)
        return self._folded[close[0]][0] if close else None


def fold_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
