"""Fourier (2D)²PCA and its three ablations (Zhao et al. 2024).

Each subject's edges × windows matrix A is projected on spatial axes Z and temporal axes X.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.fft import rfft

from fcbench_services.domain.arrays import FloatArray, IntArray, compute_observed_mean
from fcbench_services.domain.attributions import Attribution, FeatureSources, Level
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import Target
from fcbench_services.features.method import (
    FeatureMethod,
    Prepared,
    average_over_runs,
    fill_masked_windows,
)
from fcbench_services.kernels.backend import NUMPY, Array, Backend, get_backend
from fcbench_services.kernels.eigensolvers import (
    Eigenpairs,
    Eigensystem,
    Lanczos,
    estimate_eigenpairs_cost,
)
from fcbench_services.kernels.linalg import compute_gram
from fcbench_services.stage import Phase, parameter, stage

ZHAO_2024 = (
    "Zhao F et al. (2024). Integration of temporal & spatial properties of dynamic functional "
    "connectivity based on two-directional two-dimensional principal component analysis for "
    "disease analysis. PeerJ 12, e17078. doi:10.7717/peerj.17078"
)
DEFAULT_VARIANCE_FRACTION = 0.95
# Eigenvalues below this fraction of the largest are rounding error.
RANK_TOLERANCE = 1e-11
# Large enough for a fast product, without copying all subjects' columns.
BLOCK_COLUMN_COUNT = 256


class SubjectColumns(NamedTuple):
    matrix: FloatArray
    """Aᵀ, of shape (n_columns, n_edges). A column of A is a window or a frequency."""
    window_count: int


@stage(
    "2d2pca",
    Trait.LEARNS,
    Trait.EQUAL_LENGTH,
    Trait.TRACES,
    Trait.MASKS_CONSTANT_REGIONS,
    Trait.USES_DEVICE,
    version=2,
    families=("fourier",),
    citation=ZHAO_2024,
    prose="Features were extracted from each subject’s matrix of edges × windows by "
    "two-dimensional principal component analysis. {spectrum}Each edge’s sequence was first "
    "replaced by the magnitude of its Fourier transform. {spatial}The matrix was projected "
    "on the leading spatial axes, which kept a fraction of {spatial_variance} of the variance. "
    "{temporal}The leading temporal axes, which kept a fraction of {temporal_variance} of the "
    "variance, were applied along the windows.",
)
class TwoDirectionalPCA(FeatureMethod[SubjectColumns]):
    """Project the spectrum of each edge on the leading spatial and temporal axes.

    The features are C = Zᵀ A X (equation 9), row by row, where A is edges × windows. In A,
    the edges of a constant region take the training mean.

    Attributes
    ----------
    spatial_axes_ : object, or None without `spatial`
        Z. Saving keeps only the axes in use, as an array of shape (n_axes, n_edges). More subjects
        usually need more axes for the same fraction of the variance.
    temporal_axes_ : TemporalAxes
        X, with its eigenvalues as `values`.
    mean_ : ndarray of shape (n_columns, n_edges)
        The training mean of Aᵀ, with each mirrored frequency once.
    n_windows_ : int
        The number of windows that every run must have.
    """

    takes = Kind.SEQUENCE

    spectrum: bool = parameter(
        "Replace each edge's sequence by its magnitude spectrum", default=True, phase=Phase.PREPARE
    )
    spatial: bool = parameter("Project on the spatial axes, Z", default=True)
    temporal: bool = parameter(
        "Project on the temporal axes, X", default=True, phase=Phase.TRANSFORM
    )
    spatial_variance: float = parameter(
        "Fraction of the variance that Z keeps",
        default=DEFAULT_VARIANCE_FRACTION,
        above=0,
        at_most=1,
        phase=Phase.TRANSFORM,
    )
    temporal_variance: float = parameter(
        "Fraction of the variance that X keeps",
        default=DEFAULT_VARIANCE_FRACTION,
        above=0,
        at_most=1,
        phase=Phase.TRANSFORM,
    )

    def reduce(self, subject: Person) -> SubjectColumns:
        def compute_columns(run: Run) -> FloatArray:
            windows = fill_masked_windows(run)
            columns = _compute_half_spectrum(windows) if self.spectrum else windows
            return subject.layout.mask_edges(columns, run.constant_regions)

        window_count = _validate_window_counts({len(run.values) for run in subject.runs})
        return SubjectColumns(average_over_runs(subject, compute_columns), window_count)

    def _fit(self, train: Prepared[SubjectColumns], labels: Target | None) -> None:
        self.n_windows_ = _validate_window_counts({subject.window_count for subject in train})
        self.mean_ = compute_observed_mean((subject.matrix for subject in train), default=0)
        train = self._train = train.impute("matrix", self.mean_)
        self.temporal_axes_ = TemporalAxes(train, self.mean_)
        self.spatial_axes_ = _fit_spatial_axes(train) if self.spatial else None

    def _transform(self, subjects: Prepared[SubjectColumns]) -> FloatArray:
        _validate_window_counts({self.n_windows_, *(subject.window_count for subject in subjects)})
        # A model of format 1 has no mean, and no saved model has its training rows.
        mean, train = getattr(self, "mean_", 0), getattr(self, "_train", None)
        subjects = subjects.impute("matrix", mean, train)
        mixing = self._build_mixing_matrix()
        if self.spatial_axes_ is None:
            edge_count = next(iter(subjects)).matrix.shape[1]
            features = np.empty((len(subjects), edge_count, mixing.shape[1]))
            for subject, row in zip(subjects, features, strict=True):
                np.matmul(subject.matrix.T, mixing, out=row)
        elif self.temporal:
            features = self.spatial_axes_.project(subjects, self.spatial_variance, mixing)
        else:  # Mirroring adds columns, so it is cheaper after the projection.
            identity = np.eye(len(mixing))
            features = self.spatial_axes_.project(subjects, self.spatial_variance, identity)
            features = features @ mixing
        return features.reshape(len(subjects), -1)

    def _build_mixing_matrix(self) -> FloatArray:
        """Return the right factor of A: X, or else the map back to one column per window."""
        if self.temporal:
            return self.temporal_axes_.select_eigenpairs(self.temporal_variance).vectors.T
        return _build_mirror_matrix(self.n_windows_) if self.spectrum else np.eye(self.n_windows_)

    def attribute_features(
        self, train: Prepared[SubjectColumns], selected: IntArray, difference: FloatArray
    ) -> Attribution:
        """Take each axis's largest loading as a source, and the row norms of Z Δ as weights."""
        width = self._build_mixing_matrix().shape[1]
        axes, columns = np.divmod(selected, width)
        if self.spatial_axes_ is None:
            edge_sources = FeatureSources(Level.EDGES, axes)
            return edge_sources.attribute_features(np.arange(len(axes)), difference)
        axis_count = self.spatial_axes_.count_axes(self.spatial_variance)
        contrast = np.zeros((width, axis_count))
        contrast[columns, axes] = difference
        loadings = self.spatial_axes_.compute_edge_loadings(
            np.vstack([contrast, np.eye(axis_count)[np.unique(axes)]]), self.spatial_variance
        )
        sources = np.unique(np.abs(loadings[width:]).argmax(axis=1))
        return Attribution(Level.EDGES, sources, np.linalg.norm(loadings[:width], axis=0))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_train"}
        axes = state.get("spatial_axes_")
        if axes is not None and not isinstance(axes, SavedAxes):
            state["spatial_axes_"] = SavedAxes(axes, self.spatial_variance)
        return state

    def estimate_cost(self, shape: Shape) -> Cost:
        width = shape.windows // 2 + 1 if self.spectrum else shape.windows
        columns, values = shape.people * width, shape.people * width * shape.edges
        # This falls with the window's length, which is unknown here: the mean for 20 to 60 frames.
        axes_per_subject = shape.frames / (49 if self.spectrum else 34)
        mixed = max(1, round(min(0.45 * width, 2 * axes_per_subject))) if self.temporal else width
        spectra = 5 * shape.people * shape.windows * shape.edges if self.spectrum else values
        if not self.spatial:
            return Cost(
                prepare_seconds=spectra * SECONDS_PER_VALUE,
                fit_seconds=values * SECONDS_PER_VALUE,
                apply_seconds=2 * values * SECONDS_PER_VALUE,
                memory_bytes=8 * values,
                features=shape.edges * (mixed if self.temporal else shape.windows),
            )
        uses_gram = _should_use_gram(shape.train * width, shape.edges)
        size = shape.train * width if uses_gram else shape.edges
        axes = max(1, round(min(0.5 * size, shape.train * axes_per_subject)))
        solver = estimate_eigenpairs_cost(size, axes)
        product = columns * (columns if uses_gram else size) * shape.edges * SECONDS_PER_FLOP
        projected = shape.people - shape.train if uses_gram else shape.people
        return Cost(
            prepare_seconds=spectra * SECONDS_PER_VALUE + (product if uses_gram else 0),
            fit_seconds=solver.fit_seconds
            + (4 * size**2 * SECONDS_PER_VALUE if uses_gram else product),
            apply_seconds=2 * projected * mixed * size * axes * SECONDS_PER_FLOP
            + (10 * axes * size if uses_gram else 4 * values) * SECONDS_PER_VALUE,
            memory_bytes=solver.memory_bytes + 8 * (2 * values + (columns**2 if uses_gram else 0)),
            features=axes * (mixed if self.temporal else shape.windows),
        )


