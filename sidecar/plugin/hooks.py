"""The hooks. Each may be a plain function, which runs in a thread, or async. All run under a timeout."""

from typing import Any

import pluggy

from sidecar.plugin.events import BackoffOpen, BeforeStore, DeadLetters, InsertError, Resize
from sidecar.plugin.host import Host
from sidecar.plugin.verdicts import Park, ResizeVerdict

hookspec = pluggy.HookspecMarker("sidecar")
hookimpl = pluggy.HookimplMarker("sidecar")


@hookspec
def setup(host: Host) -> None:
    """Runs at start, and again after the plugin was stopped for a change of its settings."""


@hookspec
def on_insert_error(event: InsertError) -> None:
    """An insert failed. Delivery does not wait for this, and a plugin that falls behind misses events."""


@hookspec
def on_backoff_open(event: BackoffOpen) -> Park | None:
    """A backoff opened, or a probe failed. `Park` is ignored unless the table itself is at fault."""


@hookspec
def before_resize(event: Resize) -> ResizeVerdict | None:
    """A budget is about to change. The strictest verdict wins, and a failure counts as `Defer`."""


@hookspec
def on_dead_letter(event: DeadLetters) -> None:
    """Dead letters are stored in NATS. Returning acknowledges them; a failure brings them again."""


@hookspec
def before_store(event: BeforeStore) -> list[dict[str, Any]] | None:
    """Returns the rows to store, or None for `event.rows`. A failure refuses the request with 503."""
