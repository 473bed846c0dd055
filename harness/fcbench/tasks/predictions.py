"""Predictions, and the binary decision rule that is fitted to inner out-of-fold scores.

Subjects are on the last axis. Leading axes, such as candidates or permutations, broadcast.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fcbench.tasks.ratios import compute_mean
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray

MAX_NEWTON_STEPS = 50


class Predictions(NamedTuple):
    """A model's outputs, with subjects on the last axis.

    Attributes
    ----------
    predicted
        A class code (1 for a patient and 0 for a control), or a value of a continuous target.
    score
        The raw score minus the threshold, so that a positive score predicts a patient; in
        regression, minus the training mean. A multiclass target has one row per class.
    probability
        The probability of being a patient, or of each class, at the training set's class
        proportions. It is NaN in regression, and for a model without inner folds.
    """

    predicted: NDArray[Any]
    score: FloatArray
    probability: FloatArray

    def take(self, index: Any) -> Predictions:
        return Predictions(self.predicted[index], self.score[index], self.probability[index])

    def take_rows(self, rows: IntArray) -> Predictions:
        """Gather the subjects in each row of `rows`, which becomes the leading axis."""
        arrays: list[Any] = [np.moveaxis(array[..., rows], -2, 0) for array in self]
        return Predictions(*arrays)

    @classmethod
    def concatenate(cls, parts: list[Predictions]) -> Predictions:
        """Concatenate `parts` along the subject axis."""
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))


class Threshold(NamedTuple):
    """The criterion for the decision boundary."""

    rule: Literal["balanced", "native", "sensitivity", "specificity"] = "balanced"
    level: float = 0.5
    """The required sensitivity or specificity."""

    def __str__(self) -> str:
        return self.rule if self.rule in ("balanced", "native") else f"{self.rule} {self.level:g}"


NATIVE = Threshold("native")


class BinaryRule(NamedTuple):
    """A decision boundary and a calibration. The defaults apply without inner folds."""

    boundary: FloatArray | float = 0.0
    slope: FloatArray | float = np.nan
    intercept: FloatArray | float = np.nan
    """A score's log-odds are `slope * score + intercept`."""

    def apply(self, scores: FloatArray) -> Predictions:
        shifted = scores - self.boundary
        probability = expit(self.slope * scores + self.intercept)
        return Predictions((shifted > 0).astype(np.int64), shifted, probability)


def fit_binary_rule(
    labels: IntArray, scores: FloatArray, folds: IntArray, threshold: Threshold
) -> BinaryRule:
    """Fit a rule to out-of-fold `scores`. `folds` has each subject's inner test fold."""
    # C order makes a row's sums round the same whatever the other rows are.
    is_patient = np.broadcast_to(labels == 1, scores.shape).copy()
    pooled = remove_fold_offsets(is_patient, np.ascontiguousarray(scores), folds)
    return BinaryRule(
        _compute_boundary(is_patient, pooled, threshold), *_fit_platt_scaling(is_patient, pooled)
    )


def remove_fold_offsets(is_patient: BoolArray, scores: FloatArray, folds: IntArray) -> FloatArray:
    """Fit score = fold offset + class effect, and replace each offset by the mean offset.

    Under a strong penalty, one more patient in a training set shifts the intercept by more than the
    distance between the classes.
    """
    fold_masks = [folds == fold for fold in np.unique(folds)]
    labels = is_patient.astype(float)
    centred_labels, centred_scores = labels.copy(order="K"), scores.copy()
    for mask in fold_masks:
        centred_labels -= mask * compute_mean(centred_labels, mask)
        centred_scores -= mask * compute_mean(centred_scores, mask)
    label_variance = np.maximum(compute_mean(centred_labels**2), 1e-12)
    effect = compute_mean(centred_labels * centred_scores) / label_variance
    # Restore the residual variance that fitting the offsets removed.
    scale = np.sqrt((len(folds) - 2) / max(len(folds) - len(fold_masks) - 1, 1))
    class_means = compute_mean(scores) + effect * (labels - compute_mean(labels))
    pooled: FloatArray = class_means + scale * (centred_scores - effect * centred_labels)
    return pooled


def _compute_boundary(
    is_patient: BoolArray, scores: FloatArray, threshold: Threshold
) -> FloatArray | float:
    match threshold.rule:
        case "balanced":
            # On a small cohort this varies far less than the cut with the best balanced accuracy.
            return (compute_mean(scores, is_patient) + compute_mean(scores, ~is_patient)) / 2
        case "specificity":
            return _compute_upper_bound(scores, ~is_patient, threshold.level)
        case "sensitivity":
            return -_compute_upper_bound(-scores, is_patient, threshold.level)
    return 0.0


def _compute_upper_bound(scores: FloatArray, mask: BoolArray, probability: float) -> FloatArray:
    """Return the score below which a new subject of the `mask` falls with `probability`.

    A new value is below the k-th lowest of n values with probability k / (n + 1).
    """
    count = mask.sum(axis=-1, keepdims=True)
    rank = np.ceil(probability * (count + 1)).astype(int).clip(1, count)
    return np.take_along_axis(np.sort(np.where(mask, scores, np.inf)), rank - 1, axis=-1)


def _fit_platt_scaling(is_patient: BoolArray, scores: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Fit Platt's (1999) logistic regression of smoothed labels on `scores` by Newton's method.

    Return the slope and the intercept. The slope is nonnegative, so uninformative scores give every
    subject the proportion of patients.
    """
    patient_count = is_patient.sum(axis=-1, keepdims=True)
    control_count = is_patient.shape[-1] - patient_count
    targets = np.where(
        is_patient, (patient_count + 1) / (patient_count + 2), 1 / (control_count + 2)
    )
    centre, std = compute_mean(scores), scores.std(axis=-1, keepdims=True)
    scale = 1 / np.where(std > 1e-12 * np.abs(centre), std, np.inf)
    scale *= compute_mean((scores - centre) * targets) > 0
    z = (scores - centre) * scale
    slope, intercept = np.zeros_like(centre), np.zeros_like(centre)
    for _ in range(MAX_NEWTON_STEPS):
        fitted = expit(slope * z + intercept)
        errors, weights = targets - fitted, fitted * (1 - fitted)
        weighted_mean = compute_mean(weights * z) / compute_mean(weights)
        curvature = compute_mean(weights * (z - weighted_mean) ** 2) + 1e-12
        slope_step = compute_mean(errors * (z - weighted_mean)) / curvature
        intercept_step = compute_mean(errors) / compute_mean(weights) - weighted_mean * slope_step
        slope, intercept = slope + slope_step, intercept + intercept_step
        if max(np.abs(slope_step).max(), np.abs(intercept_step).max()) < 1e-7:
            break
    return slope * scale, intercept - slope * scale * centre
