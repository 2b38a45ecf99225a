import bz2
import gzip
import lzma
import re

import lz4.frame
import pytest

from sidecar.cli.bookmark import Bookmark, SendProgress
from sidecar.cli.flags import with_flags
from sidecar.cli.remote import JsonReply
from sidecar.cli.upload import FileSender
from sidecar.formats.compression import compress, decompress
from sidecar.model import UserError
from sidecar.testing import Proxy, eventually
from tests.cli.support import Command
from tests.servers import closed_port

SMALL = ("--piece-size", "100")
"""Ten of the rows that `lines` makes."""


def lines(numbers):
    return b"".join(b'{"n":%3d}\n' % n for n in numbers)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "rows.ndjson").write_bytes(lines(range(50)))
    return path


@pytest.fixture
async def between(sidecar):
    """Stands between the command and the sidecar."""
    proxy = Proxy(sidecar.url)
    await proxy.start()
    yield proxy
    await proxy.stop()


async def delivered(sidecar, database):
    assert (await sidecar.ops("POST", "drain", timeout=60)).json["drained"]
    return await database.column("t")


async def test_identical_pieces_and_a_second_send_are_all_stored(command, sidecar, database, file):
    """Only a retry is taken for a repeat."""
    file.write_bytes(lines([7] * 30))
    for _ in range(2):
        assert (await command("send", "t", file, *SMALL)).out == "Sent 30 rows to t.\n"
    assert await delivered(sidecar, database) == [7] * 60


async def test_a_spreadsheet_is_read_under_its_options(command, database, tmp_path):
    """The options reach every piece, but for the charset; invalid rows have their number in the file."""
    await database.create("sales", "day Date, name String")
    days = ["03/04/2026"] * 20
    days[16] = "31/02/2026"
    text = "Sales\r\nDay;Name\r\n" + "".join(f"{day};Zoë\r\n" for day in days)
    (file := tmp_path / "sales.csv.gz").write_bytes(gzip.compress(text.encode("cp1252")))
    options = ("--charset", "windows-1252", "--date-order", "dmy")
    ran = await command("send", "sales", file, *SMALL, *options, status=3)
    assert re.findall(r"row (\d+):", ran.err) == ["17"] and "dead letters: 1 row" in ran.out
    await eventually(lambda: database.column("sales", "concat(toString(day), name)"), ["2026-04-03Zoë"] * 19)


async def test_times_that_lose_digits_are_stored_with_one_warning(command, database, tmp_path):
    """Or refused, if that is asked for."""
    await database.create("clock", "at DateTime('UTC')")
    (file := tmp_path / "clock.json").write_text('{"at":"2026-12-31T23:59:59.999Z"}\n' * 9)
    await command("send", "clock", file, "--no-truncate-times", status=1)
    assert (await command("send", "clock", file, *SMALL)).err.count("dropped from at") == 1
    await eventually(lambda: database.column("clock", "toString(at)"), ["2026-12-31 23:59:59"] * 9)


async def test_a_send_killed_with_a_piece_in_doubt_stores_each_row_once(
    command, sidecar, database, file, between
):
    """It retries a lost reply, resumes after kill -9, and refuses a file whose sent part has changed."""
    send = ("send", "t", file, *SMALL, "--url", between.url)
    between.lose_replies(10_000, when=lambda exchange: sum(r.method == "POST" for r in between.requests) > 2)
    async with command.running(*send) as process:
        await eventually(lambda: between.lost >= 2)
        assert "just now" in (await command(*send, status=1)).err
        process.kill()
    between.lose_replies(0)
    for changed in ([99, *range(1, 50)], [*range(25), 99, *range(26, 50)], range(20)):
        file.write_bytes(lines(changed))
        assert "has changed" in (await command(*send, status=1)).err
    file.write_bytes(lines(range(60)))
    ran = await command(*send)
    assert "Resuming after row 20" in ran.err and "Sent 60 rows" in ran.out
    assert await delivered(sidecar, database) == list(range(60))


async def test_a_piece_with_no_valid_row_stops_the_send_until_it_is_mended(command, sidecar, database, file):
    """The rows are named, and the same command goes on from them, but not as another tenant."""
    file.write_bytes(lines([*range(10), *[-1] * 10, *range(20, 30)]))
    err = (await command("send", "t", file, *SMALL, status=1)).err
    assert "row 11:" in err and "rows 11 to 20: no row is valid" in err and "Stopped after row 10" in err
    file.write_bytes(lines(range(30)))
    assert "--new-key" in (await command("send", "t", file, env={"SIDECAR_KEY": "other"}, status=1)).err
    await command("send", "t", file, *SMALL)
    assert await delivered(sidecar, database) == list(range(30))


async def test_such_a_piece_can_be_set_aside(command, sidecar, database, file, tmp_path):
    """Its rows are in a file, and the exit status and the summary say so."""
    file.write_bytes(lines([*range(10), *[-1] * 10, *range(20, 30)]))
    ran = await command("send", "t", file, *SMALL, "--set-aside", tmp_path / "aside", status=3)
    assert "Sent 20 rows" in ran.out and "not stored: 10 rows" in ran.out
    assert [path.read_bytes() for path in (tmp_path / "aside").iterdir()] == [lines([-1] * 10)]
    assert await delivered(sidecar, database) == [*range(10), *range(20, 30)]


async def test_rows_that_clickhouse_refuses_are_named_and_counted(command, database, file):
    """By their number in the file, whatever was invalid before them. The rest have landed when it ends."""
    await database.create("even", "n UInt16, CONSTRAINT c CHECK n != 14 AND n != 25")
    file.write_bytes(lines([*range(11), -1, *range(12, 30)]))
    ran = await command("send", "even", file, *SMALL, status=3)
    assert re.findall(r"row (\d+):", ran.err) == ["12", "15", "26"]
    assert "Sent 27 rows" in ran.out and "Refused by ClickHouse, and kept as dead letters: 2 rows" in ran.out
    assert len(await database.column("even")) == 27


