"""JWTs as an issuer signs them."""

import time

import jwt

SECRET = "a secret that is long enough for HS256, and even for HS512, which needs 64"


def token(key=SECRET, algorithm="HS256", kid=None, **claims):
    """For the user ann, and good for an hour. A claim that is None is left out."""
    claims = {"sub": "ann", "exp": int(time.time()) + 3600} | claims
    payload = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(payload, key, algorithm, headers={"kid": kid} if kid else None)


def bearer(credential):
    return {"Authorization": f"Bearer {credential}"}
