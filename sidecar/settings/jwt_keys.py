"""The keys that JWTs are verified with. Each is bound to one algorithm, which a token cannot choose."""

import functools

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from jwt import PyJWK, PyJWTError
from jwt.algorithms import ECAlgorithm, HMACAlgorithm, OKPAlgorithm, RSAAlgorithm

from sidecar.units import Secret


@functools.lru_cache(256)
def configured_key(secret: Secret, public_key: Secret, algorithm: str | None) -> PyJWK:
    """Without `algorithm`, the usual one for the kind of key. Raises ValueError, which quotes no key."""
    try:
        if secret:
            described = HMACAlgorithm.to_jwk(secret.value, as_dict=True)
        else:
            described = _describe_public_key(public_key.value.encode())
        key = PyJWK(described, algorithm)
        key.Algorithm.prepare_key(key.key)
    except (ValueError, PyJWTError, UnsupportedAlgorithm):
        kind = "secret must be random text" if secret else "public_key must be a key or a certificate in PEM"
        raise ValueError(f"{kind} that suits {algorithm or 'JWTs'}, and not a private key") from None
    if weakness := key.Algorithm.check_key_length(key.key):
        raise ValueError(f"the key could be guessed, so use a longer one. {weakness}")
    return key


def _describe_public_key(pem: bytes) -> dict[str, object]:
    if b"BEGIN CERTIFICATE" in pem:
        key: object = x509.load_pem_x509_certificate(pem).public_key()
    else:
        key = load_pem_public_key(pem)
    if isinstance(key, rsa.RSAPublicKey):
        return RSAAlgorithm.to_jwk(key, as_dict=True)
    if isinstance(key, ec.EllipticCurvePublicKey):
        return ECAlgorithm.to_jwk(key, as_dict=True)
    return OKPAlgorithm.to_jwk(key, as_dict=True)  # type: ignore[call-overload, no-any-return]
