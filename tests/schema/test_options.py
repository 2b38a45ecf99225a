import pytest
from msgspec.structs import replace

from sidecar.model import UserError
from sidecar.schema.options import Options


def test_options_survive_being_stored():
    """Pairs hold only what was chosen, sorted, and give the same options back."""
    query = {"table": "t", "text": "true", "decimal": "Comma", "ignore_unknown": "1", "delimiter": "tab"}
    options = Options.from_query(query)
    assert options.pairs() == (("decimal", ","), ("delimiter", "\t"), ("ignore_unknown", "true"))
    options = replace(options, text=True, charset="cp1252", truncate_times=True)
    assert {options: "found"}[Options.from_pairs(options.pairs())] == "found"
    assert Options().pairs() == ()
    assert Options.from_pairs(Options(truncate_times=False).pairs()).truncate_times is False


def test_a_bad_parameter_names_the_choices():
    """The error says which parameter is wrong and what it may be."""
    with pytest.raises(UserError, match="date_order cannot be 'ymd': write dmy or mdy"):
        Options.from_query({"date_order": "ymd"})
