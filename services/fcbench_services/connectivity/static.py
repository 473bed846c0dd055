"""Static connectivity: correlation, shrunk covariance, partial and high-order correlation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import ClassVar

import numpy as np
from scipy.linalg import inv

from fcbench_services.connectivity.base import (
    ConnectivityEstimator,
    SeriesEstimator,
    StaticEstimator,
)
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.citations import WANG_2019
from fcbench_services.domain.costs import (
    SECONDS_PER_FLOP,
    SECONDS_PER_VALUE,
    Cost,
    Shape,
    estimate_eigh_seconds,
)
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.layout import is_directed
from fcbench_services.domain.people import Kind, Person, Run, find_constant_regions
from fcbench_services.domain.stages import Trait
from fcbench_services.kernels.graphical_lasso import (
    CITATION,
    estimate_solve_seconds,
    solve_graphical_lasso,
)
from fcbench_services.kernels.statistics import (
    compute_correlation,
    invert_scales,
    normalize_columns,
    normalize_valid_frames,
    standardize_columns,
)
from fcbench_services.stage import parameter, stage

ndimage = LazyModule("scipy.ndimage")

LEDOIT_WOLF_2004 = (
    "Ledoit O, Wolf M (2004). A well-conditioned estimator for large-dimensional covariance "
    "matrices. Journal of Multivariate Analysis 88, 365-411."
)
# The grid of Peterson et al., from 0.316 to 0.001 in tenths of a decade.
PENALTY_GRID = np.logspace(-0.5, -3, 26)
# The search starts at a penalty of 0.1, and its strides are numbers of grid points.
INITIAL_PENALTY_INDEX, SEARCH_STRIDES = 5, (4, 2, 1)
# It changes the likelihood about a hundredth as much as a step on the grid, and halves the time.
SEARCH_TOLERANCE = 1e-2
PRECOMPUTED_SHRINKAGE = 0.1
MIN_SHRINKAGE = 1e-6
MIN_PROFILE_REGIONS = 5
# Keeps the Fisher z of two identical regions finite.
MAX_CORRELATION = 1 - 1e-7
# A profile whose variance is below this fraction of its mean square counts as constant.
PROFILE_VARIANCE_TOLERANCE = 1e-12


@stage(
    "series",
    Trait.MASKS_CONSTANT_REGIONS,
    prose="The regions’ time series were passed on as they were.",
)
class Series(SeriesEstimator):
    """The series themselves, for a feature method that estimates its own connectivity."""

    gives = Kind.SERIES

    def _estimate(self, subject: Person) -> Person:
        return subject


@stage(
    "precomputed",
    Trait.TAKES_MATRICES,
    Trait.TAKES_DIRECTED,
    Trait.MASKS_CONSTANT_REGIONS,
    Trait.LENGTH_INVARIANT,
    prose="Connectivity was given by the precomputed matrices.",
)
class Precomputed(ConnectivityEstimator):
    """A dataset's `matrices`, unchanged. They serve as covariances only if positive definite."""

    takes = Kind.RAW_MATRIX
    gives = Kind.COVARIANCE

    def _estimate(self, subject: Person) -> Person:
        for matrix in (run.values for run in subject.runs if not subject.directed):
            if matrix.shape != matrix.T.shape or is_directed(matrix):
                raise ValueError("expected a symmetric matrix, or a Person with directed=True")
        return subject


@stage(
    "pearson",
    Trait.TAKES_MATRICES,
    Trait.MASKS_CONSTANT_REGIONS,
    Trait.LENGTH_INVARIANT,
    prose="Connectivity was measured by Pearson’s correlation between the regions’ time series.",
)
class Pearson(StaticEstimator):
    """Pearson's correlation over the whole run."""

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        return matrix


@stage(
    "ledoit-wolf",
    Trait.TAKES_MATRICES,
    Trait.MASKS_CONSTANT_REGIONS,
    version=2,
    citation=LEDOIT_WOLF_2004,
    prose="The covariance of the z-scored time series was shrunk toward the identity. {not "
    "shrinkage}The weight of the identity was estimated from each run. The weight of the "
    "identity was {shrinkage}.",
)
class LedoitWolf(StaticEstimator):
    """The covariance of z-scored series, shrunk toward the identity."""

    gives = Kind.COVARIANCE

    shrinkage: float | None = parameter(
        "Weight of the identity; by default Ledoit and Wolf's estimate",
        default=None,
        above=0,
        at_most=1,
    )

    def _estimate_from_series(self, series: FloatArray) -> FloatArray:
        normalized = normalize_columns(series)
        matrix = normalized.T @ normalized
        shrinkage = self.shrinkage or _estimate_shrinkage(normalized, matrix)
        return _shrink_matrix(matrix, max(shrinkage, MIN_SHRINKAGE))

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        # Ledoit and Wolf's estimate needs the series, which a precomputed matrix lacks.
        count_event("fixed_shrinkage", self.shrinkage is None)
        return _shrink_matrix(matrix, self.shrinkage or PRECOMPUTED_SHRINKAGE)


