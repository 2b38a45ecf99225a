"""What each parameter of a request means for an insert that is carried out later, beside others. Pure."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sidecar.clickhouse.retries import DEDUPLICATION_SETTINGS
from sidecar.formats.registry import setting
from sidecar.model import Pairs
from sidecar.settings.types import PINNED

INCIDENTAL = frozenset(
    {"user", "password", "quota_key", "query_id", "replace_running_query", "log_comment", "stacktrace"}
    | {"session_id", "session_timeout", "buffer_size", "wait_end_of_query"}
    | {"http_response_buffer_size", "http_wait_end_of_query", "cancel_http_readonly_queries_on_client_close"}
    | {"send_progress_in_http_headers", "http_headers_progress_interval_ms", "send_logs_level"}
    # Limits meant for one request, which a batch of thousands must not inherit.
    | {"max_execution_time", "timeout_overflow_mode", "max_memory_usage", "priority"}
    | {"send_timeout", "receive_timeout", "http_send_timeout", "http_receive_timeout"}
)
"""These say who asks and how, and change neither the rows of an insert nor the bytes of a reply."""

_NOT_STORED = (
    INCIDENTAL
    | {"query", "database", "default_format", "compress", "decompress", "client_protocol_version"}
    | {"enable_http_compression", "http_zlib_compression_level", "http_write_exception_in_output_format"}
    | {"insert_deduplication_token", "insert_distributed_sync"}
    | {"max_insert_delayed_streams_for_parallel_write"}
    | PINNED.keys()
)
_FAMILIES_NOT_STORED = re.compile(
    r"param_|(wait_for_)?async_insert|output_format_|log_quer|(max|min)_insert_block_size"
    # Limits meant for one request, some of which would cut a batch short without an error.
    r"|max_(rows|bytes)_(to|in)_|max_result_|max_(columns|partitions)_to_read|\w+_overflow_mode|limit$|offset$"
    r"|(max|min)_(estimated_)?execution_|timeout_before_checking_|max_memory_usage_|max_temporary_"
    r"|max_network_|max_concurrent_queries_|additional_result_filter"
)

_ONLY_WITH = {
    # Whose rights apply, and the state of a session, are for ClickHouse to say.
    "role": "",
    "profile": "",
    "readonly": "0",
    "session_check": "0",
    "close_session": "0",
    "implicit_transaction": "0",
    # These would drop rows, or let a retry of ours repeat them.
    "input_format_allow_errors_num": "0",
    "input_format_allow_errors_ratio": "0",
    "deduplicate_insert": "enable",
    "deduplicate_blocks_in_dependent_materialized_views": "1",
    # It can hold a password.
    "format_avro_schema_registry_url": "",
}


class InsertOptions(NamedTuple):
    settings: dict[str, str]
    """What belongs in the shape."""
    token: str
    wait: bool
    deduplication: Pairs
    """Those of its settings that decide whether ClickHouse would drop a repeat of the insert."""


def read_options(given: Mapping[str, str]) -> InsertOptions | None:
    """From the URL's parameters and the SETTINGS clause together. None if only ClickHouse can honour them."""
    if any(setting(given, name, value) != value for name, value in _ONLY_WITH.items()):
        return None
    settings = {
        name: value
        for name, value in given.items()
        if not (name in _NOT_STORED or name in _ONLY_WITH) and not _FAMILIES_NOT_STORED.match(name)
    }
    token = given.get("insert_deduplication_token", "")
    # Alone, insert_deduplicate=0 is honoured by our tokens. Beside a token, its effect varies by version.
    if token and setting(given, "insert_deduplicate", "1") == "0":
        return None
    deduplication = tuple((name, given[name][:8]) for name in sorted(DEDUPLICATION_SETTINGS & given.keys()))
    return InsertOptions(settings, token, setting(given, "wait_for_async_insert", "0") == "1", deduplication)


def reading_settings(configured: Mapping[str, object]) -> dict[str, str]:
    """Those of the operator's settings that decide how a body is read, so must stay with the rows."""
    return {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in configured.items()
        if name.startswith(
            (
                "input_format_",
                "format_csv_",
                "compatibility",
                "allow_settings_after_format",
                "session_timezone",
            )
        )
    }


def cut(target: str, marker: str) -> tuple[str, str]:
    """A request's target without the parameter that begins with `marker`, and that parameter's raw value."""
    before, found, after = target.partition(marker)
    if not found:
        return target, ""
    value, more, rest = after.partition("&")
    return before + more + rest, value
