"""Updating the store with the results that the driver sends."""

import pickle
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from textwrap import shorten
from urllib.parse import unquote

from fcbench.errors import InputError
from fcbench.results.manifest import Manifest
from fcbench.results.results import Results
from fcbench.study.settings import strip_credentials
from fcbench.tracking import links, pages, runs
from fcbench.tracking.client import TrackedModel
from fcbench.tracking.database import check_integrity, prepare_sqlite, supports_sqlite_client
from fcbench.tracking.disclosure import select_aggregates
from fcbench.tracking.experiment import StudyExperiment, create_client
from fcbench.tracking.links import TrackingLinks
from fcbench.tracking.messages import AUDIT_SUFFIX, Destination, TrackingStatus
from fcbench.tracking.tracked_run import TrackedRun

RETRY_DELAY_SECONDS = 20
"""The delay after a failed request, while the study runs."""
AUTH_ERROR_HINTS = {
    "UNAUTHENTICATED": "the server requires valid credentials. Set MLFLOW_TRACKING_USERNAME and "
    "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, and run the command again",
    "PERMISSION_DENIED": "the server denies access. If the experiment is someone else's, ask for "
    "the right to edit it, or name another in tracking.experiment, and run the command again",
}


def process_messages(
    pickles: Iterable[bytes], send_response: Callable[[TrackingStatus | None], None]
) -> None:
    """Handle the messages of `Tracker`, of which the first is the `Destination`."""
    messages = map(pickle.loads, pickles)
    writer = TrackingWriter(next(messages), on_progress=lambda: send_response(None))
    for message in messages:
        match message:
            case Manifest() as manifest:
                writer.start_study(manifest)
            case TrackedModel() as model, validations:
                send_response(writer.log_model(model, validations))
            case results, True:
                send_response(writer.finish_study(results, wait_for_report=lambda: next(messages)))
            case results, False:
                writer.log_pending(results)


class TrackingWriter:
    """Logs one study. While the store is failing, it keeps results in a backlog."""

    def __init__(self, destination: Destination, on_progress: Callable[[], None]) -> None:
        self._destination = destination
        self._on_progress = on_progress
        self._experiment: StudyExperiment | None = None
        self._pending_manifest: Manifest | None = None
        """The running study, until `_prepare_experiment` has succeeded."""
        self._progress: _Progress | None = None
        self._backlog: list[Results] = []
        self._retry_time = 0.0
        self._migration_message: str | None = None

    def start_study(self, manifest: Manifest) -> None:
        self._pending_manifest = manifest
        self.log_pending()

    def log_pending(self, *results: Results) -> None:
        """Log `results` and the backlog. A failure is reported only by `finish_study`."""
        self._backlog += results
        if time.monotonic() < self._retry_time:
            return
        try:
            experiment = self._experiment = self._experiment or self._open_experiment()
            self._prepare_experiment(experiment)
            while self._backlog:
                for run in _build_partial_runs(self._backlog[0], experiment):
                    experiment.log_run(run, is_final=False)
                del self._backlog[0]
            if self._progress:
                self._progress.update(experiment)
        except Exception:
            # The store may have executed a failed request, so its runs must be read again.
            self._experiment = None
            self._retry_time = time.monotonic() + RETRY_DELAY_SECONDS

    def finish_study(
        self, results: Results, wait_for_report: Callable[[], object] = lambda: None
    ) -> TrackingStatus:
        self._pending_manifest = results.manifest
        return self._get_status(lambda: self._log_complete_study(results, wait_for_report))

    def log_model(self, model: TrackedModel, validations: Sequence[Results]) -> TrackingStatus:
        """Log `model`, and the run of each of its `validations` that the store lacks."""
        return self._get_status(lambda: self._log_model(model, validations))

    def _get_status(self, log: Callable[[], TrackingLinks]) -> TrackingStatus:
        try:
            status = TrackingStatus(log().format_urls())
        except Exception as error:
            status = _create_error_status(error, self._destination)
        return replace(status, migration_message=self._migration_message)

    def _open_experiment(self) -> StudyExperiment:
        destination = self._destination
        if not (destination.may_import_mlflow or supports_sqlite_client(destination)):
            raise OSError("another program has changed the store's schema or experiments")
        if destination.database:
            message = prepare_sqlite(destination.database, self._on_progress)
            self._migration_message = self._migration_message or message
        client = create_client(destination)
        return StudyExperiment(client, destination, destination.experiment_name, self._on_progress)

    def _open_audit(self, experiment: StudyExperiment, *, create: bool) -> StudyExperiment | None:
        name = self._destination.experiment_name + AUDIT_SUFFIX
        if create or ((audit := experiment.client.find_experiment(name)) and audit.is_active):
            return StudyExperiment(experiment.client, self._destination, name, self._on_progress)
        return None

    def _prepare_experiment(self, experiment: StudyExperiment) -> None:
        """Supersede the outdated runs and save the links, before the first new run is logged."""
        if not self._pending_manifest:
            return
        empty_results = Results(self._pending_manifest.model_copy(update={"verdicts": {}}), {})
        manifest = _select_shared(empty_results, experiment).manifest
        is_in_study = runs.create_current_run_predicate(manifest)
        # A view must say that it is unfinished before it loses a run.
        study_pages = {links.RANKED_LABEL: pages.save_ranked_view(experiment, manifest)}
        self._progress = _Progress(manifest)
        self._progress.update(experiment)
        pages.save_sweep_views(experiment, manifest)
        experiment.supersede_runs(is_in_study)
        if audit := self._open_audit(experiment, create=False):
            if experiment.progress_runs and audit.runs:
                audit.mark_unfinished(self._progress.run)
            audit.supersede_runs(is_in_study)
        saved_links = TrackingLinks.load(self._destination.result_directory)
        if saved_links and saved_links.includes(self._create_links(study_pages)):
            study_pages = saved_links.pages
        self._save_links(study_pages, experiment, manifest)
        self._pending_manifest = None

    def _log_complete_study(
        self, results: Results, wait_for_report: Callable[[], object]
    ) -> TrackingLinks:
        # Reading every run back is slow, and needed only if a request has failed.
        experiment = (None if self._retry_time else self._experiment) or self._open_experiment()
        self._prepare_experiment(experiment)
        shared, directory = _select_shared(results, experiment), self._destination.result_directory
        manifest, study_pages = shared.manifest, {}
        if study_runs := list(runs.build_configuration_runs(shared, experiment.may_share)):
            report_run = runs.build_study_run(shared, directory, study_runs, experiment.may_share)
            for run in study_runs:
                experiment.log_run(run)
            wait_for_report()
            report_id = experiment.log_run(report_run).id
            experiment.supersede_other_runs([*study_runs, report_run])
            study_pages[links.RANKED_LABEL] = pages.save_ranked_view(experiment, manifest)
            study_pages |= pages.save_comparison_view(experiment, manifest, study_runs)
            study_pages |= pages.save_sweep_views(experiment, manifest)
            study_pages[links.REPORT_LABEL] = pages.format_report_page(experiment.id, report_id)
        audit_runs = list(runs.build_audit_runs(shared))
        if audit := self._open_audit(experiment, create=bool(audit_runs)):
            for run in audit_runs:
                audit.log_run(run)
            if count := len(audit_runs):
                audit.supersede_other_runs(audit_runs)
                study_pages[links.AUDIT_LABEL] = pages.save_audit_view(audit, manifest, count)
            audit.mark_finished()
        experiment.mark_finished()
        return self._save_links(study_pages, experiment, manifest)

    def _log_model(self, model: TrackedModel, validations: Sequence[Results]) -> TrackingLinks:
        experiment, model_runs = self._open_experiment(), []
        for results in validations:
            [run] = _build_partial_runs(results, experiment)
            if run.identity not in experiment.runs:
                # Its revision differs, so the study's next run adds the artifacts.
                run = replace(run, write_artifacts=None, write_plots=None, artifact_version="")
                experiment.log_run(run)
            if experiment.study_digest not in experiment.list_view_ids():
                # The run links to this view.
                pages.save_ranked_view(experiment, _select_shared(results, experiment).manifest)
            model_runs.append(run)
        return self._create_links({links.MODEL_LABEL: experiment.log_model(model, model_runs)})

    def _create_links(self, study_pages: dict[str, str]) -> TrackingLinks:
        return TrackingLinks.from_destination(self._destination, study_pages)

    def _save_links(
        self, study_pages: dict[str, str], experiment: StudyExperiment, manifest: Manifest
    ) -> TrackingLinks:
        study_links = self._create_links(study_pages)
        study_links.origin = experiment.origin
        study_links.superseded_datasets = experiment.list_superseded_datasets(manifest)
        study_links.save(self._destination.result_directory)
        return study_links


