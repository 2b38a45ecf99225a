"""What the status page shows, in a real browser."""

import asyncio
import re
import shlex

import pytest
from playwright.async_api import expect

from sidecar.deadletters import recount
from sidecar.lanes.audit import write_checkpoint
from sidecar.status import history, servers
from sidecar.testing import eventually, writes_rows
from tests.api.protocol.support import send
from tests.cli.support import numbered
from tests.delivery.support import ParkAtOnce, lane_of, order
from tests.servers import closed_port

MARKUP = "<img src=x onerror=alert(1)>"
OFF_SCREEN = """[...document.querySelectorAll("body *")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth).map((node) => node.outerHTML)"""


async def test_tables_and_dead_letters_can_be_read_and_replayed(page, start_sidecar, database):
    """Names, errors and rows stay text, and nothing is loaded from anywhere else."""
    await database.create(MARKUP, "n UInt8")
    sidecar, requested = await start_sidecar(), []
    page.on("request", lambda request: requested.append(request.url))
    policy = (await page.goto(sidecar.page_url)).headers["content-security-policy"]
    assert "frame-ancestors 'none'" in policy and "default-src 'none'" in policy and "unsafe" not in policy
    await expect(page.get_by_text("No table has taken rows yet.")).to_be_visible()

    await sidecar.ingest(MARKUP, numbered(1, MARKUP, *range(300, 330)), wait=True)
    await database.break_table(MARKUP)
    await sidecar.ingest(MARKUP, numbered(2, 3))
    await expect(page.locator("#lanes .name")).to_have_text(f"{database.name}.{MARKUP}")
    await expect(page.locator("#lanes .remedy")).to_contain_text(f"{MARKUP}` MODIFY SETTING")
    await expect(page.locator("#total-waiting")).to_have_text("2")

    await expect(page.locator("#lanes .timing")).to_have_text(
        re.compile(r"Failing for \d+ s, since .* UTC.*retry")
    )

    await page.get_by_role("link", name="31", exact=True).click()
    await page.get_by_role("button", name="Show more").click()
    await expect(page.locator("#letters li")).to_have_count(31)
    await expect(page.locator("#letters .row").first).to_contain_text(MARKUP)
    assert await page.locator("main img").count() == 0

    await database.heal(MARKUP)
    await database.query(f"ALTER TABLE {database.quoted(MARKUP)} MODIFY COLUMN n UInt16")
    await page.locator(".summary").nth(1).click()
    await page.get_by_role("button", name="Replay 1 row: letter").click()
    await expect(page.locator("#outcomes .ok")).to_contain_text("1 delivered, 0 failed again")
    await expect(page.locator("#dlq-note")).to_contain_text(re.compile("30 rows.*is no longer here"))
    assert await database.column(MARKUP) == [1, 2, 3, 300]
    page.once("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Replay all").click()
    await expect(page.locator("#outcomes .warning")).to_contain_text("29 delivered, 1 failed again")
    assert await database.column(MARKUP) == [1, 2, 3, *range(300, 330)]
    await expect(page.locator("#letters li")).to_have_count(1)
    await page.get_by_role("link", name="All tables").click()
    await expect(page.locator("#lanes .notes")).to_contain_text(re.compile("29 delivered.*1 delivered"))
    await expect(page.locator("#total-dead")).to_have_text("1")
    assert all(url.startswith(sidecar.ops_url) for url in requested)


async def test_it_asks_for_the_token_and_says_what_is_away(page, start_sidecar):
    """A hang is no green light. It recovers by itself, and follows the system's dark mode."""
    sidecar = await start_sidecar(server={"ops_token": "sésame"})
    await page.goto(sidecar.ops_url)
    unusable = "That token has a control character, or is too long. Copy it again."
    for token, outcome in (("a\x01b", unusable), ("wrong", "That token was refused."), ("sésame", "healthy")):
        await page.get_by_label("Ops token").fill(token)
        await page.get_by_role("button", name="Open").click()
        await expect(page.get_by_text(outcome, exact=True)).to_be_visible()
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 25)")

    await page.route("**/status?*", lambda hanging: None)
    await expect(page.locator("#health")).to_have_text("sidecar is away")
    await page.unroute("**/status?*")
    await expect(page.locator("#health")).to_have_text("healthy")

    same_port, nats = {"ops_listen": sidecar.ops_url.removeprefix("http://")}, sidecar.settings["nats"]
    await sidecar.stop()
    await expect(page.get_by_role("alert")).to_contain_text("The sidecar is not answering")
    with closed_port() as nowhere:
        await sidecar.start(server=same_port, nats={"url": f"nats://{nowhere}"})
        await expect(page.locator("#health")).to_have_text("NATS is away")
        await sidecar.restart(nats=nats)
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_a_link_can_carry_the_token(page, start_sidecar):
    """It leaves the address at once, and the tab keeps it. That also holds in a tab that is locked."""
    sidecar = await start_sidecar(server={"ops_token": "sé+same"})
    for token, health in (("old", "locked"), ("a%0Ab%", "locked"), ("s%C3%A9+same", "healthy")):
        await page.goto(f"{sidecar.ops_url}/#token={token}")
        await expect(page.locator("#health")).to_have_text(health)
        assert page.url == f"{sidecar.ops_url}/"
    await page.reload()
    await expect(page.locator("#health")).to_have_text("healthy")


