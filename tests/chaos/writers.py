"""Clients that send numbered rows, and note what they were told of each."""

import asyncio
import itertools
import json
from dataclasses import dataclass, field

import aiohttp

from tests.chaos.layouts import label
from tests.chaos.world import CHANGING, DATABASE, DEDUPED, GROWING, SECRET, TABLES

_PATIENCE_SECONDS = 60
_BAD_SHARE = 0.002
_BAD_VALUES = ("oops", 250)
"""The first is invalid at /v1/ingest and unparsable through /. The second breaks a constraint."""
_FORMATS = ("JSONEachRow", "CSVWithNames", "TSV", "CSV", "RowBinary")
_CONTENT_TYPES = {"JSONEachRow": "application/x-ndjson", "CSVWithNames": "text/csv"}


@dataclass
class Sent:
    """One table's rows, by number. A row in neither of the first two sets was refused, and is nowhere."""

    acknowledged: set[int] = field(default_factory=set)
    unanswered: set[int] = field(default_factory=set)
    bad: set[int] = field(default_factory=set)
    roles: dict[int, frozenset[str]] = field(default_factory=dict)
    """For a table that changes: the columns that each row was sent with."""


class Writers:
    def __init__(self, world, count):
        self.sent = {table: Sent() for table in (*TABLES, CHANGING, GROWING)}
        self.stopping = False
        self._world, self._count = world, count

    async def write(self, tables, rng, *, retries, pause):
        """Until `stopping`. With `retries`, each request is repeated under its key until it gets a 200."""
        while not self.stopping:
            await self.send(rng.choice(tables), rng, retries=retries)
            await asyncio.sleep(rng.uniform(0, pause))

    async def send(self, table, rng, *, retries):
        sent, size = self.sent[table], rng.choice((1, 3, 10, 60))
        if table in TABLES:
            numbers = list(itertools.islice(self._world.numbers, size))
            if table == DEDUPED:  # no bad rows, since each copy of one is a dead letter
                numbers += rng.sample(sorted(sent.acknowledged)[-300:], min(size, len(sent.acknowledged)))
                self._count.rows["sent again, for dedupe"] += len(numbers) - size
            bad = {
                n: rng.choice(_BAD_VALUES)
                for n in numbers[1:]
                if rng.random() < _BAD_SHARE and table != DEDUPED
            }
            sent.bad.update(bad)
            rows = [{"n": n, "v": bad.get(n, n % 100), "s": label(n), "p": SECRET} for n in numbers]
            return await self._post(table, numbers, *rng.choice(_WAYS)(table, rows), retries=retries)
        async with self._world.layout_holds[table]:
            layout, numbers = self._world.layouts[table], list(itertools.islice(self._world.numbers, size))
            sent.roles |= dict.fromkeys(numbers, layout.roles)
            return await self._post(
                table, numbers, *_any_format(table, layout, numbers, rng), retries=retries
            )

    async def _post(self, table, numbers, path, params, headers, body, *, retries):
        sent = self.sent[table]
        if retries and table != DEDUPED:
            headers["Idempotency-Key"] = f"request-{numbers[0]}"
        while True:
            sidecar, status, said = self._world.next_sidecar(), None, b""
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    reply = await sidecar.request(
                        "POST", sidecar.url + path, params=params, headers=headers, data=body
                    )
                status, said = reply.status, reply.body
            except aiohttp.ClientConnectorError:
                status = "no connection"
            except (aiohttp.ClientError, TimeoutError):
                sent.unanswered.update(numbers)
            request = f"{table} {numbers[0]}-{numbers[-1]} to {sidecar.directory.name}{path}"
            self._world.note(f"{request} {params.get('query', '')} {list(headers)}: {status} {said[:200]}")
            if status == 200:
                return sent.acknowledged.update(numbers)
            if status == 503 and b"Nothing was stored" not in said:
                sent.unanswered.update(numbers)
            if status not in (503, None, "no connection"):
                return self._count.note("wrong answer", f"{request}: {status} {said[:300]}")
            if not retries or self.stopping:
                return None
            await asyncio.sleep(0.2)


def _any_format(table, layout, numbers, rng):
    """By name or by position, through either entrance, with a column list or without."""
    format = rng.choice(_FORMATS)
    body = layout.encode(format, numbers)
    if format in _CONTENT_TYPES and rng.random() < 0.5:
        return "/v1/ingest", {"table": table}, {"Content-Type": _CONTENT_TYPES[format]}, body
    # Without a list, RowBinary can fit the columns before and after a change by chance, and be a letter.
    has_list = rng.random() < 0.3 or (table, format) == (GROWING, "RowBinary")
    listed = f"({', '.join(each.name for each in layout.fields)}) " if has_list else ""
    return "/", {"query": f"INSERT INTO {DATABASE}.{table} {listed}FORMAT {format}"}, {}, body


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
