import contextlib
import gzip
import json
import os
import secrets

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from sidecar.testing import Port, Process, Proxy, eventually, need, running

LOGINS = {"first-key-id": "first-secret", "second-key-id": "second-secret"}


@pytest.fixture(autouse=True)
def no_ambient_aws(monkeypatch):
    """Neither the library nor an engine started by a test may find, or look for, a real account."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def s3_url(tmp_path_factory):
    """SeaweedFS, on loopback alone and with its telemetry off."""
    weed, folder = need("weed"), tmp_path_factory.mktemp("weed")
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        for key, secret in LOGINS.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: Port() for name in names}
    flags = {name: port.number for name, port in ports.items()} | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 16,
        "volume.max": 200,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with Process(command, folder / "log"):
        yield f"http://{ports['s3.port'].address}"


class Archive:
    """A bucket of the test's own."""

    def __init__(self, url):
        self.url = url
        self.name = f"test-{secrets.token_hex(4)}"
        self.key, self.secret = next(iter(LOGINS.items()))
        self._store = S3Store(
            self.name,
            endpoint=url,
            region="us-east-1",
            access_key_id=self.key,
            secret_access_key=self.secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    async def create(self):
        """SeaweedFS makes a bucket at an administrator's first write."""
        with contextlib.suppress(BaseError, OSError):
            await self._store.put_async("ready", b"yes")
            await self._store.delete_async("ready")
            return True

    async def keys(self):
        return sorted(found["path"] for found in await self._store.list().collect_async())

    async def bodies(self):
        objects = [await self._store.get_async(key) for key in await self.keys()]
        return [bytes(await found.bytes_async()) for found in objects]

    async def lines(self):
        bodies = await self.bodies()
        return [json.loads(line) for body in bodies for line in gzip.decompress(body).splitlines()]

    async def payloads(self):
        return [line["payload"].strip() for line in await self.lines()]


@pytest.fixture
async def archive(s3_url):
    made = Archive(s3_url)
    await eventually(made.create, timeout=120)
    return made


@pytest.fixture
async def s3_proxy(s3_url):
    async with running(Proxy(s3_url)) as between:
        yield between


@pytest.fixture
def start(start_sidecar, archive):
    """Starts a sidecar with the installed plugin enabled by name, and `settings` laid over its own."""

    async def start(settings=None, *, also=(), **sections):
        login = {"access_key_id": archive.key, "secret_access_key": archive.secret}
        own = {"bucket": archive.name, "endpoint": archive.url, "region": "us-east-1", **login}
        plugins = {"enabled": ["dlq-s3", *also], "dlq-s3": own | (settings or {})}
        return await start_sidecar(plugins=plugins, **sections)

    return start
