import hmac
import re
import time
import tomllib
from decimal import Decimal
from pathlib import Path

import pytest
from sidecar_transform import Settings
from sidecar_transform.rules import Transformer

from sidecar.plugin import BeforeStore, RowsRefused, UserError
from sidecar.testing import eventually, read_settings

KEY = "0123456789abcdef"


def hashed(text):
    return hmac.new(KEY.encode(), text.encode(), "sha256").hexdigest()


def apply(rules, *rows):
    settings = read_settings(Settings, "transform", {"hash_key": KEY, "tables": {"t": rules}})
    event = BeforeStore(tenant="default", table="db.t", received_at=1.5, columns=(), rows=list(rows))
    return Transformer(settings.tables["t"], settings.hash_key).apply(event)


@pytest.mark.parametrize(
    ("rules", "row", "result"),
    [
        ({"drop": ["api_key"]}, {"n": 1, "api_key": 1, "API Key": 2, "api-key": 3}, {"n": 1}),
        ({"drop": ["u.mail"]}, {"u.mail": 1, "U": {"Mail": 2, "id": 3}}, {"U": {"id": 3}}),
        ({"drop": ["u.mail"]}, {"u": [{"mail": 1}, None], "um": 2}, {"u": [{}, None], "um": 2}),
        ({"drop": ["u"]}, {"u.mail": 1, "user": 2}, {"user": 2}),
        ({"rename": {"a": "b", "b": "a"}}, {"A": 1, "b": 2}, {"b": 1, "a": 2}),
        ({"rename": {"mail": "email"}, "mask": ["email"]}, {"mail": "a@b"}, {"email": "***"}),
        ({"mask": {"a": 4, "b": 4}}, {"a": 4111111111111234, "b": "1234567"}, {"a": "***1234", "b": "***"}),
        ({"mask": ["a"]}, {"a": [None, "", "x", {"k": 1}]}, {"a": [None, "", "***", {"k": "***"}]}),
        ({"hash": ["a", "b"]}, {"a": 42, "b": "42"}, {"a": hashed("42"), "b": hashed("42")}),
        ({"hash": ["a", "b"]}, {"a": Decimal("1.10"), "b": True}, {"a": hashed("1.10"), "b": hashed("true")}),
        ({"set": {"env": "prod"}, "stamp": "at"}, {"ENV": "x", "At": 0}, {"env": "prod", "at": "1"}),
    ],
)
def test_rules(rules, row, result):
    """A name finds its field however that is spelt or nested, and nothing else."""
    assert apply(rules, row) == [result]


def test_rows_that_meet_a_whole_condition_are_dropped():
    """Values are compared as text, so JSON and CSV agree. A missing field meets nothing."""
    conditions = [{"level": "debug"}, {"status": [200, 304], "http.path": {"matches": "^/health"}}]
    kept = [{"level": "debugging"}, {"status": 200}, {"status": 500, "http": {"path": "/health"}}, {}]
    dropped = [{"Level": "debug"}, {"status": "304", "http.path": "/healthz"}]
    assert apply({"drop_rows": conditions}, *kept, *dropped) == kept


@pytest.mark.parametrize(
    ("rules", "row"),
    [
        ({"hash": ["u.mail"]}, {"u": '{"mail": "a@b"}'}),
        ({"hash": ["u.mail"]}, {"u": [1, "a@b"]}),
        ({"rename": {"mail": "email"}}, {"mail": 1, "email": 2}),
    ],
)
def test_a_row_that_a_rule_cannot_handle_is_refused(rules, row):
    """Rather than stored with the field unchanged, or with a value lost."""
    with pytest.raises(RowsRefused, match="send"):
        apply(rules, row)


