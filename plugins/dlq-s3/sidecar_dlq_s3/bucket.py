"""The only code that talks to S3."""

import re
from datetime import timedelta
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import S3Store

from sidecar.plugin import UserError

from .settings import Settings

_MAX_ERROR = 1000


class Bucket:
    def __init__(self, settings: Settings) -> None:
        """Touches no server. What the settings leave out comes from the usual `AWS_*` variables."""
        self._settings = settings
        given = {
            "aws_endpoint_url_s3": settings.endpoint.rstrip("/"),
            "region": settings.region,
            "access_key_id": settings.access_key_id.value,
            "secret_access_key": settings.secret_access_key.value,
            "session_token": settings.session_token.value,
            "checksum_algorithm": "SHA256",  # A bucket with Object Lock refuses an object without a checksum.
        }
        config: Any = {name: value for name, value in given.items() if value}
        self._store = S3Store(
            settings.bucket,
            config=config,
            client_options={
                "allow_http": settings.endpoint.startswith("http://"),
                "timeout": timedelta(seconds=settings.timeout),
            },
            retry_config={"max_retries": 0},  # the sidecar retries, with its own backoff
        )

    async def put(self, key: str, body: bytes) -> None:
        """Returns once S3 has the whole object. Its errors hold no credential."""
        try:
            # In one request: an interrupted multipart upload would leave parts to be paid for.
            await self._store.put_async(key, body, use_multipart=False)
        except (BaseError, OSError) as error:
            # After its message S3 echoes the request, with its key and token, wherever those came from.
            cause = re.split(r"</Message>|\n\nDebug source:", str(error))[0]
            for secret in self._settings.secrets:
                cause = cause.replace(secret, "***")
            raise UserError(f"cannot write to bucket {self._settings.bucket}: {cause[:_MAX_ERROR]}") from None
