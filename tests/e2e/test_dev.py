"""`sidecar dev`, as a user runs it."""

import asyncio
import re
import signal
import tarfile
from pathlib import Path

import pytest

from sidecar.testing import eventually
from tests.e2e.process import is_gone
from tests.embedded.support import ask, sql
from tests.tools import need

BROWSER = "Mozilla/5.0"
PAGES = [
    # A form or a script of another site, and of a sandboxed frame.
    ("POST", {"Origin": "https://example.org"}),
    ("POST", {"Origin": "null"}),
    ("GET", {"Origin": "https://example.org"}),
    # An image, a script or a link, in a recent browser and in an old one.
    ("GET", {"Sec-Fetch-Site": "cross-site"}),
    ("GET", {"Sec-Fetch-Site": "none", "User-Agent": BROWSER}),
    ("GET", {"User-Agent": BROWSER}),
    ("HEAD", {"User-Agent": BROWSER}),
    # A site whose name now resolves to loopback. Its script can set any header but Host and Origin.
    ("POST", {"Host": "example.org:8123", "Origin": "http://example.org:8123"}),
    ("GET", {"Host": "example.org:8123"}),
    ("GET", {"Host": "example.org:8123", "X-Forwarded-Host": "localhost:8123"}),
    ("GET", {"Host": "localhost.example.org:8123"}),
    ("GET", {"Host": "127.0.0.1.example.org:8123"}),
    ("GET", {"Host": "local:8123"}),
    ("GET", {"Host": "0.0.0.0:8123"}),
]


@pytest.fixture
def start_dev(new_process):
    """Returns the sidecar, and the URL of its ClickHouse."""

    async def start(clickhouse=(), **sections):
        clickhouse = {"database": "default", **dict(clickhouse)}
        sidecar = new_process(arguments=["dev"], base={}, clickhouse=clickhouse, **sections)
        await sidecar.start()
        await eventually(lambda: "Ctrl-C" in sidecar.output)
        return sidecar, re.search(r"curl '(\S+)' -d 'SELECT", sidecar.output)[1]

    return start


async def test_the_printed_lines_work(start_dev):
    """The curl lines that `sidecar dev` prints store a row and read it back. Ctrl-C ends it all."""
    need("curl")
    sidecar, _ = await start_dev()
    answers = []
    for line in re.findall(r"^ +(curl .*)$", sidecar.output, re.MULTILINE):
        curl = await asyncio.create_subprocess_shell(line, stdout=asyncio.subprocess.PIPE)
        answers.append((await curl.communicate())[0].decode())
    assert '"accepted":1' in answers[0]
    assert "hello" in answers[1]

    children = sidecar.descendants
    sidecar.process.signal(signal.SIGINT)
    assert await sidecar.process.wait() == 0
    assert len(children) >= 2
    await eventually(lambda: all(map(is_gone, children)))


async def test_no_web_page_reaches_the_users_files(start_dev, tmp_path):
    """A page runs no SQL, directly or through the sidecar, though a program's same statements do run."""
    sidecar, engine = await start_dev()
    private, planted = tmp_path / "private.txt", tmp_path / "planted.csv"
    private.write_text("hunter2")
    # Both work in a GET, and need no grant.
    read = f"SELECT file('{private}')"
    write = (
        "SELECT * FROM format(CSV, 'n UInt8', 'x') "
        f"SETTINGS input_format_allow_errors_num = 1, input_format_record_errors_file_path = '{planted}'"
    )
    for url in engine, sidecar.url:
        for method, headers in PAGES:
            for statement in read, write:
                reply = await ask(url, statement, method=method, headers=headers)
                assert (reply.status, b"hunter2" in reply.body) == (403, False), (url, method, headers)
    assert not planted.exists()

    for url in engine, sidecar.url:
        for host in "127.0.0.1", "localhost":
            assert await sql(url, read, method="GET", headers={"Host": f"{host}:8123"}) == "hunter2"
    await sql(engine, write, method="GET")
    assert planted.exists()


async def test_a_folder_of_the_first_release_opens(start_dev, tmp_path):
    """Its tables and its view are there, also for settings that hold the login of a real server."""
    with tarfile.open(Path(__file__).parent / "stored/dev-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    sidecar, engine = await start_dev(
        {"user": "writer", "password": "secret"}, server={"data_dir": str(tmp_path / "data")}
    )
    await sidecar.ingest("events", [{"name": "new"}], wait=True)
    assert await sql(engine, "SELECT name FROM events ORDER BY name") == "new\nold"
    assert await sql(engine, "SELECT name FROM shop.names") == "new"
