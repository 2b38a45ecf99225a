"""What can go wrong in the queue, named for the reaction it needs."""

from sidecar.model import UserError


class NatsAway(Exception):
    """JetStream did not do it, or did not say so. Try again."""


class NoAnswer(NatsAway):
    """The request went out and no reply came, so it may have taken effect."""


class NoResponder(NatsAway):
    """Nothing listens: the stream is gone or has no leader. The request had no effect."""


class Refused(NatsAway):
    """JetStream's own error. Callers catch the codes that they expect."""

    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"JetStream refused: {description} ({code})")
        self.code = code
        self.description = description


class Conflict(Exception):
    """Someone else wrote first. Read again."""


class Full(Exception):
    """No room in the budget for now. The message names what to raise."""


class TooLarge(UserError):
    """It would not fit even in an empty budget."""


class TooManyTables(UserError):
    pass


class UnknownFormat(UserError):
    """Stored by another release. It is left as it is, and its lane waits."""

    def __init__(self, what: str, version: object) -> None:
        super().__init__(
            f"{what} has format version {version}, which this sidecar cannot read. Nothing is lost: "
            "run the newer release that wrote it"
        )
