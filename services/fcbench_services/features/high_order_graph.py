"""The high-order graph of Wang, Wang and Lan (2024), whose nodes are windows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray, compute_observed_mean
from fcbench_services.domain.attributions import Attribution, Level
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.people import WHOLE_BRAIN, Kind, Person
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import CLASSIFICATION_TARGETS, Target
from fcbench_services.features.method import FeatureMethod, Prepared, fill_masked_windows
from fcbench_services.kernels.graphical_lasso import estimate_solve_seconds, solve_graphical_lasso
from fcbench_services.kernels.graphs import (
    GraphStatistics,
    compute_edge_connectivity,
    divide_or_nan,
)
from fcbench_services.kernels.statistics import compute_correlation, select_largest
from fcbench_services.stage import Phase, parameter, stage

RANDOM_GRAPH_COUNT = 20
# A smaller difference between entropies is rounding error, which must not be inverted.
ENTROPY_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class EdgeSeries:
    """One subject's connectivity within the network."""

    edge_indices: IntArray
    """The network's edges, as indices among all edges."""
    runs: tuple[FloatArray, ...]
    """Each of shape (n_edges, n_windows)."""
    variances: FloatArray
    step: int


class WindowGraph(NamedTuple):
    weights: FloatArray
    adjacency: BoolArray
    converged: bool


class GraphIndices(NamedTuple):
    """The eight features. An undefined index is NaN."""

    blocking_coefficient: float
    transition_time: float
    path_length: float
    max_degree: float
    density: float
    clustering: float
    edge_connectivity: float
    small_worldness: float


class SubjectIndices(NamedTuple):
    indices: FloatArray
    unconverged_count: int


