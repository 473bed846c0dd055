"""Building a study's runs: one per configuration, one per audit row and one for the report."""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from fcbench.report.colours import get_method_colour
from fcbench.results.across_datasets import format_pooled_verdict
from fcbench.results.columns import TABLE_NAMES
from fcbench.results.directory import REPORT_FILE, has_csv
from fcbench.results.files import compute_checksum, escape_markdown, to_csv
from fcbench.results.manifest import ConfigurationRecord, Manifest
from fcbench.results.results import Results
from fcbench.results.scorecard import CRITERION_COLUMNS
from fcbench.statistics.samples import KEY_COLUMNS
from fcbench.tasks.task import Task
from fcbench.tracking.disclosure import REPORT_BLOCKS
from fcbench.tracking.sweeps import SWEEP_TAG, find_sweeps
from fcbench.tracking.tracked_run import (
    FIRST_SORT_KEY,
    IDENTITY_TAG,
    INVALID_COLOUR,
    ORDER_TAG,
    PROGRESS_KIND,
    TrackedRun,
    compute_digest,
    compute_sort_keys,
    format_descending_index,
    format_modal_choices,
    format_parameters,
    map_metric_keys,
    parse_chosen_values,
    sanitize_key,
)
from fcbench_services.domain.arrays import IntArray

KEY_TAG = "fcbench.key"
LEADING_TAG = "leading"
"""True for the runs that are compared in charts."""
COMPARED_RUN_COUNT = 5
COULD_BE_BEST = "could_be_best"
RUN_STATUSES = {"ok": "FINISHED", "failed": "FAILED", "skipped": "KILLED"}
CONFIGURATION_TABLES = ["summary", "predictions", "folds", "timings", "events", "candidates"]
"""The tables that are available as soon as a configuration has finished."""
ARTIFACT_TABLES = ["candidates", "folds", "predictions"]
MAX_PLOTTED_RUNS_PER_SWEEP = 10
"""Plots dominate the time to log a run, so only the best configurations of a sweep get them."""
UNFINISHED_REASON = "The study is running, or was stopped and must be run again."

DESCRIBED_RUN_COUNT = 10
MAX_DESCRIPTION_LENGTH = 7500
"""MLflow allows a tag 8,000 characters, including a link and the superseded notice."""
EXECUTION_SETTINGS: dict[str, set[str] | bool] = {
    "study": {"cluster", "services", "tracking", "workers"},
    "gpus": True,
}
"""The manifest fields that do not affect the identity of the report's run."""


class _ConfigurationTables:
    """Reads each configuration's rows. Most runs need only a few columns, and no data frame."""

    def __init__(self, results: Results) -> None:
        self.manifest, tables = results.manifest, results.tables
        self._tables = tables
        self._get_array = cache(lambda name, column: tables[name][column].to_numpy())
        self._group_rows = cache(lambda name: tables[name].groupby(KEY_COLUMNS).indices)

    def read_column(self, record: ConfigurationRecord, name: str, column: str) -> list[Any]:
        """Return the values of `record` in a column of the table `name`. Folds are sorted."""
        if not len(rows := self._find_rows(record, name)):
            return []
        if name == "folds":
            rows = rows[np.lexsort([self._get_array(name, c)[rows] for c in ("fold", "repeat")])]
        return list(self._get_array(name, column)[rows].tolist())

    def write_tables(self, record: ConfigurationRecord, directory: Path) -> None:
        for name, table in self._select_tables(record, ARTIFACT_TABLES).items():
            (directory / f"{name}.csv").write_bytes(to_csv(table.drop(columns=KEY_COLUMNS)))

    def write_plots(self, record: ConfigurationRecord, directory: Path) -> None:
        # Imported late: a study that has already been logged needs no plots.
        from fcbench.report.sections.predictions import render_prediction_figures

        results = Results(self.manifest, self._select_tables(record, ["summary", "predictions"]))
        figures = render_prediction_figures(results, record.dataset, record.method, record.params)
        for name, content in figures.items():
            (directory / name).write_bytes(content)

    def _select_tables(
        self, record: ConfigurationRecord, names: list[str]
    ) -> dict[str, pd.DataFrame]:
        rows = {name: self._find_rows(record, name) for name in names}
        return {name: self._tables[name].take(rows[name]) for name in names if len(rows[name])}

    def _find_rows(self, record: ConfigurationRecord, name: str) -> IntArray:
        row_count = len(self._tables.get(name, ()))
        # While the study runs there is one configuration, and grouping would cost milliseconds.
        if not row_count or len(self.manifest.configurations) == 1:
            return np.arange(row_count)
        indices: Mapping[Any, IntArray] = self._group_rows(name)
        return indices.get((record.dataset, record.method, record.params), np.arange(0))


