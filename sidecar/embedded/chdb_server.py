"""The program that `EmbeddedClickHouse` runs: chdb, serving ClickHouse's own HTTP handler.

It runs in a folder that holds a config.xml, and its arguments name the protocols to listen for.
"""

import contextlib
import importlib
import os
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

# Relative to the folder that the process runs in, whose name thus never needs quoting.
_DATA = Path("data")
_DEFAULT_DATABASE = _DATA / "metadata/default.sql"

_ANNOUNCE = (
    "SELECT 'listening on port ' || toString(getServerPort('http_port')) INTO OUTFILE '/dev/stderr' APPEND"
)
# chdb closes its listeners when its last statement ends, so that one takes over a century.
_WAIT = "SELECT sleep(4e9) SETTINGS function_sleep_max_microseconds_per_block = 0, max_execution_time = 0"


class FirstLogin(BaseHTTPRequestHandler):
    """An authentication server that admits one login, chdb's own, so that `default` can have a password."""

    used = False

    def do_GET(self) -> None:
        self.send_response_only(401 if FirstLogin.used else 200)
        FirstLogin.used = True
        self.end_headers()


def serve(protocols: list[str]) -> None:
    """Returns only if the engine fails. A signal ends the process, and the data survive that."""
    # chdb would read a table from standard input, which is the folder's lock. A copy keeps that locked.
    os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _declare_default_database()
    authenticator = TCPServer(("127.0.0.1", 0), FirstLogin)
    os.environ["FIRST_LOGIN_URL"] = f"http://127.0.0.1:{authenticator.server_address[1]}/"
    threading.Thread(target=authenticator.serve_forever, daemon=True).start()
    # The import opens a connection, which must not find our config.xml.
    with contextlib.chdir(_DATA):
        chdb = importlib.import_module("chdb._chdb")
    # After a crash the engine's own handlers leave the process hanging.
    chdb.set_signal_handlers_enabled(False)
    listen = [f"SYSTEM START LISTEN {protocol}" for protocol in protocols]
    # Only this function runs ClickHouse's local mode. A chdb connection cannot listen.
    chdb.query(";".join([*listen, _ANNOUNCE, _WAIT]), "TabSeparated", path=str(_DATA))


def _declare_default_database() -> None:
    """chdb makes no `default` when its own database has another name, and a login may lack the grant to."""
    if not _DEFAULT_DATABASE.exists():
        _DEFAULT_DATABASE.parent.mkdir(parents=True, exist_ok=True)
        draft = _DATA / "default.sql.draft"
        draft.write_text(f"ATTACH DATABASE _ UUID '{uuid.uuid4()}'\nENGINE = Atomic\n")
        draft.rename(_DEFAULT_DATABASE)


if __name__ == "__main__":
    with contextlib.suppress(RuntimeError):  # The engine has printed its reason.
        serve(sys.argv[1:])
    sys.exit(1)
