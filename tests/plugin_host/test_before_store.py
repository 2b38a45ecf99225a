"""The hook that sees rows: what it is shown, what is stored, and that nothing gets round it."""

import asyncio
import csv
import gzip
import io
import json
import random
import threading
from decimal import Decimal

import pytest
from structlog.testing import capture_logs

from sidecar.plugin import RowsRefused, UserError, hookimpl
from sidecar.testing import eventually


def plugin(before_store, **hooks):
    hooks["before_store"] = before_store
    return type("Plugin", (), {name: staticmethod(hookimpl(hook)) for name, hook in hooks.items()})


@pytest.fixture
def start(start_sidecar, database):
    """Makes the table `t`, and starts a sidecar that shows its rows to these hooks, in this order."""

    async def start(*hooks, columns="n UInt64, s String", **sections):
        await database.create("t", columns)
        plugins = {f"p{number}": plugin(hook) for number, hook in enumerate(hooks)}
        tables = {"t": {"plugins": list(plugins)}} | sections.pop("tables", {})
        return await start_sidecar(with_plugins=dict(reversed(plugins.items())), tables=tables, **sections)

    return start


@pytest.fixture
def insert(database):
    async def insert(sidecar, statement, body, headers=None, url=None, **params):
        params = {"database": database.name, **({"query": statement} if statement else {}), **params}
        headers = {"X-Sidecar-Wait": "1", **(headers or {})}
        return await sidecar.request("POST", url or sidecar.url, params=params, data=body, headers=headers)

    return insert


async def hide(event):
    for row in event.rows:
        if "s" in row:
            row["s"] = "hidden"


async def copy(event):
    return [dict(row) for row in event.rows]


SENT = [
    ("FORMAT JSONEachRow", b'{"n":1,"s":"secret"}'),
    ("FORMAT JSONEachRow", b'[{"N":1,"\\u0053":"secret"}]'),
    ("(s, n) FORMAT JSONCompactEachRow", b'["secret",1]'),
    ("FORMAT JSONCompactEachRowWithNamesAndTypes", b'["s","n"]\n["String","UInt64"]\n["secret",1]'),
    ("FORMAT CSV", b"1,secret"),
    ("FORMAT CSV", b"s,n\r\nsecret,1\r\n"),
    ("(s, n) FORMAT CSV", b'"secret",1,\n'),
    ("SETTINGS format_csv_delimiter=';' FORMAT CSVWithNames", b"\xef\xbb\xbfS;n\nsecret;1\n"),
    ("SETTINGS input_format_with_names_use_header=0 FORMAT CSVWithNames", b"s,n\n1,secret\n"),
    ("FORMAT TabSeparated", b"1\tsecret\n"),
    ("SETTINGS input_format_tsv_crlf_end_of_line=1 FORMAT TSV", b"1\tsecret\r\n"),
    ("FORMAT TSVWithNamesAndTypes", b"s\tn\nString\tUInt64\nsecret\t1\n"),
]
DOCUMENTS = [
    b'{"n":1,"s":"secret"}',
    b'[{"n":1," S":"secret"}]',
    b"N,S\n1,secret\n",
    "s\tn\nsecret\t1".encode("utf-16"),
]


async def test_it_sees_every_format_on_both_entrances(start, database, insert):
    """Under the column's own name, however the key was spelt. A change in place needs no return."""
    sidecar = await start(hide)
    for clauses, body in SENT:
        assert (reply := await insert(sidecar, f"INSERT INTO t {clauses}", body)).status == 200, reply.body
    packed = gzip.compress(b"INSERT INTO t (n, s) FORMAT CSV\n1,secret\n")
    assert (await insert(sidecar, "", packed, {"Content-Encoding": "gzip"})).status == 200
    for body in DOCUMENTS:
        await sidecar.ingest("t", body, wait=True)
    count = len(SENT) + 1 + len(DOCUMENTS)
    assert await database.query("SELECT * FROM t") == [{"n": 1, "s": "hidden"}] * count