def build_configuration_runs(
    results: Results, with_subjects: bool, *, is_complete: bool = True
) -> Iterator[TrackedRun]:
    """Yield the runs in summary order. The top runs and the criteria need `is_complete`."""
    manifest, summary, tables = results.manifest, results.summary, _ConfigurationTables(results)
    # `to_dict` takes milliseconds for one row.
    rows = [dict(zip(summary, row, strict=True)) for row in summary.to_numpy(object).tolist()]
    top_keys, could_be_best, criteria = set(), {}, {}
    if is_complete:
        top_keys = set(select_top_configurations(results, COMPARED_RUN_COUNT))
        could_be_best = results["best_set"].set_index(KEY_COLUMNS)[COULD_BE_BEST].to_dict()
        columns = list(chain(*CRITERION_COLUMNS.values()))
        criteria = results.scorecard.set_index(KEY_COLUMNS)[columns].to_dict("index")
    sweeps = {sweep.records[0].sweep: sweep for sweep in find_sweeps(manifest)}
    ranks: Counter[tuple[str, ...]] = Counter()
    for row, sort_key in zip(rows, compute_sort_keys(rows, manifest.tasks), strict=True):
        key = tuple(row[name] for name in KEY_COLUMNS)
        record = results.get_configuration(*key)
        flags = {LEADING_TAG: key in top_keys, COULD_BE_BEST: could_be_best.get(key, "")}
        run = _build_run(record, manifest, kind="configuration", status=row["status"])
        run.status, run.dataset = RUN_STATUSES[row["status"]], manifest.get_dataset(record.dataset)
        run.rank_tags = {ORDER_TAG: sort_key} | {k: str(v).lower() for k, v in flags.items()}
        run.artifact_version = compute_digest(with_subjects)
        if sweep := sweeps.get(record.sweep):
            run.rank_tags[SWEEP_TAG] = sweep.id
            run.params |= sweep.format_parameters(record)
        if row["status"] != "ok":
            run.tags["reason"] = str(row["reason"])
            yield run
            continue
        task = run.dataset.task
        chosen = parse_chosen_values(tables.read_column(record, "folds", "chosen"))
        run.params |= format_modal_choices(chosen)
        run.metrics = _collect_summary_metrics(task, tables, record, row)
        run.criteria = criteria.get(key, {})
        run.compute_series = partial(_collect_fold_metrics, task, tables, record, chosen)
        run.write_artifacts = partial(tables.write_tables, record)
        ranks[record.sweep] += 1
        is_top_of_sweep = is_complete and ranks[record.sweep] <= MAX_PLOTTED_RUNS_PER_SWEEP
        if with_subjects and (is_top_of_sweep or not sweep):
            run.write_plots = partial(tables.write_plots, record)
        yield run


def build_progress_run(manifest: Manifest) -> TrackedRun:
    """Build the run that heads every view of the study until it ends."""
    return TrackedRun(
        identity=PROGRESS_KIND,
        name="Unfinished",
        tags={
            "kind": PROGRESS_KIND,
            "reason": UNFINISHED_REASON,
            ORDER_TAG: FIRST_SORT_KEY,
            LEADING_TAG: "true",
            SWEEP_TAG: " ".join(sweep.id for sweep in find_sweeps(manifest)),
        },
        colour=INVALID_COLOUR,
        description=UNFINISHED_REASON,
    )


