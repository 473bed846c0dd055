"""One configuration's out-of-fold predictions, and its metrics with their 95% CIs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from fcbench.tasks.estimates import Estimate
from fcbench.tasks.predictions import Predictions
from fcbench.tasks.ratios import divide
from fcbench.tasks.task import Target, Task
from fcbench_services.domain.arrays import BoolArray, IntArray

MAX_OVERLAP_FACTOR = 2
"""Cross-validation can double the variance of an independent test set of the same size.

Of two subjects, each trains the model that scores the other. A chance similarity between them
therefore enters the estimate twice, as two correlated terms.
"""

LEDELL_CITATION = (
    "LeDell E, Petersen M, van der Laan M (2015). Computationally efficient confidence intervals "
    "for cross-validated area under the ROC curve estimates. Electronic Journal of Statistics 9, "
    "1583-1607."
)
BATES_CITATION = (
    "Bates S, Hastie T, Tibshirani R (2021). Cross-validation: what does it estimate and how well "
    "does it do it? arXiv:2104.00673."
)

TasksByDataset = Mapping[str, Task]


class ValidationProtocol(BaseModel):
    """The cross-validation settings that determine the variance of a study's estimates."""

    scheme: str
    folds: int
    repeats: int
    inner_folds: int
    seed: int
    equivalence_margin: float

    @property
    def has_overlap(self) -> bool:
        """Whether test subjects also train the models that score other subjects."""
        return self.scheme != "cross-dataset"

    def compute_overlap_factor(self, estimate: Estimate, fold_count: int) -> float:
        """Compute the variance inflation from the ranking metric's uncorrected `estimate`.

        Only the part of the scores that comes from chance similarities counts twice. The repeats
        measure that part, since each holds out different pairs of subjects: for a linear model on
        noise, their variance is 2 / (k − 1) of the uncorrected variance, where k is `fold_count`.
        The slope was calibrated; see docs/validation.md.
        """
        if self.scheme == "leave-site-out":
            return MAX_OVERLAP_FACTOR
        # A fold's model is worse than the full cohort's, and more so with fewer folds.
        fixed_factor = MAX_OVERLAP_FACTOR * fold_count / max(fold_count - 1, 1)
        if self.scheme != "kfold" or not estimate.repeat_variance > 0:
            return fixed_factor
        slope = max(fold_count - 1, 9) / 3
        variance_ratio = float(divide(estimate.repeat_variance, estimate.variance))
        estimated_factor = min(1 + slope * variance_ratio, MAX_OVERLAP_FACTOR)
        # An estimate from few repeats is noisy, so the fixed factor has the weight of one repeat.
        repeat_count = len(estimate.repeat_deviations)
        return estimated_factor + (fixed_factor - estimated_factor) / repeat_count

    def describe_variance(self) -> list[tuple[str, str]]:
        """Return the Methods' sentences on the variance, without full stops, with their sources."""
        influence = (
            "The variance behind the 95% confidence intervals (CIs) came from each subject’s "
            "influence on the metric"
        )
        overlap = (
            "Overlapping training sets make that variance too small, so it was multiplied by a "
            "factor that was calibrated on ABIDE and in simulation"
        )
        if self.repeats > 1:
            influence += ", averaged over repeats"
            overlap += ", and increased further according to the variance between repeats"
        return [(influence, LEDELL_CITATION), *[(overlap, BATES_CITATION)] * self.has_overlap]


class ConfigurationKey(NamedTuple):
    """Identifies a configuration. `params` is its set and swept values as JSON with sorted keys."""

    dataset: str
    method: str
    params: str


KEY_COLUMNS = list(ConfigurationKey._fields)


@dataclass(frozen=True, eq=False)
class Sample:
    """One configuration's predictions. Arrays are repeats × subjects, sorted by subject ID."""

    key: ConfigurationKey
    task: Task
    subjects: pd.DataFrame
    """The subjects' rows of the subjects table, indexed by ID."""
    repeats: IntArray
    folds: IntArray
    target: Target
    predictions: Predictions

    def select_subjects(self, mask: BoolArray) -> Self:
        return replace(
            self,
            subjects=self.subjects[mask],
            folds=self.folds[:, mask],
            target=self.target[:, mask],
            predictions=self.predictions.take((..., mask)),
        )

    @cached_property
    def uncorrected_metrics(self) -> dict[str, Estimate]:
        """The estimates as if the subjects were an independent test set."""
        groups = self.subjects["group"]
        return self.task.estimate_metrics(self.target, self.predictions, self.folds, groups)

    def estimate_metrics(self, protocol: ValidationProtocol) -> dict[str, Estimate]:
        return self.correct_for_overlap(self.uncorrected_metrics, protocol)

    def correct_for_overlap(
        self, estimates: dict[str, Estimate], protocol: ValidationProtocol
    ) -> dict[str, Estimate]:
        if not protocol.has_overlap:
            return estimates
        task = self.task
        factor = protocol.compute_overlap_factor(
            estimates[task.ranking_metric], int(self.folds.max()) + 1
        )
        return {
            name: task.correct_for_overlap(name, estimates[name], factor) for name in task.metrics
        }