@stage(
    "high-order-graph",
    Trait.LEARNS,
    Trait.READS_LABELS,
    Trait.EQUAL_LENGTH,
    Trait.TRACES,
    Trait.DESCRIBES,
    families=("graph",),
    citation="Wang X, Wang Y, Lan Q (2024). Time-varying analysis of brain networks based on "
    "high-order dynamic functional connections in mild cognitive impairment. Chinese Journal of "
    "Magnetic Resonance 41(3), 286-303. doi:10.11938/cjmr20243102",
    targets=CLASSIFICATION_TARGETS,
    prose="Each subject’s windows were the nodes of a high-order graph, whose links the graphical "
    "lasso found with a penalty of {penalty}. Windows were compared on up to {n_edges} "
    "edges of the {network} network, chosen in the training set. The features were the "
    "graph’s blocking coefficient, mean transition time, path length, maximum degree, "
    "density, clustering coefficient, edge connectivity and small-worldness.",
)
class HighOrderGraph(FeatureMethod[EdgeSeries]):
    """Eight indices of the graph that links windows with similar connectivity.

    Fitting selects the edges on which all subjects' windows are compared, and the medians that
    replace undefined indices.

    Attributes
    ----------
    edges_, kept_ : ndarray of shape (n_edges,)
        The selected edges, as indices among all edges and among the network's.
    medians_ : ndarray of shape (8,)
        The training medians of the indices.
    n_windows_ : int
        The number of windows that every run must have.
    """

    takes = Kind.SEQUENCE

    network: str = parameter(
        "The whole brain, or one of the atlas's networks", default=WHOLE_BRAIN, phase=Phase.PREPARE
    )
    n_edges: int = parameter(
        "How many edges to compare windows on, or all where there are fewer",
        default=200,
        at_least=3,
    )
    penalty: float = parameter("Weight of the graphical lasso's penalty", default=0.5, above=0)
    seed: int = parameter("Seed of small-worldness's random graphs", default=0, at_least=0)

    def reduce(self, subject: Person) -> EdgeSeries:
        regions = subject.get_network_regions(self.network)
        if len(regions) < 3:
            raise ValueError(f"network {self.network} needs at least 3 regions; got {len(regions)}")
        if min(len(run.values) for run in subject.runs) < 2:
            raise ValueError("high-order-graph needs at least 2 windows; shorten `window`")
        edges = subject.layout.find_edges_within(regions)
        runs = tuple(np.ascontiguousarray(fill_masked_windows(r).T[edges]) for r in subject.runs)
        variances = np.mean([run.var(axis=1, ddof=1) for run in runs], axis=0)
        return EdgeSeries(edges, runs, variances, subject.step)

    def _fit(self, train: Prepared[EdgeSeries], labels: Target | None) -> None:
        if labels is None:
            raise ValueError("high-order-graph selects edges by class, so it needs labels")
        if labels.dtype.kind == "f":
            raise ValueError("high-order-graph selects edges by class; got a continuous target")
        first = next(iter(train))
        variances = np.array([subject.variances for subject in train])
        self.kept_ = select_largest(-_sum_within_class_deviations(variances, labels), self.n_edges)
        self.edges_ = first.edge_indices[self.kept_]
        self.n_windows_: int = first.runs[0].shape[1]
        indices = np.array([result.indices for result in self._compute_indices(train)])
        # An index that no training row defines is constant in training, whatever replaces it.
        self.medians_ = np.nanmedian(np.where(np.isnan(indices).all(axis=0), 0, indices), axis=0)

    def _transform(self, subjects: Prepared[EdgeSeries]) -> FloatArray:
        results = self._compute_indices(subjects)
        indices = np.array([result.indices for result in results])
        is_undefined = np.isnan(indices)
        count_event("unconverged_solves", sum(result.unconverged_count for result in results))
        count_event("undefined_indices", int(is_undefined.sum()))
        return np.where(is_undefined, self.medians_, indices)

    def _compute_indices(self, subjects: Prepared[EdgeSeries]) -> list[SubjectIndices]:
        self._check_window_counts(subjects)
        # The selection is part of the cache key, so it must be hashable.
        selection = self.kept_.tobytes()
        return subjects.each(_compute_subject_indices, selection, self.penalty, self.seed)

    def _check_window_counts(self, subjects: Prepared[EdgeSeries]) -> None:
        counts = {run.shape[1] for subject in subjects for run in subject.runs}
        if unexpected := counts - {self.n_windows_}:
            raise ValueError(
                "high-order-graph needs the same number of windows in every run, so set `frames`; "
                f"got {self.n_windows_} and {min(unexpected)}"
            )

    def feature_names(self) -> tuple[str, ...]:
        return GraphIndices._fields

    def describe(self, subjects: Prepared[EdgeSeries]) -> dict[str, FloatArray]:
        """Compute the paper's figures 4 and 5 on the selected edges. Times are in frames."""
        self._check_window_counts(subjects)
        matrix, curve = np.zeros((self.n_windows_, self.n_windows_)), np.zeros(self.n_windows_ - 1)
        for subject in subjects:
            weight = 1 / (len(subjects) * len(subject.runs))
            for graph in _build_window_graphs(subject, self.kept_, self.penalty):
                count_event("unconverged_solves", not graph.converged)
                matrix += weight * graph.weights
                curve += weight * subject.step * compute_transition_times(graph.adjacency)[0]
        return {"window_correlation": matrix, "transition_time": curve}

    def attribute_features(
        self, train: Prepared[EdgeSeries], selected: IntArray, difference: FloatArray
    ) -> Attribution:
        """Weight all selected edges equally, since every index depends on all of them."""
        weight = np.linalg.norm(difference) / np.sqrt(len(self.edges_))
        return Attribution(Level.EDGES, self.edges_, np.bincount(self.edges_) * weight)

    def estimate_cost(self, shape: Shape) -> Cost:
        """Estimate the cost, or an upper bound if `shape.regions` exceeds the network's size."""
        value_count = shape.windows * shape.edges
        solve_seconds = estimate_solve_seconds(shape.windows, self.penalty)
        graph_seconds = 2e-4 + 5e-8 * shape.windows**2 + solve_seconds
        is_cached = shape.edges <= self.n_edges  # Every split then selects the same edges.
        once_seconds, split_seconds = (graph_seconds, 2e-6) if is_cached else (0, graph_seconds)
        selection_seconds = 4 * shape.edges * SECONDS_PER_VALUE
        return Cost(
            prepare_seconds=shape.people * (5 * value_count * SECONDS_PER_VALUE + once_seconds),
            fit_seconds=3e-4 + shape.train * (selection_seconds + split_seconds),
            apply_seconds=(shape.people - shape.train) * split_seconds,
            memory_bytes=8 * value_count * (shape.people + 1) + 180 * shape.windows**2,
            features=len(GraphIndices._fields),
        )


def _sum_within_class_deviations(variances: FloatArray, labels: IntArray) -> FloatArray:
    """Sum, over classes, the mean absolute deviation of each edge's variance over windows."""
    deviations = np.zeros(variances.shape[1])
    for label in np.unique(labels):
        members = variances[labels == label]
        deviations += np.abs(members - members.mean(axis=0)).sum(axis=0) / max(len(members) - 1, 1)
    return deviations


