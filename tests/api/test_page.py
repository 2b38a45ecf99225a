import pytest
from playwright.async_api import async_playwright, expect

from sidecar.testing import eventually
from tests.cli.support import numbered
from tests.servers import closed_port
from tests.tools import need

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
async def page():
    """Fails the test if a script raises or the page's policy is broken."""
    faults = []
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=need("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        page = await browser.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        await browser.close()
    assert not faults


async def test_tables_and_dead_letters_can_be_read_and_replayed(page, start_sidecar, database):
    """Names, errors and rows stay text, and nothing is loaded from anywhere else."""
    await database.create(MARKUP, "n UInt8")
    sidecar, requested = await start_sidecar(), []
    page.on("request", lambda request: requested.append(request.url))
    policy = (await page.goto(sidecar.ops_url)).headers["content-security-policy"]
    assert "frame-ancestors 'none'" in policy and "default-src 'none'" in policy and "unsafe" not in policy
    await expect(page.get_by_text("No table has taken rows yet.")).to_be_visible()

    await sidecar.ingest(MARKUP, numbered(1, MARKUP, *range(300, 330)), wait=True)
    await database.break_table(MARKUP)
    await sidecar.ingest(MARKUP, numbered(2, 3))
    await expect(page.locator("#lanes .name")).to_have_text(f"{database.name}.{MARKUP}")
    await expect(page.locator("#lanes .remedy")).to_contain_text(f"{MARKUP}` MODIFY SETTING")
    await expect(page.locator("#total-backlog")).to_have_text("2")
    points = (await page.locator("#chart .line").get_attribute("points")).split()
    assert points[0] == "0.00,100.0" and points[-1] == "100.00,0.0"

    await page.get_by_role("button", name="31").click()
    await page.get_by_role("button", name="Show more").click()
    await expect(page.locator("details")).to_have_count(31)
    await expect(page.locator("pre").first).to_contain_text(MARKUP)
    assert await page.locator("main img").count() == 0

    await database.heal(MARKUP)
    await database.query(f"ALTER TABLE {database.quoted(MARKUP)} MODIFY COLUMN n UInt16")
    await page.locator("summary").nth(1).click()
    await page.get_by_role("button", name="Replay", exact=True).click()
    await eventually(lambda: database.column(MARKUP), [1, 2, 3, 300])
    page.once("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Replay all").click()
    await eventually(lambda: database.column(MARKUP), [1, 2, 3, *range(300, 330)])
    await expect(page.locator("#total-dead")).to_have_text("1")
    assert all(url.startswith(sidecar.ops_url) for url in requested)


async def test_it_asks_for_the_token_and_says_what_is_away(page, start_sidecar):
    """It recovers by itself, and follows the system's dark mode."""
    sidecar = await start_sidecar(server={"ops_token": "sésame"})
    await page.goto(sidecar.ops_url)
    for token, outcome in (("wrong", "That token was refused."), ("sésame", "healthy")):
        await page.get_by_label("Ops token").fill(token)
        await page.get_by_role("button", name="Open").click()
        await expect(page.get_by_text(outcome)).to_be_visible()
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 25)")

    same_port, nats = {"ops_listen": sidecar.ops_url.removeprefix("http://")}, sidecar.settings["nats"]
    await sidecar.stop()
    await expect(page.get_by_role("alert")).to_contain_text("The sidecar is not answering")
    with closed_port() as nowhere:
        await sidecar.start(server=same_port, nats={"url": f"nats://{nowhere}"})
        await expect(page.locator("#health")).to_have_text("NATS is away")
        await sidecar.restart(nats=nats)
    await expect(page.get_by_role("alert")).to_be_hidden()