async def test_numbers_keep_their_digits(start, database, insert):
    """The hook gets ints and Decimals, and a String column gets each number as it was written."""
    seen = []
    sidecar = await start(lambda event: seen.extend(row["s"] for row in event.rows))
    numbers = [
        "1.10",
        "1e3",
        "-0",
        "-0.0",
        "0.1234567890123456789012345678901234567890",
        "9" * 77,
        "9" * 5000,
        "1E400",
    ]
    body = "".join(f'{{"n":{n},"s":{text}}}' for n, text in enumerate(numbers)).encode()
    await sidecar.ingest("t", body, wait=True)
    await insert(sidecar, "INSERT INTO t FORMAT JSONEachRow", body)
    assert await database.column("t", "s") == sorted(numbers * 2)
    assert seen == [Decimal(text) for text in numbers] * 2
    assert {type(value) is int or isinstance(value, Decimal) for value in seen} == {True}


def random_text(dice):
    return "".join(
        dice.choices(
            ["a", "é", '"', "'", "\\", "\\N", ",", "\t", "\n", "\r", " ", "\0", "😀"], k=dice.randrange(5)
        )
    )


@pytest.mark.parametrize("rewrites", [False, True], ids=["untouched", "rewritten"])
async def test_values_land_as_they_do_directly(start, database, insert, rewrites):
    """Seeded rows in ClickHouse's own spelling, whether the hook passes each cell on or makes it anew."""
    columns = "n UInt64, s String, o Nullable(String), a Array(String), d Decimal(38, 20), f Float64"

    async def remake(event):
        for row in event.rows:
            row |= {key: "".join(row[key]) for key in ("s", "o") if row[key] is not None}
            row["a"] = arrays[int(row["n"])]

    sidecar, dice = await start(remake if rewrites else copy, columns=columns), random.Random(7)
    await database.create("source", columns)
    arrays = [[random_text(dice) for _ in range(dice.randrange(3))] for _ in range(300)]
    rows = [
        {"n": n, "s": random_text(dice), "o": dice.choice([None, random_text(dice)]), "a": array}
        | {
            "d": f"{dice.getrandbits(50)}.{dice.getrandbits(60)}",
            "f": dice.random() * 10 ** dice.randint(-9, 30),
        }
        for n, array in enumerate(arrays)
    ]
    await insert(sidecar, "INSERT INTO source FORMAT JSONEachRow", json.dumps(rows), url=database.url)
    everything = "SELECT toString(tuple(*)) FROM {} ORDER BY n"
    for name in ("JSONEachRow", "JSONCompactEachRow", "CSV", "CSVWithNames", "TSV", "TSVWithNames"):
        body = (await insert(sidecar, f"SELECT * FROM source FORMAT {name}", b"", url=database.url)).body
        await database.create(name, columns)
        await insert(sidecar, f"INSERT INTO {name} FORMAT {name}", body, url=database.url)
        assert (reply := await insert(sidecar, f"INSERT INTO t FORMAT {name}", body)).status == 200, (
            reply.body
        )
        through = await database.query(everything.format("t"))
        assert len(through) == 300 and through == await database.query(everything.format(name)), name
        await database.query("TRUNCATE TABLE t")


async def test_cells_keep_their_meaning(start, database, insert):
    """An empty cell is the default, bytes need not be UTF-8, and /v1/ingest still reads cells as text."""
    sidecar = await start(copy, columns="n UInt64, s String DEFAULT 'none', a Array(UInt8), d Float64")
    await insert(sidecar, "INSERT INTO t (n, s) FORMAT CSV", b'1,\n2,""\n3,\xff\n')
    csv.writer(text := io.StringIO(), delimiter=";").writerows([["n", "a", "d"], [4, "[1,2]", "1,5"]])
    await sidecar.ingest("t", text.getvalue().encode(), wait=True)
    assert await database.column("t", "toString((n, hex(s), a, d))") == [
        "(1,'6E6F6E65',[],0)",
        "(2,'',[],0)",
        "(3,'FF',[],0)",
        "(4,'6E6F6E65',[1,2],1.5)",
    ]


async def test_plugins_run_in_the_tables_order_and_only_for_it(start, database, insert):
    """A key that one adds is stored though the statement does not list it. Removed rows are counted."""
    events = []

    def first(event):
        events.append(event)
        return [row | {"s": "first"} for row in event.rows if int(row["n"]) != 0]

    async def second(event):
        return [row | {"s": row["s"] + ", second"} for row in event.rows]

    sidecar = await start(first, second)
    await database.create("other")
    await sidecar.ingest("other", [{"n": 0}], wait=True)
    assert await sidecar.ingest("t", [{"n": 0}], wait=True) == {
        "accepted": 0,
        "dead_lettered": 0,
        "errors": [],
    }
    assert (await insert(sidecar, "INSERT INTO t FORMAT CSV", b"0,x")).status == 200
    await insert(sidecar, "INSERT INTO t (n) FORMAT JSONEachRow", b'{"n":0}{"n":1,"s":"unlisted"}')
    await insert(sidecar, "INSERT INTO t (n) FORMAT TSV", b"2")
    assert await database.query("SELECT * FROM t ORDER BY n") == [
        {"n": n, "s": "first, second"} for n in (1, 2)
    ]
    assert {(e.tenant, e.table, e.columns[1].name) for e in events} == {
        ("default", f"{database.name}.t", "s")
    }
    assert await sidecar.metric("sidecar_rows_removed_total", {"plugin": "p0"}) == 3


