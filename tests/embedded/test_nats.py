import asyncio
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import nats
import pytest
from structlog.testing import capture_logs

from sidecar.embedded import child
from sidecar.embedded.nats import EmbeddedNats
from sidecar.model import UserError
from sidecar.testing import eventually
from tests import disks
from tests.embedded.support import group_members
from tests.servers import running


async def ignore(error):
    pass


@asynccontextmanager
async def jetstream(server):
    client = await nats.connect(
        server.url,
        user=server.user,
        password=server.password,
        reconnect_time_wait=0.02,
        max_reconnect_attempts=-1,
        pending_size=0,
        error_cb=ignore,
    )
    try:
        yield client.jetstream(timeout=5)
    finally:
        with suppress(OSError):
            await client.close()


async def publish(js, stream, payload):
    """The sequence that was acknowledged, or None."""
    with suppress(nats.errors.Error, OSError):
        return (await js.publish(stream, payload, timeout=0.2)).seq


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


async def test_private_and_durable(tmp_path):
    """It syncs every write, takes 8 MB messages and any reservation, and shows its password nowhere."""
    with capture_logs() as logs:
        async with running(EmbeddedNats(tmp_path / "odd 'name\" $x")) as server, jetstream(server) as js:
            await js.add_stream(name="s", max_bytes=2 * shutil.disk_usage(tmp_path).total)
            await js.publish("s", bytes(8_000_000))
            with pytest.raises(nats.errors.Error, match="Authorization"):
                await nats.connect(server.url, allow_reconnect=False, error_cb=ignore)
            command = await asyncio.to_thread(
                subprocess.check_output, ["ps", "-ww", "-p", str(server.pid), "-o", "args="]
            )
    config = next(tmp_path.glob("*/nats.conf")).read_text()
    assert b"nats-server --config" in command
    assert "sync_interval: always" in config
    assert server.password not in f"{command}{logs}{config}{server.url}"
    assert ["authentication error" in entry["message"] for entry in logs] == [True]


async def test_restarted_when_killed(tmp_path):
    """A client's own reconnection is enough to find its messages again, and stop leaves no process."""
    pids = []
    async with running(EmbeddedNats(tmp_path)) as server, jetstream(server) as js:
        await js.add_stream(name="s")
        for n in range(3):
            sequence = await eventually(lambda: publish(js, "s", b"kept"))
            assert sequence > n
            assert (await js.get_msg("s", 1)).data == b"kept"
            pids.append(server.pid)
            os.kill(server.pid, signal.SIGKILL)
            await eventually(lambda: server.pid not in pids)
        pids.append(server.pid)
    await eventually(lambda: not any(map(group_members, pids)))


async def test_restart_outlasts_a_failure_to_start(tmp_path):
    """While the server cannot come back the reason is logged, and it comes back when it can."""
    async with running(EmbeddedNats(tmp_path)) as server:
        first = server.pid
        with capture_logs() as logs:
            (tmp_path / "jetstream").rename(tmp_path / "away")
            (tmp_path / "jetstream").touch()
            os.kill(first, signal.SIGKILL)
            await eventually(lambda: any("not a directory" in entry.get("error", "") for entry in logs))
        (tmp_path / "jetstream").unlink()
        await eventually(lambda: server.pid != first)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
async def test_restarted_when_the_store_wedges(tmp_path):
    """After one failed write a stream refuses all others, so the server is replaced."""
    async with running(EmbeddedNats(tmp_path)) as server, jetstream(server) as js:
        await js.add_stream(name="s")
        await js.publish("s", b"before")
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        assert await publish(js, "s", bytes(10_000)) is None
        await eventually(lambda: publish(js, "s", bytes(10_000)))
        assert (await js.get_msg("s", 1)).data == b"before"


@pytest.fixture
def small_disk(tmp_path):
    with disks.small_disk(tmp_path, "2m"):
        yield tmp_path


