import base64
import json
import re

import pytest

from sidecar.cli import export
from sidecar.model import UserError
from sidecar.testing import eventually
from tests.cli.support import numbered

BAD = b'{"n":70000}\n{"n":"[red]\xc2\x9b2J"}\n'


async def spoil(sidecar, table="t", rows=BAD):
    """Sends a good row and these bad ones."""
    before = len(await sidecar.dead_letters())
    added = (await sidecar.ingest(table, b'{"n":1}\n' + rows, wait=True))["dead_lettered"]

    async def count():
        return len(await sidecar.dead_letters())

    await eventually(count, before + added)


async def test_letters_can_be_counted_listed_and_shown(command, sidecar):
    """Filters narrow them, a cut list says so, and a row's text stays text."""
    await spoil(sidecar)
    assert json.loads((await command("dlq", "stats", "--json", "--since", "1h")).out)["total"] == 2
    assert "No dead letter" in (await command("dlq", "stats", "--until", "2020-01-01T00:00+02:00")).out
    cut = await command("dlq", "list", "--limit", "1", "--json", "--reason", "invalid", "--table", "t")
    assert json.loads(cut.out)["payload"] == '{"n":70000}\n' and "There are more" in cut.err
    second = (await sidecar.dead_letters())[1]["id"]
    for arguments in (("list", "--id", second), ("show", second)):
        out = (await command("dlq", *arguments)).out
        assert second in out and r'{"n":"[red]\x9b2J"}' in out and "70000" not in out
    assert "no dead letter nope" in (await command("dlq", "show", "nope", status=1)).err
    assert "an age like 2h" in (await command("dlq", "list", "--since", "yesterday", status=2)).err


async def test_exported_rows_can_be_mended_and_sent_again(command, sidecar, database, tmp_path):
    """The export is the rows' exact bytes, and two tables are never mixed."""
    await database.create("u", "n UInt16")
    await spoil(sidecar)
    await spoil(sidecar, "u")
    mixed = await command("dlq", "export", status=1)
    assert not mixed.raw and "differ in table" in mixed.err
    await command("dlq", "export", "--split", tmp_path / "split")
    assert [file.read_bytes() for file in (tmp_path / "split").iterdir()] == [BAD, BAD]
    assert (await command("dlq", "export", "--table", "t")).raw == BAD
    await command("send", "t", "-", stdin=BAD.replace(b"70000", b"7").replace(b"[red]\xc2\x9b2J", b"8"))
    await eventually(lambda: database.column("t"), [1, 7, 8])


def letter(payload, **changes):
    shape = {"table": "d.t", "format": "CSVWithNames", "columns": "", "header": "a,b\n", "settings": {}}
    exact = {"payload": "?", "payload_base64": base64.b64encode(payload).decode()}
    return shape | exact | {"id": payload.hex(), "rows": 1, "in_doubt": False} | changes


def test_an_export_has_one_header_and_bytes_that_are_not_text(tmp_path, capsys):
    """Rows that may be in their table already are pointed out."""
    export.to_file([letter(b"1,\xff\n"), letter(b"2,x\n", in_doubt=True)], tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b"a,b\n1,\xff\n2,x\n"
    assert "1 row may be in the table already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("both", "second"),
    [
        ({}, {"header": "b,a\n"}),
        ({}, {"columns": "(b, a)"}),
        ({}, {"settings": {"format_csv_delimiter": ";"}}),
        ({}, {"format": "TSVWithNames"}),
        ({"format": "Parquet", "header": ""}, {}),
    ],
)
def test_rows_that_would_be_misread_together_get_a_file_each(tmp_path, both, second):
    """One file is refused with nothing written, and --split keeps them apart."""
    letters = [letter(b"1,2\n", **both), letter(b"3,4\n", **both | second)]
    with pytest.raises(UserError, match="--split"):
        export.to_file(letters, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    export.to_folder(letters, tmp_path / "split")
    assert len(list((tmp_path / "split").iterdir())) == 2


async def test_replay_follows_the_rows_back(command, sidecar, database):
    """A dry run replays nothing; a real one returns when its letters are gone."""
    await spoil(sidecar, rows=b'{"n":70000}\n{"n":70001}\n')
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt32")
    assert "2 rows would be replayed" in (await command("dlq", "replay", "--dry-run")).out
    assert len(await sidecar.dead_letters()) == 2
    assert "Replayed 2 rows" in (await command("dlq", "replay")).out
    assert not await sidecar.dead_letters()
    await eventually(lambda: database.column("t"), [1, 70000, 70001])


async def test_purge_deletes_only_what_it_asked_about(command, sidecar):
    """No answer deletes nothing, and a letter that arrives while the question is open stays."""
    await spoil(sidecar)
    assert "--yes" in (await command("dlq", "purge", status=1)).err
    async with command.running("dlq", "purge") as purge:
        question = (await purge.stdout.readuntil(b"for good?")).decode()
        assert re.search(r"\.t +invalid, wrong value, n +2\nDelete 2 rows of \w+\.t for good", question)
        await spoil(sidecar, rows=json.dumps(numbered(-1)[0]).encode())
        assert b"Deleted 2 rows" in (await purge.communicate(b"y\n"))[0]
    assert "Deleted 1 row." in (await command("dlq", "purge", "--yes")).out
    assert not await sidecar.dead_letters()


async def test_export_joins_json_from_both_entrances(command, sidecar, database):
    """Their settings always differ. Where a setting does matter, the refusal names it."""

    async def insert(name, body, **settings):
        query = {"query": f"INSERT INTO {database.name}.t FORMAT {name}", **settings}
        await sidecar.request("POST", sidecar.url, params=query, data=body, headers={"X-Sidecar-Wait": "1"})

    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}], wait=True)
    await insert("JSONEachRow", b'{"n":"y"}')
    assert (await command("dlq", "export")).raw == b'{"n":"x"}\n{"n":"y"}\n'
    await sidecar.ops("POST", "dlq/purge", all=True)
    await insert("CSV", b"x\n")
    await insert("CSV", b"y\n", format_csv_delimiter=";")
    assert "differ in format_csv_delimiter" in (await command("dlq", "export", status=1)).err
