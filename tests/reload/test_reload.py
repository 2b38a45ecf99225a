import asyncio
import itertools

import aiohttp
import pytest
from msgspec import Struct

from sidecar.plugin import Secret, hookimpl
from sidecar.testing import eventually
from tests.servers import Login, engine_with

clickhouse_url = engine_with(app=Login("s3cret"))


def said(reply):
    return [(finding["severity"], finding["message"]) for finding in reply.json["findings"]]


def in_force(sidecar):
    return sidecar.app.context.tenants.settings


def reloads(sidecar, outcome):
    return sidecar.metric("sidecar_reloads_total", {"outcome": outcome})


async def takes(sidecar, key):
    return (await sidecar.post("t", [{"n": 1}], headers={"Authorization": f"Bearer {key}"})).status == 200


async def test_batching_changes_for_rows_that_wait(start_sidecar, database):
    """A dry run says so and does nothing; the reload does it; a third finds nothing left."""
    await database.create("t")
    sidecar = await start_sidecar(batch={"max_wait": "1h"})
    await sidecar.ingest("t", [{"n": 1}])
    changes = {"batch": {"max_wait": "1ms"}, "backoff": {"max": "1s"}}
    dry = await sidecar.reload(dry_run=True, **changes)
    assert (dry.status, dry.json["adopted"]) == (200, False)
    assert said(dry) == [("info", "would adopt: batch.max_wait, backoff.max")]
    assert (in_force(sidecar).batch.max_wait, await database.count("t")) == (3600, 0)
    assert said(await sidecar.reload(**changes)) == [("info", "adopted: batch.max_wait, backoff.max")]
    await eventually(lambda: database.count("t"), 1)
    assert said(await sidecar.reload()) == [("info", "nothing has changed")]


async def test_invalid_settings_change_nothing(start_sidecar):
    """Not even the valid ones beside them, and the reply names the fault."""
    sidecar = await start_sidecar(plugins={"enabled": ["parking"]})
    before = in_force(sidecar)
    for bad, words in [
        ({"backoff": {"maxx": "1s"}}, "did you mean max"),
        ({"dead_letters": {"max_bytes": "lots"}}, "is not a size"),
        ({"clickhouse": {"password_file": "/nonexistent/password"}}, "cannot read"),
        ({"plugins": {"enabled": ["zzz"]}}, "is not installed"),
        ({"plugins": {"parking": {"after": "soon"}}}, "plugins.parking.after"),
    ]:
        for dry_run in (True, False):
            reply = await sidecar.reload(dry_run=dry_run, queue={"max_bytes": "1MiB"}, **bad)
            ((severity, message),) = said(reply)
            assert (reply.status, reply.json["adopted"], severity) == (422, False, "error")
            assert words in message
    assert in_force(sidecar) is before
    assert await sidecar.metric("sidecar_budget_bytes", {"budget": "queue"}) == 10 << 30
    assert await reloads(sidecar, "rejected") == 5


async def test_what_needs_a_restart_is_not_claimed(start_sidecar, database):
    """It is named at every reload, while the rest of its section is adopted."""
    await database.create("t")
    sidecar = await start_sidecar()
    reply = await sidecar.reload(
        server={"name": "other", "max_body": "1KiB"}, nats={"namespace": "other", "password": "other"}
    )
    names = ("server.name", "nats.namespace", "nats.password")
    waiting = [("warning", f"{name} needs a restart: the running value stays") for name in names]
    assert said(reply) == [*waiting, ("info", "adopted: server.max_body")]
    assert said(await sidecar.reload()) == waiting
    assert (await sidecar.post("t", [{"n": 1}] * 500)).status == 413
    await sidecar.ingest("t", [{"n": 1}], wait=True)


