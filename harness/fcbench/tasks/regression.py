"""Regression on a continuous target, such as age or a symptom score.

A subject's `score` is the prediction minus the mean target of the training set. Training means vary
inversely with test means, which would bias a pooled r downward. So r and R² measure both the
prediction and the target from the training mean, or from the site's mean under `site` pairing.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import fdtrc

from fcbench.tasks import ratios
from fcbench.tasks.estimates import ALPHA, Estimate, RegressionEstimate, estimate_ratios
from fcbench.tasks.predictions import NATIVE, Predictions, Threshold
from fcbench.tasks.ratios import compute_mean
from fcbench.tasks.task import DecisionRule, Metric, OutOfFold, Target, Task
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from sklearn.utils import Tags

STRATUM_COUNT = 5
MIN_DEGREES_OF_FREEDOM = 3
"""For a within-site r. With fewer, Fisher's z has no finite variance."""

_LIMITS = {"r": (-1.0, 1.0), "r2": (-np.inf, 1.0)}


class RegressionRule(NamedTuple):
    training_mean: FloatArray

    def apply(self, scores: FloatArray) -> Predictions:
        return Predictions(scores, scores - self.training_mean, np.full_like(scores, np.nan))


@dataclass(frozen=True)
class RegressionTask(Task):
    """Regression. A predictor returns one value per subject, on the scale of the target.

    Parameters
    ----------
    name
        The name of the target in sentences and figures.
    """

    name: str = "the target"

    kind: ClassVar[str] = "regression"
    description: ClassVar[str] = "a continuous target"
    target_column: ClassVar[str] = "target"
    target_dtype: ClassVar[str] = "float64"
    ranking_metric: ClassVar[str] = "r"
    tuning_metric: ClassVar[str] = "r2"
    tested_metrics: ClassVar[tuple[str, ...]] = ("r2", "r")
    stratified_by: ClassVar[str] = "the target’s quintiles"
    figures: ClassVar[tuple[str, ...]] = ("observed", "residuals")
    effect_text: ClassVar[str] = "the slope per standard deviation of the target"
    stage_substitutions: ClassVar[Mapping[str, str]] = {
        "t-test": "correlation-test",
        "logistic": "ridge-regression",
        "ridge": "ridge-regression",
        "multi-kernel-ridge": "multi-kernel-ridge-regression",
        "linear-classifier": "linear-regression",
        "svm": "svr",
        "multi-view-svm": "multi-view-svr",
        "lasso": "lasso-regression",
        "elastic-net": "elastic-net-regression",
        "random-forest": "random-forest-regression",
        "gradient-boosting": "gradient-boosting-regression",
        "mlp": "mlp-regression",
        "brainnet-cnn": "brainnet-cnn-regression",
        "brain-network-transformer": "brain-network-transformer-regression",
        "mean-mlp": "mean-mlp-regression",
    }
    unpaired_text: ClassVar[str] = "too few different target values"
    intervals_text: ClassVar[str] = (
        "For a continuous target, the CIs are symmetric in Fisher’s z of r, and in the logarithms "
        "of the errors and of 1 − R²"
    )
    detail_metrics: ClassVar[tuple[str, ...]] = ("mae", "rmse")
    metrics: ClassVar[Mapping[str, Metric]] = {
        "r": Metric("r", chance=0, is_percentage=False),
        "r2": Metric("R²", chance=0, is_percentage=False),
        "mae": Metric("MAE", is_percentage=False),
        "rmse": Metric("RMSE", is_percentage=False),
        "baseline_mae": Metric("MAE of the mean", is_percentage=False),
        "baseline_rmse": Metric("RMSE of the mean", is_percentage=False),
    }

    @property
    def metrics_text(self) -> str:
        if self.is_within_site:
            return (
                "For r, predictions and targets were centred within each held-out site. R² is 1 "
                "minus the ratio of the squared errors to the squared deviations from each site’s "
                "mean target. Sites with a constant target contribute to neither. MAE and RMSE "
                "come from all subjects’ predictions."
            )
        return (
            "Metrics come from each repeat’s pooled predictions, averaged over repeats. For r and "
            "R², predictions and targets were measured from the mean of each fold’s training rows."
        )

    @property
    def directions(self) -> tuple[str, ...]:
        return f"rising with {self.name}", f"falling with {self.name}"

    @property
    def target_name(self) -> str:
        return self.name

    def resolve_threshold(self, threshold: Threshold | None) -> Threshold | None:
        return NATIVE

    def encode(self, values: ArrayLike) -> Target:
        target = np.asarray(values, dtype=np.float64)
        if not np.isfinite(target).all():
            raise ValueError("expected a finite target for every subject; got NaN or infinity")
        return target

    def decode(self, predicted: Target) -> NDArray[Any]:
        return predicted

    def get_classes(self, values: ArrayLike) -> NDArray[Any]:
        return np.empty(0)

    def set_estimator_type(self, tags: Tags) -> None:
        from sklearn.utils import RegressorTags  # Slow to import.

        tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()

    def to_dataset_keys(self, target: Target) -> dict[str, tuple[str, ...]]:
        return {"targets": tuple(map(str, target))}

    def compute_strata(self, target: Target) -> IntArray:
        ranks = np.searchsorted(np.sort(target), target)  # Equal values stay together.
        return np.unique(ranks * STRATUM_COUNT // len(target), return_inverse=True)[1]

    def get_subgroup_masks(self, target: Target) -> dict[str, BoolArray]:
        """Return a mask for each tertile of `target`. Equal values share a tertile."""
        tertiles = 3 * self.compute_contrasts(target)[0] // len(target)
        names = enumerate(("lowest third", "middle third", "highest third"))
        return {name: tertiles == tertile for tertile, name in names if tertile in tertiles}

    def compute_contrasts(self, target: Target) -> FloatArray:
        """Return the mean ranks of `target`, which limit the effect of outliers."""
        ordered = np.sort(target)
        return (ordered.searchsorted(target) + ordered.searchsorted(target, "right"))[None] / 2

    def compute_ideal_scores(self, target: Target) -> FloatArray:
        return np.asarray(target, dtype=float)

    def count_smallest_class(self, target: Target, groups: IntArray) -> tuple[int, str]:
        return len(np.unique(groups)), "subjects"

    def describe_missing_targets(self, target: Target) -> str:
        return "" if len(np.unique(target)) > 1 else f"subjects who differ in {self.name}"

    def _score_blocks(self, target: Target, scores: FloatArray, blocks: IntArray) -> FloatArray:
        errors, deviations = scores - target, target - compute_mean(target)
        if self.is_within_site:
            # Uncentred errors would favour the candidate that best predicts a few sites' means.
            is_paired = self.find_paired_subjects(target, blocks)
            errors, deviations = (
                is_paired * ratios.centre_within(values, blocks) for values in (errors, target)
            )
        return 1 - ratios.divide((errors**2).sum(axis=-1), (deviations**2).sum(axis=-1))

    def find_paired_subjects(self, target: Target, folds: IntArray) -> BoolArray:
        if not self.is_within_site:
            return np.ones(target.shape, dtype=bool)
        is_paired = super().find_paired_subjects(target, folds)
        return is_paired & (_count_degrees_of_freedom(is_paired, folds) >= MIN_DEGREES_OF_FREEDOM)

    def fit_rule(
        self, target: Target, out_of_fold: OutOfFold = None, threshold: Threshold | None = None
    ) -> DecisionRule:
        return RegressionRule(compute_mean(np.ascontiguousarray(target)))

    def compute_fold_metrics(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, FloatArray]:
        fold_masks = (folds == fold for fold in np.unique(folds))
        fold_metrics = [
            self.compute_metrics(target[mask], predictions.take(mask), folds[mask])
            for mask in fold_masks
        ]
        return {name: np.array([fold[name] for fold in fold_metrics]) for name in self.metrics}

    def estimate_metrics(
        self, target: Target, predictions: Predictions, folds: IntArray, groups: ArrayLike
    ) -> dict[str, Estimate]:
        terms = self._compute_terms(target, predictions, folds)
        estimates: dict[str, Estimate] = {
            name: RegressionEstimate(
                estimate.value,
                estimate.influence,
                trial_count=len(estimate.influence),
                limits=_LIMITS.get(name, (0, np.inf)),
                repeat_deviations=np.nan_to_num(estimate.repeat_deviations),
            )
            for name, estimate in estimate_ratios(terms, groups).items()
        }
        if self.is_within_site and (is_paired := self.find_paired_subjects(target, folds)).any():
            # Each site's mean costs one degree of freedom, and Fisher's z two more.
            degrees_of_freedom = _count_degrees_of_freedom(is_paired, folds).mean()
            scale = np.sqrt(is_paired.sum(axis=-1).mean() / degrees_of_freedom)
            for name in self.tested_metrics:
                estimate = estimates[name]
                trial_count = (degrees_of_freedom - 2) * estimate.trial_count / target.shape[-1]
                estimates[name] = replace(
                    estimate, influence=scale * estimate.influence, trial_count=trial_count
                )
        return estimates

    def correct_for_overlap(self, metric: str, estimate: Estimate, factor: float) -> Estimate:
        """Use fixed factors, since one estimated from the repeats is too small on real data."""
        factors = {"r": 2 + 0.5 / len(estimate.repeat_deviations), "r2": 3}
        # On noise, overlapping folds give r a long tail below 0, so a negative r counts as error.
        deficit = min(estimate.value, 0) if metric == "r" else 0
        # Unlike a proportion, an error is unbounded, so unstable fits can change it greatly.
        return estimate.inflate_variance(
            factors.get(metric, 2.5), repeat_weight=2, added_variance=deficit**2 / 3
        )

    def describe_subjects(self, target: Target) -> str:
        # The mean of a centred target is rounding error.
        mean = target.mean() if abs(target.mean()) > 1e-6 * target.std() else 0
        return (
            f"{len(target):,} subjects, with {self.name} {mean:.4g} ± "
            f"{target.std(ddof=1):.3g} (mean ± SD; {target.min():.4g} to {target.max():.4g})"
        )

    def get_continuous_variables(self, target: Target) -> dict[str, Target]:
        return {self.name: target}

    def describe_details(self, row: Mapping[str, float]) -> Iterator[str]:
        yield (
            f"Its mean absolute error is {row['mae']:.3g}, against {row['baseline_mae']:.3g} for "
            "predicting the training mean."
        )

    def describe_site_effect(self, target: Target, sites: IntArray) -> Iterator[str]:
        site_count = sites.max() + 1
        if not 1 < site_count < len(target):
            return
        unexplained = ratios.centre_within(target, sites).var() / target.var()
        model_df, residual_df = site_count - 1, len(target) - site_count
        f_value = ratios.divide((1 - unexplained) * residual_df, unexplained * model_df)
        if fdtrc(model_df, residual_df, f_value) <= ALPHA:
            r2 = 1 - unexplained * (len(target) - 1) / residual_df
            consequence = (
                "so r and R² give no credit for it"
                if self.is_within_site
                else "so a method can score by recognising the site"
            )
            yield f"Site alone explains {r2:.0%} of the variance of {self.name}, {consequence}."

    def describe_weakness(self, target: Target, predictions: Predictions, folds: IntArray) -> str:
        r2 = self.compute_metrics(target, predictions, folds)["r2"].mean()
        baseline = "each site’s mean" if self.is_within_site else "the mean"
        return f"R² is at or below 0, as for always predicting {baseline}, for" if r2 <= 0 else ""

    def _compute_terms(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, ratios.Ratio]:
        """Return each metric's terms. Those of r and RMSE are their value plus each influence."""
        errors = predictions.predicted - target
        baseline_errors = predictions.score - errors
        scores, deviations, weights = predictions.score, baseline_errors, np.ones_like(errors)
        if self.is_within_site:
            weights *= self.find_paired_subjects(target, folds)
            scores, deviations = (
                weights * ratios.centre_within(values, folds) for values in (scores, target)
            )
        magnitude = np.abs(predictions.predicted).max(axis=-1, keepdims=True)
        z_scores = _standardise(scores, weights, magnitude, fill_value=0)
        z_targets = _standardise(deviations, weights, magnitude, fill_value=np.nan)
        r = ratios.divide(compute_mean(z_scores * z_targets), compute_mean(weights))
        return {
            "r": ratios.Ratio(
                z_scores * z_targets + r * (weights - (z_scores**2 + z_targets**2) / 2), weights
            ),
            "r2": ratios.Ratio(deviations**2 - weights * errors**2, deviations**2),
            "mae": ratios.build_mean(np.abs(errors)),
            "rmse": ratios.build_mean(_compute_root_mean_terms(errors**2)),
            "baseline_mae": ratios.build_mean(np.abs(baseline_errors)),
            "baseline_rmse": ratios.build_mean(_compute_root_mean_terms(baseline_errors**2)),
        }


def _count_degrees_of_freedom(is_paired: BoolArray, sites: IntArray) -> FloatArray:
    """Count the paired subjects minus their sites, keeping the last axis."""
    site_sizes = ratios.sum_within(np.ones(is_paired.shape[-1]), sites)
    return np.asarray((is_paired * (1 - 1 / site_sizes)).sum(axis=-1, keepdims=True).round())


def _standardise(
    values: FloatArray, weights: FloatArray, magnitude: FloatArray, fill_value: float
) -> FloatArray:
    """Standardise over the subjects of weight 1.

    Return `fill_value` where the standard deviation is only rounding error relative to `magnitude`.
    """
    centred = weights * (values - compute_mean(values))
    std = np.sqrt(ratios.divide(compute_mean(centred**2), compute_mean(weights)))
    return np.where(std > 1e-12 * magnitude, ratios.divide(centred, std), fill_value)


def _compute_root_mean_terms(squares: FloatArray) -> FloatArray:
    root = np.sqrt(compute_mean(squares))
    return np.where(root > 0, (ratios.divide(squares, root) + root) / 2, 0)
