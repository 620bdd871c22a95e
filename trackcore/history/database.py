"""Opening a history database, and translating SQLite's errors."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trackcore.errors import InvalidInputError, TrackbusError
from trackcore.history.schema import APPLICATION_ID, SCHEMA, SCHEMA_VERSION

BUSY_TIMEOUT_SECONDS = 60
_MALFORMED_CODES = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
_STORAGE_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
)


class HistoryStorageError(TrackbusError):
    """The database is locked, or its disk is full or inaccessible."""


@contextlib.contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Any other error of SQLite is a bug in a statement, and propagates."""
    try:
        yield
    except sqlite3.Error as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code in _MALFORMED_CODES:
            raise InvalidInputError(f"{path} is not a trackbus history, or is damaged: {error}") from error
        if primary_code in _STORAGE_CODES:
            raise HistoryStorageError(f"cannot use the history {path}: {error}") from error
        raise


@contextlib.contextmanager
def read_snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a read-only connection that sees one committed state, whatever a writer does meanwhile.

    Raises:
        InvalidInputError: The file is missing, damaged, another program's, or of a newer version.
        HistoryStorageError: It cannot be read.
    """
    if not path.is_file():
        raise InvalidInputError(f"there is no history {path}: give the --out of `trackbus run` or `trackbus history`")
    with translate_errors(path), contextlib.closing(_connect(path, mode="ro")) as connection:
        connection.execute("BEGIN")
        _check_header(connection, path)
        yield connection


def connect_writer(path: Path) -> sqlite3.Connection:
    """Create the schema if the file is missing or empty. A refused file is not modified.

    Raises the errors of `read_snapshot`.
    """
    with translate_errors(path), contextlib.ExitStack() as exit_stack:
        connection = exit_stack.enter_context(contextlib.closing(_connect(path, mode="rwc")))
        if connection.execute("PRAGMA page_count").fetchone() == (0,):
            header = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {SCHEMA_VERSION};"
            connection.executescript(f"BEGIN; {SCHEMA} {header} COMMIT;")
        _check_header(connection, path)
        # With synchronous=NORMAL, a power failure can undo the last transactions, but each as a whole.
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;")
        exit_stack.pop_all()
    return connection


def read_metadata(connection: sqlite3.Connection) -> dict[str, Any]:
    return dict(connection.execute("SELECT name, value FROM metadata"))


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    """Statements begin no transaction implicitly. Any one thread at a time may use the connection."""
    # `Path.as_uri` imports urllib.request, which takes longer than most queries.
    uri = f"file:///{quote(os.fsencode(path.absolute().as_posix().lstrip('/')))}?mode={mode}"
    return sqlite3.connect(uri, uri=True, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)


def _check_header(connection: sqlite3.Connection, path: Path) -> None:
    (application_id,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if application_id != APPLICATION_ID or version < 1:
        raise InvalidInputError(f"{path} is not a trackbus history: its application_id is {application_id}")
    if version > SCHEMA_VERSION:
        raise InvalidInputError(
            f"{path} has schema version {version}, and this trackbus reads up to {SCHEMA_VERSION}: upgrade trackbus"
        )
