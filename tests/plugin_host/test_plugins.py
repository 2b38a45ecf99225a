import asyncio
import contextlib
import threading
from importlib.metadata import version

import pytest

from sidecar.model import UserError
from sidecar.plugin import (
    Allow,
    ClickHouse,
    ClickHouseError,
    Defer,
    Host,
    Keep,
    Kind,
    Park,
    Refuse,
    Selection,
    hookimpl,
)
from sidecar.testing import eventually


def plugin(**hooks):
    """A plugin of these functions, each of which takes its hook's one argument."""
    return type("Plugin", (), {name: staticmethod(hookimpl(hook)) for name, hook in hooks.items()})


def failures(sidecar, **labels):
    return sidecar.metric("sidecar_plugin_failures_total", labels)


async def listed(sidecar):
    return {entry["name"]: entry for entry in (await sidecar.ops("GET", "plugins")).json["plugins"]}


@pytest.fixture(params=["raises", "raises async", "hangs", "hangs async"])
def faulty(request):
    released = threading.Event()

    def raises(event):
        raise RuntimeError("oops")

    async def raises_async(event):
        raise RuntimeError("oops")

    def hangs(event):
        released.wait()

    async def hangs_async(event):
        await asyncio.Event().wait()

    yield locals()[request.param.replace(" ", "_")]
    released.set()


async def test_a_faulty_plugin_costs_only_itself(start_sidecar, database, faulty):
    """Each of its hooks is counted as failing, while another plugin parks and every row is delivered."""
    hooks = ("on_insert_error", "on_backoff_open", "on_dead_letter", "before_resize")

    async def park(event):
        return Park

    await database.create("t")
    await database.break_table("t")
    sidecar = await start_sidecar(
        with_plugins={"bad": plugin(**dict.fromkeys(hooks, faulty)), "good": plugin(on_backoff_open=park)},
        plugins={"hook_timeout": "200ms"},
    )
    await sidecar.ingest("t", [{"n": 1}, {"n": 2}])
    await eventually(lambda: sidecar.field("t", "dead_letters"), 2)
    (finding,) = (await sidecar.reload(queue={"max_bytes": "1GiB"})).json["findings"]
    assert finding["message"].startswith("deferred: queue.max_bytes")
    assert "plugin bad failed in before_resize" in finding["message"]
    for hook in hooks:
        await eventually(lambda hook=hook: failures(sidecar, plugin="bad", hook=hook))
    await database.heal("t")
    await eventually(lambda: database.column("t"), [1, 2])


async def test_events_describe_the_failure(start_sidecar, database):
    """Observers learn the table, the code and the attempt, and which other tables share the fault."""
    errors, backoffs = [], []
    watcher = plugin(
        on_insert_error=lambda event: errors.append(event),
        on_backoff_open=lambda event: backoffs.append(event),
    )
    sidecar = await start_sidecar(with_plugins={"watcher": watcher})
    names = [await database.create(table) for table in "tu"]
    for table in "tu":
        await database.break_table(table, "too_many_parts")
        await sidecar.ingest(table, [{"n": 1}, {"n": 2}])
    await eventually(lambda: any(e.table == names[0] and e.other_tables == (names[1],) for e in backoffs))
    first = (await eventually(lambda: [event for event in errors if event.table == names[0]]))[0]
    assert (first.tenant, first.code, first.kind, first.attempt, first.rows) == (
        "default",
        252,
        Kind.TABLE,
        1,
        2,
    )
    assert {(event.scope, event.code) for event in backoffs} == {("table", 252)}


async def test_a_slow_observer_misses_events(start_sidecar, database):
    """A thousand wait for it, and the rest are counted."""

    async def hangs(event):
        await asyncio.Event().wait()

    sidecar = await start_sidecar(with_plugins={"slow": plugin(on_insert_error=hangs)})
    for _ in range(1200):
        sidecar.app.context.plugins.insert_error(None)
    assert await sidecar.metric("sidecar_plugin_events_dropped_total", {"plugin": "slow"}) == 200


async def test_the_strictest_verdict_wins(start_sidecar):
    """Refuse, Keep, Defer, Allow, in that order; nonsense counts as Defer."""
    answers = {}
    sidecar = await start_sidecar(
        with_plugins={name: plugin(before_resize=lambda event, name=name: answers[name]) for name in "ab"}
    )
    for a, b, words in [
        (None, Allow(), "would adopt"),
        (Defer("busy"), Allow(), "would defer: .*(a: busy)"),
        (Defer(), Keep(), "would ignore: .*(b)"),
        (Refuse("no"), Keep(), "refused: .*(a: no)"),
        (Allow(), True, "would defer: .*it returned bool"),
    ]:
        answers.update(a=a, b=b)
        (finding,) = (await sidecar.reload(dry_run=True, queue={"max_bytes": "1GiB"})).json["findings"]
        assert all(part in finding["message"] for part in words.split(".*")), finding


