"""Removing site and confound effects, by models that are fitted without the target."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import pinv
from sklearn.utils.metadata_routing import MetadataRequest

from fcbench_services.domain.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_observed_mean,
    fill_missing,
)
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.splits import Covariates
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import validate_subject_values
from fcbench_services.kernels.statistics import invert_scales
from fcbench_services.stage import Phase, parameter, stage
from fcbench_services.steps.base import Step

metrics = LazyModule("sklearn.metrics")

ADJUSTMENT_TRAITS = (Trait.LEARNS, Trait.READS_COVARIATES)
ZERO_TOLERANCE = 1e-9
"""A norm below this fraction of its original value is treated as rounding error."""
MAX_IMPUTATION_ITERATIONS = 200
IMPUTATION_TOLERANCE = 1e-6
"""The limit on the change in an imputed value, relative to the standard deviation of all values."""
MAX_COMBAT_ITERATIONS = 200
COMBAT_TOLERANCE = 1e-8


class Adjustment(Step):
    """Fits feature = mean + site's offset + confounds × slopes, by least squares.

    A site's effect is estimated only if it has two training subjects. Subjects from other sites
    are treated as from the average site: they are adjusted for confounds only.
    A missing feature value (NaN) is omitted from the fit, and stays missing.

    Attributes
    ----------
    sites_ : ndarray of shape (n_sites,)
        The sites with at least two training subjects, sorted.
    mean_ : ndarray of shape (n_features,)
        The training means.
    slopes_ : ndarray of shape (n_confounds, n_features)
        The effects of the standardised confounds.
    shifts_, gains_ : ndarray of shape (n_sites + 1, n_features)
        Each site's subtracted shift, and the gain applied next. The last row is for other sites.
    medians_, confound_means_, confound_scales_ : ndarray of shape (n_confounds,)
        The statistics that impute and standardise the confounds.
    needs_sites_ : bool
        Whether `fit` was given sites.
    """

    allows_nan = True
    __metadata_request__fit: ClassVar = {"sites": True, "confounds": True}
    __metadata_request__transform: ClassVar = {"sites": True, "confounds": True}

    def _estimate_site_effects(
        self, offsets: FloatArray, residuals: FloatArray, site_codes: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the shifts to subtract and the gains to multiply by, each (n_sites, n_features).

        `site_codes` holds each residual's row of `offsets`, or `n_sites` for any other site.
        """
        return offsets, np.ones_like(offsets)

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        sites: ArrayLike | None = None,
        confounds: ArrayLike | None = None,
        covariates: Covariates | None = None,
    ) -> Self:
        """Estimate the effects of site and confounds from the training subjects.

        In a `Pipeline`, `sites` and `confounds` arrive by scikit-learn's metadata routing, which
        `sklearn.set_config(enable_metadata_routing=True)` turns on. Both are requested by default.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features)
        y : ignored
        sites : array-like of shape (n_subjects,), optional
            Names or codes. By default all subjects are from one site.
        confounds : array-like of shape (n_subjects,) or (n_subjects, n_confounds), optional
            Numbers, with categories as indicator columns and NaN for missing.
        covariates : Covariates, optional
            Both in one object, in place of `sites` and `confounds`.

        Returns
        -------
        self
        """
        self.check_parameters()
        features = self._validate_input(X, fitting=True)
        self.needs_sites_ = sites is not None or covariates is not None
        has_inputs = self.needs_sites_ or confounds is not None
        count_event("adjustments_without_sites_or_confounds", not has_inputs)
        covariates = _validate_covariates(len(features), sites, confounds, covariates)
        names, sizes = np.unique(covariates.sites, return_counts=True)
        count_event("single_person_sites", (sizes == 1).sum())
        self.sites_ = names[sizes > 1]
        site_codes = self._encode_sites(covariates.sites)
        members = site_codes == np.arange(len(self.sites_) + 1)[:, None]
        averaging = members / members.sum(axis=1, keepdims=True).clip(1)

        # Slopes come from differences within sites, so a confound that site determines has none.
        design = self._fit_confounds(covariates.confounds)
        within_site_design = design - (averaging @ design)[site_codes]
        is_missing = np.isnan(features)
        if has_missing := is_missing.any():
            features = _impute_fitted_values(features, np.hstack([within_site_design, members.T]))

        # Subtracting a sample first makes a constant exactly zero, and it then stays constant.
        residuals = features - features[0]
        self.mean_: FloatArray = features[0] + residuals.mean(axis=0)
        residuals -= residuals.mean(axis=0)
        initial_norms = compute_column_norms(residuals)

        self.slopes_: FloatArray = pinv(within_site_design, atol=ZERO_TOLERANCE) @ residuals
        offsets = averaging @ residuals - (averaging @ design) @ self.slopes_
        residuals -= np.hstack([design, members.T]) @ np.vstack([self.slopes_, offsets])

        if has_missing:
            _restore_site_variances(residuals, is_missing, members)

        # Later scaling would amplify a fully explained feature's site-specific rounding errors.
        is_varying = compute_column_norms(residuals) > ZERO_TOLERANCE * initial_norms
        count_event("fully_explained_features", (~is_varying & (initial_norms > 0)).sum())
        self.slopes_ *= is_varying
        self.shifts_, self.gains_ = np.zeros_like(offsets), np.ones_like(offsets) * is_varying
        if is_varying.any():
            residuals = residuals if is_varying.all() else residuals[:, is_varying]
            effects = self._estimate_site_effects(offsets[:-1, is_varying], residuals, site_codes)
            self.shifts_[:-1, is_varying], self.gains_[:-1, is_varying] = effects
        return self

    def transform(
        self,
        X: ArrayLike,
        *,
        sites: ArrayLike | None = None,
        confounds: ArrayLike | None = None,
        covariates: Covariates | None = None,
    ) -> FloatArray:
        """Adjust each subject independently, for their site and confounds.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features)
        sites, confounds, covariates : optional
            Required where they were passed to `fit`.

        Returns
        -------
        ndarray of shape (n_subjects, n_features)
        """
        features = self._validate_input(X, fitting=False)
        has_sites = sites is not None or covariates is not None
        covariates = _validate_covariates(len(features), sites, confounds, covariates)
        expected_inputs = _describe_inputs(self.needs_sites_, len(self.slopes_))
        actual_inputs = _describe_inputs(has_sites, covariates.confounds.shape[1])
        if actual_inputs != expected_inputs:
            raise ValueError(
                f"{self.info.name} was fitted with {expected_inputs}; got {actual_inputs}. "
                'A scorer such as "roc_auc" passes on neither: use '
                "`scoring=fcbench.estimators.RoutedAUC()`"
            )
        site_codes = self._encode_sites(covariates.sites)
        count_event("people_from_unseen_sites", (site_codes == len(self.sites_)).sum())
        count_event("filled_confounds", int(np.isnan(covariates.confounds).sum()))
        expected = self._standardize_confounds(covariates.confounds) @ self.slopes_
        expected += self.mean_
        adjusted: FloatArray = features - expected
        for row, site_code in zip(adjusted, site_codes, strict=True):
            row -= self.shifts_[site_code]
            row *= self.gains_[site_code]
        adjusted += expected if getattr(self, "keep_confounds", False) else self.mean_
        return adjusted

    def fit_transform(
        self, X: ArrayLike, y: ArrayLike | None = None, **metadata: Any
    ) -> FloatArray:
        """Fit, and adjust the training subjects.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features)
        y : ignored
        **metadata
            `sites` and `confounds`, or `covariates`, as in `fit`.

        Returns
        -------
        ndarray of shape (n_subjects, n_features)
        """
        return self.fit(X, **metadata).transform(X, **metadata)

    def _encode_sites(self, sites: IntArray) -> IntArray:
        if (sites.dtype.kind in "UT") != (self.sites_.dtype.kind in "UT"):
            raise ValueError("sites must be names in both `fit` and `transform`, or codes in both")
        is_fitted_site = np.isin(sites, self.sites_)
        return np.where(is_fitted_site, np.searchsorted(self.sites_, sites), len(self.sites_))

    def _fit_confounds(self, confounds: FloatArray) -> FloatArray:
        observed = (column[~np.isnan(column)] for column in confounds.T)
        self.medians_ = np.array([np.median(values) if len(values) else 0 for values in observed])
        deviations = self._subtract_medians(confounds)
        self.confound_means_ = deviations.mean(axis=0)
        norms = compute_column_norms(deviations - self.confound_means_)
        self.confound_scales_ = invert_scales(norms)
        return self._standardize_confounds(confounds)

    def _subtract_medians(self, confounds: FloatArray) -> FloatArray:
        return np.where(np.isnan(confounds), 0, confounds - self.medians_)

    def _standardize_confounds(self, confounds: FloatArray) -> FloatArray:
        centered: FloatArray = self._subtract_medians(confounds) - self.confound_means_
        return centered * self.confound_scales_

    def estimate_cost(self, shape: Shape) -> Cost:
        return Cost(
            fit_seconds=3e-4 + 5 * shape.train * shape.features * SECONDS_PER_VALUE,
            apply_seconds=1e-4 + 3 * shape.people * shape.features * SECONDS_PER_VALUE,
            memory_bytes=16 * shape.people * shape.features,
        )


