"""Structured logs on standard error: JSON for machines, aligned text for a terminal."""

import logging
import sys
from collections.abc import Hashable

import structlog
from cachetools import TTLCache
from structlog.typing import EventDict, Processor, WrappedLogger

from sidecar.settings.types import LogSettings


def configure(settings: LogSettings) -> None:
    as_text = settings.format == "text" or (settings.format == "auto" and sys.stderr.isatty())
    shared: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        # Plain tracebacks: the pretty ones print local variables, and those can be secrets.
        structlog.processors.format_exc_info,
    ]
    render: list[Processor] = [structlog.processors.JSONRenderer(default=str)]
    if as_text:
        plain = structlog.dev.plain_traceback
        render = [
            _escape,
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), exception_formatter=plain),
        ]
    structlog.configure(
        processors=[*shared, *render],
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
    strip = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processors=[strip, *render], foreign_pre_chain=shared)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # It quotes malformed requests, with their Authorization header. Our handlers log their own faults.
    logging.getLogger("aiohttp.server").disabled = True


def _escape(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    """Keeps users' text from breaking a line or steering the terminal."""
    trace = event.pop("exception", "")
    escaped = {key: _printable(value) if isinstance(value, str) else value for key, value in event.items()}
    if trace:
        escaped["exception"] = "\n".join(f"    {_printable(line)}" for line in trace.split("\n"))
    return escaped


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


class Throttle:
    """Lets a repeating complaint through once in a while."""

    def __init__(self, seconds: float = 30) -> None:
        self._recent: TTLCache[Hashable, bool] = TTLCache(10_000, seconds)

    def allows(self, key: Hashable = None) -> bool:
        if key in self._recent:
            return False
        self._recent[key] = True
        return True
