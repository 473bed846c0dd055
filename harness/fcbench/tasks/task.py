"""The `Task` interface, which owns all behavior that depends on the target type."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from fcbench.tasks import ratios
from fcbench.tasks.estimates import Estimate
from fcbench.tasks.predictions import Predictions, Threshold
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.targets import Target as Target
from fcbench_services.domain.targets import TargetKind, TargetType

if TYPE_CHECKING:
    from sklearn.utils import Tags


Pairing = Literal["fold", "pooled", "site"]
"""Which subjects a metric compares: those of one test fold, all of a repeat, or those of one site.

Under `site`, every `folds` argument of the metrics identifies the sites.
"""

type OutOfFold = tuple[FloatArray, IntArray] | None
"""The training subjects' inner scores and inner folds, or None for a model without inner folds."""


class Metric(NamedTuple):
    title: str
    chance: float | None = None
    """The expected value for an uninformative model, or None if that depends on the cohort."""
    is_percentage: bool = True
    """Whether `format` shows the value as a percentage."""

    @property
    def inline_title(self) -> str:
        return self.title[0].lower() + self.title[1:] if self.title[1:2].islower() else self.title

    def format(self, value: float, digits: int = 2) -> str:
        if np.isnan(value):
            return "n/a"
        text = f"{value:z.{digits - 2}%}" if self.is_percentage else f"{value:z.{digits}f}"
        return text.replace("-", "−")


class DecisionRule(Protocol):
    def apply(self, scores: FloatArray) -> Predictions:
        """Convert a predictor's raw `scores` to predictions."""


