"""All that the sidecar uses of aiochclient beyond its public API. pyproject.toml bounds its version."""

import aiochclient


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
