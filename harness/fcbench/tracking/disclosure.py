"""The allowlists of what may leave the result directory without `share_subjects`.

Runs, artifacts and the report are built from the output of `select_aggregates`. So a table, column,
field, verdict topic or figure is withheld until it is listed here. `models/tracking.py` checks the
files of a model that is uploaded.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel

from fcbench.results.manifest import ConfigurationRecord, DatasetRecord, Manifest
from fcbench.results.results import Results
from fcbench.results.scorecard import CRITERION_COLUMNS
from fcbench.results.verdict import format_verdict
from fcbench.statistics.samples import KEY_COLUMNS, get_interval_columns
from fcbench.tasks.task import Task
from fcbench.tracking.tracked_run import compute_digest

MIN_CELL_SIZE = 5
"""A site, class, fold or confusion cell is either empty or has this many subjects."""

_METRICS = (
    *("auc", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "ppv", "npv", "f1"),
    *("brier", "recall_*", "auc_*", "r", "r2", "mae", "rmse", "baseline_mae", "baseline_rmse"),
)
_SCORE = (*KEY_COLUMNS, "metric")
_PAIR = ("method_a", "params_a", "method_b", "params_b", "metric", "n")
_DIFFERENCE = (*_PAIR, *get_interval_columns("difference"))
_TEST = ("p_value", "p_adjusted")
_EDGE = ("atlas", "region_a", "region_b", "name_a", "name_b", "directed", "band")
TABLE_COLUMNS = {
    "summary": (*KEY_COLUMNS, "status", "n", "seconds"),
    "folds": (*KEY_COLUMNS, "repeat", "fold", "chosen"),
    "candidates": (*KEY_COLUMNS, "candidate", "inner_auc", "inner_r2", "times_chosen"),
    "comparisons": ("dataset_a", "dataset_b", *_DIFFERENCE, *_TEST, "outcome", "primary"),
    "best_set": (*_SCORE, *get_interval_columns("behind"), "p_value", "could_be_best"),
    "chance": (*_SCORE, "permutations", "observed", *_TEST, "beats_chance"),
    "added_value": (
        *(*_SCORE, "partial_r", *_TEST, "adds"),
        *get_interval_columns("confounds", "combined", "gain"),
    ),
    "planning": (
        *("dataset", "question", *_PAIR, "half_width", "difference", "observed"),
        *("people_needed", "people_needed_if_observed"),
    ),
    "pooled": (
        *(*_DIFFERENCE, "primary", "datasets", "tau", *_TEST),
        *("outcome", "ruled_out", "adjusted_low", "adjusted_high"),
    ),
    "pooled_datasets": ("dataset", *_DIFFERENCE, "primary", "weight"),
    "overlaps": ("dataset", "shares_with", "by_id_alone"),
    "sweeps": (*_SCORE, "cells", "mean", "maximum", *get_interval_columns("corrected")),
    "ranks": ("method", "params", "datasets", "mean_rank", "mean_auc", "mean_r", "metric"),
    "sites": (*KEY_COLUMNS, "site", "n", "n_positive"),
    "learning_curves": (*KEY_COLUMNS, "fraction", "n_train"),
    "permutations": (*_SCORE, "permutations", "observed", "null_mean", *_TEST),
    "surrogates": (*_SCORE, "surrogates", "observed", "null_mean", *_TEST),
    "connections": (
        *(*KEY_COLUMNS, "rank", *_EDGE),
        *("weight", "frequency", "in_every_fold", "sign", "sign_stability"),
    ),
    "reliability": (
        *(*KEY_COLUMNS, *get_interval_columns("icc", "identification_accuracy")),
        *("between", "n", "n_features", "level"),
    ),
    "qc_fc": (
        *(*KEY_COLUMNS, "median_abs_qc_fc", "significant_fraction", "distance_dependence"),
        *("null_median_abs_qc_fc", "n", "n_features", "level"),
    ),
    "timings": (*KEY_COLUMNS, "stage", "seconds"),
    "events": (*KEY_COLUMNS, "event", "count"),
    "audit": (*KEY_COLUMNS, "protocol"),
}
"""Besides the columns of `_METRICS`, which depend on the size of the cells.