def select_top_configurations(results: Results, count: int) -> list[tuple[str, ...]]:
    """Return the keys of about `count` best configurations, divided evenly among the datasets."""
    rankings = [rows for rows in map(results.ranked, results.manifest.tasks) if len(rows)]
    per_dataset = max(1, count // max(1, len(rankings)))
    return [
        tuple(key) for rows in rankings for key in rows[KEY_COLUMNS].head(per_dataset).to_numpy()
    ]


def build_audit_runs(results: Results) -> Iterator[TrackedRun]:
    ranks = {tuple(key): index for index, key in enumerate(results.summary[KEY_COLUMNS].to_numpy())}
    for index, row in enumerate(results["audit"].to_dict("records")):
        key, protocol = tuple(row[name] for name in KEY_COLUMNS), row["protocol"]
        record, task = results.get_configuration(*key), results.manifest.tasks[row["dataset"]]
        run = _build_run(
            record, results.manifest, kind="audit", protocol=protocol, estimate="valid"
        )
        run.identity, run.name = compute_digest(run.identity, protocol), f"{protocol}: {run.name}"
        if protocol != "honest":
            run.name, run.colour = f"INVALID, {run.name}", INVALID_COLOUR
            run.tags["estimate"] = "invalid"
        run.rank_tags[ORDER_TAG] = "-".join(map(format_descending_index, (ranks[key], index)))
        # The prefix keeps them out of rankings across experiments.
        run.metrics = _select_finite({f"audit_{name}": row[name] for name in task.tested_metrics})
        yield run


def list_run_identities(manifest: Manifest) -> list[str]:
    return list(map(_compute_identity, manifest.configurations))


def _compute_configurations_digest(manifest: Manifest) -> str:
    return compute_digest(sorted(list_run_identities(manifest)))


def create_current_run_predicate(manifest: Manifest) -> Callable[[Mapping[str, str]], bool]:
    """Return a function that checks, from its tags, whether a stored run belongs to `manifest`."""
    identities = set(list_run_identities(manifest))
    study_key = _compute_configurations_digest(manifest)

    def is_current(tags: Mapping[str, str]) -> bool:
        if tags.get("kind") == "study":
            # For 0.1.0, that digest was the run's identity.
            return tags.get(KEY_TAG, tags[IDENTITY_TAG]) == study_key
        return compute_digest(*(tags.get(name) for name in (KEY_TAG, *KEY_COLUMNS))) in identities

    return is_current


def _format_environment_tags(manifest: Manifest) -> dict[str, str]:
    versions = {f"version.{sanitize_key(name)}": value for name, value in manifest.versions.items()}
    return versions | {"device": manifest.device}


def _compute_identity(record: ConfigurationRecord) -> str:
    return compute_digest(record.key, record.dataset, record.method, record.params)


def _build_run(record: ConfigurationRecord, manifest: Manifest, **tags: str) -> TrackedRun:
    """Build the run of a configuration, with further `tags` and no result yet."""
    return TrackedRun(
        identity=_compute_identity(record),
        name=f"{record.label} · {manifest.get_dataset_title(record.dataset)}",
        tags={
            **{name: getattr(record, name) for name in KEY_COLUMNS},
            "protocol": "honest",
            "scheme": manifest.protocol.scheme,
            KEY_TAG: record.key,
            **{f"version.{sanitize_key(stage.name)}": stage.version for stage in record.stages},
            **_format_environment_tags(manifest),
            **tags,
        },
        colour=get_method_colour(record.method),
        params=format_parameters(record, manifest.protocol),
    )


def _collect_summary_metrics(
    task: Task, tables: _ConfigurationTables, record: ConfigurationRecord, row: Mapping[str, Any]
) -> dict[str, float]:
    # MLflow's comparison page plots the first metric.
    keys = map_metric_keys(task)
    values = {keys[name]: row[name] for name in (task.ranking_metric, *keys)}
    values |= {name: row[name] for name in ("n", "seconds")}
    for table, prefix, name, amount in [
        ("timings", "stage_seconds", "stage", "seconds"),
        ("events", "events", "event", "count"),
    ]:
        labels, amounts = (tables.read_column(record, table, column) for column in (name, amount))
        for label, value in zip(labels, amounts, strict=True):
            metric = f"{prefix}/{sanitize_key(label)}"
            values[metric] = values.get(metric, 0) + value
    return _select_finite(values)


def _collect_fold_metrics(
    task: Task,
    tables: _ConfigurationTables,
    record: ConfigurationRecord,
    chosen: dict[str, dict[int, Any]],
) -> dict[str, dict[int, float]]:
    """Return the metrics by fold, under their own keys, since MLflow displays the last step."""
    keys = map_metric_keys(task)
    series = {
        f"fold/{keys[name]}": dict(enumerate(tables.read_column(record, "folds", name)))
        for name in task.metrics
    }
    series |= {f"chosen/{name}": values_by_fold for name, values_by_fold in chosen.items()}
    return {name: _select_finite(points) for name, points in series.items()}


def _select_finite(values: Mapping[Any, Any]) -> dict[Any, float]:
    """Drop undefined values, such as the AUC of a fold with one class."""
    return {
        name: float(value)
        for name, value in values.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def build_study_run(
    results: Results, directory: Path, runs: Sequence[TrackedRun], with_subjects: bool
) -> TrackedRun:
    """Build the run with the verdicts, the tables and the report.

    A changed report gets a new identity, so that no run mixes the files of two reports.
    """
    manifest = results.manifest
    # The files in the result directory are not used, since the user may have replaced them.
    tables = {name: to_csv(results[name]) for name in TABLE_NAMES if has_csv(name, results[name])}
    tables |= {name: to_csv(table) for name, table in results.derived_tables.items()}
    settings = manifest.model_dump(mode="json", exclude=EXECUTION_SETTINGS)

    def write_artifacts(target: Path) -> None:
        for name, table in tables.items():
            # The audit has a separate experiment.
            if name != "audit" and (with_subjects or len(results[name])):
                (target / f"{name}.csv").write_bytes(table)
        if with_subjects:
            shutil.copyfile(directory / REPORT_FILE, target / REPORT_FILE)
            return
        from fcbench.report.page import write_report

        with TemporaryDirectory(dir=target) as temporary:
            page = write_report(results, Path(temporary), formats=(), allowlist=REPORT_BLOCKS)
            page.rename(target / REPORT_FILE)

    checksums = list(map(compute_checksum, tables.values()))
    return TrackedRun(
        identity=compute_digest(settings, checksums, with_subjects),
        name=f"Report · {manifest.name}",
        description=_format_description(results, runs),
        tags={
            "kind": "study",
            KEY_TAG: _compute_configurations_digest(manifest),
            **_format_environment_tags(manifest),
        },
        params={"datasets": str(len(manifest.datasets)), "configurations": str(len(runs))},
        write_artifacts=write_artifacts,
    )


def _format_description(results: Results, runs: Sequence[TrackedRun]) -> str:
    runs_by_key = {tuple(run.tags[name] for name in KEY_COLUMNS): run for run in runs}
    lines = []
    for key in select_top_configurations(results, DESCRIBED_RUN_COUNT):
        if (run := runs_by_key[key]).metrics:
            metrics = _format_headline_metrics(run, results.manifest.tasks[run.tags["dataset"]])
            lines.append(f"- **{escape_markdown(run.name)}**: {metrics}")
    pooled_verdict = "All datasets", format_pooled_verdict(results)
    for heading, sentences in [pooled_verdict, *results.manifest.verdicts.items()]:
        if verdict := " ".join(sentences):
            lines += ["", f"**{escape_markdown(heading)}**: {escape_markdown(verdict)}"]
    text = "\n".join(lines) + "\n"
    return text[:MAX_DESCRIPTION_LENGTH].rpartition("\n")[0]


def _format_headline_metrics(run: TrackedRun, task: Task) -> str:
    names = (name for name in task.headline_metrics if name in run.metrics)
    return ", ".join(
        f"{task.metrics[name].inline_title} {_format_estimate(run, name)}" for name in names
    )


def _format_estimate(run: TrackedRun, metric: str) -> str:
    value, low, high = (run.metrics.get(metric + suffix) for suffix in ("", "_low", "_high"))
    return f"{value:.3f}" + ("" if low is None or high is None else f" ({low:.3f} to {high:.3f})")
