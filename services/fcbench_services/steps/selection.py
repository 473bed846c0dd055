"""Supervised feature selection."""

import warnings
from dataclasses import replace

import numpy as np
from scipy.special import betainccinv, stdtrit
from sklearn.exceptions import ConvergenceWarning

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import (
    CLASSIFICATION_TARGETS,
    ORDERED_TARGETS,
    Target,
    build_class_masks,
)
from fcbench_services.kernels.statistics import (
    compute_absolute_correlations,
    normalize_columns,
    select_largest,
)
from fcbench_services.stage import Phase, parameter, stage
from fcbench_services.steps.base import Step

linear_model = LazyModule("sklearn.linear_model")

SELECTION_TRAITS = (Trait.LEARNS, Trait.READS_LABELS, Trait.SELECTS)
TIBSHIRANI = (
    "Tibshirani R (1996). Regression shrinkage and selection via the lasso. Journal of the Royal "
    "Statistical Society B 58, 267-288."
)
MAX_LASSO_ITERATIONS = 10_000
LASSO_TOLERANCE = 1e-6


class Selection(Step):
    """Selects features. If none meets the criterion, it keeps the best one and counts an event.

    Attributes
    ----------
    relevance_ : ndarray of shape (n_features,)
        Each feature's absolute correlation with the target; for an analysis of variance, its
        correlation ratio.
    n_train_ : int
        Number of training subjects.
    """

    def _select_columns(self) -> IntArray:
        """Return the indices of the columns that meet the criterion, ascending."""
        raise NotImplementedError

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        assert labels is not None
        self.n_train_ = len(labels)
        self.relevance_ = self._compute_relevance(features, labels)

    def _compute_relevance(self, features: FloatArray, labels: Target) -> FloatArray:
        relevance: FloatArray = compute_absolute_correlations(features, labels[None])[0]
        return relevance

    def kept(self) -> IntArray:
        selected = self._select_columns()
        return selected if len(selected) else np.array([self.relevance_.argmax()])

    def _transform(self, features: FloatArray) -> FloatArray:
        count_event("empty_selections", not len(self._select_columns()))
        return features.take(self.kept(), axis=1)

    def _estimate_feature_count(self, n_features_in: int) -> int:
        return n_features_in

    def estimate_cost(self, shape: Shape) -> Cost:
        return Cost(
            fit_seconds=2 * shape.train * shape.features * SECONDS_PER_VALUE,
            apply_seconds=1e-4,
            features=self._estimate_feature_count(shape.features),
        )


@stage()
class SignificantSelection(Selection):
    p_value: float = parameter(
        "Threshold, for an effect in any direction",
        default=0.01,
        above=0,
        at_most=1,
        phase=Phase.TRANSFORM,
    )

    def _compute_critical_square(self) -> float:
        """Return the squared relevance at `p_value`, which avoids a p-value per feature."""
        dof = self.n_train_ - 2
        critical = stdtrit(dof, self.p_value / 2) ** 2  # t² = df r² / (1 − r²)
        return float(critical / (critical + dof))

    def _select_columns(self) -> IntArray:
        return np.flatnonzero(self.relevance_**2 > self._compute_critical_square())

    def _estimate_feature_count(self, n_features_in: int) -> int:
        return min(n_features_in, 1 + int(2 * self.p_value * n_features_in))


@stage()
class TopSelection(Selection):
    n_features: int = parameter(
        "Number of features to keep", default=300, at_least=1, phase=Phase.TRANSFORM
    )

    def _select_columns(self) -> IntArray:
        return select_largest(self.relevance_, self.n_features)

    def _estimate_feature_count(self, n_features_in: int) -> int:
        return min(n_features_in, self.n_features)


class VarianceAnalysis(Selection):
    """Measures relevance as the square root of the between-class fraction of the variance.

    Attributes
    ----------
    n_classes_ : int
        Number of classes among the training subjects.
    """

    def _compute_relevance(self, features: FloatArray, labels: Target) -> FloatArray:
        class_masks = build_class_masks(labels)
        self.n_classes_ = len(class_masks)
        # A class's r² with a feature, times the other classes' proportion, is its contribution.
        correlations = compute_absolute_correlations(features, class_masks)
        return np.asarray(np.sqrt((1 - class_masks.mean(axis=1)) @ correlations**2))


@stage(
    "t-test",
    *SELECTION_TRAITS,
    prose="Features were kept if a two-sample t-test gave p < {p_value}.",
)
class TTestSelection(SignificantSelection):
    """Keep the features that a two-sample t-test, with equal variances, finds different."""


