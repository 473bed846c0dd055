"""Parsing the target column into a task and each subject's class code or continuous value."""

import pandas as pd

from fcbench.cohorts.participants.codes import reject_unlisted_codes
from fcbench.cohorts.participants.conditions import describe_values, match_rule
from fcbench.cohorts.spec import Condition, DatasetSpec, Rule, get_limits
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.readers.tables import (
    canonicalize_cell,
    clean_cell,
    list_distinct_values,
    parse_measurements,
    parse_number,
)
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.multiclass import MulticlassTask
from fcbench.tasks.regression import RegressionTask
from fcbench.tasks.task import Task

MISSING_TARGET_MESSAGE = (
    "`positive` is required, to say which label marks patients. Or give `classes`, a list of "
    "three or more labels, or `target`, a continuous column for regression"
)

_MIN_DISTINCT_VALUES = 3
_BOOLEAN_LABELS = {"0.0", "1.0", "false", "true"}
_OPERATOR_SYMBOLS = {"min": "≥", "above": ">", "max": "≤", "below": "<"}
_COMPLEMENTS = {"min": "below", "above": "max", "max": "above", "below": "min"}


def read_targets(spec: DatasetSpec, cells: pd.Series) -> tuple[Task, pd.Series]:
    """Return the task, and each cell's value or class code. A label outside all classes is NaN."""
    if spec.target_key == "target":
        return RegressionTask(name=str(cells.name)), _parse_continuous_target(spec, cells)
    if spec.classes:
        task: Task = MulticlassTask(_validate_class_names(spec.classes))
        classes = [_find_matching_labels(cells, "classes", (name,)) for name in spec.classes]
    else:
        if spec.has_cutoff:
            scores = _parse_scores(cells, "a cut-off", "List the labels instead")
            reject_unlisted_codes(spec, scores, is_target=True)
        classes = _split_binary_labels(spec, cells)
        task = BinaryTask(_format_binary_class_names(spec, str(cells.name), classes))
    return task, cells.map({cell: code for code, labels in enumerate(classes) for cell in labels})


def read_outcomes(spec: DatasetSpec, cells: pd.DataFrame, ids: pd.Series) -> pd.DataFrame:
    """Return subjects × outcomes by ID, with NaN for missing values. `ids` labels the rows."""
    values = {
        name: _parse_continuous_target(spec, column[column != ""]) for name, column in cells.items()
    }
    by_subject = pd.DataFrame(values, cells.index).groupby(ids)
    for name, counts in by_subject.nunique().items():
        if len(conflicting_ids := counts.index[counts > 1]):
            raise InputError(
                f"the rows of {format_truncated_list(conflicting_ids)} disagree on {name}. Correct "
                "them, or pick one row each with `where`."
            )
    return by_subject.first()


def _validate_class_names(classes: tuple[str, ...]) -> tuple[str, ...]:
    canonical_names = [canonicalize_cell(name) for name in classes]
    for name in classes:
        if not clean_cell(name):
            raise InputError(f"`classes`: {name!r} is read as a missing label. Rename that class.")
        if canonical_names.count(canonicalize_cell(name)) > 1:
            raise InputError(f"`classes`: {name} is listed twice.")
    return tuple(map(clean_cell, classes))


def _find_matching_labels(labels: pd.Series, key: str, rule: Rule) -> set[str]:
    if not isinstance(rule, Condition):
        requirement = f"has the label {' or '.join(rule)}"
    else:
        requirement = f"has {_format_range(str(labels.name), rule.limits) or 'any other label'}"
        for label in rule.excluded:
            _find_matching_labels(labels, key, (label,))
    if not (matches := set(labels[match_rule(labels, rule)])):
        raise InputError(f"`{key}`: no subject {requirement}; {describe_values(labels)}.")
    return matches


def _format_binary_class_names(
    spec: DatasetSpec, score: str, classes: list[set[str]]
) -> tuple[str, ...]:
    """Return the names of the negative and positive classes: their labels or score ranges."""
    limits = get_limits(spec.positive)
    complement = " or ".join(_format_range(score, {_COMPLEMENTS[k]: limits[k]}) for k in limits)
    controls = _format_range(score, get_limits(spec.negative)) if spec.negative else complement
    ranges = controls, _format_range(score, limits)
    return tuple(
        name or " or ".join(list_distinct_values(labels))
        for name, labels in zip(ranges, classes, strict=True)
    )


def _format_range(score: str, limits: dict[str, float]) -> str:
    bounds = " and ".join(f"{_OPERATOR_SYMBOLS[key]} {limit:.12g}" for key, limit in limits.items())
    return bounds and f"{score} {bounds}"


def _split_binary_labels(spec: DatasetSpec, labels: pd.Series) -> list[set[str]]:
    distinct_labels, description = set(labels), describe_values(labels)
    if not spec.positive and set(map(canonicalize_cell, distinct_labels)) - _BOOLEAN_LABELS:
        raise InputError(f"{description}. {MISSING_TARGET_MESSAGE}.")
    patients = _find_matching_labels(labels, "positive", spec.positive or ("1", "true"))
    controls = distinct_labels - patients
    if spec.negative:
        controls = _find_matching_labels(labels, "negative", spec.negative)
    if overlap := sorted(patients & controls):
        raise InputError(f"{format_truncated_list(overlap)} is both `positive` and `negative`.")
    if not controls:
        raise InputError(f"there are no controls: {description}.")
    has_implicit_controls = not spec.negative and not isinstance(spec.positive, Condition)
    if has_implicit_controls and len(list_distinct_values(controls)) > 1:
        raise InputError(
            f"{description}. Set `negative` to the controls' label, or list all labels in "
            "`classes` instead of `positive`."
        )
    return [controls, patients]


def _parse_scores(cells: pd.Series, key: str, hint: str) -> pd.Series:
    if len(cells) and not any(c[0].isdigit() or parse_number(c) is not None for c in cells):
        raise InputError(f"{key} needs numbers, but {describe_values(cells)}. {hint}.")
    return parse_measurements(cells)


def _parse_continuous_target(spec: DatasetSpec, cells: pd.Series) -> pd.Series:
    hint = "For classes, name the column as `label`, with `positive` or `classes`"
    values = _parse_scores(cells, "`target`", hint)
    if 0 < len(values) < _MIN_DISTINCT_VALUES:
        raise InputError(
            f"`target`: {cells.name} has a value for only {len(values)} of the selected subjects "
            "with a scan, which is too few to predict. Check the column, `where` and `missing`."
        )
    if values.nunique() < 2:
        raise InputError(f"`target`: {describe_values(cells)}, so there is nothing to predict.")
    if values.nunique() == 2:
        raise InputError(
            f"`target`: {describe_values(cells)}, which are two classes. Name the column as "
            "`label`, and the patients' value as `positive`."
        )
    reject_unlisted_codes(spec, values, is_target=True)
    return values
