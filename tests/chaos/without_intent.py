"""The `sidecar` command, but a batch that failed is forgotten, and its retry takes all that is waiting."""

from msgspec.structs import replace

from sidecar.cli import main
from sidecar.delivery.worker import Worker

deliver = Worker._deliver


async def deliver_afresh(worker, *arguments):
    intent = worker._cursor.value.intent
    if intent and not (intent.search or intent.diversion):  # a search for bad rows must still come to an end
        worker._cursor.note(lambda cursor: replace(cursor, intent=None))
    return await deliver(worker, *arguments)


Worker._deliver = deliver_afresh
main()