async def test_a_failing_setup_leaves_the_rest_running(start_sidecar, database):
    """The list says why it is off. It blocks no reload, and each reload tries it again."""
    healthy = []
    await database.create("t")
    sidecar = await start_sidecar(with_plugins={"bad": plugin(setup=lambda host: healthy[0])})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    entry = (await listed(sidecar))["bad"]
    assert (entry["enabled"], entry["hooks"]) == (False, ["setup"]) and "IndexError" in entry["error"]
    assert "plugin bad is on" not in (await sidecar.reload(dry_run=True)).body.decode()
    reply = await sidecar.reload(batch={"max_rows": 5})
    assert reply.json["adopted"] and "it is off" in reply.body.decode()
    healthy.append(True)
    await sidecar.reload()
    entry = (await listed(sidecar))["bad"]
    assert (entry["enabled"], entry["error"]) == (True, None)


async def test_installed_plugins_are_listed(start_sidecar):
    """On or off, with their version and hooks."""
    plugins = await listed(await start_sidecar(plugins={"enabled": ["parking"]}))
    assert plugins["parking"].items() >= {"version": version("ingest-sidecar"), "enabled": True}.items()
    assert plugins["reload-guard"].items() >= {"enabled": False, "hooks": ["before_resize", "setup"]}.items()


def store(**hooks):
    return plugin(setup=lambda host: host.add_store(object()), **hooks)


def refuses(host):
    raise UserError("set the region")


async def idle():
    pass


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ({name: store(on_dead_letter=lambda event: None) for name in "ab"}, "a and b both add a store"),
        ({"a": store()}, "must implement on_dead_letter"),
        ({"a": plugin(setup=refuses)}, "plugin a failed in setup: set the region"),
        ({"a": plugin(setup=lambda host: host.spawn(idle()))}, r"remove the \(\)"),
        ({"a": plugin(on_dead_leter=lambda event: None)}, "did you mean on_dead_letter"),
    ],
)
async def test_what_stops_a_start_also_rejects_a_reload(start_sidecar, plugins, message):
    """The same message either way, and the reload enables nothing."""
    with pytest.raises(UserError, match=message) as caught:
        await start_sidecar(with_plugins=plugins)
    sidecar = await start_sidecar(with_plugins=plugins, plugins={"disabled": [*plugins, "dlq-clickhouse"]})
    reply = await sidecar.reload(plugins={"disabled": ["dlq-clickhouse"]})
    assert reply.status == 422 and str(caught.value) in reply.json["findings"][0]["message"]
    assert not (await listed(sidecar))["a"]["enabled"]


async def test_a_task_is_started_again_until_it_returns(start_sidecar):
    """Whether it raises, exits or is cancelled from within."""
    faults, runs = [ValueError, SystemExit, asyncio.CancelledError], []

    async def work():
        runs.append(len(faults))
        if faults:
            raise faults.pop()

    sidecar = await start_sidecar(with_plugins={"p": plugin(setup=lambda host: host.spawn(work))})
    await eventually(lambda: runs, [3, 2, 1, 0])
    assert await failures(sidecar, plugin="p", hook="task") == 3


async def test_a_plugin_that_will_not_stop_is_left_behind(start_sidecar):
    """Its closers still run, latest first, and its metrics go."""
    released, started, closed = asyncio.Event(), asyncio.Event(), []

    async def stubborn():
        started.set()
        while not released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await released.wait()

    async def setup(host):
        host.gauge("mine", "A gauge").set(7)
        host.spawn(stubborn)
        for name in "ab":

            async def close(name=name):
                closed.append(name)
                raise OSError

            host.on_stop(close)

    sidecar = await start_sidecar(with_plugins={"p": plugin(setup=setup)}, plugins={"hook_timeout": "500ms"})
    await started.wait()
    assert await sidecar.metric("sidecar_mine") == 7
    assert (await sidecar.reload(plugins={"enabled": []})).json["adopted"]
    released.set()
    assert (closed, await sidecar.metric("sidecar_mine")) == (["b", "a"], 0)
    assert await failures(sidecar, plugin="p", hook="stop") == 3


