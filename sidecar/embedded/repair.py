"""Repairs the files of a stopped nats-server, so that damage costs only the messages that it touched.

Left alone, the server cuts a block off at its first bad record, and starts without a stream whose config is
damaged. What is lost all the same is left as a gap in the sequences, which delivery counts.
"""

import collections
import contextlib
import hashlib
import json
import mmap
import os
import re
import secrets
import shutil
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import structlog

from sidecar.batching import in_groups
from sidecar.embedded.highwayhash import highwayhash
from sidecar.jetstream.state import bucket_config
from sidecar.lanes.stream import Pool, identify, stream_config

log = structlog.get_logger()

_HEAD = struct.Struct("<IQQH")  # the record's length, its sequence, its time, its subject's length
_SUM = 8
_HAS_HEADERS = 1 << 31
_ERASED, _TOMBSTONE = 1 << 63, 1 << 62
_EMPTY = _HEAD.size + _SUM
_RECORD_START = re.compile(rb"(?s)(?=\x1e\0\0\0|.{22}(?:sidecar\.|\$KV\.))")
"""A record with no content, such as a tombstone, or one with a subject of ours."""
_SUBJECT = re.compile(rb"[\w.$-]*", re.ASCII)
"""No message of ours begins with one of these characters."""
_LANE = re.compile(r"sidecar_(.+)_[A-Za-z0-9-]+_([0-9a-f]{16})(_dead)?")
_SECTOR = 512
_GROUP_BYTES = 64 << 20
_RECENT_BYTES = 128 << 20
"""After a crash, so much of the lanes' older blocks is checked too. That is all of a usual backlog."""


def streams(store: Path) -> list[Path]:
    """The folders of our streams and buckets."""
    folders = sorted(store.glob("jetstream/$G/streams/*"))
    return [path for path in folders if path.name.startswith("KV_sidecar_") or _LANE.fullmatch(path.name)]


def count_streams(store: Path) -> int:
    return sum(1 for _ in store.glob("jetstream/$G/streams/*"))


def mend_config(stream: Path) -> None:
    """Writes a stream's config anew unless it matches its checksum. A crash in a resize can part the two."""
    old, checksum = _read(stream / "meta.inf"), _read(stream / "meta.sum")
    if checksum == _config_checksum(stream, old):
        return
    if lane := _LANE.fullmatch(stream.name):
        config = _lane_config(stream, lane, old)
    else:
        config = bucket_config(stream.name.removeprefix("KV_sidecar_"))
    _write_config(stream, config, _replace)
    log.warning("rebuilt a stream's damaged config; its messages are kept", stream=stream.name)


def _lane_config(stream: Path, lane: re.Match[str], old: bytes) -> dict[str, Any]:
    """Nothing is taken from the old config on trust: one flipped bit there can set a limit that deletes."""
    namespace, lane_id, dead = lane.groups()
    base = f"sidecar.{namespace}.{Pool.DEAD_LETTERS if dead else Pool.QUEUE}.{lane_id}"
    subject, blocks = re.compile(re.escape(base).encode() + rb"\.([0-9a-f]{12})\."), _blocks(stream)
    epochs = next(filter(None, (subject.findall(_read(block)) for block in blocks)), subject.findall(old))
    epoch = collections.Counter(epochs).most_common(1)[0][0].decode() if epochs else secrets.token_hex(6)
    metadata = {}
    with contextlib.suppress(ValueError, LookupError, TypeError):
        metadata = json.loads(old)["metadata"]
    size = max(64 << 10, sum(block.stat().st_size for block in blocks))
    key = identify(namespace, stream.name, metadata)
    return stream_config(stream.name, base, epoch, key) | {"max_bytes": size}


def block_groups(store: Path, thorough: bool) -> Iterator[list[Path]]:
    """The blocks that need a check, in groups that are small enough to copy."""
    blocks = (block for block in _suspect_blocks(streams(store), thorough) if block.stat().st_size)
    return in_groups(blocks, lambda block: block.stat().st_size, _GROUP_BYTES)