def _validate_window_counts(counts: set[int]) -> int:
    if len(counts) > 1:
        raise ValueError(
            f"2d2pca needs the same number of windows in every run; got {min(counts)} to "
            f"{max(counts)}. Cut the scans with `frames`"
        )
    return counts.pop()


def _compute_half_spectrum(windows: FloatArray) -> FloatArray:
    """Convert windows × edges to magnitudes of shape (n_frequencies, n_edges).

    A real sequence's spectrum is mirrored. Keeping one copy of each mirrored bin, times √2,
    preserves every inner product, so PCA finds the same components from half the columns.
    """
    magnitudes: FloatArray = np.abs(rfft(windows, axis=0))
    magnitudes[1 : (len(windows) + 1) // 2] *= np.sqrt(2)
    return magnitudes


def _build_mirror_matrix(window_count: int) -> FloatArray:
    """Build the frequencies × windows matrix that expands a half spectrum to the full one."""
    bins = np.arange(window_count)
    is_mirror = np.minimum(bins, window_count - bins) == np.arange(window_count // 2 + 1)[:, None]
    matrix: FloatArray = is_mirror / np.sqrt(is_mirror.sum(axis=1, keepdims=True))
    return matrix


class PrincipalAxes(Eigensystem):
    """The eigenvectors of a scatter matrix."""

    def __init__(self, scatter: Array, backend: Backend = NUMPY) -> None:
        super().__init__(scatter, backend)
        _check_variance(self.values[0])
        self._variances = self.values[self.values > RANK_TOLERANCE * self.values[0]]

    def select_eigenpairs(self, fraction: float) -> Eigenpairs:
        """Return the fewest axes that explain `fraction` of the variance."""
        cumulative_variance = np.cumsum(self._variances)
        count = int(np.searchsorted(cumulative_variance, fraction * cumulative_variance[-1])) + 1
        return Eigenpairs(self.values[:count], self.compute_leading_vectors(count))


class TemporalAxes(PrincipalAxes):
    """X, from Σ (A − Ā)ᵀ (A − Ā) (equation 5)."""

    def __init__(self, train: Prepared[SubjectColumns], mean: FloatArray) -> None:
        products = np.sum(train.each(_compute_column_products), axis=0)
        super().__init__(products - len(train) * (mean @ mean.T))


class SpatialAxes:
    """The leading eigenvectors of a large scatter matrix, cached by variance fraction."""

    def __init__(self, scatter: Array, backend: Backend = NUMPY) -> None:
        _check_variance(float(backend.xp.linalg.trace(scatter)))
        self._scatter = scatter
        self._backend = backend
        self._lanczos = Lanczos(scatter, backend)
        self._eigenpairs: dict[float, Eigenpairs] = {}
        # Computed eagerly, so that its time is charged to every method that shares this fit.
        self._get_eigenpairs(DEFAULT_VARIANCE_FRACTION)

    def count_axes(self, fraction: float) -> int:
        return len(self._get_eigenpairs(fraction).values)

    def _get_eigenpairs(self, fraction: float) -> Eigenpairs:
        if fraction not in self._eigenpairs:
            pairs = self._lanczos.compute_eigenpairs(fraction)
            self._eigenpairs[fraction] = pairs or self._all_axes.select_eigenpairs(fraction)
        return self._eigenpairs[fraction]

    @cached_property
    def _all_axes(self) -> PrincipalAxes:
        return PrincipalAxes(self._backend.xp.asarray(self._scatter, copy=True), self._backend)


class EdgeAxes(SpatialAxes):
    """Z, from Σ (A − Ā)(A − Ā)ᵀ (equation 8), for cohorts with far more columns than edges."""

    def __init__(self, train: Prepared[SubjectColumns], backend: Backend) -> None:
        centred = backend.to_device(np.stack([subject.matrix for subject in train]))
        centred -= backend.xp.mean(centred, axis=0)
        columns = backend.xp.reshape(centred, (-1, centred.shape[-1]))
        super().__init__(columns.T @ columns, backend)

    def project(
        self, subjects: Prepared[SubjectColumns], fraction: float, mixing: FloatArray
    ) -> FloatArray:
        """Compute Zᵀ A `mixing`, of shape (n_subjects, n_axes, n_mixed_columns)."""
        return _project_subjects(subjects, self._get_eigenpairs(fraction).vectors, mixing)

    def compute_edge_loadings(self, weights: FloatArray, fraction: float) -> FloatArray:
        """Compute `weights` Zᵀ: combinations of the leading axes, as loadings on the edges."""
        return weights @ self._get_eigenpairs(fraction).vectors


class GramAxes(SpatialAxes):
    """Z in dual form, from the Gram matrix of the columns.

    With D the centred training columns and DᵀD = V Λ Vᵀ, Z = D V Λ^-½. So Zᵀ A needs only inner
    products between columns. Each involves two subjects, so all splits can share them.
    """

    def __init__(self, train: Prepared[SubjectColumns], backend: Backend) -> None:
        self._train = train
        xp, width = backend.xp, len(next(iter(train)).matrix)
        gram = xp.empty((len(train), width) * 2, dtype=xp.float64, device=backend.device)
        # One subject at a time, so that the products are centred while they are in the CPU cache.
        for index in range(len(train)):
            [products] = train.take(np.array([index])).inner_products(train, "matrix")
            rows = backend.to_device(products)
            rows -= xp.mean(rows, axis=1, keepdims=True)
            gram[index] = rows
        mean = xp.mean(gram, axis=0)
        gram -= mean
        self._mean_products = backend.to_host(mean).reshape(width, -1)
        super().__init__(xp.reshape(gram, (len(train) * width, -1)), backend)

    def project(
        self, subjects: Prepared[SubjectColumns], fraction: float, mixing: FloatArray
    ) -> FloatArray:
        values, vectors = self._get_eigenpairs(fraction)
        dual = self._compute_dual_coefficients(fraction)
        by_subject = vectors.reshape(len(values), len(self._train), -1)
        features = np.empty((len(subjects), len(values), mixing.shape[1]))
        train_indices = subjects.positions_in(self._train)
        # Zᵀ D = Λ^½ Vᵀ, so training subjects need only the projection of their mean added.
        mean, scales = dual @ self._mean_products.T, np.sqrt(values)[:, None]
        for row, index in zip(features, train_indices, strict=True):
            if index is not None:
                np.matmul(scales * by_subject[:, index] + mean, mixing, out=row)
        test_rows = np.flatnonzero([index is None for index in train_indices])
        if len(test_rows):
            products = subjects.take(test_rows).inner_products(self._train, "matrix")
            mixed = mixing.T @ products.reshape(len(test_rows), len(mixing), -1)
            features[test_rows] = compute_gram(mixed, dual).mT
        return features

    def compute_edge_loadings(self, weights: FloatArray, fraction: float) -> FloatArray:
        matrices = [subject.matrix for subject in self._train]
        coefficients = weights @ self._compute_dual_coefficients(fraction)
        by_subject = coefficients.reshape(len(weights), len(matrices), -1)
        loadings = np.zeros((len(weights), matrices[0].shape[1]))
        block_size = math.ceil(BLOCK_COLUMN_COUNT / by_subject.shape[2])
        for start in range(0, len(matrices), block_size):
            block = slice(start, start + block_size)
            loadings += by_subject[:, block].reshape(len(weights), -1) @ np.vstack(matrices[block])
        return loadings

    def _compute_dual_coefficients(self, fraction: float) -> FloatArray:
        """Compute (V Λ^-½)ᵀ, centred over subjects so that it can multiply uncentred columns."""
        values, vectors = self._get_eigenpairs(fraction)
        dual: FloatArray = vectors / np.sqrt(values[:, None])
        by_subject = dual.reshape(len(dual), len(self._train), -1)
        by_subject -= by_subject.mean(axis=1, keepdims=True)
        return dual


class SavedAxes:
    """The leading columns of Z for one variance fraction, without the training data."""

    def __init__(self, axes: EdgeAxes | GramAxes, fraction: float) -> None:
        self._fraction = fraction
        self._vectors = axes.compute_edge_loadings(np.eye(axes.count_axes(fraction)), fraction)

    def count_axes(self, fraction: float) -> int:
        return len(self._get_vectors(fraction))

    def project(
        self, subjects: Prepared[SubjectColumns], fraction: float, mixing: FloatArray
    ) -> FloatArray:
        return _project_subjects(subjects, self._get_vectors(fraction), mixing)

    def compute_edge_loadings(self, weights: FloatArray, fraction: float) -> FloatArray:
        return weights @ self._get_vectors(fraction)

    def _get_vectors(self, fraction: float) -> FloatArray:
        if fraction != self._fraction:
            raise ValueError(
                f"the axes were saved for spatial_variance {self._fraction}; fit again"
            )
        return self._vectors


def _fit_spatial_axes(train: Prepared[SubjectColumns]) -> EdgeAxes | GramAxes:
    column_count, edge_count = next(iter(train)).matrix.shape
    uses_gram = _should_use_gram(len(train) * column_count, edge_count)
    backend = get_backend(5 * min(len(train) * column_count, edge_count) ** 3)
    return (GramAxes if uses_gram else EdgeAxes)(train, backend)


def _should_use_gram(column_count: int, edge_count: int) -> bool:
    # Splits share the Gram matrix, so it is faster even if it is slightly larger.
    return column_count < 1.2 * edge_count


def _check_variance(variance: float) -> None:
    if not variance > 0:
        raise ValueError("expected subjects to differ; all training rows are the same")


def _compute_column_products(subject: SubjectColumns) -> FloatArray:
    return subject.matrix @ subject.matrix.T


def _project_subjects(
    subjects: Prepared[SubjectColumns], axes: FloatArray, mixing: FloatArray
) -> FloatArray:
    return compute_gram(np.stack([mixing.T @ subject.matrix for subject in subjects]), axes).mT
