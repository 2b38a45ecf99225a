"""Finds the sidecar that runs on this machine, from its settings or its data folder."""

import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from sidecar.settings import contact
from sidecar.settings.load import Source
from sidecar.settings.types import Address

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


class LocalSidecar:
    def __init__(self, config: Path | None) -> None:
        self._server = server = Source(config).load_server()
        self._folder = Path(server.data_dir)
        # A relative data folder lies where the sidecar was started, which is often beside its settings.
        if config and not self._folder.exists():
            self._folder = config.parent / self._folder

        addresses = contact.Addresses(
            server.listen.url(tls=bool(server.cert_file)),
            server.ops_listen.url(tls=server.ops_tls),
            server.cert_file,
        )
        # A settings file is believed first, since sidecars on external NATS may share a folder.
        if not (config and server.listen.port and server.ops_listen.port):
            addresses = contact.read_addresses(self._folder) or addresses
        self.url = _connectable(addresses.url)
        self.ops_url = _connectable(addresses.ops_url)
        self._cert_file = addresses.cert_file

    def token_for(self, url: str) -> str:
        """Empty unless `url` is this sidecar's ops port, so that its token is sent to no other."""
        if not _address(self.ops_url).answers(url):
            return ""
        if self._server.ops_token:
            return self._server.ops_token.value
        file = self._folder / contact.TOKEN_FILE
        return file.read_text().strip() if file.exists() else ""

    def tls_for(self, url: str) -> ssl.SSLContext | None:
        """Trusts this sidecar's own certificate alone, which seldom names the address that it listens on."""
        if url not in (self.url, self.ops_url) or not url.startswith("https:"):
            return None
        own = _CERTIFICATE.search(Path(self._cert_file).read_text(errors="replace"))
        if not own:
            return None
        context = ssl.create_default_context(cadata=own[0])
        context.check_hostname = False
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


def _address(url: str) -> Address:
    return Address.parse(urlsplit(url).netloc)


def _connectable(url: str) -> str:
    address = _address(url)
    host = _LOOPBACK_FOR.get(address.host, address.host)
    return Address(host, address.port).url(tls=url.startswith("https:"))
