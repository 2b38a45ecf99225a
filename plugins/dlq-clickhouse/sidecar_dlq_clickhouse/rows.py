"""Letters into the table's rows and back. Pure."""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from sidecar.plugin import DeadLetter, LetterGroup, RowSender, Shape

from .schema import COLUMNS, LABELS

# What the letters of one failure have in common travels once: an error can be far longer than its row.
_COMMON = ("tenant", "target_table", "reason", "error_code", "error", "shape", "doubt", "sidecar")
_NANOSECONDS = "toString(toUnixTimestamp64Nano({}))"
_EXAMPLE_BYTES = 500
_MAX_BODY = 32 << 20


class InsertBody(NamedTuple):
    gzipped: bytes
    token: str
    """Names exactly the letters inside."""
    letters: list[DeadLetter]


def insert_clauses(labels: bool) -> str:
    """TSV carries bytes that are not UTF-8 as they are, and suits String and LowCardinality alike."""
    return f"({', '.join([*COLUMNS, *LABELS] if labels else COLUMNS)}) FORMAT TabSeparated"


def encode(letters: Iterable[DeadLetter], namespace: str, labels: bool) -> Iterator[InsertBody]:
    """Bodies of bounded size, since each row repeats its error and shape."""

    @functools.lru_cache(maxsize=64)
    def common(failed_at: float, shape: Shape, cause: tuple[str, ...], doubt: str, sidecar: str) -> bytes:
        described = msgspec.json.encode(shape).decode()
        fields = (f"{failed_at:.9f}", *cause, shape.format, described, doubt, sidecar, namespace)
        return b"\t".join(_escape(field.encode()) for field in fields)

    @functools.lru_cache(maxsize=64)
    def labelled(cause: str, sender: RowSender) -> bytes:
        fields = (cause, sender.group, *msgspec.structs.astuple(sender))
        return b"".join(b"\t" + _escape(field.encode()) for field in fields)

    lines: list[bytes] = []
    inside: list[DeadLetter] = []
    size = 0
    for x in letters:
        cause = (x.tenant, x.table, x.reason, str(x.code), x.error)
        line = b"%b\t%b\t%.9f\t%d\t%b\t%b%b\n" % (
            _escape(x.id.encode()),
            x.position.encode(),
            x.received_at,
            x.rows,
            _escape(x.payload),
            common(x.failed_at, x.shape, cause, x.doubt, x.sidecar),
            labelled(x.cause_group, x.sender) if labels else b"",
        )
        lines.append(line)
        inside.append(x)
        if (size := size + len(line)) >= _MAX_BODY:
            yield _body(lines, inside)
            lines, inside, size = [], [], 0
    if lines:
        yield _body(lines, inside)


def select(source: str, labels: bool) -> str:
    """The query whose answer `decode` reads."""
    own = _own("payload", labels)
    return f"SELECT {_common()} AS common, groupArray({own}) AS letters FROM {source} GROUP BY common"


def decode(groups: Iterable[dict[str, Any]]) -> list[DeadLetter]:
    """One letter for each position, in order."""
    found = {x.position: x for group in groups for x in _letters(group["common"], group["letters"])}
    return [found[position] for position in sorted(found)]


def select_groups(source: str, labels: bool) -> str:
    """The query whose answer `decode_groups` reads. Letters without a label are grouped by their errors."""
    error = "hex(sipHash128(reason, error_code, error))"
    keys = f"if(cause = '', {error}, cause), sender" if labels else error
    example = _own(f"substring(payload, 1, {_EXAMPLE_BYTES})", labels)
    return (
        f"SELECT argMin({_common()}, position) AS common, argMin({example}, position) AS example, "
        f"sum(toUInt64(rows)) AS total, {_NANOSECONDS.format('min(failed_at)')} AS first, "
        f"{_NANOSECONDS.format('max(failed_at)')} AS last "
        f"FROM (SELECT * FROM {source} LIMIT 1 BY position) GROUP BY {keys}"
    )


def decode_groups(groups: Iterable[dict[str, Any]]) -> list[LetterGroup]:
    return [
        LetterGroup(example, int(group["total"]), int(group["first"]) / 10**9, int(group["last"]) / 10**9)
        for group in groups
        for example in _letters(group["common"], [group["example"]])
    ]


def _common() -> str:
    return f"({', '.join(_COMMON)}, {_NANOSECONDS.format('failed_at')})"


def _own(payload: str, labels: bool) -> str:
    sender = LABELS[2:] if labels else ()
    fields = (
        "id",
        "position",
        _NANOSECONDS.format("received_at"),
        "rows",
        f"hex({payload})",
        *sender,
    )
    return f"({', '.join(fields)})"


def _letters(common: list[str], letters: Iterable[list[str]]) -> Iterator[DeadLetter]:
    tenant, table, reason, code, error, described, doubt, sidecar, failed_ns = common
    shape = msgspec.json.decode(described, type=Shape)
    for name, position, received_ns, rows, payload, *sender in letters:
        yield DeadLetter(
            id=name,
            position=position,
            tenant=tenant,
            table=table,
            reason=reason,
            code=int(code),
            error=error,
            received_at=int(received_ns) / 10**9,
            failed_at=int(failed_ns) / 10**9,
            sidecar=sidecar,
            shape=shape,
            payload=bytes.fromhex(payload),
            rows=int(rows),
            doubt=doubt,
            sender=RowSender(*sender),
        )


def _body(lines: list[bytes], letters: list[DeadLetter]) -> InsertBody:
    data = b"".join(lines)
    return InsertBody(zlib.compress(data, level=1, wbits=31), hashlib.sha256(data).hexdigest(), letters)


def _escape(field: bytes) -> bytes:
    return field.replace(b"\\", b"\\\\").replace(b"\t", b"\\t").replace(b"\n", b"\\n").replace(b"\r", b"\\r")
