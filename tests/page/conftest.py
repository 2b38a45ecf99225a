import pytest
from playwright.async_api import async_playwright, expect

from tests.tools import need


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
