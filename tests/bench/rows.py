"""The rows that the benchmark sends: web events of about 180 bytes, seeded and all different."""

import functools
import random
import uuid
from datetime import UTC, datetime

import msgspec

COLUMNS = (
    "at DateTime64(3, 'UTC'), id UUID, user UInt64, event LowCardinality(String), "
    "path String, status UInt16, ms Float64"
)
CLAUSES = "ORDER BY (event, at)"

_EVENTS = ("page_view", "click", "search", "add_to_cart", "checkout", "login")
_SECTIONS = ("products", "articles", "accounts", "orders")


@functools.cache
def bodies(count, rows_each):
    """NDJSON bodies. Enough different ones keep compression from being flattered by repeats."""
    dice, now = random.Random(1), 1_790_000_000.0

    def row():
        nonlocal now
        now += dice.expovariate(1000)
        return {
            "at": datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%d %H:%M:%S.%f")[:-3],
            "id": uuid.UUID(int=dice.getrandbits(128), version=4),
            "user": dice.randrange(10**9, 10**10),
            "event": dice.choice(_EVENTS),
            "path": f"/{dice.choice(_SECTIONS)}/{dice.randrange(10**6)}/details/overview",
            "status": dice.choice((200, 200, 200, 200, 304, 404)),
            "ms": round(dice.lognormvariate(3, 1), 2),
        }

    return [msgspec.json.Encoder().encode_lines(row() for _ in range(rows_each)) for _ in range(count)]
