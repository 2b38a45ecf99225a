"""The name and the bytes of the object for one hand-over. Pure, so that a repeat gives the same."""

import base64
import re
import zlib
from datetime import UTC, datetime
from typing import Any

import msgspec

from sidecar.plugin import DeadLetter, DeadLetters

_MAX_FOLDER = 150


def key(prefix: str, event: DeadLetters) -> str:
    day = datetime.fromtimestamp(event.letters[0].failed_at, UTC).date()
    path = f"{_folder(event.tenant)}/{_folder(event.table)}/{day}/{event.token}.ndjson.gz"
    return f"{prefix.rstrip('/')}/{path}" if prefix else path


def body(event: DeadLetters, namespace: str) -> bytes:
    gzip = zlib.compressobj(wbits=31)
    lines = (msgspec.json.encode(_line(letter, namespace)) + b"\n" for letter in event.letters)
    return b"".join(map(gzip.compress, lines)) + gzip.flush()


def _folder(name: str) -> str:
    """Safe in a URL and a glob. Two names may share one, since the token tells their objects apart."""
    return re.sub(r"^\.|[^\w.-]", "_", name, flags=re.ASCII)[:_MAX_FOLDER]


def _line(letter: DeadLetter, namespace: str) -> dict[str, Any]:
    shape = letter.shape
    return {
        "id": letter.id,
        "position": letter.position,
        "tenant": letter.tenant,
        "target_table": letter.table,
        "reason": letter.reason,
        "error_code": letter.code,
        "error": letter.error,
        "received_at": _time(letter.received_at),
        "failed_at": _time(letter.failed_at),
        "sidecar": letter.sidecar,
        "namespace": namespace,
        "cause": letter.cause_group,
        "sender_address": letter.sender.address,
        "sender_agent": letter.sender.user_agent,
        "sender_login": letter.sender.login,
        "request_id": letter.sender.request_id,
        "rows": letter.rows,
        "in_doubt": bool(letter.doubt),
        "format": shape.format,
        "columns": shape.columns,
        "settings": dict(shape.settings),
        **_bytes("header", shape.header),
        **_bytes("payload", letter.payload),
    }


def _bytes(name: str, data: bytes) -> dict[str, str]:
    """As text; and exactly, in base64, where the text had to differ."""
    text = data.decode(errors="replace")
    return {name: text, f"{name}_base64": "" if text.encode() == data else base64.b64encode(data).decode()}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
