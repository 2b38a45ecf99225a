"""A plain client of the real engine, to compare the pure layers with."""

import json
import secrets
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from sidecar.clickhouse.version import parse_version


class EngineRefused(Exception):
    pass


class Engine:
    def __init__(self, url):
        self.database = "default"
        self._url = url.rstrip("/")
        self._opener = build_opener(ProxyHandler({}))
        self._version = parse_version(self.post("SELECT version()").decode())

    def post(self, body, **params):
        url = f"{self._url}/?{urlencode({'database': self.database, 'async_insert': 0, **params})}"
        try:
            with self._opener.open(url, body.encode() if isinstance(body, str) else body) as reply:
                return reply.read()
        except HTTPError as error:
            with error:
                raise EngineRefused(error.read().decode(errors="replace")) from None

    def rows(self, sql):
        text = self.post(f"{sql} FORMAT JSONCompactEachRow").decode("latin-1")
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def is_at_least(self, version):
        return self._version >= parse_version(version)

    def table(self, columns):
        name = f"t{secrets.token_hex(4)}"
        self.post(
            f"CREATE TABLE {name} ({columns}) ENGINE = Memory", allow_suspicious_low_cardinality_types=1
        )
        return name

    def insert(self, table, format_name, body, settings=()):
        self.post(body, query=f"INSERT INTO {table} FORMAT {format_name}", **dict(settings))

    def drain(self, table):
        """Empties the table and returns what it held, in a fixed order."""
        rows = self.rows(f"SELECT * FROM {table}")
        self.post(f"TRUNCATE TABLE {table}")
        return sorted(rows, key=repr)


@pytest.fixture(scope="module")
def engine(clickhouse_url):
    engine, database = Engine(clickhouse_url), f"pure_{secrets.token_hex(4)}"
    engine.post(f"CREATE DATABASE {database}")
    engine.database = database
    yield engine
    engine.post(f"DROP DATABASE {database}")