@stage(
    "regress",
    *ADJUSTMENT_TRAITS,
    citation="Snoek L, Miletić S, Scholte HS (2019). How to control for confounds in decoding "
    "analyses of neuroimaging data. NeuroImage 184, 741-760.",
    prose="The linear effects of the confounds and of site were subtracted.",
)
class RegressConfounds(Adjustment):
    """Subtract the linear effects of the confounds and of site."""


def _impute_fitted_values(features: FloatArray, design: FloatArray) -> FloatArray:
    """Replace NaN by the least-squares fit of the feature's observed values on `design`.

    These values have no residual, so a fit to the result equals one to the observed values. The
    iteration (EM) reads only the incomplete rows.
    """
    rows = np.flatnonzero(np.isnan(features).any(axis=1))
    completed = fill_missing(features, compute_observed_mean(features, default=0))
    is_missing, solver = np.isnan(features[rows]), pinv(design, atol=ZERO_TOLERANCE)
    coefficients, tolerance = solver @ completed, IMPUTATION_TOLERANCE * completed.std(axis=0)
    columns = np.flatnonzero(is_missing.any(axis=0) & (np.ptp(completed, axis=0) > 0))
    for _ in range(MAX_IMPUTATION_ITERATIONS):
        block = np.ix_(rows, columns)
        change = design[rows] @ coefficients[:, columns] - completed[block]
        change *= is_missing[:, columns]
        completed[block] += change
        coefficients[:, columns] += solver[:, rows] @ change
        columns = columns[np.abs(change).max(axis=0) > tolerance[columns]]
        if not len(columns):
            break
    return completed