`methods_by_datasets` and `scorecard` need no entry, since they are derived from these tables.
"""

REPORT_BLOCKS = {
    "Leaderboard": ("leaderboard", "methods"),
    "Scorecard": ("scorecard",),
    "Failures and counted events": ("not-run", "events"),
    "Which could be the best?": ("best-set",),
    "Does imaging add anything?": ("added-value",),
    "Sample size planning": ("planning-intervals", "planning-comparisons"),
    "Paired comparisons": ("comparisons",),
    "Permutations and surrogates": ("permutations", "surrogates"),
    "Sweeps": ("sweeps", "sweep-*", "scan-length"),
    "Tuning": ("tuning",),
    "Learning curves": ("learning-curves",),
    "Audit: invalid estimates": ("audit-invalid-estimates",),
    "Pooled differences": ("pooled", "pooled-*"),
    "Key points by dataset": ("key-points",),
    "Methods by datasets": ("methods-by-datasets-*",),
}

_VERDICT_TOPICS = (
    *("best", "scores", "details", "sweep", "chance", "rivals"),
    *("primary", "planning", "confounds", "added_value", "surrogates"),
)
_DATASET_FIELDS = (
    *("name", "outcome_of", "digest", "task", "n_people", "n_regions"),
    *("atlases", "shared_atlases", "confounds"),
)
_CONFIGURATION_FIELDS = (
    *("dataset", "method", "key", "atlases", "swept", "varied", "threshold"),
    *("params", "tuned", "scan_frames", "scan_minutes"),
)
_STAGE_FIELDS = ("view", "name", "version", "member", "role", "values")
_PROTOCOL_FIELDS = ("scheme", "folds", "repeats", "inner_folds", "seed", "equivalence_margin")
_JSON_COLUMNS = ("params", "params_a", "params_b", "chosen", "candidate")
# An option such as `rbf` or `2d2pca`, a duration or a threshold; not a path or an ID.
_OPTION_TEXT = re.compile(r"(?!.*\d\d)[\w+ -]*|[\d.]+ ?s|[a-z]+ 0\.\d+")

_WITHHELD_REASON = "See summary.csv in the result directory."
_NOTE = (
    f"This copy has only aggregates of at least {MIN_CELL_SIZE} subjects. A blank value was "
    "withheld. The report in the result directory is complete."
)


class _Detail(IntEnum):
    """Which metrics of a sample may be shared."""

    NONE = 0
    RANKING_METRIC = 1
    """With the class sizes, the other metrics would give each confusion cell."""
    ALL_METRICS = 2


class _Verdict(NamedTuple):
    sentences: list[str]
    cautions: list[str]


def select_aggregates(results: Results) -> Results:
    """Copy the allowlisted parts of `results`, which may be those of a single configuration."""
    results = mask_parameters(results)
    predictions = dict(iter(results.predictions.groupby(KEY_COLUMNS, observed=True, sort=False)))
    details = {
        key: _assess_detail(results.manifest.tasks[key[0]], rows)
        for key, rows in predictions.items()
    }
    dataset_details = {
        name: min((details[key] for key in details if key[0] == name), default=_Detail.NONE)
        for name in results.manifest.tasks
    }
    tables = {}
    for name in TABLE_COLUMNS.keys() & {"summary", *results.tables}:
        table = _select_rows(name, results, predictions)
        if name == "summary":
            row_details = [details.get(key, _Detail.NONE) for key in _get_keys(table)]
        else:
            limit = _Detail.RANKING_METRIC if name in ("folds", "sites") else _Detail.ALL_METRICS
            datasets = table.filter(["dataset", "dataset_a", "dataset_b"]).to_numpy()
            row_details = [min([limit, *(dataset_details[d] for d in row)]) for row in datasets]
        table = _select_columns(
            table, TABLE_COLUMNS[name], np.array(row_details, int), results.manifest
        )
        tables[name] = table.reindex(columns=results.get_columns(name))
    summary = tables["summary"]
    summary["reason"] = np.where(summary["status"] == "ok", "", _WITHHELD_REASON)
    verdicts = {
        name: _select_verdict(results, name, dataset_details[name])
        for name in results.manifest.verdicts
    }
    return Results(_select_manifest(results.manifest, verdicts), tables)


def _get_keys(table: pd.DataFrame) -> Iterator[tuple[str, ...]]:
    return zip(*(table[name] for name in KEY_COLUMNS), strict=True)


def _is_small(counts: Any) -> Any:
    return (counts > 0) & (counts < MIN_CELL_SIZE)


def _get_classes(task: Task, predictions: pd.DataFrame) -> pd.Series:
    """Return each row's class. A continuous target counts as one class."""
    return predictions[task.target_column] if task.class_names else pd.Series(0, predictions.index)


