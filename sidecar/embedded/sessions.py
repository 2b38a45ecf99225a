"""The sessions of the embedded ClickHouse, which hold temporary tables and SETs between requests."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sidecar.embedded.engine import Connection, Engine
from sidecar.embedded.errors import EngineError


class Sessions:
    """The connections behind `session_id`. Each serves one query at a time and ends when left idle."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle: dict[tuple[str, str], tuple[Connection, asyncio.TimerHandle]] = {}
        self._busy: set[tuple[str, str]] = set()

    @contextmanager
    def use(self, user: str, params: Mapping[str, str]) -> Iterator[Connection | None]:
        if not (name := params.get("session_id")):
            yield None
            return
        key, timeout = (user, name), params.get("session_timeout", "60")
        if not (timeout.isdecimal() and len(timeout) < 5 and int(timeout) <= 3600):
            raise EngineError(374, "session_timeout must be 0 to 3600 seconds", "INVALID_SESSION_TIMEOUT")
        if key in self._busy:
            raise EngineError(373, f"Session {name} is locked by a concurrent client", "SESSION_IS_LOCKED")
        if key in self._idle:
            connection, expiry = self._idle.pop(key)
            expiry.cancel()
        elif params.get("session_check") == "1":
            raise EngineError(372, f"Session {name} not found", "SESSION_NOT_FOUND")
        else:
            connection = self._engine.connect()
        self._busy.add(key)
        try:
            yield connection
        finally:
            self._busy.remove(key)
            self._idle[key] = connection, asyncio.get_running_loop().call_later(int(timeout), self._end, key)
            if params.get("close_session") == "1":
                self._end(key)

    def _end(self, key: tuple[str, str]) -> None:
        connection, expiry = self._idle.pop(key)
        expiry.cancel()
        connection.close()
