"""All that the sidecar uses of aiochclient and aiohttp beyond their public APIs.

pyproject.toml bounds their versions.
"""

import aiochclient
import aiohttp


class ChClient(aiochclient.ChClient):  # type: ignore[misc]
    """The library's client without its SQL parser, for which it has no switch.

    That parser takes milliseconds for each statement, misreads quoted names, and lets the client drop the
    rows of a statement that it does not know to have any.
    """

    @staticmethod
    def _check_insert_file_query(query: str) -> None:
        pass

    @staticmethod
    def _parse_squery(query: str) -> tuple[bool, bool, str]:
        """Every statement may have rows, and they come as JSON."""
        return True, True, ""


def unread(content: aiohttp.StreamReader) -> bytes:
    """What had arrived of a reply when its connection broke. Every public read raises the error instead.

    test_a_cut_reply_stays_cut covers this.
    """
    return content._read_nowait(-1)
