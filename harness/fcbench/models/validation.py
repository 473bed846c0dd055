"""External validation: a model's metrics on a new dataset that has targets.

The targets are read only after the subjects are scored. An invalid target therefore gives a note,
and never changes or prevents a prediction.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.participants.codes import reject_unlisted_codes
from fcbench.cohorts.participants.conditions import match_rule
from fcbench.cohorts.participants.ids import compute_group_codes
from fcbench.cohorts.participants.selection import ID_COLUMN, UNKNOWN_SITE
from fcbench.cohorts.screening.rescans import find_repeated_scans
from fcbench.cohorts.spec import Condition, DatasetSpec
from fcbench.errors import InputError
from fcbench.formatting import format_outcome_name, format_truncated_list, join_words
from fcbench.models.model import Model
from fcbench.models.subjects import PredictionParser
from fcbench.readers.tables import (
    canonicalize_cell,
    find_column,
    get_column,
    parse_measurements,
    unify_variants,
)
from fcbench.statistics.samples import get_interval_columns
from fcbench.tasks.task import Task
from fcbench_services.domain.arrays import IntArray

_BOOLEAN_LABELS = (("0", "false"), ("1", "true"))
"""By class code. As in a study, these need no `positive`."""


def get_metric_columns(task: Task) -> list[str]:
    return ["dataset", "n", "n_groups", *get_interval_columns(*task.metrics), "notes"]


def validate_predictions(
    model: Model, cohort: Cohort[Any], table: pd.DataFrame, source: PredictionParser
) -> tuple[dict[str, Any] | None, list[str]]:
    """Compute the metrics of `table`, the `predict_table` of the `cohort` that `source` read.

    Return them by `get_metric_columns`, or None if there are none, and the sentences to print.
    """
    task = replace(model.task, pairing="pooled")
    try:
        targets, notes = _read_targets(source.spec, source.rows, task, cohort.ids)
    except InputError as error:
        return None, [f"No metrics: {error}"]
    if targets is None:
        return None, []
    has_target = targets.notna().to_numpy()
    target = targets[has_target].to_numpy(np.int64 if task.class_names else float)
    table = table[has_target]
    predictions = task.from_columns(table.assign(predicted=task.encode(table["predicted"])))
    groups = _group_scans(cohort)[has_target]
    estimates = task.estimate_metrics(
        target[None], predictions.take(None), np.zeros((1, len(target)), np.int64), groups
    )

    group_count = len(np.unique(groups))
    if group_count < len(target):
        notes.append(
            f"The {len(target):,} scans form {group_count:,} groups (one subject's scans, or "
            "relatives), which the CIs take as the independent units."
        )
    if missing_targets := task.describe_missing_targets(target):
        notes.append(f"There are no {missing_targets}, so some metrics are undefined.")
    notes += _describe_overlap(model, cohort)
    values = (float(v) for name in task.metrics for v in estimates[name].get_value_and_interval())
    cells = (cohort.name, len(target), group_count, *values, " ".join(notes))
    row = dict(zip(get_metric_columns(task), cells, strict=True))
    names = (*task.headline_metrics, *task.detail_metrics)
    subjects = task.describe_cohort(target) if len(target) > 1 else "1 subject"
    return row, [f"Validated on {subjects}: {format_estimates(task, row, names)}.", *notes]


def format_estimates(task: Task, row: dict[str, Any], names: tuple[str, ...]) -> str:
    """Format the metrics `names` with their CIs, from a `row` with the columns of a summary."""
    texts = []
    for name in names:
        metric = task.metrics[name]
        numbers = np.array([row[column] for column in get_interval_columns(name)], float)
        value, low, high = map(metric.format, numbers)
        interval = "" if np.isnan(numbers).any() else f" (95% CI {low} to {high})"
        texts.append(f"{metric.inline_title} {value}{interval}")
    return join_words(texts)


def _read_targets(
    spec: DatasetSpec, rows: pd.DataFrame, task: Task, ids: tuple[str, ...]
) -> tuple[pd.Series | None, list[str]]:
    """Return the target of each of `ids`, with NaN for missing, or None if `spec` has none."""
    is_declared = spec.label or spec.labels or spec.positive or spec.classes
    is_continuous = spec.target_key == "target"
    has_default_column = task.class_names and find_column(rows.columns, spec.target_key)
    if not (is_declared or is_continuous or has_default_column):
        return None, []
    if is_continuous == bool(task.class_names):
        key = "label" if is_continuous else "target"
        raise InputError(f"the model predicts {task.description}. Name that column as `{key}`.")
    matches = (name for name in spec.target_columns if find_column([name], task.target_name))
    name = next(matches, None if spec.outcomes else spec.target_columns[0])
    if name is None:
        raise InputError(f"the model predicts {task.target_name}, which `target` does not list.")
    cells = get_column(rows, name, spec.target_key)
    has_value = (rows[ID_COLUMN].isin(ids) & (cells != "")).to_numpy()
    cells = cells[has_value]
    values, notes = (_parse_values if is_continuous else _encode_labels)(spec, cells, task)

    by_subject = values.groupby(rows[ID_COLUMN].to_numpy()[has_value])
    is_conflicting = by_subject.nunique() > 1
    targets = by_subject.first().mask(is_conflicting).reindex(ids)
    omitted = {
        f"no value of {name}": pd.Index(ids).difference(is_conflicting.index, sort=False),
        f"rows that disagree on {name}": is_conflicting.index[is_conflicting],
    }
    notes += (
        f"Not in the metrics ({reason}): {format_truncated_list(subject_ids, 4)}."
        for reason, subject_ids in omitted.items()
        if len(subject_ids)
    )
    if targets.isna().all():
        raise InputError(" ".join([f"no scored subject has a usable {spec.target_key}.", *notes]))
    return targets, notes


def _parse_values(spec: DatasetSpec, cells: pd.Series, task: Task) -> tuple[pd.Series, list[str]]:
    values = parse_measurements(cells)
    reject_unlisted_codes(spec, values, is_target=True)
    if find_column([str(cells.name)], task.target_name) or spec.targets:
        return values, []
    return values, [f"The model predicts {task.target_name}, and is compared with {cells.name}."]


def _encode_labels(spec: DatasetSpec, cells: pd.Series, task: Task) -> tuple[pd.Series, list[str]]:
    """Return the model's class code for each of `cells`, or NaN for a label of no class."""
    masks = [match_rule(cells, (name, *name.split(" or "))) for name in task.class_names]
    notes = []
    if len(masks) == 2 and spec.positive:
        was_control, was_patient = masks
        masks = _apply_class_rules(spec, cells, was_control)
        if (masks[0] & was_patient).any() or (masks[1] & was_control).any():
            notes.append(
                f"Check `positive`: the model's patients were labelled {task.class_names[1]}, and "
                f"its controls {task.class_names[0]}."
            )
    elif len(masks) == 2 and not (masks[0] | masks[1]).all():
        by_boolean = [match_rule(cells, labels) for labels in _BOOLEAN_LABELS]
        masks = by_boolean if (by_boolean[0] | by_boolean[1]).all() else masks
    is_known = np.sum(masks, axis=0) == 1
    if len(unknown := cells[~is_known]):
        hint = "`positive` and `negative` assign" if len(masks) == 2 else "`recode` assigns"
        notes.append(
            f"Not in the metrics (a label of no class): {len(unknown):,} labelled "
            f"{format_truncated_list(sorted(set(unify_variants(unknown))))}. The model has "
            f"{join_words(task.class_names)}; {hint} other labels to those."
        )
    return pd.Series(np.where(is_known, np.argmax(masks, axis=0), np.nan), cells.index), notes


