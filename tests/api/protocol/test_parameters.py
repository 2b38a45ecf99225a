"""What a request's parameters mean for its shape."""

import pytest

from sidecar.api.protocol.parameters import cut, read_options
from sidecar.settings.types import PINNED


def test_only_settings_that_bear_on_rows_are_stored():
    """No secret, id or pinned setting reaches the queue; session_timezone is no id."""
    dropped = ("user", "password", "session_id", "param_x", "async_insert_busy_timeout_ms", "compress")
    kept = {"session_timezone": "UTC", "date_time_input_format": "best_effort"}
    deduplication = (("async_insert", "0"), ("insert_deduplicate", "1"))  # they say if a retry is dropped
    assert read_options(dict.fromkeys(dropped, "1") | PINNED | kept) == (kept, "", False, deduplication)


@pytest.mark.parametrize(
    "name", ["role", "profile", "readonly", "close_session", "input_format_allow_errors_ratio"]
)
def test_some_parameters_only_clickhouse_can_honour(name):
    """They are neither dropped nor stored."""
    assert read_options({name: "1"}) is None


@pytest.mark.parametrize(
    ("target", "expected"),
    [("/?&id=1&a=2", ("/?&a=2", "1")), ("/?&a=2&id=1", ("/?&a=2", "1")), ("/?&my_id=1", ("/?&my_id=1", ""))],
)
def test_cut_takes_one_whole_parameter(target, expected):
    """Its neighbours stay as they were."""
    assert cut(target, "&id=") == expected