async def test_an_outage_and_a_hang_of_clickhouse_show(page, start_sidecar, database, proxy, monkeypatch):
    """With no traffic too. A reload keeps the chart, and an error goes once its cause has passed."""
    monkeypatch.setattr(servers, "PROBE_SECONDS", 0.1)
    monkeypatch.setattr("sidecar.clickhouse.health.TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(history, "STEP_SECONDS", 0.3)
    monkeypatch.setattr(recount, "RETRY_SECONDS", 0)
    await database.create("t")
    sidecar = await start_sidecar(defaults=True, clickhouse={"url": proxy.url})
    await sidecar.ingest("t", numbered(1, "x"), wait=True)
    await eventually(lambda: sidecar.field("t", "dead_letters_counted_at"))
    await page.goto(sidecar.page_url)
    await expect(page.locator("#health")).to_have_text("healthy")

    proxy.hang()
    await sidecar.ingest("t", numbered(*range(2, 9)))
    await expect(page.locator("#health")).to_contain_text("ClickHouse is down; 1 table waiting")
    await expect(page.locator("#servers .message")).to_contain_text("did not answer")
    proxy.release()
    await expect(page.locator("#health")).to_have_text("healthy")
    await page.locator("#lanes .name").click()
    await page.reload()
    await expect(page.locator("#total-waiting")).to_have_text("0")
    await expect(page.locator("#chart .scale span")).to_have_text(["8", "4", "0"])
    await expect(page.locator("#chart .times span")).to_have_text([re.compile(r"\d:\d\d:\d\d")] * 3)
    await expect(page.locator("#chart figcaption")).to_contain_text("peak 7 rows")

    await proxy.stop()
    await sidecar.restart(server={"ops_listen": sidecar.ops_url.removeprefix("http://")})
    await expect(page.locator("#total-dead")).to_have_text("1 (old)")
    await expect(page.locator("#dlq-trouble")).to_contain_text("the store did not answer")
    await proxy.start()
    await expect(page.locator("#letters li")).to_have_count(1)
    await expect(page.locator("#dlq-trouble")).to_be_hidden()
    await expect(page.locator("#total-dead")).to_have_text("1")


async def test_lost_rows_and_a_stuck_table_show(page, start_sidecar, database, proxy, monkeypatch):
    """Above the healthy tables, with their remedies. An outage, in which all tables fail, hides no loss."""
    monkeypatch.setattr("sidecar.lanes.cursor._SECOND_LOOK_SECONDS", 0)
    monkeypatch.setattr(servers, "PROBE_SECONDS", 0.1)
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, batch={"stalled_after": "200ms"})
    well, stuck, lossy = [await database.create(name) for name in ("a", "b", "c_with_a_long_name" * 2)]
    for table in (well, lossy):
        await sidecar.ingest(table, numbered(1), wait=True)
    await order(sidecar, "pause", table=lossy)
    await sidecar.ingest(lossy, numbered(2, 3))
    await write_checkpoint(lane := lane_of(sidecar, lossy.partition(".")[2]))
    await lane.rows.delete([lane.cursor.value.seq + 1])
    await order(sidecar, "resume", table=lossy)
    proxy.hang(writes_rows)
    await sidecar.ingest(stuck, numbered(1))
    await eventually(lambda: sidecar.field(lossy, "loss"))
    await eventually(lambda: sidecar.field(stuck, "stuck"))

    await page.goto(sidecar.page_url)
    await expect(page.locator("#health")).to_have_text("1 table stalled; 1 table with lost rows")
    await expect(page.locator("#lanes .pill")).to_have_text(["lost", "stalled", "ok"])
    notes, acknowledge = page.locator("#lanes .notes"), f"`sidecar acknowledge {lossy}`"
    await expect(notes.first).to_contain_text(re.compile(f"2 in all.*{acknowledge}"))
    await expect(notes.nth(1)).to_contain_text(re.compile("an insert is under way.*system.processes"))
    assert await page.get_by_role("link").first.evaluate("name => name.getClientRects().length") == 1
    await page.get_by_role("link").first.click()
    await page.locator("#chart").click()
    await page.keyboard.press("Escape")
    await expect(page.locator("#lanes")).to_be_visible()

    await proxy.stop()
    for table in (well, lossy):
        await sidecar.ingest(table, numbered(4))
    await expect(page.locator("#health")).to_have_text(
        "ClickHouse is down; 3 tables failing; 1 table with lost rows"
    )
    await expect(notes.first).to_contain_text(acknowledge)
    for words, found in (("failing", [lossy, well, stuck]), ("lost", [lossy])):
        await page.get_by_label("Search tables").fill(words)
        await expect(page.locator("#lanes .name")).to_have_text(found)


