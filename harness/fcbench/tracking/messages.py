"""What the driver and the writer send each other.

The driver sends a `Destination`, the `Manifest`, and pairs `(Results, is_complete)`. After the
complete results, it sends `REPORT_WRITTEN`. The writer responds with None as a heartbeat, and
finally with a `TrackingStatus`. For a model, only a pair `(TrackedModel, validations)` follows the
`Destination`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fcbench.study.settings import parse_sqlite_path

REPORT_WRITTEN = "report written"
AUDIT_SUFFIX = " (audit: invalid estimates)"
UPLOAD_DIRECTORY = ".mlflow-upload"
"""In the result directory. It contains one run's artifacts while they are uploaded."""


@dataclass(frozen=True)
class Destination:
    """The store and experiment that a study is logged to."""

    result_directory: Path
    study_name: str
    uri: str = field(repr=False)
    experiment_name: str
    share_subjects: bool
    may_import_mlflow: bool = True
    """False in the driver, whose environment and working directory MLflow must not depend on."""

    @property
    def database(self) -> Path | None:
        return parse_sqlite_path(self.uri)

    @property
    def is_outside(self) -> bool:
        return not (self.database and self.database.is_relative_to(self.result_directory))


@dataclass(frozen=True)
class TrackingStatus:
    """The state of the store after a study or a model was logged."""

    links: Mapping[str, str] = field(default_factory=dict)
    error: str | None = None
    """Why the store is incomplete, if it is."""
    is_permanent: bool = False
    """Whether the user must act on `error`, since another attempt would fail too."""
    migration_message: str | None = None
    """Set if the store was migrated from an older MLflow."""

    @property
    def error_message(self) -> str | None:
        """`error`, as a warning at the end of a study."""
        if self.is_permanent:
            return f"The result directory is complete, but MLflow is not up to date. {self.error}."
        return self.error and (
            f"MLflow is not up to date ({self.error}); the result directory is complete, and "
            "running the study again will log the missing runs."
        )