def _suspect_blocks(folders: Sequence[Path], thorough: bool) -> Iterator[Path]:
    """The server can take a lane's stream from an index that is up to date, as it is after a clean stop.

    It then cuts nothing off, and a message that fails its checksum later is a gap of one. The bucket is
    always checked, since a key whose record is unreadable could not be written again.
    """
    blocks = {stream: _blocks(stream) for stream in folders}
    indexed = {stream for stream in folders if _is_indexed(stream, blocks[stream])}
    lanes = [stream for stream in folders if _LANE.fullmatch(stream.name)]
    has_crashed = len(indexed) < len(folders)
    if has_crashed and not thorough:
        cold = _cold_blocks([blocks[stream] for stream in lanes])
        blocks = {stream: [block for block in blocks[stream] if block not in cold] for stream in folders}
    safe = {
        stream
        for stream in indexed.intersection(lanes)
        if all(_is_well_framed(block, consecutive=True) for block in blocks[stream])
    }
    for stream in folders:
        if stream not in safe:
            yield from blocks[stream]


def _is_indexed(stream: Path, blocks: Sequence[Path]) -> bool:
    index = stream / "msgs" / "index.db"
    return index.exists() and all(block.stat().st_mtime_ns <= index.stat().st_mtime_ns for block in blocks)


def _cold_blocks(lanes: Sequence[Sequence[Path]]) -> set[Path]:
    """Those that a crash cannot have touched, since the server adds only to a stream's newest block."""
    older = [(block.stat(), block) for blocks in lanes for block in blocks[:-1]]
    older.sort(key=lambda pair: pair[0].st_mtime_ns)
    recent = 0
    while older and recent < _RECENT_BYTES:
        recent += older.pop()[0].st_size
    return {block for _, block in older}


def copy_blocks(blocks: Sequence[Path], scratch: Path) -> None:
    """Makes `scratch` a store of these blocks. With no index there, a server checks each of their records."""
    shutil.rmtree(scratch, ignore_errors=True)
    for number, block in enumerate(blocks):
        stream = scratch / "jetstream" / "$G" / "streams" / block.parent.parent.name
        if not stream.exists():
            (stream / "msgs").mkdir(parents=True)
            config = {"name": stream.name, "storage": "file", "retention": "limits", "discard": "new"}
            _write_config(stream, config, Path.write_bytes)
        shutil.copyfile(block, stream / "msgs" / block.name)
        # The server may delete or replace a block that holds only purged messages. This name outlives that.
        os.link(stream / "msgs" / block.name, scratch / str(number))


def damaged_blocks(blocks: Sequence[Path], scratch: Path) -> list[Path]:
    """Those whose copies a server has cut short, and those with damage that it cannot see."""
    return [
        block
        for number, block in enumerate(blocks)
        if _ending(scratch / str(number), size := block.stat().st_size) != _ending(block, size)
        or not _is_well_framed(block)
    ]


def badly_framed(blocks: Sequence[Path]) -> list[Path]:
    """Those whose damage shows without a checksum, as that of a write that was cut short does."""
    return [block for block in blocks if not _is_well_framed(block)]


def mend_block(block: Path) -> None:
    """Keeps every record that matches its checksum, and sets the original aside."""
    data, stream = block.read_bytes(), block.parent.parent
    key = hashlib.sha256(f"{stream.name}-{block.stem}".encode()).digest()
    kept: list[bytes] = []
    at = end = last = 0
    while at < len(data):
        if record := _record(data, at, key):
            kept.append(record)
            at = end = at + len(record)
            if not (seq := _HEAD.unpack_from(record)[1]) & _TOMBSTONE:
                last = seq & ~_ERASED
        else:
            at = found.start() if (found := _RECORD_START.search(data, at + 1)) else len(data)
    if b"".join(kept) == data:
        return
    bad = len(data) - sum(map(len, kept))
    (stream / "msgs" / "index.db").unlink(missing_ok=True)
    is_newest = block == _blocks(stream)[-1]
    if is_newest and b"".join(kept) == data[:end] and _is_torn(data, end):
        os.truncate(block, end)
        log.warning("removed a write that a crash had left unfinished", stream=stream.name, bytes=bad)
        return
    if is_newest and (seq := _lost_tail(data, end, last)):
        # Or the server would give that sequence to the next message, and no gap would show the loss.
        head = _HEAD.pack(_EMPTY, seq | _ERASED, time.time_ns(), 0)
        kept.append(head + highwayhash(key, head[4:20]))
    original = stream.parents[3] / "damaged" / f"{stream.name}-{time.time_ns()}-{block.name}"
    original.parent.mkdir(exist_ok=True)
    os.link(block, original)
    _replace(block, b"".join(kept))
    log.error(
        "a file of embedded NATS was damaged; its intact messages are kept",
        stream=stream.name,
        unreadable_bytes=bad,
        original=str(original),
        remedy="check the disk; `sidecar status` shows whether rows were lost",
    )


