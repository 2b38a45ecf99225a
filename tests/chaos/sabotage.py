"""`sabotage.py NAME,NAME serve`: the `sidecar` command with defects, to show that each check can fail."""

import asyncio
import sys

from msgspec.structs import replace

from sidecar.cli import main
from sidecar.clickhouse.inserts import Inserter
from sidecar.delivery import schema_changes
from sidecar.delivery.worker import Worker
from sidecar.lanes.lane import Lane

_leaked = []


def without_intent():
    """A batch that failed is forgotten, and its retry takes all that is waiting. Rows are repeated."""
    deliver = Worker._deliver

    async def deliver_afresh(worker, *arguments):
        intent = worker._cursor.value.intent
        if intent and not (intent.search or intent.pending_letters):  # a search for bad rows must still end
            worker._cursor.note(lambda cursor: replace(cursor, intent=None))
        return await deliver(worker, *arguments)

    Worker._deliver = deliver_afresh


def trust_any_reply():
    """A reply that is not ClickHouse's counts as a delivery. Rows are lost."""
    post = Inserter._post

    async def post_trustingly(*arguments):
        failure = await post(*arguments)
        return failure if failure and failure.code else None

    Inserter._post = post_trustingly


def ignore_changes():
    """Held rows are sent as they are, whatever became of their table. Rows are altered."""
    schema_changes.may_concern = lambda *arguments: False


def cry_loss():
    """Every lane reports a loss."""
    Lane.open_losses = property(lambda lane: [replace(lane.cursor.value.lost, last="rows were lost")])


def stall_silently():
    """One lane rests for half a minute before its second batch, and the guard does not see it."""
    deliver = Worker._deliver

    async def deliver_late(worker, *arguments):
        cursor = worker._cursor.value
        if (
            worker._lane.key.table.name == "quiet"
            and cursor.delivered_total
            and not hasattr(worker, "rested")
        ):
            worker.rested = await asyncio.sleep(30)
        return await deliver(worker, *arguments)

    Worker._deliver, Lane.stalled_seconds = deliver_late, lambda lane: 0


def leak():
    """The sidecar holds 300 MB for nothing."""
    _leaked.append(b"x" * 300_000_000)


DEFECTS = {
    defect.__name__.replace("_", "-"): defect
    for defect in (without_intent, trust_any_reply, ignore_changes, cry_loss, stall_silently, leak)
}

if __name__ == "__main__":
    for name in sys.argv.pop(1).split(","):
        DEFECTS[name]()
    main()
