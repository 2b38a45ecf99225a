"""A login by `.creds` file, on a server in operator mode."""

import base64
import json
import secrets

import nkeys
import pytest

from sidecar.model import UserError
from tests.lanes.support import NO_LOGIN, OwnNats

UNLIMITED = {"subs": -1, "data": -1, "payload": -1}
CREDS = """-----BEGIN NATS USER JWT-----
{jwt}
------END NATS USER JWT------

-----BEGIN USER NKEY SEED-----
{seed}
------END USER NKEY SEED------
"""


def new_key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(secrets.token_bytes(32), prefix))


def jwt(issuer, subject, kind, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    who = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, who | {"nats": {"type": kind, "version": 2, **claims}}
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer.sign(signed))).decode()


async def test_a_creds_file(start_sidecar, database, tmp_path):
    """One that the server's account issued delivers; another's, or a missing one, stops the start."""
    operator, user = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_USER)
    system, ours, stranger = (new_key(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(3))
    limits = UNLIMITED | {"conn": -1, "disk_storage": -1, "streams": -1}
    accounts = {
        system.public_key.decode(): jwt(operator, system, "account"),
        ours.public_key.decode(): jwt(operator, ours, "account", limits=limits),
    }
    config = (
        f"operator: {jwt(operator, operator, 'operator')}\nsystem_account: {system.public_key.decode()}\n"
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
    )
    for name, account in ("ours", ours), ("strangers", stranger):
        text = CREDS.format(jwt=jwt(account, user, "user", **UNLIMITED), seed=user.seed.decode())
        (tmp_path / name).write_text(text)

    await database.create("t")
    async with OwnNats(tmp_path, config) as server:

        def start(name):
            return start_sidecar(nats=NO_LOGIN | {"url": server.url, "creds_file": str(tmp_path / name)})

        for name, words in ("strangers", "refused our login"), ("absent", "creds_file: cannot read"):
            with pytest.raises(UserError, match=words):
                await start(name)
        sidecar = await start("ours")
        await sidecar.ingest("t", [{"n": 1}], wait=True)
        assert await database.column("t") == [1]
        await sidecar.stop()
