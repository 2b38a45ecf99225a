"""Calls in both directions between a sidecar's main process and one of its workers."""

import asyncio
import contextlib
import inspect
import itertools
import pickle
import socket
from collections.abc import Callable, Mapping
from typing import Any, Self

from sidecar.tasks import Tasks

Handlers = Mapping[str, Callable[..., Any]]


class Channel:
    """Over a socket pair that only the two processes have, which is why it can use pickle."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handlers: Handlers
    ) -> None:
        self._writer = writer
        self._handlers = handlers
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks = Tasks()
        self.closed = self._tasks.spawn(self._read(reader), "read a worker's channel")
        """Ends when the other process does."""

    @classmethod
    async def open(cls, end: socket.socket, handlers: Handlers) -> Self:
        return cls(*await asyncio.open_connection(sock=end), handlers)

    async def call(self, name: str, *arguments: object) -> Any:
        """Raises `ConnectionError` if the other process is gone, or its handler raised."""
        if self.closed.done():
            raise ConnectionError("the process has ended")
        answer = self._calls[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, name, arguments)
            failure, value = await answer
        finally:
            del self._calls[number]
        if failure:
            raise ConnectionError(failure)
        return value

    async def close(self) -> None:
        await self._tasks.stop()
        self._writer.close()

    def _send(self, number: int, name: str | None, value: object) -> None:
        """An answer has no name."""
        data = pickle.dumps((number, name, value))
        if not self._writer.is_closing():
            self._writer.write(len(data).to_bytes(4) + data)

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(4))
                number, name, value = pickle.loads(await reader.readexactly(size))
                if name:
                    self._tasks.spawn(self._answer(number, name, value), name)
                else:
                    self._settle(number, value)
        for number in self._calls:
            self._settle(number, ("the process has ended", None))

    def _settle(self, number: int, outcome: object) -> None:
        if (answer := self._calls.get(number)) and not answer.done():
            answer.set_result(outcome)

    async def _answer(self, number: int, name: str, arguments: tuple[object, ...]) -> None:
        try:
            value = self._handlers[name](*arguments)
            self._send(number, None, ("", await value if inspect.isawaitable(value) else value))
        except Exception as error:
            self._send(number, None, (str(error) or type(error).__name__, None))
