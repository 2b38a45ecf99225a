"""How the commands reach a running sidecar."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import click

from sidecar.cli.serve import config_option
from sidecar.model import UserError

if TYPE_CHECKING:
    import ssl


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

    def __init__(self, url: str, secret: str = "", tls: "ssl.SSLContext | None" = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.secret = secret
        self._tls = tls
        try:
            self._parts = parts = urlsplit(self.url)
            sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            sound = False
        if not sound or any(mark in self.url for mark in "@?# ") or not self.url.isascii():
            raise UserError("the sidecar's address must look like http://HOST:PORT, with no login in it")
        if not secret.isprintable():
            raise UserError("the token or key must be one line of text")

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
        login = {"Authorization": f"Bearer {self.secret}".encode()} if self.secret else {}
        connection = http.client.HTTPConnection(self._parts.netloc, timeout=timeout)
        if self._parts.scheme == "https":
            connection = http.client.HTTPSConnection(self._parts.netloc, timeout=timeout, context=self._tls)
        failure: type[Away] = NotConnected
        try:
            with contextlib.closing(connection):
                connection.connect()
                failure = Away
                # A refusal can come before the body has been read, and is then waiting to be read.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, target, body, {**login, **(headers or {})})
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
            problem = "refused the token" if self.secret else "needs a token"
            raise UserError(
                f"{self.url} {problem}: run this in the folder where the sidecar was started, with the same "
                "--config. Or set SIDECAR_OPS_TOKEN, or give --token-file DATA_DIR/ops-token"
            )
        if "error" in body and "/v1/ops/" not in str(body["error"]):
            raise (Away if status == 503 else UserError)(body["error"])
        raise UserError(f"{self.url} answered {status}, and not as an ops port does. {hint}")


def read_secret(file: Path | None, *variables: str) -> str:
    """From the file, or else from the first of these variables that is set. `ps` would show a flag."""
    if not file:
        return next(filter(None, map(os.environ.get, variables)), "").strip()
    return file.read_text(errors="replace").strip()


def connect(url: str | None, token_file: Path | None, config: Path | None) -> OpsClient:
    """What the options leave out is taken from the settings and the data folder of the local sidecar."""
    token = read_secret(token_file, "SIDECAR_OPS_TOKEN", "SIDECAR_SERVER__OPS_TOKEN")
    if url and token:
        return OpsClient(url, token)

    from sidecar.cli.local import LocalSidecar

    local = LocalSidecar(config)
    url = Endpoint(url or local.ops_url).url
    return OpsClient(url, token or local.token_for(url), local.tls_for(url))


def connect_ingest(url: str | None, key: str, config: Path | None) -> Endpoint:
    if url:
        return Endpoint(url, key)

    from sidecar.cli.local import LocalSidecar

    local = LocalSidecar(config)
    return Endpoint(local.url, key, local.tls_for(local.url))


def page_link(ops_url: str, token: str) -> str:
    """The token goes in the fragment, which a browser sends to no server."""
    return f"{ops_url}/#token={quote(token)}" if token else ops_url


token_option = click.option(
    "--token-file",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar=["SIDECAR_OPS_TOKEN_FILE", "SIDECAR_SERVER__OPS_TOKEN_FILE"],
    help="Holds the ops token; by default, the local sidecar's. Or set SIDECAR_OPS_TOKEN.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tenant_option = click.option("--tenant", default="default", show_default=True, metavar="NAME")


def with_ops(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--config`, `--ops` and `--token-file`, and passes the command an `OpsClient`."""

    @click.option(
        "--ops",
        "url",
        metavar="URL",
        envvar="SIDECAR_OPS",
        show_envvar=True,
        help="The sidecar's ops port; by default, the local sidecar's.",
    )
    @config_option
    @token_option
    @functools.wraps(command)
    def connected(url: str | None, token_file: Path | None, config: Path | None, **options: Any) -> None:
        command(connect(url, token_file, config), **options)

    return connected
