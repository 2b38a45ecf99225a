"""What can go wrong in the queue, named for the reaction it needs."""

from sidecar.model import UserError


class NatsAway(Exception):
    """JetStream did not do it, or did not say so. Try again."""


class NoAnswer(NatsAway):
    """The request went out and no reply came, so it may have taken effect."""


class NoResponder(NatsAway):
    """Nothing listens: the stream is gone or has no leader. The request had no effect."""


class NoStream(NoResponder):
    """JetStream says that the stream does not exist."""


class Sealed(NatsAway):
    """The stream is about to be deleted, after which a new one can be made."""


class Refused(NatsAway):
    """JetStream is there and says no, so a retry alone may never help.

    Work that is optional may treat it as any `NatsAway`. Work that is not must show it to the operator.
    """

    def __init__(self, code: int, description: str, remedy: str) -> None:
        self.cause = f"JetStream refused: {description} ({code})" if code else description
        super().__init__(f"{self.cause}: {remedy}")
        self.code = code
        self.description = description
        self.remedy = remedy


class ReplicaAway(Refused):
    """Messages are missing, and a replica that may have them cannot be asked."""

    def __init__(self, stream: str, server: str) -> None:
        super().__init__(
            0,
            f"stream {stream} lacks messages that its replica on {server} may still have",
            f"bring {server} back; if it is gone for good, remove it with `nats stream cluster peer-remove`",
        )


class DiskFull(Refused):
    """The disk under embedded NATS is nearly full, so the write was not sent."""

    def __init__(self, description: str) -> None:
        super().__init__(0, description, "make room on it, and delete nothing in that folder")


class Conflict(Exception):
    """Someone else wrote first. Read again."""


class Full(Exception):
    """No room in the budget for now. The message names what to raise."""


class NoStorage(Full):
    """The budget has room, but NATS does not."""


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
