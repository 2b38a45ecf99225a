"""The inserts that were passed through, and so are neither batched nor held during an outage."""

import time
from typing import Any

from cachetools import TTLCache

from sidecar.model import LaneKey

_RECENT_SECONDS = 600
_MAX_TABLES = 1000

_CANNOT_BE_BUFFERED = {
    "unbuffered": "the table has buffer = false; remove that to buffer its inserts",
    "select": "INSERT … SELECT reads its rows in ClickHouse, so the writer must retry it after an outage",
    "infile": "ClickHouse reads the file itself; send its rows instead, as `sidecar send` does",
    "empty": "the request had no rows, so nothing needs doing",
}
_REMEDIES = _CANNOT_BE_BUFFERED | {
    "expression": "send fixed values, and move now() and the like into the column's DEFAULT",
    "request": "the table's defaults or views read the request's headers, id or user; send those as columns",
    "login": "add the writer's login to clickhouse.logins",
    "session": "insert outside a session that has run SET, USE, BEGIN or CREATE TEMPORARY",
    "settings": "leave out role, profile, readonly and the other settings that only ClickHouse can honour",
    "path": "send inserts to /",
    "form": "send the rows as the body, not as a multipart form",
    "too_big": "send fewer rows at once, or raise server.max_body",
    "slow": "send the body faster, or raise server.body_timeout",
    "too_many_tables": "raise queue.max_tables",
    "encoding": (
        "leave a tool that reads over a second connection, such as dlt, as it is; "
        "for any other, see docs/reads.md before you change its Content-Encoding"
    ),
}
_USUAL_REMEDY = "find this reason under What passes through in docs/clients.md"


class UnprotectedInserts:
    """Those that this process has passed through in the last ten minutes, by table and reason."""

    def __init__(self) -> None:
        self._labelled: set[LaneKey] = set()
        self._recent: TTLCache[tuple[LaneKey, str], float] = TTLCache(_MAX_TABLES, _RECENT_SECONDS)

    def note(self, key: LaneKey, reason: str) -> str:
        """Gives the table's label for the metric, which is empty once 1,000 tables have one."""
        self._recent[key, reason] = time.time()
        if len(self._labelled) < _MAX_TABLES:
            self._labelled.add(key)
        return str(key.table) if key in self._labelled else ""

    @property
    def avoidable(self) -> bool:
        """Whether a change to a writer or a setting would have had any of them buffered."""
        return any(reason not in _CANNOT_BE_BUFFERED for _, reason in self._recent)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "tenant": key.tenant,
                "table": str(key.table),
                "reason": reason,
                "remedy": _REMEDIES.get(reason, _USUAL_REMEDY),
                "last_at": round(at, 3),
            }
            for (key, reason), at in sorted(self._recent.items())
        ]
