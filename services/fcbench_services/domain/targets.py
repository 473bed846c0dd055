"""Kinds of target, and validation of the subjects' labels, continuous targets and sites."""

from enum import StrEnum
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fcbench_services.domain.arrays import BoolArray, FloatArray

Target = NDArray[Any]
"""The codes of classes as int64, or a continuous target as float64."""

_VALUE_TYPES = (str, (Real, np.bool_))


class TargetKind(StrEnum):
    BINARY = "binary"
    MULTICLASS = "multiclass"
    REGRESSION = "regression"


ALL_TARGETS = frozenset(TargetKind)
REGRESSION_TARGETS = frozenset([TargetKind.REGRESSION])
CLASSIFICATION_TARGETS = ALL_TARGETS - REGRESSION_TARGETS
ORDERED_TARGETS = ALL_TARGETS - {TargetKind.MULTICLASS}
"""The targets with which a feature can be correlated."""


class TargetType(NamedTuple):
    """The kind of target and its number of classes."""

    kind: TargetKind = TargetKind.BINARY
    n_classes: int = 2
    """0 for regression."""

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one subject's scores."""
        return (self.n_classes,) if self.kind is TargetKind.MULTICLASS else ()

    def check_all_classes_present(self, train_labels: Target) -> None:
        """Reject training rows that lack a class, for which a predictor would give no scores."""
        if self.score_shape and (class_count := len(np.unique(train_labels))) < self.n_classes:
            raise ValueError(
                f"expected all {self.n_classes} classes among the training rows; got {class_count}"
            )


BINARY_TARGET_TYPE, REGRESSION_TARGET_TYPE = TargetType(), TargetType(TargetKind.REGRESSION, 0)


def validate_subject_values(
    values: ArrayLike | None, name: str, subject_count: int
) -> NDArray[Any]:
    """Return `values` as one number or one string per subject, with none missing."""
    # NumPy would turn a NaN in a list of names into the name "nan".
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.shape not in ((subject_count,), (subject_count, 1)):
        actual = "None" if values is None else f"shape {array.shape}"
        raise ValueError(
            f"{name} should be a 1d array of {subject_count}, one per subject; got {actual}"
        )
    array = array.ravel()
    if array.dtype == object:
        if not any(all(isinstance(value, kind) for value in array) for kind in _VALUE_TYPES):
            raise ValueError(f"{name} must be all strings or all numbers, with none missing")
        array = np.array(array.tolist())
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} must have a value for every subject; got NaN or infinity")
    return array


def encode_target(
    y: ArrayLike | None, subject_count: int, supported_kinds: frozenset[TargetKind]
) -> Target:
    """Encode strings as 0, 1 and so on, in alphabetical order. Numbers keep their values.

    Integral floats become integers only if `supported_kinds` lacks regression: they may be ages.
    """
    values = validate_subject_values(y, "y", subject_count)
    if values.dtype.kind in "biuf":
        is_continuous = values.dtype.kind == "f" and (
            supported_kinds & REGRESSION_TARGETS or (values % 1).any()
        )
        return values.astype(np.float64 if is_continuous else np.int64, copy=False)
    classes, codes = np.unique(values, return_inverse=True)
    if TargetKind.MULTICLASS not in supported_kinds and len(classes) > 2:
        raise ValueError(f"y must hold two classes or numbers; got {len(classes)} classes")
    return codes


def build_class_masks(labels: Target) -> BoolArray:
    """Return a mask of shape (n_classes, n_subjects)."""
    if labels.dtype.kind == "f":
        raise ValueError("expected classes; got a continuous target")
    return np.asarray(labels == np.unique(labels)[:, None])


def compute_target_contrasts(labels: Target, kind: TargetKind) -> FloatArray:
    """Compute contrasts × subjects, whose product with a feature is its change with the target.

    For two classes, that is the patients' mean minus the controls'. For more, it is each class's
    mean minus that of the others. For regression, it is the slope per standard deviation.
    """
    if kind is TargetKind.REGRESSION:
        std = labels.std() if np.ptp(labels) else np.inf
        return np.asarray((labels[None] - labels.mean()) / (len(labels) * std))
    members = labels[None] == 1 if kind is TargetKind.BINARY else build_class_masks(labels)
    sizes = members.sum(axis=1, keepdims=True)
    return np.asarray(1 / np.where(members, sizes, sizes - len(labels)))