async def test_full_disk(small_disk):
    """On a full disk it starts and serves every acknowledged message; given room, it takes writes again."""
    generator, kept = random.Random(1), {}
    filler = small_disk / "filler"
    filler.write_bytes(bytes(1 << 20))
    async with running(EmbeddedNats(small_disk / "nats")) as server, jetstream(server) as js:
        for name in "ab":
            await js.add_stream(name=name, max_bytes=50 << 30)
        while sequence := await publish(
            js, name := generator.choice("ab"), data := generator.randbytes(70_000)
        ):
            kept[name, sequence] = data
    with suppress(OSError):
        (small_disk / "rest").write_bytes(bytes(1 << 20))
    assert shutil.disk_usage(small_disk).free == 0
    async with running(EmbeddedNats(small_disk / "nats")) as server, jetstream(server) as js:
        assert len(kept) > 5
        assert {key: (await js.get_msg(*key)).data for key in kept} == kept
        assert await publish(js, "a", data) is None
        filler.unlink()
        for name in "ab":
            await eventually(lambda name=name: publish(js, name, data))
        assert {key: (await js.get_msg(*key)).data for key in kept} == kept


OWNER = """
import asyncio, pathlib, signal, sys
from sidecar.embedded.data_dir import lock_data_dir
from sidecar.embedded.nats import EmbeddedNats

async def main(folder):
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, lambda: print("signalled", flush=True))
    with lock_data_dir(folder):
        server = EmbeddedNats(folder / "nats")
        await server.start()
        print(server.pid, flush=True)
        await asyncio.Event().wait()

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


async def test_lives_exactly_as_long_as_its_owner(tmp_path):
    """Signals to the owner's group pass it by; the owner's kill -9 ends it, even when frozen."""
    owner = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, tmp_path, stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        pid = int(await owner.stdout.readline())
        for number in signal.SIGINT, signal.SIGTERM:
            os.killpg(owner.pid, number)
            assert await owner.stdout.readline() == b"signalled\n"
        assert os.getsid(pid) == pid
        os.kill(pid, signal.SIGSTOP)
    finally:
        owner.kill()
    async with running(EmbeddedNats(tmp_path / "nats")):
        await eventually(lambda: not group_members(pid))
    await owner.wait()


async def test_one_server_to_a_store(tmp_path, monkeypatch):
    """A second server waits for the first to go, and is refused if it stays."""
    async with running(EmbeddedNats(tmp_path)) as first:
        with monkeypatch.context() as patch:
            patch.setattr(child, "LOCK_SECONDS", 0)
            with pytest.raises(UserError, match="another nats-server is using"):
                await EmbeddedNats(tmp_path).start()
        second = EmbeddedNats(tmp_path)
        starting = asyncio.create_task(second.start())
        await first.stop()
        await starting
        assert second.pid
        await second.stop()


async def test_cancelled_start_leaves_nothing(tmp_path):
    """A start that is given up takes its process with it."""
    binary = script(
        tmp_path / "slow", '[ "$1" = --version ] && exec echo nats-server: v2.15.1\necho $$ >pid; sleep 99'
    )
    starting = asyncio.create_task(EmbeddedNats(tmp_path, binary=binary).start())
    pid = int(await eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    starting.cancel()
    await asyncio.wait([starting])
    await eventually(lambda: not group_members(pid))


async def test_start_failure_quotes_the_server(tmp_path):
    """The error holds the server's own reason."""
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="already in use"):
        await EmbeddedNats(tmp_path, port=taken.getsockname()[1]).start()


@pytest.mark.parametrize(
    ("says", "error"), [("nats-server: v2.9.10", "2.9.10 is too old"), ("hello", "is not a nats-server")]
)
async def test_unsafe_binary_never_opens_the_store(tmp_path, monkeypatch, says, error):
    """A binary on PATH comes before the package's, and a wrong one is asked only for its version."""
    script(tmp_path / "nats-server", f'echo "$@" >>{tmp_path}/calls; echo {says}')
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=error):
        await EmbeddedNats(tmp_path / "store").start()
    assert (tmp_path / "calls").read_text() == "--version\n"


async def test_finding_the_binary(tmp_path, monkeypatch):
    """The package's binary needs no activated environment; with none at all the error names the extra."""
    monkeypatch.setenv("PATH", str(tmp_path))
    async with running(EmbeddedNats(tmp_path)) as server:
        assert server.pid
    with pytest.raises(UserError, match=r"nats\.binary is 'absent'"):
        await EmbeddedNats(tmp_path, binary="absent").start()
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(UserError, match="`embedded` extra"):
        await EmbeddedNats(tmp_path).start()
