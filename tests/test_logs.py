import json
import logging

import pytest
import structlog

from sidecar import logs
from sidecar.units import Secret
from tests.intake.support import logging_as

HOSTILE = "a\nforged line \x1b[2J"


async def test_json_is_one_object_a_line(capsys):
    """Ours and libraries' alike."""
    async with logging_as("json"):
        structlog.get_logger().info("ours", table=HOSTILE, password=Secret("hush"))
        logging.getLogger("library").warning("theirs %s", HOSTILE)
    ours, theirs = map(json.loads, capsys.readouterr().err.splitlines())
    assert (ours["table"], ours["password"]) == (HOSTILE, "***")
    assert (theirs["event"], theirs["level"]) == (f"theirs {HOSTILE}", "warning")


async def test_text_cannot_be_forged(capsys):
    """A user's text neither starts a line nor steers the terminal, also inside an exception."""
    async with logging_as("text"):
        structlog.get_logger().info(HOSTILE, table=HOSTILE, tables=[HOSTILE])
        structlog.get_logger().error("failed", exc_info=ValueError(HOSTILE))
    text = capsys.readouterr().err
    assert text.count("forged line") == 4
    assert "\x1b" not in text and "\nforged" not in text


@pytest.mark.parametrize("style", ["json", "text"])
async def test_tracebacks_show_no_variables(capsys, style):
    """They can hold secrets."""
    password = "hush"
    async with logging_as(style):
        try:
            raise ValueError(len(password))
        except ValueError:
            structlog.get_logger().exception("failed")
    text = capsys.readouterr().err
    assert "ValueError: 4" in text and "hush" not in text


def test_throttle():
    """Each complaint passes once in its time."""
    slow, quick = logs.Throttle(3600), logs.Throttle(0)
    assert [slow.allows(key) for key in "aba"] == [True, True, False]
    assert [quick.allows(key) for key in "aa"] == [True, True]
