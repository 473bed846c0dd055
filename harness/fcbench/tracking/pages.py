"""The pages of MLflow's UI that a study links to. Each is identified by its URL fragment."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from fcbench.results.directory import REPORT_FILE
from fcbench.results.manifest import Manifest
from fcbench.results.scorecard import CRITERIA
from fcbench.statistics.samples import get_interval_columns
from fcbench.tasks.task import Task
from fcbench.tracking.client import DESCRIPTION_TAG
from fcbench.tracking.experiment import CURRENT_TAG, STUDY_TAG, StudyExperiment, is_current
from fcbench.tracking.links import AUDIT_LABEL, COMPARISON_LABEL, RANKED_LABEL, REPORT_LABEL
from fcbench.tracking.messages import AUDIT_SUFFIX
from fcbench.tracking.mlflow_internals import (
    SAVED_VIEW_TAG_PREFIX,
    SqliteClient,
    encode_saved_view,
    format_artifact_page,
    format_columns,
    format_compare_runs_page,
    format_view_page,
)
from fcbench.tracking.runs import COMPARED_RUN_COUNT, COULD_BE_BEST, KEY_TAG, LEADING_TAG
from fcbench.tracking.sweeps import SWEEP_TAG, find_sweeps
from fcbench.tracking.tracked_run import ORDER_TAG, TrackedRun, compute_digest, map_metric_keys

TAG_COLUMNS = format_columns("tags", [COULD_BE_BEST], 130) | format_columns("tags", ["reason"], 400)
TOP_VIEW_SUFFIX, SWEEP_VIEW_PREFIX = "-leaders", "-sweep-"
MAX_SWEPT_COLUMNS = 6
"""In the ranking. A sweep's own view has all of its parameters."""
MAX_SWEEP_LINKS = 5
"""MLflow's menu of views lists the other sweeps."""


def find_pages(client: SqliteClient, study_name: str, experiment_name: str) -> dict[str, str]:
    """Find the pages of a study that is already logged, without writing to the store."""
    study_digest, pages = compute_digest(study_name), {}
    if experiment := client.find_experiment(experiment_name):
        runs = list(filter(is_current, client.search_runs(experiment.id, STUDY_TAG, study_digest)))
        report = next((run for run in runs if run.tags.get("kind") == "study"), None)
        scored_runs = [run for run in runs if run.tags.get("status") == "ok"]
        pages[RANKED_LABEL] = format_view_page(experiment.id, study_digest)
        if SAVED_VIEW_TAG_PREFIX + (view_id := study_digest + TOP_VIEW_SUFFIX) in experiment.tags:
            pages[COMPARISON_LABEL] = format_view_page(experiment.id, view_id, show_charts=True)
        elif report and KEY_TAG not in report.tags and len(scored_runs) > 1:
            # A store of 0.1.0 has no saved view of the top runs.
            scored_runs.sort(key=lambda run: -run.metrics.get("auc", -math.inf))
            run_ids = [run.id for run in scored_runs[:COMPARED_RUN_COUNT]]
            pages[COMPARISON_LABEL] = format_compare_runs_page(experiment.id, run_ids)
        if report:
            pages[REPORT_LABEL] = format_report_page(experiment.id, report.id)
    if audit := client.find_experiment(experiment_name + AUDIT_SUFFIX):
        pages[AUDIT_LABEL] = format_view_page(audit.id, study_digest)
    return pages


def format_report_page(experiment_id: str, run_id: str) -> str:
    return format_artifact_page(experiment_id, run_id, REPORT_FILE)


def save_ranked_view(experiment: StudyExperiment, manifest: Manifest) -> str:
    """Save the view of all current configurations, and return its page."""
    swept_keys = list(dict.fromkeys(key for sweep in find_sweeps(manifest) for key in sweep.axes))
    metrics = _list_displayed_metrics(experiment, manifest.tasks.values())
    run_count, params = len(manifest.configurations), swept_keys[:MAX_SWEPT_COLUMNS]
    return _save_view(experiment, RANKED_LABEL, metrics, run_count, params=params)


def save_comparison_view(
    experiment: StudyExperiment, manifest: Manifest, runs: Sequence[TrackedRun]
) -> dict[str, str]:
    """Save the charts of the top `runs`, if there are several, and return their page by label.

    MLflow's built-in comparison page opens on the parameters, and labels runs by their IDs.
    """
    if (run_count := sum(run.rank_tags[LEADING_TAG] == "true" for run in runs)) < 2:
        return {}
    metrics = _list_displayed_metrics(experiment, manifest.tasks.values())
    subset = TOP_VIEW_SUFFIX, f"tags.{LEADING_TAG} = 'true'"
    return {COMPARISON_LABEL: _save_view(experiment, COMPARISON_LABEL, metrics, run_count, subset)}