async def test_a_misspelt_key_of_a_plugin_is_not_skipped(start, insert):
    """ClickHouse would drop its value with an OK."""
    sidecar = await start(lambda event: [{"n": row["n"], "typo": row["s"]} for row in event.rows])
    reply = await insert(sidecar, "INSERT INTO t FORMAT JSONEachRow", b'{"n":1,"s":"x"}')
    assert reply.status == 400 and b"typo" in reply.body


async def test_dead_letters_hold_its_rows_and_a_replay_does_not_run_it(start, database):
    """It runs before the check. An idempotent retry is known though the hook never gives the same twice."""
    calls = []

    async def number(event):
        calls.append(event)
        return [{"n": row["n"], "s": f"call {len(calls)}"} for row in event.rows]

    sidecar = await start(number, columns="n UInt8, s String")
    rows, key = [{"n": 1, "password": "secret"}, {"n": 300, "password": "secret"}], {"Idempotency-Key": "k"}
    await sidecar.ingest("t", rows, headers=key, wait=True)
    assert (await sidecar.post("t", rows, headers=key)).headers["Idempotent-Replayed"]
    [letter] = await sidecar.dead_letters()
    assert letter["payload"] == '{"n":300,"s":"call 1"}\n'
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt16")
    await sidecar.ops("POST", "dlq/replay")
    await eventually(lambda: database.column("t", "s"), ["call 1", "call 1"])
    assert len(calls) == 2


async def test_a_pattern_guards_its_tables_too(start, database, insert):
    """An insert into one of them is not passed through unseen. Any other table's is."""
    sidecar = await start(hide, tables={"day_*": {"plugins": ["p0"]}})
    for table, status in (("day_1", 400), ("night_1", 200)):
        await database.create(table, "n UInt64, s String")
        assert (await insert(sidecar, f"INSERT INTO {table} SELECT 1, 'secret'", b"")).status == status


async def test_what_it_cannot_be_shown_is_refused(start, database, insert, proxy):
    """Each with a remedy, and none reaches ClickHouse. Another table's are passed through as before."""
    sidecar = await start(hide, clickhouse={"url": proxy.url}, server={"max_body": "4KiB"})
    await database.create("other", "n UInt64, s String")
    row, usual = b'{"n":1,"s":"secret"}', "INSERT INTO t FORMAT JSONEachRow"
    await insert(sidecar, "", b"SET max_threads = 1", session_id="altered")
    for statement, body, options, remedy in [
        ("INSERT INTO t VALUES", b"(1, 'secret')", {}, "send JSONEachRow"),
        ("INSERT INTO t FORMAT TSKV", b"n=1\ts=secret\n", {}, "send JSONEachRow"),
        ("", b"INSERT INTO t SELECT 1, 'secret'", {}, "with its rows as"),
        ("", b"WITH a AS (SELECT 1, 'secret') INSERT INTO t SELECT * FROM a", {}, "with its rows as"),
        ("INSERT INTO t (* EXCEPT n) FORMAT JSONEachRow", row, {}, "name each column"),
        (
            "INSERT INTO t FORMAT CSV",
            b"x\n1,secret\n",
            {"input_format_csv_skip_first_lines": "1"},
            "usual settings",
        ),
        ("INSERT INTO t FORMAT CSV", b"1,secret,more\n", {}, "3 values for 2"),
        ("INSERT INTO t (nope) FORMAT CSV", b"secret\n", {}, "check its table"),
        (usual, row, {"input_format_allow_errors_num": "1"}, "leave out the settings"),
        (usual, row, {"session_id": "altered"}, "outside a session"),
        (usual, row, {"user": "stranger", "password": "x"}, "clickhouse.logins"),
        (usual, row * 300, {}, "fewer rows"),
        (usual, row[:-1], {}, "malformed"),
        (usual, b'{"s":"secret","S":"secret"}', {}, "a column twice"),
        (usual, b'{"s":"secret","s":"secret"}', {}, "same key twice"),
        (usual, b'{"s":"secret\xff"}', {}, "not UTF-8"),
        (usual, b'{"s":"secret","n":1e99999999999999999999}', {}, "huge"),
        ("", usual.encode() + row, {"headers": {"Content-Encoding": "snappy"}}, "some tables"),
        (usual, row, {"headers": {"Content-Type": "multipart/form-data; boundary=x"}}, "with its rows as"),
    ]:
        before = len(proxy.requests)
        reply = await insert(sidecar, statement, body, **options)
        assert reply.status == 400 and remedy in reply.body.decode(), (statement, body, reply.body)
        assert not [
            sent
            for sent in proxy.requests[before:]
            if b"secret" in sent.text or (sent.body_length == len(body) and b"SELECT" not in sent.text)
        ]
    assert (await sidecar.post("t", row + b'\n{"s":"secret",}')).status == 400
    assert (await database.count("t"), await sidecar.dead_letters()) == (0, [])
    for statement in (
        b"INSERT INTO other SELECT 1, 'x'",
        b"WITH 1 AS insert SELECT * FROM t",
        b"SELECT * FROM t",
        b"BEGIN",
    ):
        assert b"ingest-sidecar" not in (await insert(sidecar, "", statement)).body
    assert await database.count("other") == 1


