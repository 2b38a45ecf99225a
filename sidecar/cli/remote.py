"""How the commands reach a running sidecar."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import click

from sidecar.model import UserError


class Away(UserError):
    """No reply came, or one that says to try again later."""


class NotConnected(Away):
    """Nothing was sent."""


class JsonReply(NamedTuple):
    status: int
    body: dict[str, Any]
    """Empty unless it was a JSON object."""


class Endpoint:
    """One of a sidecar's ports. Proxies in the environment are not used, and redirects are not followed."""

    def __init__(self, url: str, secret: str = "") -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        try:
            self._parts = parts = urlsplit(self.url)
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            sound = False
        if not sound or any(mark in self.url for mark in "@?# ") or not self.url.isascii():
            raise UserError("the sidecar's address must look like http://HOST:PORT, with no login in it")
        if not secret.isprintable():
            raise UserError("the token or key must be one line of text")
        self._login = {"Authorization": f"Bearer {secret}".encode()} if secret else {}

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        body: bytes | None = None,
        headers: Mapping[str, bytes] | None = None,
        timeout: float | None = 120,
    ) -> JsonReply:
        """Raises `Away` if no reply comes. A parameter that is None is left out."""
        import http.client

        given = {name: value for name, value in query.items() if value is not None}
        target = f"{self._parts.path}{path}?{urlencode(given, doseq=True, errors='surrogateescape')}"
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        failure: type[Away] = NotConnected
        try:
            with contextlib.closing(kind(self._parts.netloc, timeout=timeout)) as connection:
                connection.connect()
                failure = Away
                # A refusal can come before the body has been read, and is then waiting to be read.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, target, body, {**self._login, **(headers or {})})
                reply = connection.getresponse()
                status, data = reply.status, reply.read()
        except OSError as error:
            raise failure(f"no answer from {self.url}: {error.strerror or error}") from None
        except http.client.HTTPException:
            raise Away(f"no answer from {self.url}: what came back was not a whole HTTP reply") from None
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(data), dict):
                return JsonReply(status, value)
        return JsonReply(status, {})


class OpsClient(Endpoint):
    def call(self, method: str, route: str, expect: str, **query: Any) -> dict[str, Any]:
        """The reply of /v1/ops/`route`, which has the field `expect`. Raises `UserError` for any other."""
        hint = "--ops or SIDECAR_OPS must name a running sidecar's server.ops_listen"
        try:
            # These routes answer only when their work is done, which can take any time.
            timeout = None if route in ("dlq/purge", "check", "flush") else 120
            status, body = self.request(method, f"/v1/ops/{route}", query, timeout=timeout)
        except Away as error:
            raise Away(f"{error}. {hint}") from None
        if expect in body:
            return body
        if status == 401 and "ops_token" in str(body.get("error")):
            problem = "refused the token" if self._login else "needs a token"
            raise UserError(f"{self.url} {problem}: set SIDECAR_OPS_TOKEN, or give --token-file")
        if "error" in body and "/v1/ops/" not in str(body["error"]):
            raise (Away if status == 503 else UserError)(body["error"])
        raise UserError(f"{self.url} answered {status}, and not as an ops port does. {hint}")


def read_secret(file: Path | None, *variables: str) -> str:
    """From the file, or else from the first of these variables that is set. `ps` would show a flag."""
    if not file:
        return next(filter(None, map(os.environ.get, variables)), "").strip()
    return file.read_text(errors="replace").strip()


def connect(url: str, token_file: Path | None) -> OpsClient:
    # The server's own variables serve too, so a command run in its container needs no options.
    return OpsClient(url, read_secret(token_file, "SIDECAR_OPS_TOKEN", "SIDECAR_SERVER__OPS_TOKEN"))


token_option = click.option(
    "--token-file",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar=["SIDECAR_OPS_TOKEN_FILE", "SIDECAR_SERVER__OPS_TOKEN_FILE"],
    help="Holds server.ops_token. Or set SIDECAR_OPS_TOKEN.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tenant_option = click.option("--tenant", default="default", show_default=True, metavar="NAME")


def with_ops(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--ops` and `--token-file`, and passes the command an `OpsClient`."""

    @click.option(
        "--ops",
        "url",
        metavar="URL",
        default="http://127.0.0.1:9124",
        envvar="SIDECAR_OPS",
        show_default=True,
        show_envvar=True,
        help="The sidecar's ops port.",
    )
    @token_option
    @functools.wraps(command)
    def connected(url: str, token_file: Path | None, **options: Any) -> None:
        command(connect(url, token_file), **options)

    return connected
