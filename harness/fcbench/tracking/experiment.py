"""Writing a study's runs and models to a store, so that any request can be interrupted.

The request that creates a run sets its identity, and the last request sets its status. A later
attempt therefore finds an incomplete run and completes it. A user's additions and edits are never
overwritten, and a superseded run is marked but not deleted.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from fcbench.errors import InputError
from fcbench.results.files import compute_checksum
from fcbench.results.manifest import DatasetRecord, Manifest
from fcbench.tracking import mlflow_internals as internals
from fcbench.tracking.client import (
    ARTIFACT_ROOT,
    DESCRIPTION_TAG,
    NAME_TAG,
    MetricPoint,
    ModelEvaluation,
    RunUpdate,
    StoredRun,
    TrackedModel,
    get_time_ms,
)
from fcbench.tracking.database import BUSY_TIMEOUT_SECONDS, supports_sqlite_client
from fcbench.tracking.links import ORIGIN_LENGTH, resolve_origin
from fcbench.tracking.messages import UPLOAD_DIRECTORY, Destination
from fcbench.tracking.tracked_run import (
    IDENTITY_TAG,
    MAX_NAME_LENGTH,
    PROGRESS_KIND,
    SUPERSEDED_COLOUR,
    TrackedRun,
    compute_digest,
    map_metric_keys,
)

if TYPE_CHECKING:
    from fcbench.tracking.api_client import ApiClient

REVISION_TAG = "fcbench.revision"
STUDY_TAG = "fcbench.study"
"""A digest of the study's name, since search filters cannot quote every name.

In a store outside the result directory, it ends in the directory's `origin`.
"""
CURRENT_TAG = "current"
"""Becomes false when the study no longer contains the run."""
SUPERSEDED_TAG = "fcbench.superseded"
"""Numbers the study's earlier versions, whose runs would otherwise share their names."""
MANAGED_VALUES_TAG = "fcbench.own"
"""Digests of the last name, colour and description that fcbench set. Others are user edits."""
PLOTS_TAG = "plots"
"""True once the run has its plots."""
RUNS_TAG = "fcbench.runs"
"""The identities of a model's runs, which are the same in every store."""
MAX_STUDY_LABEL_LENGTH = 80
MAX_DATASET_NAME_LENGTH, MAX_DATASET_DIGEST_LENGTH = 500, 36

type StoreClient = internals.SqliteClient | ApiClient


def create_client(destination: Destination) -> StoreClient:
    """Connect to a store. An SQLite file needs `prepare_sqlite` first."""
    if destination.database and supports_sqlite_client(destination):
        return internals.SqliteClient(destination.database, BUSY_TIMEOUT_SECONDS)
    from fcbench.tracking.api_client import ApiClient

    return ApiClient(destination.uri, destination.result_directory / UPLOAD_DIRECTORY)


