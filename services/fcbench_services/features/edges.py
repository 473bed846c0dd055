"""Features that are a subject's edges, or a statistic of each edge over time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.attributions import FeatureSources, Level
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape, estimate_eigh_seconds
from fcbench_services.domain.layout import ConnectivityLayout, mask_regions
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import Target
from fcbench_services.features.method import FeatureMethod, Prepared, average_over_runs
from fcbench_services.features.tangent import (
    VAROQUAUX_2010,
    Covariances,
    PackedMatrices,
    Tangent,
    average_matrices,
)
from fcbench_services.kernels.linalg import complete_covariance, expm, logm
from fcbench_services.stage import Phase, parameter, stage


@dataclass(frozen=True, eq=False)
class EdgeFeatures:
    features: FloatArray
    """Statistics × selected edges. The edges of a constant region are NaN."""
    edge_indices: IntArray | None
    """The selected edges, or None for all."""


@dataclass(frozen=True, eq=False)
class LogEdgeFeatures(EdgeFeatures):
    logarithm: PackedMatrices
    """The matrix logarithm over all regions, for the training mean."""
    incomplete_subject: Person | None
    """The covariances, if a run has a constant region."""


@stage(prose="Only edges within the {network} network were used.")
class EdgewiseMethod(FeatureMethod[EdgeFeatures]):
    """Base class of methods that compute one or more statistics per edge and subject."""

    network: str | None = parameter(
        "Use only the edges within this network of the atlas", default=None, phase=Phase.PREPARE
    )

    def _compute_statistics(self, run: Run, layout: ConnectivityLayout) -> FloatArray:
        """Return an array of shape (n_statistics, n_edges)."""
        raise NotImplementedError

    def reduce(self, subject: Person) -> EdgeFeatures:
        layout = subject.layout

        def compute_masked(run: Run) -> FloatArray:
            return layout.mask_edges(self._compute_statistics(run, layout), run.constant_regions)

        return self._select_network(average_over_runs(subject, compute_masked), subject)

    def _select_network(self, statistics: FloatArray, subject: Person) -> EdgeFeatures:
        if self.network is None:
            return EdgeFeatures(statistics, None)
        indices = subject.layout.find_edges_within(subject.get_network_regions(self.network))
        return EdgeFeatures(statistics[:, indices], indices)

    def _transform(self, subjects: Prepared[EdgeFeatures]) -> FloatArray:
        return np.stack([subject.features.ravel() for subject in subjects])

    def get_feature_sources(self, subjects: Prepared[EdgeFeatures]) -> FeatureSources:
        first = next(iter(subjects))
        statistic_count, edge_count = first.features.shape
        indices = np.arange(edge_count) if first.edge_indices is None else first.edge_indices
        return FeatureSources(Level.EDGES, np.tile(indices, statistic_count))


@stage(
    "edges",
    Trait.TRACES,
    Trait.EDGE_STRENGTHS,
    Trait.MASKS_CONSTANT_REGIONS,
    Trait.LENGTH_INVARIANT,
    Trait.TAKES_DIRECTED,
    Trait.TAKES_BANDS,
    version=2,
    families=("static", "fuzzy"),
    prose="Each edge was one feature.",
)
class Edges(EdgewiseMethod):
    """The off-diagonal entries of each band: the upper triangle, or both if directed."""

    takes = Kind.MATRIX

    def _compute_statistics(self, run: Run, layout: ConnectivityLayout) -> FloatArray:
        return layout.extract_edges(run.values)[None]

    def estimate_cost(self, shape: Shape) -> Cost:
        seconds = 4 * shape.edges * SECONDS_PER_VALUE
        return Cost(prepare_seconds=shape.people * seconds, features=shape.edges)


@stage(
    "log-euclidean",
    Trait.TRACES,
    Trait.EDGE_STRENGTHS,
    Trait.MASKS_CONSTANT_REGIONS,
    Trait.TAKES_BANDS,
    version=2,
    families=("static",),
    citation="Arsigny V, Fillard P, Pennec X, Ayache N (2006). Log-Euclidean metrics for fast and "
    "simple calculus on diffusion tensors. Magnetic Resonance in Medicine 56, 411-421.",
    prose="The features were the off-diagonal entries of its matrix logarithm.",
)
class LogEuclidean(EdgewiseMethod):
    """The edges of a covariance's matrix logarithm.

    Omitting a constant region would shift the features of the other regions. So the matrix is
    first completed from the training mean, and that region's features are then missing.

    Attributes
    ----------
    mean_ : ndarray of shape (n_regions, n_regions)
        The log-Euclidean mean of the training covariances. With bands, each has its own, along a
        first axis.
    """

    takes = Kind.COVARIANCE

    def reduce(self, subject: Person) -> LogEdgeFeatures:
        matrix = average_over_runs(
            subject, lambda run: mask_regions(logm(run.values), run.constant_regions)
        )
        logarithm = PackedMatrices.from_matrices(matrix[None], subject.layout)
        selected = self._select_network(logarithm.edges, subject)
        incomplete = subject if any(run.constant_regions for run in subject.runs) else None
        return LogEdgeFeatures(selected.features, selected.edge_indices, logarithm, incomplete)

    def _fit(self, train: Prepared[Any], labels: Target | None) -> None:
        if len(train):  # A table that is shared by all splits has no training rows.
            self.mean_ = expm(average_matrices([subject.logarithm for subject in train]))

    def _transform(self, subjects: Prepared[Any]) -> FloatArray:
        table = super()._transform(subjects)
        for row, subject in zip(table, subjects, strict=True):
            if subject.incomplete_subject and hasattr(self, "mean_"):
                row[:] = super().reduce(subject.incomplete_subject).features
        return table

    def _compute_statistics(self, run: Run, layout: ConnectivityLayout) -> FloatArray:
        completed = complete_covariance(run.values, run.constant_regions, self.mean_)
        return layout.extract_edges(logm(completed))[None]

    def estimate_cost(self, shape: Shape) -> Cost:
        seconds = 1.3 * estimate_eigh_seconds(shape.regions)
        return Cost(prepare_seconds=shape.matrices * seconds, features=shape.edges)


@stage(
    "shifted-tangent",
    *Tangent.info.traits,
    version=int(Tangent.info.version),
    families=Tangent.families,
    citation=VAROQUAUX_2010,
    prose=f"{Tangent.prose} The matrix logarithm of that mean was added to each subject’s entries.",
)
class ShiftedTangent(Tangent):
    """The features of `tangent` plus the edges of log M, so that their means are edge strengths.

    The shift is the same for all subjects, so `z-score` gives the same table as after `tangent`.
    """

    def _transform(self, subjects: Prepared[Covariances]) -> FloatArray:
        shift = ConnectivityLayout(self.mean_.shape[-1]).extract_edges(logm(self.mean_))
        return super()._transform(subjects) + shift.ravel()


@stage(
    "central-moments",
    Trait.EQUAL_LENGTH,
    Trait.TRACES,
    Trait.MASKS_CONSTANT_REGIONS,
    version=2,
    families=("fourier",),
    prose="The features were the roots of each edge’s central moment of order {order} over "
    "windows, with order 1 standing for the mean.",
)
class CentralMoments(EdgewiseMethod):
    """Per edge, the root of a central moment over windows.

    The first central moment is identically zero, so order 1 is the mean. Odd roots keep their sign.
    """

    takes = Kind.SEQUENCE

    order: int | tuple[int, ...] = parameter(
        "The moment; several are concatenated",
        default=2,
        at_least=1,
        at_most=20,
        phase=Phase.PREPARE,
    )

    def _compute_statistics(self, run: Run, layout: ConnectivityLayout) -> FloatArray:
        windows = run.values[run.valid]
        mean = windows.mean(axis=0)
        windows -= mean
        orders = np.atleast_1d(self.order)
        return np.stack([mean if k == 1 else _compute_moment_root(windows, k) for k in orders])

    def estimate_cost(self, shape: Shape) -> Cost:
        orders = np.atleast_1d(self.order)
        pass_count = (2 + orders.sum() / 2) * shape.windows + 20 * len(orders)
        seconds = pass_count * shape.edges * SECONDS_PER_VALUE
        return Cost(prepare_seconds=shape.people * seconds, features=len(orders) * shape.edges)


def _compute_moment_root(centred: FloatArray, order: int) -> FloatArray:
    power = centred
    for _ in range(order - 2):  # Much faster than `**`, which calls pow() on every value.
        power = power * centred
    moment = np.einsum("we,we->e", power, centred) / len(centred)
    root: FloatArray = np.sign(moment) * np.abs(moment) ** (1 / order)
    return root
