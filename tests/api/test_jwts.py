"""Which JWTs are taken, and what their holders can and cannot do."""

import asyncio
import base64
import hmac
import json
import time

import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from sidecar.api import jwks, jwts
from sidecar.model import UserError
from sidecar.plugin import hookimpl
from sidecar.settings.load import Source
from sidecar.testing import eventually
from tests.api.tokens import SECRET, bearer, token
from tests.certificates import issue

COLUMNS = "n UInt8, user_id String"
BY_SUB = {"secret": SECRET, "claims": {"user_id": "sub"}}


def with_jwt(**changes):
    return {"tenants": {"default": {"jwt": BY_SUB | changes}}}


def public_pem(key):
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


async def status_for(sidecar, credential, table="t", **options):
    return (await sidecar.post(table, [{"n": 1}], headers=bearer(credential), **options)).status


async def test_a_claim_replaces_whatever_the_row_says(start_sidecar, database):
    await database.create("t", COLUMNS)
    sidecar = await start_sidecar(**with_jwt())
    bodies = [
        b'{"n":1}',
        b'{"n":2,"user_id":"bob"}',
        b'[{"User ID":"bob","n":3}]',
        b'{"n":4,"user_id":"bob","USER-ID":"bob","user\\u005fid":7}',
        '{"n":5,"ｕser_id":null}'.encode(),
        b'{\n "n": 6,\n "user_id": {"a": 1}\n}',
        b"n,user_id\n7,bob\n",
        "User Id\tn\nbob\t8\n".encode("utf-16"),
        b"n\n9\n",
        b"{ }",
    ]
    for body in bodies:
        for options in ({}, {"ignore_unknown": True}):
            assert (await sidecar.ingest("t", body, headers=bearer(token()), **options))["accepted"] == 1
    await eventually(
        lambda: database.column("t", "[toString(n), user_id]"), [[str(n // 2), "ann"] for n in range(20)]
    )


async def test_claims_are_set_while_the_table_is_not_known(start_sidecar, database, proxy):
    """The rows are then checked at delivery, which must find no other spelling left."""
    await database.create("t", COLUMNS)
    await proxy.stop()
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, **with_jwt())
    await sidecar.ingest("t", b'{"n":1,"User ID":"bob"}\n{"n":2,"user_id":"bob",}', headers=bearer(token()))
    await proxy.start()
    await eventually(lambda: database.column("t", "[toString(n), user_id]"), [["1", "ann"]])
    [letter] = await eventually(sidecar.dead_letters)
    assert letter["payload"].startswith('{"user_id":"ann",')


async def test_claims_of_other_types_and_places(start_sidecar, database):
    await database.create("t", "n UInt8, id UInt64, `org.id` String, `org.name` String, roles Array(String)")
    claims = {"id": "sub", "org.id": "app.org", "roles": "https://example.com/roles"}
    sidecar = await start_sidecar(**with_jwt(claims=claims))
    others = {"app": {"org": "acme"}, "https://example.com/roles": ["a'b"]}
    for sub in (7, "7"):
        for body in (b'{"org":{"id":"evil","name":"x"}}', b"org.id,org.name\nevil,x\n"):
            await sidecar.ingest("t", body, headers=bearer(token(sub=sub, **others)))
    stored = "(toUInt8(id), `org.id`, `org.name`, roles)"
    await eventually(lambda: database.column("t", stored), [[7, "acme", "x", ["a'b"]]] * 4)
    assert await status_for(sidecar, token(sub="ann", **others)) == 400


async def test_plugins_see_the_claims_and_not_what_the_row_said(start_sidecar, database):
    class Upper:
        @hookimpl
        def before_store(self, event):
            return [row | {"user_id": row["user_id"].upper()} for row in event.rows]

    await database.create("t", COLUMNS)
    plugins = {"with_plugins": {"upper": Upper}, "tables": {"t": {"plugins": ["upper"]}}}
    sidecar = await start_sidecar(**plugins, **with_jwt())
    await sidecar.ingest("t", [{"User ID": "bob"}], headers=bearer(token()), wait=True)
    assert await database.column("t", "user_id") == ["ANN"]


async def test_tokens_that_will_not_do_get_401(start_sidecar, database):
    await database.create("t", COLUMNS)
    sidecar = await start_sidecar(**with_jwt(issuer="us", audience="ingest"))
    now, ours = int(time.time()), {"iss": "us", "aud": ["web", "ingest"]}
    head, _, signature = token(**ours).split(".")
    refused = {
        token(**ours, exp=now - 1): "expired",
        token(**ours, exp=None): '"exp" claim',
        token(**ours, exp="soon"): "must be an integer",
        token(**ours, nbf=now + 3600): "not yet valid",
        token(**ours, sub=None): '"sub" claim',
        token(**ours, sub=""): '"sub" claim',
        token(**ours, key=None, algorithm="none"): "signature",
        token(**ours, algorithm="HS512"): "algorithm",
        token(**ours, key=new_key(), algorithm="ES256"): "algorithm",
        token(**ours, key=SECRET.upper()): "signature",
        f"{head}.{token(**ours, sub='bob').split('.')[1]}.{signature}": "signature",
        token(iss="them", aud="ingest"): "jwt.issuer",
        token(iss="us", aud="web"): "jwt.audience",
        token(iss="us"): '"aud" claim',
        token(**ours, padding="x" * 8000): "8,000 bytes",
        "e30.e30.": "no algorithm",
        "é.é.é": "cannot be read",
    }
    for credential, cause in refused.items():
        reply = await sidecar.post("t", [{"n": 1}], token=credential)
        assert (reply.status, cause in reply.json["error"]) == (401, True), reply.body
    assert not sidecar.app.context.namespace.lanes
    # The issuer's clock may be a little ahead.
    assert await status_for(sidecar, token(**ours, iat=now + 20, nbf=now + 20)) == 200


async def test_a_token_that_has_worked_ends_with_its_time_or_its_secret(start_sidecar, database):
    await database.create("t", COLUMNS)
    sidecar = await start_sidecar(**with_jwt())
    lasting = token()
    assert await status_for(sidecar, lasting) == 200

    async def use_a_brief_token():
        brief = token(exp=int(time.time()) + 1)
        return brief if await status_for(sidecar, brief) == 200 else None

    brief = await eventually(use_a_brief_token)
    await asyncio.sleep(jwt.decode(brief, options={"verify_signature": False})["exp"] - time.time() + 0.01)
    assert await status_for(sidecar, brief) == 401
    await sidecar.reload(**with_jwt(secret=SECRET.upper()))
    assert [await status_for(sidecar, each) for each in (lasting, token(SECRET.upper()))] == [401, 200]


async def test_public_keys_of_each_kind(start_sidecar, database, tmp_path):
    """A token that uses the public key as a secret is refused."""
    await database.create("t")
    issued, rsa_key, edwards = (
        issue(tmp_path),
        rsa.generate_private_key(65537, 2048),
        ed25519.Ed25519PrivateKey.generate(),
    )
    signers = [
        ({"public_key_file": str(issued.cert)}, issued.key.read_text(), "ES256"),
        ({"public_key": public_pem(rsa_key)}, rsa_key, "RS256"),
        ({"public_key": public_pem(rsa_key), "algorithm": "PS256", "audience": "ps"}, rsa_key, "PS256"),
        ({"public_key": public_pem(edwards)}, edwards, "EdDSA"),
    ]
    sidecar = await start_sidecar(tenants={name: {"jwt": settings} for settings, _, name in signers})
    for settings, key, name in signers:
        assert await status_for(sidecar, token(key, name, aud=settings.get("audience"))) == 200
        assert await eventually(lambda name=name: sidecar.status("t", name))

    signed = token().rpartition(".")[0]
    digest = hmac.digest(public_pem(rsa_key).encode(), signed.encode(), "sha256")
    assert (
        await status_for(sidecar, f"{signed}.{base64.urlsafe_b64encode(digest).decode().rstrip('=')}") == 401
    )
    assert await status_for(sidecar, token(rsa_key, "RS512")) == 401


async def test_tenants_that_share_a_key_are_told_apart_by_audience(start_sidecar, database):
    await database.create("t")
    sidecar = await start_sidecar(
        tenants={name: {"jwt": {"secret": SECRET, "audience": name}} for name in "ab"}
    )
    assert [await status_for(sidecar, token(aud=name)) for name in ("b", "c", None)] == [200, 401, 401]
    reply = await sidecar.post("t", [{"n": 1}], headers=bearer(token(aud="b")) | {"X-Tenant-ID": "a"})
    assert reply.status == 401
    assert [key.tenant for key in sidecar.app.context.namespace.lanes] == ["b"]


async def test_a_jwt_has_fewer_rights_than_a_key(start_sidecar, database):
    """The key goes first each time, so that what is cached for its URL could serve the JWT."""
    await database.create("t", COLUMNS)
    await database.create("private", COLUMNS)
    await database.create("t_without", "n UInt8, userid String")
    sidecar = await start_sidecar(tenants={"default": {"keys": ["key"], "jwt": BY_SUB | {"tables": ["t*"]}}})
    for table, options in [
        ("private", {}),
        ("t", {"read_as": "FORMAT JSONEachRow"}),
        ("t_without", {}),
        ("t_without", {"ignore_unknown": True}),
    ]:
        assert [await status_for(sidecar, each, table, **options) for each in ("key", token())] == [200, 403]

    asking = {"X-Sidecar-Receipt": "true"}
    assert (await sidecar.post("t", [{"n": 1}], headers=bearer(token()) | asking)).status == 403
    params = {
        "table": "t",
        "id": (await sidecar.ingest("t", [{}], headers=bearer("key") | asking))["receipt"],
    }
    reply = await sidecar.request("GET", f"{sidecar.url}/v1/receipt", params=params, headers=bearer(token()))
    assert reply.status == 403


async def test_a_user_is_not_told_clickhouses_message(start_sidecar, database):
    """It can quote other rows. The dead letter has it, and names no token."""
    await database.create("t", f"{COLUMNS}, CONSTRAINT small CHECK n < 100")
    sidecar = await start_sidecar(**with_jwt())
    reply = await sidecar.ingest("t", [{"n": 1}, {"n": 200}], headers=bearer(token()), wait=True)
    [error], [letter] = reply["errors"], await sidecar.dead_letters()
    assert (error["row"], "code 469" in error["error"], "small" in error["error"]) == (2, True, False)
    assert "small" in letter["error"]
    assert letter["sender"]["login"] == "jwt"


async def test_users_do_not_share_idempotency_keys(start_sidecar, database):
    """A user's retry is recognised under a renewed token."""
    await database.create("t", COLUMNS)
    sidecar = await start_sidecar(**with_jwt())
    for credential in (token(), token(sub="bob"), token(jti="renewed")):
        await sidecar.ingest(
            "t", [{"n": 1}], headers=bearer(credential) | {"Idempotency-Key": "1"}, wait=True
        )
    assert await database.column("t", "user_id") == ["ann", "bob"]


async def test_a_long_claim_cannot_swell_a_small_body(start_sidecar, database):
    await database.create("t", COLUMNS)
    sidecar = await start_sidecar(**with_jwt())
    assert (await sidecar.post("t", b"{}\n" * 50_000, headers=bearer(token(sub="x" * 4000)))).status == 413


class Issuer:
    """Serves a JWKS on loopback."""

    def __init__(self):
        self.keys, self.extra, self.fetches, self.fault = {"first": new_key()}, [], 0, None
        self.server = RawTestServer(self._serve)

    def sign(self, kid, **claims):
        return token(self.keys[kid], "ES256", kid, **claims)

    async def _serve(self, request):
        self.fetches += 1
        if self.fault:
            return web.Response(**self.fault)
        to_jwk = jwt.algorithms.ECAlgorithm.to_jwk
        listed = [json.loads(to_jwk(key.public_key())) | {"kid": kid} for kid, key in self.keys.items()]
        return web.json_response({"keys": [*self.extra, *listed]})


@pytest.fixture
async def issuer(database, monkeypatch):
    monkeypatch.setattr(jwks, "SPACING_SECONDS", 0.05)
    await database.create("t", COLUMNS)
    issuer = Issuer()
    async with issuer.server:
        issuer.settings = with_jwt(secret="", jwks_url=str(issuer.server.make_url("/jwks.json")))
        yield issuer


async def test_keys_are_added_and_withdrawn_at_their_url(start_sidecar, issuer, monkeypatch):
    """A new key works at once. A published secret, or a key for encryption, never does."""
    monkeypatch.setattr(jwts, "TRUSTED_SECONDS", 0.05)
    encrypting = new_key()
    issuer.extra = [
        jwt.algorithms.HMACAlgorithm.to_jwk(SECRET, as_dict=True),
        jwt.algorithms.ECAlgorithm.to_jwk(encrypting.public_key(), as_dict=True) | {"use": "enc"},
        {"kty": "of the future"},
    ]
    sidecar, old = await start_sidecar(**issuer.settings), issuer.sign("first")
    assert await status_for(sidecar, old) == 200
    for forged in (token(), token(encrypting, "ES256"), token(new_key(), "ES256", "first")):
        assert await status_for(sidecar, forged) == 401

    issuer.keys = {"second": new_key()}
    assert await status_for(sidecar, issuer.sign("second")) == 200
    await eventually(lambda: status_for(sidecar, old), 401)


async def test_a_withdrawn_key_is_noticed_unasked(start_sidecar, issuer, monkeypatch):
    monkeypatch.setattr(jwks, "REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(jwts, "TRUSTED_SECONDS", 0.05)
    sidecar, old = await start_sidecar(**issuer.settings), issuer.sign("first")
    assert await status_for(sidecar, old) == 200
    issuer.keys = {"second": new_key()}
    await eventually(lambda: status_for(sidecar, old), 401)


async def test_unknown_keys_share_their_fetches(start_sidecar, issuer, monkeypatch):
    monkeypatch.setattr(jwks, "SPACING_SECONDS", 1)
    sidecar, key = await start_sidecar(**issuer.settings), new_key()
    forged = [token(key, "ES256", f"key {n}") for n in range(40)]
    assert set(await asyncio.gather(*(status_for(sidecar, each) for each in forged))) == {401}
    assert issuer.fetches < 10


async def test_fetched_keys_outlast_an_outage_and_a_restart(start_sidecar, issuer):
    """Before any have been fetched, a token is neither taken nor called wrong."""
    issuer.fault = {"status": 500}
    sidecar = await start_sidecar(**issuer.settings)
    assert await status_for(sidecar, issuer.sign("first")) == 503
    issuer.fault = None
    assert await status_for(sidecar, issuer.sign("first")) == 200

    stranger = token(new_key(), "ES256", "unknown")
    for number, text in enumerate(("<html>", '{"keys": []}', '{"keys": [{"kty": []}]}', " " * 300_000)):
        issuer.fault = {"text": text}
        assert await status_for(sidecar, stranger) == 401
        assert await status_for(sidecar, issuer.sign("first", jti=number)) == 200
    await issuer.server.close()
    await sidecar.restart()
    assert [await status_for(sidecar, each) for each in (issuer.sign("first"), stranger)] == [200, 401]


@pytest.mark.parametrize(
    ("tenant", "message"),
    [
        ({"jwt": {}}, "exactly one of"),
        ({"jwt": {"secret": SECRET, "jwks_url": "https://login.example"}}, "exactly one of"),
        ({"jwt": {"secret": "hunter2"}}, "use a longer one"),
        ({"jwt": {"secret": SECRET, "algorithm": "RS256"}}, "suits RS256"),
        ({"jwt": {"secret": SECRET, "algorithm": "none"}}, "algorithm"),
        ({"jwt": {"secret": public_pem(new_key())}}, "secret must be random text"),
        ({"jwt": {"public_key": "hunter2"}}, "in PEM"),
        ({"jwt": {"public_key": public_pem(new_key()), "algorithm": "HS256"}}, "suits HS256"),
        ({"jwt": {"public_key": public_pem(new_key()), "algorithm": "ES384"}}, "suits ES384"),
        ({"jwt": {"jwks_url": "login.example"}}, "must look like"),
        ({"jwt": {"secret": SECRET, "claim": {}}}, "did you mean claims"),
        ({"jwt": {"secret": SECRET.upper(), "issuer": "us"}}, "would take the same JWTs"),
        ({"origins": ["app.example.com"]}, "is not an origin"),
        ({"origins": ["https://app.example.com/page"]}, "with no path"),
        ({"origins": ["*"]}, "is not an origin"),
    ],
)
def test_settings_that_will_not_do(tenant, message):
    tenants = {"default": {"jwt": {"secret": SECRET.upper()}}, "web": tenant}
    with pytest.raises(UserError, match=message) as raised:
        Source(
            environment={}, overrides={"clickhouse": {"url": "http://localhost:8123"}, "tenants": tenants}
        ).load()
    assert "hunter2" not in str(raised.value)