class _Progress:
    """Counts the study's logged configurations in the name of its progress run."""

    def __init__(self, manifest: Manifest) -> None:
        self.run = runs.build_progress_run(manifest)
        self._identities = runs.list_run_identities(manifest)

    def update(self, experiment: StudyExperiment) -> None:
        count, total = experiment.count_complete_runs(self._identities), len(self._identities)
        if count < total or experiment.progress_runs:
            name = f"{self.run.name}: {count:,} of {total:,} configurations"
            experiment.mark_unfinished(replace(self.run, name=name))


def _select_shared(results: Results, experiment: StudyExperiment) -> Results:
    """Select what `experiment` may receive. All that is logged must pass through here."""
    return results if experiment.may_share else select_aggregates(results)


def _build_partial_runs(results: Results, experiment: StudyExperiment) -> Iterable[TrackedRun]:
    shared = _select_shared(results, experiment)
    return runs.build_configuration_runs(shared, experiment.may_share, is_complete=False)


def _create_error_status(error: Exception, destination: Destination) -> TrackingStatus:
    """Describe `error` briefly, without the credentials that libraries include in messages."""
    import requests

    uri, address = destination.uri, strip_credentials(destination.uri)
    try:
        if destination.database and destination.database.is_file():
            with suppress(OSError):
                check_integrity(destination.database)
    except InputError as integrity_error:
        error = integrity_error
    if hint := AUTH_ERROR_HINTS.get(getattr(error, "error_code", "")):
        error = InputError(hint)
    if isinstance(error, InputError):
        return TrackingStatus(error=f"{address}: {str(error).rstrip('.')}", is_permanent=True)
    cause = error.__cause__ or error.__context__
    if isinstance(cause, requests.ConnectionError | requests.Timeout):
        return TrackingStatus(error=f"{address} could not be reached")
    text = str(error).replace(uri, address)
    for secret in re.findall(r"://(.*)@|\?(.*)", uri):
        for part in filter(None, re.split("[:&=]", "".join(secret))):
            text = text.replace(part, "***").replace(unquote(part), "***")
    return TrackingStatus(error=f"{address}: {shorten(text, 300).rstrip('.')}")