@pytest.mark.parametrize(
    ("own", "tables", "message"),
    [
        ({"t": {"hash": ["a"]}}, ["t"], "hash needs hash_key"),
        ({"t": {"msk": ["a"]}}, ["t"], "did you mean mask"),
        ({"t": {"rename": {"a": "b"}, "mask": ["a.x"]}}, ["t"], "rename runs first.*use b"),
        ({"t": {"drop": ["a"], "mask": ["A"]}}, ["t"], "stands twice"),
        ({"t": {"drop_rows": [{}]}}, ["t"], "length >= 1"),
        ({"t": {"drop_rows": [{"a": {"matches": "("}}]}}, ["t"], "not a regular expression"),
        ({"tt": {}}, ["t"], "needs exactly one"),
        ({"t": {}, "u": {}}, ["t"], "rules for u would never run"),
    ],
)
async def test_rules_that_would_not_work_stop_the_start(start_sidecar, own, tables, message):
    """Since a mistake here would leak a field in silence."""
    with pytest.raises(UserError, match=message):
        await start_sidecar(
            plugins={"transform": {"tables": own}},
            tables={name: {"plugins": ["transform"]} for name in tables},
        )


async def test_the_readmes_example(start_sidecar, database, tmp_path, monkeypatch):
    """What it hides is in neither the table nor the dead letters, in a small request or a large one."""
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hash.key").write_text(f"{KEY}\n")
    columns = "n UInt16, email String, card String, level String, source String, received_at DateTime64(3)"
    await database.create("events", columns)
    sidecar = await start_sidecar(**tomllib.loads(re.findall(r"(?s)```toml\n(.*?)```", readme)[0]))
    row = {"mail": "a@b.example", "card": "4111111111111234", "password": "hunter2", "level": "info"}
    await sidecar.ingest("events", [row | {"n": -1}, row | {"n": 0}, row | {"level": "debug"}])
    await sidecar.ingest("events", [row | {"n": n} for n in range(1, 500)], wait=True)
    assert await database.column("events") == list(range(500))
    assert await database.query("SELECT DISTINCT email, card, source FROM events") == [
        {"email": hashed("a@b.example"), "card": "***1234", "source": "web"}
    ]
    [letter] = await sidecar.dead_letters()
    assert not re.search("a@b|4111111|hunter2", repr(letter))


@pytest.mark.parametrize(
    "kind", ["DateTime('Asia/Tokyo')", "Nullable(DateTime64(3))", "DateTime64(9)", "UInt32", "String", "Date"]
)
async def test_the_stamp_is_the_time_of_receipt(start_sidecar, database, kind):
    """In any type that can hold it, on both entrances, though delivery comes later."""
    table = await database.create("t", f"n UInt8, at {kind}")
    sidecar = await start_sidecar(
        plugins={"transform": {"tables": {"t": {"stamp": "at"}}}}, tables={"t": {"plugins": ["transform"]}}
    )
    await sidecar.ops("POST", "pause", table="t")
    before = time.time()
    assert "warning" not in await sidecar.ingest("t", [{"n": 1}])
    for name, body in [("JSONEachRow", b'{"n":2}'), ("CSV", b"3")]:
        await sidecar.request(
            "POST", sidecar.url, params={"query": f"INSERT INTO {table} (n) FORMAT {name}"}, data=body
        )
    after = time.time()
    await sidecar.ops("POST", "resume", table="t")
    await eventually(lambda: database.count("t"), 3)
    moment = "parseDateTime64BestEffort(at, 6)" if kind == "String" else "toDateTime64(at, 6, 'UTC')"
    unit = 86400 if kind == "Date" else 0.001 if "64" in kind or kind == "String" else 1
    assert [before - unit <= at <= after for at in await database.column("t", f"toFloat64({moment})")] == [
        True
    ] * 3


async def test_rules_follow_a_pattern(start_sidecar, database):
    """Also to a table that has other settings of its own. Rules under a table's exact name win."""
    sidecar = await start_sidecar(
        tables={"day_*": {"plugins": ["transform"]}, "day_2": {"ignore_unknown": True}},
        plugins={"transform": {"tables": {"day_*": {"mask": ["s"]}, "day_3": {"set": {"s": "own"}}}}},
    )
    for table, stored in {"day_1": "***", "day_2": "***", "day_3": "own", "week_1": "secret"}.items():
        await database.create(table, "s String")
        await sidecar.ingest(table, [{"s": "secret"}], wait=True)
        assert await database.column(table, "s") == [stored]
