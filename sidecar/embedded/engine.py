"""Runs one request's query on chdb as a server would. It blocks, and only the front imports it."""

import importlib
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sidecar.embedded.errors import EngineError
from sidecar.embedded.statement import Plain, Upload, read_statement
from sidecar.sql import quote_name, quote_string

Connection = Any
"""A chdb connection: the engine's session, with its own settings and temporary tables."""

# Relative to the folder that the process runs in, whose name thus never needs quoting.
_ADDRESS = "data?config-file=engine.xml&implicit_select=0"
_UPLOADS = Path("uploads")
_DEFAULT_DATABASE = Path("data/metadata/default.sql")


@dataclass(frozen=True)
class Query:
    text: bytes
    """The statement, and after it the data of an INSERT."""
    settings: Mapping[str, str]
    parameters: dict[str, str]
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
        # The extension itself, since chdb's wrapper loads pyarrow and takes no SQL as bytes.
        self._chdb = importlib.import_module("chdb._chdb")
        # After a crash the engine's own handlers leave the process hanging.
        self._chdb.set_signal_handlers_enabled(False)
        shutil.rmtree(_UPLOADS, ignore_errors=True)
        _UPLOADS.mkdir()
        _declare_default_database()
        self._anchor = self.connect()
        self.version, self.timezone = _text(self._anchor, "SELECT version(), timezone()").split()

    def connect(self) -> Connection:
        with _engine_errors():
            return self._chdb.connect(_ADDRESS)

    def close(self) -> None:
        self._anchor.close()

    def run(self, query: Query, session: Connection | None) -> Result:
        """Raises EngineError. The query's settings last for that query alone, in a session too."""
        if session is None:
            with closing(self.connect()) as connection:
                _apply(connection, query.settings)
                return _run(connection, query)
        before = {name: _text(session, f"SELECT getSetting({quote_string(name)})") for name in query.settings}
        _apply(session, query.settings)
        try:
            return _run(session, query)
        finally:
            _apply(session, before)


def _declare_default_database() -> None:
    """chdb connects only if `default` exists, and makes none when its own database has another name."""
    if not _DEFAULT_DATABASE.exists():
        _DEFAULT_DATABASE.parent.mkdir(parents=True, exist_ok=True)
        draft = _UPLOADS / "default.sql"
        draft.write_text(f"ATTACH DATABASE _ UUID '{uuid.uuid4()}'\nENGINE = Atomic\n")
        draft.rename(_DEFAULT_DATABASE)
    # Through this link, which the database makes anew, chdb would load the tables a second time.
    _DEFAULT_DATABASE.with_suffix("").unlink(missing_ok=True)


def _run(connection: Connection, query: Query) -> Result:
    statement = read_statement(query.text, query.parameters)
    with _sql_of(statement) as sql:
        if query.read_only:
            _refuse_changes(connection, sql)
        result = _execute(connection, sql, query.default_format, query.parameters)
    summary = {
        "read_rows": result.rows_read(),
        "read_bytes": result.bytes_read(),
        "written_rows": result.rows_written(),
        "written_bytes": result.bytes_written(),
        "elapsed_ns": int(result.elapsed() * 1e9),
    }
    output_format = (statement.format or query.default_format) if isinstance(statement, Plain) else ""
    return Result(result.bytes(), output_format, summary)


def _refuse_changes(connection: Connection, sql: bytes) -> None:
    """Stands in for the `readonly` setting, which a session could never take back."""
    verdict = connection.classify_query(sql)
    is_valid = verdict["statement_count"] > 0
    if is_valid and verdict["query_class"].name != "READ_ONLY":
        raise EngineError(
            164,
            "Cannot execute query in readonly mode. For queries over HTTP, method GET implies readonly. "
            "You should use method POST for modifying queries",
            "READONLY",
        )


@contextmanager
def _sql_of(statement: Plain | Upload) -> Iterator[bytes]:
    """Data goes through a file: inline, chdb ends it at a blank line and runs the rest as SQL."""
    if isinstance(statement, Plain):
        yield statement.sql
        return
    file = _UPLOADS / uuid.uuid4().hex
    try:
        file.write_bytes(statement.data)
        yield b"%s FROM INFILE '%s' %s" % (statement.head, bytes(file), statement.tail)
    finally:
        file.unlink(missing_ok=True)


def _apply(connection: Connection, settings: Mapping[str, str]) -> None:
    if settings:
        changes = (f"{quote_name(name)} = {quote_string(value)}" for name, value in settings.items())
        _execute(connection, f"SET {', '.join(changes)}")


def _text(connection: Connection, sql: str) -> str:
    answer: bytes = _execute(connection, sql, "TSVRaw").bytes()
    return answer.decode(errors="surrogateescape").removesuffix("\n")


def _execute(
    connection: Connection, sql: str | bytes, output: str = "TSV", parameters: Mapping[str, str] | None = None
) -> Any:
    if isinstance(sql, str):
        sql = sql.encode(errors="surrogateescape")
    with _engine_errors():
        return connection.query(sql, output, params=dict(parameters or {}))


@contextmanager
def _engine_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise EngineError.from_chdb(str(error)) from None
    except (UnicodeEncodeError, TypeError):
        raise EngineError(
            36, "Formats and parameters must be UTF-8 here: write other bytes as \\xNN", "BAD_ARGUMENTS"
        ) from None
    except UnicodeDecodeError as error:  # How chdb reports an error that quotes bytes which are not UTF-8.
        raise EngineError.from_chdb(error.object.decode(errors="surrogateescape")) from None
