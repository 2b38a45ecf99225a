"""Which versions of ClickHouse the sidecar can deliver to."""

import re


def parse_version(text: str) -> tuple[int, ...]:
    """The year and month of a release: (24, 8) for "24.8.4.1"."""
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])
