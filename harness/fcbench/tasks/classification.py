"""The base class of the binary and multiclass tasks."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import chdtrc

from fcbench.tasks import ratios
from fcbench.tasks.estimates import ALPHA, Estimate, RecallEstimate, estimate_ratios
from fcbench.tasks.predictions import Predictions
from fcbench.tasks.task import Metric, Target, Task
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from sklearn.utils import Tags

DEGENERATE_CLASS_FRACTION = 0.85
BRIER = Metric("Brier score", is_percentage=False)


@dataclass(frozen=True)
class ClassificationTask(Task):
    target_column: ClassVar[str] = "label"
    target_dtype: ClassVar[str] = "Int64"
    ranking_metric: ClassVar[str] = "auc"
    tuning_metric: ClassVar[str] = "auc"
    tested_metrics: ClassVar[tuple[str, ...]] = ("balanced_accuracy", "accuracy", "auc")
    stratified_by: ClassVar[str] = "class"
    unpaired_text: ClassVar[str] = "only one class"
    intervals_text: ClassVar[str] = "For classes, the CIs are Wilson intervals"
    intervals_source: ClassVar[str] = (
        "Wilson EB (1927). Probable inference, the law of succession, and statistical inference. "
        "Journal of the American Statistical Association 22, 209-212."
    )
    no_inner_folds_text: ClassVar[str] = (
        "It has no inner folds, and so gives no probability. `threshold: balanced` adds them."
    )

    @property
    @abstractmethod
    def recall_metrics(self) -> tuple[str, ...]:
        """The names of the classes' recall metrics, in the order of the class codes."""

    def _compute_terms(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, ratios.Ratio]:
        """Return the terms of the accuracy and the recalls. A subclass adds the others.

        Within sites, all classes give a site the weight 1 / Σ 1/nₖ (Mantel and Haenszel's, for two
        classes). Predictions that depend on the site alone then have chance balanced accuracy.
        """
        target, predicted = np.broadcast_arrays(target, predictions.predicted)
        weights = np.array([1.0 * (target == code) for code in range(len(self.class_names))])
        if self.is_within_site:
            class_sizes = ratios.sum_within(weights, folds)
            weights /= class_sizes.clip(1) * ratios.divide(1, class_sizes).sum(axis=0)
            # Scaled to sum to Kish's effective sample size, which bounds the interval's trials.
            totals, squares = ((weights**power).sum(axis=-1, keepdims=True) for power in (1, 2))
            weights *= np.nan_to_num(ratios.divide(totals, squares))
        is_correct = 1.0 * (predicted == target)
        return {"accuracy": ratios.build_mean(is_correct)} | {
            name: ratios.Ratio(weight * is_correct, weight)
            for name, weight in zip(self.recall_metrics, weights, strict=True)
        }

    def estimate_metrics(
        self, target: Target, predictions: Predictions, folds: IntArray, groups: ArrayLike
    ) -> dict[str, Estimate]:
        estimates = estimate_ratios(self._compute_terms(target, predictions, folds), groups)
        recalls = [estimates[name] for name in self.recall_metrics]
        return estimates | {
            **self._estimate_aucs(estimates, [recall.trial_count for recall in recalls]),
            "balanced_accuracy": Estimate.average(recalls),
            "brier": replace(estimates["brier"], trial_count=np.inf),  # It counts no trials.
        }

    @abstractmethod
    def _estimate_aucs(
        self, terms: dict[str, Estimate], class_sizes: list[float]
    ) -> dict[str, Estimate]:
        """Estimate each AUC from the estimates of `_compute_terms`."""

    def _estimate_auc(
        self, terms: Estimate, positive_count: float, negative_count: float
    ) -> Estimate:
        """Convert the estimate of an AUC's terms, in which a pair's two subjects both count.

        The trials give Mann and Whitney's null variance: 3 n₁n₀ / (n₁ + n₀), summed over sites.
        """
        if self.is_within_site:
            trial_count = 1.5 * terms.trial_count
        else:
            trial_count = 3 / (1 / positive_count + 1 / negative_count)
        return replace(terms, influence=2 * terms.influence, trial_count=trial_count)

    def _add_mean_metrics(self, values: dict[str, FloatArray]) -> dict[str, FloatArray]:
        recalls = [values[name] for name in self.recall_metrics]
        return values | {"balanced_accuracy": np.mean(recalls, axis=0)}

    def encode(self, values: ArrayLike) -> Target:
        labels = np.asarray(values)
        is_text = labels.dtype.kind in "OU"
        valid_labels = self.class_names if is_text else range(len(self.class_names))
        codes = pd.Index(valid_labels).get_indexer(
            labels if labels.dtype != bool else labels.astype(int)
        )
        if (codes < 0).any():
            expected = " or ".join(map(repr, valid_labels))
            raise ValueError(f"expected the classes {expected}; got {labels[codes < 0][0]}")
        return np.asarray(codes, dtype=np.int64)

    def decode(self, predicted: Target) -> NDArray[Any]:
        return np.asarray(self.class_names)[predicted]

    def get_classes(self, values: ArrayLike) -> NDArray[Any]:
        return np.unique(values)

    def set_estimator_type(self, tags: Tags) -> None:
        from sklearn.utils import ClassifierTags  # Slow to import.

        tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()

    def to_dataset_keys(self, target: Target) -> dict[str, tuple[str, ...]]:
        return {"labels": tuple(map(str, self.decode(target)))}

    def compute_strata(self, target: Target) -> IntArray:
        return target

    def get_subgroup_masks(self, target: Target) -> dict[str, BoolArray]:
        names = (f"class {name}" if name[0].isdigit() else name for name in self.class_names)
        return {name: target == code for code, name in enumerate(names)}

    def compute_contrasts(self, target: Target) -> FloatArray:
        return np.array(list(self.get_subgroup_masks(target).values()), dtype=float)

    def count_smallest_class(self, target: Target, groups: IntArray) -> tuple[int, str]:
        return min(
            (len(np.unique(groups[target == code])), f"subjects labelled {name}")
            for code, name in enumerate(self.class_names)
        )

    def describe_missing_targets(self, target: Target) -> str:
        sizes = np.bincount(target, minlength=len(self.class_names))
        return "" if sizes.all() else f"subjects labelled {self.class_names[sizes.argmin()]}"

    def compute_fold_metrics(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, FloatArray]:
        terms = replace(self, pairing="fold")._compute_terms(target, predictions, folds)
        return self._add_mean_metrics(
            {name: ratios.evaluate(r, folds) for name, r in terms.items()}
        )

    def correct_for_overlap(self, metric: str, estimate: Estimate, factor: float) -> Estimate:
        # On noise, overlapping folds give a long tail below chance, so a deficit counts as error.
        deficit = max((self.metrics[metric].chance or 0) - estimate.value, 0)
        corrected = estimate.inflate_variance(
            factor, repeat_weight=0.5, added_variance=deficit**2 / 6
        )
        return RecallEstimate(**vars(corrected)) if metric in self.recall_metrics else corrected

    def describe_cohort(self, target: Target) -> str:
        return f"{len(target):,} subjects, {self.describe_subjects(target)}"

    def describe_site_warning(self, target: Target) -> str:
        return "one class only" if len(np.unique(target)) == 1 else ""

    def describe_site_effect(self, target: Target, sites: IntArray) -> Iterator[str]:
        counts = pd.crosstab(sites, target).to_numpy()
        if min(counts.shape) < 2:
            return
        site_accuracy = counts.max(axis=1).sum() / len(sites)
        proportions = counts.sum(axis=0) / len(sites)
        expected = counts.sum(axis=1, keepdims=True) * proportions
        degrees_of_freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
        if site_accuracy == 1:
            yield (
                "Site alone determines the label: every site has a single class, so no method "
                "can distinguish the condition from the site."
            )
        elif chdtrc(degrees_of_freedom, ((counts - expected) ** 2 / expected).sum()) <= ALPHA:
            yield (
                "Class proportions differ between sites: predicting each site's largest class is "
                f"correct for {site_accuracy:.0%} of subjects, against "
                f"{proportions.max():.0%} without the site."
            )

    def describe_weakness(self, target: Target, predictions: Predictions, folds: IntArray) -> str:
        for code, name in enumerate(self.class_titles):
            is_predicted = predictions.predicted == code
            is_dominant = is_predicted.mean() >= DEGENERATE_CLASS_FRACTION
            if is_dominant and is_predicted[target != code].mean() > 0.5:
                return f"Nearly all subjects are assigned to one class ({name}) by"
        return ""
