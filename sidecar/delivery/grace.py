"""Which bad statements have had their grace, so that a lane waits once for each mistake. Pure.

An entry of `Cursor.bad_shapes` names a shape and its refusal. Either counts: a client that varies a setting
sends many shapes that all miss the same column.
"""

import hashlib

import msgspec
from msgspec.structs import replace

from sidecar.model import Failure, Shape

_REMEMBERED = 32

Entries = tuple[str, ...]


def is_spent(entries: Entries, shape: Shape, failure: Failure) -> bool:
    ours = set(_entry(shape, failure).split(":"))
    return any(ours.intersection(entry.split(":")) for entry in entries)


def spend(entries: Entries, shape: Shape, failure: Failure) -> Entries:
    return (*restore(entries, shape), _entry(shape, failure))[-_REMEMBERED:]


def restore(entries: Entries, shape: Shape) -> Entries:
    """After the shape was accepted."""
    return tuple(entry for entry in entries if not entry.startswith(_digest(replace(shape, token=""))))


def _entry(shape: Shape, failure: Failure) -> str:
    return f"{_digest(replace(shape, token=''))}:{_digest(failure.message)}"


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]