def save_sweep_views(experiment: StudyExperiment, manifest: Manifest) -> dict[str, str]:
    """Save a view of each sweep, and unlist those of earlier sweeps. Return the first pages."""
    sweeps = {SWEEP_VIEW_PREFIX + sweep.id: sweep for sweep in find_sweeps(manifest) if sweep.axes}
    for view_id in experiment.list_view_ids():
        suffix = view_id.removeprefix(experiment.study_digest)
        if suffix.startswith(SWEEP_VIEW_PREFIX) and suffix not in sweeps:
            experiment.set_tag(SAVED_VIEW_TAG_PREFIX + view_id, "")
    sweep_pages = {}
    for suffix, sweep in sweeps.items():
        dataset = sweep.records[0].dataset
        label = f"Sweep of {sweep.label} on {dataset}"
        label += f" ({sweep.id})" * (label in sweep_pages)
        sweep_pages[label] = _save_view(
            experiment,
            label,
            metrics=_list_displayed_metrics(experiment, [manifest.tasks[dataset]]),
            run_count=len(sweep.records),
            subset=(suffix, f"tags.`{SWEEP_TAG}` LIKE '%{sweep.id}%'"),
            params=list(sweep.axes),
            parallel_params=list(sweep.axes.values()),
        )
    return dict(islice(sweep_pages.items(), MAX_SWEEP_LINKS))


def save_audit_view(experiment: StudyExperiment, manifest: Manifest, run_count: int) -> str:
    """Save the audit experiment's description and view, and return the view's page."""
    experiment.set_tag(
        DESCRIPTION_TAG,
        "Every protocol here except `honest` leaks test subjects into the model or its selection. "
        "Those scores are **invalid estimates**: they show the optimistic bias of such a protocol, "
        "and must not be reported as a method's performance.",
    )
    names = (name for task in manifest.tasks.values() for name in task.headline_metrics[::-1])
    metrics = [f"audit_{name}" for name in dict.fromkeys(names)]
    tag_columns = format_columns("tags", ["estimate"], 120)
    return _save_view(experiment, AUDIT_LABEL, metrics, run_count, tag_columns=tag_columns)


def _save_view(
    experiment: StudyExperiment,
    label: str,
    metrics: Sequence[str],
    run_count: int,
    subset: tuple[str, str] | None = None,
    params: Sequence[str] = (),
    parallel_params: Sequence[str] = (),
    tag_columns: Mapping[str, int] = TAG_COLUMNS,
) -> str:
    """Save a view of the study's current runs, and return its page.

    `subset` is a suffix of the view's ID and a further condition. Such a view opens on its charts.
    """
    view_id = experiment.study_digest
    # The condition on `kind` admits the progress run.
    run_filter = (
        f"tags.kind != 'study' and tags.{CURRENT_TAG} = 'true' and tags.`{STUDY_TAG}` = '{view_id}'"
    )
    if subset:
        view_id, run_filter = view_id + subset[0], f"{run_filter} and {subset[1]}"
    view = encode_saved_view(
        name=f"{label}: {experiment.study_label}",
        creation_time=experiment.creation_time,
        run_filter=run_filter,
        run_count=run_count,
        sort_tag=ORDER_TAG,
        # The parameters follow the ranking metric and its CI.
        columns=format_columns("metrics", metrics[:3])
        | format_columns("params", params, 140)
        | format_columns("metrics", metrics[3:])
        | dict(tag_columns),
        chart_metrics=[metric for metric in metrics if not metric.endswith(("_low", "_high"))],
        parallel_params=parallel_params,
    )
    experiment.set_tag(SAVED_VIEW_TAG_PREFIX + view_id, view)
    return format_view_page(experiment.id, view_id, show_charts=bool(subset))


def _list_displayed_metrics(experiment: StudyExperiment, tasks: Collection[Task]) -> list[str]:
    keys: list[str] = []
    for task in tasks:
        ranking_columns = get_interval_columns(task.ranking_metric)
        names = (*ranking_columns, task.tested_metrics[0], *task.detail_metrics)
        keys += map(map_metric_keys(task).__getitem__, names)
    if criteria := list(filter(experiment.has_metric, CRITERIA)):
        keys += [*criteria, "seconds"]
    return list(dict.fromkeys(keys))