def _record(data: bytes, at: int, key: bytes) -> bytes | None:
    """The record that starts here, if it is whole."""
    if at + _EMPTY > len(data):
        return None
    length, _, _, subject = _HEAD.unpack_from(data, at)
    content = _HEAD.size + subject + (4 if length & _HAS_HEADERS else 0)  # after the headers' length
    length &= ~_HAS_HEADERS
    if not content + _SUM <= length <= len(data) - at:
        return None
    record = bytearray(data[at : at + length])
    covered = record[4:20] + record[_HEAD.size : _HEAD.size + subject] + record[content:-_SUM]
    if highwayhash(key, bytes(covered)) != record[-_SUM:]:
        return None
    offset, true = _inner_length(data, at)
    record[offset : offset + len(true)] = true
    return bytes(record)


def _inner_length(data: bytes | mmap.mmap, at: int) -> tuple[int, bytes]:
    """Where a record says at which byte its message begins, and what it should say there.

    The checksum does not cover that field, so a flipped bit in it would hand out a garbled message.
    """
    length, _, _, subject = _HEAD.unpack_from(data, at)
    start, stop = at + _HEAD.size, at + (length & ~_HAS_HEADERS) - _SUM
    if length & _HAS_HEADERS:
        headers = start + subject + 4
        size = max(0, data.find(b"\r\n\r\n", headers, stop) + 4 - headers)
        return _HEAD.size + subject, struct.pack("<I", size)
    found = _SUBJECT.match(data, start, stop)
    return _HEAD.size - 2, struct.pack("<H", len(found[0]) & 0xFFFF if found else 0)


def _is_well_framed(block: Path, *, consecutive: bool = False) -> bool:
    """Looks only at the lengths and, with `consecutive`, the sequences, so most of the file is not read."""
    if not block.stat().st_size:
        return True
    with block.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = last = 0
        while at + _EMPTY <= len(data):
            length, seq, _, _ = _HEAD.unpack_from(data, at)
            offset, true = _inner_length(data, at)
            if data[at + offset : at + offset + len(true)] != true:
                return False
            if not (seq & _TOMBSTONE and length == _EMPTY):
                if consecutive and last and seq != last + 1:
                    return False
                last = seq
            at += max(_EMPTY, length & ~_HAS_HEADERS)
        return at == len(data)


def _is_torn(data: bytes, end: int) -> bool:
    """Whether the bytes from `end` on look like a write that was never synced, and so never acknowledged."""
    length = int.from_bytes(data[end : end + 4], "little") & ~_HAS_HEADERS
    return not data[end:].strip(b"\0") or (len(data) % _SECTOR == 0 and end + max(length, _EMPTY) > len(data))


def _lost_tail(data: bytes, end: int, last: int) -> int:
    """The sequence of a message that began at `end`, in the unreadable end of a block; 0 if there is none."""
    rest = data[end:]
    if len(rest) < _HEAD.size:
        return last + 1 if rest and last else 0
    if len(rest) == _EMPTY:
        return 0
    return last + 1 if last else _HEAD.unpack_from(rest)[1] % (1 << 48)


def _write_config(stream: Path, config: dict[str, Any], write: Callable[[Path, bytes], object]) -> None:
    write(stream / "meta.inf", text := json.dumps(config).encode())
    write(stream / "meta.sum", _config_checksum(stream, text))


def _config_checksum(stream: Path, config: bytes) -> bytes:
    return highwayhash(hashlib.sha256(stream.name.encode()).digest(), config).hex().encode()


def _blocks(stream: Path) -> list[Path]:
    return sorted(stream.glob("msgs/[0-9]*.blk"), key=lambda block: int(block.stem))


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def _ending(file: Path, size: int) -> bytes:
    with file.open("rb") as opened:
        return os.pread(opened.fileno(), min(size, _SUM), max(0, size - _SUM))


def _replace(file: Path, data: bytes) -> None:
    with (new := file.with_name("repair.tmp")).open("wb") as opened:
        opened.write(data)
        opened.flush()
        os.fsync(opened.fileno())
    new.replace(file)