async def test_a_late_reply_is_not_shown_under_another_table(page, start_sidecar, database):
    """The view says that it is loading meanwhile."""
    sidecar = await start_sidecar()
    for table in ("slow", "quick"):
        await database.create(table)
        await sidecar.ingest(table, numbered(1, f"{table} row"), wait=True)
    held = asyncio.Queue()
    await page.route(re.compile(r"/dlq\?.*slow"), held.put_nowait)
    await page.goto(sidecar.page_url)
    await page.get_by_role("link", name="slow").click()
    await expect(page.locator("#dlq-note")).to_have_text("Loading…")
    listing = await held.get()

    await page.go_back()
    await page.get_by_role("link", name="quick").click()
    await expect(page.locator(".row")).to_contain_text("quick row")
    async with page.expect_event("requestfinished", lambda request: request == listing.request):
        await listing.continue_()
    await sidecar.ingest("quick", numbered(2))
    await expect(page.locator("#total-delivered")).to_have_text("2")
    await expect(page.locator("main")).not_to_contain_text(re.compile("slow|Loading"))


async def test_parked_rows_count_as_waiting(page, start_sidecar, database, monkeypatch):
    """In the totals, the list and the chart, and they are no dead letters."""
    monkeypatch.setattr(history, "STEP_SECONDS", 0.1)
    await database.create("t")
    await database.break_table("t")
    sidecar = await start_sidecar(defaults=True, with_plugins={"park": ParkAtOnce})
    await sidecar.ingest("t", numbered(1, 2, 3))
    await eventually(lambda: sidecar.field("t", "parked_rows"), 3)
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)

    async def last_sample():
        tables = (await sidecar.ops("GET", "history")).json["tables"]
        return [(table["backlog_rows"][-1], table["parked_rows"][-1]) for table in tables]

    await eventually(last_sample, [(0, 3)])
    await page.goto(sidecar.page_url)
    await expect(page.locator(".totals dd")).to_have_text(
        ["3", "3 of them parked", re.compile(r"\d s"), "0", "0"]
    )
    await expect(page.locator("#lanes td.n")).to_have_text(["3", "–", re.compile(r"\d s"), "0", "0"])
    points = (await page.locator("#chart .line").last.get_attribute("points")).split()
    assert "100" not in {point.split(",")[1] for point in points[-2:]}


async def test_a_letter_can_be_found_read_and_linked(page, start_sidecar, database):
    """Its spaces are kept, a selection outlasts new letters, and Back undoes one step."""
    await database.create("t")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", numbered(1, *(f"x{n}" for n in range(30)), "a   b"), wait=True)
    await page.goto(sidecar.page_url)
    await page.locator("#lanes .name").click()
    await page.get_by_label("Search dead letters").press_sequentially("A   B")
    await expect(page.locator("#letters li")).to_have_count(1)
    await expect(page.locator("#groups strong")).to_have_text("1 row")
    await page.locator(".summary").click()
    message = page.locator("#letters .message")
    await message.click(click_count=3)
    selected = await page.evaluate("getSelection().toString()")
    assert "a   b" in selected

    await sidecar.ingest("t", numbered(2, "a   b   c"), wait=True)
    await expect(page.locator("#groups strong")).to_have_text("2 rows")
    assert await page.evaluate("getSelection().toString()") == selected

    opened = page.url
    await page.go_back()
    await expect(page.locator("pre")).to_have_count(0)
    await page.go_back()
    await expect(page.locator("#lanes .name")).to_be_focused()
    await page.goto(re.sub("&search=[^&]*", "", opened))  # the letter is not on the first page
    await page.reload()
    await expect(page.locator("pre")).to_contain_text("a   b")