def _apply_class_rules(
    spec: DatasetSpec, cells: pd.Series, was_control: pd.Series
) -> list[pd.Series]:
    """Return the masks of the controls and the patients under `negative` and `positive`."""
    if spec.has_cutoff:
        reject_unlisted_codes(spec, parse_measurements(cells), is_target=True)
    is_patient = match_rule(cells, spec.positive)
    if spec.negative:
        return [match_rule(cells, spec.negative), is_patient]
    # Without a patient, the one other label could as well be a variant of `positive`.
    has_one_other = is_patient.any() and cells[~is_patient].map(canonicalize_cell).nunique() == 1
    are_others_controls = has_one_other or isinstance(spec.positive, Condition)
    return [~is_patient & (was_control | are_others_controls), is_patient]


def _group_scans(cohort: Cohort[Any]) -> IntArray:
    """Join the declared groups with the duplicates and rescans, as a study does."""
    groups = cohort.groups
    pairs = find_repeated_scans(cohort.subjects, cohort.sites, groups) if len(cohort) > 1 else []
    return compute_group_codes([[code] for code in groups], [pair[:2] for pair in pairs])


def _describe_overlap(model: Model, cohort: Cohort[Any]) -> Iterator[str]:
    """Warn unless the sites rule out training subjects, of whom a model keeps no record."""
    schema, unnamed = model.schema_, {"", UNKNOWN_SITE}
    seen_count = np.count_nonzero(schema.encode_sites(cohort) < len(schema.sites))
    names = cohort.name, format_outcome_name(cohort.name, model.task.target_name)
    if model.provenance_ and model.provenance_.dataset in names:
        evidence = "the model was trained on a dataset of this name"
    elif unnamed & {*cohort.sites, *schema.sites}:
        evidence = "no `site` distinguishes them from the training set"
    elif seen_count:
        evidence = f"{seen_count:,} of {len(cohort):,} are from sites of the training set"
    else:
        return
    yield (
        f"These may be training subjects: {evidence}, and a model keeps no IDs. If any are, the "
        "metrics are too optimistic."
    )