def read_samples(
    predictions: pd.DataFrame, subjects: pd.DataFrame, tasks: TasksByDataset
) -> Iterator[Sample]:
    """Yield a `Sample` for each configuration in the `predictions` table."""
    included = subjects[subjects["included"].astype(bool)].astype({"id": str}).set_index("id")
    for dataset, table in predictions.groupby("dataset", observed=True, sort=False):
        task, dataset_subjects = tasks[dataset], included[included["dataset"] == dataset]
        codes, names = pd.factorize(table["id"])
        sorted_codes, ids = pd.factorize(names.astype(str), sort=True)
        subject_codes, test_subjects = sorted_codes[codes], dataset_subjects[:0]
        repeats, folds = table["repeat"].to_numpy(int), table["fold"].to_numpy(int)
        target, outputs = table[task.target_column].to_numpy(float), task.from_columns(table)
        for key, unordered in table.groupby(KEY_COLUMNS, observed=True, sort=False).indices.items():
            sort_keys = repeats[unordered] * len(ids) + subject_codes[unordered]
            ordered = unordered[np.argsort(sort_keys)]
            rows = ordered.reshape(-1, np.count_nonzero(repeats[ordered] == repeats[ordered[0]]))
            if not test_subjects.index.equals(test_ids := ids[subject_codes[rows[0]]]):
                test_subjects = dataset_subjects.loc[test_ids]
            arrays = repeats[rows[:, 0]], folds[rows], target[rows], outputs.take_rows(rows)
            yield Sample(ConfigurationKey(*key), task, test_subjects, *arrays)


def get_interval_columns(*names: str) -> list[str]:
    """Return each of the `names`, followed by the columns of its lower and upper CI limits."""
    return [f"{name}{suffix}" for name in names for suffix in ("", "_low", "_high")]


def summarise_sample(sample: Sample, protocol: ValidationProtocol) -> dict[str, Any]:
    """Return the row of the summary table, which depends on no other configuration."""
    return _build_summary_row(sample, sample.estimate_metrics(protocol), sample.task.metrics)


def build_site_table(samples: Iterable[Sample], protocol: ValidationProtocol) -> pd.DataFrame:
    """Tabulate each configuration within each site, for datasets with two sites or more."""
    rows = []
    for sample in samples:
        codes, sites = pd.factorize(sample.subjects["site"], sort=True)
        for code, site in enumerate(sites if len(sites) > 1 else ()):
            site_sample = sample.select_subjects(codes == code)
            task = replace(sample.task, pairing="site")
            one_block = replace(site_sample, task=task, folds=np.zeros_like(site_sample.folds))
            estimates = one_block.uncorrected_metrics
            if protocol.scheme != "leave-site-out":  # There, a site is an independent test set.
                estimates = site_sample.correct_for_overlap(estimates, protocol)
            row = _build_summary_row(site_sample, estimates, sample.task.tested_metrics)
            rows.append(row | {"site": site} | task.count_site_classes(site_sample.target[0]))
    return pd.DataFrame(rows)


def compute_fold_columns(sample: Sample) -> dict[str, Any]:
    """Compute every metric within each test fold, as columns of the folds table."""
    fold_count = sample.folds.max() + 1
    cells = fold_count * sample.repeats[:, None] + sample.folds
    repeats, folds = np.divmod(np.unique(cells), fold_count)
    metrics = sample.task.compute_fold_metrics(sample.target, sample.predictions, cells)
    return {"repeat": repeats, "fold": folds, **{n: metrics[n] for n in sample.task.metrics}}


def _build_summary_row(
    sample: Sample, estimates: Mapping[str, Estimate], metrics: Iterable[str]
) -> dict[str, object]:
    cells = (cell for metric in metrics for cell in estimates[metric].get_value_and_interval())
    columns = dict(zip(get_interval_columns(*metrics), cells, strict=True))
    return {**sample.key._asdict(), "n": len(sample.subjects), **columns}