def _estimate_shrinkage(centred: FloatArray, scatter: FloatArray) -> float:
    """Compute scikit-learn's `ledoit_wolf_shrinkage` without its two extra matrix products."""
    frame_squares = np.einsum("tr,tr->t", centred, centred)
    total = np.vdot(scatter, scatter)
    error = frame_squares @ frame_squares - total / len(centred)
    distance = total - scatter.trace() ** 2 / len(scatter)
    return float(min(error / distance, 1)) if distance > 0 else 0.0


def _shrink_matrix(matrix: FloatArray, shrinkage: float) -> FloatArray:
    shrunk = (1 - shrinkage) * matrix
    shrunk.flat[:: len(matrix) + 1] += shrinkage * matrix.diagonal().mean()
    return shrunk


@stage(
    "smoothed-covariance",
    Trait.TAKES_MATRICES,
    Trait.MASKS_CONSTANT_REGIONS,
    prose="Time series were z-scored and smoothed with a Gaussian kernel (standard deviation in "
    "frames: {smoothing}), and each frame was scaled to unit length. Their correlation "
    "matrix was shrunk toward the identity, whose weight was {shrinkage}.",
)
class SmoothedCovariance(StaticEstimator):
    """The shrunk correlation of smoothed series whose frames are scaled to unit length.

    The scaling (the spatial sign) bounds the influence of a frame with head motion. A precomputed
    matrix is only shrunk.
    """

    gives = Kind.COVARIANCE

    smoothing: float = parameter(
        "Standard deviation of the Gaussian, in frames", default=1.0, at_least=0, at_most=100
    )
    shrinkage: float = parameter("Weight of the identity", default=0.3, above=0, at_most=1)

    def _estimate(self, subject: Person) -> Person:
        if subject.kind is Kind.SERIES:
            subject = replace(subject, runs=tuple(map(self._compute_spatial_signs, subject.runs)))
        return super()._estimate(subject)

    def _compute_spatial_signs(self, run: Run) -> Run:
        series = normalize_valid_frames(run.values, run.valid)
        if self.smoothing > 0.1:  # A narrower kernel is one frame, and its variance may underflow.
            series = ndimage.gaussian_filter1d(series, self.smoothing, axis=0)
        frames = normalize_columns(series[run.valid])
        norms = np.linalg.norm(frames, axis=1, keepdims=True)
        return Run.from_array(frames / np.where(norms > 0, norms, 1), run.constant_regions)

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        return _shrink_matrix(matrix, self.shrinkage)


@stage(
    "partial",
    Trait.TAKES_MATRICES,
    version=2,
    citation=LEDOIT_WOLF_2004,
    prose="Connectivity was measured by partial correlation, from the inverse of the covariance "
    "shrunk toward the identity. {not shrinkage}The weight of the identity was estimated "
    "from each run. The weight of the identity was {shrinkage}.",
)
class PartialCorrelation(LedoitWolf):
    """Partial correlation, from the inverse of the Ledoit-Wolf covariance."""

    gives = Kind.MATRIX

    def _estimate_from_series(self, series: FloatArray) -> FloatArray:
        return _compute_partial_correlation(inv(super()._estimate_from_series(series)))

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        return _compute_partial_correlation(inv(super()._estimate_from_correlation(matrix)))

    def estimate_cost(self, shape: Shape) -> Cost:
        inverse_seconds = shape.people * estimate_eigh_seconds(shape.regions) / 4
        return Cost(prepare_seconds=super().estimate_cost(shape).prepare_seconds + inverse_seconds)