@dataclass(frozen=True)
class Task(ABC):
    """A target type, with its encoding, decision rule and metrics.

    Subjects are on the last axis of every array. Leading axes, such as repeats, broadcast.
    """

    class_names: tuple[str, ...] = ()
    pairing: Pairing | None = field(default="fold", kw_only=True, repr=False)
    """Set from the splits, never from the target. None in the results of 0.2.0 and earlier."""

    kind: ClassVar[str]
    description: ClassVar[str]
    target_column: ClassVar[str]
    target_dtype: ClassVar[str]
    """The dtype of `target_column` in the result tables."""
    ranking_metric: ClassVar[str]
    """The metric that ranks configurations and is tested against chance."""
    tuning_metric: ClassVar[str]
    tested_metrics: ClassVar[tuple[str, ...]]
    """The metrics that are compared, permuted and audited. Tables show the first one first."""
    stratified_by: ClassVar[str]
    figures: ClassVar[tuple[str, ...]]
    """The names of the report's figures that apply to this target type."""
    effect_text: ClassVar[str] = ""
    """The definition of an edge's effect size; empty if there is no scalar effect."""
    unpaired_text: ClassVar[str]
    """Describes the targets of a site that `find_paired_subjects` excludes."""
    intervals_text: ClassVar[str]
    intervals_source: ClassVar[str] = ""
    stage_substitutions: ClassVar[Mapping[str, str]] = {}
    """Maps the name of a stage for binary targets to its replacement for this target type."""
    no_inner_folds_text: ClassVar[str] = ""
    """The warning for a model that has no inner folds."""

    @property
    @abstractmethod
    def metrics(self) -> Mapping[str, Metric]:
        """The metrics by name, in the order of the result columns."""

    @property
    @abstractmethod
    def detail_metrics(self) -> tuple[str, ...]:
        """The metrics that a short table shows after `headline_metrics`."""

    @property
    @abstractmethod
    def metrics_text(self) -> str:
        """The description of the metrics for a paper's Methods."""

    @property
    def is_within_site(self) -> bool:
        return self.pairing == "site"

    @property
    def class_titles(self) -> tuple[str, ...]:
        """The class names for figures."""
        return self.class_names

    @property
    def directions(self) -> tuple[str, ...]:
        """The labels of a positive and a negative edge; empty if edges have no sign."""
        return ()

    @property
    def target_name(self) -> str:
        """The name of the target in sentences."""
        return "the label"

    @property
    def target_description(self) -> str:
        """The target type in words. A model transfers between datasets where this is equal."""
        return self.description

    @property
    def target_type(self) -> TargetType:
        return TargetType(TargetKind(self.kind), len(self.class_names))

    @property
    def headline_metrics(self) -> tuple[str, str]:
        return self.tested_metrics[0], self.ranking_metric

    @property
    def compared_metrics(self) -> tuple[str, ...]:
        """The `tested_metrics` that get paired tests.

        Accuracy and R² depend on each held-out site's offset. That error is shared by the site's
        subjects, so their variance does not show it, and a test would reject too often.
        """
        excluded_metrics = ("accuracy", "r2") if self.is_within_site else ()
        return tuple(name for name in self.tested_metrics if name not in excluded_metrics)

    @property
    def chance(self) -> float:
        """The chance level of `ranking_metric`."""
        return self.metrics[self.ranking_metric].chance or 0

    @abstractmethod
    def encode(self, values: ArrayLike) -> Target:
        """Convert class names, class codes or numeric values to a target array."""

    @abstractmethod
    def decode(self, predicted: Target) -> NDArray[Any]:
        """Convert class codes to class names. Numeric values are unchanged."""

    @abstractmethod
    def get_classes(self, values: ArrayLike) -> NDArray[Any]:
        """Return scikit-learn's `classes_` for a model that is fitted to `values`."""

    @abstractmethod
    def set_estimator_type(self, tags: Tags) -> None:
        """Mark scikit-learn's `tags` as those of a classifier or a regressor."""

    @abstractmethod
    def to_dataset_keys(self, target: Target) -> dict[str, tuple[str, ...]]:
        """Return the keys of a study's dataset that specify `target`."""

    @abstractmethod
    def compute_strata(self, target: Target) -> IntArray:
        """Return each subject's stratum, numbered from 0, for stratified splits."""

    @abstractmethod
    def get_subgroup_masks(self, target: Target) -> dict[str, BoolArray]:
        """Return a subject mask for each column of the demographics table."""

    @abstractmethod
    def compute_contrasts(self, target: Target) -> FloatArray:
        """Return the contrasts × subjects with which a variable is correlated to test it."""

    @abstractmethod
    def compute_ideal_scores(self, target: Target) -> FloatArray:
        """Return `target` in the shape of a predictor's scores, for a least-squares fit."""

    @abstractmethod
    def count_smallest_class(self, target: Target, groups: IntArray) -> tuple[int, str]:
        """Return the group count and description of the smallest class, or of all subjects."""

    @abstractmethod
    def describe_missing_targets(self, target: Target) -> str:
        """Describe the subjects that `target` lacks as a training set, or return ""."""

    def resolve_threshold(self, threshold: Threshold | None) -> Threshold | None:
        """Return the effective threshold. Raise `InputError` if `threshold` is unsupported."""
        return threshold

    def describe_threshold(self, threshold: str) -> str:
        """Describe a `threshold` other than `native` for a paper's Methods."""
        criterion = f"for a {threshold.replace(' ', ' of ')}"
        criterion = "midway between the classes’ means" if threshold == "balanced" else criterion
        return f"The decision threshold was set from the inner folds’ scores, {criterion}."

    @abstractmethod
    def _score_blocks(self, target: Target, scores: FloatArray, blocks: IntArray) -> FloatArray:
        """Compute `tuning_metric`, comparing only subjects with the same code in `blocks`."""

    def compute_tuning_score(
        self, target: Target, scores: FloatArray, folds: IntArray, sites: IntArray | int = 0
    ) -> FloatArray:
        """Compute the `tuning_metric` of a predictor's raw out-of-fold scores.

        An inner fold can contain several `sites`, which are kept separate if `is_within_site`.
        """
        blocks = folds + (np.max(folds) + 1) * sites if self.is_within_site else folds
        return self._score_blocks(target, scores, blocks)

    def find_paired_subjects(self, target: Target, folds: IntArray) -> BoolArray:
        """Return a mask of the subjects who contribute to the ranking metric."""
        return ratios.is_varying_within(target, self._get_blocks(folds))

    def _get_blocks(self, folds: IntArray) -> IntArray:
        return np.zeros_like(folds) if self.pairing == "pooled" else folds

    @abstractmethod
    def fit_rule(
        self, target: Target, out_of_fold: OutOfFold = None, threshold: Threshold | None = None
    ) -> DecisionRule:
        """Fit a decision rule to the training `target`."""

    @abstractmethod
    def _compute_terms(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, ratios.Ratio]:
        """Return the terms of every metric that is not a mean of other metrics."""

    def _add_mean_metrics(self, values: dict[str, FloatArray]) -> dict[str, FloatArray]:
        return values

    def compute_metrics(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, FloatArray]:
        """Compute every metric of one repeat. `folds` has each subject's test fold."""
        terms = self._compute_terms(target, predictions, folds)
        return self._add_mean_metrics({name: ratios.evaluate(r) for name, r in terms.items()})

    @abstractmethod
    def compute_fold_metrics(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, FloatArray]:
        """Compute every metric within each fold. The codes in `folds` are unique across repeats."""

    @abstractmethod
    def estimate_metrics(
        self, target: Target, predictions: Predictions, folds: IntArray, groups: ArrayLike
    ) -> dict[str, Estimate]:
        """Estimate every metric with the variance of an independent test set.

        The arrays are repeats × subjects, and `groups` has each subject's group.
        """

    @abstractmethod
    def correct_for_overlap(self, metric: str, estimate: Estimate, factor: float) -> Estimate:
        """Correct `estimate` for overlapping training sets, given the protocol's `factor`."""

    @abstractmethod
    def describe_site_effect(self, target: Target, sites: IntArray) -> Iterator[str]:
        """Yield the verdict's sentences on how well site alone predicts `target`."""

    @abstractmethod
    def describe_weakness(self, target: Target, predictions: Predictions, folds: IntArray) -> str:
        """Return a warning on degenerate predictions, to be followed by method names, or ""."""

    @abstractmethod
    def describe_subjects(self, target: Target) -> str:
        """Summarise `target`, as in `71 patients and 74 controls`."""

    def describe_cohort(self, target: Target) -> str:
        """Summarise `target`, starting with the subject count."""
        return self.describe_subjects(target)

    def describe_site_warning(self, target: Target) -> str:
        """Return a short warning on one site's `target`, or ""."""
        return ""

    def get_continuous_variables(self, target: Target) -> dict[str, Target]:
        """Return the variables, other than confounds, whose means the demographics table shows."""
        return {}

    def describe_details(self, row: Mapping[str, float]) -> Iterator[str]:
        """Yield the verdict's additional sentences on the best `row` of the summary."""
        return iter(())

    def count_site_classes(self, target: Target) -> dict[str, int]:
        """Return the class counts that the site table shows beside the subject count."""
        return {}

    @property
    def prediction_columns(self) -> list[str]:
        return ["score", "predicted", "probability"]

    def to_columns(self, predictions: Predictions) -> dict[str, NDArray[Any]]:
        """Convert one repeat's `predictions` to `prediction_columns`."""
        return {name: getattr(predictions, name) for name in self.prediction_columns}

    def from_columns(self, table: pd.DataFrame) -> Predictions:
        return Predictions(*(table[name].to_numpy(float) for name in Predictions._fields))

    @staticmethod
    def select_candidate(tuning_scores: FloatArray) -> IntArray:
        """Return the index of the first highest score along the first axis, ignoring NaN."""
        chosen: IntArray = np.nan_to_num(tuning_scores, nan=-np.inf).argmax(axis=0)
        return chosen
