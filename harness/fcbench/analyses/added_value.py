"""The added value of imaging over the confounds: a test, and an estimate of the gain.

The test is of the partial correlation of a method's held-out scores with the target, given the
confounds. It needs no fit to the scans, and has far more power than a difference of AUCs.

The gain compares two ridge regressions on the same folds: the confounds alone, and the confounds
with the method's score. The score's weight is fitted to the inner folds' scores, since the models
of the other outer folds were trained on the test rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import orth

from fcbench.analyses.performance import (
    ResultTables,
    get_row_key,
    list_test_rows,
    make_table,
    pool_predictions,
)
from fcbench.evaluation.evaluation import Evaluation
from fcbench.evaluation.fold_results import FoldResult
from fcbench.splits.folds import Fold
from fcbench.statistics.comparisons import run_paired_test
from fcbench.statistics.ranking import Ranking, estimate_jointly
from fcbench.statistics.samples import (
    KEY_COLUMNS,
    ConfigurationKey,
    Sample,
    ValidationProtocol,
    get_interval_columns,
)
from fcbench.statistics.selection import compute_chance_p_values
from fcbench.study.configurations import Configuration
from fcbench.tasks.estimates import ALPHA
from fcbench.tasks.predictions import Predictions
from fcbench.tasks.ratios import compute_mean
from fcbench.tasks.regression import RegressionTask
from fcbench_services.domain.arrays import FloatArray, IntArray

MIN_FOLD_SIZE = 4
"""The minimum mean fold size at which scores are standardised within folds."""
MIN_SUBJECTS_PER_TERM = 4
MIN_DEGREES_OF_FREEDOM = 5
TOLERANCE = 1e-8
PENALTIES = np.logspace(-3, 2, 11)
"""The candidate ridge penalties, per training row."""


def compute_partial_correlations(
    samples: Sequence[Sample],
    confounds: FloatArray,
    protocol: ValidationProtocol,
    outcome_count: int = 1,
) -> pd.DataFrame:
    """Return a row per sample. All `samples` have the subjects in the rows of `confounds`.

    If the confounds determine the target, only the key columns and `adds` are returned.
    """
    task = samples[0].task
    if task.is_within_site:
        is_paired = task.find_paired_subjects(samples[0].target[0], samples[0].folds[0])
        samples = [sample.select_subjects(is_paired) for sample in samples]
        confounds = confounds[is_paired]
    basis = _build_confound_basis(confounds)
    target = _compute_residuals(task.compute_ideal_scores(samples[0].target[0]), basis)
    degrees_of_freedom = samples[0].subjects["group"].nunique() - basis.shape[1]
    if not target.any() or degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        keys = [sample.key for sample in samples]
        return pd.DataFrame(keys, columns=KEY_COLUMNS).assign(adds=False)

    residual_samples = [_build_residual_sample(sample, target, basis) for sample in samples]
    ranking = Ranking.from_samples(residual_samples, protocol, outcome_count)
    p_values, adjusted = compute_chance_p_values(ranking, covariate_count=basis.shape[1] - 1)
    table = ranking.build_table(partial_r=ranking.joint.values, p_value=p_values)
    return table.assign(p_adjusted=adjusted, adds=adjusted <= ALPHA).drop(columns="metric")


def _build_confound_basis(confounds: FloatArray) -> FloatArray:
    """Return an orthonormal basis, with a linear spline of each continuous confound's ranks.

    The knot count grows with the subject count, since a larger sample detects a smaller misfit.
    """
    table = pd.DataFrame(confounds)
    filled = table.fillna(table.median()).fillna(0)
    linear_basis = _compute_basis(filled, table.isna())
    ranks = filled.loc[:, filled.nunique() > 2].rank(pct=True)
    spare_term_count = len(table) // MIN_SUBJECTS_PER_TERM - linear_basis.shape[1]
    max_knot_count = spare_term_count // max(ranks.shape[1], 1)
    knots = np.linspace(0, 1, int(np.clip(max_knot_count, 0, np.cbrt(len(table)))), endpoint=False)
    return _compute_basis(linear_basis, *(ranks.clip(lower=knot) for knot in knots))


def _compute_basis(*tables: pd.DataFrame | FloatArray) -> FloatArray:
    columns = np.column_stack([np.ones(len(tables[0])), *tables]).astype(float)
    return np.asarray(orth(columns / np.abs(columns).max(axis=0).clip(TOLERANCE)))


def _compute_residuals(values: FloatArray, basis: FloatArray) -> FloatArray:
    """Project `basis` out of `values`. Residuals that are only rounding error become 0."""
    residuals = values - values @ basis @ basis.T
    return np.where(residuals.std(axis=-1, keepdims=True) > TOLERANCE * values.std(), residuals, 0)


def _build_residual_sample(sample: Sample, target: FloatArray, basis: FloatArray) -> Sample:
    """Return the residuals as a regression sample, with a column per subject and class."""
    pairs = zip(sample.predictions.score, sample.folds, strict=True)
    scores = np.array([_standardise_within_folds(*pair) for pair in pairs])
    scores = _compute_residuals(scores, basis).reshape(len(scores), -1)
    subject_indices = np.arange(target.size) % len(sample.subjects)
    return replace(
        sample,
        task=RegressionTask(),
        subjects=sample.subjects.iloc[subject_indices],
        folds=sample.folds[:, subject_indices],
        target=np.broadcast_to(target.ravel(), scores.shape),
        predictions=Predictions(scores, scores, np.full(scores.shape, np.nan)),
    )


def _standardise_within_folds(scores: FloatArray, folds: IntArray) -> FloatArray:
    """Standardise `scores` within each fold, since each fold's model has a different scale."""
    fold_masks = folds == np.unique(folds)[:, None]
    if fold_masks.sum(axis=1).mean() < MIN_FOLD_SIZE:
        fold_masks = np.ones((1, len(folds)), bool)
    mean_weights = (fold_masks / fold_masks.sum(axis=1, keepdims=True)).T
    centred = scores - scores @ mean_weights @ fold_masks
    std = np.sqrt(centred**2 @ mean_weights @ fold_masks)
    standardised: FloatArray = centred / np.where(std > TOLERANCE * abs(scores), std, np.inf)
    return standardised