@stage(
    "sparse-inverse",
    Trait.TAKES_MATRICES,
    citation=CITATION,
    prose="Connectivity was measured by partial correlation, from the graphical lasso with a "
    "penalty of {penalty}.",
)
class SparseInverse(StaticEstimator):
    """Partial correlation, from the graphical lasso's sparse inverse of the correlation matrix.

    The diagonal is penalised too, as in R's glasso. scikit-learn's `graphical_lasso` gives the same
    result once `penalty` is added to the diagonal of its input.
    """

    penalty: float = parameter("Weight of the L1 penalty; higher is sparser", default=0.1, above=0)

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        solution = solve_graphical_lasso(matrix, self.penalty)
        count_event("unconverged_solves", not solution.converged)
        return _compute_partial_correlation(solution.precision)

    def estimate_cost(self, shape: Shape) -> Cost:
        solve_seconds = shape.people * estimate_solve_seconds(shape.regions, self.penalty)
        return Cost(
            prepare_seconds=super().estimate_cost(shape).prepare_seconds + solve_seconds,
            memory_bytes=8 * (7 * shape.regions + shape.frames) * shape.regions,
        )


@stage(
    "sparse-inverse-cv",
    citation="Peterson KL, Sanchez-Romero R, Mill RD, Cole MW (2025). Regularized partial "
    "correlation provides reliable functional connectivity estimates while correcting for "
    "widespread confounding. Imaging Neuroscience. doi:10.1162/IMAG.a.162",
    prose="Connectivity was measured by partial correlation, from the graphical lasso. Each "
    "subject’s penalty was chosen between 0.001 and 0.316, by the Gaussian likelihood of "
    "{n_blocks} contiguous blocks of each run that were held out in turn.",
)
class SparseInverseCV(StaticEstimator):
    """`sparse-inverse` with each subject's penalty chosen by the likelihood of held-out frames.

    Adjacent frames are correlated, so the folds are contiguous blocks. The search climbs a grid of
    penalties to a local maximum of the likelihood, which is summed over blocks and runs.
    """

    n_blocks: int = parameter(
        "Number of blocks of each run, which are held out in turn",
        default=5,
        at_least=2,
        at_most=100,
    )

    def select_penalty(self, subject: Person) -> float:
        """Choose the penalty from one subject's own frames."""
        folds = [fold for run in subject.runs for fold in self._split_run(run)]

        @cache
        def score_penalty(index: int) -> float:
            return sum(_score_held_out_frames(*fold, PENALTY_GRID[index]) for fold in folds)

        best = INITIAL_PENALTY_INDEX
        for stride in SEARCH_STRIDES:
            previous = None
            while best != previous:
                indices = (best, max(best - stride, 0), min(best + stride, len(PENALTY_GRID) - 1))
                previous, best = best, max(indices, key=score_penalty)
        return float(PENALTY_GRID[best])

    def _split_run(self, run: Run) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each block of z-scored frames, with the covariance of the other frames."""
        series = np.delete(run.values[run.valid], find_constant_regions(run, Kind.SERIES), axis=1)
        if series.shape[1] < self.min_region_count:
            return
        series = standardize_columns(series)
        scatter = series.T @ series
        for block in np.array_split(series, min(self.n_blocks, len(series))):
            yield block, (scatter - block.T @ block) / (len(series) - len(block))

    def _estimate(self, subject: Person) -> Person:
        return SparseInverse(penalty=self.select_penalty(subject))._estimate(subject)

    def estimate_cost(self, shape: Shape) -> Cost:
        """Assume that the search scores 8 penalties near 0.03."""
        solve = SparseInverse(penalty=0.03).estimate_cost(shape)
        return Cost(
            prepare_seconds=(8 * self.n_blocks + 1) * solve.prepare_seconds,
            memory_bytes=solve.memory_bytes + 8 * self.n_blocks * shape.regions**2,
        )


def _score_held_out_frames(frames: FloatArray, covariance: FloatArray, penalty: float) -> float:
    """Fit `covariance`, and return twice the log-likelihood of `frames`, up to a constant."""
    precision, converged = solve_graphical_lasso(covariance, penalty, tolerance=SEARCH_TOLERANCE)
    if not converged:
        count_event("unconverged_solves")
        return -np.inf
    log_determinant = 2 * np.log(np.linalg.cholesky(precision).diagonal()).sum()
    return float(len(frames) * log_determinant - np.vdot(frames @ precision, frames))


def _compute_partial_correlation(precision: FloatArray) -> FloatArray:
    scale = np.sqrt(np.diag(precision))
    matrix: FloatArray = -precision / np.outer(scale, scale)
    np.fill_diagonal(matrix, 1)
    return matrix


class ProfileEstimator(StaticEstimator):
    """Base class of estimators that correlate profiles: the rows of the correlation matrix."""

    # Matrix products and elementwise passes per run, for the cost estimate.
    product_count: ClassVar[int]
    pass_count: ClassVar[int]

    def estimate_cost(self, shape: Shape) -> Cost:
        flops = shape.frames + self.product_count * shape.regions
        entry_seconds = flops * SECONDS_PER_FLOP + self.pass_count * SECONDS_PER_VALUE
        return Cost(prepare_seconds=shape.people * shape.regions**2 * entry_seconds)


@stage(
    "hofc",
    Trait.TAKES_MATRICES,
    version=2,
    citation=WANG_2019,
    prose="High-order connectivity was measured by Pearson’s correlation between the rows of the "
    "correlation matrix.",
)
class HighOrderCorrelation(ProfileEstimator):
    """Pearson's correlation between the rows of the correlation matrix, diagonal included."""

    product_count = 1
    pass_count = 4

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        return compute_correlation(matrix)


