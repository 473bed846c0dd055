"""Joint estimates of several configurations on the same subjects, and the max-T correction."""

import json
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtr

from fcbench.statistics.samples import KEY_COLUMNS, ConfigurationKey, Sample, ValidationProtocol
from fcbench.study.labels import matches_label
from fcbench.tasks.estimates import Estimate
from fcbench.tasks.task import Task
from fcbench_services.domain.arrays import FloatArray

BOOTSTRAP_DRAW_COUNT = 2000
MAX_CONTRAST_COUNT = 2 * 10**8
"""The limit on pairs × draws. Many configurations get fewer draws, which keeps the tests valid."""
MIN_DRAW_COUNT = 199


@dataclass(frozen=True, eq=False)
class JointEstimate:
    """Several configurations' estimates of one metric on the same subjects."""

    estimates: Sequence[Estimate]

    @cached_property
    def values(self) -> FloatArray:
        return np.array([estimate.value for estimate in self.estimates])

    @cached_property
    def _terms(self) -> FloatArray:
        return np.array([estimate.terms for estimate in self.estimates])

    @property
    def metric_range(self) -> float:
        """The distance between the metric's limits."""
        low, high = self.estimates[0].limits
        return high - low

    @property
    def group_count(self) -> int:
        return len(self.estimates[0].influence)

    @cached_property
    def covariance(self) -> FloatArray:
        return self._terms @ self._terms.T

    @cached_property
    def difference_errors(self) -> FloatArray:
        """The standard errors of the paired differences, configurations × configurations."""
        variances = self.covariance.diagonal()
        # Two pseudo-disagreements keep the error positive where methods agree on a small sample.
        min_variance = 2 / self.group_count**2
        difference_variances = variances[:, None] + variances - 2 * self.covariance
        return np.asarray(np.sqrt(difference_variances + min_variance))

    def draw_errors(self) -> FloatArray:
        """Draw joint errors, configurations × draws, by a Gaussian multiplier bootstrap."""
        shape = self._terms.shape[1], BOOTSTRAP_DRAW_COUNT
        return self._terms @ np.random.default_rng(0).standard_normal(shape)


def estimate_jointly(
    samples: Sequence[Sample], protocol: ValidationProtocol
) -> dict[str, JointEstimate]:
    """Estimate each metric for `samples` of the same subjects."""
    sample_estimates = [sample.estimate_metrics(protocol) for sample in samples]
    return {
        name: JointEstimate([estimates[name] for estimates in sample_estimates])
        for name in samples[0].task.metrics
    }


class Contrast(NamedTuple):
    """Two methods' values on one dataset, each the mean of the method's configurations."""

    a: ConfigurationKey
    b: ConfigurationKey
    values: FloatArray
    standard_error: float
    """The standard error of `difference`."""

    @property
    def difference(self) -> float:
        return float(self.values[0] - self.values[1])


