"""Creating an SQLite store, or migrating it to the schema of the installed MLflow.

MLflow's migrations cannot resume, so they run on a copy, which replaces the content in one commit.
MLflow, SQLAlchemy and Alembic are slow to import, and a store with the tested schema needs none.
"""

# mypy: allow-untyped-calls

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from fcbench.errors import InputError
from fcbench.results.files import find_unused_path
from fcbench.tracking import mlflow_internals
from fcbench.tracking.messages import AUDIT_SUFFIX, Destination

if TYPE_CHECKING:
    from sqlalchemy import Engine

BUSY_TIMEOUT_SECONDS = 20
STEPS_PER_HEARTBEAT = 100_000
RECREATE_HINT = "If you move it away and run the study again, its runs are logged again."


def prepare_sqlite(file: Path, on_progress: Callable[[], None] = lambda: None) -> str | None:
    """Create the store, or back it up and migrate it. Return a message if it was migrated."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with _open_database(file) as database:
        if _is_empty(database):
            _create_store(database)
        if mlflow_internals.has_tested_schema(database) or _is_current(_create_engine(database)):
            return None
        from filelock import FileLock

        # Another study may be about to migrate it too.
        with FileLock(file.with_name(f".{file.name}.lock")):
            if _is_current(_create_engine(database)):
                return None
            backup = _migrate_store(database, file, on_progress)
    return (
        f"{file} was from an older MLflow, and is now migrated to {version('mlflow')}. "
        f"Its backup is {backup.name}, in the same directory."
    )


def check_integrity(file: Path) -> None:
    with _open_database(file) as database:
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("some of its pages are corrupt")


def supports_sqlite_client(
    destination: Destination, timeout_seconds: float = BUSY_TIMEOUT_SECONDS
) -> bool:
    """Check whether the store is, or would be created as, one that `SqliteClient` can write."""
    if not destination.database or mlflow_internals.has_workspaces():
        return False
    if not destination.database.exists():
        return mlflow_internals.is_tested_schema_installed()
    with _open_database(destination.database, timeout_seconds) as database:
        if _is_empty(database):
            return mlflow_internals.is_tested_schema_installed()
        names = destination.experiment_name, destination.experiment_name + AUDIT_SUFFIX
        return mlflow_internals.has_tested_schema(database) and not any(
            mlflow_internals.has_custom_artifact_location(database, name) for name in names
        )


def check_schema(uri: str) -> None:
    """Reject an outdated store that fcbench cannot back up, which MLflow would migrate silently."""
    import sqlalchemy

    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    if not _is_current(engine) and _get_revision(engine):
        raise InputError(
            "the store is from an older MLflow; back it up, then run `mlflow db upgrade` on it."
        )


@contextmanager
def _open_database(
    file: Path, timeout_seconds: float = BUSY_TIMEOUT_SECONDS
) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(file, timeout=timeout_seconds)) as database:
            yield database
    except Exception as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps the errors of `sqlite3`.
        if not isinstance(cause, sqlite3.DatabaseError):
            raise
        if isinstance(cause, sqlite3.OperationalError):
            raise OSError(f"cannot open or migrate {file.name} ({cause})") from None
        raise InputError(f"the store is damaged ({cause}). {RECREATE_HINT}") from None


def _create_engine(database: sqlite3.Connection) -> Engine:
    import sqlalchemy

    return sqlalchemy.create_engine(
        "sqlite://", creator=lambda: database, poolclass=sqlalchemy.StaticPool
    )


def _get_revision(engine: Engine) -> str | None:
    from alembic.migration import MigrationContext

    with engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def _is_current(engine: Engine) -> bool:
    """Check for the latest schema revision. Raise an `InputError` for a newer MLflow's store."""
    migrations = mlflow_internals.load_migrations()
    revision = _get_revision(engine)
    if revision and revision not in {step.revision for step in migrations.walk_revisions()}:
        raise InputError(
            f"the store is from a newer MLflow than this one, {version('mlflow')}. "
            "Upgrade with `pip install --upgrade mlflow`."
        )
    return revision in migrations.get_heads()


def _is_empty(database: sqlite3.Connection) -> bool:
    return not database.execute("SELECT 1 FROM sqlite_master").fetchall()


def _create_store(database: sqlite3.Connection) -> None:
    with closing(sqlite3.connect(":memory:")) as source:
        mlflow_internals.create_tested_schema(source)
        if not mlflow_internals.is_tested_schema_installed():
            mlflow_internals.upgrade_schema(_create_engine(source))
        # Another study may have created a shared store meanwhile.
        if _is_empty(database):
            source.backup(database)


def _create_backup(
    database: sqlite3.Connection, file: Path, on_progress: Callable[[], None]
) -> Path:
    temporary_path = file.with_name(f".{file.name}.partial")
    try:
        temporary_path.unlink(missing_ok=True)
        temporary_path.touch(file.stat().st_mode)
        with closing(sqlite3.connect(temporary_path)) as backup:
            _copy_database(database, backup, on_progress)
        return temporary_path.rename(find_unused_path(file.with_stem(f"{file.stem}.backup")))
    finally:
        temporary_path.unlink(missing_ok=True)


def _migrate_store(
    database: sqlite3.Connection, file: Path, on_progress: Callable[[], None]
) -> Path:
    """Migrate the store, and return its backup, which is made just before the file changes."""
    data_version = database.execute("PRAGMA data_version").fetchall()
    # An empty name creates a temporary file, which is deleted even if this process is killed.
    with closing(sqlite3.connect("")) as copy:
        _copy_database(database, copy, on_progress)
        copy.set_progress_handler(on_progress, STEPS_PER_HEARTBEAT)
        try:
            mlflow_internals.upgrade_schema(_create_engine(copy))
        except Exception as error:
            raise InputError(
                "the store is from an older MLflow, which this one failed to migrate "
                f"({getattr(error, 'orig', error)}). It is unchanged. {RECREATE_HINT}"
            ) from error
        backup = _create_backup(database, file, on_progress)
        if database.execute("PRAGMA data_version").fetchall() != data_version:
            backup.unlink()
            raise sqlite3.OperationalError("another program is writing to it")
        _copy_database(copy, database, on_progress)
    return backup


def _copy_database(
    source: sqlite3.Connection, target: sqlite3.Connection, on_progress: Callable[[], None]
) -> None:
    def report_progress(status: int, *_: int) -> None:
        if status == sqlite3.SQLITE_BUSY:  # `backup` would retry indefinitely.
            raise sqlite3.OperationalError("another program has locked it")
        on_progress()

    source.backup(target, pages=10_000, progress=report_progress)
