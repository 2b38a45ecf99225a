"""What hooks may answer."""

from dataclasses import dataclass

from sidecar.model import UserError


class RowsRefused(UserError):
    """Raised by `before_store` for a request that would fail again: it gets 400, with this message."""


class Unauthorized(RowsRefused):
    """Raised by `before_store` for a sender that it does not trust: the request gets 401."""


@dataclass(frozen=True, kw_only=True)
class Park:
    """Move the lane's waiting rows to the dead letters until the next probe, which asks again."""

    return_when_healed: bool = True


@dataclass(frozen=True)
class ResizeVerdict:
    reason: str = ""
    """Shown to the operator."""


class Allow(ResizeVerdict):
    """Apply the new budget, even if that deletes."""


class Defer(ResizeVerdict):
    """Keep the old budget for now, and ask again later."""


class Keep(ResizeVerdict):
    """Keep the old budget, and do not ask again before the next reload or start."""


class Refuse(ResizeVerdict):
    """Reject the whole reload. At start, keep the old budget."""