def raises(event):
    raise ValueError(event.rows[0]["s"])


@pytest.mark.parametrize(
    "hook",
    [
        raises,
        lambda event: event.rows[0],
        lambda event: [{"s": {event.rows[0]["s"]}}],
        lambda event: [{1: 2}],
    ],
)
async def test_a_failure_refuses_the_request_and_quotes_no_row(start, database, insert, hook):
    """Whether the hook raises or gives something that cannot be stored."""
    sidecar = await start(hook)
    with capture_logs() as logs:
        ours = await sidecar.post("t", [{"s": "secret"}])
        theirs = await insert(sidecar, "INSERT INTO t FORMAT JSONEachRow", b'{"s":"secret"}')
    assert (ours.status, theirs.status, ours.json["maybe_stored"]) == (503, 503, False)
    assert "plugin p0 failed in before_store" in ours.json["error"]
    [line] = [line for line in logs if line["event"] == "a plugin failed"]
    assert "secret" not in repr((logs, ours.body, theirs.body)) and not line["exc_info"]
    assert await sidecar.status("t") == {}


async def test_a_plugin_can_blame_the_request(start):
    """The client gets 400, so that it does not try again, and no failure is counted."""

    def refuse(event):
        raise RowsRefused("send a user_id")

    sidecar = await start(refuse)
    reply = await sidecar.post("t", [{"n": 1}])
    assert (reply.status, reply.json["error"]) == (400, "send a user_id")
    assert await sidecar.metric("sidecar_plugin_failures_total") == 0


async def test_a_hook_that_hangs_holds_up_only_its_table(start, database):
    """Another table of the same plugin goes on, when the first has used up its threads and its memory."""
    released, waiting = threading.Event(), []

    def hang(event):
        if event.table.endswith(".t"):
            waiting.append(event)
            released.wait()

    await database.create("other")
    server = {"max_body": "512KiB", "intake_memory": "1MiB"}
    sidecar = await start(hang, tables={"other": {"plugins": ["p0"]}}, server=server)
    try:
        hung = [asyncio.create_task(sidecar.post("t", [{"n": 1}])) for _ in range(17)]
        await eventually(lambda: len(waiting), 17)
        large = [asyncio.create_task(sidecar.post("t", [{"n": 1, "s": "x" * 400_000}])) for _ in range(2)]
        (refused,), pending = await asyncio.wait(large, return_when=asyncio.FIRST_COMPLETED)
        assert b"server.intake_memory" in refused.result().body
        hung += pending
        await sidecar.ingest("other", [{"n": 1}], wait=True)
        await sidecar.reload(plugins={"hook_timeout": "100ms"})
        late = await sidecar.post("t", [{"n": 2}])
        assert late.status == 503 and b"behind with earlier requests" in late.body
    finally:
        released.set()
    assert {reply.status for reply in await asyncio.gather(*hung)} == {200}
    await eventually(lambda: database.column("t"), [1] * 18)


