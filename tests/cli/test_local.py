"""The token that a sidecar makes for itself, and how the commands find it and the sidecar."""

import json
import stat

from sidecar.testing import SidecarClient
from tests.certificates import issue
from tests.cli.support import Command


async def test_a_token_is_made_once_for_its_owner_alone(start_sidecar, tmp_path):
    """It outlives a restart, and gives way to a token in the settings only while there is one."""
    sidecar = await start_sidecar(server={"data_dir": str(tmp_path / "data")})
    file = tmp_path / "data/ops-token"
    made = file.read_text()
    assert (stat.S_IMODE(file.stat().st_mode), sidecar.ops_token) == (0o600, made)
    assert (await start_sidecar()).ops_token != made

    async def status_for(token):
        client = SidecarClient(ops_url=sidecar.ops_url)
        client.ops_token = token
        reply = await client.ops("GET", "dlq")
        await client.close()
        return reply.status

    await sidecar.restart()
    assert [await status_for(token) for token in ("", made)] == [401, 200]
    await sidecar.reload(server={"ops_token": "own"})
    assert [await status_for(token) for token in (made, "own")] == [401, 200]
    await sidecar.reload(server={"ops_token": ""})
    assert [await status_for(token) for token in ("", "own", made)] == [401, 401, 200]


async def test_a_folder_that_cannot_be_written_closes_only_the_ops_routes(start_sidecar, database, tmp_path):
    await database.create("t")
    (tmp_path / "file").touch()
    sidecar = await start_sidecar(server={"data_dir": str(tmp_path / "file/data")})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    assert (await sidecar.ops("GET", "status")).status == 401


async def test_the_commands_need_no_options_in_the_sidecars_folder(start_sidecar, database, tmp_path):
    """They find its ports, which are not the default ones, and trust its own certificate."""
    await database.create("t")
    issued = issue(tmp_path / "issued")
    tls = {"cert_file": str(issued.cert), "key_file": str(issued.key), "ops_tls": True}
    sidecar = await start_sidecar(server={"data_dir": str(tmp_path / "sidecar-data")} | tls)
    command = Command(tmp_path)
    await command("send", "t", "-", stdin=b'{"n": 1}')
    assert json.loads((await command("status", "--json")).out)["tables"][0]["delivered_total"] == 1
    assert (await command("page")).out == f"{sidecar.ops_url}/#token={sidecar.ops_token}\n"


async def test_the_commands_find_a_sidecar_by_its_settings_file(start_sidecar, tmp_path):
    """From another folder too, and although another section of the file has a mistake."""
    (tmp_path / "elsewhere").mkdir()
    sidecar = await start_sidecar(server={"data_dir": str(tmp_path / "data")})
    config = tmp_path / "sidecar.toml"
    address = sidecar.ops_url.removeprefix("http://")
    config.write_text(f'[server]\nops_listen = "{address}"\ndata_dir = "data"\n[batch]\nmax_wiat = 1\n')
    command = Command(tmp_path / "elsewhere")
    assert "plugins" in json.loads((await command("plugins", "--json", "--config", config)).out)


async def test_the_local_token_is_sent_to_no_other_sidecar(start_sidecar, tmp_path):
    local = await start_sidecar(server={"data_dir": str(tmp_path / "sidecar-data")})
    other = await start_sidecar(server={"ops_token": local.ops_token})
    command = Command(tmp_path)
    await command("plugins", "--ops", local.ops_url.replace("127.0.0.1", "localhost"))
    assert "needs a token" in (await command("plugins", "--ops", other.ops_url, status=1)).err