async def test_a_singleton_runs_once_and_moves(start_sidecar):
    """Two sidecars never run it together, and the survivor goes on from what was remembered."""
    active, crowd, recalled, stayed, members = [], [], [], [], {}

    async def is_member(name):
        await members[name].look()
        return members[name].me.id in members[name].alive

    def named(name):
        async def setup(host):
            async def work():
                active.append(name)
                crowd.append(len(active))
                try:
                    before = await host.recall()
                    await host.remember({"by": name})
                    recalled.append((name, before))
                    await asyncio.Event().wait()
                finally:
                    stayed.append(bool(await is_member(name)))
                    active.remove(name)

            host.spawn(work, singleton=True)

        return {"p": plugin(setup=setup)}

    sidecars = {}
    for name in "ab":
        sidecars[name] = await start_sidecar(with_plugins=named(name))
        members[name] = sidecars[name].app.context.namespace.members
    await eventually(lambda: all(len(each.alive) == 2 for each in members.values()))
    (leader,) = await eventually(lambda: recalled and active == [recalled[-1][0]] and list(active))
    await sidecars.pop(leader).stop()
    (survivor,) = sidecars
    await eventually(lambda: recalled[-1], (survivor, {"by": leader}))
    assert set(crowd) == {1}
    assert set(stayed) == {True}  # once it has left, another may start at any moment


async def test_the_host_lends_clickhouse_and_status(start_sidecar, database):
    """A plugin works under the tenant's login, and sees its lanes."""
    hosts = []
    name = await database.create("t")
    sidecar = await start_sidecar(with_plugins={"p": plugin(setup=lambda host: hosts.append(host))})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    (host,) = hosts
    clickhouse = host.clickhouse("default")
    await clickhouse.insert(f"INSERT INTO {name} FORMAT TSV", b"2\n", {})
    assert await clickhouse.query(f"SELECT toString(sum(n)) AS total FROM {name}") == [{"total": "3"}]
    assert [(lane.table, lane.delivered_total) for lane in await host.status()] == [(name, 1)]
    with pytest.raises(UserError, match="no tenant other"):
        host.clickhouse("other")


async def test_a_host_has_only_what_the_protocol_names(start_sidecar):
    """So a plugin cannot come to rely on the sidecar's insides by accident."""
    hosts = []
    await start_sidecar(with_plugins={"p": plugin(setup=lambda host: hosts.append(host))})

    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    assert public(hosts[0]) == public(Host)
    assert public(hosts[0].clickhouse("default")) == public(ClickHouse)


async def test_a_plugin_can_mend_a_table_and_bring_its_rows_back(start_sidecar, database):
    """It pauses delivery, alters the table, sees the new columns, replays what it chooses, and resumes."""
    hosts = []
    table = await database.create("t", "n UInt8")
    sidecar = await start_sidecar(with_plugins={"p": plugin(setup=lambda host: hosts.append(host))})
    await sidecar.ingest("t", [{"n": 1}, {"n": 300}, {"n": 301}], wait=True)
    [host], (first, _) = hosts, await sidecar.dead_letters()
    assert await host.pause("default", "t") and await sidecar.field("t", "state") == "paused"
    await host.clickhouse("default").query(f"ALTER TABLE {table} MODIFY COLUMN n UInt16")
    assert [(column.name, column.type) for column in await host.columns("default", table)] == [
        ("n", "UInt16")
    ]
    assert await host.replay(Selection(tenant="default", table="t", ids=frozenset([first["id"]]))) == {
        table: 1
    }
    await sidecar.ingest("t", [{"n": 2}])
    assert not await host.flush("default", "t", 0)
    assert await host.resume("default", table) and await host.flush("default", "t")
    assert 2 in await database.column("t")
    await eventually(lambda: database.column("t"), [1, 2, 300])
    with pytest.raises(ClickHouseError, match="nope"):
        await host.columns("default", "nope")


async def test_a_dry_run_gives_no_orders(start_sidecar, database):
    """Not even if `setup` tries."""

    async def setup(host):
        await host.pause("default", "t")

    await database.create("t")
    sidecar = await start_sidecar(with_plugins={"p": plugin(setup=setup)}, plugins={"disabled": ["p"]})
    reply = await sidecar.reload(dry_run=True, plugins={"disabled": []})
    assert "give orders from a task" in reply.json["findings"][0]["message"]
    assert await sidecar.status("t") == {}
