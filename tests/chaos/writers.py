"""Clients that send numbered rows, and note what they were told of each."""

import asyncio
import itertools
import json
import re
from dataclasses import dataclass, field

import aiohttp

from tests.chaos.world import DATABASE, SECRET, TABLES

_PATIENCE_SECONDS = 30
_BAD_SHARE = 0.004
_BAD_VALUES = ("oops", 250)
"""The first is invalid at /v1/ingest and unparsable through /. The second breaks a constraint."""


@dataclass
class Sent:
    """One table's rows, by number. A row in neither of the first two sets was refused, and is nowhere."""

    acknowledged: set[int] = field(default_factory=set)
    unanswered: set[int] = field(default_factory=set)
    bad: set[int] = field(default_factory=set)


def numbers_in(payload):
    """The rows of a dead letter, whatever its format."""
    return [int(n) for n in re.findall(r"row-(\d+)", payload)]


class Writers:
    def __init__(self, sidecar):
        self.sent = {table: Sent() for table in TABLES}
        self.stopping = False
        self._sidecar = sidecar
        self._numbers = itertools.count()

    async def write(self, tables, rng, *, retries, pause):
        """Until `stopping`. With `retries`, each request is repeated under its key until it gets a 200."""
        while not self.stopping:
            await self.send(rng.choice(tables), rng, retries=retries)
            await asyncio.sleep(rng.uniform(0, pause))

    async def send(self, table, rng, *, retries):
        sent, numbers = self.sent[table], list(itertools.islice(self._numbers, rng.choice((1, 3, 10, 60))))
        bad = {n: rng.choice(_BAD_VALUES) for n in numbers[1:] if rng.random() < _BAD_SHARE}
        sent.bad.update(bad)
        rows = [
            {"n": n, "v": bad.get(n, n % 100), "s": f"row-{n} {rng.randbytes(20).hex()}", "p": SECRET}
            for n in numbers
        ]
        path, params, headers, body = rng.choice(_WAYS)(table, rows)
        if retries:
            headers["Idempotency-Key"] = f"request-{numbers[0]}"
        while True:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    reply = await self._sidecar.request(
                        "POST", self._sidecar.url + path, params=params, headers=headers, data=body.encode()
                    )
            except aiohttp.ClientConnectorError:
                pass  # nothing was sent
            except (aiohttp.ClientError, TimeoutError):
                sent.unanswered.update(numbers)
            else:
                assert reply.status in (200, 503), (path, reply.status, reply.body)
                if reply.status == 200:
                    return sent.acknowledged.update(numbers)
                if b"Nothing was stored" not in reply.body:
                    sent.unanswered.update(numbers)
            if not retries:
                return None
            await asyncio.sleep(0.1)


def _json(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _lines(rows, pattern):
    return "".join(pattern.format(**row) for row in rows)


def _ingest_json(table, rows):
    return "/v1/ingest", {"table": table}, {}, _json(rows)


def _ingest_csv(table, rows):
    return (
        "/v1/ingest",
        {"table": table},
        {"Content-Type": "text/csv"},
        "n,v,s,p\n" + _lines(rows, "{n},{v},{s},{p}\n"),
    )


def _insert_json(table, rows):
    return "/", {"query": f"INSERT INTO {table} FORMAT JSONEachRow", "database": DATABASE}, {}, _json(rows)


def _insert_tsv(table, rows):
    return (
        "/",
        {},
        {},
        f"INSERT INTO {DATABASE}.{table} (s, v, n, p) FORMAT TSV\n" + _lines(rows, "{s}\t{v}\t{n}\t{p}\n"),
    )


_WAYS = (_ingest_json, _ingest_csv, _insert_json, _insert_tsv)
