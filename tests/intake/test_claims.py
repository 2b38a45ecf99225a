import json

from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.intake.claims import Claims
from sidecar.model import Column
from sidecar.schema.checker import Checker
from sidecar.schema.options import Options
from sidecar.schema.pieces import read_in_pieces

COLUMNS = [Column(name, "String") for name in ("user_id", "USER_ID", "org.id", "org.name", "text")]
CLAIMED = {"user_id": 'a"n\nn', "org.id": "acme"}
KEYS = st.sampled_from(
    [
        "user_id",
        "User Id",
        " user-id",
        "ｕser_id",
        "org",
        " ORG",
        "org ",
        "org.id",
        "id",
        " id",
        "name",
        "text",
    ]
)
TEXT = st.sampled_from(["evil", "\n{", '"}\n{"user_id":"evil', "\\", "é"])
ROWS = st.dictionaries(KEYS, TEXT | st.dictionaries(KEYS, TEXT, max_size=2), max_size=3)


def stored(body, claims, known=COLUMNS):
    """The good rows and the number of bad ones, as the check would find them at delivery."""
    pieces, options = read_in_pieces(body, "application/json", Options(ignore_unknown=True), known)
    checked = [Checker(COLUMNS, options).check(each) for each in claims.set_in_pieces(pieces, known, 1 << 20)]
    rows = [json.loads(line) for each in checked for line in each.data.splitlines()]
    return rows, sum(len(each.rejects) for each in checked)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(ROWS, min_size=1, max_size=4), st.sampled_from([None, 0, 1]), st.booleans(), st.booleans())
def test_no_row_passes_the_check_with_a_value_of_its_own(rows, indent, as_ascii, is_known):
    body = "\n".join(json.dumps(row, indent=indent, ensure_ascii=as_ascii) for row in rows)
    good, bad = stored(body.encode(), Claims(CLAIMED), COLUMNS if is_known else ())
    assert len(good) + bad == len(rows)
    assert [row for row in good if row | CLAIMED != row] == []


def test_the_rest_of_a_row_is_kept():
    """Even a column whose name differs only in case. A key that is repeated still makes its row invalid."""
    body = (
        b'{"USER_ID":"own","user id":"evil","org":{"id":"evil","name":"x"}}{"user_id":"","text":"a","text":1}'
    )
    assert stored(body, Claims(CLAIMED)) == ([CLAIMED | {"USER_ID": "own", "org.name": "x"}], 1)
