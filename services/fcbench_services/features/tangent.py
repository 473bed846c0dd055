"""The tangent space at the mean of the training covariances."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fcbench_services.domain.arrays import FloatArray, IntArray, compute_observed_mean
from fcbench_services.domain.attributions import FeatureSources, Level
from fcbench_services.domain.costs import Cost, Shape, estimate_eigh_seconds
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.layout import ConnectivityLayout, mask_regions
from fcbench_services.domain.people import Kind, Person
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import Target
from fcbench_services.features.method import FeatureMethod, Prepared
from fcbench_services.kernels.backend import NUMPY, Array, Backend, get_backend
from fcbench_services.kernels.geometric_mean import MeanIteration, approximate_gradient
from fcbench_services.kernels.linalg import (
    complete_covariance,
    compute_log_eigh,
    expm,
    reconstruct_matrix,
)
from fcbench_services.kernels.logarithms import (
    MAX_SINGLE_CONDITION,
    compute_logarithms,
    compute_whitened_logarithms,
)
from fcbench_services.stage import parameter, stage

VAROQUAUX_2010 = (
    "Varoquaux G, Baronnet F, Kleinschmidt A, Fillard P, Thirion B (2010). Detection of brain "
    "functional-connectivity difference in post-stroke patients using group-level covariance "
    "modeling. MICCAI 2010, 200-208."
)
MAX_PASSES = 100
# Single precision suffices unless the gradient's norm must fall below this.
MIN_SINGLE_PRECISION_GRADIENT = 1e-4
# After this many passes, its rounding error is presumably what keeps the gradient from falling.
MAX_SINGLE_PRECISION_PASSES = 12
# The number of poles in each approximate gradient, in turn. They affect only the starting point.
POLE_COUNTS = (2, 3, 5)


class PackedMatrices(NamedTuple):
    """Symmetric matrices, one per run, in half the memory."""

    values: NDArray[Any]
    layout: ConnectivityLayout

    @classmethod
    def from_matrices(cls, matrices: NDArray[Any], layout: ConnectivityLayout) -> Self:
        return cls(layout.pack_matrices(matrices), layout)

    @property
    def edges(self) -> NDArray[Any]:
        return self.values[:, : self.layout.edge_count]

    def unpack(self) -> NDArray[Any]:
        return self.layout.unpack_matrices(self.values)


class Covariances(NamedTuple):
    """One subject's matrices, with the constant regions of each run."""

    matrices: PackedMatrices
    constant_regions: Sequence[tuple[int, ...]]

    def complete_matrices(self, reference: FloatArray) -> FloatArray:
        """Return the matrices, with the constant regions completed from `reference`."""
        runs = zip(self.matrices.unpack(), self.constant_regions, strict=True)
        return np.stack([complete_covariance(*run, reference) for run in runs])


class _Batch(NamedTuple):
    """Subjects with equal numbers of runs."""

    indices: Sequence[int]
    subjects: Sequence[Covariances]
    matrices: Array
    """Of shape (n_subjects, n_runs, *matrix_shape), on the device."""

    def average_runs(self, logarithms: Array, backend: Backend) -> Array:
        """Average and pack each subject's `logarithms`, omitting a run's constant regions."""
        xp, layout = backend.xp, self.subjects[0].matrices.layout
        entries = xp.reshape(logarithms, (*logarithms.shape[:2], -1))
        runs = xp.take(entries, _upload_indices(layout, backend).packing, axis=2)
        means = xp.astype(runs[:, 0] if runs.shape[1] == 1 else xp.mean(runs, axis=1), xp.float64)
        for row, subject in enumerate(self.subjects):
            if any(subject.constant_regions):
                masked = map(
                    mask_regions, backend.to_host(logarithms[row]), subject.constant_regions
                )
                means[row] = backend.to_device(layout.pack_matrices(compute_observed_mean(masked)))
        return means


