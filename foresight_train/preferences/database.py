"""Connections, transactions and schema migration for SQLite and PostgreSQL."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command, config, util

from foresight_train.utils.errors import InputError

_BUSY_TIMEOUT_SECONDS = 30
_ADVISORY_LOCK_KEY = 0x666F7265


class StoreUnavailableError(OSError):
    """The database is locked, full or unreachable. The transaction was rolled back."""


def redact_password(location: str | Path) -> str:
    """Return `location` with any password masked or removed, for messages and logs."""
    if "://" not in str(location):
        return str(location)
    return _parse_url(location).difference_update_query(["password"]).render_as_string()


def _parse_url(location: str | Path) -> sa.URL:
    if "://" not in str(location):
        return sa.URL.create("sqlite", database=str(location))
    try:
        url = sa.make_url(str(location))
    except sa.exc.ArgumentError, ValueError:
        raise InputError("The rankings URL must be postgresql://USER@HOST:PORT/DATABASE.") from None
    if (backend := url.get_backend_name()) not in ("sqlite", "postgres", "postgresql"):
        raise InputError(f"The rankings store must be SQLite or PostgreSQL, not {backend}.")
    return url.set(drivername="postgresql") if url.drivername == "postgres" else url


def _create_engine(url: sa.URL) -> sa.Engine:
    if url.get_backend_name() != "sqlite":
        try:
            return sa.create_engine(url, pool_pre_ping=True, max_overflow=40)
        except ImportError:
            raise InputError("PostgreSQL requires foresight-train's `postgres` extra.") from None
    # Disable sqlite3's implicit transactions, so that our explicit BEGIN also covers migrations.
    connect_args = {"timeout": _BUSY_TIMEOUT_SECONDS, "isolation_level": None}
    engine = sa.create_engine(url, connect_args=connect_args, max_overflow=-1)

    @sa.event.listens_for(engine, "connect")
    def set_pragmas(connection: Any, _: Any) -> None:
        for pragma in "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON":
            connection.execute(f"PRAGMA {pragma}")

    return engine


class Database:
    """A database whose writes are serialized and whose reads use non-blocking snapshots."""

    def __init__(self, location: str | Path, create: bool = True) -> None:
        """Open the database and migrate it to the latest schema.

        Args:
            location: The path of a SQLite file, or a PostgreSQL URL.
            create: Whether to create a missing SQLite file.

        Raises:
            InputError: If `location` cannot be opened or has an unknown schema version.
        """
        self.display_name = redact_password(location)
        if "://" not in self.display_name:
            if not create and not Path(location).is_file():
                raise InputError(f"There is no rankings store {location}.")
            Path(location).parent.mkdir(parents=True, exist_ok=True)
        self.engine = _create_engine(_parse_url(location))
        # Closing checkpoints SQLite's write-ahead log, so the database file can be copied alone.
        weakref.finalize(self, self.engine.dispose)
        self._is_sqlite = self.engine.dialect.name == "sqlite"
        # Threads block on this lock, because SQLite's busy handler would sleep and poll.
        self._write_lock = threading.Lock()
        try:
            self._upgrade_schema()
        except util.CommandError:
            message = f"{self.display_name} has the schema of a newer release or another program."
            raise InputError(message) from None
        except (sa.exc.SQLAlchemyError, StoreUnavailableError) as error:
            cause = getattr(error.__cause__ or error, "orig", error.__cause__)
            message = f"Cannot open {self.display_name} as a rankings store: {cause}"
            raise InputError(message) from None

    def _upgrade_schema(self) -> None:
        alembic_config = config.Config()
        directory = Path(__file__).with_name("migrations")
        alembic_config.set_main_option("script_location", str(directory).replace("%", "%%"))
        with self.begin_write_transaction() as connection:
            alembic_config.attributes["connection"] = connection
            command.upgrade(alembic_config, "head")

    @contextmanager
    def _begin_transaction(self, sqlite_sql: str, postgres_sql: str) -> Iterator[sa.Connection]:
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql(sqlite_sql if self._is_sqlite else postgres_sql)
                yield connection
        except sa.exc.OperationalError as error:
            raise StoreUnavailableError(f"{self.display_name}: {error.orig}") from error

    @contextmanager
    def begin_read_transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection that reads one consistent snapshot."""
        snapshot = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        with self._begin_transaction("BEGIN", snapshot) as connection:
            yield connection

    @contextmanager
    def begin_write_transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection with the write lock. Commit durably on exit; roll back on error."""
        lock = f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_KEY})"
        with self._write_lock, self._begin_transaction("BEGIN IMMEDIATE", lock) as connection:
            yield connection
