import time

import pytest
import structlog
from sidecar_dlq_clickhouse import Plugin
from sidecar_dlq_clickhouse.store import TableStore

from sidecar.plugin import DeadLetter, Park, Shape, hookimpl
from sidecar.testing import Database, eventually, read_settings


class ParkImmediately:
    @hookimpl
    async def on_backoff_open(self, event):
        return Park()


@pytest.fixture
def start(start_sidecar):
    """Starts a sidecar with the store on, and `settings` as its own."""

    async def start(*, settings=None, parks=False, **sections):
        plugins = {"dlq-clickhouse": settings or {}}
        return await start_sidecar(
            with_plugins={"dlq-clickhouse": Plugin, **({"park": ParkImmediately} if parks else {})},
            plugins=plugins,
            **sections,
        )

    return start


@pytest.fixture
def stored(database):
    """What an operator's plain count sees; 0 before there is a table."""

    async def stored(table="sidecar_dead_letters"):
        [row] = await database.query(f"EXISTS TABLE {table}")
        return await database.count(table) if row["result"] else 0

    return stored


@pytest.fixture
def in_nats():
    """The bytes of dead letters that NATS holds."""

    async def in_nats(sidecar):
        return await sidecar.metric("sidecar_budget_used_bytes", {"budget": "dead_letters"})

    return in_nats


@pytest.fixture
def drained(stored, in_nats):
    """Waits until the table has this many letters and NATS has none."""

    async def drained(sidecar, letters):
        await eventually(stored, letters)
        await eventually(lambda: in_nats(sidecar), 0)

    return drained


class StandaloneHost:
    """What the store needs of a sidecar, so that it can be handed letters of the test's choosing."""

    namespace = "test"

    def __init__(self, url, database, settings):
        self.settings = read_settings(Plugin.Settings, "dlq-clickhouse", settings)
        self.log = structlog.get_logger()
        self.database = Database(url, database)
        self.client = self.database.clickhouse
        self.remembered = None

    def clickhouse(self, tenant):
        return self.client

    async def recall(self):
        return self.remembered

    async def remember(self, value):
        self.remembered = value


@pytest.fixture
async def open_store(database):
    """A store on the real engine with no sidecar around it. Its host is its `host`."""
    hosts = []

    def open_store(url=database.url, name=database.name, **settings):
        hosts.append(host := StandaloneHost(url, name, settings))
        store = TableStore(host)
        store.host = host
        return store

    yield open_store
    for host in hosts:
        await host.database.close()


@pytest.fixture
def letter():
    now = time.time()

    def letter(ordinal, *, epoch="a", seq=1, **fields):
        plain = {
            "id": f"id-{ordinal}",
            "position": f"{epoch:0>12}-{seq:012x}-{ordinal:012x}",
            "tenant": "default",
            "table": "db.t",
            "reason": "bad_row",
            "code": 27,
            "error": "cannot parse",
            "received_at": now - 1,
            "failed_at": now,
            "sidecar": "pod",
            "shape": Shape(),
            "payload": b'{"n":"x"}\n',
        }
        return DeadLetter(**plain | fields)

    return letter


@pytest.fixture
def advice():
    """Gives what the plugin has asked of the operator so far."""
    with structlog.testing.capture_logs() as lines:
        yield lambda: [line for line in lines if line["event"] == "the dead-letter table needs attention"]
