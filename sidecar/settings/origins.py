"""The entries of a tenant's `origins`, and the pages that they stand for."""

import functools
import re

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(\*\.)?([\w.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@functools.lru_cache(256)
def origin_pattern(entries: tuple[str, ...]) -> re.Pattern[str]:
    """Fully matches the `Origin` header of the listed pages, and only ASCII. Raises ValueError."""
    return re.compile("|".join(map(_as_browsers_send_it, entries)) or "(?!)")


def _as_browsers_send_it(entry: str) -> str:
    match = _ORIGIN.fullmatch(entry.lower())
    if not match:
        raise ValueError(
            f'{entry!r} is not an origin: write it like "https://app.example.com", '
            '"https://*.example.com" or "http://localhost:3000", with no path'
        )
    scheme, wildcard, host, port = match.groups("")
    if port == _DEFAULT_PORTS.get(scheme):
        port = ""
    subdomains = r"(?:[a-z0-9_-]+\.)+" if wildcard else ""
    return re.escape(f"{scheme}://") + subdomains + re.escape(host.encode("idna").decode() + port)