async def test_rows_that_are_only_stored_are_not_called_sent(command, sidecar, database, file):
    """They are safe, so the status is 0, and they land later."""
    await sidecar.ops("POST", "pause", table="t")
    out = (await command("send", "t", file, *SMALL, "--wait", "200ms")).out
    assert "not yet seen in t: 50 rows" in out and "Sent" not in out
    await sidecar.ops("POST", "resume", table="t")
    assert await delivered(sidecar, database) == list(range(50))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"// exported\n" + b'{"n":1,"s":"a"}\n' * 3, "line 1 (// exported)"),
        (b"\n\nn\ts\n" + b'1\t"a\nb"\n\n' * 30 + b"1\tC:\\new\n", "line 94 has a backslash"),
    ],
    ids=["header", "later piece"],
)
async def test_a_fault_is_named_by_its_line_in_the_file(command, file, content, said):
    """Also one that only the sidecar finds, in a piece that has other lines than the file."""
    file.write_bytes(content)
    assert said in (await command("send", "t", file, *SMALL, "--ignore-unknown", status=1)).err


async def test_a_full_buffer_is_waited_out(start_sidecar, database, tmp_path):
    """503s cost time and no rows. The key picks the tenant."""
    await database.create("t")
    tenant = {"keys": ["secret"], "queue": {"max_bytes": "4KiB"}}
    sidecar = await start_sidecar(tenants={"acme": tenant})
    await sidecar.ops("POST", "pause", table="t", tenant="acme")
    (file := tmp_path / "rows").write_bytes(lines(range(300)))
    command = Command(tmp_path, sidecar)
    assert "SIDECAR_KEY" in (await command("send", "t", file, "--tenant", "acme", status=1)).err
    async with command.running("send", "t", file, *SMALL, env={"SIDECAR_KEY": "secret"}) as process:
        assert b"buffer is full" in await process.stderr.readline()
        await sidecar.ops("POST", "resume", table="t", tenant="acme")
        assert await process.wait() == 0
    assert await delivered(sidecar, database) == list(range(300))


async def test_mistakes_are_named_and_leave_no_progress(command, sidecar, file, tmp_path):
    """A wrong table, port or header stops the send at its first piece."""
    assert "no table" in (await command("send", "tt", file, status=1)).err
    assert "server.listen" in (await command("send", "t", file, "--url", sidecar.ops_url, status=1)).err
    with closed_port() as nowhere:
        assert (
            "gave up"
            in (await command("send", "t", file, "--url", nowhere, "--patience", "0s", status=1)).err
        )
    file.write_bytes(b"x,y\n" + b"1,2\n" * 100)
    assert "header" in (await command("send", "t", file, *SMALL, "--set-aside", tmp_path, status=1)).err
    assert not list((tmp_path / "state/ingest-sidecar").iterdir())


class Taker:
    """Accepts every piece."""

    def __init__(self):
        self.url, self.taken = "", b""

    def request(self, method, path, query, body, headers):
        self.taken += decompress(body)
        return JsonReply(200, {"accepted": 1, "dead_lettered": 0})


@pytest.mark.parametrize(
    ("suffix", "pack"),
    {
        "gz": gzip.compress,
        "zst": compress,
        "lz4": lz4.frame.compress,
        "bz2": bz2.compress,
        "xz": lzma.compress,
    }.items(),
)
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix, pack):
    """Every member is sent, and a file that is cut short or is not what its name says is an error."""
    path, rows, taker = tmp_path / f"rows.{suffix}", lines(range(500)), Taker()

    def send(content):
        path.write_bytes(content)
        FileSender(taker, "t", "", {}, Bookmark(SendProgress(1000)), 0, None).run(path)

    send(pack(rows) * 2)
    assert taker.taken == rows * 2
    for broken in (pack(rows)[:-20], rows):
        with pytest.raises(UserError, match="cannot read"):
            send(broken)


@pytest.mark.parametrize(
    ("column", "content", "flags"),
    [
        ("Date", b"v\n03/04/2026\n", "--date-order dmy"),
        ("DateTime", b'{"v":20000}', "--epoch days"),
        ("Date", b'{"v":"2026-01-02 03:04:05"}', "--truncate-times"),
        ("DateTime", b'{"v":"2026-01-02 03:04:05.5"}', "--truncate-times"),
        ("Float64", b'v\n"1,234"\n', "--decimal comma"),
        ("String", b"n\tv\n1\ta\\tb\n", "--backslash text"),
        ("String", b'{"v":"caf\xe9"}', "--charset windows-1252"),
        ("String", b'{"v":"a","zzz":1}', "--ignore-unknown"),
    ],
)
async def test_a_remedy_names_a_flag(command, database, tmp_path, column, content, flags):
    """It names no URL parameter, and the flag that it suggests mends the send."""
    await database.create("flags", f"n UInt8, v {column}")
    (file := tmp_path / "rows").write_bytes(content)
    async with command.running("send", "flags", file) as send:
        advice = (await send.communicate())[1].decode()
    assert flags in advice and not re.search(r"\w=\w", advice), advice
    assert not (await command("send", "flags", file, "--restart", *flags.split())).err


def test_a_value_that_looks_like_a_parameter_is_kept():
    """Only the remedy changes."""
    message = '"a?epoch=1" is no time: give its unit with epoch=s'
    assert with_flags(message) == '"a?epoch=1" is no time: give its unit with --epoch s'
