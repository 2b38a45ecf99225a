import json

import pytest

from sidecar.formats.base import FramingError
from sidecar.model import Column
from sidecar.schema.bodies import UnsupportedType, may_be_clean
from sidecar.schema.checker import Checker
from sidecar.schema.options import Options
from tests.schema.support import read_rows

COLUMNS = [Column("id", "UInt8"), Column("full_name", "String"), Column("price", "Float64")]
ROWS = [{"id": 1, "full_name": "Zoë; Lee, Jr", "price": 1234.5}, {"id": 2, "price": 0.25}]
NDJSON = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,full_name,price\n1,"Zoë; Lee, Jr",1234.5\n2,,0.25\n'
SEMICOLONS = 'id;full_name;price\r\n1;"Zoë; Lee, Jr";1.234,50\r\n2;;0,25\r\n'
TSV = "id\tfull_name\tprice\n1\tZoë; Lee, Jr\t1234,5\n2\t\t0.25"
FORMS = {
    "ndjson": NDJSON.encode(),
    "array": json.dumps(ROWS, indent=2).encode(),
    "pretty with a BOM": "\r\n\r\n".join(json.dumps(row, indent=1) for row in ROWS).encode("utf-8-sig"),
    "json in UTF-16": NDJSON.encode("utf-16"),
    "csv": CSV.encode(),
    "csv with a BOM": CSV.encode("utf-8-sig"),
    "old Mac": CSV.replace("\n", "\r").encode(),
    "semicolons": SEMICOLONS.encode(),
    "sep line": f"sep=;\r\n{SEMICOLONS}".encode(),
    "Excel's Unicode text": TSV.encode("utf-16"),
    "title": f"Sales, first quarter\n\n{SEMICOLONS}".encode(),
    "padded title": f"Sales,,\n,,\n{CSV},,\n \n".encode(),
    "trailing delimiters": CSV.replace("\n", ",\n").encode(),
    "header in words": CSV.replace("id,full_name,price", " ID ,Full Name,PRICE").encode(),
    "spaces after commas": b'id, full_name, price\n1, "Zo\xc3\xab; Lee, Jr", 1234.5\n2, , 0.25\n',
}


def load(body, content_type="", columns=COLUMNS, known=True, **options):
    framed, options = read_rows(body, content_type, Options(**options), columns if known else None)
    checked = Checker(columns, Options.from_pairs(options.pairs())).check(framed)
    return [json.loads(line) for line in checked.data.splitlines()] + [r.error for r in checked.rejects]


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form, known):
    """A body is told by its content, and reads the same before the table's columns are known."""
    assert load(FORMS[form], "application/x-www-form-urlencoded", known=known) == ROWS


def test_the_content_type_and_charset_are_obeyed():
    """A named encoding is used, the parameter before the header."""
    body = CSV.encode("cp1252")
    assert load(body, 'Text/CSV; Charset="Windows-1252"') == ROWS
    assert load(body, "application/vnd.ms-excel; charset=utf-8", charset="cp1252") == ROWS
    assert load(CSV.encode("utf-8-sig"), "text/csv; charset=utf-8") == ROWS
    assert load(NDJSON.encode(), "application/json") == ROWS


@pytest.mark.parametrize(
    "content_type", ["multipart/form-data; boundary=x", "text/csv; charset=nope", "text/csv; charset=zlib"]
)
def test_an_unknown_type_or_charset_is_unsupported(content_type):
    """These are told apart from an unreadable body."""
    with pytest.raises(UnsupportedType):
        load(CSV.encode(), content_type)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (CSV.encode("cp1252"), "charset=windows-1252"),
        (b"1,Ann,2.5\n2,Bo,3\n", "line 1 .* names no column"),
        (b'id,price\n1,"2\n"\n3,4\n5\n6,7\n', "line 5 has 1 cell but the header on line 1 has 2"),
        (b"id,price\n1,2,5\n", "line 2 has 3 cells but the header on line 1 has 2"),
        (b"id,price\n1,2\nid,price,full_name\n3,4,a\n5,6,b\n", "line 3 has 3 cells"),
        (b'id,full_name\n1,"Ann\n2,Bo\n', "line 2 has a quote out of place"),
        (b"id,id\n1,2\n", 'names "id" twice'),
        (b"id\tfull_name\n1\tC:\\new\n", "line 2 has a backslash .* backslash=escape"),
        (b"id\tprice\n1\t2.500\n2\t0,5\n", "line 2 has 2.500 but line 3 has 0,5: add decimal="),
    ],
)
def test_an_unreadable_body_names_the_cause(body, said):
    """Nothing is guessed, and no line is passed over."""
    with pytest.raises(FramingError, match=said):
        load(body)


def test_only_json_in_utf8_may_skip_reading():
    """The one-pass check never sees a body that its type or charset would have read differently."""
    assert may_be_clean("", Options())
    assert may_be_clean("application/json; charset=UTF8", Options())
    assert not may_be_clean("text/csv", Options())
    assert not may_be_clean("application/json; charset=latin1", Options())
    assert not may_be_clean("application/json", Options(charset="latin1"))


def test_notes_above_the_header_need_the_columns():
    """Without them, lines that could be data are not skipped."""
    body = ("Exported,today\n" * 6 + CSV).encode()
    assert load(body) == ROWS
    with pytest.raises(FramingError, match="send it again later"):
        load(body, known=False)


def test_a_parameter_settles_each_doubt():
    """Three digits after a mark, and a backslash in TSV, are read as the sender says."""
    [error] = load(b"id;price\n1;1.234\n")
    assert "decimal=comma" in error
    assert load(b"id;price\n1;1.234\n", decimal=",") == [{"id": 1, "price": 1234}]
    assert load(b"id;price\n1;1.234\n", decimal=".") == [{"id": 1, "price": 1.234}]
    body = b'id\tfull_name\n1\t"a\\nb"\n'
    assert load(body, backslash="text") == [{"id": 1, "full_name": "a\\nb"}]
    assert load(body, backslash="escape") == [{"id": 1, "full_name": '"a\nb"'}]


def test_cells_keep_their_text():
    """Spaces, leading zeros and long cells stay; a blank cell is empty to other types, and \\N is null."""
    columns = [Column("a", "String"), Column("b", "Nullable(UInt8)")]
    body = f"a,b\n 007 , \n{'x' * 200_000},\\N\n".encode()
    assert load(body, columns=columns) == [{"a": " 007 "}, {"a": "x" * 200_000, "b": None}]


def test_one_column_may_hold_commas():
    """A lone column is not cut at a decimal comma."""
    assert load(b"price\n1,5\n2,25\n") == [{"price": 1.5}, {"price": 2.25}]


def test_a_column_without_a_name_is_an_unknown_one():
    """The index that pandas writes is refused, or left out on request."""
    assert "column 1" in load(b",id\n0,5\n")[0]
    assert load(b",id\n0,5\n", ignore_unknown=True) == [{"id": 5}]


@pytest.mark.parametrize("body", [b"", b"\r\n", b"[]", b"id,price\n"])
def test_a_body_may_have_no_rows(body):
    """That is for the caller to judge."""
    assert load(body) == []


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        (b"\x1f\x8b\x08", "Content-Encoding"),
        (b"id12", "--data-binary"),
    ],
)
def test_the_usual_slips_of_a_sender_are_given_their_remedy(body, remedy):
    """A compressed file that does not say so, and a file whose lines curl -d has joined."""
    with pytest.raises(FramingError, match=remedy):
        load(body)