def _restore_site_variances(
    residuals: FloatArray, is_missing: BoolArray, members: BoolArray
) -> None:
    """Scale `residuals` in place, so that imputed values do not lower a site's variance."""
    for site_rows in members[:-1]:
        observed_counts = np.count_nonzero(~is_missing[site_rows], axis=0)
        gains = np.sqrt((site_rows.sum() - 1) / (observed_counts - 1).clip(1))
        residuals[site_rows] *= gains * (observed_counts > 1)


def _validate_covariates(
    n_subjects: int,
    sites: ArrayLike | None,
    confounds: ArrayLike | None,
    covariates: Covariates | None,
) -> Covariates:
    if covariates is not None:
        if sites is not None or confounds is not None:
            raise ValueError("expected `covariates`, or `sites` and `confounds`; got both")
        sites, confounds = covariates.sites, covariates.confounds
    table = np.asarray(np.empty((n_subjects, 0)) if confounds is None else confounds, np.float64)
    if len(table) != n_subjects:
        raise ValueError(f"confounds must have the features' {n_subjects} rows; got {len(table)}")
    if np.isinf(table).any():
        raise ValueError("confounds must be finite, or NaN where missing; got infinity")
    sites = np.zeros(n_subjects, np.int64) if sites is None else sites
    names = validate_subject_values(sites, "sites", n_subjects)
    return Covariates(table[:, None] if table.ndim == 1 else table, names)


def _describe_inputs(has_sites: bool, n_confounds: int) -> str:
    return f"{'sites' if has_sites else 'no sites'} and {n_confounds} confounds"


