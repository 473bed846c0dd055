"""Logging a saved model to its result directory's MLflow store, and on request to another."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from fcbench.cohorts.cohort import Cohort
from fcbench.errors import InputError
from fcbench.formatting import join_words
from fcbench.models.storage import FILE_MANIFEST, RECORD_FILE, ModelRecord, read_record
from fcbench.results.files import read_checksums
from fcbench.results.manifest import ConfigurationRecord, Manifest
from fcbench.results.results import Results, filter_rows
from fcbench.statistics.samples import KEY_COLUMNS
from fcbench.study.labels import format_label, format_parameter_value
from fcbench.study.settings import (
    DEFAULT_DATABASE,
    SQLITE_PREFIX,
    TrackingSettings,
    parse_sqlite_path,
    strip_credentials,
)
from fcbench.study.study import Study
from fcbench.tracking.client import DESCRIPTION_TAG, TrackedModel
from fcbench.tracking.disclosure import MIN_CELL_SIZE, mask_parameters
from fcbench.tracking.links import MODEL_LABEL
from fcbench.tracking.messages import TrackingStatus
from fcbench.tracking.runs import CONFIGURATION_TABLES
from fcbench.tracking.tracked_run import sanitize_key
from fcbench.tracking.tracker import Tracker

UPLOAD_LABEL = "Uploaded model"


def select_configuration(results: Results, record: ConfigurationRecord) -> Results:
    """Select the rows of one configuration, from which its MLflow run is built."""
    key = {name: getattr(record, name) for name in KEY_COLUMNS}
    return Results(
        results.manifest.model_copy(update={"configurations": [record], "verdicts": {}}),
        {name: filter_rows(results[name], **key) for name in CONFIGURATION_TABLES},
    )


@dataclass(frozen=True)
class ModelLogger:
    study: Study
    result_directory: Path
    manifest: Manifest | None
    validations: Sequence[Results]
    """The model's cross-validated results, from `select_configuration`."""
    upload: bool

    def check_upload(self, *, is_saved: bool) -> None:
        """Raise an `InputError` for what is known before training to prevent an upload."""
        if not self.upload:
            return
        if not is_saved:
            raise InputError("`upload` needs `out`, the directory to save the model in.")
        if parse_sqlite_path(self._upload_uri) == self._local_database:
            raise InputError("--upload needs a store. Set `tracking.uri` or MLFLOW_TRACKING_URI.")
        if not self.validations:
            raise InputError(
                f"--upload needs the method's cross-validated result, which {self.result_directory}"
                " lacks for these data and settings. Run the study, or name its directory with "
                "`--results`."
            )

    def log_model(self, model_directory: Path, cohort: Cohort) -> dict[str, str]:
        """Log the saved model that was trained on `cohort`, and return its links by label."""
        # The default result directory may be another study's.
        if not (self.manifest and (self.validations or self.manifest.name == self.study.name)):
            return {}
        record, tracking = read_record(model_directory), self.manifest.study.get("tracking", {})
        model = _read_model(model_directory, record)
        local_uri = SQLITE_PREFIX + quote(str(self._local_database))
        settings = TrackingSettings(uri=local_uri, experiment=tracking.get("experiment"))
        status = self._send_model(model, self.manifest.name, settings)
        if status.error:
            warnings.warn(f"MLflow lacks the model: {status.error}.", stacklevel=3)
        links = dict(status.links)
        if not self.upload:
            return links

        failure = f"the model is saved in {model_directory}, but not uploaded"
        if not self.study.tracking.share_subjects:
            if contents := list(_list_subject_data(record, cohort, self.validations[0])):
                raise InputError(
                    f"{failure}: it contains {join_words(contents)}. If the store may have "
                    "subjects' data, set `tracking.share_subjects: true`."
                )
            model = replace(
                model, files={**model.files, RECORD_FILE: _redact_record(record, cohort)}
            )
        status = self._send_model(model, self.manifest.name, self.study.tracking)
        if status.error:
            raise OSError(f"{failure}: {status.error}.")
        # An SQLite file, or a database server, has no page to link to.
        link = None if parse_sqlite_path(self._upload_uri) else status.links.get(MODEL_LABEL)
        return links | {UPLOAD_LABEL: link or strip_credentials(self._upload_uri)}

    @property
    def _local_database(self) -> Path:
        return (self.result_directory / DEFAULT_DATABASE).resolve()

    @property
    def _upload_uri(self) -> str:
        return self.study.tracking.resolve_store_uri(self.result_directory)

    def _send_model(
        self, model: TrackedModel, study: str, settings: TrackingSettings
    ) -> TrackingStatus:
        with Tracker(self.result_directory, study, settings) as tracker:
            status = tracker.log_model(model, self.validations)
        if status.migration_message:
            warnings.warn(status.migration_message, stacklevel=4)
        return status


def _list_subject_data(record: ModelRecord, cohort: Cohort, results: Results) -> Iterator[str]:
    """Describe each part of a model that a store gets only with `share_subjects`."""
    if record.keeps_training_people:
        yield f"training data in {join_words(record.keeps_training_people)}"
    if record.plugins:
        yield "the code and state of a plug-in"
    counts = {"a site": list(record.inputs.sites.values())}
    if cohort.task.class_names:
        counts["a class"] = [(cohort.target == code).sum() for code in set(cohort.target)]
    for confound in record.inputs.confounds:
        column = cohort.confounds[confound.name]
        sizes = [column.count()] if confound.range else column.value_counts()
        counts[f"a group of the confound {confound.name}"] = list(sizes)
    for name, sizes in counts.items():
        if any(0 < size < MIN_CELL_SIZE for size in sizes):
            yield f"{name} with under {MIN_CELL_SIZE} subjects"
    if mask_parameters(results).manifest != results.manifest:
        yield "a parameter that may be a path or an ID"


def _redact_record(record: ModelRecord, cohort: Cohort) -> bytes:
    """Encode `record` without its provenance, which has every metric, or any extreme value."""
    record = record.model_copy(update={"provenance": None}, deep=True)
    for confound in record.inputs.confounds:
        if confound.range:
            mean, std = cohort.confounds[confound.name].agg(["mean", "std"])
            confound.range = mean - 2 * std, mean + 2 * std
    return record.model_dump_json(indent=1).encode()


def _read_model(directory: Path, record: ModelRecord) -> TrackedModel:
    """Read the files that `fit` wrote, and none that the user keeps beside them."""
    provenance = record.provenance
    assert provenance
    identity = {"dataset": provenance.dataset, "method": provenance.method}
    chosen = {f"chosen.{name}": value for name, value in provenance.chosen.items()}
    values = provenance.params | chosen | identity
    description = (
        f"Trained on all {sum(record.inputs.sites.values())} subjects. Any metrics are the "
        "method's cross-validated results. Predictions are for research, not diagnosis."
    )
    return TrackedModel(
        name=f"{format_label(provenance.method, provenance.params)} · {provenance.dataset}",
        params={sanitize_key(name): format_parameter_value(values[name]) for name in values},
        tags={
            **identity,
            "keeps_training_people": str(bool(record.keeps_training_people)).lower(),
            DESCRIPTION_TAG: description,
        },
        files={
            name: (directory / name).read_bytes()
            for name in read_checksums(directory / FILE_MANIFEST)
        },
    )
