"""Standardization and imputation.

The results equal scikit-learn's. These implementations are faster: see benchmarks/scalers.py.
"""

import numpy as np

from fcbench_services.domain.arrays import FloatArray, compute_observed_mean, fill_missing
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import Target
from fcbench_services.kernels.statistics import compute_moments
from fcbench_services.stage import stage
from fcbench_services.steps.base import Step

CENTERED_TOLERANCE = 1e-9
"""A mean below this many standard deviations is treated as rounding error."""


@stage(
    "z-score",
    Trait.LEARNS,
    Trait.SHARES_OUTER_FIT,
    version=2,
    prose="Features were standardised by their training means and standard deviations.",
)
class ZScore(Step):
    """Give each feature mean 0 and standard deviation 1 on the training rows.

    Attributes
    ----------
    mean_, scale_ : ndarray of shape (n_features,)
        The training means and standard deviations. A constant feature has scale 1.
    """

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        self.mean_ = features.mean(axis=0)
        _, squares = compute_moments(self.mean_, features, np.empty((0, len(features))))
        std = np.sqrt(squares / len(features))
        rounding_error = len(features) * np.finfo(float).eps * np.abs(self.mean_)
        self.scale_ = np.where(std > rounding_error, std, 1)

    def _transform(self, features: FloatArray) -> FloatArray:
        scaled: FloatArray = features - self.mean_
        scaled /= self.scale_
        return scaled

    def estimate_cost(self, shape: Shape) -> Cost:
        values = shape.people * shape.features
        return Cost(fit_seconds=1e-4 + 4 * values * SECONDS_PER_VALUE)


@stage(
    "strength-scaling",
    Trait.LEARNS,
    Trait.SHARES_OUTER_FIT,
    prose="Features were centred, and scaled to a variance proportional to the magnitude of their "
    "mean in the training set.",
)
class StrengthScaling(ZScore):
    """Z-score each feature, and multiply it by the square root of its relative mean magnitude.

    Ridge regression then penalizes an edge less, the stronger it is in the training set.

    Attributes
    ----------
    weights_ : ndarray of shape (n_features,)
        The weight of each feature in a linear kernel. They average 1, and are equal if the input
        is already centered.
    """

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        super()._fit(features, labels)
        strengths = np.abs(self.mean_)
        is_centered = (strengths <= CENTERED_TOLERANCE * self.scale_).all()
        self.weights_ = np.ones_like(strengths) if is_centered else strengths / strengths.mean()

    def _transform(self, features: FloatArray) -> FloatArray:
        scaled = super()._transform(features)
        scaled *= np.sqrt(self.weights_)
        return scaled


@stage(
    "fill-median",
    Trait.LEARNS,
    Trait.SHARES_OUTER_FIT,
    version=2,
    prose="Missing values were replaced by the training median.",
)
class FillMedian(Step):
    """Replace each missing value by the training rows' median, and count it.

    Attributes
    ----------
    median_ : ndarray of shape (n_features,)
        The training medians, and 0 for a feature without observed values.
    """

    allows_nan = True

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        is_observed = np.isfinite(features)
        sorted_values = np.where(is_observed, features, np.inf)
        sorted_values.sort(axis=0)
        counts = is_observed.sum(axis=0)
        middle = np.take_along_axis(sorted_values, np.stack([counts - 1, counts]) // 2, axis=0)
        self.median_ = np.where(counts > 0, middle.mean(axis=0), 0)

    def _transform(self, features: FloatArray) -> FloatArray:
        is_missing = ~np.isfinite(features)
        count_event("filled_values", np.count_nonzero(is_missing))
        return np.where(is_missing, self.median_, features)


@stage(
    "fill-mean",
    Trait.LEARNS,
    Trait.SHARES_OUTER_FIT,
    prose="Values that involved a region with a constant signal were treated as missing, and "
    "were replaced by their means in the training set.",
)
class FillMean(Step):
    """Replace each missing value by the training mean. It is added for constant regions.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        The means of the observed training values, and 0 for a feature without any.
    """

    allows_nan = True

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        self.mean_ = compute_observed_mean(features, default=0)

    def _transform(self, features: FloatArray) -> FloatArray:
        return fill_missing(features, self.mean_)

    def estimate_cost(self, shape: Shape) -> Cost:
        return Cost(fit_seconds=1e-4 + 4 * shape.people * shape.features * SECONDS_PER_VALUE)
