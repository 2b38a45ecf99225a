"""Runs one request's query on chdb as a server would. Blocking; for the embedded ClickHouse's process only."""

import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sidecar.embedded.errors import EngineError
from sidecar.embedded.statement import Statement, read_statement

Connection = Any
"""A chdb connection: the engine's session, with its own settings and temporary tables."""

# Relative to the folder that the process runs in, whose name thus never needs quoting.
_ADDRESS = "data?config-file=config.xml&implicit_select=0"
_UPLOADS = Path("uploads")


@dataclass(frozen=True)
class Query:
    text: bytes
    """The statement, and after it the data of an INSERT."""
    settings: Mapping[str, str]
    parameters: Mapping[str, str]
    default_format: str
    read_only: bool


@dataclass(frozen=True)
class Result:
    body: bytes
    format: str
    """Empty for an INSERT of data."""
    summary: Mapping[str, int]


class Engine:
    """chdb, which lives for as long as one connection to it is open."""

    def __init__(self) -> None:
        from chdb import _chdb

        self._chdb = _chdb
        shutil.rmtree(_UPLOADS, ignore_errors=True)
        _UPLOADS.mkdir()
        self._anchor = self.connect()
        self.version, self.timezone = _text(self._anchor, "SELECT version(), timezone()").split()
        _remove_overlay(self._anchor)

    def connect(self) -> Connection:
        return self._chdb.connect(_ADDRESS)

    def close(self) -> None:
        self._anchor.close()

    def run(self, query: Query, session: Connection | None) -> Result:
        """Raises EngineError. The query's settings last for that query alone, in a session too."""
        if session is None:
            with closing(self.connect()) as connection:
                _apply(connection, query.settings)
                return _run(connection, query)
        before = {name: _text(session, f"SELECT getSetting({_literal(name)})") for name in query.settings}
        _apply(session, query.settings)
        try:
            return _run(session, query)
        finally:
            _apply(session, before)


def _remove_overlay(connection: Connection) -> None:
    """Makes `default` an ordinary database.

    At each start chdb lays it over the file system, where a table's name may mean a file or a glob. If the
    user lacks the grants to change that, the same tables are served through the overlay.
    """
    if _text(connection, "CHECK GRANT CREATE DATABASE, DROP DATABASE ON default.*") == "1":
        identity = _text(connection, "SELECT uuid FROM system.databases WHERE name = 'default'")
        _execute(connection, "USE system")
        _execute(connection, "DETACH DATABASE default")
        _execute(connection, f"ATTACH DATABASE default UUID '{identity}' ENGINE = Atomic")


def _run(connection: Connection, query: Query) -> Result:
    statement = read_statement(query.text)
    with _uploaded(statement) as sql:
        if statement.data is None or query.read_only:
            _check(connection.classify_query(sql), query)
        result = _execute(connection, sql, query.default_format, query.parameters)
    summary = {
        "read_rows": result.rows_read(),
        "read_bytes": result.bytes_read(),
        "written_rows": result.rows_written(),
        "written_bytes": result.bytes_written(),
        "elapsed_ns": int(result.elapsed() * 1e9),
    }
    output_format = "" if statement.data is not None else statement.format or query.default_format
    return Result(result.bytes(), output_format, summary)


def _check(verdict: Mapping[str, Any], query: Query) -> None:
    """Refuses what chdb would run and a server would not. A count of 0 is a syntax error, chdb's to report."""
    if verdict["statement_count"] > 1:
        raise EngineError(62, "Syntax error (Multi-statements are not allowed)", "SYNTAX_ERROR")
    if query.read_only and verdict["statement_count"] and verdict["query_class"].name != "READ_ONLY":
        raise EngineError(
            164,
            "Cannot execute query in readonly mode. For queries over HTTP, method GET implies readonly. "
            "You should use method POST for modifying queries",
            "READONLY",
        )


@contextmanager
def _uploaded(statement: Statement) -> Iterator[bytes]:
    """Gives SQL that reads its data from a file. Inline, chdb ends it at a blank line and runs the rest."""
    if statement.data is None:
        yield statement.head
        return
    file = _UPLOADS / uuid.uuid4().hex
    try:
        file.write_bytes(statement.data)
        yield b"%s FROM INFILE '%s' %s" % (statement.head, bytes(file), statement.tail)
    finally:
        file.unlink(missing_ok=True)


def _apply(connection: Connection, settings: Mapping[str, str]) -> None:
    for name in settings:
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise EngineError(115, f"Unknown setting {name!r}", "UNKNOWN_SETTING")
    if settings:
        _execute(connection, "SET " + ", ".join(f"`{n}` = {_literal(v)}" for n, v in settings.items()))


def _literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _text(connection: Connection, sql: str) -> str:
    answer: bytes = _execute(connection, sql, "TSVRaw").bytes()
    return answer.decode(errors="surrogateescape").removesuffix("\n")


def _execute(
    connection: Connection, sql: str | bytes, output: str = "TSV", parameters: Mapping[str, str] | None = None
) -> Any:
    if isinstance(sql, str):
        sql = sql.encode(errors="surrogateescape")
    try:
        return connection.query(sql, output, params=dict(parameters or {}))
    except RuntimeError as error:
        raise EngineError.from_chdb(str(error)) from None
    except UnicodeDecodeError as error:  # How chdb reports an error that quotes bytes which are not UTF-8.
        raise EngineError.from_chdb(error.object.decode(errors="surrogateescape")) from None
