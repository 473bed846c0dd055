"""Requests to any store, through MLflow's public API."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from mlflow import MlflowClient, entities

from fcbench.study.settings import SQLITE_PREFIX, parse_sqlite_path
from fcbench.tracking.client import (
    ARTIFACT_ROOT,
    DATASET_CONTEXT_TAG,
    DATASET_SOURCE,
    NAME_TAG,
    ModelEvaluation,
    RunUpdate,
    StoredExperiment,
    StoredRun,
    TrackedModel,
    create_artifact_directory,
)
from fcbench.tracking.database import check_schema
from fcbench.tracking.mlflow_internals import MAX_TAG_LENGTH

DATABASE_ENGINES = {"mssql", "mysql", "postgresql", "sqlite"}
RUNS_PER_PAGE = 200


class ApiClient:
    """It changes the working directory, so it needs its own process."""

    def __init__(self, uri: str, upload_directory: Path) -> None:
        self._database, self._upload_directory = parse_sqlite_path(uri), upload_directory
        # MLflow misreads some characters in a path, and creates files in the working directory.
        os.chdir((self._database or upload_directory).parent)
        if self._database:
            uri = SQLITE_PREFIX + quote(self._database.name)
        elif re.split("[+:]", uri)[0] in DATABASE_ENGINES:
            check_schema(uri)
        self._client = MlflowClient(uri)

    def find_experiment(self, name: str) -> StoredExperiment | None:
        if not (e := self._client.get_experiment_by_name(name)):
            return None
        is_active = e.lifecycle_stage == "active"
        return StoredExperiment(
            e.experiment_id, is_active, e.creation_time, e.artifact_location, e.tags
        )

    def create_experiment(self, name: str, tags: Mapping[str, str]) -> None:
        self._client.create_experiment(name, ARTIFACT_ROOT if self._database else None, dict(tags))

    def set_experiment_tag(self, experiment_id: str, key: str, value: str) -> None:
        self._client.set_experiment_tag(experiment_id, key, value)

    def search_runs(self, experiment_id: str, key: str, value: str) -> Iterator[StoredRun]:
        """Yield the active runs whose tag `key` is `value`, latest first."""
        run_filter, token = f"tags.`{key}` = '{value}'", None
        while True:
            page = self._client.search_runs(
                [experiment_id], run_filter, max_results=RUNS_PER_PAGE, page_token=token
            )
            yield from map(_convert_run, page)
            if not (token := page.token):
                return

    def create_run(self, experiment_id: str, start_time: int, tags: Mapping[str, str]) -> StoredRun:
        # Unlike `log_batch`, it does not truncate them, and PostgreSQL would reject the run.
        tags = {key: value[:MAX_TAG_LENGTH] for key, value in tags.items()}
        return _convert_run(
            self._client.create_run(experiment_id, start_time, tags, tags[NAME_TAG])
        )

    def delete_run(self, run_id: str) -> None:
        self._client.delete_run(run_id)

    def get_tags(self, run_id: str) -> dict[str, str]:
        return dict(self._client.get_run(run_id).data.tags)

    def update_run(self, run_id: str, update: RunUpdate) -> None:
        if update.dataset:
            name, digest, profile = update.dataset
            dataset = entities.Dataset(name, digest, *DATASET_SOURCE, profile=profile)
            context = entities.InputTag(*DATASET_CONTEXT_TAG)
            self._client.log_inputs(run_id, [entities.DatasetInput(dataset, [context])])
        # MLflow splits a large batch, and would send its tags first. An empty one is not sent.
        metrics = [entities.Metric(*point) for point in update.metrics]
        params = [entities.Param(*item) for item in update.params.items()]
        self._client.log_batch(run_id, metrics, params, synchronous=True)
        for key in update.deleted_tags:
            self._client.delete_tag(run_id, key)
        tags = [entities.RunTag(*item) for item in update.tags.items()]
        self._client.log_batch(run_id, tags=tags, synchronous=True)
        if update.termination:
            self._client.set_terminated(run_id, *update.termination)

    def log_artifacts(self, run: StoredRun, write: Callable[[Path], None]) -> None:
        """Call `write` on the run's artifact directory, or on one that is then uploaded."""
        if self._database and run.artifact_uri.startswith(ARTIFACT_ROOT):
            write(create_artifact_directory(self._database, run.artifact_uri))
            return
        shutil.rmtree(self._upload_directory, ignore_errors=True)
        self._upload_directory.mkdir()
        write(self._upload_directory)
        self._client.log_artifacts(run.id, str(self._upload_directory))

    def find_model(self, experiment_id: str, key: str, value: str) -> str | None:
        """Return the ID of a complete, active model whose tag `key` is `value`."""
        models = self._client.search_logged_models([experiment_id], f"tags.`{key}` = '{value}'")
        return next((m.model_id for m in models if m.status == "READY"), None)

    def log_model(
        self, experiment_id: str, model: TrackedModel, evaluations: Sequence[ModelEvaluation]
    ) -> str:
        """Log `model` as an output of each evaluation's run, and return its ID."""
        source_run_id = evaluations[0].run_id if evaluations else None
        logged = self._client.create_logged_model(
            experiment_id, model.name, source_run_id, dict(model.tags), dict(model.params)
        )
        if self._database and logged.artifact_location.startswith(ARTIFACT_ROOT):
            model.write_files(create_artifact_directory(self._database, logged.artifact_location))
        else:
            with TemporaryDirectory() as directory:
                model.write_files(Path(directory))
                self._client.log_model_artifacts(logged.model_id, directory)
        for run_id, dataset, metrics in evaluations:
            points = [entities.Metric(*point, logged.model_id, *dataset) for point in metrics]
            self._client.log_batch(run_id, points, synchronous=True)
            self._client.log_outputs(run_id, [entities.LoggedModelOutput(logged.model_id, 0)])
        self._client.finalize_logged_model(logged.model_id, "READY")
        return str(logged.model_id)


def _convert_run(run: entities.Run) -> StoredRun:
    info, inputs = run.info, run.inputs.dataset_inputs if run.inputs else []
    return StoredRun(
        *(info.run_id, info.start_time, str(info.artifact_uri), (info.status, info.end_time)),
        *(run.data.tags, run.data.params, run.data.metrics),
        datasets={(item.dataset.name, item.dataset.digest) for item in inputs},
    )
