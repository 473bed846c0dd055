"""A metric's value and sampling error, from which every CI and test is computed.

The error is that of sampling other subjects. Each subject's influence on the metric is averaged
over the repeats and summed within the subject's group, so neither repeats nor relatives increase
the effective sample size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from fcbench.tasks.ratios import Ratio, divide
from fcbench_services.domain.arrays import FloatArray

ALPHA = 0.05


@dataclass(frozen=True, eq=False)
class Estimate:
    """An estimate of a proportion, with a Wilson interval."""

    value: float
    influence: FloatArray
    """One term per group. Their squares sum to the variance from sampling subjects."""
    trial_count: float
    """The upper bound on the effective number of independent trials."""
    limits: tuple[float, float] = (0, 1)
    repeat_deviations: FloatArray = field(default_factory=lambda: np.zeros(1))
    """One term per repeat. Their squares sum to the variance between repeats."""
    repeat_weight: float = 0
    """The weight of `repeat_variance` in `variance`."""

    @property
    def terms(self) -> FloatArray:
        """The vector whose dot product with another estimate's is the covariance of the two."""
        return np.concatenate(
            [self.influence, np.sqrt(self.repeat_weight) * self.repeat_deviations]
        )

    @property
    def variance(self) -> float:
        return float(self.influence @ self.influence) + self.repeat_weight * self.repeat_variance

    @property
    def repeat_variance(self) -> float:
        return float(self.repeat_deviations @ self.repeat_deviations)

    @property
    def _critical_value(self) -> np.float64:
        """The t quantile of a two-sided test at the level `ALPHA`."""
        return np.float64(stdtrit(len(self.influence) - 1, 1 - ALPHA / 2))

    def inflate_variance(
        self, factor: float, repeat_weight: float = 0, added_variance: float = 0
    ) -> Self:
        """Return a copy whose variance is multiplied by `factor` and raised by `added_variance`."""
        scale = np.sqrt(factor + added_variance / (self.variance or np.inf))
        return replace(self, influence=scale * self.influence, repeat_weight=repeat_weight)

    @staticmethod
    def average(parts: Sequence[Estimate]) -> Estimate:
        return Estimate(
            sum(part.value for part in parts) / len(parts),
            np.mean([part.influence for part in parts], axis=0),
            len(parts) ** 2 / sum(1 / part.trial_count for part in parts),
            repeat_deviations=np.mean([part.repeat_deviations for part in parts], axis=0),
        )

    def get_value_and_interval(self) -> tuple[float, float, float]:
        """Return the value and the lower and upper limits of its 95% CI."""
        return self.value, *self.compute_interval(self.value, self.variance)

    def compute_interval(self, value: float, variance: float) -> tuple[float, float]:
        """Compute Wilson's 95% CI, with the trial count that gives a proportion `variance`."""
        if np.isnan(value) or len(self.influence) < 2:
            return np.nan, np.nan
        shrinkage = self._critical_value**2 / self._compute_effective_trials(value, variance)
        centre = value + shrinkage / 2
        half_width = np.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4)
        low, high = (centre - half_width) / (1 + shrinkage), (centre + half_width) / (1 + shrinkage)
        return min(max(low, 0.0), value), max(min(high, 1.0), value)

    def compute_t_statistic(self, null: float) -> float:
        """Compute the t statistic, which is significant exactly where the CI excludes `null`."""
        variance = null * (1 - null) / self._compute_effective_trials(self.value, self.variance)
        return float(divide(self.value - null, np.sqrt(variance)))

    def _compute_effective_trials(self, value: float, variance: float) -> float:
        trial_variance = value * (1 - value)
        if trial_variance * variance > 0:
            return min(self.trial_count, trial_variance / variance)
        return self.trial_count


