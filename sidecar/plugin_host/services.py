"""The parts of the sidecar that stand behind every plugin's `Host`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from sidecar.catalog import Catalog
from sidecar.metrics import Metrics
from sidecar.model import LaneKey, Pairs, Selection
from sidecar.plugin import LaneStatus
from sidecar.queue.namespace import Namespace
from sidecar.settings.types import QueueSettings
from sidecar.tenants import Tenants


class LaneOrders(Protocol):
    """What plugins may ask of `control`, which is a layer above."""

    async def pause(self, key: LaneKey) -> bool: ...

    async def resume(self, key: LaneKey) -> bool: ...

    async def flush(self, key: LaneKey, seconds: float) -> tuple[object, ...]:
        """The first item is None unless rows are still held."""


class ReplayCounts(Protocol):
    @property
    def tables(self) -> Mapping[str, int]: ...


@dataclass(frozen=True)
class Services:
    namespace: Namespace
    tenants: Tenants
    metrics: Metrics
    status: Callable[[], Awaitable[Sequence[LaneStatus]]]
    catalog: Catalog
    lanes: LaneOrders
    replay: Callable[[Selection, QueueSettings, Pairs], Awaitable[ReplayCounts]]
    preview: bool = False
    """The plugin is set up only to be asked about a reload: it runs no task and remembers nothing."""

    def timeout(self) -> float:
        return self.tenants.settings.plugins.hook_timeout