async def test_a_plugin_that_is_off_lets_nothing_through(start_sidecar, database):
    """Its `setup` has crashed."""
    await database.create("t")
    broken = plugin(hide, setup=lambda host: 1 / 0)
    sidecar = await start_sidecar(with_plugins={"p": broken}, tables={"t": {"plugins": ["p"]}})
    reply = await sidecar.post("t", [{"n": 1}])
    assert reply.status == 503 and "plugin p is not running" in reply.json["error"]


async def test_rows_wait_for_a_reload_to_finish(start_sidecar, database):
    """So they cannot meet an instance that knows nothing of their table."""
    setups, go_on = [], asyncio.Event()

    class Plugin:
        @hookimpl
        async def setup(self, host):
            setups.append(host)
            if len(setups) == 3:  # after the start, and the reload's trial
                await go_on.wait()
            self.tables = [table.name for table in host.tables]

        @hookimpl
        async def before_store(self, event):
            return [{"n": len(self.tables)}]

    await database.create("t")
    sidecar = await start_sidecar(with_plugins={"p": Plugin})
    reloading = asyncio.create_task(sidecar.reload(tables={"t": {"plugins": ["p"]}}))
    await eventually(lambda: len(setups), 3)
    sending = asyncio.create_task(sidecar.ingest("t", [{"n": 7}], wait=True))
    await eventually(lambda: sidecar.app.context.in_hand)
    go_on.set()
    await asyncio.gather(reloading, sending)
    assert await database.column("t") == [1]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"tables": {"t": {"plugins": ["transfrom"]}}}, "did you mean transform"),
        ({"tables": {"t": {"plugins": ["parking"]}}, "defaults": True}, "parking has no before_store"),
        (
            {"tables": {"t": {"plugins": ["transform"]}}, "plugins": {"disabled": ["transform"]}},
            "is disabled",
        ),
        ({"tables": {"t": {"plugins": ["transform"], "buffer": False}}}, "would bypass"),
        ({"tables": {"t": {"plugins": ["transform"] * 2}}}, "name it once"),
        ({"plugins": {"transform": {"tables": {"t": {"drop": ["s"]}}}}}, "would see no rows"),
    ],
)
async def test_settings_that_would_let_rows_by_stop_the_start(start_sidecar, sections, message):
    """With the remedy."""
    with pytest.raises(UserError, match=message):
        await start_sidecar(**sections)


async def test_a_row_with_too_many_values_is_refused(start, monkeypatch):
    """Since each becomes a Python object, however deep it lies. Commas in a text are no values."""
    monkeypatch.setattr("sidecar.plugin_host.pieces.MAX_VALUES", 6000)
    sidecar = await start(hide)
    await sidecar.ingest("t", [{"n": 1, "s": "," * 7000}])
    reply = await sidecar.post("t", [{"n": 1, "s": [[0.5] * 70] * 100}])
    assert reply.status == 400 and "over 6,000 values" in reply.json["error"]


async def test_a_large_request_is_shown_in_pieces_and_stored_all_or_none(start, database):
    calls = []

    def refuse_the_last(event):
        calls.append(len(event.rows))
        if event.rows[-1]["n"] == 59_999:
            raise RowsRefused("not this one")

    sidecar = await start(refuse_the_last)
    assert (await sidecar.post("t", ({"n": n, "s": ""} for n in range(60_000)))).status == 400
    assert len(calls) > 1 and sum(calls) == 60_000
    await sidecar.ingest("t", ({"n": n, "s": ""} for n in range(59_999)), wait=True)
    assert await database.column("t") == list(range(59_999))


async def test_hooks_that_hang_in_the_default_threads_hold_up_no_other_table(start, database):
    """`asyncio.to_thread` has few threads, and the sidecar's own work does not need them."""
    released, waiting = threading.Event(), []

    async def hang(event):
        waiting.append(event)
        await asyncio.to_thread(released.wait)

    await database.create("other", "n UInt64, s String")
    sidecar = await start(hang)
    try:
        hung = [asyncio.create_task(sidecar.post("t", [{"n": 1}])) for _ in range(33)]
        await eventually(lambda: len(waiting), 33)
        await sidecar.ingest("other", [{"n": 1, "s": "x" * 2**21}], wait=True)
    finally:
        released.set()
    await asyncio.gather(*hung)
