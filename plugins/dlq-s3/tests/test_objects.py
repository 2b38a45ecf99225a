"""Keys, bodies, settings and errors, which need no S3 server."""

import base64
import gzip
import json
import random
import re
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from sidecar_dlq_s3 import Settings, objects
from sidecar_dlq_s3.bucket import Bucket

from sidecar.plugin import DeadLetter, DeadLetters, Shape, UserError
from sidecar.testing import read_settings

GOOD = {
    "bucket": "archive",
    "endpoint": "http://127.0.0.1:1",
    "access_key_id": "KEY",
    "secret_access_key": "HUSH",
}


def event(payloads=(b"{}\n",), tenant="default", table="db.t"):
    common = {
        "tenant": tenant,
        "table": table,
        "reason": "bad_row",
        "code": 27,
        "error": "no\n",
        "sidecar": "pod",
    }
    letters = tuple(
        DeadLetter(
            id=str(n),
            position=str(n),
            received_at=0,
            failed_at=86400.5,
            shape=Shape(header=data),
            payload=data,
            **common,
        )
        for n, data in enumerate(payloads)
    )
    return DeadLetters(tenant=tenant, table=table, letters=letters, token="a-1")


def test_exact_bytes():
    """Any payload and header can be recovered from its one line, and a repeat gives the same object."""
    dice = random.Random(1)
    payloads = [b"", "é\u2028\ufffd\n".encode(), *(dice.randbytes(dice.randrange(5)) for _ in range(500))]
    body = objects.body(event(payloads), "prod")
    lines = [json.loads(line) for line in gzip.decompress(body).splitlines()]
    for name in ("payload", "header"):
        assert [base64.b64decode(x[f"{name}_base64"]) or x[name].encode() for x in lines] == payloads
    assert lines[0]["failed_at"] == "1970-01-02T00:00:00.500000Z"
    assert body == objects.body(event(payloads), "prod")


def test_the_readme_names_every_field():
    """So that a query can be written from it."""
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    line = json.loads(gzip.decompress(objects.body(event(), "")))
    assert [name for name in (*line, *Settings.__struct_fields__) if f"`{name}`" not in readme] == []


def test_names_stay_in_their_folder():
    """Whatever a table is called, its key has the same depth, no glob, and a length that S3 takes."""
    assert (
        objects.key("p/", event(tenant="..", table="a/../{*}?é"))
        == "p/_./a_..______/1970-01-02/a-1.ndjson.gz"
    )
    assert objects.key("", event()) == "default/db.t/1970-01-02/a-1.ndjson.gz"
    assert len(objects.key("p" * 500, event(tenant="t" * 1000, table="é" * 500))) < 900


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"bucket": "s3://archive/x"}, "bare name"),
        ({"prefix": "a/../b"}, "prefix must"),
        ({"endpoint": "127.0.0.1:9000"}, "endpoint must"),
        ({"endpoint": "http://me:HUSH@127.0.0.1"}, "no login"),
        ({"region": "eu west"}, "region must"),
        ({"access_key_id": ""}, "give both"),
        ({"session_token": "HUSH\nHUSH"}, "line break"),
        ({"timeout": "0s"}, "more than zero"),
    ],
)
def test_bad_settings(change, words):
    """The error names the remedy, and no secret."""
    with pytest.raises(UserError, match=f"plugins.dlq-s3: .*{words}") as raised:
        read_settings(Settings, "dlq-s3", GOOD | change)
    assert "HUSH" not in str(raised.value)


@pytest.mark.parametrize(
    "opening", ["<Error><Code>Denied</Code><Message>No</Message>", "Denied, says a gateway: "]
)
async def test_an_error_that_echoes_the_request(opening):
    """AWS does that with a bad signature. The cause is kept, and the credentials are not."""

    async def refuse(request):
        echo = request.headers["Authorization"] + request.headers["X-Amz-Security-Token"]
        return web.Response(status=403, text=opening + echo)

    async with RawTestServer(refuse, host="127.0.0.1") as server:
        changes = {"endpoint": str(server.make_url("")), "session_token": "TOKEN"}
        bucket = Bucket(read_settings(Settings, "dlq-s3", GOOD | changes))
        with pytest.raises(UserError, match="Denied") as raised:
            await bucket.put("key", b"body")
    assert not re.search("KEY|HUSH|TOKEN", str(raised.value))