def compute_column_norms(columns: FloatArray) -> FloatArray:
    norms: FloatArray = np.sqrt(np.einsum("pf,pf->f", columns, columns))
    return norms


@stage(
    "combat",
    *ADJUSTMENT_TRAITS,
    citation="Fortin J-P, Cullen N, Sheline YI, et al. (2018). Harmonization of cortical thickness "
    "measurements across scanners and sites. NeuroImage 167, 104-120.",
    prose="The sites’ means and variances were harmonised by parametric ComBat. "
    "{keep_confounds}The effects of the confounds were left in the features. {not "
    "keep_confounds}The effects of the confounds were removed too.",
)
class ComBat(Adjustment):
    """Harmonise the sites' means and variances, by parametric ComBat."""

    keep_confounds: bool = parameter(
        "Leave the confounds' effects in the features, as ComBat does; otherwise remove them too",
        default=True,
        phase=Phase.TRANSFORM,
    )

    def _estimate_site_effects(
        self, offsets: FloatArray, residuals: FloatArray, site_codes: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        shifts, gains = np.zeros_like(offsets), np.ones_like(offsets)
        if not site_codes.any():
            return shifts, gains  # A single site needs no harmonisation.
        squares = residuals**2
        pooled = squares.mean(axis=0)
        scale = np.sqrt(pooled)
        for site, offset in enumerate(offsets):
            members = squares[site_codes == site]
            site_squares = members.sum(axis=0) / pooled
            mean, variance = _estimate_posterior(offset / scale, site_squares, len(members))
            shifts[site], gains[site] = mean * scale, 1 / np.sqrt(variance)
        return shifts, gains

    def estimate_cost(self, shape: Shape) -> Cost:
        regression = super().estimate_cost(shape)
        return replace(regression, fit_seconds=1.5 * regression.fit_seconds)


def _estimate_posterior(
    means: FloatArray, squares: FloatArray, n_subjects: int
) -> tuple[FloatArray, FloatArray]:
    """Estimate one site's γ* and δ*² from its standardized means and centered sums of squares.

    The normal and inverse-gamma priors are matched to the moments over features. The latter's
    update is multiplied through by its variance, so that it also holds where that is zero.
    """
    variances = np.where(squares > ZERO_TOLERANCE**2, squares / (n_subjects - 1), 1)
    ddof = min(1, len(means) - 1)
    prior_mean, variance_of_means = means.mean(), means.var(ddof=ddof)
    prior_variance, variance_of_variances = variances.mean(), variances.var(ddof=ddof)
    for _ in range(MAX_COMBAT_ITERATIONS):
        denominator = n_subjects * variance_of_means + variances
        shrunk = means + (prior_mean - means) * variances / denominator
        shrunk_squares = squares + n_subjects * (means - shrunk) ** 2
        previous = variances
        variances = (
            variance_of_variances * (shrunk_squares / 2 + prior_variance) + prior_variance**3
        ) / (variance_of_variances * (n_subjects / 2 + 1) + prior_variance**2)
        if np.abs(variances / previous - 1).max() < COMBAT_TOLERANCE:
            break
    return shrunk, variances


class RoutedAUC:
    """The AUC, as the `scoring` of a pipeline that holds `ComBat` or `RegressConfounds`.

    scikit-learn's own "roc_auc" calls `decision_function` without any metadata.
    """

    def __call__(self, model: Any, X: Any, y: ArrayLike, **metadata: Any) -> float:
        """Score a fitted pipeline.

        Parameters
        ----------
        model : Pipeline
        X : the test subjects, as the pipeline takes them
        y : array-like of shape (n_subjects,)
        **metadata
            Their `sites` and `confounds`.

        Returns
        -------
        float
        """
        return float(metrics.roc_auc_score(y, model.decision_function(X, **metadata)))

    def get_metadata_routing(self) -> MetadataRequest:
        """Request `sites` and `confounds` from scikit-learn's metadata routing."""
        request = MetadataRequest(owner=type(self).__name__)
        for name in ("sites", "confounds"):
            request.score.add_request(param=name, alias=True)
        return request