class RecallEstimate(Estimate):
    """An estimate of one class's recall under cross-validation.

    A fold's model is noisier than the full cohort's, so it is less likely to predict one class for
    all subjects. Near 0 and 1, where Wilson's interval is short, this one is therefore symmetric.
    """

    def compute_interval(self, value: float, variance: float) -> tuple[float, float]:
        low, high = super().compute_interval(value, variance)
        half_width = self._critical_value * self._compute_standard_error(value, variance)
        return max(min(low, value - half_width), 0.0), min(max(high, value + half_width), 1.0)

    def compute_t_statistic(self, null: float) -> float:
        standard_error = self._compute_standard_error(self.value, self.variance)
        symmetric = divide(self.value - null, standard_error)
        return min(super().compute_t_statistic(null), float(symmetric), key=abs)

    def _compute_standard_error(self, value: float, variance: float) -> float:
        return float(np.sqrt(value * (1 - value) / self._compute_effective_trials(value, variance)))


class RegressionEstimate(Estimate):
    """An estimate of a regression metric, whose CI is symmetric on a transformed scale.

    The transformation is Fisher's z for r, and the logarithm for an error or for 1 − R².
    """

    def compute_interval(self, value: float, variance: float) -> tuple[float, float]:
        if np.isnan(value) or len(self.influence) < 2:
            return np.nan, np.nan
        low, high = self.limits
        if not low < value < high:
            return value, value
        half_width = self._critical_value * self._compute_standard_error(value, variance)
        offsets = np.array([-half_width, half_width])
        if np.isinf(high):
            bounds = value * np.exp(offsets / value)
        elif np.isinf(low):
            bounds = 1 - (1 - value) * np.exp(-offsets / (1 - value))
        else:
            bounds = np.tanh(np.arctanh(value) + offsets / (1 - value**2))
        return float(bounds[0]), float(bounds[1])

    def compute_t_statistic(self, null: float) -> float:
        value, (low, high) = self.value, self.limits
        if value in self.limits:
            return float(divide(value - null, 0))
        if np.isinf(high):
            distance = value * np.log(value / null)
        elif np.isinf(low):
            distance = (1 - value) * np.log((1 - null) / (1 - value))
        else:
            distance = (1 - value**2) * (np.arctanh(value) - np.arctanh(null))
        return float(divide(distance, self._compute_standard_error(value, self.variance)))

    def _compute_standard_error(self, value: float, variance: float) -> float:
        """Floor `variance` at that of a correlation; for R², at that from one noise feature."""
        if np.isinf(self.limits[0]):
            variance = max(variance, 8 / self.trial_count**2)
        elif np.isfinite(self.limits[1]):
            variance = max(variance, (1 - value**2) ** 2 / self.trial_count)
        return float(np.sqrt(variance))


def estimate_ratios(terms: Mapping[str, Ratio], groups: ArrayLike) -> dict[str, Estimate]:
    """Estimate each metric for an independent test set.

    The value is the mean over the repeats in which the metric is defined.
    """
    codes, unique_groups = pd.factorize(np.asarray(groups))
    group_count, subject_count = len(unique_groups), len(codes)
    scale = np.sqrt(group_count / max(group_count - 1, 1))

    def estimate_ratio(ratio: Ratio) -> Estimate:
        totals = ratio.denominators.sum(axis=1)
        values = divide(ratio.numerators.sum(axis=1), totals)
        is_defined = ~np.isnan(values)
        if not is_defined.any():
            return Estimate(np.nan, np.full(group_count, np.nan), np.nan, repeat_deviations=values)
        residuals = (ratio.numerators - values[:, None] * ratio.denominators)[is_defined]
        influence = (residuals / totals[is_defined, None]).mean(axis=0)
        value = values[is_defined].mean()
        deviations = np.where(is_defined, values - value, 0).round(13)
        return Estimate(
            round(float(value), 13),
            scale * np.bincount(codes, influence),
            totals[is_defined].mean() * group_count / subject_count,
            repeat_deviations=deviations / np.sqrt(max(is_defined.sum() - 1, 1)),
        )

    return {name: estimate_ratio(ratio) for name, ratio in terms.items()}
