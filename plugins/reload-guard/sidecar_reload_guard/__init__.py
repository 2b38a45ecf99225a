"""Decides what becomes of a dead-letter budget that is too small for what is held."""

from typing import Literal

from msgspec import Struct

from sidecar.plugin import Allow, Defer, Host, Keep, Refuse, Resize, ResizeVerdict, Size, hookimpl

Mode = Literal["defer", "refuse", "warn", "grow_only"]


class Settings(Struct, frozen=True):
    mode: Mode = "defer"


def decide(event: Resize, mode: Mode) -> ResizeVerdict | None:
    """None where there is nothing to guard: the queue's budget never deletes, and nor does growth."""
    if event.budget != "dead_letters" or event.new >= event.old:
        return None
    if mode == "grow_only":
        return Keep("mode grow_only ignores a smaller budget")
    if event.held <= event.new and not event.would_delete:
        return None
    problem = f"{Size(event.held)} of dead letters are held"
    if event.would_delete:
        problem += f", and {event.would_delete} would be deleted"
    if mode == "warn":
        return Allow(problem)
    if mode == "refuse":
        return Refuse(f"{problem}: replay or purge them first")
    return Defer(f"{problem}: it takes effect once enough are replayed or purged")


class Plugin:
    Settings = Settings

    @hookimpl
    async def setup(self, host: Host) -> None:
        self._host = host
        self._warned: dict[str, Resize] = {}

    @hookimpl
    async def before_resize(self, event: Resize) -> ResizeVerdict | None:
        verdict = decide(event, self._host.settings.mode)
        # The same question comes again and again while another plugin defers.
        if isinstance(verdict, Allow) and not event.dry_run and self._warned.get(event.tenant) != event:
            self._warned[event.tenant] = event
            self._host.log.warning(
                f"allowing a smaller budget: {event.would_delete} dead letters are about to be deleted",
                tenant=event.tenant,
                rows=event.would_delete,
                held=str(Size(event.held)),
                max_bytes=str(Size(event.new)),
            )
        return verdict