@stage(
    "tangent",
    Trait.LEARNS,
    Trait.SHARES_OUTER_FIT,
    Trait.TRACES,
    Trait.EDGE_STRENGTHS,
    Trait.MASKS_CONSTANT_REGIONS,
    Trait.TAKES_BANDS,
    Trait.USES_DEVICE,
    version=5,
    families=("static",),
    citation=VAROQUAUX_2010,
    prose="Matrices were projected into the tangent space at the {reference} mean of the training "
    "set, and each off-diagonal entry was one feature.",
)
class Tangent(FeatureMethod[Covariances]):
    """The edges of log(M^-½ C M^-½), where M is the mean of the training covariances.

    A quasi-Newton method finds the geometric mean, and its last pass over the subjects yields their
    features. It starts from the log-Euclidean mean, which needs no pass, since each subject's
    logarithm is cached across splits.

    Omitting a constant region would shift the features of the other regions. So the matrix is
    first completed from M, and that region's features are then missing.

    Attributes
    ----------
    mean_, whitening_ : ndarray of shape (n_regions, n_regions)
        M and M^-½. With bands, each has its own, along a first axis.
    """

    takes = Kind.COVARIANCE

    reference: str = parameter(
        "The mean of the training covariances; `log-euclidean` takes under half the time",
        default="geometric",
        choices=("geometric", "log-euclidean"),
    )
    tolerance: float = parameter(
        "Stop when the gradient's norm per matrix entry is below this, as nilearn does",
        default=1e-7,
        above=0,
    )

    @property
    def _edge_count(self) -> int:
        band_count, region_count = math.prod(self.mean_.shape[:-2]), self.mean_.shape[-1]
        return band_count * ConnectivityLayout(region_count).edge_count

    @property
    def _max_gradient_norm(self) -> float:
        return float(self.tolerance * self.mean_.shape[-1] ** 2)

    def reduce(self, subject: Person) -> Covariances:
        matrices = np.stack([run.values for run in subject.runs])
        packed = PackedMatrices.from_matrices(matrices, subject.layout)
        return Covariances(packed, [run.constant_regions for run in subject.runs])

    def _fit(self, train: Prepared[Covariances], labels: Target | None) -> None:
        self._set_mean(expm(_compute_mean_logarithm(train)))
        self._train_backend: Backend | None = None  # No training features are cached.
        if self.reference == "log-euclidean":
            return
        iteration = MeanIteration(self.mean_)
        if self._single and get_backend() is NUMPY:  # A GPU inverts no faster than it takes logs.
            self._approach_mean(train, iteration)
        for pass_count in range(1, MAX_PASSES + 1):
            self._single &= pass_count <= MAX_SINGLE_PRECISION_PASSES
            gradient = self._compute_gradient(train)
            if np.linalg.matrix_norm(gradient).max() < self._max_gradient_norm:
                return
            if pass_count < MAX_PASSES:
                self._set_mean(iteration.move_mean(gradient, self.whitening_))
        count_event("unconverged_means")

    def _approach_mean(self, train: Prepared[Covariances], iteration: MeanIteration) -> None:
        """Take the first steps with approximate gradients, which need no logarithm."""
        for pole_count in POLE_COUNTS:
            batches = (batch.matrices for batch in _iterate_batches(train, NUMPY, self.mean_))
            gradient = approximate_gradient(batches, self.mean_, self.whitening_, pole_count)
            if np.isfinite(gradient).all():
                self._set_mean(iteration.move_mean(gradient, self.whitening_))

    def _set_mean(self, mean: FloatArray) -> None:
        logs, vectors = compute_log_eigh(mean)
        self.mean_, self.whitening_ = mean, reconstruct_matrix(np.exp(-logs / 2), vectors)
        is_coarse = self._max_gradient_norm >= MIN_SINGLE_PRECISION_GRADIENT
        self._single = bool(
            is_coarse and np.ptp(logs, axis=-1).max() < np.log(MAX_SINGLE_CONDITION)
        )

    def _compute_gradient(self, train: Prepared[Covariances]) -> FloatArray:
        """Average the subjects' logarithms at `mean_`, and cache the training features."""
        backend = get_backend()
        self._train, self._train_backend = train, backend
        self._train_features = self._allocate_table(len(train), backend)
        total = backend.to_device(np.zeros_like(self.mean_))
        for indices, features, logarithms in self._apply_log_map(train, backend):
            self._train_features[indices] = features
            total += backend.xp.sum(logarithms, axis=(0, 1)) / logarithms.shape[1]
        return backend.to_host(total / len(train))

    def _apply_log_map(
        self, subjects: Prepared[Covariances], backend: Backend
    ) -> Iterator[tuple[Sequence[int], Array, Array]]:
        """Yield each batch's indices and features, and its runs' logarithms."""
        whitening, edge_count = backend.to_device(self.whitening_), self._edge_count
        for batch in _iterate_batches(subjects, backend, self.mean_):
            logarithms = compute_whitened_logarithms(
                batch.matrices, whitening, backend, single=self._single
            )
            yield batch.indices, batch.average_runs(logarithms, backend)[:, :edge_count], logarithms

    def _transform(self, subjects: Prepared[Covariances]) -> FloatArray:
        backend = get_backend()
        has_cache = getattr(self, "_train_backend", None) is backend
        indices = subjects.positions_in(self._train) if has_cache else [None] * len(subjects)
        table = self._allocate_table(len(subjects), backend)
        for row, index in enumerate(indices):
            if index is not None:
                table[row] = self._train_features[index]
        rows = np.flatnonzero([index is None for index in indices])
        for batch_indices, features, _ in self._apply_log_map(subjects.take(rows), backend):
            table[rows[batch_indices].tolist()] = features
        return backend.to_host(table)

    def _allocate_table(self, row_count: int, backend: Backend) -> Array:
        xp = backend.xp
        return xp.empty((row_count, self._edge_count), dtype=xp.float64, device=backend.device)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the training subjects and their features, which are only a cache."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_train")}

    def get_feature_sources(self, subjects: Prepared[Covariances]) -> FeatureSources:
        return FeatureSources(Level.EDGES, np.arange(self._edge_count))

    def estimate_cost(self, shape: Shape) -> Cost:
        band_count = shape.bands or 1
        eigh_seconds = band_count * estimate_eigh_seconds(shape.regions)
        # Passes over the training rows, beyond the one that yields their features.
        pass_count, entry_bytes = (1.5, 10) if self.reference == "geometric" else (0, 6)
        return Cost(
            prepare_seconds=1.3 * shape.people * eigh_seconds,
            fit_seconds=0.7 * (pass_count * shape.train + shape.people) * eigh_seconds,
            memory_bytes=entry_bytes * shape.people * band_count * shape.regions**2,
            features=shape.edges,
        )


