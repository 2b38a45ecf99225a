"""Talks to a sidecar as its users do: over HTTP."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from sidecar.cli.remote import page_link


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self) -> Any:
        return msgspec.json.decode(self.body)


class SidecarClient:
    def __init__(self, url: str = "", ops_url: str = "") -> None:
        self.url = url
        self.ops_url = ops_url
        self.ops_token = ""
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    @property
    def page_url(self) -> str:
        """Opens the status page with the token."""
        return page_link(self.ops_url, self.ops_token)

    async def close(self) -> None:
        await self.session.close()

    async def request(self, method: str, url: str, **options: Any) -> Reply:
        async with self.session.request(method, url, **options) as reply:
            return Reply(reply.status, reply.headers, await reply.read())

    async def post(
        self,
        table: str,
        rows: bytes | Iterable[Any],
        *,
        headers: Mapping[str, str] | None = None,
        **params: Any,
    ) -> Reply:
        """Posts a body, or rows as NDJSON, to /v1/ingest, whatever the answer."""
        body = rows if isinstance(rows, bytes) else msgspec.json.Encoder().encode_lines(rows)
        query = _query({"table": table, **params})
        return await self.request(
            "POST", f"{self.url}/v1/ingest", data=io.BytesIO(body), params=query, headers=headers
        )

    async def ingest(self, table: str, rows: bytes | Iterable[Any], **options: Any) -> Any:
        """The same, but the answer must be 200. Returns its JSON."""
        reply = await self.post(table, rows, **options)
        assert reply.status == 200, (reply.status, reply.body)
        return reply.json

    async def ops(self, method: str, route: str, **params: Any) -> Reply:
        """`route` is what follows /v1/ops/. The request carries `ops_token`."""
        url, login = f"{self.ops_url}/v1/ops/{route}", {"Authorization": f"Bearer {self.ops_token}"}
        return await self.request(method, url, params=_query(params), headers=login)

    async def status(self, table: str, tenant: str = "default") -> dict[str, Any]:
        """The table's line of /v1/ops/status, named with or without its database; empty if it has none."""
        lanes = (await self.ops("GET", "status")).json.get("tables", ())
        mine = (lane for lane in lanes if lane["tenant"] == tenant)
        return next((lane for lane in mine if table in (lane["table"], lane["table"].partition(".")[2])), {})

    async def field(self, table: str, name: str, tenant: str = "default") -> Any:
        """One field of `status`, which suits `eventually`."""
        return (await self.status(table, tenant)).get(name)

    async def dead_letters(self, **filters: Any) -> list[dict[str, Any]]:
        """All pages."""
        letters: list[dict[str, Any]] = []
        following: dict[str, str] = {}
        while True:
            reply = await self.ops("GET", "dlq", **{"limit": 10_000, **filters, **following})
            assert reply.status == 200, (reply.status, reply.body)
            page = reply.json
            letters += page["dead_letters"]
            if not page["next"]:
                return letters
            following = {"next": page["next"]}

    async def metric(self, name: str, labels: Mapping[str, str] | None = None) -> float:
        """The sum of the samples that have this name and these labels."""
        text = (await self.request("GET", f"{self.ops_url}/metrics")).body.decode()
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and (labels or {}).items() <= s.labels.items())


def _query(params: Mapping[str, Any]) -> list[tuple[str, str]]:
    lists = ((name, value if isinstance(value, list) else [value]) for name, value in params.items())
    return [
        (name, str(v).lower() if isinstance(v, bool) else str(v)) for name, values in lists for v in values
    ]