def _assess_detail(task: Task, predictions: pd.DataFrame) -> _Detail:
    if predictions["id"].nunique() < MIN_CELL_SIZE:
        return _Detail.NONE
    if not task.class_names:
        return _Detail.ALL_METRICS
    confusion = predictions.value_counts([task.target_column, "predicted"])
    has_small_cell = _is_small(confusion / predictions["repeat"].nunique()).any()
    return _Detail.RANKING_METRIC if has_small_cell else _Detail.ALL_METRICS


def _select_rows(
    name: str, results: Results, predictions: Mapping[Any, pd.DataFrame]
) -> pd.DataFrame:
    """Drop the rows of table `name` that describe a small cell, or reveal one by subtraction."""
    table, tasks = results[name], results.manifest.tasks
    if name == "events":  # Some count subjects.
        return table[table["count"] >= MIN_CELL_SIZE]
    if name in CRITERION_COLUMNS:
        return table[table["n"] >= MIN_CELL_SIZE]
    if name == "folds":
        keys = {key for key, rows in predictions.items() if _has_large_folds(tasks[key[0]], rows)}
        return table.loc[[key in keys for key in _get_keys(table)]]
    if name == "sites" and len(table):
        subjects = results["subjects"].query("included == True").set_index(["dataset", "id"])
        sites = {
            key: _select_sites(tasks[key[0]], rows, subjects.loc[key[0], "site"])
            for key, rows in predictions.items()
        }
        pairs = zip(_get_keys(table), table["site"], strict=True)
        return table.loc[[site in sites.get(key, ()) for key, site in pairs]]
    return table


def _has_large_folds(task: Task, predictions: pd.DataFrame) -> bool:
    """Check every fold, since the summary less the large folds would give a small one."""
    cells = predictions.groupby(["repeat", "fold", _get_classes(task, predictions)]).size()
    return not _is_small(cells).any()


def _select_sites(task: Task, predictions: pd.DataFrame, sites: pd.Series) -> set[str]:
    """Withhold the small sites, then the next smallest until their total has no small class."""
    subjects = predictions.drop_duplicates("id")
    counts = pd.crosstab(subjects["id"].map(sites).fillna(""), _get_classes(task, subjects))
    counts = counts.loc[counts.sum(axis=1).sort_values(kind="stable").index]
    is_withheld = _is_small(counts).any(axis=1) | (counts.index == "")
    while not is_withheld.all() and _is_small(counts[is_withheld].sum()).any():
        is_withheld[is_withheld.idxmin()] = True
    return set(counts.index[~is_withheld])


def _select_columns(
    table: pd.DataFrame, columns: Collection[str], details: np.ndarray, manifest: Manifest
) -> pd.DataFrame:
    """Keep `columns`, and the metrics that each row's entry of `details` allows."""
    required_details = {
        metric: _Detail.RANKING_METRIC if metric == task.ranking_metric else _Detail.ALL_METRICS
        for task in manifest.tasks.values()
        for metric in task.metrics
        if any(fnmatchcase(metric, pattern) for pattern in _METRICS)
    }
    metrics = {
        column: table[column].where(details >= required)
        for metric, required in required_details.items()
        for column in get_interval_columns(metric)
        if column in table
    }
    selected = table.filter(columns).assign(**metrics)
    if "metric" in table:
        return selected.loc[details >= table["metric"].map(required_details).to_numpy(float)]
    return selected


