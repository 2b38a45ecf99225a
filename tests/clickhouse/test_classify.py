"""What a reply is blamed on."""

import pytest

from sidecar.clickhouse.classify import MAX_MESSAGE, classify
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.inserts import Inserter
from sidecar.formats.compression import compress
from sidecar.model import Shape, Table
from sidecar.settings.types import ClickHouseSettings

ENDINGS = ["", " (version 26.11.1.1)", " (version 24.8.14.39 (official build))\n"]

# As the engine words them, less the version.
MESSAGES = [
    ("row", 27, "Cannot parse input: expected '\\n' before: 'x': (at row 1)\n. (CANNOT_PARSE_TEXT)"),
    ("row", 62, "Expected ')' here: 1,2): While executing ValuesBlockInputFormat. (SYNTAX_ERROR)"),
    ("row", 153, "Division by zero: while executing 'FUNCTION intDiv(10 :: 1, n : 0)'. (ILLEGAL_DIVISION)"),
    ("view", 469, "Column values: n = 1: while pushing to view d.v. (VIOLATED_CONSTRAINT)"),
    ("view", 252, "Too many parts (0): while pushing to view `a b`.`c\\`d`. (TOO_MANY_PARTS)"),
    (
        "view",
        241,
        "Query memory limit exceeded: while pushing to view d.v (7b8f-3a). (MEMORY_LIMIT_EXCEEDED)",
    ),
    (
        "table",
        774,
        "Table is in readonly mode: while writing to target table d.t of materialized view d.v. (X)",
    ),
    ("table", 252, "Too many parts (0 with average size of 0.00 B) in table 'd.t'. (TOO_MANY_PARTS)"),
    ("too_big", 252, "Too many partitions for single INSERT block (more than 100). (TOO_MANY_PARTS)"),
    ("too_big", 241, "Query memory limit exceeded: would use 7.40 KiB. (MEMORY_LIMIT_EXCEEDED)"),
    ("statement", 16, "No such column z in table d.a. (NO_SUCH_COLUMN_IN_TABLE)"),
    ("statement", 27, "expected 'eof' before: 'x': while setting 'max_threads' to value 'x'. (CANNOT_PARSE)"),
    ("statement", 117, "Unknown field found in format header: 'z' at position 0. (INCORRECT_DATA)"),
]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("kind", "code", "text"), MESSAGES, ids=[f"{k}-{c}" for k, c, _ in MESSAGES])
def test_messages(kind, code, text, ending):
    """The code comes from the header or the text, and neither the status nor the version matters."""
    message = f"Code: {code}. DB::Exception: {text}{ending}"
    for status, header in ((500, code), (400, 0), (200, 0)):
        failure = classify(status, header, message)
        assert (failure.kind, failure.code, failure.refused) == (kind, code, kind != "view")


REPORT = (
    ": Insertion status:\n"
    + "Wrote 1 blocks and 5 rows on shard 0 replica 0, ch-0:9000 (average 3 ms per block)\n" * 100
    + "Wrote 0 blocks and 0 rows on shard 1 replica 0, ch-1:9000\n"
)


@pytest.mark.parametrize(("kind", "code", "text"), [m for m in MESSAGES if "format header" not in m[2]])
def test_a_shard_of_a_distributed_table(kind, code, text):
    """Its error is of the same kind, whether it is local or not. The other shards may have their rows."""
    words, _, name = text.rpartition(". (")
    for wrapped in (f"{words}{REPORT}. ({name}", f"Received from ch-1:9000. DB::Exception: {text}"):
        failure = classify(500, code, f"Code: {code}. DB::Exception: {wrapped}{ENDINGS[2]}")
        assert (failure.kind, failure.refused) == (kind, kind == "row")


@pytest.mark.parametrize(
    ("status", "code", "kind", "refused"),
    [
        (403, 516, "server", True),
        (500, 202, "server", True),
        (408, 159, "server", False),
        (500, 319, "server", False),
        (500, 999, "server", False),
        (403, 497, "table", True),
        (404, 60, "table", True),
        (500, 242, "table", False),
        (500, 452, "statement", True),
        (500, 254, "table", False),
        (500, 99999, "table", False),
        (413, 0, "too_big", True),
        (401, 0, "server", True),
        (429, 0, "server", True),
        (502, 0, "server", False),
        (504, 0, "server", False),
        (400, 0, "server", False),
        (500, 0, "server", False),
    ],
)
def test_codes_and_statuses(status, code, kind, refused):
    """What is not recognised keeps the rows, and is in doubt."""
    failure = classify(status, code, "")
    assert (failure.kind, failure.refused, failure.message) == (
        kind,
        refused,
        f"HTTP {status} with no message",
    )


@pytest.fixture
async def insert(database):
    client = Client(ClickHouseSettings(database.url))

    def send(table, body, format="JSONEachRow"):
        return Inserter(client, Table(database.name, table), {}).insert(Shape(format), compress(body), "")

    yield send
    await client.close()


POSES = [
    b": while pushing to view d.v. (X)",
    b": while pushing to view d.v. (X) (version 1",
    b"': while pushing to view d.v. (X) (version 1 (official build))",
    b" of materialized view d.v. (X) (version ",
    b": while setting 'a' to value '",
    rb": while pushing to view d.v: Insertion status:\nWrote 1 blocks and 1 rows on shard 0 replica 0, h",
    b"Code: 241. Too many partitions for single INSERT block",
    b"\\u0000: while pushing to view d.v. (X)\\u0000",
    b"x" * 1_200_000,
]


@pytest.mark.parametrize(
    "columns",
    [
        "s UInt64",
        "s Enum8('a' = 1)",
        "s String, CONSTRAINT k CHECK s = ''",
        "s String, n UInt64 MATERIALIZED toUInt64(s)",
    ],
)
async def test_no_value_passes_for_another_failure(database, insert, columns):
    """Whatever the engine echoes of a bad row, it is blamed on the row, in a message of bounded length."""
    await database.create("t", columns)
    for pose in POSES:
        failure = await insert("t", b'{"s":"%s"}' % pose)
        assert failure.kind == "row", failure.message
        assert len(failure.message) <= MAX_MESSAGE


@pytest.mark.parametrize("expression", ["toUInt64(s)", "parseDateTimeBestEffort(s)"])
async def test_no_value_hides_a_view(database, insert, expression):
    """The source has the rows by then, so taking it for a bad row would repeat them."""
    await database.create("t", "s String")
    await database.query(f"CREATE MATERIALIZED VIEW v ENGINE = Null AS SELECT {expression} AS x FROM t")
    for pose in POSES:
        failure = await insert("t", b'{"s":"%s"}' % pose)
        assert (failure.kind, failure.refused) == ("view", False), failure.message


def test_a_message_that_was_cut_short():
    """The embedded engine ends this one at a zero byte, so a view cannot be ruled out."""
    failure = classify(400, 675, "Code: 675. DB::Exception: Cannot parse IPv4 . (version 26.11.1.1)")
    assert (failure.kind, failure.refused) == ("row", False)
