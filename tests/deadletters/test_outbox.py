"""NATS answers for the letters that the store has not taken, and the store for the rest."""

import pytest
from msgspec.structs import replace

from sidecar.deadletters.stream import DeadLetterStream
from sidecar.testing import eventually
from tests.delivery.support import CHECKED, MemoryStore, drained, lane_of, lines, numbers_in, order, store


@pytest.fixture
def home():
    return MemoryStore()


@pytest.fixture
async def sidecar(start_sidecar, database, home):
    """The store has letters 0 and 1. It has taken 2 and 3 without saying so, and 4 and 5 are only in NATS."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(with_plugins={"home": home})
    for numbers in ([0, 1], [2, 3], [4, 5]):
        await store(sidecar, "t", lines(numbers, unparsable=numbers))
        await drained(sidecar, "t")
        await eventually(lambda numbers=numbers: len(home.letters), min(4, numbers[-1] + 1))
        await eventually(lambda: lane_of(sidecar, "t").letters.value.stored.rows, 2)
        home.loses_replies = True
    return sidecar


async def all_taken(sidecar, home):
    home.is_down = home.loses_replies = False
    await eventually(lambda: lane_of(sidecar, "t").dead.held, 0)


async def test_each_letter_is_answered_for_once(sidecar, home):
    """Also beside those of earlier streams, whose positions sort before and after this one's."""
    model = next(iter(home.letters.values()))
    for n, epoch in ((6, "0" * 12), (7, "f" * 12)):
        position = epoch + model.position[12:]
        home.letters[position] = replace(model, position=position, payload=b'{"n":%d}' % n)
    for limit in (1, 3, 100):
        listed = await sidecar.dead_letters(limit=limit)
        assert [numbers_in([letter])[0] for letter in listed] == [6, *range(6), 7]
    for options in ({}, {"reason": "bad_row"}, {"by": "cause"}, {"search": '"N"'}):
        assert (await sidecar.ops("GET", "dlq/stats", **options)).json["total"] == 8


async def test_a_purge_while_the_store_is_down(sidecar, home):
    """It takes the letters that are in NATS, and the store's copy of one does not come back."""
    ids = [letter["id"] for letter in await sidecar.dead_letters()]
    home.is_down = True
    page = (await sidecar.ops("GET", "dlq")).json
    assert numbers_in(page["dead_letters"]) == [2, 3, 4, 5] and "did not answer" in page["warning"]
    reply = await order(sidecar, "dlq/purge", id=[ids[0], ids[2], ids[4]])
    assert reply["purged"] == 2 and "did not answer" in reply["warning"]
    assert await sidecar.field("t", "dead_letters") == 4
    await all_taken(sidecar, home)
    assert numbers_in(await sidecar.dead_letters()) == [0, 1, 3, 5]
    assert await sidecar.field("t", "dead_letters") == len(home.letters) == 4


async def test_a_purge_takes_no_more_than_was_confirmed(sidecar, home):
    """The store's letters were not counted, and it has come back since."""
    home.is_down = True
    counted = (await order(sidecar, "dlq/purge", dry_run=True))["would_purge"]
    home.is_down = False
    reply = await sidecar.ops("POST", "dlq/purge", all=True, at_most=counted)
    assert (counted, reply.status, len(await sidecar.dead_letters())) == (4, 409, 6)


async def test_a_replay_waits_for_the_store(sidecar, home, database):
    """It is ordered although no letter can be counted, and says what it waits for."""
    await all_taken(sidecar, home)
    home.is_down = True
    reply = await order(sidecar, "dlq/replay")
    assert reply["replay"] and reply["tables"] == {f"{database.name}.t": 0}

    async def error():
        return (await sidecar.field("t", "replay"))["error"]

    assert "home" in await eventually(error)
    home.is_down = False
    [result] = await eventually(lambda: sidecar.field("t", "finished_replays"))
    assert (result["id"], result["failed_again"]) == (reply["replay"], 6)


async def test_letters_that_move_during_a_read(sidecar, home, monkeypatch):
    """They leave NATS after the reader has seen them there, and are listed all the same."""
    scan = DeadLetterStream._scan

    async def late(stream, selection, state):
        await all_taken(sidecar, home)
        async for letter in scan(stream, selection, state):
            yield letter

    monkeypatch.setattr(DeadLetterStream, "_scan", late)
    assert numbers_in(await sidecar.dead_letters()) == list(range(6))