class ConfoundModel:
    """Cross-validates the confounds, alone and with a method's score, on an evaluation's folds."""

    def __init__(self, evaluation: Evaluation, protocol: ValidationProtocol) -> None:
        cohort = evaluation.cohort
        self._evaluation = evaluation
        self._protocol = protocol
        self._features = cohort.nonimaging_features
        self._target = cohort.task.compute_ideal_scores(cohort.target)
        test_features = pd.DataFrame(self._features[list_test_rows(evaluation)])
        self._has_confounds = (test_features.nunique() > 1).any()

    def build_tables(
        self, configuration: Configuration, results: Sequence[FoldResult]
    ) -> ResultTables:
        """Build the `added_value` row, if there are confounds. The gain requires inner folds."""
        if not self._has_confounds:
            return {}
        key, task = get_row_key(self._evaluation, configuration), self._evaluation.cohort.task
        samples = [self._confound_sample]
        if results[0].inner_scores is not None:
            samples.append(self.predict_combined(key, results))
        joint = estimate_jointly(samples, self._protocol)[task.ranking_metric]
        cells = [cell for estimate in joint.estimates for cell in estimate.get_value_and_interval()]
        if len(samples) > 1:
            values, error = joint.values[::-1], joint.difference_errors[0, 1]
            cells += list(run_paired_test(joint, values, error, task.chance)[0, :3])
        names = get_interval_columns("confounds", "combined", "gain")
        columns = dict(zip(names, cells, strict=False))
        return {"added_value": make_table(key, {"metric": [task.ranking_metric], **columns})}

    def predict_combined(self, key: ConfigurationKey, results: Sequence[FoldResult]) -> Sample:
        parts = zip(self._ridges, self._evaluation.splits, results, strict=True)
        return self._build_sample(
            key, [self._combine_scores(r, s.inner_folds, result) for r, s, result in parts]
        )

    def _combine_scores(
        self, ridge: _ConfoundRidge, inner: Sequence[Fold], result: FoldResult
    ) -> FloatArray:
        """Add the score's residual, at its least-squares weight, to the confounds' prediction."""
        assert result.inner_scores is not None
        inner_scores = np.zeros(self._target.shape)
        starts = np.cumsum([len(fold.test) for fold in inner])[:-1]
        centre = compute_mean(result.inner_scores)
        for fold, fold_scores in zip(inner, np.split(result.inner_scores, starts, -1), strict=True):
            # Each inner fold's model has a different offset.
            inner_scores[..., fold.test] = fold_scores - compute_mean(fold_scores)
        train, test = ridge.fold.train, ridge.fold.test
        confound_scores, expected = ridge.predict(
            self._features, np.array([self._target, inner_scores])
        )
        residuals = (inner_scores - expected)[..., train]
        # All classes share one weight, since a small class could not estimate a separate one.
        covariance, variance = (
            np.vdot(residuals, values[..., train]) for values in (self._target, inner_scores)
        )
        weight = max(covariance, 0) / variance if variance > 0 else 0
        score = result.predictions.score[0] - centre
        combined: FloatArray = confound_scores[..., test] + weight * (score - expected[..., test])
        return combined

    @cached_property
    def _ridges(self) -> list[_ConfoundRidge]:
        return [_ConfoundRidge.fit(self._features, self._target, f) for f in self._evaluation.folds]

    @cached_property
    def _confound_sample(self) -> Sample:
        scores = [r.predict(self._features, self._target)[..., r.fold.test] for r in self._ridges]
        return self._build_sample(ConfigurationKey(self._evaluation.cohort.name, "", ""), scores)

    def _build_sample(self, key: ConfigurationKey, scores: Sequence[FloatArray]) -> Sample:
        cohort = self._evaluation.cohort
        predictions = [
            cohort.task.fit_rule(cohort.target[fold.train]).apply(fold_scores)
            for fold, fold_scores in zip(self._evaluation.folds, scores, strict=True)
        ]
        return pool_predictions(self._evaluation, key, predictions)


