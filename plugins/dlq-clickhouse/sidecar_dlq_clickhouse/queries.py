"""Statements that a server or a login may not allow."""

from typing import Any

from sidecar.plugin import ClickHouse, ClickHouseError, codes


async def try_query(
    clickhouse: ClickHouse, sql: str, settings: dict[str, Any] | None = None, *, or_code: int | None = None
) -> list[dict[str, Any]] | None:
    """Its rows; or None if the login lacks the grant, or the error is `or_code`. Other errors are raised."""
    try:
        return await clickhouse.query(sql, settings)
    except ClickHouseError as error:
        if error.failure.code not in (codes.ACCESS_DENIED, or_code):
            raise
        return None
