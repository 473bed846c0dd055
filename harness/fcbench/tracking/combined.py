"""A temporary store with the studies of several result directories, for `fcbench ui`.

Its runs are built from the result tables, so a directory's own runs may be in any store, or none.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import quote

from fcbench.results.directory import REPORT_FILE, load
from fcbench.results.files import escape_markdown
from fcbench.results.results import Results
from fcbench.statistics.samples import get_interval_columns
from fcbench.study.settings import DEFAULT_DATABASE, SQLITE_PREFIX
from fcbench.tasks.task import Task
from fcbench.tracking import mlflow_internals, pages
from fcbench.tracking.client import DESCRIPTION_TAG, StoredRun, create_artifact_directory
from fcbench.tracking.database import prepare_sqlite
from fcbench.tracking.experiment import RUNS_TAG, StudyExperiment, create_client
from fcbench.tracking.links import RANKED_LABEL, REPORT_LABEL, TrackingLinks
from fcbench.tracking.messages import Destination
from fcbench.tracking.runs import build_configuration_runs, build_study_run
from fcbench.tracking.tracked_run import ORDER_TAG, TrackedRun, compute_digest, compute_sort_keys

EXPERIMENT_NAME = "Combined studies"
DESCRIPTION = (
    "Studies can differ in their subjects and splits, so test a difference with `fcbench compare`. "
    "Edits are lost when `fcbench ui` stops, since this is a temporary copy of {directories}."
)


class CombinedStore:
    """Logs the studies of `directories` to one experiment of a new store in `store_directory`."""

    def __init__(self, directories: Sequence[Path], store_directory: Path) -> None:
        self.database = store_directory / DEFAULT_DATABASE
        self._pending_artifacts: dict[str, tuple[StoredRun, TrackedRun]] = {}
        self._lock = Lock()
        studies = [load(directory) for directory in directories]
        names = _format_study_names(directories, [results.manifest.name for results in studies])
        runs = [list(build_configuration_runs(results, True)) for results in studies]
        _rank_runs(list(chain(*runs)))
        uri, report_pages = SQLITE_PREFIX + quote(str(self.database)), {}
        prepare_sqlite(self.database)
        for directory, results, name, study_runs in zip(
            directories, studies, names, runs, strict=True
        ):
            destination = Destination(store_directory, name, uri, EXPERIMENT_NAME, True)
            experiment = StudyExperiment(create_client(destination), destination, EXPERIMENT_NAME)
            if page := self._log_study(experiment, directory, results, study_runs):
                report_pages[f"{REPORT_LABEL} of {name}"] = page
        ranked_page = _save_combined_view(experiment, directories, studies)
        self.links = TrackingLinks(
            database=DEFAULT_DATABASE, pages={RANKED_LABEL: ranked_page, **report_pages}
        )

    def write_artifacts(self, run_id: str) -> None:
        """Write a run's tables and plots when they are first requested, since plots are slow."""
        with self._lock:
            if pending := self._pending_artifacts.pop(run_id, None):
                stored, run = pending
                for write in filter(None, [run.write_artifacts, run.write_plots]):
                    write(create_artifact_directory(self.database, stored.artifact_uri))

    def _log_study(
        self, experiment: StudyExperiment, directory: Path, results: Results, runs: list[TrackedRun]
    ) -> str | None:
        """Log a study's runs and models, and return the page of its report, if it has one."""
        name = experiment.destination.study_name
        for run in runs:
            self._log_run(experiment, run)
        pages.save_ranked_view(experiment, results.manifest)
        pages.save_sweep_views(experiment, results.manifest)
        for model in mlflow_internals.read_models(directory / DEFAULT_DATABASE):
            # Any other model has no result among these runs.
            if model_runs := [r for r in runs if r.identity in model.tags.get(RUNS_TAG, "")]:
                experiment.log_model(replace(model, name=f"{model.name} · {name}"), model_runs)
        if not (runs and (directory / REPORT_FILE).is_file()):
            return None
        report_run = build_study_run(results, directory, runs, True)
        report_run = replace(report_run, name=f"{REPORT_LABEL} · {name}")
        return pages.format_report_page(experiment.id, self._log_run(experiment, report_run))

    def _log_run(self, experiment: StudyExperiment, run: TrackedRun) -> str:
        stored = experiment.log_run(replace(run, write_artifacts=None, write_plots=None))
        self._pending_artifacts[stored.id] = stored, run
        return stored.id


def _format_study_names(directories: Sequence[Path], names: Sequence[str]) -> list[str]:
    """Append its directory to each name that several studies have."""
    labels = []
    for directory, name in zip(directories, names, strict=True):
        parents = [d.parent for d, other in zip(directories, names, strict=True) if other == name]
        path = directory.relative_to(os.path.commonpath(parents))
        labels.append(f"{name} ({path})" if len(parents) > 1 else name)
    return labels


def _rank_runs(runs: Sequence[TrackedRun]) -> None:
    """Set the sort keys of several studies' `runs`, within each dataset name and ranking metric."""
    tasks: dict[str, Task] = {}
    rows: list[dict[str, Any]] = []
    for run in runs:
        assert run.dataset
        metric = run.dataset.task.ranking_metric
        tasks[group := f"{metric} {run.dataset.name}"] = run.dataset.task
        order = list(tasks).index(group), -run.metrics.get(metric, -math.inf)
        rows.append({"dataset": group, metric: run.metrics.get(metric), "order": order, "run": run})
    rows.sort(key=lambda row: row["order"])
    for row, key in zip(rows, compute_sort_keys(rows, tasks), strict=True):
        row["run"].rank_tags[ORDER_TAG] = key


def _save_combined_view(
    experiment: StudyExperiment, directories: Sequence[Path], studies: Sequence[Results]
) -> str:
    paths = [escape_markdown(str(directory)) for directory in directories]
    experiment.set_tag(DESCRIPTION_TAG, DESCRIPTION.format(directories=", ".join(paths)))
    metrics = list(dict.fromkeys(m for study in studies for m in study.manifest.ranking_metrics))
    view_id = compute_digest(sorted(paths))
    view = mlflow_internals.encode_saved_view(
        name=f"{RANKED_LABEL}: all studies",
        creation_time=experiment.creation_time,
        run_filter="tags.kind = 'configuration'",
        run_count=sum(len(study.summary) for study in studies),
        sort_tag=ORDER_TAG,
        columns=mlflow_internals.format_columns("tags", ["study"], 240)
        | mlflow_internals.format_columns("tags", ["dataset", "method"], 140)
        | mlflow_internals.format_columns("metrics", get_interval_columns(*metrics)),
        chart_metrics=metrics,
    )
    experiment.set_tag(mlflow_internals.SAVED_VIEW_TAG_PREFIX + view_id, view)
    return mlflow_internals.format_view_page(experiment.id, view_id)
