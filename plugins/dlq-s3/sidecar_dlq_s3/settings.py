"""`[plugins.dlq-s3]`."""

import re

from msgspec import Struct

from sidecar.plugin import Duration, Secret

_ENDPOINT = r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?"
_FOLDER = r"[\w=-][\w.=-]*"
_MAX_PREFIX = 500


class Settings(Struct, frozen=True):
    bucket: str
    prefix: str = "dead-letters"
    endpoint: str = ""
    """Empty for AWS."""
    region: str = ""
    access_key_id: Secret = Secret()
    secret_access_key: Secret = Secret()
    session_token: Secret = Secret()
    timeout: Duration = Duration(20)

    def __post_init__(self) -> None:
        if not _is(r"\w[\w.-]{2,254}", self.bucket):
            raise ValueError('bucket must be a bare name, like "my-archive": folders go in prefix')
        if len(self.prefix) > _MAX_PREFIX or not _is(rf"({_FOLDER}(/{_FOLDER})*/?)?", self.prefix):
            raise ValueError(
                f'prefix must be like "archive/prod": at most {_MAX_PREFIX} letters, digits and "._=-/"'
            )
        if self.endpoint and not _is(_ENDPOINT, self.endpoint):
            raise ValueError('endpoint must be like "https://s3.example.com:9000", with no login in it')
        if not _is(r"[\w-]*", self.region):
            raise ValueError('region must be like "eu-west-1"')
        if self.secrets and not (self.access_key_id and self.secret_access_key):
            raise ValueError("give both access_key_id and secret_access_key, or no credentials at all")
        if not all(_is(r"[!-~]+", secret) for secret in self.secrets):
            raise ValueError("a credential holds a space, a line break or a letter that is not ASCII")
        if not self.timeout:
            raise ValueError("timeout must be more than zero")

    @property
    def secrets(self) -> list[str]:
        return [s.value for s in (self.access_key_id, self.secret_access_key, self.session_token) if s]


def _is(pattern: str, text: str) -> bool:
    return bool(re.fullmatch(pattern, text, re.ASCII))
