"""What ends the work on a batch early, named for the reaction that it needs."""

from sidecar.model import Failure


class Stuck(Exception):
    """The lane cannot go on for now, and must back off."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class NoRoom(Stuck):
    """A row must become a dead letter, and the dead letters are full."""


class Interrupted(Exception):
    """An order came, or the lane is to be handed over. All is recorded, so the batch can be left."""
