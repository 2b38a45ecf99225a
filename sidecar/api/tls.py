"""The certificate that the ports show, read again whenever its files change."""

import os
import ssl

import structlog

from sidecar.logs import Throttle
from sidecar.settings.convert import SettingsError

log = structlog.get_logger()


class ServerCertificate:
    """Each handshake looks at the files, so a renewal needs neither a reload nor NATS."""

    def __init__(self, cert_file: str, key_file: str) -> None:
        self._files = cert_file, key_file
        self._complaints = Throttle()
        self._version: object = None
        try:
            self._refresh()
        except OSError as error:
            raise SettingsError(self._describe(error)) from None
        self.context = self._latest
        """The context to listen with. It hands each connection to the latest."""
        self.context.sni_callback = self._on_handshake

    def _on_handshake(self, connection: ssl.SSLObject | ssl.SSLSocket, name: object, _: object) -> None:
        try:
            self._refresh()
        except OSError as error:  # as when only one of the two files has been replaced so far
            if self._complaints.allows():
                log.warning("the earlier certificate stays in use", error=self._describe(error))
        connection.context = self._latest

    def _refresh(self) -> None:
        version = [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in map(os.stat, self._files)]
        if version == self._version:
            return
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(*self._files, password="")  # without one, OpenSSL would ask at the terminal
        self._latest, self._version = context, version

    def _describe(self, error: OSError) -> str:
        return (
            f"server.cert_file and server.key_file: cannot load {' and '.join(self._files)} "
            f"({error.strerror}). Give a certificate and its own unencrypted key, both in PEM"
        )