class StudyExperiment:
    """One study's runs in the experiment `name`, which is created if necessary.

    `on_progress` is called after each run.
    """

    def __init__(
        self,
        client: StoreClient,
        destination: Destination,
        name: str,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.client, self.destination, self._on_progress = client, destination, on_progress
        while not (experiment := client.find_experiment(name)):
            client.create_experiment(name, internals.EXPERIMENT_TAGS)
        if not experiment.is_active:
            raise InputError(
                f"the experiment {name!r} was deleted; restore it, or set tracking.experiment."
            )
        self.id, self._tags = experiment.id, experiment.tags
        self.creation_time = experiment.creation_time or 0
        is_local = _is_local(destination, experiment.artifact_location)
        self.may_share = destination.share_subjects or is_local
        self.origin = resolve_origin(destination.result_directory, destination.is_outside)
        self.study_digest = compute_digest(destination.study_name)
        if destination.is_outside and self.origin:
            self.study_digest = self.study_digest[:-ORIGIN_LENGTH] + self.origin
        self._namesake_suffix = f" ({self.study_digest[-4:]})" * self._has_namesake()
        self.study_label = destination.study_name[:MAX_STUDY_LABEL_LENGTH] + self._namesake_suffix
        view_page = internals.format_view_page(self.id, self.study_digest)
        self._ranking_link = f"[The study's current runs](#{view_page})"

        self.runs: dict[str, StoredRun] = {}
        """By identity."""
        self.progress_runs: list[StoredRun] = []
        stored_runs = client.search_runs(self.id, STUDY_TAG, self.study_digest)
        for stored in sorted(stored_runs, key=lambda stored: not stored.params):
            if stored.tags.get("kind") == PROGRESS_KIND:
                self.progress_runs += [stored] if is_current(stored) else []
                continue
            original = self.runs.setdefault(stored.tags[IDENTITY_TAG], stored)
            if original is not stored and not (stored.params or stored.metrics):
                # A server that recovers from a hang may create an empty duplicate.
                client.delete_run(stored.id)
        versions = (int(stored.tags.get(SUPERSEDED_TAG, 0)) for stored in self.runs.values())
        self._last_version = max(versions, default=0) + 1
        on_progress()

    def list_view_ids(self) -> list[str]:
        prefix = internals.SAVED_VIEW_TAG_PREFIX
        return [key.removeprefix(prefix) for key in self._tags if key.startswith(prefix)]

    def count_complete_runs(self, identities: Iterable[str]) -> int:
        runs = filter(None, map(self.runs.get, identities))
        return sum(is_current(run) and run.termination[0] != "RUNNING" for run in runs)

    def has_metric(self, key: str) -> bool:
        """Return whether any current run has a value of the metric `key`."""
        current = filter(is_current, self.runs.values())
        return any(not math.isnan(run.metrics.get(key, math.nan)) for run in current)

    def list_superseded_datasets(self, manifest: Manifest) -> list[tuple[str, str]]:
        stored = {dataset for run in self.runs.values() for dataset in run.datasets}
        return sorted(stored - set(map(_get_dataset_key, manifest.datasets)))

    def set_tag(self, key: str, value: str) -> None:
        if self._tags.get(key) != value:
            self.client.set_experiment_tag(self.id, key, value)
            self._tags[key] = value

    def log_run(self, run: TrackedRun, *, is_final: bool = True) -> StoredRun:
        """Create or complete `run`. Only with `is_final` do its `rank_tags` replace stored ones."""
        stored = self.runs[run.identity] = self.runs.get(run.identity) or self._create_run(run)
        update = RunUpdate(params={k: v for k, v in run.params.items() if k not in stored.params})
        if _is_outdated(stored, run):
            if run.write_artifacts:
                self.client.log_artifacts(stored, run.write_artifacts)
            if run.dataset:
                update.dataset = *_get_dataset_key(run.dataset), _format_profile(run.dataset)
            update.metrics = _list_changed_points(stored, run.metrics) + _list_series(stored, run)
            update.deleted_tags = list({"reason"} & stored.tags.keys() - run.tags.keys())
            update.tags = {**run.tags, REVISION_TAG: run.revision}
            update.termination = _compute_termination(stored, run)
        if run.write_plots and PLOTS_TAG not in stored.tags:
            self.client.log_artifacts(stored, run.write_plots)
            update.tags[PLOTS_TAG] = "true"
        update.metrics += _list_changed_points(stored, run.criteria)
        update.tags |= {k: v for k, v in run.rank_tags.items() if is_final or k not in stored.tags}
        update.tags[CURRENT_TAG] = "true"
        self._update_run(stored, update, self._format_display_tags(run))
        return stored

    def log_model(self, model: TrackedModel, runs: Sequence[TrackedRun]) -> str:
        """Log `model` with its logged `runs`, unless an equal one exists. Return its page."""
        evaluations = [_build_evaluation(self.runs[run.identity], run) for run in runs]
        checksums = {name: compute_checksum(content) for name, content in model.files.items()}
        identity = compute_digest(self.study_digest, checksums, [e.run_id for e in evaluations])
        if not (model_id := self.client.find_model(self.id, IDENTITY_TAG, identity)):
            tags = {
                **model.tags,
                "study": self.destination.study_name,
                IDENTITY_TAG: identity,
                RUNS_TAG: " ".join(run.identity for run in runs),
            }
            name = internals.MODEL_NAME_PATTERN.sub("_", model.name)[:MAX_NAME_LENGTH]
            model = replace(model, name=name, tags=tags)
            model_id = self.client.log_model(self.id, model, evaluations)
        return internals.format_model_page(self.id, model_id)

    def mark_unfinished(self, run: TrackedRun) -> None:
        """Create or update the progress `run`, which stays if the writer is stopped."""
        self.progress_runs = self.progress_runs or [self._create_run(run)]
        tags = {**run.tags, NAME_TAG: self._format_name(run)}
        self._update_run(self.progress_runs[0], RunUpdate(tags=tags), {})

    def mark_finished(self) -> None:
        while self.progress_runs:
            run_id = self.progress_runs.pop().id
            try:
                self.client.delete_run(run_id)
            except LookupError:  # The user has deleted it.
                continue
            except Exception as error:
                # The right to edit an experiment does not include deleting its runs.
                if getattr(error, "error_code", "") != "PERMISSION_DENIED":
                    raise
                tags = {CURRENT_TAG: "false", NAME_TAG: "Finished study"}
                update = RunUpdate(tags=tags, termination=("FINISHED", get_time_ms()))
                self.client.update_run(run_id, update)

    def supersede_runs(self, is_in_study: Callable[[Mapping[str, str]], bool]) -> None:
        """Supersede each run for whose tags `is_in_study` is false."""
        for stored in self.runs.values():
            tags, version = stored.tags, self._last_version
            if is_in_study(tags) or (tags.get(CURRENT_TAG) == "false" and SUPERSEDED_TAG in tags):
                continue
            display_tags = {
                NAME_TAG: f"Superseded {version}: {tags.get(NAME_TAG, '')}",
                internals.COLOUR_TAG: SUPERSEDED_COLOUR,
                DESCRIPTION_TAG: "**Superseded**: the study has changed since this run. "
                + tags.get(DESCRIPTION_TAG, self._ranking_link),
            }
            update = RunUpdate(tags={CURRENT_TAG: "false", SUPERSEDED_TAG: str(version)})
            self._update_run(stored, update, display_tags)

    def supersede_other_runs(self, runs: Iterable[TrackedRun]) -> None:
        identities = {run.identity for run in runs}
        self.supersede_runs(lambda tags: tags[IDENTITY_TAG] in identities)

    def _has_namesake(self) -> bool:
        """Check whether another study of the same name has a ranking in the experiment."""
        pattern = re.compile(rf"{self.study_digest[:-ORIGIN_LENGTH]}\w+")
        return any(map(pattern.fullmatch, set(self.list_view_ids()) - {self.study_digest}))

    def _format_name(self, run: TrackedRun) -> str:
        """Append the study to the name, if the experiment's name does not identify it."""
        suffix = self._namesake_suffix
        is_shared = suffix or self.destination.study_name != self.destination.experiment_name
        if is_shared and run.tags["kind"] != "study":
            suffix = f" · {self.study_label}"
        return run.name[: MAX_NAME_LENGTH - len(suffix)] + suffix

    def _format_display_tags(self, run: TrackedRun) -> dict[str, str]:
        description = f"{self._ranking_link}\n\n{run.description}".strip()
        tags = {NAME_TAG: self._format_name(run), DESCRIPTION_TAG: description}
        return tags | {internals.COLOUR_TAG: run.colour} if run.colour else tags

    def _create_run(self, run: TrackedRun) -> StoredRun:
        # Each request to a server costs a commit, so this one includes the tags.
        tags = {
            **run.tags,
            **run.rank_tags,
            **_select_unedited_tags({}, self._format_display_tags(run)),
            REVISION_TAG: run.revision,
            IDENTITY_TAG: run.identity,
            STUDY_TAG: self.study_digest,
            CURRENT_TAG: "true",
            "study": self.destination.study_name,
            "mlflow.source.name": "fcbench",
        }
        return self.client.create_run(self.id, get_time_ms() - _compute_duration_ms(run), tags)

    def _update_run(
        self, stored: StoredRun, update: RunUpdate, display_tags: Mapping[str, str]
    ) -> None:
        """Send what `update` changes, with those `display_tags` that the user has not edited."""
        if not _select_unedited_tags(stored.tags, display_tags).items() <= stored.tags.items():
            stored.tags = self.client.get_tags(stored.id)  # The user may edit a run at any time.
            update.tags |= _select_unedited_tags(stored.tags, display_tags)
        update.tags = {k: v for k, v in update.tags.items() if stored.tags.get(k) != v}
        if update != RunUpdate():
            self.client.update_run(stored.id, update)
        stored.params |= update.params
        stored.metrics |= {point.key: point.value for point in update.metrics}
        stored.tags = {k: v for k, v in stored.tags.items() if k not in update.deleted_tags}
        stored.tags |= update.tags
        stored.termination = update.termination or stored.termination
        self._on_progress()


def is_current(stored: StoredRun) -> bool:
    return stored.tags.get(CURRENT_TAG) == "true"


def _is_local(destination: Destination, artifact_uri: str) -> bool:
    """Check that the database and `artifact_uri` are both inside the result directory."""
    uri = urlsplit(artifact_uri)
    is_file_inside = uri.scheme in ("", "file") and (
        Path(unquote(uri.path)).resolve().is_relative_to(destination.result_directory)
    )
    return not destination.is_outside and (is_file_inside or artifact_uri.startswith(ARTIFACT_ROOT))


def _has_result(stored: StoredRun) -> bool:
    return stored.termination[0] == "FINISHED" and stored.tags.get("status") == "ok"


def _is_outdated(stored: StoredRun, run: TrackedRun) -> bool:
    # A stored result stays valid if the same computation fails in another result directory.
    if run.status != "FINISHED" and _has_result(stored):
        return False
    is_same_revision = stored.tags.get(REVISION_TAG) == run.revision
    return not (is_same_revision and stored.termination == _compute_termination(stored, run))


def _list_changed_points(stored: StoredRun, values: Mapping[str, float]) -> list[MetricPoint]:
    """List the `values` that differ from the stored ones. NaN stands for a missing one.

    A value that replaces another needs a later timestamp. All others have the run's start time, so
    that a repeated request is ignored.
    """
    return [
        MetricPoint(key, value, get_time_ms() if key in stored.metrics else stored.start_time)
        for key, value in values.items()
        if value != (previous := stored.metrics.get(key, math.nan))
        and not (math.isnan(value) and math.isnan(previous))
    ]


def _list_series(stored: StoredRun, run: TrackedRun) -> list[MetricPoint]:
    return [
        MetricPoint(key, value, stored.start_time, step)
        for key, points in run.compute_series().items()
        if not (_has_result(stored) and key in stored.metrics)
        for step, value in points.items()
    ]


def _select_unedited_tags(tags: Mapping[str, str], proposed: Mapping[str, str]) -> dict[str, str]:
    """Return the subset of `proposed` that the user has not edited in `tags`, marked as managed."""
    digests = json.loads(tags.get(MANAGED_VALUES_TAG, "{}"))
    unedited = {
        key: value
        for key, value in proposed.items()
        if key not in tags or digests.get(key) == compute_digest(tags[key])
    }
    digests |= {key: compute_digest(value) for key, value in unedited.items()}
    return unedited | {MANAGED_VALUES_TAG: json.dumps(digests, sort_keys=True)}


def _compute_termination(stored: StoredRun, run: TrackedRun) -> tuple[str, int]:
    return run.status, stored.start_time + _compute_duration_ms(run)


def _compute_duration_ms(run: TrackedRun) -> int:
    """Return the computing time, so that MLflow's Duration column does not show logging time."""
    return round(1000 * run.metrics.get("seconds", 0))


def _get_dataset_key(record: DatasetRecord) -> tuple[str, str]:
    return record.name[:MAX_DATASET_NAME_LENGTH], record.digest[:MAX_DATASET_DIGEST_LENGTH]


def _format_profile(record: DatasetRecord) -> str:
    fields = record.model_dump(include={"people", "n_regions", "atlases", "confounds"})
    return json.dumps({"num_rows": record.n_people, **fields})


def _build_evaluation(stored: StoredRun, run: TrackedRun) -> ModelEvaluation:
    assert run.dataset
    keys = {*map_metric_keys(run.dataset.task).values(), "n"}
    # MLflow logs a model's metrics to its run too, and ignores a point that the run has.
    metrics = [MetricPoint(k, v, stored.start_time) for k, v in run.metrics.items() if k in keys]
    return ModelEvaluation(stored.id, _get_dataset_key(run.dataset), metrics)