class _ConfoundRidge(NamedTuple):
    """A ridge regression on one fold's training rows. Missing confounds are mean-imputed."""

    fold: Fold
    centre: FloatArray
    inverse: FloatArray
    """The inverse of the penalised cross-product matrix of the centred features."""

    @classmethod
    def fit(cls, features: FloatArray, target: FloatArray, fold: Fold) -> _ConfoundRidge:
        """Fit with the penalty that minimises the generalised cross-validation error."""
        train_features, row_count = np.ma.masked_invalid(features[fold.train]), len(fold.train)
        centre, std = train_features.mean(axis=0).filled(0), train_features.std(axis=0).filled(0)
        scale = 1 / np.where(std > 1e-9 * abs(centre), std, np.inf)
        left, singular_values, right = np.linalg.svd(
            (train_features - centre).filled(0) * scale, full_matrices=False
        )
        values = _centre_rows(target, fold.train).reshape(-1, row_count)
        shrinkage = singular_values**2 / (singular_values**2 + row_count * PENALTIES[:, None])
        component_squares = ((values @ left) ** 2).sum(axis=0)
        errors = (values**2).sum() - shrinkage * (2 - shrinkage) @ component_squares
        residual_df = row_count - 1 - shrinkage.sum(axis=1)
        penalty = row_count * PENALTIES[np.argmin(errors / residual_df**2)]
        axes = right * scale
        return cls(fold, centre, axes.T / (singular_values**2 + penalty) @ axes)

    def predict(self, features: FloatArray, values: FloatArray) -> FloatArray:
        """Predict `values` for all subjects from those of the training rows."""
        table, train = np.nan_to_num(features - self.centre), self.fold.train
        slopes = _centre_rows(values, train) @ table[train] @ self.inverse
        return np.asarray(compute_mean(values[..., train]) + slopes @ table.T)


def _centre_rows(values: FloatArray, rows: IntArray) -> FloatArray:
    return values[..., rows] - compute_mean(values[..., rows])
