"""The orders that the status page gives, and their outcomes, in a real browser."""

import asyncio
import re
import secrets

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from sidecar.testing import eventually
from tests.cli.support import numbered
from tests.delivery.support import MemoryStore, lane_of


@pytest.fixture
def home():
    return MemoryStore()


@pytest.fixture
async def sidecar(page, start_sidecar, database, home):
    """The store has three letters for column `n` and two for `s`, and the page shows their table."""
    await database.create("t", "n UInt8, s FixedString(1)")
    sidecar = await start_sidecar(with_plugins={"home": home})
    await sidecar.ingest("t", [*numbered(1, 300, 301, 302), {"s": "ab"}, {"s": "cd"}], wait=True)
    await eventually(lambda: lane_of(sidecar, "t").letters.value.stored.rows, 5)
    await page.goto(sidecar.page_url)
    await page.locator("#lanes .name").click()
    await expect(page.locator("#groups strong")).to_have_text(["3 rows", "2 rows"])
    return sidecar


def answer(page, *, accept):
    """The text of the next question."""
    asked = asyncio.get_running_loop().create_future()

    async def reply(dialog):
        await (dialog.accept() if accept else dialog.dismiss())
        asked.set_result(dialog.message)

    page.once("dialog", reply)
    return asked


async def test_each_replay_has_its_own_outcome(page, sidecar, database):
    """A mended cause hides no other's failure, a second press does nothing, and a letter stays open."""
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16")
    await page.locator(".summary").last.click()
    await page.get_by_role("button", name="Replay 2 rows").click()
    await page.get_by_role("button", name="Replay 3 rows").dblclick()
    outcomes = [
        re.compile("3 rows.*: n.*3 delivered, 0 failed"),
        re.compile("2 rows.*: s.*0 delivered, 2 failed"),
    ]
    await expect(page.locator("#outcomes li")).to_have_text(outcomes)
    await expect(page.locator("#outcomes li")).to_have_class(["result ok", "result error"])
    await expect(page.locator("#groups strong")).to_have_text(["2 rows"])
    await expect(page.locator("pre")).to_contain_text('"cd"')
    await page.reload()
    await expect(page.locator("#replays li")).to_have_class(["result ok", "result error"])


async def test_a_replay_takes_the_rows_that_were_shown(page, sidecar, database):
    """The page says that its count is being renewed, and letters that came since are left."""
    await page.route("**/dlq/stats?*", lambda hanging: None)
    await sidecar.ingest("t", numbered(2, 303, 304), wait=True)
    await expect(page.locator("#dlq-note")).to_have_text("5 rows · updating…")
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16")
    await page.get_by_role("button", name="Replay 3 rows").click()
    await expect(page.locator("#outcomes")).to_contain_text("3 delivered")
    assert await database.column("t") == [1, 2, 300, 301, 302]


async def test_a_replay_while_the_store_is_down(page, sidecar, database, home):
    """It says what it waits for, and then how it ended. One that got no answer says that."""
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16")
    home.is_down = True
    await page.get_by_role("button", name="Replay 3 rows").click()
    await expect(page.locator("#outcomes")).to_contain_text(re.compile("waiting.*home"))
    home.is_down = False
    await expect(page.locator("#outcomes .ok")).to_contain_text("3 delivered")
    await page.route("**/dlq/replay?*", lambda route: route.abort())
    await page.get_by_role("button", name="Replay 2 rows").click()
    await expect(page.locator("#outcomes .error")).to_contain_text("not confirmed")


async def test_a_purge_confirms_the_table_the_cause_and_the_count(page, sidecar, database):
    """Declining deletes nothing."""
    for accept, left in ((False, 5), (True, 3)):
        asked = answer(page, accept=accept)
        await page.get_by_role("button", name="Purge 2 rows").click()
        assert (
            await asked == f"Delete 2 rows of {database.name}.t for good?\n2 rows: wrong value: s · invalid"
        )
        await expect(page.locator("#outcomes li")).to_have_text([re.compile("2 rows deleted")] * accept)
        await expect(page.locator("#letters li")).to_have_count(left)
        assert len(await sidecar.dead_letters()) == left


async def test_letters_in_doubt_are_sent_only_after_a_warning(page, sidecar, home):
    """The order then names their reason, without which the sidecar would keep them."""
    first = min(home.letters)
    home.letters[first] = replace(home.letters[first], reason="in_doubt", doubt="unknown")
    await page.route("**/dlq/replay?*", lambda route: route.abort())
    await page.reload()
    await expect(page.locator(".summary").first).to_contain_text("may be in the table")
    asked = answer(page, accept=True)
    async with page.expect_request(re.compile("dlq/replay.*reason=in_doubt")):
        await page.get_by_role("button", name="Replay 1 row").click()
    assert "may be in the table already" in await asked


async def test_pause_resume_and_skip(page, start_sidecar, database):
    """A paused table says since when, and is still called paused once it is full."""
    await database.create("t", "s String")
    sidecar = await start_sidecar(queue={"max_bytes": "1MiB"})
    await sidecar.ingest("t", [{"s": "first"}], wait=True)
    await page.goto(sidecar.page_url)
    await page.locator("#lanes .name").click()
    await page.get_by_role("button", name="Pause").click()
    await expect(page.locator(".timing")).to_have_text(re.compile(r"^Paused for \d+ s, since [\d: -]+ UTC$"))

    async def write():
        return (await sidecar.post("t", [{"s": secrets.token_hex(100_000)}])).status

    await eventually(write, 503)
    await expect(page.locator("#table .pill")).to_have_text(["full", "paused"])
    await expect(page.locator("#health")).to_contain_text("1 table paused")

    await database.break_table("t")
    await page.get_by_role("button", name="Resume").click()
    answer(page, accept=True)
    await page.get_by_role("button", name="Skip batch").click()
    await expect(page.locator("#outcomes .ok")).to_contain_text(["dead letters", "resumed", "paused"])
    await expect(page.locator("#groups .name")).to_contain_text("skipped")