def _select_verdict(results: Results, dataset: str, detail: _Detail) -> _Verdict:
    topics, cautions = format_verdict(results, dataset), []
    if count := sum(len(topics[name]) for name in topics if name not in _VERDICT_TOPICS):
        cautions.append(
            f"The verdict in the result directory has {count} more sentence{'s' * (count > 1)}, "
            "on the data or on these results. Read it before you rely on them."
        )
    if detail is _Detail.RANKING_METRIC and topics.get("scores"):
        task, best = results.manifest.tasks[dataset], results.rank_imaging(dataset).head(1)
        metric, row = task.metrics[task.ranking_metric], results.add_labels(best).iloc[0]
        score = f"{metric.inline_title} {metric.format(row[task.ranking_metric])}"
        topics |= {"scores": [f"{row['configuration']} has {score}."], "details": []}
    names = [name for name in topics if name in _VERDICT_TOPICS and detail is not _Detail.NONE]
    return _Verdict([*cautions, *(text for name in names for text in topics[name])], cautions)


def _copy_fields[Record: BaseModel](record: Record, names: Collection[str], **new: Any) -> Record:
    return type(record)(**{name: getattr(record, name) for name in names}, **new)


def _select_manifest(manifest: Manifest, verdicts: dict[str, _Verdict]) -> Manifest:
    def select_dataset(record: DatasetRecord) -> DatasetRecord:
        size = f"{record.n_people:,} subjects"
        return _copy_fields(record, _DATASET_FIELDS, people=size, notes=[])

    def select_configuration(record: ConfigurationRecord) -> ConfigurationRecord:
        stages = [
            _copy_fields(stage, _STAGE_FIELDS, summary="", citation="") for stage in record.stages
        ]
        return _copy_fields(record, _CONFIGURATION_FIELDS, stages=stages)

    specs = [
        {"name": spec["name"], "simulate": None if spec.get("simulate") is None else {}}
        for spec in manifest.study.get("datasets", [])
    ]
    return _copy_fields(
        manifest,
        ("format", "name", "versions", "device"),
        study={"primary": manifest.study.get("primary"), "datasets": specs},
        protocol=_copy_fields(manifest.protocol, _PROTOCOL_FIELDS),
        datasets=list(map(select_dataset, manifest.datasets)),
        configurations=list(map(select_configuration, manifest.configurations)),
        verdicts={name: verdict.sentences for name, verdict in verdicts.items()},
        cautions={
            name: [*(verdicts[name].cautions if name in verdicts else []), _NOTE]
            for name in manifest.tasks
        },
    )


def mask_parameters(results: Results) -> Results:
    """Replace each parameter's value that may be a path or an ID by a digest."""
    manifest = results.manifest
    names = {name for d in manifest.datasets for name in (*d.atlases, *d.denoising_labels)}
    mask = partial(_mask_text, public_names=names)

    @cache
    def mask_json(text: str) -> str:
        values = json.loads(text or "{}")
        return text if (masked := mask(values)) == values else json.dumps(masked)

    def mask_configuration(record: ConfigurationRecord) -> ConfigurationRecord:
        stages = [s.model_copy(update={"values": mask(s.values)}) for s in record.stages]
        fields = {"params": mask_json(record.params), "tuned": mask(record.tuned), "stages": stages}
        return record.model_copy(update=fields)

    def mask_table(table: pd.DataFrame) -> pd.DataFrame:
        names = [name for name in _JSON_COLUMNS if name in table]
        return table.assign(**{n: table[n].map(mask_json, na_action="ignore") for n in names})

    configurations = list(map(mask_configuration, manifest.configurations))
    return Results(
        manifest.model_copy(update={"configurations": configurations}),
        {name: mask_table(table) for name, table in results.tables.items()},
    )


def _mask_text(value: Any, public_names: Collection[str]) -> Any:
    if isinstance(value, Mapping):
        return {name: _mask_text(item, public_names) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mask_text(item, public_names) for item in value]
    if isinstance(value, str) and not (value in public_names or _OPTION_TEXT.fullmatch(value)):
        return f"withheld-{compute_digest(value)[:6]}"
    return value
