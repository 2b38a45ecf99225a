"""Follows the pieces that a send has stored, until ClickHouse has taken or refused their rows."""

import time
from collections.abc import Callable, Mapping

from sidecar.cli.bookmark import Bookmark, StoredPiece
from sidecar.cli.remote import Away, Endpoint

_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_BETWEEN_LAST_LOOKS = 0.1


class ReceiptFollower:
    """Pieces are delivered in order, so only the oldest that is still waiting is asked about."""

    def __init__(
        self,
        endpoint: Endpoint,
        table: str,
        headers: Mapping[str, bytes],
        bookmark: Bookmark,
        show_error: Callable[[int, str], None],
    ) -> None:
        self._endpoint = endpoint
        self._table = table
        self._headers = headers
        self._bookmark = bookmark
        self._show_error = show_error
        self._looked = time.monotonic()

    def keep_up(self) -> None:
        """Looks now and then while the file is being sent, since the sidecar soon forgets an outcome."""
        if time.monotonic() - self._looked >= _SECONDS_BETWEEN_LOOKS:
            self._look()

    def wait(self, patience: float) -> None:
        """Returns once no piece is waiting, or none has been delivered for `patience` seconds."""
        deadline = time.monotonic() + patience
        while True:
            if self._look():
                deadline = time.monotonic() + patience
            if not self._bookmark.waiting or time.monotonic() >= deadline:
                return
            time.sleep(_SECONDS_BETWEEN_LAST_LOOKS)

    def _look(self) -> bool:
        """Whether any piece was settled."""
        waiting, before = self._bookmark.waiting, len(self._bookmark.waiting)
        while waiting and self._settle(waiting[0]):
            waiting.popleft()
        self._looked = time.monotonic()
        return len(waiting) < before

    def _settle(self, piece: StoredPiece) -> bool:
        query = {"table": self._table, "id": piece.receipt}
        try:
            status, reply = self._endpoint.request(
                "GET", "/v1/receipt", query, None, self._headers, timeout=10
            )
        except Away:
            return False
        progress = self._bookmark.progress
        if status == 200 and "accepted" in reply:
            for error in reply["errors"]:
                self._show_error(piece.row_in_file(error["row"]), error["error"])
            repeats = reply.get("deduplicated", 0)
            if repeats is None:
                counts = {"unknown": progress.unknown + reply["accepted"]}
            else:
                counts = {
                    "landed": progress.landed + reply["accepted"] - repeats,
                    "repeats": progress.repeats + repeats,
                }
            self._bookmark.move(
                settled=piece.number, refused=progress.refused + reply["dead_lettered"], **counts
            )
        elif status == 410:
            self._bookmark.move(settled=piece.number, unknown=progress.unknown + piece.rows)
        elif reply.get("parked"):
            self._bookmark.move(settled=piece.number)
        else:
            return False
        return True
