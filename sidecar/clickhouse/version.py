"""Which versions of ClickHouse the sidecar can deliver to."""

import re

OLDEST_VERSION = "24.8"
"""Before 24.7, a token makes ClickHouse drop the rows of a second view into the same table."""

VERSION_GUARD = {"rows_before_aggregation": 0}
"""A setting that came with `OLDEST_VERSION`, at its default value.

Every request carries it, so an older server refuses before it writes anything. Asking for the version would
not do, since a load balancer can send the question and the insert to different servers.
"""


def parse_version(text: str) -> tuple[int, ...]:
    """The year and month of a release: (24, 8) for "24.8.4.1"."""
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def is_supported(version: str) -> bool:
    return parse_version(version) >= parse_version(OLDEST_VERSION)
