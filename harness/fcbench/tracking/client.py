"""The records of an MLflow store, in types that do not import MLflow.

Two clients with the same methods exchange them: `ApiClient` serves any store, and `SqliteClient`
serves the default store much faster.
"""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ARTIFACT_ROOT = "mlflow-artifacts:/"
"""Artifact URIs under this root contain no local path, so the store can be moved."""
ARTIFACT_DIRECTORY = "mlartifacts"
"""In the directory of an SQLite store. It is also the default of `mlflow ui`."""

NAME_TAG, DESCRIPTION_TAG = "mlflow.runName", "mlflow.note.content"
DATASET_SOURCE = "code", json.dumps({"tags": {}})
"""The type and the content of every dataset's source."""
DATASET_CONTEXT_TAG = "mlflow.data.context", "cross-validation"


class MetricPoint(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int = 0


class StoredExperiment(NamedTuple):
    id: str
    is_active: bool
    creation_time: int | None
    artifact_location: str
    tags: dict[str, str]


@dataclass
class StoredRun:
    """A local copy of a run's state in the store."""

    id: str
    start_time: int
    artifact_uri: str
    termination: tuple[str, int | None]
    """Its status and end time."""
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    datasets: set[tuple[str, str]] = field(default_factory=set)
    """Names and digests."""


@dataclass
class RunUpdate:
    """Changes to a run. A store without transactions applies them in this order."""

    dataset: tuple[str, str, str] | None = None
    """Its name, digest and profile."""
    params: dict[str, str] = field(default_factory=dict)
    metrics: list[MetricPoint] = field(default_factory=list)
    deleted_tags: list[str] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)
    termination: tuple[str, int] | None = None


@dataclass(frozen=True)
class TrackedModel:
    """The content of a logged model."""

    name: str
    params: Mapping[str, str]
    tags: Mapping[str, str]
    files: Mapping[str, bytes] = field(repr=False)
    """By their paths in the model's directory."""

    def write_files(self, directory: Path) -> None:
        for name, content in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)


class ModelEvaluation(NamedTuple):
    """A run's metrics, as those of a model."""

    run_id: str
    dataset: tuple[str, str]
    """Its name and digest."""
    metrics: Sequence[MetricPoint]


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def create_artifact_directory(database: Path, artifact_uri: str) -> Path:
    """Return the directory of an `artifact_uri` that is under `ARTIFACT_ROOT`."""
    directory = database.parent / ARTIFACT_DIRECTORY / artifact_uri.removeprefix(ARTIFACT_ROOT)
    directory.mkdir(parents=True, exist_ok=True)
    return directory