@stage(
    "topographic-hofc",
    Trait.TAKES_MATRICES,
    version=2,
    citation="Zhang H, Chen X, Shi F, et al. (2016). Journal of Alzheimer's Disease. "
    "doi:10.3233/JAD-160092",
    prose="High-order connectivity was measured by the correlation between two regions’ profiles "
    "of Fisher-transformed correlations with all other regions.",
)
class TopographicHighOrder(ProfileEstimator):
    """The correlation of two regions' Fisher-z profiles, leaving both regions out."""

    product_count = 1
    pass_count = 15
    min_region_count = MIN_PROFILE_REGIONS

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        profiles = _compute_profiles(matrix)
        return _correlate_profiles(profiles, profiles)


@stage(
    "associated-hofc",
    Trait.TAKES_MATRICES,
    version=2,
    citation="Zhang Y, Zhang H, Chen X, Lee S-W, Shen D (2017). Hybrid high-order functional "
    "connectivity networks using resting-state functional MRI for mild cognitive impairment "
    "diagnosis. Scientific Reports 7, 6530.",
    prose="High-order connectivity was measured by the correlation of one region’s low-order "
    "profile with another’s topographic high-order profile.",
)
class AssociatedHighOrder(ProfileEstimator):
    """The correlation of one region's low-order profile with another's topographic profile."""

    product_count = 3
    pass_count = 30
    min_region_count = MIN_PROFILE_REGIONS

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        low_order = _compute_profiles(matrix)
        high_order = _compute_profiles(_correlate_profiles(low_order, low_order))
        return _correlate_profiles(low_order, high_order)


def _compute_profiles(matrix: FloatArray) -> FloatArray:
    """Apply Fisher's z-transform, and set the diagonal to 0."""
    if len(matrix) < MIN_PROFILE_REGIONS:
        raise ValueError(f"profiles need at least {MIN_PROFILE_REGIONS} regions; got {len(matrix)}")
    profiles: FloatArray = np.arctanh(matrix.clip(-MAX_CORRELATION, MAX_CORRELATION))
    np.fill_diagonal(profiles, 0)
    return profiles


def _correlate_profiles(left: FloatArray, right: FloatArray) -> FloatArray:
    """Correlate row i of `left` with row j of `right` without columns i and j, and symmetrise."""
    left_sums, left_scales = _compute_profile_moments(left)
    right_sums, right_scales = _compute_profile_moments(right)
    # The zero diagonals already leave columns i and j out of the product.
    covariances = left @ right.T - left_sums * right_sums.T / (len(left) - 2)
    directed = covariances * left_scales * right_scales.T
    matrix: FloatArray = (directed + directed.T) / 2
    np.fill_diagonal(matrix, 1)
    return matrix


def _compute_profile_moments(profiles: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return, at [i, j], the sum and inverse centred norm of row i without columns i and j."""
    squares = profiles**2
    row_squares = squares.sum(axis=1, keepdims=True)
    sums = profiles.sum(axis=1, keepdims=True) - profiles
    centred_squares = row_squares - squares - sums**2 / (len(profiles) - 2)
    is_varying = centred_squares > PROFILE_VARIANCE_TOLERANCE * row_squares
    return sums, invert_scales(np.sqrt(np.where(is_varying, centred_squares, 0)))
