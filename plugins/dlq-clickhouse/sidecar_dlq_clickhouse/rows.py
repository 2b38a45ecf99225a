"""Letters into the table's rows and back. Pure."""

import base64
import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from sidecar.plugin import DeadLetter, Shape

from .schema import COLUMNS

# TSV carries bytes that are not UTF-8 as they are, and suits String and LowCardinality alike.
INSERT_CLAUSES = f"({', '.join(COLUMNS)}) FORMAT TabSeparated"

# What the letters of one failure have in common travels once: an error can be far longer than its row.
_COMMON = "tenant, target_table, reason, error_code, error, shape, doubt, sidecar, failed_at"
_OWN = "[id, position, toString(toUnixTimestamp64Nano(received_at)), rows, base64Encode(payload)]"

_MAX_BODY = 32 << 20


class InsertBody(NamedTuple):
    gzipped: bytes
    token: str
    """Names exactly the letters inside."""


def encode(letters: Iterable[DeadLetter], namespace: str) -> Iterator[InsertBody]:
    """Bodies of bounded size, since each row repeats its error and shape."""

    @functools.lru_cache(maxsize=64)
    def common(failed_at: float, shape: Shape, cause: tuple[str, ...], doubt: str, sidecar: str) -> bytes:
        described = msgspec.json.encode(shape).decode()
        fields = (f"{failed_at:.9f}", *cause, shape.format, described, doubt, sidecar, namespace)
        return b"\t".join(_escape(field.encode()) for field in fields)

    lines: list[bytes] = []
    size = 0
    for x in letters:
        cause = (x.tenant, x.table, x.reason, str(x.code), x.error)
        line = b"%b\t%b\t%.9f\t%d\t%b\t%b\n" % (
            _escape(x.id.encode()),
            x.position.encode(),
            x.received_at,
            x.rows,
            _escape(x.payload),
            common(x.failed_at, x.shape, cause, x.doubt, x.sidecar),
        )
        lines.append(line)
        if (size := size + len(line)) >= _MAX_BODY:
            yield _body(lines)
            lines, size = [], 0
    if lines:
        yield _body(lines)


def select(source: str) -> str:
    """The query whose answer `decode` reads."""
    return (
        f"SELECT {_COMMON}, toString(toUnixTimestamp64Nano(failed_at)) AS failed_ns, "
        f"groupArray({_OWN}) AS letters FROM {source} GROUP BY {_COMMON}"
    )


def decode(groups: Iterable[dict[str, Any]]) -> list[DeadLetter]:
    """One letter for each position, in order."""
    found = {}
    for group in groups:
        shape = msgspec.json.decode(group["shape"], type=Shape)
        code, failed_at = int(group["error_code"]), int(group["failed_ns"]) / 10**9
        for name, position, received_ns, rows, payload in group["letters"]:
            found[position] = DeadLetter(
                id=name,
                position=position,
                tenant=group["tenant"],
                table=group["target_table"],
                reason=group["reason"],
                code=code,
                error=group["error"],
                received_at=int(received_ns) / 10**9,
                failed_at=failed_at,
                sidecar=group["sidecar"],
                shape=shape,
                payload=base64.b64decode(payload),
                rows=int(rows),
                doubt=group["doubt"],
            )
    return [found[position] for position in sorted(found)]


def _body(lines: list[bytes]) -> InsertBody:
    data = b"".join(lines)
    return InsertBody(zlib.compress(data, level=1, wbits=31), hashlib.sha256(data).hexdigest())


def _escape(field: bytes) -> bytes:
    return field.replace(b"\\", b"\\\\").replace(b"\t", b"\\t").replace(b"\n", b"\\n").replace(b"\r", b"\\r")
