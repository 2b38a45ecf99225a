"""What a small batch costs in requests to NATS, which bounds how many tables a sidecar can serve."""

import re

from sidecar.jetstream.connection import Connection
from sidecar.testing import eventually
from tests.delivery.support import lane_of


async def test_a_small_batch_takes_five_requests(start_sidecar, database, monkeypatch):
    """Beside the write of its rows: a look, a read, the intent, the commit and the purge."""
    monkeypatch.setattr("sidecar.delivery.supervisor._SURVEY_SECONDS", 3600)
    await database.create("t")
    sidecar = await start_sidecar(batch={"max_wait": "200ms"})
    lane, request, made = lane_of(sidecar, "t"), Connection.request, []

    async def noted(connection, subject, *arguments, **options):
        if lane.id in subject and ".catalog." not in subject:
            made.append(re.search(r"INFO|GET|PURGE|cursor|queue|$", subject)[0])
        return await request(connection, subject, *arguments, **options)

    monkeypatch.setattr(Connection, "request", noted)
    for n in range(4):
        await sidecar.ingest("t", [{"n": n}])
        await eventually(lambda n=n: made.count("PURGE") > n)
    third = made[[at for at, what in enumerate(made) if what == "queue"][2] :][:7]
    assert third == ["queue", "INFO", "GET", "cursor", "cursor", "PURGE", "queue"]
