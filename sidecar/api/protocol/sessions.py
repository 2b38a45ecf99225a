"""The ClickHouse sessions in which an insert may not mean what it says, after SET, USE or the like."""

import hashlib
from urllib.parse import unquote_plus

from msgspec import Struct

from sidecar.api.protocol import patience
from sidecar.jetstream.state import Record, State
from sidecar.workers.processes import Workers

MAX_SESSIONS = 4096


class _Altered(Struct, frozen=True):
    sessions: dict[str, bool] = {}
    """By a digest of the id, oldest first: whether its database was changed too."""


class AlteredSessions:
    """Keeps the most recent across restarts, since a session outlives us. Ids are given as in the URL."""

    def __init__(self, state: State, workers: Workers) -> None:
        self._workers = workers
        workers.handlers["session"] = self._learn
        self.loaded = False
        self._record = Record(state, "protocol.sessions", _Altered())
        self._altered: dict[str, bool] = {}

    async def load(self) -> None:
        async with patience.best_effort():
            stored = await self._record.load()
            self._altered, self.loaded = stored.sessions | self._altered, True

    def is_altered(self, session: str) -> bool:
        return bool(session and self._altered) and _digest(session) in self._altered

    def has_moved(self, session: str) -> bool:
        """Whether it may be in another database than its login's."""
        return self.is_altered(session) and self._altered[_digest(session)]

    async def note(self, session: str, *, moved: bool) -> None:
        name = _digest(session)
        known = self._altered.get(name)
        moved = moved or bool(known)
        self._altered = _with(self._altered, name, moved)
        if known != moved:
            async with patience.best_effort():
                await self._record.update(lambda old: _Altered(_with(old.sessions, name, moved)))
            await self._workers.tell("session", name, moved)  # its next request may reach any of them

    def _learn(self, name: str, moved: bool) -> None:
        self._altered = _with(self._altered, name, moved or self._altered.get(name, False))


def _with(sessions: dict[str, bool], name: str, moved: bool) -> dict[str, bool]:
    others = [item for item in sessions.items() if item[0] != name]
    return dict([*others[1 - MAX_SESSIONS :], (name, moved)])


def _digest(session: str) -> str:
    return hashlib.blake2b(ascii(unquote_plus(session)).encode(), digest_size=8).hexdigest()
