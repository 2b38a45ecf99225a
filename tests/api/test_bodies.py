import asyncio
import gzip

import lz4.frame
import pytest

from sidecar.formats.compression import compress
from sidecar.testing import eventually
from tests.intake.support import (
    Upload,
    patient,  # noqa: F401
)
from tests.lanes.support import KiB, MiB, noise

ROW = b'{"n":1}\n'
SWELLS = ROW * MiB
LIMITS = {"max_body": "512KiB", "intake_memory": "1MiB"}


def encoded(name):
    return {"Content-Encoding": name}


BAD = {
    "broken JSON": (ROW + b'{"n":', {}, 400, "row 2"),
    "an open array": (b'[{"n":1}', {}, 400, "not closed"),
    "nothing": (b"", {}, 400, "no rows"),
    "deep nesting": (b'{"n":' + b"[" * 100_000 + b"]" * 100_000 + b"}", {}, 400, "nest"),
    "too big": (ROW * (64 * KiB + 1), {}, 413, "server.max_body"),
    "gzip that swells": (gzip.compress(SWELLS, 1), encoded("gzip"), 413, "after decompression"),
    "zstd that swells": (compress(SWELLS), encoded("zstd"), 413, "after decompression"),
    "lz4 that swells": (lz4.frame.compress(SWELLS), encoded("lz4"), 413, "after decompression"),
    "frames of nothing": (compress(b"") * 70 * KiB, encoded("zstd"), 413, "server.max_body"),
    "gzip cut short": (gzip.compress(ROW * 100)[:-4], encoded("gzip"), 400, "cut short"),
    "not gzip": (ROW, encoded("gzip"), 400, "not valid gzip"),
    "an unknown encoding": (ROW, encoded("xz"), 415, "'xz'"),
    "an unknown type": (ROW, {"Content-Type": "image/png"}, 415, "image/png"),
    "an unknown charset": (ROW, {"Content-Type": "text/csv; charset=klingon"}, 415, "klingon"),
}


@pytest.fixture
async def sidecar(start_sidecar, database):
    await database.create("t")
    return await start_sidecar(server=LIMITS)


async def assert_untouched(sidecar):
    context = sidecar.app.context
    await eventually(lambda: context.in_hand, 0)
    await context.namespace.refresh_lanes()
    assert (context.namespace.lanes, context.resources.bodies.used) == ({}, 0)


async def test_bad_bodies(sidecar):
    """Each gets a 4xx that names the cause, stores nothing and keeps no memory."""
    for name, (body, headers, status, says) in BAD.items():
        reply = await sidecar.post("t", body, headers=headers)
        assert (reply.status, says.lower() in reply.json["error"].lower()) == (status, True), (
            name,
            reply.body,
        )
    await assert_untouched(sidecar)


async def test_a_body_of_the_limit_is_taken(sidecar):
    """Plain or compressed."""
    body = ROW * 64 * KiB
    assert (await sidecar.ingest("t", body))["accepted"] == 64 * KiB
    assert (await sidecar.ingest("t", gzip.compress(body, 0), headers=encoded("gzip")))[
        "accepted"
    ] == 64 * KiB


@pytest.mark.parametrize(
    ("header", "body"),
    [("Content-Length: 800", ROW * 10), ("Transfer-Encoding: chunked", b"8\r\n" + ROW + b"\r\n")],
    ids=["by length", "chunked"],
)
async def test_a_cut_off_upload(sidecar, header, body):
    """The rows that did come are not stored, whole as they are, whether or not the client still listens."""
    listening, gone = [await Upload.begin(sidecar, "t", header, body=body) for _ in range(2)]
    await eventually(lambda: sidecar.app.context.in_hand, 2)
    listening.writer.write_eof()
    gone.writer.transport.abort()
    status, text = await listening.answer()
    assert status == 400 and "cut off" in text
    await assert_untouched(sidecar)


async def test_a_whole_upload_may_half_close(sidecar):
    """As `nc` does. It gets its answer."""
    upload = await Upload.begin(sidecar, "t?wait=true", "Content-Length: 8", body=ROW)
    upload.writer.write_eof()
    assert (await upload.answer())[0] == 200


async def test_a_length_over_the_limit_is_refused_unread(sidecar):
    """The client need not send a gigabyte to hear it."""
    assert (await (await Upload.begin(sidecar, "t", f"Content-Length: {2**30}")).answer())[0] == 413


async def test_a_stalled_upload_is_ended(sidecar):
    """It cannot keep its memory for ever."""
    await sidecar.restart(server={"body_timeout": "50ms"})
    status, text = await (await Upload.begin(sidecar, "t", "Content-Length: 800", body=ROW)).answer()
    assert status == 408 and "server.body_timeout" in text
    await assert_untouched(sidecar)


@pytest.mark.parametrize("encoding", ["", "lz4"])
async def test_slow_clients_share_an_allowance(sidecar, encoding):
    """Those beyond it get 503, also for bytes not yet inflated. A prompt client is served meanwhile."""
    context, headers, body = sidecar.app.context, ["Content-Length: 400000"], ROW * 25 * KiB
    if encoding:  # the start of one large block, which gives nothing until it is whole
        frame = lz4.frame.compress(
            noise(MiB).hex().encode() + ROW * KiB, block_size=lz4.frame.BLOCKSIZE_MAX4MB, compression_level=3
        )
        headers, body = [*headers, "Content-Encoding: lz4"], frame[: len(body)]
    uploads = [await Upload.begin(sidecar, "t", *headers, body=body) for _ in range(12)]
    answers = [asyncio.create_task(upload.answer()) for upload in uploads]
    await eventually(lambda: sum(answer.done() for answer in answers) >= 9)
    assert context.resources.bodies.used <= 2 * MiB // 3
    assert (await (await Upload.begin(sidecar, "t", "Content-Length: 8", body=ROW)).answer())[0] == 200
    for upload, answer in zip(uploads, answers, strict=True):
        if not answer.done():
            upload.writer.write_eof()
    refusals = [text for status, text in await asyncio.gather(*answers) if status == 503]
    assert len(refusals) >= 9 and all("server.intake_memory" in text for text in refusals)
    await eventually(lambda: context.resources.bodies.used, 0)


async def test_connections_are_bounded(sidecar):
    """One too many is told to come back."""
    await sidecar.restart(server={"max_connections": 2})
    held = [await Upload.begin(sidecar, "t", "Content-Length: 8") for _ in range(2)]
    await eventually(lambda: sidecar.app.context.in_hand, 2)
    assert (await (await Upload.begin(sidecar, "t", "Content-Length: 0")).answer())[0] == 503
    for upload in held:
        upload.writer.write(ROW)
        assert (await upload.answer())[0] == 200
