"""`[plugins.alerts]`."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from sidecar.plugin import Duration, Secret


class Settings(Struct, frozen=True):
    window: Duration = Duration(300)
    near_full: Annotated[float, Meta(gt=0, le=1)] = 0.8
    min_dead_letters: Annotated[int, Meta(ge=1)] = 1
    webhook_url: Secret = Secret()
    webhook_format: Literal["json", "slack", "alertmanager"] = "json"
    webhook_token: Secret = Secret()

    def __post_init__(self) -> None:
        if self.window < 0.1:
            raise ValueError("window must be at least 100ms")
        if self.webhook_url and not _is_http(self.webhook_url.value):
            raise ValueError('webhook_url must look like "https://host/path"')
        if not self.webhook_token.value.isprintable():
            raise ValueError("webhook_token must be one line of text")
        if self.webhook_token and "@" in urlsplit(self.webhook_url.value).netloc:
            raise ValueError("give webhook_token or a login in webhook_url, not both")

    @property
    def interval(self) -> float:
        """Seconds between two samples."""
        return min(30, max(0.1, self.window / 10))


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # its message would quote the secret
        return False
