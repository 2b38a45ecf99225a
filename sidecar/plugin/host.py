"""What the sidecar offers a plugin, and what a store of dead letters offers the sidecar."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

from prometheus_client import Counter, Gauge
from structlog.typing import FilteringBoundLogger

from sidecar.model import Column, DeadLetter, LetterGroup, Selection, Table
from sidecar.plugin.events import LaneStatus


class ClickHouse(Protocol):
    """A tenant's ClickHouse, under its login. Failures raise `ClickHouseError`."""

    @property
    def database(self) -> str: ...

    @property
    def replicas(self) -> int:
        """How many URLs it fails over among."""

    async def query(self, sql: str, settings: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """Runs any statement and returns its rows as JSON values."""

    async def insert(
        self, statement: str, body: bytes, settings: Mapping[str, Any], encoding: str = ""
    ) -> None:
        """Posts `body` untouched, under `INSERT INTO … FORMAT …`. Returns once it is acknowledged."""


class Store(Protocol):
    """Where dead letters are kept for good. They reach it through its plugin's `on_dead_letter`.

    It must keep one letter for each `position`, however often it is handed over, and give back every field
    unchanged. Each method must see all that returned before it began.
    """

    async def page(self, selection: Selection, limit: int, max_bytes: int) -> Sequence[DeadLetter]:
        """The first letters of one table, by position: at least one if any match, else within both bounds."""

    async def count(self, selection: Selection) -> Mapping[str, int]:
        """The rows of the matching letters, by table."""

    async def resolve(self, tenant: str, table: str, positions: Sequence[str]) -> None:
        """Removes these letters for good. Positions that it does not hold are no error."""


class GroupingStore(Store, Protocol):
    """A store that can sum up its letters. Any other is read through, page by page."""

    async def groups(self, selection: Selection) -> Sequence[LetterGroup]:
        """One table's matching letters, each in one group. Several groups may have one cause and sender."""


class Host(Protocol):
    """One plugin's view of the sidecar, from `setup` until the plugin is stopped."""

    @property
    def settings(self) -> Any:
        """`[plugins.NAME]` as an instance of the plugin's `Settings` class; None if it declares none."""

    @property
    def tables(self) -> Sequence[Table]:
        """Those whose rows reach the plugin's `before_store`. A name may be a pattern: see `best_match`.

        The plugin is set up again when they change.
        """

    @property
    def log(self) -> FilteringBoundLogger: ...

    @property
    def namespace(self) -> str: ...

    def counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        """Exported as `sidecar_NAME_total`."""

    def gauge(self, name: str, description: str, labels: Sequence[str] = ()) -> Gauge:
        """Exported as `sidecar_NAME`."""

    async def status(self) -> Sequence[LaneStatus]:
        """Every lane of the namespace."""

    def clickhouse(self, tenant: str) -> ClickHouse:
        """Ask each time: a reload can change the login."""

    async def columns(self, tenant: str, table: str) -> Sequence[Column]:
        """Asks ClickHouse now, which also updates this sidecar's check. Raises `ClickHouseError`."""

    async def replay(self, selection: Selection, renames: Mapping[str, str] = {}) -> Mapping[str, int]:
        """Orders a replay of the matching dead letters, and returns their rows by table without waiting."""

    async def pause(self, tenant: str, table: str) -> bool:
        """Stops the table's delivery. True once no insert is under way; False if that is not confirmed."""

    async def resume(self, tenant: str, table: str) -> bool:
        """Ends a pause, or makes a failing table try again now. False if that is not confirmed."""

    async def flush(self, tenant: str, table: str, timeout: float = 20) -> bool:
        """True once every row acknowledged so far is delivered or a dead letter. False if time ran out."""

    def spawn(self, work: Callable[[], Awaitable[None]], *, singleton: bool = False) -> None:
        """Runs `work` until it returns, and again if it raises. A singleton runs in one sidecar only."""

    def on_stop(self, close: Callable[[], Awaitable[None]]) -> None:
        """Runs `close` after the plugin's tasks have ended."""

    async def recall(self) -> Any:
        """What this plugin last gave `remember`, in any sidecar of the namespace; None at first."""

    async def remember(self, value: Any) -> None:
        """Keeps a JSON value, of up to about 1 MB, across restarts. It is no place for secrets."""

    def add_store(self, store: Store) -> None:
        """Makes this plugin the store of dead letters. Only one enabled plugin may."""