@dataclass(frozen=True, eq=False)
class Ranking:
    """Estimates of the ranking metric on the same subjects, best first. Ties keep their order."""

    keys: Sequence[ConfigurationKey]
    joint: JointEstimate
    task: Task
    subject_count: int
    outcome_count: int = 1
    """The Bonferroni factor of the confirmatory tests: the number of the dataset's outcomes."""

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], protocol: ValidationProtocol, outcome_count: int = 1
    ) -> Self:
        task = samples[0].task
        joint = estimate_jointly(samples, protocol)[task.ranking_metric]
        order = np.argsort(-joint.values, kind="stable")
        keys = [sample.key for sample in samples]
        unsorted = cls(keys, joint, task, len(samples[0].subjects), outcome_count)
        return unsorted._take(row for row in order if not np.isnan(joint.values[row]))

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def dataset(self) -> str:
        return self.keys[0].dataset

    def select_keys(self, keys: Container[ConfigurationKey]) -> Self:
        return self._take(row for row, key in enumerate(self.keys) if key in keys)

    def build_table(self, **columns: object) -> pd.DataFrame:
        """Build a table with one row per configuration."""
        rows = pd.DataFrame(self.keys, columns=KEY_COLUMNS)
        return rows.assign(metric=self.task.ranking_metric, **columns)

    def get_contrast(self, a: int, b: int) -> Contrast:
        """Return the contrast of the configurations at the indices `a` and `b`."""
        values, error = self.joint.values[[a, b]], self.joint.difference_errors[a, b]
        return Contrast(self.keys[a], self.keys[b], values, error)

    def compute_method_contrast(self, first: str, second: str) -> Contrast | None:
        """Contrast two methods or labels of cells, or return None if either has no result.

        Each side is the mean of the configurations that it names, which, unlike their maximum, is
        specified in advance.
        """
        names = first, second
        sides = np.array([[matches_label(n, k.method, k.params) for k in self.keys] for n in names])
        if not sides.any(axis=1).all():
            return None
        side_weights = sides / sides.sum(axis=1, keepdims=True)
        weights, squares = side_weights[0] - side_weights[1], self.joint.difference_errors**2
        # Weights that sum to 0 get their variance from those of the paired differences.
        variance = (weights**2 @ squares.diagonal() - weights @ squares @ weights) / 2
        a, b = (self._build_mean_key(np.flatnonzero(side).tolist()) for side in sides)
        return Contrast(a, b, side_weights @ self.joint.values, float(np.sqrt(variance)))

    def _build_mean_key(self, rows: Sequence[int]) -> ConfigurationKey:
        key = self.keys[rows[0]]
        if len(rows) == 1:
            return key
        # The values that only these cells have distinguish two sides from the same method.
        cells = {i: json.loads(k.params) for i, k in enumerate(self.keys) if k.method == key.method}
        values = {
            name: value
            for name, value in cells[rows[0]].items()
            if all(cells[row].get(name) == value for row in rows)
            if any(cell.get(name) != value for cell in cells.values())
        }
        values["mean of"] = f"{len(rows)} configurations"
        return key._replace(params=json.dumps(values, ensure_ascii=False))

    def _take(self, rows: Iterable[int]) -> Self:
        indices = list(rows)
        joint = JointEstimate([self.joint.estimates[row] for row in indices])
        return replace(self, keys=[self.keys[row] for row in indices], joint=joint)


def compute_two_sided_p_values(statistics: ArrayLike, group_count: int) -> FloatArray:
    """Compute the p-values of t `statistics` with `group_count` − 1 degrees of freedom."""
    return np.asarray(2 * stdtr(group_count - 1, -np.abs(statistics)))


def draw_max_differences(joint: JointEstimate) -> FloatArray:
    """Draw each configuration's largest standardised deficit to any other under the null.

    The result is configurations × draws.
    """
    weights = (1 / joint.difference_errors).astype(np.float32)
    draw_count = max(MIN_DRAW_COUNT, MAX_CONTRAST_COUNT // weights.size)
    draws = joint.draw_errors()[:, :draw_count].astype(np.float32)
    max_differences, differences = np.empty(draws.shape), np.empty_like(draws)
    for row, row_draws in enumerate(draws):
        np.subtract(draws, row_draws, out=differences)
        differences *= weights[row, :, None]
        max_differences[row] = differences.max(axis=0)
    return max_differences


def adjust_p_values(
    p_values: FloatArray, max_statistics: FloatArray, max_factor: float
) -> FloatArray:
    """Compute single-step max-T p-values, clipped to [`p_values`, `max_factor` × `p_values`]."""
    z_scores = -ndtri(p_values / 2)
    exceedance_counts = len(max_statistics) - np.searchsorted(np.sort(max_statistics), z_scores)
    simulated = (exceedance_counts + 1) / (len(max_statistics) + 1)
    return np.asarray(np.clip(simulated, p_values, max(max_factor, 1) * p_values))