async def test_credentials_change(start_sidecar, database, proxy):
    """The next insert logs in anew, and the reply names the setting but not its value."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    before = dict(proxy.requests[-1].headers)
    assert said(await sidecar.reload(clickhouse={"user": "app", "password": "s3cret"})) == [
        ("info", "adopted: clickhouse.user, clickhouse.password")
    ]
    await sidecar.ingest("t", [{"n": 2}], wait=True)
    after = proxy.requests[-1].headers
    assert after["Authorization"] == aiohttp.encode_basic_auth("app", "s3cret") != before["Authorization"]


async def test_tenants_come_and_go(start_sidecar, database):
    """A new one can write at once. One that is removed keeps its rows until it is back."""
    await database.create("t")
    sidecar = await start_sidecar(batch={"max_wait": "1h"})
    assert said(await sidecar.reload(tenants={"b": {"keys": ["k"]}})) == [("info", "adopted: tenants.b")]
    assert await takes(sidecar, "k")
    del sidecar.settings["tenants"]
    assert ("warning", "tenant b has rows waiting: they are kept until it is added again") in said(
        await sidecar.reload()
    )
    assert not await takes(sidecar, "k")
    await sidecar.reload(tenants={"b": {"keys": ["k"]}}, batch={"max_wait": "1ms"})
    await eventually(lambda: database.column("t"), [1])


async def test_a_change_of_the_file(start_sidecar, tmp_path):
    """An edit is adopted by itself. A broken one is rejected, and mending it is noticed."""
    (config := tmp_path / "sidecar.toml").write_text("")
    sidecar = await start_sidecar(config=config)
    config.write_text("[batch\n")
    await eventually(lambda: reloads(sidecar, "rejected"), 1)
    config.write_text("[batch]\nmax_rows = 7\n")
    await eventually(lambda: in_force(sidecar).batch.max_rows, 7)


async def test_a_secret_s_file(start_sidecar, database, tmp_path):
    """It is picked up though it comes after the settings that name it, and again when it changes."""
    await database.create("t")
    config, keys = tmp_path / "sidecar.toml", tmp_path / "keys"
    config.write_text('[tenants.default]\nkeys = ["first"]\n')
    sidecar = await start_sidecar(config=config)
    config.write_text(f'[tenants.default]\nkeys_file = "{keys}"\n')
    await eventually(lambda: reloads(sidecar, "rejected"), 1)
    for old, new in (("first", "second"), ("second", "third")):
        assert await takes(sidecar, old)
        keys.write_text(new)
        await eventually(lambda new=new: takes(sidecar, new))
        assert not await takes(sidecar, old)


async def test_a_kubernetes_volume(start_sidecar, tmp_path):
    """The kubelet swaps a link to a folder, and never touches the path that we were given."""

    def publish(rows):
        (tmp_path / f"..{rows}").mkdir()
        (tmp_path / f"..{rows}" / "sidecar.toml").write_text(f"[batch]\nmax_rows = {rows}\n")
        (tmp_path / "..data_tmp").symlink_to(f"..{rows}")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish(1)
    (tmp_path / "sidecar.toml").symlink_to("..data/sidecar.toml")
    sidecar = await start_sidecar(config=tmp_path / "sidecar.toml")
    for rows in (2, 3):
        publish(rows)
        await eventually(lambda: in_force(sidecar).batch.max_rows, rows)


@pytest.fixture
def tasks():
    return []


@pytest.fixture
def greeter(tasks):
    class Greeter:
        class Settings(Struct):
            word: Secret = Secret("hello")

        @hookimpl
        async def setup(self, host):
            word = host.settings.word.value
            assert word != "boom"

            async def work():
                tasks.append(f"start {word}")
                try:
                    await asyncio.Event().wait()
                finally:
                    tasks.append(f"stop {word}")

            host.counter("greetings", "A name that each setup takes again")
            host.spawn(work)

    return {"greeter": Greeter}


async def test_plugin_settings(start_sidecar, greeter, tasks):
    """Only a real change restarts a plugin: not a dry run, another section, or settings that break it."""
    sidecar = await start_sidecar(with_plugins=greeter)
    await sidecar.reload(batch={"max_rows": 7})
    await sidecar.reload(dry_run=True, plugins={"greeter": {"word": "dry"}})
    assert (await sidecar.reload(plugins={"greeter": {"word": "boom"}})).status == 422
    assert tasks == ["start hello"]
    reply = await sidecar.reload(plugins={"greeter": {"word": "hi"}})
    assert said(reply) == [("info", "adopted: plugin greeter is on, with its new settings")]
    assert ("info", "adopted: plugin greeter is off") in said(await sidecar.reload(plugins={"enabled": []}))
    assert tasks == ["start hello", "stop hello", "start hi", "stop hi"]


async def test_a_plugin_s_secret_file(start_sidecar, greeter, tasks, tmp_path):
    """It is watched like the sidecar's own."""
    (word := tmp_path / "word").write_text("one")
    await start_sidecar(with_plugins=greeter, plugins={"greeter": {"word_file": str(word)}})
    word.write_text("two")
    await eventually(lambda: tasks, ["start one", "stop one", "start two"])


async def test_no_request_is_dropped(start_sidecar, database):
    """Writers get only 200 while budgets, batching, logins and plugins change, and each row arrives once."""
    await database.create("t")
    sidecar = await start_sidecar(defaults=True)
    numbers, done = itertools.count(), asyncio.Event()

    async def write():
        while not done.is_set():
            await sidecar.ingest("t", [{"n": next(numbers)}])

    async with asyncio.TaskGroup() as writers:
        for _ in range(6):
            writers.create_task(write())
        for turn in range(8):
            reply = await sidecar.reload(
                queue={"max_bytes": f"{10 + 90 * (turn % 2)}MiB"},
                batch={"max_rows": 50 + turn},
                clickhouse={"timeout": f"{70 + turn}s"},
                plugins={"parking": {"after": f"{turn + 1}m"}, "alerts": {"window": f"{turn + 1}m"}},
            )
            assert {severity for severity, _ in said(reply)} == {"info"}
        done.set()
    sent = next(numbers)
    assert sent > 8
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)
    assert await database.column("t") == list(range(sent))