def average_matrices(subjects: Sequence[PackedMatrices]) -> FloatArray:
    """Average one matrix per subject, omitting NaN. An entry that all subjects omit is 0."""
    mean = compute_observed_mean((subject.values for subject in subjects), default=0)
    return subjects[0].layout.unpack_matrices(mean[0])


class _LayoutIndices(NamedTuple):
    """The flat indices that pack a matrix, and those that unpack it."""

    packing: Array
    unpacking: Array


@cache
def _upload_indices(layout: ConnectivityLayout, backend: Backend) -> _LayoutIndices:
    entries: IntArray = np.arange(math.prod(layout.matrix_shape)).reshape(layout.matrix_shape)
    indices = layout.pack_matrices(entries), layout.packed_indices.ravel()
    return _LayoutIndices(*map(backend.to_device, indices))


def _upload_matrices(subject: Covariances, backend: Backend) -> Array:
    return backend.to_device(subject.matrices.values)


def _iterate_batches(
    subjects: Prepared[Covariances], backend: Backend, reference: FloatArray | None = None
) -> Iterator[_Batch]:
    """Batch the subjects, with their constant regions completed from `reference`, if given.

    Their packed matrices stay on the device for later splits.
    """
    xp, items, packed = backend.xp, list(subjects), subjects.each(_upload_matrices, backend)
    groups = defaultdict(list)
    for index, subject in enumerate(items):
        groups[len(subject.constant_regions), subject.matrices.layout].append(index)
    for (run_count, layout), group in groups.items():
        shape, unpacking = (run_count, *layout.matrix_shape), _upload_indices(layout, backend)[1]
        for indices in backend.split_batches(group, 8 * math.prod(shape)):
            entries = xp.take(xp.stack([packed[index] for index in indices]), unpacking, axis=2)
            matrices = xp.reshape(entries, (len(indices), *shape))
            members = [items[index] for index in indices]
            for row, subject in enumerate(members):
                if reference is not None and any(subject.constant_regions):
                    matrices[row] = backend.to_device(subject.complete_matrices(reference))
            yield _Batch(indices, members, matrices)


def _compute_mean_logarithm(subjects: Prepared[Covariances]) -> FloatArray:
    """Average the subjects' logarithms, omitting NaN. An entry that all subjects omit is 0."""
    backend, layout = get_backend(), next(iter(subjects)).matrices.layout
    xp, logarithms = backend.xp, subjects.map_batch(_compute_subject_logarithms, backend)
    total = xp.zeros_like(logarithms[0], dtype=xp.float64)
    counts = xp.full_like(total, len(subjects))
    for subject, logarithm in zip(subjects, logarithms, strict=True):
        if any(subject.constant_regions):
            is_missing = xp.isnan(logarithm)
            counts -= xp.astype(is_missing, xp.float64)
            logarithm = xp.where(is_missing, 0, logarithm)
        total += logarithm
    return layout.unpack_matrices(backend.to_host(total / xp.clip(counts, min=1)))


def _compute_subject_logarithms(subjects: Prepared[Covariances], backend: Backend) -> list[Array]:
    """Average each subject's logarithms, in single precision since every subject's is cached."""
    by_index: dict[int, Array] = {}
    for batch in _iterate_batches(subjects, backend):
        means = batch.average_runs(compute_logarithms(batch.matrices, backend), backend)
        by_index.update(
            zip(batch.indices, backend.xp.astype(means, backend.xp.float32), strict=True)
        )
    return [by_index[index] for index in range(len(subjects))]