@stage(
    "correlation-test",
    *SELECTION_TRAITS,
    targets=ORDERED_TARGETS,
    prose="Features were kept if their correlation with the target had p < {p_value}.",
)
class CorrelationTestSelection(SignificantSelection):
    """Keep the features whose Pearson correlation with the target is significant.

    For two classes, this is the t-test.
    """


@stage(
    "anova",
    *SELECTION_TRAITS,
    targets=CLASSIFICATION_TARGETS,
    prose="Features were kept if a one-way analysis of variance gave p < {p_value}.",
)
class AnovaSelection(VarianceAnalysis, SignificantSelection):
    """Keep the features that a one-way analysis of variance finds different between the classes.

    For two classes, this is the t-test.
    """

    def _compute_critical_square(self) -> float:
        between, within = self.n_classes_ - 1, self.n_train_ - self.n_classes_
        return float(betainccinv(between / 2, within / 2, self.p_value))


@stage(
    "top-correlation",
    *SELECTION_TRAITS,
    targets=ORDERED_TARGETS,
    prose="The {n_features} features with the largest absolute correlation with the target were "
    "kept.",
)
class CorrelationSelection(TopSelection):
    """Keep the features with the largest absolute correlation with the target."""


@stage(
    "top-anova",
    *SELECTION_TRAITS,
    targets=CLASSIFICATION_TARGETS,
    prose="The {n_features} features with the largest F in a one-way analysis of variance were "
    "kept.",
)
class TopAnovaSelection(VarianceAnalysis, TopSelection):
    """Keep the features with the largest F in a one-way analysis of variance."""


@stage(
    "lasso-selection",
    *SELECTION_TRAITS,
    citation=TIBSHIRANI,
    targets=ORDERED_TARGETS,
    prose="Features were selected by the lasso, whose penalty was {sparsity} times the smallest "
    "that keeps none.",
)
class LassoSelection(Selection):
    """Keep the features with a weight in the lasso regression of the target on their z-scores.

    Attributes
    ----------
    weights_ : ndarray of shape (n_features,), or (n_classes, n_features) for a lasso per class
        The lasso's weights, with the features and the target scaled to length 1.
    """

    sparsity: float = parameter(
        "The lasso's penalty, as a fraction of the smallest that keeps no feature",
        default=0.1,
        above=0,
        at_most=1,
    )

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        assert labels is not None
        super()._fit(features, labels)
        normalized = normalize_columns(features)
        self.weights_ = self._solve_lasso(normalized, labels, self.relevance_.max())

    def _solve_lasso(self, normalized: FloatArray, target: Target, max_r: float) -> FloatArray:
        if self.sparsity == 1 or not max_r:
            return np.zeros(normalized.shape[1])
        # With unit columns, the smallest penalty that keeps nothing is the largest correlation.
        alpha = self.sparsity * max_r / len(normalized)
        lasso = linear_model.Lasso(
            alpha, fit_intercept=False, max_iter=MAX_LASSO_ITERATIONS, tol=LASSO_TOLERANCE
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            lasso.fit(normalized, normalize_columns(target.astype(np.float64)[:, None])[:, 0])
        count_event("unconverged_lasso", lasso.n_iter_ == MAX_LASSO_ITERATIONS)
        return np.asarray(lasso.coef_)

    def _select_columns(self) -> IntArray:
        return np.flatnonzero(np.atleast_2d(self.weights_).any(axis=0))

    def estimate_cost(self, shape: Shape) -> Cost:
        values = shape.train * shape.features
        return replace(
            super().estimate_cost(shape),
            fit_seconds=(5e-4 + 8 * values * SECONDS_PER_VALUE) / self.sparsity,
            memory_bytes=16 * values,
            features=min(shape.features, 1 + int(shape.train * (1 - self.sparsity**0.5))),
        )


@stage(
    "multiclass-lasso-selection",
    *SELECTION_TRAITS,
    citation=TIBSHIRANI,
    targets=CLASSIFICATION_TARGETS,
    prose="Features were selected by the lasso for each class against the rest, with a penalty of "
    "{sparsity} times the smallest that keeps none.",
)
class MulticlassLassoSelection(LassoSelection):
    """Keep the features that `lasso-selection` keeps for any class against the rest."""

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        assert labels is not None
        class_masks, normalized = build_class_masks(labels), normalize_columns(features)
        correlations = compute_absolute_correlations(features, class_masks)
        self.n_train_, self.relevance_ = len(labels), correlations.max(axis=0)
        problems = zip(class_masks, correlations.max(axis=1), strict=True)
        self.weights_ = np.array([self._solve_lasso(normalized, *problem) for problem in problems])
