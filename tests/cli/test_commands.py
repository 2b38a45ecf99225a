import json
import os
import re
import signal
import subprocess
import sys

import click
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.cli import main
from sidecar.cli.text import plain
from sidecar.testing import eventually
from tests.cli.support import Command, numbered
from tests.servers import closed_port
from tests.tools import ROOT


def test_loading_the_commands_loads_nothing_heavy():
    """`--help` and `status` start quickly, and `serve` never holds rich in memory."""
    script = "import sys, sidecar.cli; print(*sys.modules); import sidecar.cli.running; print(*sys.modules)"
    light, serving = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert not {"rich", "aiohttp", "nats", "structlog"} & set(light.split())
    assert "sidecar.cli.views" not in serving.split()


def test_the_manual_names_every_command_and_option():
    """docs/commands.md cannot fall behind the commands."""
    manual = (ROOT / "docs/commands.md").read_text()
    commands = main.commands | {f"dlq {name}": c for name, c in main.commands["dlq"].commands.items()}
    for name, command in commands.items():
        assert f"sidecar {name}" in manual
        for option in (p for p in command.params if isinstance(p, click.Option)):
            assert max(option.opts, key=len) in manual


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=())))
def test_no_text_can_steer_a_terminal(text):
    """Whatever is shown is printable, and printable text is shown as it is."""
    assert plain(text).isprintable()
    assert plain(text) == text or not text.isprintable()


async def test_status_shows_the_trouble_and_keeps_names_as_text(command, sidecar, database):
    """A failing table has its backlog, error and remedy; markup and escapes in its name do nothing."""
    name = "[red]x\x1b[2J:smile:"
    await database.create(name)
    await database.break_table(name, "too_many_parts")
    await sidecar.ingest(name, numbered(1, 2, 3))
    await eventually(lambda: sidecar.field(name, "state"), "backoff")
    out = (await command("status")).out
    assert re.search(r"\[red\]x\\x1b\[2J:smile: +backoff +3 .* failing for \d+s", out)
    assert "Code: 252" in out and "merges are behind" in out and "\x1b" not in out
    assert json.loads((await command("status", "--json")).out)["tables"][0]["backlog_rows"] == 3


async def test_watch_outlasts_the_sidecar_and_ends_at_ctrl_c(command, sidecar):
    """A restart of the sidecar does not end a watch, and Ctrl-C ends it quietly."""
    async with command.running("status", "--watch", "--json") as watch:
        assert json.loads(await watch.stdout.readline())["tables"] == []
        await sidecar.stop()
        while "error" not in json.loads(await watch.stdout.readline()):
            pass
        watch.send_signal(signal.SIGINT)
        assert (await watch.stderr.read(), await watch.wait()) == (b"", 130)


async def test_a_closed_pipe_is_no_error_worth_words(command):
    """`sidecar status | head -0` prints nothing."""
    reading, writing = os.pipe()
    os.close(reading)
    async with command.running("status", stdout=writing) as process:
        os.close(writing)
        assert await process.stderr.read() == b""


async def test_a_wrong_address_is_named(command, sidecar, nats_server):
    """Nothing listening, the ingest port, another protocol and no address at all each get a remedy."""
    with closed_port() as nowhere:
        assert "Connection refused. --ops" in (await command("status", "--ops", nowhere, status=1)).err
    for wrong in (sidecar.url, nats_server.url.replace("nats:", "http:")):
        assert "server.ops_listen" in (await command("plugins", "--ops", wrong, status=1)).err
    assert "http://HOST:PORT" in (await command("status", "--ops", "127.0.0.1:x", status=1)).err


async def test_the_token_comes_from_the_environment_or_a_file(start_sidecar, tmp_path):
    """A missing or wrong token says where to put the right one."""
    command = Command(tmp_path, await start_sidecar(server={"ops_token": "sésame"}))
    (file := tmp_path / "token").write_text("sésame\n")
    assert "needs a token" in (await command("plugins", env={"SIDECAR_OPS_TOKEN": ""}, status=1)).err
    assert "refused the token" in (await command("plugins", env={"SIDECAR_OPS_TOKEN": "x"}, status=1)).err
    assert "No such file" in (await command("plugins", "--token-file", tmp_path / "none", status=1)).err
    for env in ({"SIDECAR_OPS_TOKEN": "sésame"}, {"SIDECAR_OPS_TOKEN_FILE": str(file)}):
        assert "plugins" in json.loads((await command("plugins", "--json", env=env)).out)


async def test_reload_says_what_happened(start_sidecar, tmp_path):
    """A dry run changes nothing, and settings that are refused fail the command."""
    sidecar = await start_sidecar()
    command = Command(tmp_path, sidecar)
    sidecar.settings["batch"] = {"max_rows": 7}
    out = (await command("reload", "--dry-run")).out
    assert "batch.max_rows" in out and "would be adopted" in out
    assert sidecar.app.context.tenants.settings.batch.max_rows != 7
    assert "were adopted" in (await command("reload")).out
    assert sidecar.app.context.tenants.settings.batch.max_rows == 7
    sidecar.settings["batch"] = {"max_rowz": 7}
    assert "max_rowz" in (await command("reload", status=1)).out


async def test_pause_drain_resume_and_skip(command, sidecar, database):
    """`drain` fails while rows are held, with the remedy, and succeeds once they are delivered."""
    assert "is paused" in (await command("pause", "t")).out
    await sidecar.ingest("t", numbered(1))
    out = (await command("drain", "--timeout", "0", status=1)).out
    assert "not delivered yet" in out and "sidecar resume" in out
    await command("resume", "t")
    await command("drain")
    assert await database.column("t") == [1]
    assert "not stuck" in (await command("skip", "t", status=1)).err


async def test_check_gives_its_verdict_in_the_exit_status(command, database, tmp_path):
    """An error fails it, and a warning only under --strict; it runs alone or in a running sidecar."""
    await database.query("CREATE TABLE no_views (n UInt8) ENGINE = Null")
    (config := tmp_path / "sidecar.toml").write_text(
        f'server.data_dir = "{tmp_path}/data"\n'
        f'clickhouse = {{url = "{database.url}", database = "{database.name}"}}'
    )
    assert "stores nothing" in (await command("check", "--config", config)).out
    remote = ("check", "--ops", command.sidecar.ops_url)
    await command(*remote, "no_views", "--strict", status=1)
    assert not json.loads((await command(*remote, "t", "missing", "--json", status=1)).out)["ok"]