def _build_window_graphs(
    subject: EdgeSeries, selected: IntArray, penalty: float
) -> Iterator[WindowGraph]:
    for run in subject.runs:
        weights = compute_correlation(run[selected])
        solution = solve_graphical_lasso(weights, penalty)
        adjacency = solution.precision != 0
        np.fill_diagonal(adjacency, False)
        yield WindowGraph(weights, adjacency, solution.converged)


def _compute_subject_indices(
    subject: EdgeSeries, selection: bytes, penalty: float, seed: int
) -> SubjectIndices:
    """Average each index over the runs in which it is defined."""
    graphs = list(_build_window_graphs(subject, np.frombuffer(selection, dtype=np.int64), penalty))
    runs = (compute_graph_indices(g.adjacency, g.weights, subject.step, seed) for g in graphs)
    indices = compute_observed_mean(map(np.array, runs))
    return SubjectIndices(indices, sum(not graph.converged for graph in graphs))


def compute_graph_indices(
    adjacency: BoolArray, weights: FloatArray, step: int, seed: int
) -> GraphIndices:
    """Compute the indices of a windows × windows graph whose windows start every `step` frames."""
    size = len(adjacency)
    statistics = GraphStatistics.from_adjacency(adjacency)
    link_count = int(statistics.degrees.sum()) // 2
    clustering, path_length = statistics.transitivity, statistics.path_length
    random_clustering, random_length = _average_random_graphs(size, link_count, seed)
    times, is_complete = compute_transition_times(adjacency)
    entropies = compute_node_entropies(adjacency, weights)
    return GraphIndices(
        blocking_coefficient=compute_blocking_coefficient(entropies),
        transition_time=step * divide_or_nan(times.sum(), is_complete.sum()),
        path_length=path_length,
        max_degree=float(statistics.degrees.max()),
        density=link_count / ConnectivityLayout(size).edge_count,
        clustering=clustering,
        edge_connectivity=float(compute_edge_connectivity(adjacency)),
        small_worldness=divide_or_nan(clustering * random_length, random_clustering * path_length),
    )


def compute_node_entropies(adjacency: BoolArray, weights: FloatArray) -> FloatArray:
    """Compute equation 9 on absolute weights. An isolated node has entropy 0."""
    strengths = np.abs(weights) * adjacency
    totals = strengths.sum(axis=1, keepdims=True)
    fractions = strengths / np.where(totals > 0, totals, 1)
    entropies: FloatArray = -np.einsum("ij,ij->i", fractions, np.log2(fractions + (fractions == 0)))
    return entropies


def compute_blocking_coefficient(entropies: FloatArray) -> float:
    """Compute the inverse gap between the mean and the minimum entropy (equation 10)."""
    gap = float(entropies.mean() - entropies.min())
    return 1 / gap if gap > ENTROPY_TOLERANCE else np.nan


def compute_transition_times(adjacency: BoolArray) -> tuple[IntArray, BoolArray]:
    """Count the consecutive windows that follow each window but the last and are linked to it.

    Also return whether each such stretch ends before the scan does. One that does not has length
    0, as in the paper's figure 5.
    """
    is_unlinked = np.triu(~adjacency, k=1)[:-1]
    is_complete = np.count_nonzero(is_unlinked, axis=1) > 0
    lengths = is_unlinked.argmax(axis=1) - np.arange(1, len(adjacency))
    return lengths * is_complete, is_complete


def generate_random_graphs(size: int, link_count: int, seed: int) -> BoolArray:
    """Sample adjacency matrices from G(n, m), with shape (RANDOM_GRAPH_COUNT, size, size)."""
    return _draw_link_ranks(size, seed) < link_count


@lru_cache(maxsize=2)
def _draw_link_ranks(size: int, seed: int) -> NDArray[np.int32]:
    """Draw the order in which each random graph links its pairs. It is valid for every m."""
    layout, generator = ConnectivityLayout(size), np.random.default_rng(seed)
    rows, columns = layout.edge_regions
    ranks = np.full((RANDOM_GRAPH_COUNT, size, size), layout.edge_count, dtype=np.int32)
    for graph in ranks:
        graph[rows, columns] = graph[columns, rows] = generator.permutation(layout.edge_count)
    return ranks


@lru_cache(maxsize=2**15)
def _average_random_graphs(size: int, link_count: int, seed: int) -> tuple[float, float]:
    """Return the random graphs' mean clustering coefficient and mean path length."""
    graphs = map(GraphStatistics.from_adjacency, generate_random_graphs(size, link_count, seed))
    clustering, path_length = np.mean([(g.transitivity, g.path_length) for g in graphs], axis=0)
    return float(clustering), float(path_length)