async def test_a_retired_table_and_an_outage_on_a_phone(page, start_sidecar, database):
    """The view of a table that has gone says so. The banner covers nothing, and no order can be given."""
    name = await database.create("t")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", numbered(1), wait=True)
    await page.set_viewport_size({"width": 320, "height": 480})
    await page.clock.set_fixed_time(
        "2040-01-01T00:00:01Z"
    )  # to the browser, all has happened before midnight
    await page.goto(sidecar.page_url)
    await page.get_by_role("link", name=name).click()
    await page.route("**/status?*", lambda route: route.abort())
    await expect(page.get_by_role("button", name="Pause")).to_be_disabled()
    await page.locator("#title").evaluate("title => title.scrollIntoView()")
    banner, title = (
        await page.get_by_role("alert").bounding_box(),
        await page.locator("#title").bounding_box(),
    )
    assert banner["y"] + banner["height"] <= title["y"]
    assert not await page.evaluate(OFF_SCREEN)

    await page.unroute("**/status?*")
    await order(sidecar, "retire", table="t")
    await expect(page.locator("#table")).to_contain_text("it was retired")
    await expect(page.locator("#total-delivered")).to_have_count(0)


async def test_causes_are_replayed_by_keyboard_on_a_phone(page, start_sidecar, database):
    """Trouble comes first, nothing is off the screen, remedies can be copied, and the focus is kept."""

    async def tab_to(locator):
        for _ in range(20):
            await page.keyboard.press("Tab")
            if await locator.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {locator}")

    sidecar, paused = (
        await start_sidecar(),
        await database.create("z  with two spaces and a_very_long_name" * 2),
    )
    await database.create("a")
    await database.create("m", "n UInt8, s FixedString(1)")
    await sidecar.ingest("a", numbered(1), wait=True)
    await sidecar.ingest("m", [{"n": 1}, *[{"n": "x"}] * 3, *[{"s": "ab"}] * 2], wait=True)
    await send(sidecar, "INSERT INTO m (n, s) FORMAT TSV", b"\xff\tx\n")
    await eventually(lambda: sidecar.field("m", "dead_letters"), 6)
    await send(sidecar, "INSERT INTO a SELECT 2")
    await sidecar.post(await database.create("b"), numbered("x"))
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto(sidecar.page_url)
    await expect(page.locator("#unprotected")).to_contain_text(f"select{database.name}.a, last at")
    link = page.get_by_role("link", name=f"{database.name}.m")
    await tab_to(link)
    await sidecar.ingest(paused, numbered(1), wait=True)
    await sidecar.ops("POST", "pause", table=paused)
    await expect(page.locator("#lanes .pill")).to_have_text(["paused", "rejecting", "ok", "ok"])
    await expect(link).to_be_focused()
    await page.locator("#lanes .remedy").first.evaluate("node => getSelection().selectAllChildren(node)")
    copied = await page.evaluate("getSelection().toString()")
    assert shlex.split(copied.split("`")[1]) == ["sidecar", "resume", paused]

    await page.keyboard.press("Enter")
    await expect(page.locator("#title")).to_be_focused()
    await expect(page.locator("#groups strong")).to_have_text(["3 rows", "2 rows", "1 row"])
    await tab_to(page.get_by_role("link", name="Show 1 row"))
    await page.keyboard.press("Enter")
    await expect(page.locator("#letters li")).to_have_count(1)
    await tab_to(page.locator(".summary"))
    await page.keyboard.press("Enter")
    await expect(page.locator("pre")).to_contain_text(r"\xff")
    await expect(page.locator("#letters .notes")).to_contain_text(re.compile("`n`, `s`.*not text"))
    await expect(page.locator(".summary")).to_be_focused()
    assert not await page.evaluate(OFF_SCREEN)

    await database.query("ALTER TABLE m MODIFY COLUMN s FixedString(2)")
    await page.get_by_role("link", name="Show all groups").press("Enter")
    await page.get_by_role("button", name="Replay 2 rows").press("Enter")
    await expect(page.locator("#outcomes")).to_contain_text("2 delivered, 0 failed again")
    await expect(page.locator("#outcomes li")).to_be_in_viewport()
    await expect(page.locator("#groups strong")).to_have_text(["3 rows", "1 row"])
    await page.get_by_role("link", name="by sender").press("Enter")
    await expect(page.locator("#groups .name").first).to_contain_text("127.0.0.1")
    await page.keyboard.press("Escape")
    await expect(link).to_be_focused()
    await page.get_by_label("Search tables").fill("PAUSED")
    await expect(page.locator("#lanes .pill")).to_have_text(["paused"])
